"""From a simulation and any formula to the twin's forecast, with notes on what was used.

The linear twin is a network's linearization, trained by itself. Its *scores* are the test error,
the training loss and the accuracy, by step. A formula predicts them from the kernel's spectrum, and
a simulation averages them over random training sets. USABLE and ROUGHEST_LOSS are the largest
standard errors, as shares of the mean, with which a test error and a loss are reported.
"""

import numpy as np
from jaxtyping import Float

from ntklab._util.notes import Note, note
from ntklab.analysis.width_law import ROUGHEST_LOSS
from ntklab.config import Training
from ntklab.data.task import Task
from ntklab.prediction.simulation import (
    ACCURACY,
    TEST_ERROR,
    TRAIN_LOSS,
    USABLE,
    Estimate,
    MeanScores,
)
from ntklab.prediction.twin.fits import LOSS_FLOOR
from ntklab.prediction.twin.forecaster import Forecast
from ntklab.theory.descent import RESOLUTION, TrainingCurve
from ntklab.training.plan import Plan

OUTLIER = 10  # a value this many standard deviations from the mean shows heavy tails

DIVERGES = (
    "{learner} diverges at this learning rate on too many training sets of {samples} examples; "
    "lower training.{key}.{tails}"
)
SOME_DIVERGE = (
    "{learner} diverges on {share:.0%} of the training sets of {samples} examples. Its errors are "
    "those of the rest."
)
TOO_VARIED = (
    "The linear twin's error varies so much between training sets of {samples} examples that no "
    "mean can be given{where}.{tails}"
)
FORMULA_OFF = (
    "Where the formula for the linear twin is too far off, a simulation of its kernel replaces it. "
    "For example, at step {step:.0f} on {samples} examples that gives {simulated:.3g}, and the "
    "formula {formula:.3g}."
)
TWIN = "The linear twin"


def heavy_tails(points: Task) -> str:
    """A sentence to add to a note if these standardized examples have outliers; or else ""."""
    for name, values in () if points.as_is else (("an input", points.x), ("a label", points.y)):
        spread = values - values.mean(axis=0)
        if (distance := abs(spread).max() / np.sqrt(np.mean(spread**2) + 1e-300)) > OUTLIER:
            if name == "a label" and points.classes:
                break
            return (
                f" The data have heavy tails: {name} lies {distance:.0f} deviations from the mean. "
                "Take logarithms or ranks of such columns, or clip them."
            )
    return ""


def label_power(points: Task) -> float:
    """The mean square of the labels, which is the squared error of predicting zero."""
    return float(np.mean(np.sum(points.y**2, axis=1)))


def divergence_note(kind: str, learner: str, training: Training, samples: int, tails: str) -> Note:
    """The note that a `learner`, such as TWIN, diverges too often for a mean to be given."""
    key = "relative_rate" if training.relative_rate else "learning_rate"
    return note(kind, DIVERGES, learner=learner, samples=samples, key=key, tails=tails)


def reportable(scores: Estimate, is_given: np.ndarray, size: float) -> Estimate:
    """The scores with NaN where the test error is not `is_given`, and where the loss is too rough.

    `size` is that of the loss at step 0. What is too small a share of it to resolve becomes 0.
    """
    mean, error = np.where(is_given, scores, np.nan)
    is_rough = ~Estimate(mean, error).of(TRAIN_LOSS).is_precise(ROUGHEST_LOSS, LOSS_FLOOR * size)
    mean[TRAIN_LOSS, is_rough] = error[TRAIN_LOSS, is_rough] = np.nan
    mean[ACCURACY] = mean[ACCURACY].clip(0, 1)
    return Estimate(np.where(abs(mean) < RESOLUTION * size, 0, mean), error)


def formula_scores(curve: TrainingCurve) -> Float[np.ndarray, "score t"]:
    """A formula's curve, in the order of the scores. It has no accuracy."""
    return np.array([curve.error, curve.train_loss, np.nan * curve.error])


def answer(
    plan: Plan,
    points: Task,
    samples: int,
    steps: np.ndarray,
    simulated: MeanScores,
    curve: TrainingCurve | None = None,
    *,
    is_strict: bool = False,
    by_step: bool = False,
) -> Forecast:
    """The formula's `curve` if the simulation confirms it, or else the simulation's means.

    Args:
        plan: What was simulated.
        points: Typical examples.
        samples: The size of its training sets.
        steps: The steps of the scores.
        simulated: The simulation.
        curve: The formula's values, if there is a formula.
        is_strict: As for `Estimate.confirms`.
        by_step: Choose at each step. Otherwise the formula is used at all `steps` or at none: a
            jump from one source to the other would look like a rise of the error, with a false
            minimum before it.
    """
    if not simulated.draws:
        why = divergence_note("diverges", TWIN, plan.training, samples, heavy_tails(points))
        return Forecast.nothing(steps, why)

    size, (mean, error), notes = label_power(points), simulated.scores, []
    floors = np.array([[RESOLUTION], [LOSS_FLOOR], [0]]) * size
    is_given = simulated.scores.of(TEST_ERROR).is_precise(USABLE, RESOLUTION * size)
    formula = formula_scores(curve) if curve else np.nan * mean
    holds = simulated.scores.confirms(formula, floors, is_strict)  # type: ignore[arg-type]
    if (is_given & ~holds[TEST_ERROR]).any() and curve:
        gaps = abs(curve.error / (mean[TEST_ERROR] + floors[TEST_ERROR]) - 1)
        worst = np.argmax(np.where(is_given & ~holds[TEST_ERROR], gaps, 0))
        found = {"simulated": mean[TEST_ERROR, worst], "formula": curve.error[worst]}
        notes.append(note("formula_off", FORMULA_OFF, samples=samples, step=steps[worst], **found))
        holds[TEST_ERROR] &= by_step
    if share := simulated.diverged:
        notes.append(note("some_diverge", SOME_DIVERGE, learner=TWIN, share=share, samples=samples))
    if not is_given.all():
        where, tails = " at some steps" if is_given.any() else "", heavy_tails(points)
        notes.append(note("too_varied", TOO_VARIED, samples=samples, where=where, tails=tails))

    values = np.where(holds, formula, mean)
    scores = reportable(Estimate(values, np.hypot(error, values - mean)), is_given, size)
    spread = np.where(is_given, simulated.spread(plan.sizes.test), np.nan)
    return Forecast(scores, np.where(holds[TEST_ERROR], "formula", "kernel"), tuple(notes), spread)
