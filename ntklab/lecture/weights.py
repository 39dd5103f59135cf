"""Wide networks hardly move: the two-point experiment of Rajat V D's post on the NTK."""

from collections.abc import Iterator
from functools import cache

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.data.task import squared_error
from ntklab.lecture.tools import quartile_points, quartiles
from ntklab.model.mlp import MLP, layer_shapes
from ntklab.model.network import Layer, Params
from ntklab.plots import style
from ntklab.plots.sweep import WEIGHT_CHANGE
from ntklab.training.descent import Descent, cell_key, initial_weights, numerics
from ntklab.training.options import Training

X, Y = np.array([[-3.0], [0.5]]), np.array([[2.0], [-1.0]])
WIDTHS, STEPS, CORNER = (
    (10, 100, 1000),
    [0, 1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500, 1000],
    30,
)
TITLES = {"pytorch": "PyTorch's default initialization", "ntk": "NTK parameterization"}
# Over two points, the mean squared error equals our cost, half the sum. So the step carries over.
LEARNING_RATE = 1e-3


def _pytorch_weights(net: MLP, width: int, seed: int) -> Params:
    """Weights and biases uniform within ±1/sqrt(fan_in), for a single seed."""
    rng = np.random.default_rng([width, seed])

    def uniform(fan_in: int, *shape: int) -> jnp.ndarray:
        return jnp.asarray(rng.uniform(-1, 1, (1, *shape)) / np.sqrt(fan_in))

    return tuple(Layer(uniform(i, i, o), uniform(i, o)) for i, o in layer_shapes(net, 1, width))


def _training(parameterization: str, width: int, seed: int) -> Iterator[tuple[int, Descent]]:
    """The network at each of STEPS."""
    training = Training(steps=STEPS[-1], center=parameterization == "ntk")
    with numerics(training):
        if parameterization == "ntk":
            net, start = MLP(), initial_weights(MLP(), [cell_key(0, width, seed)], 1, width)
        else:
            net = MLP(parameterization="standard")
            start = _pytorch_weights(net, width, seed)
        descent = Descent(net, training, start, X, Y, LEARNING_RATE)
        yield 0, descent
        for step in descent.run(STEPS, [(seed,)]):
            yield step, descent


@cache
def histories(quick: bool) -> pd.DataFrame:
    draws = []
    for parameterization in TITLES:
        for width in WIDTHS:
            for seed in range(9 if quick else 41):
                for step, descent in _training(parameterization, width, seed):
                    now = descent.snapshot()
                    loss = squared_error(descent.model(now.output)[0], Y)
                    change = np.sqrt(np.sum(np.asarray(now.moved)) / np.sum(np.asarray(now.size)))
                    draws.append((parameterization, width, step, loss, float(change)))
    keys = ["parameterization", "width", "step"]
    return quartiles(pd.DataFrame(draws, columns=[*keys, "train_loss", "weight_change"]), keys)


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
    style.footnote(
        figure, "Learning rate 0.001 throughout. Points: median over seeds. Bars: quartiles."
    )
    return figure


def draw_loss(table: pd.DataFrame) -> Figure:
    return _draw_histories(table, "train_loss", "Training loss")


def draw_change(table: pd.DataFrame) -> Figure:
    figure = _draw_histories(table, "weight_change", WEIGHT_CHANGE)
    style.log_scale(figure.axes[0], "y")
    return figure


def matrices(quick: bool) -> pd.DataFrame:
    """A corner of the hidden-to-hidden matrix, in units of its initial bound 1/sqrt(m)."""
    parts = []
    for width in WIDTHS:
        for step, descent in _training("pytorch", width, seed=0):
            corner = np.asarray(descent.params()[1].w[:CORNER, :CORNER], float) * np.sqrt(width)
            row, column = np.indices(corner.shape).reshape(2, -1)
            place = {"width": width, "step": step, "row": row, "column": column}
            parts.append(pd.DataFrame(place | {"weight": corner.ravel()}))
    return pd.concat(parts)


def draw_matrices(table: pd.DataFrame, step: int = STEPS[-1]) -> Figure:
    title = f"The hidden-to-hidden weights, after step {step}"
    figure, grid = style.new_figure(2, 3, (12, 8), title, subplot_kw={"xticks": [], "yticks": []})
    for top, bottom, (width, part) in zip(grid[:3], grid[3:], table.groupby("width"), strict=True):
        start, now = (
            part[part.step == t].pivot(index="row", columns="column", values="weight")
            for t in (0, step)
        )
        for axes, values in (top, now), (bottom, now - start):
            image = axes.imshow(values, cmap="RdBu_r", vmin=-1.5, vmax=1.5, interpolation="nearest")
            axes.spines[:].set_visible(True)
        top.set_title(f"m = {width}" + (" (a corner)" if width > CORNER else ""))
        bottom.set_title(f"RMS change {np.sqrt(np.mean((now - start).to_numpy() ** 2)):.3f}")
    grid[0].set_ylabel("Weights, W")
    grid[3].set_ylabel("Change, W − W₀")
    figure.colorbar(image, ax=grid, shrink=0.8, label="In units of 1 / √m", extend="both")
    return figure


def matrix_frames(table: pd.DataFrame) -> Iterator[Figure]:
    return (draw_matrices(table, step) for step in table.step.unique())
