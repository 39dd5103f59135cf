"""What every route shares: its `Attempt`, and the mean over pilots until it is precise.

Pilots are real networks that are trained for a prediction, usually narrower than the one that is
asked about.

A *route* is a way to predict a network's errors from pilots. A *draw* is one pilot with its
training set. The linear twin is a network's linearization, trained by itself. Budgets count
operations, and SECOND is a second's worth. No mean is given whose standard error exceeds the share
MOST_UNCERTAIN of it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ntklab._util.notes import Note, note
from ntklab.analysis.width_law import MOST_UNCERTAIN, why_no_limit, widened_for_few
from ntklab.prediction.routes.costs import FEWEST_DRAWS, SECOND, USUAL_DRAWS, Options, Widths
from ntklab.prediction.routes.pilots import NETWORK_SCORES, OUTPUT_CHANGE, Pilots
from ntklab.prediction.simulation import (
    MOST_DRAWS,
    TEST_ERROR,
    Estimate,
    Experiment,
    MeanScores,
    ScoresByDraw,
    draw_until,
    mean_of,
)
from ntklab.prediction.twin.answers import reportable
from ntklab.prediction.twin.forecaster import Forecast
from ntklab.theory.descent import RESOLUTION

# Standard errors, as shares of the mean. Each mean is drawn until it is ENOUGH, and further to FINE
# while that takes only seconds.
ENOUGH, FINE = 0.05, 0.025
MOST_PILOTS = 4 * MOST_DRAWS  # of one width, where a few bad networks make the mean rough

NO_LIMIT = "Narrower networks cannot predict this width: {why}. Or train the width itself."


class Attempt(NamedTuple):
    """What a route is given. It returns a `Forecast`, or None if it has nothing to say.

    Attributes:
        pilots: They train networks at any width.
        widths: The widths that it may train: three narrower ones, or the wanted one alone.
        width: The width whose errors are wanted. It may be infinite.
        options: What may be spent.
        twin: The linear twin's forecast at that width, if it has a number at every step.
    """

    pilots: Pilots
    widths: Widths
    width: float
    options: Options
    twin: Forecast | None


def mean_of_pilots(
    draws: Experiment,
    budget: float,
    tightness: float = 1.0,
    estimate_of: Callable[[ScoresByDraw], Estimate] = mean_of,
    fewest: int = FEWEST_DRAWS,
    for_all_steps: float = math.inf,
) -> MeanScores:
    """Train pilots until their mean is precise, or a `budget` of operations is spent.

    Args:
        draws: The pilots of one width. `draws.work` is the operations of each.
        budget: It may be exceeded, to train the `fewest`.
        tightness: The standard errors that are aimed at are this times ENOUGH or FINE.
        estimate_of: Gives the mean scores, with their standard errors, from the draws so far.
        fewest: The fewest pilots to train. 1 means that all are the same, and only one is trained.
        for_all_steps: Once so many operations are spent, only the last step has to be precise.
    """

    def widened_estimate(taken: ScoresByDraw) -> Estimate:
        """The estimate, with its standard errors raised by Student's t for so few draws."""
        mean, error = estimate_of(taken)
        return Estimate(mean, widened_for_few(error, len(taken)))

    def is_enough(test_error: Estimate, count: int) -> bool:
        if count >= usual_most:  # only the last step is worth more, and only to have any number
            return not test_error.standard_error[-1] > MOST_UNCERTAIN * abs(test_error.mean[-1])
        share = tightness * (FINE if count * draws.work < 2 * tightness * SECOND else ENOUGH)
        # It is no use to go on for a step that all the draws of the budget would leave too rough.
        roughest = 1.25 * MOST_UNCERTAIN * (usual_most / count) ** 0.5
        floor = error_floor(test_error)
        is_hopeless = ~test_error.is_precise(roughest, floor) & (count >= USUAL_DRAWS)
        is_blank = np.isnan(test_error.mean)
        is_done = test_error.is_precise(share, floor) | is_hopeless | is_blank
        return bool(is_done[-1] if count * draws.work >= for_all_steps else is_done.all())

    # A few networks can miss a rare bad one, so more are trained where that is cheap.
    least = draws.affordable(SECOND / 4, least=fewest, most=USUAL_DRAWS) if fewest > 1 else 1
    most = draws.affordable(budget, least, most=MOST_PILOTS) if fewest > 1 else 1
    usual_most = min(most, MOST_DRAWS)
    return draw_until(draws, least, most, is_enough, widened_estimate)


def error_floor(error: Estimate) -> float:
    """Test errors below this count as zero. It is a tiny share of the error at step 0."""
    return RESOLUTION * abs(np.nan_to_num(error.mean[0]))


def forecast_of(
    scores: Estimate, route: str, widths: Widths, passes: np.ndarray | bool = True
) -> Forecast:
    """The network's forecast, with NaN at steps that are too uncertain or where `passes` fails."""
    error = scores.of(TEST_ERROR)
    is_given = error.is_precise(MOST_UNCERTAIN, error_floor(error)) & passes
    scores = reportable(scores.of(NETWORK_SCORES), is_given, size=abs(error.mean[0]))
    return Forecast(scores, route, widest_pilot=widths[-1])


def gaps_in_words(forecast: Forecast) -> str:
    """Words for the steps at which a forecast has no number: "" for all of them after the start."""
    return "" if np.isnan(forecast.test_error[1:]).all() else " at some steps"


def why_without_limit(
    pilots: Pilots, widths: Widths, levels: Sequence[ScoresByDraw]
) -> Note | None:
    """A note if these pilots are far from any limit at infinite width; or None.

    Near a limit, training moves the outputs at the same pace at every width. `levels` holds the
    draws at each of the `widths`.
    """
    means, errors = np.array([mean_of(each).of(OUTPUT_CHANGE) for each in levels]).swapaxes(0, 1)
    why = why_no_limit(np.array(widths), means, errors, pilots.plan.model.scaling)
    return note("no_limit", NO_LIMIT, why=why) if why else None
