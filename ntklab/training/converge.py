"""Train one network until it stops changing, as a learning curve needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab.data.task import squared_error
from ntklab.training import measure
from ntklab.training.descent import Descent
from ntklab.training.history import has_diverged
from ntklab.training.probes import drift_on
from ntklab.training.routine import Keeper, Record, train_seeds
from ntklab.training.setup import Setup, numerics
from ntklab.training.snapshot import Moment

DRIFT_POINTS = 64


@dataclass(frozen=True)
class Ending:
    """Where training ended."""

    prediction: Float[np.ndarray, "T C"]
    train_loss: float
    steps: int
    converged: bool
    diverged: bool
    kernel_drift: float = 0.0
    """‖K - K₀‖ / ‖K₀‖, on the first DRIFT_POINTS inputs."""


def _fit(moment: Moment, seed: int) -> dict[str, Any]:
    fit = moment.values["network"][seed]
    return {"fit": fit, "loss": squared_error(fit, moment.setup.task.y)}


def _has_converged(setup: Setup, tolerance: float, record: Record) -> bool:
    """Whether the loss is `tolerance` of its first value, or, with a ridge, the fit has settled.

    It has if the last half of training moved it by next to nothing. Under a penalty, ReLU units go
    on switching at their kinks for ever. So once every mode is overdue to have decayed, a change
    that is small beside the residual is accepted too.
    """
    fits, (first, *_, loss) = record.series["fit"], record.series["loss"]
    if loss <= tolerance * first or not setup.ridge:
        return bool(loss <= tolerance * first)
    # The time for the slowest mode of the penalized cost to decay by a factor e.
    slack, pull = 1 - setup.training.momentum, setup.ridge * setup.batch / setup.examples
    slowest = max(slack / (record.constants["learning_rate"] * pull), 2 / slack)
    change = squared_error(fits[-1], fits[max(len(fits) - 4, 0)])
    is_overdue = record.steps[-1] > 20 * slowest
    return bool(
        change <= tolerance * squared_error(fits[-1], fits[0])
        or (is_overdue and change <= 0.01 * loss)
    )


def _kernel_drift(descent: Descent) -> float:
    setup, network, start = descent.setup, descent.setup.network, descent.start
    x = setup.points[:DRIFT_POINTS].astype(descent.dtype)
    with numerics(setup.training):
        return drift_on(network, start, start, descent.change, x, DRIFT_POINTS)


def _last_prediction(descent: Descent) -> Float[np.ndarray, "T C"]:
    """End a descent, with its values at the test inputs. `Fitted` would copy all its weights."""
    setup, network, start = descent.setup, descent.setup.network, descent.start
    x = setup.inputs(setup.task.x_test).astype(descent.dtype)

    def f(change: Any) -> Float[np.ndarray, "T C"]:
        return np.array(measure.look(network, start, change, x, 0, 0).output, float)[0]

    with numerics(setup.training):
        values = f(descent.change)
        descent.end()
        if setup.training.center:
            values -= f(measure.at_rest(network, start))
    return setup.scale * values


def train_to_convergence(
    setup: Setup, seed: Sequence[int], tolerance: float, keeper: Keeper
) -> Ending:
    """Train for at most `training.steps`, looking at the loss after every 25% more steps."""
    looks = np.minimum(20 * 1.25 ** np.arange(100), setup.training.steps).astype(int)
    setup = replace(
        setup, training=replace(setup.training, checkpoints=tuple(looks)), compared=False
    )

    def is_over(record: Record) -> bool:
        return _has_converged(setup, tolerance, record) or not np.isfinite(
            record.series["loss"][-1]
        )

    outcome = train_seeds(setup, [seed], [_fit], keeper, is_over)
    (record,), drift = outcome.records, _kernel_drift(outcome.descent)
    prediction = _last_prediction(outcome.descent)
    losses, peak = np.array(record.series["loss"]), np.concatenate(record.batch_losses).max()
    with np.errstate(all="ignore"):
        converged, diverged = (
            _has_converged(setup, tolerance, record),
            has_diverged(setup, losses, peak),
        )
    return Ending(prediction, float(losses[-1]), record.steps[-1], converged, diverged, drift)
