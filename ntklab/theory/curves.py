"""The learning curve that a spectrum predicts (Bordelon, Canatar and Pehlevan, 2020).

A `Spectrum` has an eigenvalue λ_k for each degree k of spherical harmonics, or more generally for
each *level*, a set of N_k modes that share it. Its `mass` is N_k λ_k. Its `neurons` are set only
for one hidden layer of finite width, whose random units shrink the λ_k.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory.mixture import Mixture, Side
from ntklab.theory.resolvent import equation_of
from ntklab.theory.spectrum import Spectrum, non_negative_vector

# The theory is outside its range below FEW_SAMPLES examples, and at dimensions up to LOW_DIM.
FEW_SAMPLES, LOW_DIM = 10, 5


@dataclass(frozen=True, eq=False, repr=False)
class LearningCurve(checks.BriefRepr):
    """The expected squared error of kernel regression, averaged over training sets."""

    samples: Float[np.ndarray, " P"]
    error: Float[np.ndarray, " P"]
    """E_g, against the noise-free target: it excludes the noise floor."""
    kappa: Float[np.ndarray, " P"]
    """κ, the effective ridge."""
    error_in_degree: Float[np.ndarray, "P degree"]
    """The error that lies in each degree, as experiments measure it. Sum: `error - tail_power`."""
    error_from_degree: Float[np.ndarray, "P degree"]
    """The error that each degree of the target causes. It sums to `error - error_from_noise`."""
    error_from_noise: Float[np.ndarray, " P"]
    """The error caused by the label noise, and by `tail_power`, which acts like noise."""
    tail_power: float = 0.0
    """The power of the initial function beyond its last degree."""
    notes: tuple[str, ...] = ()
    """Where the theory is outside its range, if anywhere."""
    measured: Float[np.ndarray, " P"] | None = None
    """For a Gram matrix: the error of regression itself on random splits, at each size."""
    converged: bool = True
    """Whether the equation at finite width was solved at every size."""
    measured_se: Float[np.ndarray, " P"] | None = None
    """The standard error of `measured`."""


def target_of(
    spectrum: Spectrum, target_power: ArrayLike, initial: Spectrum | None
) -> tuple[Float[np.ndarray, " level"], float]:
    """The power that has to be learned: the target's, and that of any `initial` function.

    A function's power in a degree is the mean square of its component in that degree.

    Returns:
        The power in each degree, at least up to the spectrum's last; and the initial function's
        power beyond its own last degree, which is 0 without `initial`.
    """
    checks.instance("spectrum", spectrum, Spectrum)
    powers = [non_negative_vector("target_power", target_power)]
    powers += [] if initial is None else [initial.mass]
    levels = max(spectrum.max_degree + 1, *map(len, powers))
    power = np.sum([np.pad(part, (0, levels - len(part))) for part in powers], axis=0)
    return power, 0.0 if initial is None else initial.tail


def learning_curve(
    spectrum: Spectrum,
    target_power: ArrayLike,
    samples: ArrayLike,
    ridge: float = 0.0,
    noise_var: float = 0.0,
    *,
    initial: Spectrum | None = None,
) -> LearningCurve:
    """Predict the error of k(x)ᵀ (K + ridge·I)⁻¹ y from P examples.

        κ = ridge + tail + Σ N_k λ_k κ / (P λ_k + κ)
        L_k = P λ_k / (P λ_k + κ),    g = Σ N_k L_k² / P
        E_g = ( Σ (1 - L_k)² v_k + g σ² ) / (1 - g)

    Args:
        spectrum: The eigenvalues λ_k, their degeneracies N_k, and the tail, which is the trace
            beyond the last degree. At finite width the λ_k shrink with κ.
        target_power: v_k, the target's mean square in degree k = 0, 1, ... Degrees left out have
            none. Power in a zero mode, or beyond the spectrum, is never learned.
        samples: The values of P.
        ridge: The absolute ridge: it is not scaled by P or by the size of K.
        noise_var: σ², the variance of the label noise.
        initial: For an uncentred network, the spectrum of its NNGP kernel. The initial function
            has to be unlearned, so its power adds to v_k.
    """
    power, tail_power = target_of(spectrum, target_power, initial)
    counts = non_negative_vector("samples", samples)
    ridge, noise = checks.non_negative("ridge", ridge), checks.non_negative("noise_var", noise_var)
    if spectrum.neurons:
        return _at_finite_width(spectrum, np.r_[power, tail_power], counts, ridge, noise)

    def padded(vector: np.ndarray) -> np.ndarray:
        return np.pad(vector, (0, len(power) - len(vector)))

    mass, p_lambda = padded(spectrum.mass), np.outer(counts, padded(spectrum.eigenvalues))
    floor = ridge + spectrum.tail
    kappa = _solve_kappa(spectrum, counts, floor)
    total = p_lambda + kappa[:, None]
    total[total == 0] = np.inf  # a zero mode at κ = 0
    learned = p_lambda / total
    unlearned = np.where(p_lambda > 0, kappa[:, None] / total, 1.0)
    part_of_g = mass / total * learned  # N_k L_k² / P
    with np.errstate(divide="ignore", invalid="ignore"):
        # By κ's equation this is 1 - g, without the cancellation near the interpolation peak.
        one_minus_g = floor / kappa + (mass / total * unlearned).sum(axis=1)
        past_rank = np.where(counts > 0, 1 - _rank(spectrum) / counts, 1.0)
        one_minus_g = np.where(kappa > 0, one_minus_g, past_rank)

        def amplified(source: np.ndarray) -> np.ndarray:
            return np.where(source > 0, source / one_minus_g[:, None], 0.0)

        bias = unlearned**2 * power
        from_degree = amplified(bias)
        from_noise = amplified(part_of_g.sum(axis=1, keepdims=True) * noise + tail_power)[:, 0]
        error = from_degree.sum(axis=1) + from_noise
        in_degree = bias + np.where(part_of_g > 0, part_of_g * (error[:, None] + noise), 0.0)
    notes = _range_notes(spectrum, counts, kappa)
    return LearningCurve(
        samples=counts,
        error=error,
        kappa=kappa,
        error_in_degree=in_degree,
        error_from_degree=from_degree,
        error_from_noise=from_noise,
        tail_power=tail_power,
        notes=notes,
    )


def _at_finite_width(
    spectrum: Spectrum,
    power: Float[np.ndarray, " level"],
    samples: Float[np.ndarray, " P"],
    ridge: float,
    noise: float,
) -> LearningCurve:
    """`learning_curve` for a spectrum at finite width. The last entry of `power` is the tail's.

    The error is a derivative in the ridge. It is taken between two ridges just off the real axis,
    whose difference is free of cancellation. `equation.solve` finds κ at one of them, and the other
    is its conjugate. A `Mixture` gives the errors of a weighted sum of ridge regressions, written
    in two ways as two `Side`s. Here each side is one of the two ridges, with the weight 1.
    """
    rows, unsolved = [], []
    for count in np.maximum(samples, 1e-9):
        equation = equation_of(spectrum, len(power) - 1, count)
        solution = equation.solve(np.array([max(ridge, 1e-10 * spectrum.trace) * (1 + 1e-3j)]))
        sides = (Side(each, np.ones((1, 1))) for each in (solution, solution.conjugate()))
        mixture = Mixture(*sides, count, power, noise)  # type: ignore[call-arg, arg-type]
        test_error, _ = mixture.totals()
        parts = test_error, solution.kappa.real, mixture.in_level(), mixture.from_level()
        rows.append([np.maximum(part[0], 0) for part in parts])
        if not equation.converged:
            unsolved.append(count)
    error, kappa, in_degree, from_degree = map(np.array, zip(*rows, strict=True))
    from_noise = np.maximum(error - from_degree[:, :-1].sum(axis=1), 0)
    wording = "At {:g} samples the equation for this width has not converged."
    notes = tuple(map(wording.format, unsolved))
    notes += _range_notes(spectrum, samples, kappa)
    return LearningCurve(
        samples=samples,
        error=error,
        kappa=kappa,
        error_in_degree=in_degree[:, :-1],
        error_from_degree=from_degree[:, :-1],
        error_from_noise=from_noise,
        tail_power=float(power[-1]),
        notes=notes,
        converged=not unsolved,
    )


def _rank(spectrum: Spectrum) -> float:
    return float(spectrum.degeneracies[np.isfinite(spectrum.log_eigenvalues)].sum())


def _solve_kappa(
    spectrum: Spectrum, samples: Float[np.ndarray, " P"], floor: float
) -> Float[np.ndarray, " P"]:
    """Solve floor/κ + Σ N_k λ_k / (P λ_k + κ) = 1 for κ, at each P in `samples`.

    `floor` is the ridge plus the spectrum's tail. If it is 0, then κ = 0 wherever P ≥ rank. The
    root is sought in log κ.
    """
    from scipy.optimize import elementwise

    mass, values, rank = spectrum.mass, spectrum.eigenvalues, _rank(spectrum)
    kappa = np.zeros(len(samples))
    solve = (samples < rank) | (floor > 0)
    if not solve.any():
        return kappa

    def log_sum(log_kappa: np.ndarray, count: np.ndarray) -> np.ndarray:
        k = np.exp(log_kappa)
        return np.log(floor / k + (1 / (count[..., None] * values + k[..., None])) @ mass)

    # The sum is at least rank·λ / (P λ + κ) for the smallest λ, and at most trace / κ.
    least = floor or values[mass > 0].min() * (min(rank, 1e300) - samples[solve])
    bracket = np.log(np.maximum(least / 2, 1e-300)), np.log(2 * (floor + mass.sum()))
    tolerances = {"xatol": 1e-14, "xrtol": 1e-15}
    root = elementwise.find_root(log_sum, bracket, args=(samples[solve],), tolerances=tolerances)
    if not root.success.all():
        raise Refusal("κ is below the range of float64; rescale the kernel, or add a ridge")
    kappa[solve] = np.exp(root.x)
    return kappa


def tail_is_learned(
    spectrum: Spectrum, samples: Float[np.ndarray, " P"], kappa: Float[np.ndarray, " P"]
) -> Bool[np.ndarray, " P"]:
    """Where P reaches the modes of a sphere's tail, which then no longer acts as a ridge.

    No eigenvalue in the tail exceeds λ, the larger of the spectrum's last two. So the tail adds at
    most tail·P·λ / κ² to the g of `learning_curve`. It counts as learned where that exceeds 0.01.
    """
    if spectrum.dim is None or spectrum.tail == 0:
        return np.zeros(len(samples), bool)
    return spectrum.tail / kappa * (samples * spectrum.eigenvalues[-2:].max() / kappa) > 0.01


def few_samples_note(samples: Float[np.ndarray, " P"]) -> tuple[str, ...]:
    """A note if the curve is asked for at very few samples."""
    if not ((samples > 0) & (samples < FEW_SAMPLES)).any():
        return ()
    return (f"Below {FEW_SAMPLES} samples the theory is outside its range.",)


def low_dim_note(dim: int) -> tuple[str, ...]:
    """A note if the inputs have very few dimensions."""
    if dim > LOW_DIM:
        return ()
    return (f"At dimension {dim} the theory is outside its range.",)


def _range_notes(
    spectrum: Spectrum, samples: Float[np.ndarray, " P"], kappa: Float[np.ndarray, " P"]
) -> tuple[str, ...]:
    """A note for each way in which these sizes are outside the theory's range."""
    notes = few_samples_note(samples)
    if spectrum.dim is not None:
        notes += low_dim_note(spectrum.dim)
    if (late := tail_is_learned(spectrum, samples, kappa)).any():
        notes += (
            f"From {samples[late].min():g} samples on, degrees beyond {spectrum.max_degree} may "
            "be learned, which puts the theory outside its range. For relu and erf, raise "
            "max_degree.",
        )
    return notes
