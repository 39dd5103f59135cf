"""A population of neurons with tuning curves on a ring, after Bordelon and Pehlevan (2022).

A "code" is the population at one tuning width. Its kernel is the mean over the neurons of the
product of their responses to two stimuli. A `pool` holds that kernel and a target's labels at all
360 stimuli. Kernel regression trains on random subsets of the pool, and is tested on the rest.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    number,
    setting,
    several,
    whole,
)
from ntklab.plots import style
from ntklab.plots.theory import SAMPLES, SIMULATED
from ntklab.prediction.gram.curves import simulated_curve
from ntklab.prediction.gram.splits import Points
from ntklab.theory.gram import gram_spectrum
from ntklab.theory.pool import given_pool

ANGLES = np.arange(360)  # the stimuli, in degrees
SIZES = (1, 2, 3, 4, 6, 8, 11, 16, 23, 32, 45, 64, 90, 128)
MODES_SHOWN = 41


@dataclass(frozen=True, kw_only=True)
class PopulationCode(LectureFigure):
    """Tuning curves on a ring: their spectra, and which targets each learns from few examples."""

    seconds = 5
    tuning_widths: tuple[float, ...] = setting(
        (10.0, 40.0), several(number(3, 90), most=4), "The widths σ of the curves, in degrees."
    )
    frequencies: tuple[int, ...] = setting(
        (1, 6), several(whole(0, 20), 2, 2), "The two targets are cos kθ, with these k."
    )
    neurons: int = setting(360, whole(3, 10_000), "Their preferred angles are evenly spaced.")
    ridge: float = setting(0.01, number(1e-6, 100), "The ridge. The kernel's diagonal is about 1.")

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(2, 2, (14, 9.5))

    def responses(self, width: float) -> Float[np.ndarray, "stimulus neuron"]:
        """exp((cos(θ − θᵢ) − 1) / σ²) for the preferred angles θᵢ, scaled to a mean square of 1."""
        preferred = 360 * np.arange(self.neurons) / self.neurons
        cosine = np.cos(np.radians(ANGLES[:, None] - preferred))
        rates = np.exp((cosine - 1) / np.radians(width) ** 2)
        return rates / np.sqrt(np.mean(rates**2))

    def compute(self) -> pd.DataFrame:
        """For each code: the first neuron's curve, the eigenvalues, and two learning curves."""
        parts = []
        for width in self.tuning_widths:
            x = self.responses(width)
            modes = gram_spectrum(x @ x.T / self.neurons)
            values = modes.eigenvalues[:MODES_SHOWN]
            tables = [{"angle": ANGLES, "response": x[:, 0]}]
            tables.append({"mode": 1 + np.arange(MODES_SHOWN), "eigenvalue": values})
            for frequency in self.frequencies:
                y = np.cos(frequency * np.radians(ANGLES))
                pool = given_pool(modes, y / np.sqrt(np.mean(y**2)), 0.0)
                curve, (mean, error, _) = simulated_curve(Points.of(pool), SIZES, self.ridge)
                place: dict[str, Any] = {"frequency": frequency, "samples": SIZES}
                errors = {"theory_error": curve.error, "test_error": mean, "test_error_sem": error}
                tables.append(place | errors)
            parts += [pd.DataFrame(table).assign(tuning_width=width) for table in tables]
        return pd.concat(parts)

    def _title(self, table: pd.DataFrame) -> str:
        """State the finding only if the broadest code wins at low frequency, the narrowest at high.

        To win is to have under half the other's error at some size, and never 1.2 times as much.
        """
        errors = table.pivot_table("test_error", ["frequency", "samples"], "tuning_width")
        ratio = (errors.iloc[:, -1] / errors.iloc[:, 0]).groupby("frequency")  # broad over narrow
        (slow_least, fast_least), (slow_most, fast_most) = ratio.min(), ratio.max()
        if slow_least < 1 / 2 and slow_most < 1.2 and fast_most > 2 and fast_least > 1 / 1.2:
            return "Broad tuning learns a slow target from fewer examples, and narrow a fast one"
        return "What a population code learns from few examples"

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        tuning, spectrum, *learning = panels
        for index, (width, code) in enumerate(table.groupby("tuning_width")):
            series, label = style.series(index), f"σ = {width:g}°"
            colour, curve = series["color"], code.dropna(subset="angle")
            tuning.plot(curve.angle - 180, np.roll(curve.response, 180), color=colour, label=label)
            modes = code[code.eigenvalue > 1e-8]
            style.points(spectrum, modes["mode"], modes.eigenvalue, size=0.7, **series)
            for axes, (_, part) in zip(learning, code.groupby("frequency"), strict=True):
                style.line(axes, part.samples, part.theory_error, color=colour)
                style.points(axes, part.samples, part.test_error, part.test_error_sem, **series)
        tuning.set(title=f"One of {self.neurons} neurons", ylabel="Response")
        tuning.set(xlabel="Stimulus θ (degrees)", xticks=range(-180, 181, 90))
        spectrum.set(title="The kernel's spectrum", xlabel="Mode ρ", ylabel="Eigenvalue λ")
        style.log_scale(spectrum, "y")
        for axes, k in zip(learning, self.frequencies, strict=True):
            title = f"The target cos {'' if k == 1 else k}θ" if k else "A constant target"
            style.log_log(axes, title=title, xlabel=SAMPLES, ylabel="Test error")
        note = f"{SIMULATED} Lines: the theory, which is only a rough guide on a ring. "
        note += f"Ridge {self.ridge:g}. After Bordelon and Pehlevan (2022)."
        return Caption(self._title(table), note, "Tuning width")
