"""From pilots to the network's own errors at one width, by the cheapest route that holds.

| Route | What it is | What confirms it |
|---|---|---|
| formula, kernel | The linear twin's forecast | Pilots have their twins' errors |
| pilots | The law a + b / m through three narrower widths | The two narrower predict the third |
| trained | The mean of networks of the width itself | Nothing has to |

`prediction.routes.costs` says which widths may be trained, and in what order.

Pilots are real networks that are trained for a prediction, usually narrower than the one that is
asked about. The linear twin is a network's linearization, trained by itself.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from ntklab._util.notes import Note, note
from ntklab.analysis.width_law import MOST_UNCERTAIN
from ntklab.prediction.routes.confirmed_twin import by_confirmed_twin
from ntklab.prediction.routes.costs import MINUTE, Options, usual_work
from ntklab.prediction.routes.means import ENOUGH, Attempt, error_floor
from ntklab.prediction.routes.narrower import by_narrower_pilots
from ntklab.prediction.routes.pilots import Pilots
from ntklab.prediction.routes.trained import by_training, of_fine_tuning
from ntklab.prediction.simulation import TEST_ERROR
from ntklab.prediction.twin.forecaster import Forecast

# To add a route, add a row. For each choice of widths, they are tried in this order.
ROUTES: tuple[Callable[[Attempt], Forecast | None], ...] = (
    by_confirmed_twin,
    by_training,
    by_narrower_pilots,
)

TOO_LARGE = (
    "No network could be trained on {samples} examples to check this width: {why}. Lower "
    "data.train or training.steps, or run the sweep."
)
GOES_WIDER = (
    "Narrower pilots do not settle width {width:g}. Those of width {widest} may take some minutes."
)
NOT_ASKED = "The limit needs wider pilots than these widths do. For it, add a larger width."


def _forecasts(
    pilots: Pilots, width: float, options: Options, twin: Forecast | None
) -> Iterator[Forecast | None]:
    """Yield what each route gives, from the cheapest widths on."""
    if options.for_twin:
        yield by_confirmed_twin(Attempt(pilots, options.for_twin, width, options, twin))
    has_limit, has_last_step = True, False
    for widths in options.candidates:
        is_wanted_width, work = len(widths) == 1, usual_work(pilots, widths)
        if not (has_limit or is_wanted_width) or (has_last_step and work > options.for_all_steps):
            continue
        if widths != options.candidates[0] and work > MINUTE / 2:
            pilots.progress.say(GOES_WIDER.format(width=width, widest=widths[-1]))
        for route in ROUTES:
            yield (forecast := route(Attempt(pilots, widths, width, options, twin)))
        if forecast and not is_wanted_width:  # the last resort shows whether wider pilots can help
            has_limit = not forecast.has_note("no_limit")
            has_last_step |= not np.isnan(forecast.test_error[-1])


def _why_no_pilots(pilots: Pilots, width: float) -> Note:
    """Why there is nothing that could be trained for this width."""
    if math.isinf(width):
        return note("not_asked", NOT_ASKED)
    why = "its own training is too large, and so is that of three narrower widths"
    why = "its training does not fit in memory" if pilots.plan.network.is_pretrained else why
    return note("no_pilots", TOO_LARGE, samples=pilots.samples, why=why)


def network_forecast(pilots: Pilots, width: float, options: Options, twin: Forecast) -> Forecast:
    """The network's scores at this `width`, which may be infinite, and at the pilots' steps.

    `options` says what may be trained for it. `twin` is the linear twin's forecast at that width
    and those steps, which can serve only if it has a number at each.
    """
    whole = None if np.isnan(twin.test_error).any() else twin
    if not options.candidates:
        return Forecast.nothing(pilots.steps, _why_no_pilots(pilots, width))
    if pilots.plan.network.is_pretrained:
        return of_fine_tuning(pilots)
    results = []
    for forecast in filter(None, _forecasts(pilots, width, options, whole)):
        # A run that is small can do better than a rough law, by being trained.
        share = ENOUGH if options.is_small and "pilots" in forecast.routes else MOST_UNCERTAIN
        error = forecast.scores.of(TEST_ERROR)
        if error.is_precise(share, error_floor(error)).all() or forecast.has_note(
            "network_diverges"
        ):
            return forecast
        results.append(forecast)
    # Among those that have a reason for each gap, take the last with the fewest gaps.
    explained = [each for each in results if each.notes or not np.isnan(each.test_error).any()]
    return min(reversed(explained), key=lambda each: np.isnan(each.test_error).sum())
