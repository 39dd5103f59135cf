"""Double descent: in random features, and in networks that are trained."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.config import Data, Training
from ntklab.data.sources import load_task
from ntklab.data.task import accuracy, squared_error
from ntklab.families.public import analytic_nngp, init
from ntklab.kernels.regression import regress
from ntklab.lecture.tools import FigureOptions, Parts, quartile_note, quartile_points, quartiles
from ntklab.model.mlp import MLP
from ntklab.plots import style
from ntklab.training.routine import train_seeds
from ntklab.training.seeds import cell_key
from ntklab.training.setup import Setup

EXAMPLES = 100
WIDTHS = (2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
FEATURES = (5, 10, 20, 35, 50, 70, 85, 94, 100, 106, 115, 140, 200, 400, 1000, 3000, 10000)


def random_features(options: FigureOptions) -> pd.DataFrame:
    """The test error of minimum-norm fits on an untrained network's first `features` units."""
    net, data = MLP(depth=1, b_std=0.0), Data(dim=10, train=EXAMPLES, test=500, noise_var=0.05)
    draws = []
    for seed in range(options.seeds_or(60, 8)):
        task = load_task(data, seed)
        first, _ = init(net, cell_key(seed), data.dim, max(FEATURES))
        units = np.maximum(net.w_std / data.dim**0.5 * task.points @ np.asarray(first.w, float), 0)
        kernels: dict[float, Any] = {n: units[:, :n] @ units[:EXAMPLES, :n].T for n in FEATURES}
        for count, rows in {**kernels, np.inf: analytic_nngp(net, task.points, task.x)}.items():
            f = regress(rows[:EXAMPLES], task.y, rows[EXAMPLES:], 0.0).prediction
            draws.append({"features": count, "test_error": squared_error(f, task.y_test)})
    return quartiles(pd.DataFrame(draws), ["features"])


def draw_random_features(table: pd.DataFrame) -> Figure:
    """The peak at features = P, on random features."""
    figure, (axes,) = style.new_figure(title="Double descent on random ReLU features")
    finite = np.isfinite(table.features)
    quartile_points(axes, table[finite], "features", "test_error", label="Minimum-norm fit")
    limit = table.test_error[~finite].item()
    axes.axhline(limit, color=style.text_colour(), label="Kernel limit, N → ∞")
    axes.axvline(EXAMPLES, color=style.GREY, linestyle=":", label=f"N = P = {EXAMPLES}")
    style.log_log(axes, xlabel="Features N", ylabel="Test error")
    style.legend(figure)
    quartile_note(figure, table, "draw")
    return figure


def trained_networks(options: FigureOptions) -> Parts:
    """The error rates by width of depth-1 networks trained on 400 digits, 15% mislabelled."""
    task, rng = load_task(Data("digits", train=400, test=1000)), np.random.default_rng(0)
    digits = task.y.argmax(axis=1)
    digits[:60] = (digits[:60] + rng.integers(1, 10, 60)) % 10  # the rows are already shuffled
    task = replace(task, y=np.eye(10)[digits])
    training = Training(steps=6000, optimizer="adam", learning_rate=0.02, checkpoints=1)
    widths = options.widths_or(WIDTHS, (4, 16, 64, 512))
    for width in widths:
        draws = []
        for seed in range(options.seeds_or(3, 1)):
            setup = Setup.of(MLP(depth=1), task, training, width, is_compared=False)
            fitted = train_seeds(setup, [(0, width, seed)], []).fitted()
            sets = {"train": (task.x, task.y), "test": (task.x_test, task.y_test)}
            wrong = {k: 100 * (1 - accuracy(fitted.predict(x), y)) for k, (x, y) in sets.items()}
            draws.append({"width": width, **{f"{k}_percent_wrong": v for k, v in wrong.items()}})
        yield quartiles(pd.DataFrame(draws), ["width"]), width / sum(widths)


def draw_trained_networks(table: pd.DataFrame) -> Figure:
    """Double descent in trained networks, on digits."""
    title = "Deep double descent, in miniature: 400 digits, 15% mislabelled"
    figure, (axes,) = style.new_figure(title=title)
    quartile_points(axes, table, "width", "test_percent_wrong", label="Test", **style.series(3))
    quartile_points(axes, table, "width", "train_percent_wrong", label="Training")
    axes.set(xlabel="Width m", ylabel="Misclassified (%)")
    style.log_scale(axes, "x")
    style.legend(figure)
    quartile_note(figure, table, "seed")
    return figure
