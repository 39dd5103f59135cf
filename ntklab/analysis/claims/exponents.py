"""Is a sweep lazy? It is judged by power laws in the size, which is the width or the output scale.

It is lazy if the DRIFTS, `feature_change` and `kernel_drift`, both fall faster than size^(-1/4) by
their whole 95% intervals. It is not lazy if one is clearly slower and neither is clearly faster, or
if the gap to the linear twin stays large. docs/verify.md gives the exceptions.

A network's twins, linear and limit, are its linearization and its infinite-width limit, trained
beside it. A gap is the RMS distance from the network's test outputs to a twin's.
"""

from dataclasses import replace
from typing import cast

import numpy as np
import xarray as xr

from ntklab._util.checks import Refusal
from ntklab.analysis.claims.catalogue import Expectation, expectations, is_constant
from ntklab.analysis.claims.preconditions import (
    NOT_COMPARED,
    are_one_network,
    diverged_twins,
    failed_preconditions,
)
from ntklab.analysis.claims.rates import best_rates
from ntklab.analysis.claims.regimes import Largest, at_largest
from ntklab.analysis.claims.verdict import TOLERANCE, Answer, Claim, Status, Verdict, common_verdict
from ntklab.analysis.coordinates import coordinate_notes, coordinate_notes_along
from ntklab.analysis.datasets import (
    axis_of,
    config_of,
    final,
    grid_dims,
    is_compared,
    numeric_dims,
    slices,
    trimmed,
)
from ntklab.analysis.formats import format_notes
from ntklab.analysis.rounding import is_rounding
from ntklab.config.variables import DRIFTS
from ntklab.theory.power_law import PowerLaw, fit_power_law
from ntklab.theory.rules import FEWEST_SEEDS

# A drift is lazy if its exponent against the width or the scale is below this. It is halfway
# between muP's exponent, 0, and the slowest lazy one, -1/2.
LAZY_BELOW = -0.25
FAR_GAP = 0.5  # a gap of more than this share of the function's change is large
MARGIN = 0.25  # how far the exponent's 95% interval may reach beyond what is expected
HIDDEN_BOTTLENECK = (
    "But this model sums over its width into a fixed size between wide layers. That sum moves at "
    "any width, so the fall should level off; add larger widths."
)
HIDDEN_BY_WIDTH = (
    "But under muP a part of the drift does not fall with the width, and these networks may have "
    "trained too little for it to show. Raise training.steps, or add larger widths."
)


def fit_variable(run: xr.Dataset, name: str, layer: int | str | None = None) -> PowerLaw | None:
    """The power law of a variable's final value against the width or the scale.

    Sizes are left out at which nothing was measured, or only rounding.
    """
    values = final(run, name, layer).transpose(axis_of(run), "seed")
    values = values.where(~is_rounding(run, name)).dropna(axis_of(run), how="all")
    return fit_power_law(values[axis_of(run)].values.astype(float), values.values)


def judge(expectation: Expectation, fit: PowerLaw | None) -> Status:
    """Whether a fitted power law bears an expectation out.

    It is "supported" if the exponent is within 0.15 of what is allowed, and its interval within
    0.25. It is "refuted" if the whole interval is further off than 0.15.
    """
    if fit is None or fit.interval is None or fit.seeds < FEWEST_SEEDS:
        return "inconclusive"
    low, high = fit.interval
    fastest = -np.inf if expectation.is_bound else expectation.expected
    slowest = expectation.highest
    if low > slowest + TOLERANCE or high < fastest - TOLERANCE:
        return "refuted"
    close = fastest - TOLERANCE <= fit.exponent <= slowest + TOLERANCE
    sharp = fastest - MARGIN <= low and high <= slowest + MARGIN
    return "supported" if close and sharp else "inconclusive"


def _claims(run: xr.Dataset, is_blocked: bool) -> tuple[Claim, ...]:
    """Fit and judge each expectation. If a precondition failed, all are inconclusive."""
    claims, seeds_are_alike = [], are_one_network(run)
    for expectation in expectations(run):
        fit = fit_variable(run, expectation.name, expectation.layer)
        is_judged = not (is_blocked or seeds_are_alike or expectation.caveat)
        claims.append(
            Claim(
                name=expectation.name,
                layer=expectation.layer,
                sentence=expectation.sentence(axis_of(run)),
                kind="bound" if expectation.is_bound else "rate",
                expected=expectation.expected,
                exponent=fit.exponent if fit else None,
                interval=fit.interval if fit and not seeds_are_alike else None,
                status=judge(expectation, fit) if is_judged else "inconclusive",
                fit=fit,
                slowest=max(expectation.expected, expectation.highest),
            )
        )
    return tuple(claims)


def _law_in_words(claim: Claim, axis: str) -> str:
    if claim.exponent is None:
        return f"{claim.name} could not be fitted"
    low, high = claim.interval or (-np.inf, np.inf)
    return f"{claim.name} goes as {axis}^{claim.exponent:z.2f} [{low:z.2f}, {high:z.2f}]"


def _direction(claims: tuple[Claim, ...], axis: str) -> tuple[Answer, str]:
    """The verdict and its reason, from the exponents of the features' and the kernel's drift."""
    decisive = [claim for claim in claims if claim.name in DRIFTS]
    intervals = [claim.interval or (-np.inf, np.inf) for claim in decisive]
    falls, stays = (
        [high < LAZY_BELOW for _, high in intervals],
        [low > LAZY_BELOW for low, _ in intervals],
    )
    measured = " and ".join(_law_in_words(claim, axis) for claim in decisive)
    if all(falls):
        subject = "The features and the kernel freeze" if decisive[1:] else "The kernel freezes"
        return "lazy", f"{subject} as the {axis} grows: {measured}."
    if any(stays) and not any(falls):
        subject = "The features' movement" if decisive[1:] else "The kernel's drift"
        return "not lazy", f"{subject} does not die away as the {axis} grows: {measured}."
    unclear = f"The evidence does not fall on one side of {LAZY_BELOW}: {measured}."
    return "inconclusive", f"{unclear} Add seeds, and larger {axis}s."


