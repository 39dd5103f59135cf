"""The spectrum of the part of a population's responses that repeats from trial to trial.

Noise that is independent between trials adds to a kernel's diagonal, and so flattens its spectrum.
Cross-validated PCA (Stringer et al. 2019) removes that. It takes the eigenvectors u_ρ from one half
of the repeats, and their variances from the product with the other half, whose noise is unrelated:

    λ_ρ = u_ρᵀ X₁ X₂ᵀ u_ρ / (M N),    for M stimuli and N neurons.

X₁ and X₂ are the M × N responses in the two halves, and ρ is a mode's rank.

Small λ_ρ can be negative, and the estimate is biased where the eigenvectors are mostly noise
(Pospisil and Pillow 2024).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab._util import checks

# A mode is trusted if the signal is at least this share of its variance in one half of the repeats.
# For one mode among noise, the bias is then at most about a tenth.
LEAST_SIGNAL = 0.5
# The exponent is fitted to at least so many modes, and to at most this share of the stimuli: the
# later eigenvalues of a finite sample are not the population's.
FEWEST_MODES, MOST_OF_THE_STIMULI = 5, 0.1
HALVINGS, STUDENTS_T = 8, 2.31  # the stimuli are halved so many times; and t for a 95% interval
NOISE_BIAS = 0.015  # about what the bias of the last trusted modes adds to the exponent
MOST_BENT = 0.2  # a power law misses log λ by at most this, in the root mean square
WIDEST = 0.13  # no exponent is given whose interval reaches further than this to each side


class Halves(NamedTuple):
    """The kernels of two halves of the repeats, X₁ X₁ᵀ / N and X₂ X₂ᵀ / N, and X₁ X₂ᵀ / N."""

    first: Float[np.ndarray, "M M"]
    second: Float[np.ndarray, "M M"]
    between: Float[np.ndarray, "M M"]

    def centred(self, stimuli: np.ndarray) -> "Halves":
        """The three kernels on these `stimuli`, less each neuron's mean response to them."""
        parts = [kernel[np.ix_(stimuli, stimuli)] for kernel in self]
        for part in parts:
            part -= part.mean(axis=0)
            part -= part.mean(axis=1, keepdims=True)
        return Halves(*parts)

    def variances(self) -> tuple[Float[np.ndarray, " M"], Float[np.ndarray, " M"]]:
        """Each mode's plain and cross-validated variance. Each half gives the modes in turn."""
        both = []
        for kernel in self.first, self.second:
            values, vectors = np.linalg.eigh(kernel)
            both.append([values, np.einsum("ij,ij->j", vectors, self.between @ vectors)])
        plain, validated = np.mean(both, axis=0)[:, ::-1] / len(self.first)
        return plain, np.where(plain > 1e-13 * plain[0], validated, 0)  # the rest is rounding


@dataclass(frozen=True, eq=False, repr=False)
class SignalSpectrum(checks.BriefRepr):
    """The cross-validated spectrum of a population's responses, from `signal_spectrum`."""

    eigenvalues: Float[np.ndarray, " M"]
    """The signal's variance in each mode, in the units of `GramSpectrum.eigenvalues`."""
    trusted: int
    """How many of the first can be trusted. The later ones are too low, or negative."""
    exponent: float | None
    """α in λ_ρ ∝ ρ^-α, for the responses about their means. None if it cannot be told."""
    interval: tuple[float, float] | None
    """Its 95% interval, which allows for the noise and for the finite number of stimuli."""
    statement: str


def _trusted(plain: np.ndarray, validated: np.ndarray) -> int:
    is_signal = (validated >= LEAST_SIGNAL * plain) & (validated > 0)
    return int(np.argmin(np.r_[is_signal, False]))


def _line(variances: np.ndarray) -> tuple[float, float]:
    """α from a line through log λ_ρ against log ρ, and the root mean square of what it misses.

    The later, crowded modes get less weight.
    """
    if variances.min() <= 0:
        return np.nan, np.nan
    modes = np.arange(1, len(variances) + 1)
    line = np.polyfit(np.log(modes), np.log(variances), 1, w=modes**-0.25)
    return -line[0], np.sqrt(np.mean((np.polyval(line, np.log(modes)) - np.log(variances)) ** 2))


def _corrected(halves: Halves, whole: float, modes: int) -> tuple[float, float]:
    """The exponent and the half-width of its interval, from the `whole` fit to so many `modes`.

    The fit is repeated on random halves of the stimuli. Their spread gives its standard error.
    And a sample of stimuli flattens the spectrum by an amount that goes as 1 / M, so the bias of
    the whole fit is about its distance from the mean fit to a half. The interval reaches from no
    correction to 1.5 times that bias, and is widened by the standard error and by NOISE_BIAS.
    """
    rng, count = np.random.default_rng(0), len(halves.first)
    parts = (half for _ in range(HALVINGS) for half in np.array_split(rng.permutation(count), 2))
    slopes = np.array([_line(halves.centred(part).variances()[1][:modes])[0] for part in parts])
    standard_error = np.sqrt(np.mean((slopes[::2] - slopes[1::2]) ** 2)) / 2
    correction = 0.75 * (whole - slopes.mean())
    return whole + correction, abs(correction) + NOISE_BIAS + STUDENTS_T * standard_error


def _exponent(halves: Halves) -> tuple[float | None, tuple[float, float] | None, str]:
    """The power law's exponent and its interval, if they can be told; and a sentence on that."""
    plain, validated = halves.centred(np.arange(count := len(halves.first))).variances()
    modes = min(_trusted(plain, validated), int(MOST_OF_THE_STIMULI * count))
    unknown, more = "Its exponent cannot be told:", "More stimuli or repeats would help."
    if modes < FEWEST_MODES:
        why = f"that takes {FEWEST_MODES} clear modes, and ten stimuli for each"
        return None, None, f"{unknown} {why}. {more}"
    whole, missed = _line(validated[:modes])
    if missed > MOST_BENT:
        return None, None, f"{unknown} its first {modes} modes follow no power law."
    exponent, margin = map(float, _corrected(halves, whole, modes))
    if not margin <= WIDEST:
        return None, None, f"{unknown} it is uncertain by over ±{WIDEST}. {more}"
    low, high = exponent - margin, exponent + margin
    text = (
        f"Its power-law exponent is {exponent:.2f}, with the 95% interval [{low:.2f}, {high:.2f}], "
        f"from the first {modes} modes about the mean."
    )
    return exponent, (low, high), text


def cross_validated(halves: Halves) -> SignalSpectrum:
    """The signal's spectrum, how far it can be trusted, and its exponent."""
    plain, validated = halves.variances()
    trusted, (exponent, interval, text) = _trusted(plain, validated), _exponent(halves)
    opening = f"The signal's spectrum can be trusted down to mode {trusted}."
    opening = opening if trusted else "No mode of the signal's spectrum stands out from the noise."
    return SignalSpectrum(validated, trusted, exponent, interval, f"{opening} {text}")
