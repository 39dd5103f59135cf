"""How many examples and steps a network or its twin needs, to reach a given test error.

The linear twin is a network's linearization, trained by itself.

A `Forecast` holds the mean errors by step on training sets of one size. Its *route* names their
source: a formula, a simulation of the kernel, narrower networks, or the network itself.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ntklab._util.checks import Refusal
from ntklab._util.notes import Note
from ntklab.prediction.search import fewest_examples
from ntklab.prediction.simulation import TEST_ERROR
from ntklab.prediction.twin.forecaster import Forecast
from ntklab.theory.descent import RESOLUTION

PLATEAU = 1.01  # an error within this factor of the lowest is as good
NEARLY_FEWEST = 1.25  # a number of examples within this factor of the fewest is as good


class Requirement(NamedTuple):
    """What one width needs to reach the target. The first three are NaN if it does not."""

    samples: float = np.nan
    samples_se: float = np.nan
    steps: float = np.nan
    route: str = "none"
    lowest: float = np.nan
    """The lowest test error at any size that was tried."""
    searched: int = 0
    """The largest training set that had an error."""
    why_stopped: Note | None = None
    """Why the search ended there, if it ended early."""


def _first_step(steps: Int[np.ndarray, " t"], errors: np.ndarray, target: float) -> float:
    """The step at which a curve first reaches the `target`, or its own plateau if that is above."""
    steps, errors = steps[~np.isnan(errors)], errors[~np.isnan(errors)]
    at = int(np.argmax(errors <= (target := max(target, PLATEAU * errors.min()))))
    if at < 2:  # no earlier step but step 0, which has no logarithm to interpolate from
        return float(steps[at])
    return float(
        np.exp(np.interp(target, errors[[at, at - 1]], np.log(steps[[at, at - 1]]))).round()
    )


def requirement(
    forecast_at: Callable[[int], Forecast],
    steps: Int[np.ndarray, " t"],
    target: float,
    first: int,
    most: int,
    closeness: float,
) -> Requirement:
    """The fewest examples with which the best of these `steps` has the `target` error.

    `forecast_at` gives the errors on a number of examples. The search begins at `first` of them,
    and halves that number, or doubles it up to `most`, until it has a size on each side of the
    target. It bisects until the two are within the factor `closeness`, and then interpolates.
    """
    forecast_at = cache(forecast_at)
    # A forecast gives 0 for an error that it cannot resolve, and 0 would reach any target.
    # RESOLUTION is that limit, as a share of the error at step 0.
    if target < (resolved := 100 * RESOLUTION * abs(forecast_at(first).test_error[0])):
        raise Refusal(
            f"target_error is {target:g}, and a prediction resolves errors only down to "
            f"{resolved:.1g}; raise it"
        )

    def lowest_at(size: int) -> float:
        """The lowest error at any step; or NaN if the curve ends in a gap, above the target."""
        errors = forecast_at(size).test_error
        lowest = np.min(errors[1:], initial=np.inf, where=~np.isnan(errors[1:]))
        return float(lowest if lowest <= target or not np.isnan(errors[-1]) else np.nan)

    def errors_at(sizes: np.ndarray) -> np.ndarray:
        return np.array(list(map(lowest_at, sizes.tolist())))

    search = fewest_examples(errors_at, target, [first], most, closeness)
    seen = Requirement(lowest=search.lowest, searched=max(search.answered, default=0))
    # There is no answer if no size reaches the target, or if the error just below one is unknown.
    if (enough := search.enough) is None or not search.is_bounded_below:
        failed = [size for size in sorted(search.errors) if size not in search.answered]
        reasons = [forecast_at(size).notes[-1] for size in failed if forecast_at(size).notes]
        searched = 0 if enough else seen.searched
        return seen._replace(why_stopped=next(iter(reasons), None), searched=searched)
    too_few = search.before(enough)  # 0 if no smaller size was tried
    at_too_few, at_enough = forecast_at(too_few or enough), forecast_at(enough)
    share = search.share  # of the way from `too_few` to `enough`, on a log scale, to the target
    errors, samples, samples_se = at_enough.test_error, search.samples or enough, np.nan
    if share < 1:  # between the two sizes, the error at every step is taken to follow a power law
        errors = at_too_few.test_error ** (1 - share) * at_enough.test_error**share
        errors = np.where(np.isnan(errors).all(), at_enough.test_error, errors)
        slope = np.log(search.errors[too_few] / search.errors[enough]) / np.log(enough / too_few)
        relative_se = [  # at each one's `best` step, that of its lowest error
            each.scores.standard_error[TEST_ERROR, each.best] / each.test_error[each.best]
            for each in (at_too_few, at_enough)
        ]
        samples_se = samples * max(relative_se) / slope
    return seen._replace(
        samples=samples,
        samples_se=samples_se,
        route=str(at_enough.routes[at_enough.best]),
        steps=_first_step(steps, errors, target),
    )


def variables_of(
    networks: Mapping[float, Requirement], twins: Mapping[float, Requirement]
) -> dict[str, tuple[str, list]]:
    """A prediction's variables by width, from what its networks and their twins need."""
    found = {"samples_needed_route": [each.route for each in networks.values()]}
    for prefix, by_width in ("", networks), ("linear_", twins):
        rows = ((each.samples, each.samples_se, each.steps) for each in by_width.values())
        columns = zip(*rows, strict=True)
        names = f"{prefix}samples_needed", f"{prefix}samples_needed_se", f"{prefix}steps_needed"
        found |= dict(zip(names, map(list, columns), strict=True))
    return {name: ("width", values) for name, values in found.items()}


