"""The classical picture: polynomials of growing degree through noisy points on a parabola."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab.kernels.regression import regress
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    number,
    seeds_setting,
    setting,
    several,
    whole,
)
from ntklab.lecture.tools import (
    quartile_note,
    quartile_points,
    quartiles,
)
from ntklab.plots import style
from ntklab.theory.sphere import gegenbauer

GRID, TRUE_DEGREE = np.linspace(-1, 1, 401), 2
DEGREE = whole(0, 20)  # beyond it, rounding would spoil a fit through evenly spaced points


def _parabola(x: np.ndarray) -> np.ndarray:
    return 2 * x**2 + 0.5 * x - 1


@dataclass(frozen=True, kw_only=True)
class _Polynomials(LectureFigure):
    examples: int = setting(16, whole(3, 1000), "The number of evenly spaced points.")
    noise_std: float = setting(0.2, number(0.001, 10), "The standard deviation of the label noise.")

    @property
    def x(self) -> np.ndarray:
        return np.linspace(-1, 1, self.examples)

    def labels(self, seed: int) -> np.ndarray:
        noise = np.random.default_rng(seed).standard_normal(self.examples)
        return _parabola(self.x) + self.noise_std * noise

    def fit(self, degree: int, y: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Fit the labels `y` by least squares in Legendre polynomials up to `degree`.

        Return the fit's values on GRID, and its training and test errors by name. The test error is
        the one expected against fresh noisy labels.
        """
        basis, count = gegenbauer(3, degree, np.r_[self.x, GRID]), self.examples
        rows = basis.T @ basis[:, :count]
        on_x, on_grid = np.split(regress(rows[:count], y, rows, 0.0).prediction, [count])
        test_error = np.mean((on_grid - _parabola(GRID)) ** 2) + self.noise_std**2
        return on_grid, {"train_error": np.mean((on_x - y) ** 2), "test_error": test_error}


@dataclass(frozen=True, kw_only=True)
class PolynomialFits(_Polynomials):
    """Polynomials of three degrees through noisy points."""

    degrees: tuple[int, ...] = setting((1, 2, 15), several(DEGREE, most=4), "One for each panel.")

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(1, len(self.degrees), (14, 6.3), sharey=True, legend_columns=3)

    def compute(self) -> pd.DataFrame:
        """The data, the target, and the fits with their errors."""
        y = self.labels(0)
        parts = [pd.DataFrame({"part": "data", "x": self.x, "y": y})]
        parts.append(pd.DataFrame({"part": "target", "x": GRID, "y": _parabola(GRID)}))
        for degree in self.degrees:
            curve, errors = self.fit(degree, y)
            columns = {"part": "fit", "degree": degree, "x": GRID, "y": curve, **errors}
            parts.append(pd.DataFrame(columns))
        return pd.concat(parts)

    def _heading(self, degree: float, train: float, test: float) -> str:
        """The true degree is desired, if its test error is near the floor that the noise sets."""
        word = "Degree"
        if degree == TRUE_DEGREE and test < 1.5 * self.noise_std**2:
            word = "Desired: degree"
        elif degree < TRUE_DEGREE and min(train, test) > 1.5 * self.noise_std**2:
            word = "Underfitting: degree"
        elif degree > TRUE_DEGREE and test > 2 * max(train, self.noise_std**2):
            word = "Overfitting: degree"
        digits = max(2, 1 - int(np.log10(self.noise_std**2)))
        errors = f"training error {train:.{digits}f}\ntest error {test:.{digits}f}"
        return f"{word} {degree:.0f}\n{errors}"

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        data, target = (table[table.part == part] for part in ("data", "target"))
        ylim = min(-2, data.y.min() - 0.3), max(2.5, data.y.max() + 0.3)
        for axes, (degree, fit) in zip(panels, table.groupby("degree"), strict=True):
            axes.plot(target.x, target.y, "--", color=style.GREY, label="Target")
            axes.plot(fit.x, fit.y, color=style.RED, label="Fit")
            style.points(axes, data.x, data.y, color=style.BLUE, label="Training data")
            title = self._heading(degree, fit.train_error.iloc[0], fit.test_error.iloc[0])
            axes.set(title=title, xlabel="x", ylim=ylim, xticks=(-1, 0, 1))
        panels[0].set_ylabel("y")
        return Caption()


@dataclass(frozen=True, kw_only=True)
class UCurve(_Polynomials):
    """The classical test error against the degree."""

    seconds = 5
    max_degree: int = setting(15, whole(1, 20), "The last degree that is fitted.")
    seeds: int = seeds_setting(400, rough=50)

    def compute(self) -> pd.DataFrame:
        """The training and the test error at each degree, over many draws of the noise."""
        draws = [
            {"degree": degree, **self.fit(degree, self.labels(seed))[1]}
            for seed in range(self.seeds)
            for degree in range(self.max_degree + 1)
        ]
        return quartiles(pd.DataFrame(draws), ["degree"])

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), exact, errors = panels, self.examples - 1, table.test_error
        quartile_points(axes, table, "degree", "test_error", label="Test", **style.series(3))
        label = "Training" + (f"\n(0 from degree {exact})" if exact <= self.max_degree else "")
        quartile_points(axes, table[table.degree < exact], "degree", "train_error", label=label)
        axes.axhline(self.noise_std**2, color=style.GREY, linestyle="--", label="Label noise")
        ticks = table.degree[:: 1 if len(table) <= 16 else 2]
        axes.set(xlabel="Degree of the polynomial", ylabel="Mean squared error", xticks=ticks)
        style.log_scale(axes, "y")
        is_u = min(errors.iloc[0], errors.iloc[-1]) > 1.2 * errors.min()
        title = "The classical U-curve" if is_u else "The error against the degree"
        return Caption(
            f"{title}, with {self.examples} examples", quartile_note(table, "noise draw")
        )
