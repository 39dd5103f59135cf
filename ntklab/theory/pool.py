"""The theory on real data: for P training points drawn from the M points of a Gram matrix.

Those M points with their labels are a *pool*, and the M - P that are not drawn are the test set.
This module predicts the test error of kernel regression and of gradient descent, by applying
`theory.curves` and `theory.descent` to the matrix's eigenvalues. Each eigenvector is a "degree".
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory.curves import LearningCurve, learning_curve
from ntklab.theory.descent import TrainingCurve, curve_of
from ntklab.theory.dynamics import Dynamics
from ntklab.theory.gram import GramSpectrum, as_gram, eigenmodes, gram_spectrum
from ntklab.theory.resolvent import OnPool
from ntklab.theory.spectrum import Spectrum, non_negative_vector

MOST_OF_THE_DATA = 1 / 4  # the theory is in its range up to this share P / M
INITIAL_DRAWS = 64  # so many draws of the initial function stand for it in a simulation
STEADY_BELOW = 0.7  # the top eigenfunction is steady if the variance of its square is below this

Gram = ArrayLike | GramSpectrum
"""A kernel's matrix; or its `gram_spectrum`, which saves diagonalizing it again."""


class Modes(NamedTuple):
    """The spectrum of a Gram matrix divided by M, and the labels' power in its eigenvectors."""

    spectrum: Spectrum
    power: Float[np.ndarray, " M"]
    """The mean square in each mode of the training labels' mean, plus any initial function's."""
    noise: float = 0.0
    """The training labels' variance, summed over the outputs."""
    overlap: Float[np.ndarray, " M"] | None = None
    """Where labels are flipped, the training labels' mean ȳ differs from the test labels y. This is
    each mode's share of the inner product of ȳ with ȳ - y."""
    distance: float = 0.0
    """The mean square of ȳ - y."""


def singular_note(spectrum: Spectrum, samples: Float[np.ndarray, " P"]) -> tuple[str, ...]:
    """A note if the matrix is singular. The theory assumes generic eigenvectors, which it lacks.

    There is no note if the rank is above 95% of full, or if all `samples` are below a tenth of it.
    """
    zero = np.isinf(spectrum.log_eigenvalues)
    rank = int((~zero).sum())
    if rank > 0.95 * len(zero) or samples.max() < rank / 10:
        return ()
    return (
        f"The Gram matrix has rank {rank} of {len(zero)}, so the theory may be outside its range, "
        f"most of all near {rank} samples and beyond. Compare it with `measured`.",
    )


def _range_notes(spectrum: Spectrum, samples: Float[np.ndarray, " P"]) -> tuple[str, ...]:
    size, notes = spectrum.max_degree + 1, singular_note(spectrum, samples)
    if samples.max() >= size:
        raise Refusal(
            f"samples goes up to {samples.max():g}, which leaves none of the {size} points to test "
            f"on; keep it below {size}"
        )
    if samples.max() > MOST_OF_THE_DATA * size:
        notes += (
            f"Above {int(MOST_OF_THE_DATA * size)} samples, a quarter of the {size} points, the "
            "theory is outside its range.",
        )
    return notes


def held_out_curve(modes: Modes, samples: ArrayLike, ridge: float) -> LearningCurve:
    """Predict kernel regression's error on the M - P points left out, for each P in `samples`.

    On those points, regression with a ridge is exactly interpolation with the matrix
    gram + ridge·I. An interpolant has no error on its P training points, so the error that the
    theory predicts over all M points is all on the others: it is multiplied by M / (M - P). Noise
    is a target with the same power in every mode, which the test labels then lack.
    """
    counts, size = non_negative_vector("samples", samples), len(modes.power)
    notes = _range_notes(modes.spectrum, counts)
    shifted = modes.spectrum.eigenvalues + checks.non_negative("ridge", ridge) / size
    power = modes.power + modes.noise / size
    curve = learning_curve(Spectrum.from_eigenvalues(shifted, np.ones(size)), power, counts)
    factor = (size / (size - counts))[:, None]
    from_degree = factor * curve.error_from_degree * (modes.power / np.where(power > 0, power, 1))
    error = factor[:, 0] * curve.error - modes.noise + modes.distance
    if modes.overlap is not None:
        # The share of each mode that is learned is P λ / (P λ + κ), with κ the effective ridge.
        learned = np.outer(counts, shifted)
        learned /= np.maximum(learned + curve.kappa[:, None], 1e-300)
        error -= 2 * (factor * (1 - learned)) @ modes.overlap
    with np.errstate(invalid="ignore"):  # at the peak, both errors are infinite
        from_noise = error - from_degree.sum(axis=1)
    return replace(
        curve,
        error=np.maximum(error, 0),
        error_in_degree=factor * curve.error_in_degree - modes.noise / size,
        error_from_degree=from_degree,
        error_from_noise=from_noise,
        notes=curve.notes + notes,
    )


