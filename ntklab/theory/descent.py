"""The test error and the training loss after t steps of gradient descent, without training.

Cauchy's formula writes the predictor at step t as a weighted sum of ridge regressions, at complex
ridges on a contour around the eigenvalues (`theory.contour`). A `Side` is one such sum, and a
`Mixture` of two gives the squared errors. `Equation` solves for the effective ridge κ at each
ridge, and `Dynamics` holds the steps, rate, momentum and the batch's `share` of the examples. A
*level* is a set of modes with one eigenvalue: a degree on the sphere, or a Gram eigenvector.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory.contour import Crossing, corners, crossings_of, nodes_on, until_settled
from ntklab.theory.curves import few_samples_note, low_dim_note, target_of
from ntklab.theory.densities import densities_of
from ntklab.theory.dynamics import Dynamics, Schedule, dynamics_of
from ntklab.theory.minibatch import follow
from ntklab.theory.mixture import Mixture, Side
from ntklab.theory.resolvent import Equation, OnSpectrum, Solution, equation_of
from ntklab.theory.spectrum import Spectrum

RESOLUTION = 1e-8  # an error below this share of the loss at step 0 is returned as 0
NOT_CONVERGED = "The theory's contour integral has not converged, so do not rely on these errors."


@dataclass(frozen=True, eq=False, repr=False)
class TrainingCurve(checks.BriefRepr):
    """The expected squared errors of descent, averaged over training sets."""

    steps: Float[np.ndarray, " t"]
    error: Float[np.ndarray, " t"]
    """The test error, against the noise-free target."""
    train_loss: Float[np.ndarray, " t"]
    """The mean squared error on the training labels, noise included."""
    error_from_degree: Float[np.ndarray, "t degree"]
    """The test error caused by each degree of the target, or each eigenvector of a Gram matrix."""
    error_in_degree: Float[np.ndarray, "t degree"] | None
    """The test error that lies in each degree, as experiments measure. None for a Gram matrix."""
    error_from_batches: Float[np.ndarray, " t"]
    """The test error caused by the order of the minibatches. `error_from_degree` leaves it out."""
    best_step: int
    """The step with the lowest test error, at or between `steps`."""
    best_error: float
    converged: bool
    """Whether the contour integral, and the self-consistent equation along it, converged."""
    notes: tuple[str, ...] = ()
    """Where the theory is outside its range, if anywhere."""
    measured: Float[np.ndarray, " t"] | None = None
    """For a Gram matrix: the error of descent itself, on a few random splits."""


class BatchNoise(NamedTuple):
    """What the random order of the examples adds to the errors of the mean predictor."""

    error: Float[np.ndarray, " t"]
    train_loss: Float[np.ndarray, " t"]
    in_level: Float[np.ndarray, "t level"]
    """For a spectrum: the part of `error` that lies in each level."""


class Descended(NamedTuple):
    """The predictor at each step: its mean over the orders of the examples, and its noise."""

    sides: list[Side]
    """The mean as a sum of ridge regressions, by each of two quadrature rules."""
    noise: BatchNoise
    converged: bool
    notes: tuple[str, ...]


def _residuals(
    equation: Equation, dynamics: Dynamics, crossing: Crossing, mu: np.ndarray, labels: np.ndarray
) -> tuple[Complex[np.ndarray, "t node"], BatchNoise]:
    """q_t(μ), the share of its residual that a mode has left at step t; and the batches' noise.

    `mu` holds the contour's nodes, then the top eigenvalue. `labels` has a weight for each, such
    that Re Σ labels · F(μ) = yᵀ F(K) y / P for the labels y and any polynomial F.
    """
    if dynamics.has_closed_form:
        zero = np.zeros(len(dynamics.steps))
        return dynamics.residual(mu), BatchNoise(zero, zero, zero[:, None])
    # Minibatches and schedules are followed step by step, in a few real modes that stand for K's.
    densities = densities_of(equation, dynamics, crossing)
    if (followed := follow(dynamics, densities, mu, labels, equation.samples)) is None:
        cause = "the noise of the batches" if dynamics.share < 1 else "its schedule"
        raise Refusal(
            f"learning_rate is {dynamics.rate:g}, at which {cause} makes descent on "
            f"{equation.samples:g} examples diverge; lower it, or the momentum"
        )
    # What a unit of variance in each mode adds to each field of BatchNoise.
    weights = (
        densities.test_weights,
        densities.weights * densities.modes**2,
        densities.level_weights,
    )
    return followed.residual, BatchNoise(*(followed.variance @ each for each in weights))


def descend(
    equation: Equation, dynamics: Dynamics, power: np.ndarray, noise: float, is_steady: bool
) -> Descended:
    """Write the predictor at each step as a sum of ridge regressions, and add the batches' noise.

    `power` is the target's mean square in each level of `equation`, and `noise` is the variance of
    the label noise. `is_steady` says whether the kernel's top eigenfunction has about the same size
    at every point, in which case its eigenvalue hardly varies between training sets.

    A `Crossing` is a place `at` which the contour may cross the real axis. It expects `beyond`
    eigenvalues above that place (None if it cuts through their band), and takes them to lie at
    `top`. `equation.scale` is about the kernel matrix's top eigenvalue.
    """
    samples, label_power = equation.samples, power.sum() + noise
    dynamics = until_settled(equation, dynamics)
    # The contour must cross the real axis below the stability limit. Try each place for that, until
    # the number of eigenvalues `beyond` it, which an integral counts, is the expected one.
    for crossing in (crossings := crossings_of(equation, dynamics, is_steady)):
        mu, node_weight, in_first_rule = nodes_on(corners(dynamics, crossing.at))
        equation.converged = True
        on_contour = equation.solve(-mu)
        beyond = samples * (1 + (node_weight / on_contour.kappa).sum().real)
        is_placed = crossing.beyond is None or abs(beyond - crossing.beyond) < 0.02
        if is_placed and equation.converged:
            break
    # At risk: the contour cuts through the band over which the top eigenvalue is spread.
    is_at_risk = not is_steady and len(crossings) == 1 and crossings[0].beyond is None
    if not crossings or (is_at_risk and beyond > 0.5):
        curvature = float(dynamics.share) * equation.scale + dynamics.decay
        stable_rate = 2 * (1 + dynamics.momentum) / curvature * dynamics.rate / dynamics.peak_rate
        raise Refusal(
            f"learning_rate is {dynamics.rate:g}, at which descent on {samples:g} examples "
            f"diverges; keep it well below {stable_rate:.3g}"
        )
    # Weights at the nodes, so that a sum over them averages a function of μ by the labels' power.
    labels = -node_weight * (on_contour.resolvent @ power / samples + noise / on_contour.kappa)
    nodes, labels = np.r_[mu, crossing.top + 1e-300], np.r_[labels, label_power - labels.sum().real]
    residuals, batch_noise = _residuals(equation, dynamics, crossing, nodes, labels)
    # Eigenvalues beyond the contour keep the residual `at_top`. That share of the predictor is a
    # regression with a vast ridge, which predicts zero. The contour carries the rest.
    at_top = residuals[:, -1:].real * (crossing.beyond != 0)
    weights, sides = (residuals[:, :-1] - at_top) * node_weight / mu, []
    # The nodes are those of two quadrature rules, and each rule makes one side.
    for in_rule, vast in (in_first_rule, 1e11), (~in_first_rule, 2e11):
        far = equation.solve(np.array([vast * equation.scale + 0j]))
        at = Solution(
            *(np.r_[part[in_rule], end] for part, end in zip(on_contour, far, strict=True))
        )
        sides.append(Side(at, np.c_[weights[:, in_rule], at_top / 2]))
    # Both rules must give weights that sum to 1, and the same residual for the mean predictor.
    sums_by_rule = []
    for at, weights in sides:
        residual = (
            at.ridge * (at.resolvent @ power / samples + noise / at.kappa) / (label_power or 1)
        )
        sums_by_rule.append(2 * (weights @ np.c_[np.ones(len(residual)), residual]).real)
    rules_pass = (
        abs(sums_by_rule[0] - sums_by_rule[1]).max() < 1e-5
        and abs(sums_by_rule[0][:, 0] - 1).max() < 1e-5
    )
    converged = bool(is_placed and rules_pass and equation.converged)
    notes: tuple[str, ...] = () if converged else (NOT_CONVERGED,)
    if is_at_risk:
        notes += ("At this rate some training sets may diverge. The errors are those of the rest.",)
    # The nodes cover the contour's upper half. The first side stands for the lower half by twice
    # its real part, and the second holds the conjugate nodes themselves.
    (first_at, first_weights), (second_at, second_weights) = sides
    with_conjugates = Solution(
        *map(np.concatenate, zip(second_at, second_at.conjugate(), strict=True))
    )
    sides = [
        Side(first_at, 2 * first_weights),
        Side(with_conjugates, np.c_[second_weights, second_weights.conj()]),
    ]
    return Descended(sides, batch_noise, converged, notes)


def curve_of(
    equation: Equation,
    dynamics: Dynamics,
    power: Float[np.ndarray, " level"],
    noise: float,
    is_steady: bool,
    shift: tuple[Float[np.ndarray, " level"] | None, float] = (None, 0.0),
) -> TrainingCurve:
    """The training curve. Its splits by degree have a column for each level of `equation`.

    The arguments are those of `descend`. The best step is also sought between the steps asked for.
    `shift` is for test labels that are not the mean of the training labels. With ȳ that mean and y
    the test labels, it holds x_k, level k's part of ȳ · (ȳ - y), and e, the mean square of ȳ - y.
    It adds e - 2 Σ x_k (1 - L_k) to the test error, where L_k is the share of level k that is
    learned.
    """
    asked, first_step = len(dynamics.steps), max(dynamics.steps.min(), 1)
    between = np.unique(np.geomspace(first_step, max(dynamics.steps.max(), 1), 80).round())
    steps = np.r_[dynamics.steps, between[between <= dynamics.steps.max()]]
    all_steps = dynamics._replace(steps=steps)
    sides, batch_noise, converged, notes = descend(equation, all_steps, power, noise, is_steady)
    mixture = Mixture(sides[0], sides[1], equation.samples, power, noise)
    error, loss = np.add(mixture.totals(), (batch_noise.error, batch_noise.train_loss))
    overlap, distance = shift
    error += distance - (0 if overlap is None else 2 * mixture.unlearned() @ overlap)
    floor = RESOLUTION * (power.sum() + noise)
    if converged and not min(error.min(), loss.min()) > -1e3 * floor:
        converged, notes = False, (NOT_CONVERGED, *notes)
    error, loss = (np.where(values < floor, 0, values) for values in (error, loss))
    is_best = error <= np.nanmin(error) + floor
    best = np.flatnonzero(is_best)[steps[is_best].argmin()] if is_best.any() else 0
    # The splits by level are needed only at the steps that were asked for, which come first.
    mixture.sides = tuple(Side(at, weights[:asked]) for at, weights in sides)  # type: ignore[assignment]
    notes += few_samples_note(np.array([equation.samples]))
    by_level = np.maximum(mixture.from_level(), 0)
    in_level = None
    if isinstance(equation, OnSpectrum):
        in_level = np.maximum(mixture.in_level() + batch_noise.in_level[:asked], 0)
    return TrainingCurve(
        steps=dynamics.steps,
        error=error[:asked],
        train_loss=loss[:asked],
        error_from_degree=by_level,
        error_in_degree=in_level,
        error_from_batches=batch_noise.error[:asked],
        best_step=int(steps[best]),
        best_error=float(error[best]),
        converged=converged,
        notes=notes,
    )


def spectrum_curve(
    spectrum: Spectrum,
    target_power: ArrayLike,
    samples: int,
    dynamics: Dynamics,
    noise_var: float,
    initial: Spectrum | None,
) -> TrainingCurve:
    """`training_curve`, with the arguments that describe the descent gathered in `dynamics`."""
    power, tail_power = target_of(spectrum, target_power, initial)
    equation = equation_of(spectrum, len(power), samples)
    noise = checks.non_negative("noise_var", noise_var)
    # Only a spectrum on the sphere has a `dim`. Its eigenfunction of degree 0 is constant.
    is_steady = spectrum.dim is not None and spectrum.log_eigenvalues.argmax() == 0
    curve = curve_of(equation, dynamics, np.r_[power, tail_power], noise, bool(is_steady))
    assert curve.error_in_degree is not None
    return replace(
        curve,
        error_from_degree=curve.error_from_degree[:, :-1],  # the last level is the tail
        error_in_degree=curve.error_in_degree[:, :-1],
        notes=curve.notes + (low_dim_note(spectrum.dim) if spectrum.dim else ()),
    )


def training_curve(
    spectrum: Spectrum,
    target_power: ArrayLike,
    samples: int,
    steps: ArrayLike,
    learning_rate: float,
    momentum: float = 0.0,
    noise_var: float = 0.0,
    *,
    initial: Spectrum | None = None,
    batch_size: int | None = None,
    schedule: Schedule | None = None,
    weight_decay: float = 0.0,
) -> TrainingCurve:
    """Predict the errors after t steps of descent on half the sum of squares over a batch.

        v ← β v + (y - K a, on the batch's examples) - γ a,    a ← a + η c_t v,    f(x) = k(x)ᵀ a

    The batches are taken in turn from one random order of the examples after another. As t grows
    the error becomes that of `learning_curve` with the ridge γ P / B, plus any noise that stays.

    Args:
        spectrum: The spectrum of the kernel K, at infinite or at finite width.
        target_power: v_k, the target's mean square in degree k = 0, 1, ...
        samples: P, the number of training examples.
        steps: The values of t.
        learning_rate: η. A rate at which descent diverges is refused.
        momentum: β.
        noise_var: σ², the variance of the label noise.
        initial: For an uncentred network, the spectrum of its NNGP kernel.
        batch_size: B, the number of examples in a step. Omitted: all of them.
        schedule: A function from the number t of a step, counted from 0, to the factor c_t.
        weight_decay: γ, toward the initial weights.

    >>> import ntklab
    >>> spectrum = ntklab.sphere_spectrum(ntklab.MLP(depth=1), dim=20)
    >>> curve = training_curve(spectrum, [0, 1], 200, [1, 100, 100_000], 0.002, noise_var=0.5)
    >>> curve.error.round(2)
    array([0.92, 0.07, 0.26])
    >>> curve = training_curve(spectrum, [0, 1], 200, [100], 0.3, noise_var=0.5, batch_size=2)
    >>> curve.error.round(2)
    array([0.5])
    """
    count, options = checks.whole("samples", samples), (batch_size, schedule, weight_decay)
    dynamics = dynamics_of(count, steps, learning_rate, momentum, *options)
    return spectrum_curve(spectrum, target_power, count, dynamics, noise_var, initial)
