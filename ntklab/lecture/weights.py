"""Wide networks hardly move: the two-point experiment of Rajat V D's post on the NTK."""

import itertools
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.config import Training
from ntklab.data.task import Task, squared_error
from ntklab.families.mlp import Layer
from ntklab.lecture.tools import FigureOptions, quartile_note, quartile_points, quartiles
from ntklab.model.mlp import MLP, layer_scales
from ntklab.plots import style
from ntklab.training.probes import Probe
from ntklab.training.routine import Record, train_seeds
from ntklab.training.setup import Setup
from ntklab.training.snapshot import Moment, Snapshot
from ntklab.variables import WEIGHT_CHANGE

X, Y = np.array([[-3.0], [0.5]]), np.array([[2.0], [-1.0]])
WIDTHS = (10, 100, 1000)
STEPS = (0, 1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000)
CORNER = 30  # so many rows and columns of a matrix are shown
TITLES = {"pytorch": "PyTorch's default initialization", "ntk": "NTK parameterization"}
# Over two points, the mean squared error equals ntklab's cost, half the sum of squared errors. So
# a learning rate for one is the same for the other.
LEARNING_RATE = 1e-3
_ONE_AT_A_TIME = threading.Lock()


def _pytorch_weights(net: MLP, width: int, seed: int) -> tuple[Layer, ...]:
    """Weights and biases uniform within ±1/sqrt(fan_in), for a single seed."""
    rng = np.random.default_rng([width, seed])

    def uniform(fan_in: int, *shape: int) -> Any:
        return jax.device_put((rng.uniform(-1, 1, (1, *shape)) / np.sqrt(fan_in)).astype("f"))

    return tuple(Layer(uniform(i, i, o), uniform(i, o)) for i, o, *_ in layer_scales(net, 1, width))


def _training(parameterization: str, width: int, seed: int, probe: Probe) -> Record:
    """Train one network on the two points, and return what a probe finds at each of STEPS."""
    is_ntk = parameterization == "ntk"
    net = MLP(parameterization="ntk" if is_ntk else "standard")
    training = Training(STEPS[-1], learning_rate=LEARNING_RATE, center=is_ntk, checkpoints=STEPS)
    start = None if is_ntk else _pytorch_weights(net, width, seed)
    task, limits = Task(X, Y, X, Y), _limits(net, width)
    setup = Setup.of(net, task, training, width, is_compared=False, limits=limits)
    return train_seeds(setup, [(0, width, seed)], [probe], start=start).records[0]


@cache
def _limits(net: MLP, width: int) -> dict[Any, Any]:
    """The `Setup.limits` that all seeds share, so that the analytic kernel is computed once."""
    return {}


def _loss_and_change(moment: Moment, seed: int) -> dict[str, Any]:
    moved, size = moment.squared_change[seed].sum(), moment.squared_start[seed].sum()
    loss = squared_error(moment.values["network"][seed], Y)
    return {"train_loss": loss, "weight_change": np.sqrt(moved / size)}


def histories(options: FigureOptions) -> pd.DataFrame:
    """The loss and the weights' change by step, at each width and parameterization.

    Two figures share this table, and whichever thread asks first computes it.
    """
    with _ONE_AT_A_TIME:
        return _histories(options)


@cache
def _histories(options: FigureOptions) -> pd.DataFrame:
    draws = []
    widths, seeds = options.widths_or(WIDTHS), range(options.seeds_or(41, 9))
    for parameterization, width, seed in itertools.product(TITLES, widths, seeds):
        series = _training(parameterization, width, seed, _loss_and_change).series
        place = {"parameterization": parameterization, "width": width, "step": STEPS}
        draws.append(pd.DataFrame(place | series))
    return quartiles(pd.concat(draws), ["parameterization", "width", "step"])


def _draw_histories(table: pd.DataFrame, column: str, label: str) -> Figure:
    figure, grid = style.new_figure(1, 2, (14, 6), sharey=True)
    for axes, (parameterization, title) in zip(grid, TITLES.items(), strict=True):
        rows = table[(table.parameterization == parameterization) & (table.step > 0)]
        for index, (width, part) in enumerate(rows.groupby("width")):
            quartile_points(axes, part, "step", column, label=f"m = {width}", **style.series(index))
        axes.set(title=title, xlabel="Step")
        style.log_scale(axes, "x")
    grid[0].set_ylabel(label)
    style.legend(figure)
    quartile_note(figure, table, "seed", "Learning rate 0.001 throughout.")
    return figure


def draw_loss(table: pd.DataFrame) -> Figure:
    """The training loss by width, in two parameterizations."""
    return _draw_histories(table, "train_loss", "Training loss")


def draw_change(table: pd.DataFrame) -> Figure:
    """The weights' relative change by width."""
    figure = _draw_histories(table, "weight_change", WEIGHT_CHANGE)
    style.log_scale(figure.axes[0], "y")
    return figure


def matrices(options: FigureOptions) -> pd.DataFrame:
    """A corner of the hidden-to-hidden matrix, in units of its initial bound 1/sqrt(m)."""

    def corner_of(moment: Moment, seed: int) -> dict[str, Any]:
        matrix = np.asarray(Snapshot(moment, seed).params[1].w)
        return {"corner": matrix[:CORNER, :CORNER].astype(float)}

    parts = []
    for width in options.widths_or(WIDTHS):
        record = _training("pytorch", width, 0, corner_of)
        corners = np.sqrt(width) * np.array(record.series["corner"])
        for step, corner in zip(STEPS, corners, strict=True):
            row, column = np.indices(corner.shape).reshape(2, -1)
            place = {"width": width, "step": step, "row": row, "column": column}
            parts.append(pd.DataFrame(place | {"weight": corner.ravel()}))
    return pd.concat(parts)


def draw_matrices(table: pd.DataFrame, step: int = STEPS[-1]) -> Figure:
    """The weights at m = 10, 100 and 1000 (also a GIF)."""
    title = f"The hidden-to-hidden weights, after step {step}"
    count, by_width = table.width.nunique(), table.groupby("width")
    figure, grid = style.new_figure(2, count, (max(12, 4 * count), 8), title)
    for top, bottom, (width, part) in zip(grid[:count], grid[count:], by_width, strict=True):
        by_step = part.pivot(index=["step", "row"], columns="column", values="weight")
        start, now = by_step.loc[0], by_step.loc[step]
        for axes, values in (top, now), (bottom, now - start):
            image = axes.imshow(values, cmap="RdBu_r", vmin=-1.5, vmax=1.5, interpolation="nearest")
            axes.spines[:].set_visible(True)
            axes.set(xticks=[], yticks=[])
        top.set_title(f"m = {width}" + (" (a corner)" if width > CORNER else ""))
        bottom.set_title(f"RMS change {np.sqrt(np.mean((now - start).to_numpy() ** 2)):.3f}")
    grid[0].set_ylabel("Weights, W")
    grid[count].set_ylabel("Change, W − W₀")
    figure.colorbar(image, ax=grid, shrink=0.8, label="In units of 1 / √m", extend="both")
    return figure


def matrix_frames(table: pd.DataFrame) -> Iterator[Figure]:
    return (draw_matrices(table, step) for step in table.step.unique())
