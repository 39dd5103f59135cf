"""The routes "formula" and "kernel": the linear twin's forecast, where the network follows it.

The linear twin is a network's linearization, trained by itself.

A *route* is a way to predict a network's errors. These two take the twin's errors, from a formula
or from a simulation of its kernel. *Pilots*, which are real and usually narrower networks, must
confirm that the network's test error is within about 10% of its twin's.
"""

from dataclasses import replace

import numpy as np

from ntklab.prediction.routes.comparison import compared
from ntklab.prediction.routes.means import Attempt, forecast_of, why_without_limit
from ntklab.prediction.simulation import TEST_ERROR, Estimate
from ntklab.prediction.twin.forecaster import Forecast
from ntklab.theory.rules import errors_agree


def by_confirmed_twin(attempt: Attempt) -> Forecast | None:
    """The `twin`'s forecast, if pilots confirm it at each step.

    Pilots are compared with their own twins at the `width` itself, or at three narrower `widths`.
    Those three must also move their outputs at a pace that shows a limit at infinite width.
    """
    pilots, widths, width, _, twin = attempt
    if twin is None or (comparison := compared(pilots, widths)) is None:
        return None
    ratio, error = comparison.ratio_at(width)
    bounds = ratio[TEST_ERROR] + np.outer([-1, 1], error[TEST_ERROR])
    if not errors_agree(1, bounds).all():
        return None
    if len(widths) > 1 and why_without_limit(pilots, widths, comparison.draws):
        return None
    mean, of_twin = twin.scores
    scores = Estimate(mean, np.hypot(of_twin, mean * np.hypot(ratio - 1, error)))
    return replace(forecast_of(scores, "", widths), route=twin.route)
