"""Train one network until it stops changing, as a learning curve needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ntklab.data.task import Task, squared_error
from ntklab.kernels.analytic import analytic_ntk
from ntklab.model.mlp import MLP
from ntklab.training import probes
from ntklab.training.clock import choose_learning_rate
from ntklab.training.descent import (
    Descent,
    allowed_growth,
    cell_key,
    has_diverged,
    initial_weights,
    numerics,
)
from ntklab.training.options import Training


@dataclass(frozen=True)
class Outcome:
    """Where training ended."""

    prediction: Float[np.ndarray, "T C"]
    train_loss: float
    steps: int
    converged: bool
    diverged: bool


def _settled(
    fits: list[Float[np.ndarray, "P C"]], loss: float, tolerance: float, overdue: bool
) -> bool:
    """Whether the last half of training moved the fit by next to nothing.

    Under a penalty, ReLU units go on switching at their kinks for ever. So once every mode is
    overdue to have decayed, a change that is small beside the residual is accepted too.
    """
    change = squared_error(fits[-1], fits[max(len(fits) - 4, 0)])
    return change <= tolerance * squared_error(fits[-1], fits[0]) or (
        overdue and change <= 0.01 * loss
    )


def train_to_convergence(
    net: MLP,
    task: Task,
    training: Training,
    width: int,
    seed: Sequence[int],
    ridge: float,
    tolerance: float,
) -> Outcome:
    """Train for at most `training.steps`, looking at the loss after every 25% more steps.

    It has converged when the loss is `tolerance` times its first value. With a ridge the loss does
    not go to zero, so it has also converged when the fit has `_settled`.
    """
    gram = analytic_ntk(net, task.x, width=width if net.parameterization == "standard" else None)
    gram[np.diag_indices(len(gram))] += ridge  # the penalty adds to the curvature
    learning_rate = choose_learning_rate(net, training, gram)
    looks = np.unique(np.minimum(np.r_[0, 20 * 1.25 ** np.arange(100)], training.steps).astype(int))
    with numerics(training), np.errstate(all="ignore"):
        start = initial_weights(net, [cell_key(*seed)], task.x.shape[1], width)
        descent = Descent(net, training, start, task.x, task.y, learning_rate, ridge=ridge)
        fits = [descent.model(descent.first.output)[0]]
        first, share = squared_error(fits[0], task.y), descent.batch_size / len(task.x)
        # The time for the slowest mode of the penalized cost to decay by a factor e.
        slack = 1 - training.momentum
        slowest = max(slack / (learning_rate * ridge * share), 2 / slack) if ridge else np.inf
        for steps in descent.run(list(looks), [seed]):
            fits.append(descent.model(descent.snapshot().output)[0])
            loss = squared_error(fits[-1], task.y)
            settled = ridge > 0 and _settled(fits, loss, tolerance, overdue=steps > 20 * slowest)
            converged = bool(loss <= tolerance * first or settled)
            if converged or not np.isfinite(loss):
                break
        x_test = task.x_test.astype(training.dtype)
        before, after = probes.before_and_after(descent.net, start, descent.state.change, x_test)
        prediction = np.asarray(after, np.float64) - training.center * np.asarray(before)
    diverged = has_diverged(
        first, loss, allowed_growth(training, len(task.x)), descent.step_losses().max()
    )
    return Outcome(descent.scale * prediction[0], float(loss), steps, converged, diverged)