def _what_it_takes(by_width: Mapping[float, Requirement], has_width: bool) -> str | None:
    """The fewest examples, with their width and steps, as the end of a sentence; or None."""
    if not (reached := {w: each for w, each in by_width.items() if np.isfinite(each.samples)}):
        return None
    fewest = min(each.samples for each in reached.values())
    width = next(w for w, each in reached.items() if each.samples <= NEARLY_FEWEST * fewest)
    where = (
        "" if not has_width else ", infinite width" if np.isinf(width) else f", width {width:,.0f}"
    )
    best = reached[width]
    text = f"about {best.samples:,.0f} examples{where} and {best.steps:,.0f} steps."
    if width < max(reached):
        text += " No wider one of these widths saves more than a fifth of the examples."
    return text


def statement(
    target: float,
    networks: Mapping[float, Requirement],
    twins: Mapping[float, Requirement],
    last_step: int,
    has_width: bool,
) -> str:
    """Say in words how many examples, what width and how many steps reach the `target` error.

    Args:
        target: The test error.
        networks: What the network needs at each width, with the key ∞ for the limit.
        twins: The same for the linear twin. It is quoted only if no network has an answer.
        last_step: The most steps that the networks were given.
        has_width: False for a pretrained model, which has one requirement.
    """
    finite = {width: each for width, each in networks.items() if np.isfinite(width)}
    if takes := _what_it_takes(finite, has_width):
        return f"An error of {target:g} takes {takes}"
    text = f"Whether the network reaches an error of {target:g} cannot be told."
    if searched := [each for each in finite.values() if each.searched]:
        which = "" if not has_width else " at these widths"
        if len(searched) < len(finite):
            which = f" at width {', '.join(f'{w:.0f}' for w, e in finite.items() if e.searched)}"
        text = (
            f"An error of {target:g} cannot be reached{which} with up to "
            f"{min(each.searched for each in searched):,} examples and {last_step:,} steps: the "
            f"lowest is {min(each.lowest for each in searched):.3g}."
        )
    if stopped := [width for width, each in finite.items() if each.why_stopped]:
        where = f"At width {stopped[-1]:,.0f} the" if has_width else "The"
        text += f" {where} search ends early. {finite[stopped[-1]].why_stopped}"
    if np.inf in networks and np.isfinite(needed := networks[np.inf].samples):
        text += f" An infinitely wide network would need {needed:,.0f} examples."
    elif takes := _what_it_takes(twins, has_width):
        text += f" The linear twin, which no network has checked there, would take {takes}"
    return text
