"""The route "pilots": the law a + b / m in the width m, through three narrower widths.

Pilots are real networks, narrower than the one that is asked about. Their mean errors at three
widths are fitted by the law, which is then read at the wanted width. Its uncertainty has two parts:
the noise of those means, and a doubt about the law itself, since a wider network may be lazier than
its pilots. That doubt is measured with linear twins, the networks' trained linearizations.
"""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from ntklab._util.notes import Note, note
from ntklab.analysis.width_law import fit_width_law, why_law_fails
from ntklab.prediction.routes.comparison import compared
from ntklab.prediction.routes.costs import Widths
from ntklab.prediction.routes.means import (
    Attempt,
    forecast_of,
    gaps_in_words,
    mean_of_pilots,
    why_without_limit,
)
from ntklab.prediction.routes.pilots import Pilots
from ntklab.prediction.simulation import TEST_ERROR, Estimate, mean_beside, slope_between
from ntklab.prediction.twin.forecaster import Forecast

# The law magnifies noise. So the narrowest width's mean aims at this share of the usual standard
# error, and the wider ones, which weigh more in the fit, at less still.
NARROWEST_TIGHTNESS, WIDER_TIGHTNESS = 0.7, 0.7 / 1.5
NO_LAW = (
    "Pilots of widths {widths} do not predict this width on {samples} examples{where}: {why}. A "
    "sweep of wider networks, with ntklab extrapolate, may; or train the width itself."
)


def _no_law(pilots: Pilots, widths: Widths, why: str, where: str = "") -> Note:
    named = f"{widths[0]}, {widths[1]} and {widths[2]}"
    return note("no_law", NO_LAW, widths=named, samples=pilots.samples, where=where, why=why)


def by_narrower_pilots(attempt: Attempt) -> Forecast | None:
    """The law through the attempt's three narrower `widths`, taken to the wanted `width`.

    The mean over training sets comes from many cheap draws at the narrowest. Each wider one is
    measured as a ratio to the one before it. Each gets a third of the budget in `options`.

    The linear twin's errors may be known at the wanted width. The law is then tried on the pilots'
    twins too, and what it misses of those known errors is added to its uncertainty.
    """
    pilots, widths, width, options, twin = attempt
    if len(widths) == 1:
        return None
    relative_doubt, comparison = np.zeros(len(pilots.steps)), None
    if not pilots.plan.model.scaling.learns_features:
        if (comparison := compared(pilots, widths)) is None:
            why = "they, or their linear twins, diverge; and no law holds in a catapult"
            return Forecast.nothing(pilots.steps, _no_law(pilots, widths, why))
        if no_limit := why_without_limit(pilots, widths, comparison.draws):
            return Forecast.nothing(pilots.steps, no_limit)
        relative_doubt = comparison.change_of_regime()
    mean_at = partial(
        mean_of_pilots, budget=options.budget / 3, for_all_steps=options.for_all_steps / 3
    )
    levels = [mean_at(pilots.draws(widths[0]), tightness=NARROWEST_TIGHTNESS)]
    for narrow, wide in pairwise(widths):
        if levels[-1].draws:
            beside = partial(mean_beside, pilots.draws(narrow), levels[-1].scores)
            levels.append(
                mean_at(pilots.draws(wide), tightness=WIDER_TIGHTNESS, estimate_of=beside)
            )
    if not levels[-1].draws:
        why = f"those of width {widths[len(levels) - 1]} diverge"
        return Forecast.nothing(pilots.steps, _no_law(pilots, widths, why))
    if no_limit := why_without_limit(pilots, widths, [level.draws for level in levels]):
        return Forecast.nothing(pilots.steps, no_limit)

    # Both are by width, score and step.
    means, standard_errors = np.array([level.scores for level in levels]).swapaxes(0, 1)
    # The noise of each level is carried into the wider ones.
    is_carried = np.triu(np.ones((len(widths),) * 2))[..., None, None]
    noise = is_carried * standard_errors[:, None] * slope_between(means[None], means[:, None])
    # `passes` says at which steps the two narrower widths predict the third.
    mean, standard_error, passes, _ = fit_width_law(np.array(widths), means, noise, width)
    if comparison and twin:
        of_network = Estimate(mean, standard_error).of(TEST_ERROR)
        relative_doubt = np.hypot(relative_doubt, comparison.miss_of_twin(width, of_network, twin))
    with np.errstate(invalid="ignore"):
        doubt = relative_doubt * abs(mean)
    scores = Estimate(mean, np.hypot(standard_error, doubt))
    forecast = forecast_of(scores, "pilots", widths, passes[TEST_ERROR])
    if (is_given := ~np.isnan(forecast.test_error)).all():
        return forecast
    why = why_law_fails(passes[TEST_ERROR], (doubt > standard_error)[TEST_ERROR], is_given)
    return replace(forecast, notes=(_no_law(pilots, widths, why, gaps_in_words(forecast)),))
