"""Is this network lazy? The rule is fixed here, and stated in docs/verify.md."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, cast

import numpy as np
import xarray as xr

from ntklab.checks import Refusal
from ntklab.claims.catalogue import Prediction, is_constant, predictions
from ntklab.claims.fit import PowerLaw, fit_power_law
from ntklab.claims.obstacles import FEWEST_SEEDS, are_one_network, diverged_twins, obstacles
from ntklab.claims.rates import BestRates, best_rates
from ntklab.claims.regimes import Largest, at_largest
from ntklab.experiments.findings import WRONG_RATES
from ntklab.experiments.resume import has_wrong_rates
from ntklab.experiments.rounding import is_rounding
from ntklab.experiments.summary import Run, axis_of, final, grid_dims, settings_of, slices, trimmed
from ntklab.runs.folder import RunFolder

Answer = Literal["lazy", "not lazy", "inconclusive"]
Status = Literal["supported", "refuted", "inconclusive"]

DECISIVE = ("feature_change", "kernel_drift")
DIVIDE = -0.25  # halfway between muP's exponent, 0, and the slowest lazy one, -1/2
TOLERANCE, MARGIN = 0.15, 0.25  # for a claim's exponent, and for its interval


@dataclass(frozen=True)
class Claim:
    """One prediction of lazy training, and how the sweep bears on it."""

    name: str
    """The variable of the run."""
    layer: int | None
    sentence: str
    kind: Literal["rate", "bound"]
    expected: float
    exponent: float | None
    interval: tuple[float, float] | None
    """95%, by bootstrap over the seeds."""
    status: Status
    fit: PowerLaw | None = field(repr=False, compare=False)
    tolerance: float = TOLERANCE
    """How far the exponent may lie from what is expected."""
    slowest: float | None = None
    """The highest exponent that the theory allows for this network, before the tolerance."""


@dataclass(frozen=True)
class Verdict:
    """The answer, its reasons, and the claims."""

    verdict: Answer
    reasons: tuple[str, ...]
    claims: tuple[Claim, ...] = field(repr=False)
    largest: Largest | None = None
    """How large the changes are, at the largest width or scale."""
    slices: tuple["Verdict", ...] = field(default=(), repr=False)
    """For a grid: the verdict of each setting."""
    at: dict[str, Any] = field(default_factory=dict, hash=False)
    """For one of those: its setting."""
    rates: tuple[BestRates, ...] = field(default=(), repr=False)
    """For a grid of rates: the best one at each width."""

    def to_dict(self) -> dict[str, Any]:
        """What `ntklab verify --json` prints."""
        claims = [{k: v for k, v in vars(claim).items() if k != "fit"} for claim in self.claims]
        found = {"verdict": self.verdict, "reasons": list(self.reasons), "claims": claims}
        extras = {
            "at": self.at,
            "largest": self.largest and asdict(self.largest),
            "slices": [part.to_dict() for part in self.slices],
            "rates": list(map(asdict, self.rates)),
        }
        return found | {key: value for key, value in extras.items() if value}


def as_sweep(run: Run) -> xr.Dataset:
    """Open the run if it is a path, and refuse it unless it is a sweep."""
    dataset = run if isinstance(run, xr.Dataset) else RunFolder(run).assemble()[0]
    if dataset.attrs["kind"] == "curve":
        raise Refusal("this run is a learning curve; only a run of ntklab sweep can be judged")
    if not dataset.finished.any():
        raise Refusal("this run has no finished cell yet; repeat its command to go on")
    return trimmed(dataset)


def fit_variable(run: xr.Dataset, name: str, layer: int | str | None = None) -> PowerLaw | None:
    """The power law of a variable's final value against the width or the scale.

    Sizes are left out at which nothing was measured, or only rounding.
    """
    values = final(run, name, layer).transpose(axis_of(run), "seed")
    values = values.where(~is_rounding(run, name)).dropna(axis_of(run), how="all")
    return fit_power_law(values[axis_of(run)].values.astype(float), values.values)


def judge(prediction: Prediction, fit: PowerLaw | None) -> Status:
    """Supported if the exponent is within 0.15 of what is allowed, and its interval within 0.25.

    Refuted if the whole interval is further off than 0.15.
    """
    if fit is None or fit.interval is None or fit.seeds < FEWEST_SEEDS:
        return "inconclusive"
    low, high = fit.interval
    fastest = -np.inf if prediction.is_bound else prediction.expected
    slowest = prediction.expected if prediction.slowest is None else prediction.slowest
    if low > slowest + TOLERANCE or high < fastest - TOLERANCE:
        return "refuted"
    close = fastest - TOLERANCE <= fit.exponent <= slowest + TOLERANCE
    sharp = fastest - MARGIN <= low and high <= slowest + MARGIN
    return "supported" if close and sharp else "inconclusive"


def _claims(run: xr.Dataset, is_blocked: bool) -> tuple[Claim, ...]:
    claims, is_one = [], are_one_network(run)
    for prediction in predictions(run):
        fit = fit_variable(run, prediction.name, prediction.layer)
        claims.append(
            Claim(
                name=prediction.name,
                layer=prediction.layer,
                sentence=prediction.sentence(axis_of(run)),
                kind="bound" if prediction.is_bound else "rate",
                expected=prediction.expected,
                exponent=fit.exponent if fit else None,
                interval=fit.interval if fit and not is_one else None,
                status="inconclusive"
                if is_blocked or is_one or prediction.caveat
                else judge(prediction, fit),
                fit=fit,
                slowest=max(prediction.expected, prediction.slowest or -np.inf),
            )
        )
    return tuple(claims)


def _direction(claims: tuple[Claim, ...], axis: str) -> tuple[Answer, str]:
    decisive = [claim for claim in claims if claim.name in DECISIVE]
    intervals = [claim.interval or (-np.inf, np.inf) for claim in decisive]
    falls, stays = [high < DIVIDE for _, high in intervals], [low > DIVIDE for low, _ in intervals]
    measured = " and ".join(
        f"{claim.name} goes as {axis}^{claim.exponent or 0:z.2f} [{low:z.2f}, {high:z.2f}]"
        for claim, (low, high) in zip(decisive, intervals, strict=True)
    )
    if all(falls):
        subject = "The features and the kernel freeze" if decisive[1:] else "The kernel freezes"
        return "lazy", f"{subject} as the {axis} grows: {measured}."
    if any(stays) and not any(falls):
        return (
            "not lazy",
            f"The features' movement does not die away as the {axis} grows: {measured}.",
        )
    return "inconclusive", (
        f"The evidence does not fall on one side of {DIVIDE}: {measured}. "
        f"Add seeds, and larger {axis}s."
    )


def _beyond_twins(
    run: xr.Dataset, claims: tuple[Claim, ...], twins: str
) -> tuple[Answer, list[str]]:
    """For networks that all converge, though most twins of the largest diverge."""
    is_catapult = "linear_diverged" in run and run.linear_diverged[-1].mean() > 0.5
    answer, reason = _direction(claims, axis_of(run))
    if is_catapult and answer == "not lazy":
        return answer, [
            "This is a catapult: the networks converge where their linear twins diverge, which "
            "they can do only by changing their kernel.",
            reason,
        ]
    return "inconclusive", [twins]


def _of_sweep(run: xr.Dataset) -> Verdict:
    config, blocked, largest = settings_of(run), obstacles(run), at_largest(run)
    twins, twins_last = diverged_twins(run)
    claims, answer = _claims(run, bool(blocked) or twins_last), cast(Answer, "inconclusive")
    if blocked:
        reasons = blocked + [twins] * twins_last
    elif twins_last:
        answer, reasons = _beyond_twins(run, claims, twins)
    elif is_constant(run, "kernel_drift"):
        answer, reasons = (
            "lazy",
            ["The kernel does not move at all: the model is linear in what trains."],
        )
        claims = tuple(claim for claim in claims if claim.name != "linear_gap")
    else:
        answer, reason = _direction(claims, axis_of(run))
        reasons = list(filter(None, [reason, twins]))
    if largest:
        reasons.append(largest.sentence(answer))
    if config.training.shrinks and answer != "lazy" and config.training.is_sgd:
        reasons.append(
            "A decay toward zero shrinks the weights, and so moves the kernel at any width without "
            "any features being learned. Set training.decay_toward to initial to leave that out."
        )
    if run.attrs.get("first_format", 1) == 1 and has_wrong_rates(config):
        reasons.append(WRONG_RATES)
    reasons += filter(None, [run.attrs.get("leak")])
    return Verdict(answer, tuple(reasons), claims, largest)


def verify(run: Run) -> Verdict:
    """Judge a stored sweep, given as its folder or its dataset. Nothing is trained.

    It is lazy if feature movement and kernel drift both fall faster than size^(-1/4), by their
    whole intervals. It is not lazy if one of them clearly does not, and neither clearly does. Each
    setting of a grid is judged by itself, and the grid has their verdict if they agree.
    """
    run = as_sweep(run)
    if not grid_dims(run):
        return _of_sweep(run)
    parts = tuple(replace(_of_sweep(part), at=setting) for setting, part in slices(run))
    counts = Counter(part.verdict for part in parts)
    said = ", ".join(f"{count} {answer}" for answer, count in counts.most_common())
    rates = best_rates(run)
    reasons = (f"Of the grid's {len(parts)} settings: {said}.", *(each.statement for each in rates))
    reasons += tuple(filter(None, [run.attrs.get("leak")]))
    answer = parts[0].verdict if len(counts) == 1 else "inconclusive"
    return Verdict(answer, reasons, (), slices=parts, rates=rates)
