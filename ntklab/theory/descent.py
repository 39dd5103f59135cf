"""The test error and the training loss after t steps of gradient descent, without training."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.theory.contour import Dynamics, nodes_on
from ntklab.theory.curves import few_samples_note, low_dim_note, target_of
from ntklab.theory.mixture import Mixture, Side
from ntklab.theory.resolvent import Equation, Solution, equation_of
from ntklab.theory.spectrum import Spectrum, non_negative_vector

RESOLUTION = 1e-8  # an error below this share of the loss at step 0 is returned as 0
LAST_STEP = 1e18  # the largest number of steps that may be asked for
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
    best_step: int
    """The step with the lowest test error, at or between `steps`."""
    best_error: float
    converged: bool
    """Whether the contour integral, and the self-consistent equation along it, converged."""
    notes: tuple[str, ...] = ()
    """Where the theory is outside its range, if anywhere."""
    measured: Float[np.ndarray, " t"] | None = None
    """For a Gram matrix: the error of descent itself, on a few random splits."""


def dynamics_of(steps: ArrayLike, learning_rate: float, momentum: float) -> Dynamics:
    """Check a training curve's steps, learning rate and momentum, and return them as `Dynamics`."""
    times = non_negative_vector("steps", steps)
    if (times % 1).any():
        raise Refusal(f"each of steps must be a whole number, not {times[times % 1 > 0][0]:g}")
    checks.whole("the last of steps", times.max(), 0, int(LAST_STEP))
    rate = checks.positive("learning_rate", learning_rate)
    return Dynamics(times, rate, checks.fraction("momentum", momentum))


class Crossing(NamedTuple):
    """The contour crosses the real axis at `at`. Larger eigenvalues are taken to lie at `top`."""

    at: float
    top: float
    beyond: float | None
    """How many eigenvalues should exceed `at`; None if the contour cuts through their band."""


def _crossings(equation: Equation, dynamics: Dynamics, is_steady: bool) -> list[Crossing]:
    """The places at which the contour may cross the real axis on its right, the best first.

    The theory takes every eigenfunction for Gaussian, and so spreads the top eigenvalue over a
    band. But if the top eigenfunction `is_steady`, with about the same size at every point as the
    constant on a sphere has, then its eigenvalue hardly varies.
    """
    values, mass, limit = equation.values, equation.mass, dynamics.limit
    first = values.max()
    others = values < first
    second = values[others].max(initial=0)
    repulsion = mass[others] @ (values / np.maximum(first - values, first / 2))[others]
    top = equation.scale - first + repulsion  # the kernel matrix's typical top eigenvalue
    if not first > 0:
        return [Crossing(min(2 * top, (top + limit) / 2), 0, 0)] if top < limit else []
    with np.errstate(all="ignore"):
        edge = np.nanmin(-equation.ridge_at(-first * (1 + np.geomspace(1e-6, 1e8, 280)))[0])
        ridges, slopes = equation.ridge_at(-np.linspace(second, first, 102)[1:-1])
    gap, crossings = -ridges[(slopes > 0) & (ridges < 0)], []
    if is_steady and top < limit and len(gap) > 2:
        crossings.append(Crossing(min(np.sqrt(gap.min() * gap.max()), top), top, 1))
    if edge < 0.98 * limit:
        places = [min(room * edge, (edge + 3 * limit) / 4) for room in (1.5, 6)]
        crossings += [Crossing(place, edge, 0) for place in places]
    last = top if is_steady else 0.97 * limit
    return [*crossings, Crossing(last, last, None)] if top < limit else crossings


def _until_settled(equation: Equation, dynamics: Dynamics) -> Dynamics:
    """`dynamics`, with no step far beyond the time in which the slowest mode decays.

    Later steps would change nothing, and would take the contour so near zero that digits are lost.
    The smallest eigenvalue is about κ (dr/dκ)² at the ridge r = 0, with κ the effective ridge.
    """
    fast = 1e4 / (1 - dynamics.momentum)
    if dynamics.steps.max() <= fast:
        return dynamics
    (ridge,), (kappa,), *_ = equation.solve(np.array([1e-14 * equation.scale * (1 + 0.1j)]))
    smallest = kappa.real * (ridge.imag / kappa.imag) ** 2
    slow = 1e3 * (1 - dynamics.momentum) / dynamics.rate / smallest
    return dynamics._replace(steps=np.fmin(dynamics.steps, np.ceil(max(fast, slow))))


