"""Descent under any Gram matrix: the formula beside a simulation.

A kernel model is trained by gradient descent on P of the matrix's M points, and tested on the rest.
The formula (`Pool.training_curve`) predicts its mean errors from the matrix's spectrum and the
labels. The simulation trains on random splits; an `Experiment` computes each such draw on demand,
and knows its cost in operations. `Points` holds the `pool`, which is the matrix with its labels,
and the `groups` of identical points. `Dynamics` holds the optimizer's settings and the steps.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab.config.descriptions.losses import SQUARED
from ntklab.data import splitting
from ntklab.prediction.gram.regression import PRECISE
from ntklab.prediction.gram.splits import Points, disagreement
from ntklab.prediction.simulation import BUDGET, TEST_ERROR, DrawScores, Experiment, draw_until
from ntklab.prediction.twin import fits
from ntklab.theory.descent import TrainingCurve
from ntklab.theory.dynamics import Dynamics, Schedule, dynamics_of
from ntklab.theory.pool import Gram, given_pool
from ntklab.training.kernel_descent import work_of
from ntklab.training.objective import Objective

FEWEST_SPLITS = 20  # unless so many would take more than half of the simulations' BUDGET


def _splits(points: Points, samples: int, dynamics: Dynamics) -> Experiment:
    """The results of descent on `samples` random points, tested on the others."""
    pool, groups = points.pool, points.groups_for(samples)
    gram, (size, outputs) = pool.kernel.gram, pool.y.shape
    # Identical points stay on one side, so splits differ in size. Each has this many to test on.
    test_size = splitting.most_to_train_on(groups) - samples + 1

    def compute(number: int) -> DrawScores:
        train, test = splitting.divide(groups, rng := np.random.default_rng(number), samples)
        test, columns = test[:test_size], gram[train].T
        noise = (pool.modes.noise / outputs) ** 0.5 * rng.standard_normal((samples, outputs))
        initial_outputs = np.zeros((samples + test_size, outputs))
        problem = fits.KernelProblem(
            columns[train], columns[test], pool.y[train] + noise, pool.y_test[test], initial_outputs
        )
        seed_of_batches = (number, 1)
        errors = fits.after_descent(
            [problem], Objective(SQUARED), dynamics, rates=[dynamics.rate], seeds=[seed_of_batches]
        )
        return fits.drawn_of(errors)

    # A rough count of one split's operations, which decides only how many splits are taken.
    overhead, diagonalizing = 1e8, 30 * samples**3
    scoring = len(dynamics.steps) * size * outputs * (2 * samples + 200)
    stepping = 0 if dynamics.has_closed_form else work_of(dynamics, 1, samples, outputs)
    return Experiment(compute, overhead + scoring + stepping + diagonalizing)


def gram_training_curve(
    gram: Gram,
    y: ArrayLike,
    samples: int,
    steps: ArrayLike,
    learning_rate: float,
    momentum: float = 0.0,
    noise_var: float = 0.0,
    *,
    initial: ArrayLike | None = None,
    batch_size: int | None = None,
    schedule: Schedule | None = None,
    weight_decay: float = 0.0,
) -> TrainingCurve:
    """Predict the held-out error and the training loss after t steps on P of the M points.

        v ← β v + (y - K a, on the batch's examples) - γ a,    a ← a + η c_t v,    f(x) = k(x)ᵀ a

    That is descent on half the sum of squares over a batch. The result's `error` comes from the
    formula, and `measured` from descent on random splits. A note says where the two differ.

    Args:
        gram: Any kernel K on all M points, of shape (M, M); or its `gram_spectrum`.
        y: Their labels, of shape (M,) or (M, outputs).
        samples: P, the number of training examples.
        steps: The values of t.
        learning_rate: η. A rate at which descent diverges is refused.
        momentum: β.
        noise_var: The variance of noise on each entry of the training labels alone.
        initial: For an uncentred network, its NNGP kernel on the same points.
        batch_size: The number of examples in a step. Omitted: all of them.
        schedule: A function from the number t of a step, counted from 0, to the factor c_t.
        weight_decay: γ, toward the initial weights.

    >>> gram_training_curve(np.eye(40), np.ones(40), 5, [0, 1, 2], 0.5).train_loss.round(4)
    array([1.    , 0.25  , 0.0625])
    """
    count, options = checks.whole("samples", samples), (batch_size, schedule, weight_decay)
    dynamics = dynamics_of(count, steps, learning_rate, momentum, *options)
    points = Points.of(given_pool(gram, y, noise_var, initial))
    curve, draws = points.pool.training_curve(count, dynamics), _splits(points, count, dynamics)
    most = draws.affordable(BUDGET / 2, least=4)
    # Splits are taken until each error's standard error is at most the share PRECISE of it.
    simulated = draw_until(
        draws, FEWEST_SPLITS, most, lambda error, _: all(error.is_precise(share=PRECISE, floor=0))
    )
    notes, mean = curve.notes, np.nan * curve.error
    if simulated.draws:
        mean, standard_error = simulated.scores.of(TEST_ERROR)
        places = [f"at step {t:g}" for t in curve.steps]
        notes += disagreement(curve.error, mean, standard_error, places, points.groups)
    if simulated.diverged:
        notes += (
            "At this learning rate some training sets diverge. The errors are those of the rest.",
        )
    return replace(curve, notes=notes, measured=mean)
