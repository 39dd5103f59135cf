"""Whether a network would stay near its linear twin, judged without training it."""

import numpy as np

from ntklab.forecasts.simulation import BUDGET
from ntklab.forecasts.stepping import KernelDescent
from ntklab.notes import Note, note
from ntklab.rules import MOST_DRIFT as NEAR_DRIFT

RICH = 0.5

MOVES = (
    "at the weights that its linear twin has after {step:,} steps on {samples} examples, its "
    "kernel has changed by {change}."
)
MAY_DIFFER = f"These are the linear twin's errors, and the network's may differ: {MOVES}"
NOT_LAZY = (
    f"The network is not lazy: {MOVES} Raise training.output_scale or the width, or run the sweep."
)


def drift_after(descent: KernelDescent, samples: int, step: int) -> float:
    """The kernel's change ‖K - K₀‖ / ‖K₀‖, at the linear twin's weights after `step` steps.

    The twin trains on `samples` examples, or on the most that can be simulated. The result is the
    median of up to three draws, and NaN if descent diverges on them all.
    """
    learner, samples, drifts = descent.learner, min(samples, descent.most_examples), []
    for draw in range(3 if learner.work(samples) + descent.work(samples, step) < BUDGET else 1):
        trial = learner.trials(samples, draw)[0]
        (fit,) = descent.fit([trial], draw, np.array([float(step)]))
        if fit is not None:
            a = fit.coefficients[0].reshape(trial.task.y.shape)
            drifts.append(learner.drift_at(draw, trial.task, a))
            if drifts[0] < NEAR_DRIFT / 2:  # so far from any threshold, one draw will do
                break
    return float(np.median(np.nan_to_num(drifts, nan=np.inf))) if drifts else np.nan


def note_on_drift(drift: float, samples: int, step: int) -> Note | None:
    """A note if the `drift_after` this step is large enough to part the network from its twin."""
    if drift <= NEAR_DRIFT:
        return None
    kind, wording = ("not_lazy", NOT_LAZY) if drift > RICH else ("may_differ", MAY_DIFFER)
    change = f"{drift:.0%}" if drift < 10 else "over 1000%"
    return note(kind, wording, step=step, samples=samples, change=change)
