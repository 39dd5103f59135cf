"""The classical picture: polynomials of growing degree through 16 noisy points on a parabola."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.kernels.regression import regress
from ntklab.lecture.tools import FigureOptions, quartile_note, quartile_points, quartiles
from ntklab.plots import style
from ntklab.sphere import gegenbauer

X, GRID, NOISE = np.linspace(-1, 1, 16), np.linspace(-1, 1, 401), 0.2


def _parabola(x: np.ndarray) -> np.ndarray:
    return 2 * x**2 + 0.5 * x - 1


def _labels(seed: int) -> np.ndarray:
    return _parabola(X) + NOISE * np.random.default_rng(seed).standard_normal(len(X))


def _fit(degree: int, y: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
    """Fit the labels `y` by least squares in Legendre polynomials up to `degree`.

    Return the fit's values on GRID, and its training and test errors by name. The test error is
    the one expected against fresh noisy labels.
    """
    basis = gegenbauer(3, degree, np.r_[X, GRID])
    rows = basis.T @ basis[:, : len(X)]
    on_x, on_grid = np.split(regress(rows[: len(X)], y, rows, 0.0).prediction, [len(X)])
    test_error = np.mean((on_grid - _parabola(GRID)) ** 2) + NOISE**2
    return on_grid, {"train_error": np.mean((on_x - y) ** 2), "test_error": test_error}


def fits(options: FigureOptions) -> pd.DataFrame:
    """The data, the target, and the fits of three degrees with their errors."""
    y = _labels(0)
    parts = [pd.DataFrame({"part": "data", "x": X, "y": y})]
    parts.append(pd.DataFrame({"part": "target", "x": GRID, "y": _parabola(GRID)}))
    for degree in (1, 2, 15):
        curve, errors = _fit(degree, y)
        columns = {"part": "fit", "degree": degree, "x": GRID, "y": curve, **errors}
        parts.append(pd.DataFrame(columns))
    return pd.concat(parts)


def draw_fits(table: pd.DataFrame) -> Figure:
    """Degrees 1, 2 and 15 through 16 noisy points."""
    figure, grid = style.new_figure(1, 3, (14, 6.3), sharey=True)
    data, target = (table[table.part == part] for part in ("data", "target"))
    words = ("Underfitting", "Desired", "Overfitting")
    for axes, word, (degree, fit) in zip(grid, words, table.groupby("degree"), strict=True):
        axes.plot(target.x, target.y, "--", color=style.GREY, label="Target")
        axes.plot(fit.x, fit.y, color=style.RED, label="Fit")
        style.points(axes, data.x, data.y, color=style.BLUE, label="Training data")
        train, test = fit.train_error.iloc[0], fit.test_error.iloc[0]
        title = f"{word}: degree {degree:.0f}\ntraining error {train:.2f}\ntest error {test:.2f}"
        axes.set(title=title, xlabel="x", ylim=(-2, 2.5), xticks=(-1, 0, 1))
    grid[0].set_ylabel("y")
    style.legend(figure, columns=3)
    return figure


def u_curve(options: FigureOptions) -> pd.DataFrame:
    """The training and the test error at each degree, over many draws of the noise."""
    draws = [
        {"degree": degree, **_fit(degree, _labels(seed))[1]}
        for seed in range(options.seeds_or(400, 50))
        for degree in range(16)
    ]
    return quartiles(pd.DataFrame(draws), ["degree"])


def draw_u_curve(table: pd.DataFrame) -> Figure:
    """The classical test error against the degree."""
    figure, (axes,) = style.new_figure(title="The classical U-curve, with 16 examples")
    quartile_points(axes, table, "degree", "test_error", label="Test", **style.series(3))
    shown = table[table.degree < 15]
    quartile_points(axes, shown, "degree", "train_error", label="Training\n(0 at degree 15)")
    axes.axhline(NOISE**2, color=style.GREY, linestyle="--", label="Label noise")
    axes.set(xlabel="Degree of the polynomial", ylabel="Mean squared error", xticks=range(16))
    style.log_scale(axes, "y")
    style.legend(figure)
    quartile_note(figure, table, "noise draw")
    return figure
