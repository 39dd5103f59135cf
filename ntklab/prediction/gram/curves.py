"""Kernel regression on any Gram matrix: its formula, its simulation, and the examples needed.

The formula (`held_out_curve`) predicts the error on the points left out of training, from the
matrix's eigenvalues and the labels' power in each eigenvector, or mode. The simulation fits random
splits. `Points` holds the M points: their `pool` is the Gram matrix with its spectrum and labels,
and their `groups` number the identical points, which a split keeps together.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.data import splitting
from ntklab.prediction.gram.regression import HeldOutErrors, least_ridge, simulate_regression
from ntklab.prediction.gram.splits import Points, disagreement
from ntklab.prediction.search import SampleSize, fewest_examples
from ntklab.theory.curves import LearningCurve
from ntklab.theory.pool import Gram, given_pool, held_out_curve, singular_note

MOST_SEARCHED = 0.9  # a number of examples is sought up to this share of the points


def simulated_curve(
    points: Points,
    samples: ArrayLike,
    ridge: float,
    advance: Callable[[float], None] = lambda share: None,
) -> tuple[LearningCurve, HeldOutErrors]:
    """Predict regression's held-out error, and simulate it. `advance` hears of the progress."""
    curve = held_out_curve(points.pool.modes, samples, ridge)
    sizes = np.minimum(curve.samples.round().astype(int), len(points.groups) - 1)
    simulation = simulate_regression(points, sizes, ridge, advance)
    mean, error, _ = simulation
    return replace(curve, measured=mean, measured_se=error), simulation


def doubts(points: Points, curve: LearningCurve, simulation: HeldOutErrors) -> tuple[str, ...]:
    """Notes on where a `simulated_curve` differs from its simulation, or rounding decides."""
    mean, error, is_rounding = simulation
    places = [f"at {count:g} samples" for count in curve.samples]
    notes = disagreement(curve.error, mean, error, places, points.groups)
    if is_rounding.any():
        first, last = curve.samples[is_rounding].min(), curve.samples[is_rounding].max()
        where = f"At {first:g}" if first == last else f"At some sizes from {first:g} to {last:g}"
        notes += (
            f"{where} samples, modes at the level of rounding decide the error, so another "
            "solver would give another. Set a ridge.",
        )
    return notes


def searched_sizes(points: Points) -> np.ndarray:
    """The sizes among which a number of examples is sought: all to 100, then steps of 1%."""
    most = min(int(MOST_SEARCHED * len(points.groups)), splitting.most_to_train_on(points.groups))
    beyond = 100 * 1.01 ** np.arange(np.log(max(most, 100) / 100) / np.log(1.01) + 1)
    return np.unique(np.r_[np.arange(101), beyond].round().clip(max=most))


def surely_needed(
    points: Points, curve: LearningCurve, simulation: HeldOutErrors, error: float, ridge: float
) -> SampleSize:
    """The smallest of a curve's rising sizes at which its `simulation` surely reaches `error`.

    With r the standard error over the mean, the mean times 1 + 3r + 50r² must be at most `error`.
    A large r shows that a few bad training sets carry the mean, and that worse ones may not have
    been drawn. Where rounding decides the error, it must be ten times lower.
    """
    sizes, (mean, standard_error, is_rounding) = curve.samples, simulation
    r = standard_error / np.where(mean > 0, mean, 1)
    bound = mean * (1 + 3 * r + 50 * r**2)
    sure = np.where(is_rounding, 10 * bound, bound)
    count = fewest_examples(lambda at: np.interp(at, sizes, sure), error, sizes, 0, np.inf).enough
    if count is None:
        at = int(np.argmin(np.where(is_rounding, np.inf, mean)))
        verb = "surely reaches" if mean[at] - 3 * standard_error[at] <= error else "reaches"
        hint = " It is lower only where rounding decides; set a ridge."
        lowest = (
            f"The lowest simulated error is {mean[at]:.3g} ± {standard_error[at]:.2g}, with "
            f"{sizes[at]:,.0f}."
            if sizes[at]
            else f"None does better than answering 0 everywhere, which has {mean[at]:.3g}."
        )
        return SampleSize(
            None,
            f"No number of examples up to {sizes[-1]:,.0f} {verb} an error of {error:g}. {lowest}"
            + (hint if (bound <= error).any() else ""),
        )
    at = int(np.searchsorted(sizes, count))
    if not count:
        return SampleSize(
            0,
            f"An error of {error:g} takes no examples: answering 0 everywhere has {mean[at]:.3g}.",
        )
    text = (
        f"Kernel regression reaches an error of {error:g} with {count:,} "
        f"example{'s' if count > 1 else ''}: by simulation, {mean[at]:.3g} ± "
        f"{standard_error[at]:.2g}."
    )
    if (by_formula := sizes[curve.error <= error]).size:
        text += f" The formula alone says {by_formula[0]:,.0f}."
    if (again := sizes[at:][mean[at:] - 3 * standard_error[at:] > error]).size:
        text += f" The error is above that again between {again[0]:,.0f} and {again[-1]:,.0f}."
    modes = points.pool.kernel
    least, smallest = least_ridge(modes), len(modes.gram) * modes.eigenvalues[modes.rank - 1]
    if is_rounding[at] or (ridge <= least and smallest < 100 * least and count > modes.rank / 2):
        text += (
            f" Some modes are at the level of rounding, so this is for a ridge of {least:.1g}; "
            "a solver with less may do worse."
        )
    return SampleSize(count, text)