def descend(
    equation: Equation, dynamics: Dynamics, power: np.ndarray, noise: float, is_steady: bool
) -> tuple[list[Side], bool, tuple[str, ...]]:
    """Write the predictor at each step as a sum of ridge regressions, by two quadrature rules.

    `power` is the target's mean square in each level of `equation`, and `noise` is the variance of
    the label noise. `is_steady` says whether the kernel's top eigenfunction has about the same size
    at every point; see `_crossings`.

    Returns:
        The two sums, as one `Side` for each rule; whether they have converged; and any notes.
    """
    samples, scale = equation.samples, power.sum() + noise
    dynamics = _until_settled(equation, dynamics)
    for crossing in (crossings := _crossings(equation, dynamics, is_steady)):
        corners, sides, equation.converged = dynamics.corners(crossing.at), [], True
        at_top = dynamics.residual(np.array([crossing.top + 1e-300])).real * (crossing.beyond != 0)
        mu, weight, is_first = nodes_on(corners)
        near = equation.solve(-mu)
        weights = (dynamics.residual(mu) - at_top) * weight / mu
        for in_rule, distance in (is_first, 1e11), (~is_first, 2e11):  # a vast ridge predicts zero
            far = equation.solve(np.array([distance * equation.scale + 0j]))
            at = Solution(*(np.r_[part[in_rule], end] for part, end in zip(near, far, strict=True)))
            sides.append(Side(at, np.c_[weights[:, in_rule], at_top / 2]))
        beyond = samples * (1 + (weight / near.kappa).sum().real)
        is_placed = crossing.beyond is None or abs(beyond - crossing.beyond) < 0.02
        if is_placed and equation.converged:
            break
    is_at_risk = not is_steady and len(crossings) == 1 and crossings[0].beyond is None
    if not crossings or (is_at_risk and beyond > 0.5):
        raise Refusal(
            f"learning_rate is {dynamics.rate:g}, at which descent on {samples:g} examples "
            f"diverges; keep it well below {dynamics.rate * dynamics.limit / equation.scale:.3g}"
        )
    # Both rules must give weights that sum to 1, and the same residual for the mean predictor.
    linear = []
    for at, weights in sides:
        residual = at.ridge * (at.resolvent @ power / samples + noise / at.kappa) / (scale or 1)
        linear.append(2 * (weights @ np.c_[np.ones(len(residual)), residual]).real)
    is_sharp = abs(linear[0] - linear[1]).max() < 1e-5 and abs(linear[0][:, 0] - 1).max() < 1e-5
    converged = bool(is_placed and is_sharp and equation.converged)
    notes: tuple[str, ...] = () if converged else (NOT_CONVERGED,)
    if is_at_risk:
        notes += ("At this step some training sets may diverge. The errors are those of the rest.",)
    (one, c), (two, c2) = sides
    both = Solution(*map(np.concatenate, zip(two, two.conjugate(), strict=True)))
    return [Side(one, 2 * c), Side(both, np.c_[c2, c2.conj()])], converged, notes


def curve_of(
    equation: Equation,
    dynamics: Dynamics,
    power: Float[np.ndarray, " level"],
    noise: float,
    is_steady: bool,
    shift: tuple[Float[np.ndarray, " level"] | None, float] = (None, 0.0),
) -> tuple[TrainingCurve, Mixture]:
    """A training curve without `error_in_degree`, and a `Mixture` whose `in_level` computes it.

    The arguments are those of `descend`. The best step is also sought between the steps asked for.
    `shift` is for test labels that are not the mean of the training labels. It holds the `overlap`
    x_k and the `distance` e of `pool.Modes`, and adds e - 2 Σ x_k (1 - L_k) to the test error. L_k
    is the share of level k that the mean predictor has learned.
    """
    asked, least = len(dynamics.steps), max(dynamics.steps.min(), 1)
    between = np.unique(np.geomspace(least, max(dynamics.steps.max(), 1), 80).round())
    steps = np.r_[dynamics.steps, between[between <= dynamics.steps.max()]]
    all_steps = dynamics._replace(steps=steps)
    sides, converged, notes = descend(equation, all_steps, power, noise, is_steady)
    mixture = Mixture(sides[0], sides[1], equation.samples, power, noise)
    error, loss = mixture.totals()
    error += shift[1] - (0 if shift[0] is None else 2 * mixture.unlearned() @ shift[0])
    floor = RESOLUTION * (power.sum() + noise)
    if converged and not min(error.min(), loss.min()) > -1e3 * floor:
        converged, notes = False, (NOT_CONVERGED, *notes)
    error, loss = (np.where(values < floor, 0, values) for values in (error, loss))
    is_best = error <= np.nanmin(error) + floor
    best = np.flatnonzero(is_best)[steps[is_best].argmin()] if is_best.any() else 0
    mixture.sides = tuple(Side(at, weights[:asked]) for at, weights in sides)  # type: ignore[assignment]
    notes += few_samples_note(np.array([equation.samples]))
    by_level = np.maximum(mixture.from_level(), 0)
    numbers = dynamics.steps, error[:asked], loss[:asked], by_level, None
    return TrainingCurve(*numbers, int(steps[best]), float(error[best]), converged, notes), mixture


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
) -> TrainingCurve:
    """Predict the errors after t steps of full-batch descent on half the sum of squares.

        a ← a - η (K a - y) + β (a - a_before),    f(x) = k(x)ᵀ a

    As t grows the error becomes that of `learning_curve` without a ridge.

    Args:
        spectrum: The spectrum of the kernel K, at infinite or at finite width.
        target_power: v_k, the target's mean square in degree k = 0, 1, ...
        samples: P, the number of training examples.
        steps: The values of t.
        learning_rate: η. A rate at which descent diverges is refused.
        momentum: β.
        noise_var: σ², the variance of the label noise.
        initial: For an uncentred network, the spectrum of its NNGP kernel.

    >>> import ntklab
    >>> spectrum = ntklab.sphere_spectrum(ntklab.MLP(depth=1), dim=20)
    >>> curve = training_curve(spectrum, [0, 1], 200, [1, 100, 100_000], 0.002, noise_var=0.5)
    >>> curve.error.round(2)
    array([0.92, 0.07, 0.26])
    """
    power, tail_power = target_of(spectrum, target_power, initial)
    dynamics, count = dynamics_of(steps, learning_rate, momentum), checks.whole("samples", samples)
    equation = equation_of(spectrum, len(power), count)
    noise = checks.non_negative("noise_var", noise_var)
    is_steady = spectrum.dim is not None and spectrum.log_eigenvalues.argmax() == 0
    curve, mixture = curve_of(equation, dynamics, np.r_[power, tail_power], noise, bool(is_steady))
    changes = {
        "error_from_degree": curve.error_from_degree[:, :-1],
        "error_in_degree": np.maximum(mixture.in_level()[:, :-1], 0),
        "notes": curve.notes + (low_dim_note(spectrum.dim) if spectrum.dim else ()),
    }
    return TrainingCurve(**vars(curve) | changes)
