"""Wide networks hardly move: the two-point experiment of Rajat V D's post on the NTK.

MLPs of several widths are trained on the two examples X, Y. A probe is a function that training
calls at each of STEPS, with the networks' state (a `Checkpoint`), and whose results it records.
"""

import itertools
import threading
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab._util.checks import Refusal
from ntklab.config import Training
from ntklab.config.descriptions.mlp import MLP, layer_scales
from ntklab.config.runs import check_width
from ntklab.config.variables import WEIGHT_CHANGE
from ntklab.data.task import Task, squared_error
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    number,
    seeds_setting,
    setting,
    several,
    widths_setting,
)
from ntklab.lecture.tools import (
    colour_bar,
    quartile_note,
    quartile_points,
    quartiles,
)
from ntklab.networks.mlp import Layer
from ntklab.plots import style
from ntklab.training.history import has_diverged
from ntklab.training.probes import Probe
from ntklab.training.routine import Record, train_seeds
from ntklab.training.setup import Setup
from ntklab.training.snapshot import Checkpoint, Snapshot

X, Y = np.array([[-3.0], [0.5]]), np.array([[2.0], [-1.0]])
STEPS = (0, 1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000)
CORNER = 30  # so many rows and columns of a matrix are shown
TITLES = {"pytorch": "PyTorch's default initialization", "ntk": "NTK parameterization"}
_ONE_AT_A_TIME = threading.Lock()


def _pytorch_weights(net: MLP, width: int, seed: int) -> tuple[Layer, ...]:
    """Weights and biases uniform within ±1/sqrt(fan_in), for a single seed."""
    rng = np.random.default_rng([width, seed])

    def uniform(fan_in: int, *shape: int) -> Any:
        return jax.device_put((rng.uniform(-1, 1, (1, *shape)) / np.sqrt(fan_in)).astype("f"))

    return tuple(Layer(uniform(i, i, o), uniform(i, o)) for i, o, *_ in layer_scales(net, 1, width))


def _training(parameterization: str, width: int, rate: float, seed: int, probe: Probe) -> Record:
    """Train one network on the two points, and return what a probe finds at each of STEPS."""
    is_ntk = parameterization == "ntk"
    net = MLP(parameterization="ntk" if is_ntk else "standard")
    training = Training(STEPS[-1], learning_rate=rate, center=is_ntk, checkpoints=STEPS)
    start = None if is_ntk else _pytorch_weights(net, width, seed)
    task, limits = Task(X, Y, X, Y), _limits(net, width, rate)
    setup = Setup.of(net, task, training, width, is_tested=False, limits=limits)
    (record,) = train_seeds(setup, [(0, width, seed)], [probe], start=start).records
    if has_diverged(setup, np.concatenate(record.batch_losses)):
        raise Refusal(f"at width {width}, a learning_rate of {rate:g} diverges; lower either")
    return record


@cache
def _limits(net: MLP, width: int, rate: float) -> dict[Any, Any]:
    """The `Setup.limits` that all seeds share, so that the analytic kernel is computed once."""
    return {}


def _loss_and_change(checkpoint: Checkpoint, seed: int) -> dict[str, Any]:
    moved, size = checkpoint.squared_change[seed].sum(), checkpoint.squared_start[seed].sum()
    loss = squared_error(checkpoint.values["network"][seed], Y)
    return {"train_loss": loss, "weight_change": np.sqrt(moved / size)}


@lru_cache(maxsize=1)
def _histories(widths: tuple[int, ...], rate: float, seeds: int) -> pd.DataFrame:
    draws = []
    for parameterization, width, seed in itertools.product(TITLES, widths, range(seeds)):
        series = _training(parameterization, width, rate, seed, _loss_and_change).series
        place = {"parameterization": parameterization, "width": width, "step": STEPS}
        draws.append(pd.DataFrame(place | series))
    return quartiles(pd.concat(draws), ["parameterization", "width", "step"])


@dataclass(frozen=True, kw_only=True)
class _TwoPoints(LectureFigure):
    widths: tuple[int, ...] = widths_setting((10, 100, 1000), check=several(check_width))
    # Over two points, the mean squared error equals ntklab's cost, half the sum of squared errors.
    # So a learning rate for one is the same for the other.
    learning_rate: float = setting(1e-3, number(1e-6, 1), "The learning rate η.")


