"""Double descent: in random features, and in networks that are trained."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.data.options import Data
from ntklab.data.sources import load_task
from ntklab.data.task import squared_error
from ntklab.kernels.analytic import analytic_nngp
from ntklab.kernels.regression import regress
from ntklab.lecture.tools import Parts, quartile_points, quartiles
from ntklab.model import network
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.training.descent import cell_key
from ntklab.training.options import Training
from ntklab.training.train import train

EXAMPLES = 100
FEATURES = (5, 10, 20, 35, 50, 70, 85, 94, 100, 106, 115, 140, 200, 400, 1000, 3000, 10000)


def random_features(quick: bool) -> pd.DataFrame:
    """Minimum-norm fits on the first N hidden units of an untrained network."""
    net, data = MLP(depth=1, b_std=0.0), Data(dim=10, train=EXAMPLES, test=500, noise_var=0.05)
    draws = []
    for seed in range(8 if quick else 60):
        task = load_task(data, seed)
        params = network.init(net, cell_key(seed), data.dim, max(FEATURES))
        with network.full_precision():
            hidden = network.forward(net, params, jnp.asarray(task.points)).inputs[-1]
        units = np.asarray(hidden, float)
        kernels: dict[float, np.ndarray] = {
            n: units[:, :n] @ units[:EXAMPLES, :n].T for n in FEATURES
        }
        for count, rows in {**kernels, np.inf: analytic_nngp(net, task.points, task.x)}.items():
            f = regress(rows[:EXAMPLES], task.y, rows[EXAMPLES:], 0.0).prediction
            draws.append({"features": count, "test_error": squared_error(f, task.y_test)})
    return quartiles(pd.DataFrame(draws), ["features"])


def draw_random_features(table: pd.DataFrame) -> Figure:
    figure, (axes,) = style.new_figure(title="Double descent on random ReLU features")
    finite = np.isfinite(table.features)
    quartile_points(axes, table[finite], "features", "test_error", label="Minimum-norm fit")
    axes.axhline(table.test_error[~finite].item(), color=style.BLACK, label="Kernel limit, N → ∞")
    axes.axvline(EXAMPLES, color=style.GREY, linestyle=":", label=f"N = P = {EXAMPLES}")
    axes.set(xlabel="Features N", ylabel="Test error")
    style.log_scale(axes, "x")
    style.log_scale(axes, "y")
    style.legend(figure)
    style.footnote(figure, "Points: median over draws. Bars: quartiles.")
    return figure


def trained_networks(quick: bool) -> Parts:
    """Depth-1 networks on 400 digits, of which 15% are given a wrong label."""
    task, rng = load_task(Data("digits", train=400, test=1000)), np.random.default_rng(0)
    digits = task.y.argmax(axis=1)
    digits[:60] = (digits[:60] + rng.integers(1, 10, 60)) % 10  # the rows are already shuffled
    task = replace(task, y=np.eye(10)[digits])
    training = Training(steps=6000, optimizer="adam", learning_rate=0.02, checkpoints=1)
    widths = (
        (4, 16, 64, 512) if quick else (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
    )
    for width in widths:
        draws = []
        for seed in range(1 if quick else 3):
            end = train(MLP(depth=1), task, width, training, seed=seed).history.isel(step=-1)
            wrong = {part: 100 * (1 - end[f"{part}_accuracy"].item()) for part in ("train", "test")}
            draws.append({"width": width, **{f"{k}_percent_wrong": v for k, v in wrong.items()}})
        yield quartiles(pd.DataFrame(draws), ["width"]), width / sum(widths)


def draw_trained_networks(table: pd.DataFrame) -> Figure:
    title = "Deep double descent, in miniature: 400 digits, 15% mislabelled"
    figure, (axes,) = style.new_figure(title=title)
    for column, label, index in (
        ("test_percent_wrong", "Test", 3),
        ("train_percent_wrong", "Training", 0),
    ):
        quartile_points(axes, table, "width", column, label=label, **style.series(index))
    axes.set(xlabel="Width m", ylabel="Misclassified (%)")
    style.log_scale(axes, "x", [4, 16, 64, 256, 1024])
    style.legend(figure)
    style.footnote(figure, "Points: median over seeds. Bars: quartiles.")
    return figure
