"""Which solution training picks: with two weights, and with a wide network."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.data.task import Task
from ntklab.kernels.analytic import analytic_ntk
from ntklab.kernels.dynamics import Segment, SharedKernel, evolve
from ntklab.kernels.regression import kernel_regression
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.training.options import Training
from ntklab.training.train import train

EXAMPLE, LABEL = np.array([1.0, 2.0]), 2.0
STARTS = ((-2.0, -1.0), (1.5, 2.5), (1.5, -1.5))
X = np.array([-1.7, -1.0, -0.3, 0.4, 1.1, 1.7])
GRID = np.linspace(-2, 2, 161)


def descents(quick: bool) -> pd.DataFrame:
    """Train f = w · x on one example. Its values at the two unit vectors are the weights."""
    points = np.vstack([EXAMPLE, np.eye(2)])
    kernel, parts = SharedKernel(points @ EXAMPLE[:, None]), []
    for index, start in enumerate(STARTS):
        for method, batches in ("GD", None), ("SGD", np.zeros((1, 1), np.int32)):
            steps = [Segment(1, batches, True)] * 60
            f = evolve(kernel, (points @ start)[:, None], np.array([[LABEL]]), steps, 0.06)[..., 0]
            path = {"step": range(len(f)), "w1": f[:, 1], "w2": f[:, 2]}
            parts.append(pd.DataFrame({"start": index, "method": method, **path}))
    return pd.concat(parts)


def draw_descents(table: pd.DataFrame) -> Figure:
    figure, (axes,) = style.new_figure(size=(12, 6.5), title="Descent ends at the nearest solution")
    w1 = np.array([-3, 3.5])
    label = "Solutions, w · x = y"
    axes.plot(w1, (LABEL - EXAMPLE[0] * w1) / EXAMPLE[1], color=style.BLACK, label=label)
    gd, sgd = (table[table.method == method] for method in ("GD", "SGD"))
    style.points(axes, gd.w1, gd.w2, color=style.BLUE, label="Gradient descent")
    ring = {"markerfacecolor": "none", "markersize": 14, "markeredgewidth": 1.5}
    label = "SGD: with one example,\nthe same steps"
    style.points(axes, sgd.w1, sgd.w2, color=style.ORANGE, label=label, **ring)
    for _, path in gd.groupby("start"):
        first, last = path[["w1", "w2"]].to_numpy()[[0, -1]]
        axes.plot(*zip(first, last, strict=True), ":", color=style.GREY, linewidth=1.5)
        axes.annotate("w₀", first, xytext=(13, -5), textcoords="offset points")
        look = {"marker": "*", "markersize": 22, "zorder": 4, "label": "The end: w₀, projected"}
        style.points(axes, *last, color=style.RED, **look)
    axes.set(xlabel="w₁", ylabel="w₂", aspect="equal", xlim=(-3, 3.5), ylim=(-2, 3))
    style.legend(figure)
    return figure


def fits(quick: bool) -> pd.DataFrame:
    """A network, its twins and kernel regression on six points of a sine."""
    net, task = (
        MLP(depth=2, activation="erf", b_std=0.5),
        Task(X[:, None], np.sin(2 * X), GRID[:, None], np.sin(2 * GRID)),
    )
    rows = analytic_ntk(net, task.points, task.x)
    regression = kernel_regression(rows[: len(X)], task.y[:, 0], rows[len(X) :]).prediction
    parts = [pd.DataFrame({"x": X, "label": task.y[:, 0]})]
    for width in (8, 64, 2048):
        predictions = train(net, task, width, Training(steps=3000, checkpoints=20)).predictions
        table = predictions.isel(output=0).to_dataframe().reset_index()
        point = table.pop("point")
        parts.append(table.assign(width=width, x=GRID[point], kernel_regression=regression[point]))
    return pd.concat(parts)


def draw_fits(table: pd.DataFrame, step: float | None = None) -> Figure:
    """At the end of training, or at `step`, where the limit is drawn as it then stands."""
    title = "" if step is None else f"After step {step:.0f}"
    figure, grid = style.new_figure(1, 3, (14, 5.8), title, sharey=True)
    limit, name = (
        ("kernel_regression", "Kernel regression") if step is None else ("limit", "Infinite width")
    )
    now = table[table.step == (table.step.max() if step is None else step)]
    data = table.dropna(subset="label")
    for axes, (width, fit) in zip(grid, now.groupby("width"), strict=True):
        axes.plot(fit.x, fit.network, color=style.ORANGE, linewidth=6, label="Network")
        axes.plot(fit.x, fit.linear, "--", color=style.BLUE, linewidth=3, label="Its linearization")
        axes.plot(fit.x, fit[limit], color=style.BLACK, linewidth=1.5, label=name)
        style.points(
            axes, data.x, data.label, color=style.BLACK, markersize=9, label="Training data"
        )
        axes.set(title=f"m = {width:.0f}", xlabel="x", ylim=(-1.6, 1.6))
    grid[0].set_ylabel("f(x)")
    style.legend(figure, columns=4)
    return figure


def fit_frames(table: pd.DataFrame) -> Iterator[Figure]:
    return (draw_fits(table, step) for step in table.step.dropna().unique())
