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


def _splits(points: Points, samples: int, dynamics: Dynamics) -> Experiment:
    """The results of descent on `samples` random points, tested on the others."""
    pool, groups = points.pool, points.groups_for(samples)
    gram, (size, outputs) = pool.kernel.gram, pool.y.shape
    tests = splitting.most_to_train_on(groups) - samples + 1  # so many are left in any split

    def compute(number: int) -> DrawScores:
        train, test = splitting.divide(groups, rng := np.random.default_rng(number), samples)
        noise = (pool.modes.noise / outputs) ** 0.5 * rng.standard_normal((samples, outputs))
        columns, labels = gram[train].T, (pool.y[train] + noise, pool.y_test[test[:tests]])
        first = np.zeros((samples + tests, outputs))
        trial = fits.KernelProblem(columns[train], columns[test[:tests]], *labels, first)
        how = Objective(SQUARED), dynamics, [dynamics.rate], [(number, 1)]
        return fits.drawn_of(fits.after_descent([trial], *how))

    scoring = 1e8 + len(dynamics.steps) * size * outputs * (2 * samples + 200)
    stepping = 0 if dynamics.has_closed_form else work_of(dynamics, 1, samples, outputs)
    return Experiment(compute, scoring + stepping + 30 * samples**3)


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

    `gram`, `y`, `noise_var` and `initial` are as for `gram_learning_curve`, and the rest as for
    `training_curve`.

    >>> gram_training_curve(np.eye(40), np.ones(40), 5, [0, 1, 2], 0.5).train_loss.round(4)
    array([1.    , 0.25  , 0.0625])
    """
    count, options = checks.whole("samples", samples), (batch_size, schedule, weight_decay)
    dynamics = dynamics_of(count, steps, learning_rate, momentum, *options)
    points = Points.of(given_pool(gram, y, noise_var, initial))
    curve, draws = points.pool.training_curve(count, dynamics), _splits(points, count, dynamics)
    most = draws.affordable(BUDGET / 2, least=4)
    simulated = draw_until(draws, 20, most, lambda error, _: all(error.is_precise(PRECISE, 0)))
    notes, mean = curve.notes, np.nan * curve.error
    if simulated.draws:
        mean, error = simulated.scores.of(TEST_ERROR)
        places = [f"at step {t:g}" for t in curve.steps]
        notes += disagreement(curve.error, mean, error, places, points.groups)
    if simulated.diverged:
        notes += (
            "At this learning rate some training sets diverge. The errors are those of the rest.",
        )
    return replace(curve, notes=notes, measured=mean)
