"""The route "trained": the mean over networks of the wanted width itself.

Pilots are real networks that are trained for a prediction, usually narrower than the one that is
asked about.

A *route* is a way to predict a network's errors. In this one the pilots have its own width. A
*draw* is one pilot with its training set, and MINUTE is a minute's worth of operations.
"""

from dataclasses import replace

import numpy as np

from ntklab._util.notes import Note, note
from ntklab.prediction.routes.costs import FEWEST_DRAWS, MINUTE
from ntklab.prediction.routes.means import Attempt, forecast_of, gaps_in_words, mean_of_pilots
from ntklab.prediction.routes.pilots import Pilots
from ntklab.prediction.simulation import TEST_ERROR
from ntklab.prediction.twin.answers import SOME_DIVERGE, divergence_note, heavy_tails
from ntklab.prediction.twin.forecaster import Forecast

NETWORK = "The network"
TOO_VARIED = (
    "The network's error on {samples} examples varies too much between trainings for a mean to be "
    "given{where}, after {count} of them. A sweep with data.resample shows each one.{tails}"
)
ONLY_SO_FAR = (
    "The fine-tuning on {samples} examples is too large to run whole, so it has no number after "
    "step {step}, where the real steps end. To have one, lower training.steps or data.train, or "
    "run the sweep. Its linear twin is the more likely to hold, the larger training.output_scale "
    "and the lower the rate."
)


def _trained(pilots: Pilots, width: int) -> Forecast:
    """The mean over networks of this width, with a note wherever it has no number."""
    fewest, samples = 1 if pilots.is_repeatable else FEWEST_DRAWS, pilots.samples
    scores, taken, diverged = mean_of_pilots(pilots.draws(width), MINUTE, fewest=fewest)
    tails, notes = heavy_tails(pilots.task(0)), list[Note]()
    if not taken:
        why = divergence_note("network_diverges", NETWORK, pilots.plan.training, samples, tails)
        return Forecast.nothing(pilots.steps, why)
    forecast = forecast_of(scores, "trained", (width,))
    if diverged:
        values = {"learner": NETWORK, "share": diverged, "samples": samples}
        notes.append(note("some_networks_diverge", SOME_DIVERGE, **values))
    if np.isnan(scores.mean[TEST_ERROR]).any():
        wording = "Rounding decides the network's error{where}; set training.dtype to float64."
        notes.append(note("rounding", wording, where=gaps_in_words(forecast)))
    elif np.isnan(forecast.test_error).any():
        values = {"samples": samples, "where": gaps_in_words(forecast), "count": len(taken)}
        notes.append(note("network_varies", TOO_VARIED, **values, tails=tails))
    return replace(forecast, notes=tuple(notes))


def by_training(attempt: Attempt) -> Forecast | None:
    """The route, for an attempt that may train the wanted width."""
    return _trained(attempt.pilots, attempt.widths[0]) if len(attempt.widths) == 1 else None


def of_fine_tuning(pilots: Pilots) -> Forecast:
    """Train a pretrained model itself, as it has no narrower version: as far as MINUTE allows."""
    width, steps = pilots.plan.width, pilots.steps
    runs = 1 if pilots.is_repeatable else FEWEST_DRAWS
    parts = (replace(pilots, steps=steps[:count]) for count in range(len(steps), 1, -1))
    part = next(p for p in parts if runs * p.work(width) <= MINUTE or len(p.steps) == 2)
    if len(part.steps) == len(steps):
        return _trained(pilots, width)
    forecast = _trained(part, width)
    rest = note("only_so_far", ONLY_SO_FAR, samples=pilots.samples, step=part.steps[-1])
    return replace(forecast, notes=(*forecast.notes, rest)).padded(len(steps))