def _points(
    gram: Gram, y: ArrayLike, noise_var: float, stimulus: ArrayLike | None, initial: Any = None
) -> Points:
    """The points that the arguments of `gram_learning_curve` describe."""
    if stimulus is None:
        return Points.of(given_pool(gram, y, noise_var, initial))
    if initial is not None:
        raise Refusal("initial does not go with stimulus; average the trials of each stimulus")
    return Points.of_trials(gram, y, stimulus, noise_var)


def gram_learning_curve(
    gram: Gram,
    y: ArrayLike,
    samples: ArrayLike,
    ridge: float = 0.0,
    noise_var: float = 0.0,
    *,
    initial: ArrayLike | None = None,
    stimulus: ArrayLike | None = None,
) -> LearningCurve:
    """Predict the held-out error of kernel regression on P points drawn from a set of M.

    The error is the mean over the other M - P points, summed over the outputs. The "degrees" of
    the result are the eigenvectors of `gram`, largest eigenvalue first. `error` comes from the
    formula, and `measured` from regression on random splits, which keep identical points on the
    same side. A note says where the two differ.

    Args:
        gram: Any kernel on all M points, of shape (M, M): analytic, a finite network's, or a
            population's. Or its `gram_spectrum`, which saves diagonalizing it again.
        y: Their labels, of shape (M,) or (M, outputs).
        samples: The values of P.
        ridge: The absolute ridge: it is not scaled by P or by the size of the kernel.
        noise_var: The variance of noise on each entry of the training labels alone.
        initial: For an uncentred network, its NNGP kernel on the same points.
        stimulus: If the points are repeated trials: a name or a number for the stimulus of each.
            P then counts stimuli, and each split takes one random trial of every stimulus.

    >>> gram_learning_curve(np.eye(40), np.ones(40), [5]).error  # this kernel generalizes nothing
    array([1.])
    """
    points = _points(gram, y, noise_var, stimulus, initial)
    curve, simulation = simulated_curve(points, samples, ridge)
    for note in singular_note(points.pool.modes.spectrum, curve.samples):
        checks.warn(note)
    return replace(curve, notes=curve.notes + doubts(points, curve, simulation))


def gram_samples_needed(
    gram: Gram,
    y: ArrayLike,
    error: float,
    ridge: float = 0.0,
    noise_var: float = 0.0,
    *,
    stimulus: ArrayLike | None = None,
) -> SampleSize:
    """The fewest of the M points from which kernel regression reaches an `error` on the others.

    The answer comes from simulation, so it holds where the formula does not. It is the smallest P,
    up to 0.9 M, whose mean error over random training sets is at least three standard errors below
    `error`. The other arguments are as for `gram_learning_curve`.

    >>> x = np.random.default_rng(0).standard_normal((30, 3))  # 3 neurons, and a linear target
    >>> gram_samples_needed(x @ x.T / 3, x[:, 0], 1e-6).samples
    3
    """
    checks.positive("the target error", error)
    points = _points(gram, y, noise_var, stimulus)
    ridge = max(checks.non_negative("ridge", ridge), least_ridge(points.pool.kernel))
    curve, simulation = simulated_curve(points, searched_sizes(points), ridge)
    return surely_needed(points, curve, simulation, error, ridge)
