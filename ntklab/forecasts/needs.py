"""How many examples and steps each width needs, to reach a given test error."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ntklab.checks import Refusal
from ntklab.forecasts.simulation import CLOSE_AGREEMENT
from ntklab.forecasts.training import Forecast, Forecaster

LONGEST = 10**6
STEPS = np.unique(np.geomspace(1, LONGEST, 140).round())
CLOSE = 1.1  # the search ends when its two sizes are within this factor
NEAR = 0.025  # or when an error is within this share of the target, which is its standard error


class Need(NamedTuple):
    """Of one width. `samples` and `steps` are NaN if the error was not reached."""

    samples: float = np.nan
    steps: float = np.nan
    lowest: float = np.nan
    """The lowest error that was found."""
    searched: int = 0
    """The largest size that had an answer."""
    obstacle: str = ""
    """Why the search ended there, if not because that is as far as it looks."""


def _between(low: int, high: int, errors: tuple[float, float], target: float) -> int:
    """The next size to try: where the power law between two sizes reaches the target."""
    share = 0.5
    if low and np.isfinite(errors).all() and errors[0] > errors[1] > 0:
        share = np.clip(np.log(errors[0] / target) / np.log(errors[0] / errors[1]), 0.15, 0.85)
    return int(np.clip(round(max(low, 1) ** (1 - share) * high**share), low + 1, high - 1))


def to_reach(
    target: float, forecaster: Forecaster, known: Mapping[int, Forecast], most: int
) -> Need:
    """The fewest examples, to about 10%, with which the best step has the `target` error.

    A fixed step diverges on large training sets. So the search also closes in on the last size that
    has an answer, before it says that there is none.

    Args:
        target: The test error.
        forecaster: Of one width.
        known: Its forecasts at some sizes.
        most: The largest size to try.
    """
    if target < 100 * forecaster.floor:
        raise Refusal(
            f"target_error is {target:g}, and the theory resolves errors only down to "
            f"{100 * forecaster.floor:.1g}; raise it"
        )
    tried = {size: each for size, each in known.items() if size <= most}
    if not all(each.is_lazy for each in tried.values()):
        return Need(obstacle=next(iter(tried.values())).notes[0])
    closely_checked = set[int]()

    def look_at(size: int) -> None:
        tried[size] = forecaster.forecast(size, STEPS, CLOSE_AGREEMENT)
        closely_checked.add(size)

    def error_at(size: int) -> float:
        return tried[size].best_error if size else np.inf

    while True:
        sizes = sorted(tried)
        if enough := [s for s in closely_checked if abs(error_at(s) / target - 1) <= NEAR]:
            break
        enough = [size for size in sizes if error_at(size) <= target]
        answered = [size for size in sizes if not np.isnan(error_at(size))]
        ends = enough or [size for size in sizes if size > max(answered, default=np.inf)]
        if not ends and answered and most > CLOSE * sizes[-1]:
            look_at(most)
            continue
        if not ends:
            break
        high, low = ends[0], max([0, *(size for size in sizes if size < ends[0])])
        if high - low > 1 and high > CLOSE * low:
            look_at(_between(low, high, (error_at(low), error_at(high)), target))
        elif enough and high not in closely_checked:
            look_at(high)
        else:
            break
    if not enough:
        last = tried[(ends or sizes)[0]] if ends or not answered else None
        lowest = min(map(error_at, answered), default=np.nan)
        return Need(np.nan, np.nan, lowest, max(answered, default=0), last.notes[0] if last else "")
    errors = tried[size := enough[0]].test_error
    reaches = errors <= max(target, 1.01 * np.min(errors, initial=np.inf, where=~np.isnan(errors)))
    steps = STEPS[np.argmax(reaches)] if reaches.any() else tried[size].best_step
    is_lazy, doubt = forecaster.laziness(size, int(steps))
    return Need(size, steps, error_at(size), size) if is_lazy else Need(obstacle=doubt)


def statement(target: float, needs: Mapping[float, Need]) -> str:
    """The answer in words, from each width's need. Width ∞ is the limit."""
    networks = {width: need for width, need in needs.items() if np.isfinite(width)}
    if reached := {width: need for width, need in networks.items() if np.isfinite(need.samples)}:
        fewest = min(need.samples for need in reached.values())
        width, need = next(
            (w, need) for w, need in reached.items() if need.samples <= 1.25 * fewest
        )
        return (
            f"An error of {target:g} takes about {need.samples:,.0f} examples, width {width:,.0f} "
            f"and {need.steps:,.0f} steps. No wider one of these widths saves more than a fifth of "
            "the examples."
        )
    searched = [need for need in networks.values() if need.searched]
    said = [f"Whether these widths reach an error of {target:g} cannot be told."]
    if searched:
        best = min(searched, key=lambda need: need.lowest)
        said = [
            f"An error of {target:g} cannot be reached at these widths with up to "
            f"{min(need.searched for need in searched):,} examples and {LONGEST:,} steps: the "
            f"lowest is {best.lowest:.3g}."
        ]
    if stopped := [(width, need) for width, need in networks.items() if need.obstacle]:
        width, need = stopped[-1]
        said.append(f"At width {width:,.0f} the search ends early. {need.obstacle}")
    if np.inf in needs and np.isfinite(needs[np.inf].samples):
        said.append(f"An infinitely wide network would need {needs[np.inf].samples:,.0f} examples.")
    return " ".join(said)
