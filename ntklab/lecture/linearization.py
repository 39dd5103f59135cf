"""Which solution training picks: with two weights, and with a wide network."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.config import Training
from ntklab.data.task import Task
from ntklab.families.public import analytic_ntk
from ntklab.kernels.regression import kernel_regression
from ntklab.lecture.tools import FigureOptions
from ntklab.model.custom import Model
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.training.routine import train_seeds
from ntklab.training.setup import Setup
from ntklab.training.snapshot import Moment, Snapshot
from ntklab.training.train import train

EXAMPLE, LABEL = np.array([1.0, 2.0]), 2.0
STARTS = ((-2.0, -1.0), (1.5, 2.5), (1.5, -1.5))
X = np.array([-1.7, -1.0, -0.3, 0.4, 1.1, 1.7])
GRID = np.linspace(-2, 2, 161)


def _line(width: int, outputs: int) -> tuple[Any, Any]:
    """The model f = w · x, with two weights."""
    return lambda key, x: np.zeros((2, outputs)), lambda w, x: x @ w


def descents(options: FigureOptions) -> pd.DataFrame:
    """Train f = w · x on one example. Its values at the two unit vectors are the weights."""
    task, parts = Task(EXAMPLE[None], np.array([LABEL]), np.eye(2), np.zeros(2)), []
    every_step = tuple(range(60))
    training = Training(
        60, learning_rate=0.06, center=False, checkpoints=every_step, dtype="float64"
    )
    setup = Setup.of(Model(_line), task, training, 1, is_compared=False)

    def weights(moment: Moment, seed: int) -> dict[str, Any]:
        return {"w": Snapshot(moment, seed).params[:, 0]}

    for index, start in enumerate(STARTS):
        for method, batch in ("GD", None), ("SGD", 1):
            each = replace(setup, training=replace(training, batch_size=batch))
            stacked = np.reshape(start, (1, 2, 1))
            (record,) = train_seeds(each, [(0,)], [weights], start=stacked).records
            path = pd.DataFrame(np.array(record.series["w"]), columns=["w1", "w2"])
            parts.append(path.assign(start=index, method=method, step=record.steps))
    return pd.concat(parts)


def draw_descents(table: pd.DataFrame) -> Figure:
    """Descent ends at the nearest solution."""
    figure, (axes,) = style.new_figure(size=(12, 6.5), title="Descent ends at the nearest solution")
    w1 = np.array([-3, 3.5])
    label = "Solutions, w · x = y"
    axes.plot(w1, (LABEL - EXAMPLE[0] * w1) / EXAMPLE[1], color=style.text_colour(), label=label)
    gd, sgd = (table[table.method == method] for method in ("GD", "SGD"))
    style.points(axes, gd.w1, gd.w2, color=style.BLUE, label="Gradient descent")
    ring: dict[str, Any] = {"size": 2.0, "markerfacecolor": "none", "markeredgewidth": 1.5}
    label = "SGD: with one example,\nthe same steps"
    style.points(axes, sgd.w1, sgd.w2, color=style.ORANGE, label=label, **ring)
    for _, path in gd.groupby("start"):
        first, last = path[["w1", "w2"]].to_numpy()[[0, -1]]
        style.line(axes, *zip(first, last, strict=True), ":", color=style.GREY)
        axes.annotate("w₀", first, xytext=(13, -5), textcoords="offset points")
        label = "The end: w₀, projected"
        style.points(axes, *last[:2], size=3.1, color=style.RED, marker="*", zorder=4, label=label)
    axes.set(xlabel="w₁", ylabel="w₂", aspect="equal", xlim=(-3, 3.5), ylim=(-2, 3))
    style.legend(figure)
    return figure


def fits(options: FigureOptions) -> pd.DataFrame:
    """Predictions of networks, their twins and kernel regression, fit to six points of a sine."""
    net = MLP(depth=2, activation="erf", b_std=0.5)
    task = Task(X[:, None], np.sin(2 * X), GRID[:, None], np.sin(2 * GRID))
    rows = analytic_ntk(net, task.points, task.x)
    regression = kernel_regression(rows[: len(X)], task.y[:, 0], rows[len(X) :]).prediction
    parts = [pd.DataFrame({"x": X, "label": task.y[:, 0]})]
    for width in options.widths_or((8, 64, 2048), (8, 64, 1024)):
        predictions = train(net, task, width, Training(steps=3000, checkpoints=20)).predictions
        table = predictions.isel(output=0).to_dataframe().reset_index()
        point = table.pop("point")
        parts.append(table.assign(width=width, x=GRID[point], kernel_regression=regression[point]))
    return pd.concat(parts)


def draw_fits(table: pd.DataFrame, step: float | None = None) -> Figure:
    """Network, linearization and kernel regression merge (also a GIF).

    By default it shows the end of training. Given a `step`, it shows that step, with the
    infinite-width twin in place of kernel regression.
    """
    title, limit, name = "", "kernel_regression", "Kernel regression"
    if step is not None:
        title, limit, name = f"After step {step:.0f}", "limit", "Infinite width"
    count = table.width.nunique()
    figure, grid = style.new_figure(1, count, (max(14, 4 * count), 5.8), title, sharey=True)
    now = table[table.step == (table.step.max() if step is None else step)]
    data = table.dropna(subset="label")
    for axes, (width, fit) in zip(grid, now.groupby("width"), strict=True):
        style.line(axes, fit.x, fit.network, color=style.ORANGE, thickness=2.4, label="Network")
        label = "Its linearization"
        style.line(axes, fit.x, fit.linear, "--", color=style.BLUE, thickness=1.2, label=label)
        style.line(axes, fit.x, fit[limit], color=style.text_colour(), label=name)
        colour = style.text_colour()
        style.points(axes, data.x, data.label, color=colour, size=1.3, label="Training data")
        axes.set(title=f"m = {width:.0f}", xlabel="x", ylim=(-1.6, 1.6))
    grid[0].set_ylabel("f(x)")
    style.legend(figure, columns=4)
    return figure


def fit_frames(table: pd.DataFrame) -> Iterator[Figure]:
    return (draw_fits(table, step) for step in table.step.dropna().unique())
