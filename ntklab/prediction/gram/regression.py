"""Simulate kernel regression on a Gram matrix, at many sizes of the training set at once.

The points are put in a random order, and the first P are the training set. The leading P × P block
of a Cholesky factor is the factor of the matrix's own leading block. So one factorization of
K + ridge·I in that order gives the fit at every P.

`Points` holds the `pool`, which is the Gram matrix with its spectrum (`kernel`) and labels, and the
`groups` of identical points. A mode is an eigenvector, and `pool.modes.noise` is the label noise's
variance. An `Experiment` computes its random draws, here the orders, on demand.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from threadpoolctl import threadpool_limits

from ntklab.data import splitting
from ntklab.prediction.gram.splits import Points
from ntklab.prediction.simulation import DrawScores, Estimate, Experiment, draw_until
from ntklab.theory.gram import GramSpectrum

# Sizes up to FIRST_BAND share their orders, as do those up to 4 times as many, 16 times, and so on.
# Small training sets vary most and cost least, so they get the most orders.
FIRST_BAND = 32
# A band gets orders until its standard errors are PRECISE, as a share of the mean, or until BUDGET
# operations are spent. A few bad training sets can carry the mean, so it is not trusted before
# ENOUGH_ORDERS.
PRECISE, BUDGET, FEWEST_ORDERS, ENOUGH_ORDERS, MOST_ORDERS = 0.01, 1e11, 8, 100, 2000
LEAST_RIDGE = 1e-13  # as a share of the top eigenvalue; with less, the factorization could fail
NOISE_DRAWS = 4  # of the label noise, for each order
FLOOR = 1e-14  # errors below this share of the labels' mean square count as 0


class HeldOutErrors(NamedTuple):
    """The held-out error of kernel regression at some sizes, over random training sets."""

    mean: Float[np.ndarray, " size"]
    standard_error: Float[np.ndarray, " size"]
    is_rounding: Bool[np.ndarray, " size"]
    """Where modes at the level of rounding raise the error, so that another solver would differ."""


def _errors_in_order(
    points: Points, sizes: Int[np.ndarray, " size"], ridges: list[float], rng: np.random.Generator
) -> Float[np.ndarray, "ridge size"]:
    """The error on the later points of one random order, after training on the first `sizes`."""
    from scipy import linalg

    pool, groups, most = points.pool, points.groups_for(sizes.max()), max(sizes.max(), 1)
    order = splitting.shuffled(groups, rng)
    # The noise is a few further outputs, whose test labels are 0.
    draws = NOISE_DRAWS if pool.modes.noise else 0
    noise = (pool.modes.noise / NOISE_DRAWS) ** 0.5 * rng.standard_normal((most, draws))
    # `rows` is the kernel from the first `most` points in the order to all points, unordered.
    rows, y, y_test = points.in_order(order, most, rng)
    y, y_test = np.c_[y, noise], np.pad(y_test, ((0, 0), (0, draws)))
    is_trained = np.arange(most)[:, None] < sizes
    # Copies follow each other in the order, and those of a training point are not tested.
    number_in_order = np.r_[0, np.cumsum(np.diff(groups[order]) != 0)]
    is_tested = number_in_order[:, None] > np.r_[-1, number_in_order][sizes]
    errors = []
    for ridge in ridges:
        kernel = rows[:, order[:most]]
        kernel[np.diag_indices(most)] += ridge
        upper = linalg.cholesky(kernel.T, overwrite_a=True, check_finite=False)
        z = linalg.solve_triangular(upper, y, trans="T", check_finite=False)
        # With z = U⁻ᵀ y set to 0 beyond its first P rows, U⁻¹ z solves the leading P × P system.
        z_by_size = (is_trained[:, :, None] * z[:, None, :]).reshape(most, -1)
        weights = linalg.solve_triangular(upper, z_by_size, check_finite=False)  # (K + ridge)⁻¹ y
        fits = (rows.T @ weights)[order].reshape(len(order), len(sizes), -1)
        squares = ((fits - y_test[:, None, :]) ** 2).sum(axis=2)
        errors.append((squares * is_tested).sum(axis=0) / is_tested.sum(axis=0))
    return np.array(errors)


def _in_band(
    points: Points,
    sizes: Int[np.ndarray, " size"],
    ridges: list[float],
    advance: Callable[[float], None],
) -> HeldOutErrors:
    """Simulate sizes that share their orders. `advance` is told each share of that work.

    The errors are those at the first of `ridges`. A second, larger one only shows where rounding
    matters: there the first has an error that is over a tenth higher.
    """
    pool = points.pool
    (count, outputs), most = pool.y.shape, int(sizes.max())
    columns = len(sizes) * (outputs + NOISE_DRAWS * bool(pool.modes.noise))
    # A rough count of one order's operations: an overhead, the factorization, and the predictions.
    work = len(ridges) * (2e7 + most**3 / 3 + 2 * count * (most + 100) * (columns + 100))
    floor = FLOOR * np.mean(np.sum(pool.y_test**2, axis=1))

    def compute(number: int) -> DrawScores:
        advance(1 / orders)
        rng = np.random.default_rng([most, number])
        return DrawScores(_errors_in_order(points, sizes, ridges, rng)[None])

    def is_enough(error: Estimate, _: int) -> bool:
        return bool(error.is_precise(PRECISE, floor).all())

    draws = Experiment(compute, work)
    orders = draws.affordable(BUDGET, FEWEST_ORDERS, MOST_ORDERS)
    (means, standard_errors), taken, _ = draw_until(draws, ENOUGH_ORDERS, orders, is_enough)
    mean, standard_error, at_largest_ridge = means[0], standard_errors[0], means[-1]
    advance(1 - len(taken) / orders)
    is_zero = mean < floor
    return HeldOutErrors(
        mean=np.where(is_zero, 0, mean),
        standard_error=np.where(is_zero, 0, standard_error),
        is_rounding=mean > 1.1 * at_largest_ridge + 1e4 * floor,
    )


def least_ridge(modes: GramSpectrum) -> float:
    """The ridge at the level of a matrix's rounding, which stands for no ridge at all.

    The `eigenvalues`, largest first, are those of the M × M matrix `gram` divided by M, and
    one up to `rounding` is only rounding error. A matrix of zeros gets the ridge 1.
    """
    return len(modes.gram) * max(LEAST_RIDGE * modes.eigenvalues[0], modes.rounding) or 1.0


def simulate_regression(
    points: Points,
    samples: Int[np.ndarray, " size"],
    ridge: float,
    advance: Callable[[float], None] = lambda share: None,
) -> HeldOutErrors:
    """The held-out error of kernel regression on each of these numbers of `samples`.

    A ridge below the level of rounding is raised to it, which gives the least-squares fit of
    smallest norm. If some of the matrix's modes are near that level, each training set is fitted
    with 30 times that ridge too, to see whether they matter. `advance` is told each share of the
    work as it is done.
    """
    modes = points.pool.kernel
    ridges = [max(ridge, least := least_ridge(modes))]
    if ridge < 30 * least and len(points.groups) * modes.eigenvalues[-1] < 1e3 * least:
        ridges.append(30 * least)
    bands = np.ceil(np.log2(np.maximum(samples, FIRST_BAND) / FIRST_BAND) / 2)
    found, count = np.empty((3, len(samples))), len(set(bands))
    # NumPy and SciPy each have a BLAS, whose idle threads spin while the other works. On small
    # matrices that takes ten times as long as one thread does. Only a loaded BLAS can be limited.
    import scipy.linalg  # noqa: F401

    with threadpool_limits(1, "blas"):
        for band in np.unique(bands):
            sizes = samples[bands == band]
            found[:, bands == band] = _in_band(points, sizes, ridges, lambda s: advance(s / count))
    mean, standard_error, is_rounding = found
    return HeldOutErrors(mean, standard_error, is_rounding > 0)
