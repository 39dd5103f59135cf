"""From pilots to the network's own errors at one width, by the cheapest route that holds.

| Route | What it is | What confirms it |
|---|---|---|
| formula, kernel | The linear twin's forecast | Pilots have their twins' errors |
| pilots | The law a + b / m through three narrower widths | The two narrower predict the third |
| trained | The mean of networks of the width itself | Nothing has to |

`prediction.routes.costs` says which widths may be trained, and in what order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from ntklab._util.notes import Note, note
from ntklab.analysis.width_law import (
    MOST_UNCERTAIN,
    fit_width_law,
    why_law_fails,
    why_no_limit,
    widened_for_few,
)
from ntklab.prediction.routes.comparison import compared
from ntklab.prediction.routes.costs import (
    FEWEST_DRAWS,
    MINUTE,
    SECOND,
    USUAL_DRAWS,
    Options,
    Widths,
    usual_work,
)
from ntklab.prediction.routes.pilots import OUTPUT_CHANGE, OWN, Pilots
from ntklab.prediction.simulation import (
    MOST_DRAWS,
    TEST_ERROR,
    Draws,
    Estimate,
    Simulated,
    Taken,
    draw_until,
    mean_beside,
    mean_of,
    slope_between,
)
from ntklab.prediction.twin.answers import SOME_DIVERGE, divergence_note, heavy_tails, reportable
from ntklab.prediction.twin.forecaster import Forecast
from ntklab.theory.descent import RESOLUTION
from ntklab.theory.rules import errors_agree

# Standard errors, as shares of the mean. Each mean is drawn until it is ENOUGH, and further to FINE
# while that takes only seconds. A ratio of two widths must be finer, since the law magnifies it.
ENOUGH, FINE = 0.05, 0.025
FOR_A_LAW = 0.7
MOST_PILOTS = 4 * MOST_DRAWS  # of one width, where a few bad networks make the mean rough
NETWORK = "The network"

TOO_VARIED = (
    "The network's error on {samples} examples varies too much between trainings for a mean to be "
    "given{where}, after {count} of them. A sweep with data.resample shows each one.{tails}"
)
NO_LAW = (
    "Pilots of widths {widths} do not predict this width on {samples} examples{where}: {why}. A "
    "sweep of wider networks, with ntklab extrapolate, may; or train the width itself."
)
NO_LIMIT = "Narrower networks cannot predict this width: {why}. Or train the width itself."
TOO_LARGE = (
    "No network could be trained on {samples} examples to check this width: {why}. Lower "
    "data.train or training.steps, or run the sweep."
)
GOES_WIDER = (
    "Narrower pilots do not settle width {width:g}. Those of width {widest} may take some minutes."
)
NOT_ASKED = "The limit needs wider pilots than these widths do. For it, add a larger width."
ONLY_SO_FAR = (
    "The fine-tuning on {samples} examples is too large to run whole, so it has no number after "
    "step {step}, where the real steps end. To have one, lower training.steps or data.train, or "
    "run the sweep. Its linear twin is the more likely to hold, the larger training.output_scale "
    "and the lower the rate."
)


def _mean(
    draws: Draws,
    budget: float,
    tightness: float = 1.0,
    estimate_of: Callable[[Taken], Estimate] = mean_of,
    fewest: int = FEWEST_DRAWS,
    for_all_steps: float = math.inf,
) -> Simulated:
    """Train pilots until their mean is precise, or a `budget` of operations is spent.

    The standard errors that are aimed at are `tightness` times the usual ones. Once the operations
    `for_all_steps` are spent, only the last step needs them.
    """

    def honest(taken: Taken) -> Estimate:
        mean, error = estimate_of(taken)
        return Estimate(mean, widened_for_few(error, len(taken)))

    def is_enough(error: Estimate, count: int) -> bool:
        if count >= usual:  # only the last step is worth more, and only to have a number at all
            return not error.standard_error[-1] > MOST_UNCERTAIN * abs(error.mean[-1])
        share = tightness * (FINE if count * draws.work < 2 * tightness * SECOND else ENOUGH)
        # It is no use to go on for a step that all the draws of the budget would leave too rough.
        roughest = 1.25 * MOST_UNCERTAIN * (usual / count) ** 0.5
        is_hopeless = ~error.is_precise(roughest, _floor(error)) & (count >= USUAL_DRAWS)
        is_blank = np.isnan(error.mean)
        is_done = error.is_precise(share, _floor(error)) | is_hopeless | is_blank
        return bool(is_done[-1] if count * draws.work >= for_all_steps else is_done.all())

    # A few networks can miss a rare bad one, so more are trained where that is cheap.
    least = draws.affordable(SECOND / 4, fewest, USUAL_DRAWS) if fewest > 1 else 1
    most = draws.affordable(budget, least, MOST_PILOTS) if fewest > 1 else 1
    usual = min(most, MOST_DRAWS)
    return draw_until(draws, least, most, is_enough, honest)


def _floor(error: Estimate) -> float:
    """Test errors below this count as zero."""
    return RESOLUTION * abs(np.nan_to_num(error.mean[0]))


def _forecast(
    scores: Estimate, route: str, widths: Widths, passes: np.ndarray | bool = True
) -> Forecast:
    """The network's forecast, with NaN wherever it is too uncertain or a law has not `passes`."""
    error = scores.of(TEST_ERROR)
    is_given = error.is_precise(MOST_UNCERTAIN, _floor(error)) & passes
    scores = reportable(scores.of(OWN), is_given, abs(error.mean[0]))
    return Forecast(scores, route, widest_pilot=widths[-1])


