"""Train one network until it stops changing, as a learning curve needs.

A `Setup` is one network's model, width and training settings, with its data. A *probe* is a
function that measures named values at each checkpoint, and a `Record` collects them by step. A
`ridge` adds a penalty on |w - w₀|² to the cost.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab.autodiff import products
from ntklab.autodiff.function import Params
from ntklab.autodiff.linearity import Expansion
from ntklab.data.task import squared_error
from ntklab.training import measure
from ntklab.training.history import has_diverged
from ntklab.training.loop import Change
from ntklab.training.routine import Record, StateSaver, train_seeds
from ntklab.training.setup import Setup, numerics
from ntklab.training.snapshot import Checkpoint

DRIFT_POINTS = 64  # on how many training inputs the kernel's drift is measured


@dataclass(frozen=True)
class ConvergedFit:
    """Where training ended. `prediction` holds the values at the test inputs."""

    prediction: Float[np.ndarray, "T C"]
    train_loss: float
    steps: int
    converged: bool
    diverged: bool
    kernel_drift: float = 0.0
    """‖K - K₀‖ / ‖K₀‖ of the final NTK K and the initial K₀, on the first DRIFT_POINTS inputs."""
    linearization_error: float = 0.0
    """The share of the function's change on those inputs that its linearization misses."""


def _fit(checkpoint: Checkpoint, seed: int) -> dict[str, Any]:
    """A probe of the network's values on the training set, and of their squared error."""
    fit = checkpoint.values["network"][seed]
    return {"fit": fit, "loss": squared_error(fit, checkpoint.setup.task.y)}


def _has_converged(setup: Setup, tolerance: float, record: Record) -> bool:
    """Whether the loss is `tolerance` of its first value, or, with a ridge, the fit has settled.

    The fit is the network's values on the training set. It has settled if its squared change over
    the last three checkpoints, about half of training, is at most `tolerance` of that since step 0.
    Under a penalty, ReLU units go on switching at their kinks for ever. So after 20 decay times of
    the slowest mode, a squared change of at most 1% of the loss is accepted too.
    """
    fits, (first, *_, loss) = record.series["fit"], record.series["loss"]
    if loss <= tolerance * first or not setup.ridge:
        return bool(loss <= tolerance * first)
    # `slowest` counts the steps for the slowest mode of the penalized cost to decay by a factor e.
    slack, strength = 1 - setup.training.momentum, setup.ridge * setup.batch / setup.examples
    slowest = max(slack / (record.constants["learning_rate"] * strength), 2 / slack)
    change = squared_error(fits[-1], fits[max(len(fits) - 4, 0)])
    is_overdue = record.steps[-1] > 20 * slowest
    has_settled = change <= tolerance * squared_error(fits[-1], fits[0])
    return bool(has_settled or (is_overdue and change <= 0.01 * loss))


def _test_outputs(setup: Setup, start: Params, change: Change) -> Float[np.ndarray, "T C"]:
    """f(x; w₀ + change) on the test inputs. Unlike `TrainedWeights`, this copies no weights."""
    x = setup.network_inputs(setup.task.x_test)
    return np.array(products.outputs(setup.network, start, change, x), float)[0]


def train_to_convergence(
    setup: Setup, seed: Sequence[int], tolerance: float, saver: StateSaver
) -> ConvergedFit:
    """Train until the network converges or diverges, or for at most `training.steps` steps.

    `_has_converged` is asked at step 20, and then whenever the number of steps has grown by 25%.
    """
    checkpoints = np.minimum(20 * 1.25 ** np.arange(100), setup.training.steps).astype(int)
    training = replace(setup.training, checkpoints=tuple(checkpoints))
    setup = replace(setup, training=training, is_tested=False)

    def is_over(record: Record) -> bool:
        has_blown_up = not np.isfinite(record.series["loss"][-1])
        return _has_converged(setup, tolerance, record) or has_blown_up

    outcome = train_seeds(setup, [seed], [_fit], saver, is_over)
    (record,), descent, x = outcome.records, outcome.descent, setup.first_points(DRIFT_POINTS)
    losses, peak = np.array(record.series["loss"]), np.concatenate(record.batch_losses).max()
    with numerics(training):
        start, change = descent.start, descent.change
        descent.end()  # what follows needs the room that the optimizer's state has
        drift = measure.kernel_drift(setup.network, start, start, change, x, DRIFT_POINTS)
        (missed,) = Expansion(setup.network, start, x).against(change)[1].errors
        outputs = _test_outputs(setup, start, change)
        if training.center:
            outputs -= _test_outputs(setup, start, measure.zero_change(setup.network, start))
        converged = _has_converged(setup, tolerance, record)
        diverged = has_diverged(setup, losses, peak)
    steps, loss = record.steps[-1], float(losses[-1])
    return ConvergedFit(setup.scale * outputs, loss, steps, converged, diverged, drift, missed)
