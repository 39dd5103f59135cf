"""Which solution training picks: with two weights, and with a wide network.

A network's "twins" are two models that `train` trains beside it: its linearization at the initial
weights (the column `linear`), and its infinite-width limit (the column `limit`).
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab.config import Training
from ntklab.config.descriptions.custom import Model
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.runs import check_width
from ntklab.data.task import Task
from ntklab.kernels.regression import regress
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    activation_setting,
    depth_setting,
    number,
    setting,
    several,
    steps_setting,
    whole,
    widths_setting,
)
from ntklab.networks.evaluate import analytic_ntk
from ntklab.plots import style
from ntklab.training.routine import train_seeds
from ntklab.training.setup import Setup
from ntklab.training.snapshot import Checkpoint, Snapshot
from ntklab.training.train import train

# For SolutionManifold: its one training example, and the initial weights of its three runs.
EXAMPLE, LABEL = np.array([1.0, 2.0]), 2.0
STARTS = ((-2.0, -1.0), (1.5, 2.5), (1.5, -1.5))
# For Linearization: the training inputs, and those at which predictions are drawn.
X = np.array([-1.7, -1.0, -0.3, 0.4, 1.1, 1.7])
GRID = np.linspace(-2, 2, 161)


def _line(width: int, outputs: int) -> tuple[Any, Any]:
    """The model f = w · x, with two weights."""
    return lambda key, x: np.zeros((2, outputs)), lambda w, x: x @ w


@dataclass(frozen=True, kw_only=True)
class SolutionManifold(LectureFigure):
    """Descent ends at the nearest solution."""

    learning_rate: float = setting(
        0.06, number(1e-4, 0.39), "The learning rate η. From 0.4 it diverges."
    )
    steps: int = steps_setting(60, check=whole(1, 1000))

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(12, 6.5))

    def compute(self) -> pd.DataFrame:
        """Train f = w · x on one example. Its values at the two unit vectors are the weights."""
        task, parts = Task(EXAMPLE[None], np.array([LABEL]), np.eye(2), np.zeros(2)), []
        keys: dict[str, Any] = {"checkpoints": tuple(range(self.steps)), "dtype": "float64"}
        training = Training(self.steps, learning_rate=self.learning_rate, center=False, **keys)
        setup = Setup.of(Model(_line), task, training, 1, is_tested=False)

        def weights(checkpoint: Checkpoint, seed: int) -> dict[str, Any]:
            return {"w": Snapshot(checkpoint, seed).params[:, 0]}

        for index, start in enumerate(STARTS):
            for method, batch in ("GD", None), ("SGD", 1):
                each = replace(setup, training=replace(training, batch_size=batch))
                stacked = np.reshape(start, (1, 2, 1))
                (record,) = train_seeds(each, [(0,)], [weights], start=stacked).records
                path = pd.DataFrame(np.array(record.series["w"]), columns=["w1", "w2"])
                parts.append(path.assign(start=index, method=method, step=record.steps))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), w1 = panels, np.array([-10, 10])
        w2 = (LABEL - EXAMPLE[0] * w1) / EXAMPLE[1]
        axes.plot(w1, w2, color=style.text_colour(), label="Solutions, w · x = y")
        gd, sgd = (table[table.method == method] for method in ("GD", "SGD"))
        style.points(axes, gd.w1, gd.w2, color=style.BLUE, label="Gradient descent")
        ring: dict[str, Any] = {"size": 2.0, "markerfacecolor": "none", "markeredgewidth": 1.5}
        label = "SGD: with one example,\nthe same steps"
        style.points(axes, sgd.w1, sgd.w2, color=style.ORANGE, label=label, **ring)
        ends = gd.groupby("start")[["w1", "w2"]]
        has_arrived = np.allclose(ends.last() @ EXAMPLE, LABEL, atol=0.02)
        star: dict[str, Any] = {"size": 3.1, "color": style.RED, "marker": "*", "zorder": 4}
        for first, last in zip(ends.first().to_numpy(), ends.last().to_numpy(), strict=True):
            style.line(axes, *zip(first, last, strict=True), ":", color=style.GREY)
            axes.annotate("w₀", first, xytext=(13, -5), textcoords="offset points")
            label = "The end: w₀, projected" if has_arrived else "The last step"
            style.points(axes, last[0], last[1], label=label, **star)
        ylim = min(-2, gd.w2.min() - 0.4), max(3, gd.w2.max() + 0.4)
        axes.set(xlabel="w₁", ylabel="w₂", aspect="equal", xlim=(-3, 3.5), ylim=ylim)
        title = "Descent ends at the nearest solution" if has_arrived else "Descent on its way"
        return Caption(title, f"{self.steps} steps of η = {self.learning_rate:g}.")


@dataclass(frozen=True, kw_only=True)
class Linearization(LectureFigure):
    """Network, linearization and kernel regression merge (also a GIF)."""

    seconds, is_animated = 20, True
    widths: tuple[int, ...] = widths_setting(
        (8, 64, 2048), check=several(check_width), rough=(8, 64, 1024)
    )
    depth: int = depth_setting(2)
    activation: str = activation_setting("erf")
    steps: int = steps_setting(3000)

    @property
    def layout(self) -> PanelGrid:
        count = len(self.widths)
        return PanelGrid(1, count, (max(14, 4 * count), 5.8), sharey=True, legend_columns=4)

    def compute(self) -> pd.DataFrame:
        """Predictions of networks, their twins and kernel regression, on six points of a sine."""
        net = MLP(self.depth, self.activation, b_std=0.5)
        task = Task(X[:, None], np.sin(2 * X), GRID[:, None], np.sin(2 * GRID))
        rows = analytic_ntk(net, task.points, task.x)
        fit = regress(rows[: len(X)], task.y[:, 0], rows[len(X) :], 0.0).prediction
        parts = [pd.DataFrame({"x": X, "label": task.y[:, 0]})]
        for width in self.widths:
            predictions = train(net, task, width, Training(self.steps, checkpoints=20)).predictions
            table = predictions.isel(output=0).to_dataframe().reset_index()
            point = table.pop("point")
            parts.append(table.assign(width=width, x=GRID[point], kernel_regression=fit[point]))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes], step: float | None = None) -> Caption:
        """Show the end of training; or a `step`, with the limit twin for kernel regression."""
        limit, name = "kernel_regression", "Kernel regression"
        if step is None:
            step = table.step.max()
        else:
            limit, name = "limit", "Infinite width"
        now, data, ink = (
            table[table.step == step],
            table.dropna(subset="label"),
            style.text_colour(),
        )
        for axes, (width, fit) in zip(panels, now.groupby("width"), strict=True):
            style.line(axes, fit.x, fit.network, color=style.ORANGE, thickness=2.4, label="Network")
            label = "Its linearization"
            style.line(axes, fit.x, fit.linear, "--", color=style.BLUE, thickness=1.2, label=label)
            style.line(axes, fit.x, fit[limit], color=ink, label=name)
            style.points(axes, data.x, data.label, color=ink, size=1.3, label="Training data")
            axes.set(title=f"m = {width:.0f}", xlabel="x", ylim=(-1.6, 1.6))
        panels[0].set_ylabel("f(x)")
        return Caption(f"Depth {self.depth}, {self.activation}, after step {step:,.0f}")