def _where(forecast: Forecast) -> str:
    """Words for the steps at which a forecast has no number: "" for all of them after the start."""
    return "" if np.isnan(forecast.test_error[1:]).all() else " at some steps"


def _trained(pilots: Pilots, width: int) -> Forecast:
    """The route "trained": the mean over networks of the width itself."""
    fewest, samples = 1 if pilots.is_repeatable else FEWEST_DRAWS, pilots.samples
    scores, taken, diverged = _mean(pilots.draws(width), MINUTE, fewest=fewest)
    tails, notes = heavy_tails(pilots.task(0)), list[Note]()
    if not taken:
        why = divergence_note("network_diverges", NETWORK, pilots.plan.training, samples, tails)
        return Forecast.nothing(pilots.steps, why)
    forecast = _forecast(scores, "trained", (width,))
    if diverged:
        values = {"learner": NETWORK, "share": diverged, "samples": samples}
        notes.append(note("some_networks_diverge", SOME_DIVERGE, **values))
    if np.isnan(scores.mean[TEST_ERROR]).any():
        wording = "Rounding decides the network's error{where}; set training.dtype to float64."
        notes.append(note("rounding", wording, where=_where(forecast)))
    elif np.isnan(forecast.test_error).any():
        values = {"samples": samples, "where": _where(forecast), "count": len(taken)}
        notes.append(note("network_varies", TOO_VARIED, **values, tails=tails))
    return replace(forecast, notes=tuple(notes))


def _no_law(pilots: Pilots, widths: Widths, why: str, where: str = "") -> Note:
    named = f"{widths[0]}, {widths[1]} and {widths[2]}"
    return note("no_law", NO_LAW, widths=named, samples=pilots.samples, where=where, why=why)


def _without_limit(pilots: Pilots, widths: Widths, levels: Sequence[Taken]) -> Note | None:
    """A note if the pilots of these `widths`, whose draws are in `levels`, show no limit."""
    means, errors = np.array([mean_of(each).of(OUTPUT_CHANGE) for each in levels]).swapaxes(0, 1)
    why = why_no_limit(np.array(widths), means, errors, pilots.plan.model.scaling)
    return note("no_limit", NO_LIMIT, why=why) if why else None


def _from_narrower(
    pilots: Pilots, widths: Widths, width: float, options: Options, twin: Forecast | None
) -> Forecast:
    """The route "pilots": the law through three narrower `widths`, taken to this `width`.

    The mean over training sets comes from many cheap draws at the narrowest. Each wider one is
    measured as a ratio to the one before it. Each gets a third of the budget in `options`.

    The law must also lead to any forecast of the `twin`, which is known at the width itself.
    """
    further, comparison = np.zeros(len(pilots.steps)), None
    if not pilots.plan.model.scaling.learns_features:
        if (comparison := compared(pilots, widths)) is None:
            why = "they, or their linear twins, diverge; and no law holds in a catapult"
            return Forecast.nothing(pilots.steps, _no_law(pilots, widths, why))
        if no_limit := _without_limit(pilots, widths, comparison.draws):
            return Forecast.nothing(pilots.steps, no_limit)
        further = comparison.change_of_regime()
    mean_at = partial(_mean, budget=options.budget / 3, for_all_steps=options.for_all_steps / 3)
    levels = [mean_at(pilots.draws(widths[0]), tightness=FOR_A_LAW)]
    for narrow, wide in pairwise(widths):
        if levels[-1].draws:
            beside = partial(mean_beside, pilots.draws(narrow), levels[-1].scores)
            levels.append(
                mean_at(pilots.draws(wide), tightness=FOR_A_LAW / 1.5, estimate_of=beside)
            )
    if not levels[-1].draws:
        why = f"those of width {widths[len(levels) - 1]} diverge"
        return Forecast.nothing(pilots.steps, _no_law(pilots, widths, why))
    if no_limit := _without_limit(pilots, widths, [level.draws for level in levels]):
        return Forecast.nothing(pilots.steps, no_limit)

    means, errors = np.array([level.scores for level in levels]).swapaxes(0, 1)
    # The noise of each level is carried into the wider ones.
    is_carried = np.triu(np.ones((len(widths),) * 2))[..., None, None]
    noise = is_carried * errors[:, None] * slope_between(means[None], means[:, None])
    mean, error, passes, _ = fit_width_law(np.array(widths), means, noise, width)
    if comparison and twin:
        of_network = Estimate(mean, error).of(TEST_ERROR)
        further = np.hypot(further, comparison.miss_of_twin(width, of_network, twin))
    with np.errstate(invalid="ignore"):
        further = further * abs(mean)
    scores = Estimate(mean, np.hypot(error, further))
    forecast = _forecast(scores, "pilots", widths, passes[TEST_ERROR])
    if (is_given := ~np.isnan(forecast.test_error)).all():
        return forecast
    why = why_law_fails(passes[TEST_ERROR], (further > error)[TEST_ERROR], is_given)
    return replace(forecast, notes=(_no_law(pilots, widths, why, _where(forecast)),))