def _stays_apart(claims: tuple[Claim, ...], largest: Largest | None, axis: str) -> str | None:
    """A sentence if the gap to the linear twin is large, and does not die away; otherwise None.

    The twin then outweighs the drifts. A kernel's drift is relative to its largest part, and is
    averaged over the outputs, so it can be small while the part that learns is made anew.
    """
    gap = next((claim for claim in claims if claim.name == "linear_gap"), None)
    if not (gap and gap.interval and gap.interval[0] > LAZY_BELOW):
        return None
    if not (largest and (largest.relative_gap or 0) > FAR_GAP):
        return None
    drifts = " and ".join(_law_in_words(claim, axis) for claim in claims if claim.name in DRIFTS)
    return (
        f"The networks stay far from their linear twins as the {axis} grows: "
        f"{_law_in_words(gap, axis)}, although {drifts}."
    )


def _where_twins_diverge(
    run: xr.Dataset, claims: tuple[Claim, ...], twins_sentence: str
) -> tuple[Answer, list[str]]:
    """The verdict where all networks converge, but most twins at the largest size diverge."""
    is_catapult = "linear_diverged" in run and run.linear_diverged[-1].mean() > 0.5
    answer, reason = _direction(claims, axis_of(run))
    if is_catapult and answer == "not lazy":
        return answer, [
            "This is a catapult: the networks converge where their linear twins diverge, which "
            "they can do only by changing their kernel.",
            reason,
        ]
    return "inconclusive", [twins_sentence]


def _of_sweep(run: xr.Dataset) -> Verdict:
    """The verdict on a plain sweep, or on one setting of a grid."""
    config, blocked, largest = config_of(run), failed_preconditions(run), at_largest(run)
    twins_sentence, twins_diverge_last = diverged_twins(run)
    claims, answer = _claims(run, bool(blocked) or twins_diverge_last), cast(Answer, "inconclusive")
    if not is_compared(run):
        features = [c for c in claims if c.name == "feature_change" and not blocked]
        laws = [f"Of what was measured, {_law_in_words(c, axis_of(run))}." for c in features]
        reasons = [NOT_COMPARED, *blocked, *laws]
    elif blocked:
        reasons = [*blocked, twins_sentence] if twins_diverge_last else blocked
    elif twins_diverge_last:
        answer, reasons = _where_twins_diverge(run, claims, twins_sentence)
    elif is_constant(run, "kernel_drift"):
        answer = "lazy"
        reasons = ["The kernel does not move at all: the model is linear in what trains."]
        claims = tuple(claim for claim in claims if claim.name != "linear_gap")
    else:
        answer, reason = _direction(claims, axis_of(run))
        if answer != "not lazy" and (apart := _stays_apart(claims, largest, axis_of(run))):
            answer, reason = "not lazy", apart
        if answer == "lazy" and axis_of(run) == "width" and config.model.scaling.learns_features:
            answer, reason = "inconclusive", f"{reason} {HIDDEN_BY_WIDTH}"
        has_bottleneck = "behind_bottlenecks" in run and run.behind_bottlenecks.item()
        if answer == "lazy" and axis_of(run) == "width" and has_bottleneck:
            answer, reason = "inconclusive", f"{reason} {HIDDEN_BOTTLENECK}"
        reasons = list(filter(None, [reason, twins_sentence]))
    if largest:
        reasons.append(largest.sentence(answer))
    if config.training.shrinks and answer != "lazy" and config.training.is_sgd and largest:
        reasons.append(
            "A decay toward zero shrinks the weights, and so moves the kernel at any width without "
            "any features being learned. Set training.decay_toward to initial to leave that out."
        )
    reasons += map(str, [*coordinate_notes(run), *format_notes(run)])
    return Verdict(answer, tuple(reasons), claims, largest)


def judge_by_exponents(run: xr.Dataset, tolerance: float | None) -> Verdict:
    """The verdict on a sweep. A grid has that of its settings, if they agree."""
    if tolerance is not None:
        raise Refusal("a sweep's verdict has no tolerance; ntklab.width_needed takes one")
    run = trimmed(run)
    if not grid_dims(run):
        return _of_sweep(run)
    parts = tuple(replace(_of_sweep(part), at=setting) for setting, part in slices(run))
    answer, tally = common_verdict(parts)
    axis, others = axis_of(run), numeric_dims(run)
    rates = tuple(best for along in (axis, *others) for best in best_rates(run, along))
    said = [best.statement for best in rates if len(best.sizes) > 1 or not others]
    by_layer = [str(each) for along in others for each in coordinate_notes_along(run, along)]
    opening, notes = f"Of the grid's {len(parts)} settings: {tally}.", map(str, format_notes(run))
    reasons = [opening, *said, *by_layer, *notes]
    if uncompared := [(at, part) for at, part in slices(run) if not is_compared(part)]:
        layers = [each.at(at) for at, part in uncompared for each in coordinate_notes(part)]
        reasons += [*map(str, layers), NOT_COMPARED]  # its table has nothing else to show
    return Verdict(answer, tuple(reasons), (), slices=parts, rates=rates)