@dataclass(frozen=True, eq=False)
class Pool:
    """M points with their kernel and their labels."""

    kernel: GramSpectrum
    y: Float[np.ndarray, "M C"]
    """Each point's mean label, when it is trained on."""
    y_test: Float[np.ndarray, "M C"]
    """The label that each point is scored against, when it is left out."""
    modes: Modes
    is_steady: bool
    """Whether the top eigenvector is nearly as large at one point as at another."""

    @classmethod
    def of(
        cls,
        gram: Gram,
        y: ArrayLike,
        noise: float = 0.0,
        y_test: ArrayLike | None = None,
        initial: ArrayLike | None = None,
    ) -> "Pool":
        """The pool of a Gram matrix.

        The training labels have the mean `y` and the variance `noise`, and the test labels are
        `y_test`, by default `y`. `initial` is the covariance of the initial function, if any.
        """
        kernel = gram if isinstance(gram, GramSpectrum) else gram_spectrum(gram)
        size, functions = len(kernel.gram), kernel.eigenfunctions
        labels = checks.labels("y", y, size)
        test_labels = labels if y_test is None else np.asarray(y_test)
        # The coefficients of ȳ and of ȳ - y in the eigenfunctions, which have a mean square of 1.
        coefficients = functions.T @ labels / size
        shift_coefficients = functions.T @ (labels - test_labels) / size
        power = (coefficients**2).sum(axis=1)
        if initial is not None:
            covariance, rounding = as_gram("initial", initial)
            if covariance.shape != kernel.gram.shape:
                raise Refusal(f"initial must have the shape of gram, not {covariance.shape}")
            variances = np.maximum((functions * (covariance @ functions)).sum(axis=0), 0) / size**2
            power += labels.shape[1] * variances
            # For simulations, draws of the initial function become further columns of labels.
            eigenvalues, basis, _ = eigenmodes("initial", covariance, rounding)
            normal = np.random.default_rng(0).standard_normal((size, INITIAL_DRAWS))
            draws = basis @ (
                eigenvalues[:, None] ** 0.5 * (normal * (labels.shape[1] / INITIAL_DRAWS) ** 0.5)
            )
            labels, test_labels = np.c_[labels, draws], np.c_[test_labels, draws]
        spectrum = Spectrum.from_eigenvalues(kernel.eigenvalues, np.ones(size))
        overlap = (
            (coefficients * shift_coefficients).sum(axis=1) if shift_coefficients.any() else None
        )
        modes = Modes(spectrum, power, noise, overlap, distance=(shift_coefficients**2).sum())
        is_steady = bool(np.var(functions[:, 0] ** 2) < STEADY_BELOW)
        return cls(kernel, y=labels, y_test=test_labels, modes=modes, is_steady=is_steady)

    def training_curve(self, samples: int, dynamics: Dynamics) -> TrainingCurve:
        """Predict descent's held-out error and training loss, on `samples` of the M points."""
        modes, values = self.modes, self.modes.spectrum.eigenvalues
        notes = _range_notes(modes.spectrum, np.array([float(samples)]))
        # The equation for the effective ridge. A mode's `mass` is its part of the trace.
        equation = OnPool(values, mass=values, samples=samples)
        shift = modes.overlap, modes.distance
        curve = curve_of(equation, dynamics, modes.power, modes.noise, self.is_steady, shift)
        return replace(curve, notes=curve.notes + notes)


def given_pool(
    gram: Gram, y: ArrayLike, noise_var: float, initial: ArrayLike | None = None
) -> Pool:
    """The pool of a user's arguments. `noise_var` is the label noise's variance in each output."""
    outputs = np.shape(y)[1] if np.ndim(y) == 2 else 1
    return Pool.of(gram, y, checks.non_negative("noise_var", noise_var) * outputs, initial=initial)