def _from_twin(pilots: Pilots, widths: Widths, width: float, twin: Forecast) -> Forecast | None:
    """The routes "formula" and "kernel": the `twin`'s forecast, if pilots confirm it at each step.

    They are compared with their own twins at the `width` itself, or at three narrower `widths`.
    """
    if (comparison := compared(pilots, widths)) is None:
        return None
    ratio, error = comparison.ratio_at(width)
    bounds = ratio[TEST_ERROR] + np.outer([-1, 1], error[TEST_ERROR])
    if not errors_agree(1, bounds).all():
        return None
    if len(widths) > 1 and _without_limit(pilots, widths, comparison.draws):
        return None
    mean, of_twin = twin.scores
    scores = Estimate(mean, np.hypot(of_twin, mean * np.hypot(ratio - 1, error)))
    return replace(_forecast(scores, "", widths), route=twin.route)


def _of_fine_tuning(pilots: Pilots) -> Forecast:
    """A fine-tuning has no narrower self. It is run whole if it is small, and else in part."""
    width, steps = pilots.plan.width, pilots.steps
    runs = 1 if pilots.is_repeatable else FEWEST_DRAWS
    parts = (replace(pilots, steps=steps[:count]) for count in range(len(steps), 1, -1))
    part = next(p for p in parts if runs * p.work(width) <= MINUTE or len(p.steps) == 2)
    if len(part.steps) == len(steps):
        return _trained(pilots, width)
    forecast = _trained(part, width)
    rest = note("only_so_far", ONLY_SO_FAR, samples=pilots.samples, step=part.steps[-1])
    return replace(forecast, notes=(*forecast.notes, rest)).padded(len(steps))


def _attempts(
    pilots: Pilots, width: float, options: Options, twin: Forecast | None
) -> Iterator[Forecast | None]:
    """Yield what each route gives, the cheapest first; None for a twin that is not confirmed."""
    if twin and options.for_twin:
        yield _from_twin(pilots, options.for_twin, width, twin)
    has_limit, has_last_step = True, False
    for widths in options.candidates:
        is_own, work = len(widths) == 1, usual_work(pilots, widths)
        if not (has_limit or is_own) or (has_last_step and work > options.for_all_steps):
            continue
        if widths != options.candidates[0] and work > MINUTE / 2:
            pilots.progress.say(GOES_WIDER.format(width=width, widest=widths[-1]))
        if twin:
            yield _from_twin(pilots, widths, width, twin)
        if is_own:
            yield _trained(pilots, widths[0])
        else:
            yield (forecast := _from_narrower(pilots, widths, width, options, twin))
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
        return _of_fine_tuning(pilots)
    results = []
    for forecast in filter(None, _attempts(pilots, width, options, whole)):
        # A run that is small can do better than a rough law, by being trained.
        share = ENOUGH if options.is_small and "pilots" in forecast.routes else MOST_UNCERTAIN
        error = forecast.scores.of(TEST_ERROR)
        if error.is_precise(share, _floor(error)).all() or forecast.has_note("network_diverges"):
            return forecast
        results.append(forecast)
    # Among those that have a reason for each gap, take the last with the fewest gaps.
    explained = [each for each in results if each.notes or not np.isnan(each.test_error).any()]
    return min(reversed(explained), key=lambda each: np.isnan(each.test_error).sum())
