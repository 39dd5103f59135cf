"""How many examples does it take to reach a given error?"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ntklab import checks
from ntklab.theory.curves import LearningCurve, learning_curve, tail_is_learned
from ntklab.theory.spectrum import Spectrum, non_negative_vector

MOST_SAMPLES = 10**15


@dataclass(frozen=True)
class SampleSize:
    """How many examples reach a given error, as a number and as a sentence."""

    samples: int | None
    """The smallest P that reaches the error; None if none does."""
    statement: str


def _grid(most: int) -> np.ndarray:
    return np.unique(np.r_[0, np.geomspace(1, max(most, 1), 1500).round()].clip(max=most))


def first_to_reach(
    curve_at: Callable[[np.ndarray], LearningCurve], error: float, most: int, beyond: str
) -> SampleSize:
    """Find the smallest P in 0..`most` at which the learning curve is at most `error`.

    `curve_at` gives the curve at an array of P. A curve can rise again, so it is scanned before it
    is bisected. `beyond` is the sentence that says why the search ends at `most`.
    """
    error = checks.positive("the target error", error)
    grid = _grid(most)
    errors = curve_at(grid).error
    if not (reached := errors <= error).any():
        return SampleSize(
            None,
            f"No number of examples up to {most:,} reaches an error of {error:g}; the lowest "
            f"is {errors.min():.3g}. {beyond}".strip(),
        )
    index = int(np.argmax(reached))
    low, high = int(grid[max(index - 1, 0)]), int(grid[index])
    while high - low > 1:
        middle = (low + high) // 2
        is_enough = curve_at(np.array([middle])).error[0] <= error
        low, high = (low, middle) if is_enough else (middle, high)
    text = f"The theory reaches an error of {error:g} with {high:,} examples."
    if not reached[index:].all():
        again = grid[index:][~reached[index:]]
        text += f" It is above that again between about {again[0]:,.0f} and {again[-1]:,.0f}."
    return SampleSize(high, " ".join([text, *curve_at(np.array([high])).notes]))


def samples_needed(
    spectrum: Spectrum,
    target_power: ArrayLike,
    error: float,
    ridge: float = 0.0,
    noise_var: float = 0.0,
    *,
    initial: Spectrum | None = None,
) -> SampleSize:
    """The smallest P at which `learning_curve`, with the same arguments, is at most `error`."""

    def curve_at(samples: np.ndarray) -> LearningCurve:
        return learning_curve(spectrum, target_power, samples, ridge, noise_var, initial=initial)

    checks.instance("spectrum", spectrum, Spectrum)
    power = non_negative_vector("target_power", target_power)[: spectrum.max_degree + 1]
    unlearnable = power[np.isinf(spectrum.log_eigenvalues[: len(power)])].sum()
    if unlearnable > checks.positive("the target error", error):
        return SampleSize(
            None,
            f"No number of examples reaches an error of {error:g}: the target has a power of "
            f"{unlearnable:.3g} in modes that this kernel cannot learn.",
        )
    grid = _grid(MOST_SAMPLES)
    late = tail_is_learned(spectrum, grid, curve_at(grid).kappa)
    if not late.any():
        return first_to_reach(curve_at, error, MOST_SAMPLES, "")
    beyond = f"To look further, the spectrum needs degrees beyond {spectrum.max_degree}."
    return first_to_reach(curve_at, error, int(grid[np.argmax(late) - 1]), beyond)