@dataclass(frozen=True, kw_only=True)
class _Histories(_TwoPoints):
    seeds: int = seeds_setting(41, rough=9)

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, 2, (14, 6), sharey=True)

    def compute(self) -> pd.DataFrame:
        """The loss and the weights' change by step, at each width and parameterization.

        Two figures share this table, and whichever thread asks first computes it.
        """
        with _ONE_AT_A_TIME:
            return _histories(self.widths, self.learning_rate, self.seeds)

    def draw_column(self, table: pd.DataFrame, panels: list[Axes], column: str) -> Caption:
        for axes, (parameterization, title) in zip(panels, TITLES.items(), strict=True):
            rows = table[(table.parameterization == parameterization) & (table.step > 0)]
            for index, (width, part) in enumerate(rows.groupby("width")):
                series = style.series(index)
                quartile_points(axes, part, "step", column, label=f"m = {width}", **series)
            axes.set(title=title, xlabel="Step")
            style.log_scale(axes, "x")
        rate = f"Learning rate {self.learning_rate:g} throughout."
        return Caption(note=quartile_note(table, "seed", rate))


@dataclass(frozen=True, kw_only=True)
class TrainingLoss(_Histories):
    """The training loss by width, in two parameterizations."""

    seconds = 40

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        panels[0].set_ylabel("Training loss")
        return self.draw_column(table, panels, "train_loss")


@dataclass(frozen=True, kw_only=True)
class WeightChange(_Histories):
    """The weights' relative change by width."""

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        panels[0].set_ylabel(WEIGHT_CHANGE)
        caption = self.draw_column(table, panels, "weight_change")
        for axes in panels:
            style.log_scale(axes, "y")
        return caption


@dataclass(frozen=True, kw_only=True)
class WeightMatrices(_TwoPoints):
    """The weights at three widths (also a GIF)."""

    seconds, is_animated = 12, True

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(2, len(self.widths), (max(12, 4 * len(self.widths)), 8))

    def compute(self) -> pd.DataFrame:
        """A corner of the hidden-to-hidden matrix, in units of its initial bound 1/sqrt(m)."""

        def corner_of(checkpoint: Checkpoint, seed: int) -> dict[str, Any]:
            matrix = np.asarray(Snapshot(checkpoint, seed).params[1].w)
            return {"corner": matrix[:CORNER, :CORNER].astype(float)}

        parts = []
        for width in self.widths:
            record = _training("pytorch", width, self.learning_rate, 0, corner_of)
            corners = np.sqrt(width) * np.array(record.series["corner"])
            for step, corner in zip(STEPS, corners, strict=True):
                row, column = np.indices(corner.shape).reshape(2, -1)
                place = {"width": width, "step": step, "row": row, "column": column}
                parts.append(pd.DataFrame(place | {"weight": corner.ravel()}))
        return pd.concat(parts)

    def draw(self, table: pd.DataFrame, panels: list[Axes], step: int = STEPS[-1]) -> Caption:
        count, by_width = len(self.widths), table.groupby("width")
        scale: dict[str, Any] = {"cmap": "RdBu_r", "vmin": -1.5, "vmax": 1.5}
        for top, bottom, (m, part) in zip(panels[:count], panels[count:], by_width, strict=True):
            by_step = part.pivot(index=["step", "row"], columns="column", values="weight")
            start, now = by_step.loc[0], by_step.loc[step]
            for axes, values in (top, now), (bottom, now - start):
                image = axes.imshow(values, interpolation="nearest", **scale)
                axes.spines[:].set_visible(True)
                axes.set(xticks=[], yticks=[])
            top.set_title(f"m = {m}" + (" (a corner)" if m > CORNER else ""))
            bottom.set_title(f"RMS change {np.sqrt(np.mean((now - start).to_numpy() ** 2)):.3f}")
        panels[0].set_ylabel("Weights, W")
        panels[count].set_ylabel("Change, W − W₀")
        for axes in panels[count - 1], panels[-1]:
            colour_bar(axes, image, label="Units of 1 / √m", extend="both")
        return Caption(
            f"The hidden-to-hidden weights, after step {step} (η = {self.learning_rate:g})"
        )
