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

    It has converged when the loss is `tolerance` times its first value. With a ridge the loss
    does not go to zero, and it is the training predictions' change over the last half of the
    steps that must be so small.
    """
    gram = analytic_ntk(net, task.x, width=width if net.parameterization == "standard" else None)
    learning_rate = choose_learning_rate(net, training, gram)
    looks = np.unique(np.minimum(np.r_[0, 20 * 1.25 ** np.arange(100)], training.steps).astype(int))
    with numerics(training), np.errstate(all="ignore"):
        start = initial_weights(net, [cell_key(*seed)], task.x.shape[1], width)
        descent = Descent(net, training, start, task.x, task.y, learning_rate, ridge=ridge)
        fits = [descent.model(descent.first.output)[0]]
        first = squared_error(fits[0], task.y)
        for steps in descent.run(list(looks), [seed]):  # noqa: B007 (the last one is reported)
            fits.append(descent.model(descent.snapshot().output)[0])
            loss = squared_error(fits[-1], task.y)
            left = squared_error(fits[-1], fits[max(len(fits) - 4, 0)]) if ridge else loss
            converged = bool(left <= tolerance * first)
            if converged or not np.isfinite(loss):
                break
        x_test = task.x_test.astype(training.dtype)
        before, after = probes.before_and_after(descent.net, start, descent.state.change, x_test)
        prediction = np.asarray(after, np.float64) - training.center * np.asarray(before)
    diverged = has_diverged(
        first, loss, allowed_growth(training, len(task.x)), descent.step_losses().max()
    )
    return Outcome(descent.scale * prediction[0], float(loss), steps, converged, diverged)
