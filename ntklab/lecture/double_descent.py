"""Double descent: in random features, and in networks that are trained."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab.config import Data, Training
from ntklab.config.descriptions.mlp import MLP
from ntklab.data.sources import load_task
from ntklab.data.task import accuracy, squared_error
from ntklab.kernels.regression import regress
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    Parts,
    dim_setting,
    number,
    seeds_setting,
    setting,
    steps_setting,
    whole,
    widths_setting,
)
from ntklab.lecture.tools import (
    quartile_note,
    quartile_points,
    quartiles,
)
from ntklab.networks.evaluate import analytic_nngp, init
from ntklab.plots import style
from ntklab.training.routine import train_seeds
from ntklab.training.seeds import cell_key
from ntklab.training.setup import Setup

WIDTHS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
# The numbers of random features, for each 100 examples.
FEATURES = (5, 10, 20, 35, 50, 70, 85, 94, 100, 106, 115, 140, 200, 400, 1000, 3000, 10000)


def _peak(errors: pd.Series) -> float:
    """The height of the tallest bump in a curve of errors; 1 if there is none.

    A point's height is its error over the higher of two minima: that to its left and to its right.
    """
    lowest_before, lowest_after = errors.cummin(), errors[::-1].cummin()
    return float((errors / np.maximum(lowest_before, lowest_after[::-1])).max())


@dataclass(frozen=True, kw_only=True)
class DoubleDescent(LectureFigure):
    """The peak at features = P, on random features."""

    seconds = 15
    examples: int = setting(100, whole(10, 500), "The number of training examples P.")
    dim: int = dim_setting(10)
    noise_var: float = setting(0.05, number(0, 100), "The variance σ² of the label noise.")
    seeds: int = seeds_setting(60, rough=8)

    def compute(self) -> pd.DataFrame:
        """The test error of minimum-norm fits on an untrained network's first `features` units."""
        net, size, draws = MLP(depth=1, b_std=0.0), self.examples, []
        data = Data(dim=self.dim, train=size, test=500, noise_var=self.noise_var)
        counts = sorted({max(round(count * size / 100), 1) for count in FEATURES})
        for seed in range(self.seeds):
            task = load_task(data, seed)
            first, _ = init(net, cell_key(seed), data.dim, counts[-1])
            scaled = net.w_std / data.dim**0.5 * task.points
            units = np.maximum(scaled @ np.asarray(first.w, float), 0)
            kernels: dict[float, Any] = {n: units[:, :n] @ units[:size, :n].T for n in counts}
            for count, rows in {**kernels, np.inf: analytic_nngp(net, task.points, task.x)}.items():
                f = regress(rows[:size], task.y, rows[size:], 0.0).prediction
                draws.append({"features": count, "test_error": squared_error(f, task.y_test)})
        return quartiles(pd.DataFrame(draws), ["features"])

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), finite = panels, np.isfinite(table.features)
        quartile_points(axes, table[finite], "features", "test_error", label="Minimum-norm fit")
        limit, size = table.test_error[~finite].item(), self.examples
        axes.axhline(limit, color=style.text_colour(), label="Kernel limit, N → ∞")
        axes.axvline(size, color=style.GREY, linestyle=":", label=f"N = P = {size}")
        style.log_log(axes, xlabel="Features N", ylabel="Test error")
        title = "Double descent" if _peak(table.test_error) > 2 else "The test error"
        title += f" on random ReLU features (d = {self.dim}, σ² = {self.noise_var:g})"
        return Caption(title, quartile_note(table, "draw"))


@dataclass(frozen=True, kw_only=True)
class DeepDoubleDescent(LectureFigure):
    """Double descent in trained networks, on digits."""

    seconds = 110
    examples: int = setting(400, whole(20, 797), "The number of training digits.")
    mislabelled: float = setting(0.15, number(0, 0.9), "The share of them with a wrong label.")
    steps: int = steps_setting(6000)
    widths: tuple[int, ...] = widths_setting(WIDTHS, rough=(4, 16, 64, 512))
    seeds: int = seeds_setting(3, rough=1)

    @property
    def wrong_labels(self) -> int:
        return round(self.mislabelled * self.examples)

    def compute(self) -> Parts:
        """The error rates by width of depth-1 networks."""
        task, count = load_task(Data("digits", train=self.examples, test=1000)), self.wrong_labels
        digits = task.y.argmax(axis=1)  # the rows are already shuffled
        digits[:count] = (digits[:count] + np.random.default_rng(0).integers(1, 10, count)) % 10
        task = replace(task, y=np.eye(10)[digits])
        sets = {"train": (task.x, task.y), "test": (task.x_test, task.y_test)}
        training = Training(steps=self.steps, optimizer="adam", learning_rate=0.02, checkpoints=1)
        for width in self.widths:
            draws = []
            for seed in range(self.seeds):
                setup = Setup.of(MLP(depth=1), task, training, width, is_tested=False)
                predict = train_seeds(setup, [(0, width, seed)], []).fitted().predict
                wrong = {k: 100 * (1 - accuracy(predict(x), y)) for k, (x, y) in sets.items()}
                draws.append({"width": width} | {f"{k}_percent_wrong": v for k, v in wrong.items()})
            yield quartiles(pd.DataFrame(draws), ["width"]), width / sum(self.widths)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,) = panels
        quartile_points(axes, table, "width", "test_percent_wrong", label="Test", **style.series(3))
        quartile_points(axes, table, "width", "train_percent_wrong", label="Training")
        axes.set(xlabel="Width m", ylabel="Misclassified (%)")
        style.log_scale(axes, "x")
        is_double = _peak(table.test_percent_wrong) > 1.5
        title = "Deep double descent, in miniature" if is_double else "The error against the width"
        title += f": {self.examples} digits, {self.wrong_labels / self.examples:.0%} mislabelled"
        return Caption(title, quartile_note(table, "seed", f"{self.steps:,} steps."))
