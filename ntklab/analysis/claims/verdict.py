"""What `verify` returns: a verdict, its reasons, and the claims that it rests on.

The verdict says whether training was lazy. A sweep over widths or output scales is judged by fitted
exponents (`Claim`). A fine-tuning, or a watch (measurements from the user's own training loop), has
no widths, and is judged by how large its changes get (`Size`).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ntklab.analysis.claims.rates import BestRates
from ntklab.analysis.claims.regimes import Largest
from ntklab.theory.power_law import PowerLaw

Answer = Literal["lazy", "not lazy", "inconclusive"]
Status = Literal["supported", "refuted", "inconclusive"]

TOLERANCE = 0.15  # how far a claim's exponent may lie from what is expected


@dataclass(frozen=True)
class Claim:
    """One prediction of lazy training, and how the sweep bears on it."""

    name: str
    """The variable of the run."""
    layer: int | None
    sentence: str
    kind: Literal["rate", "bound"]
    """Whether the exponent should equal the `expected` one, or be at most that."""
    expected: float
    exponent: float | None
    interval: tuple[float, float] | None
    """The exponent's 95% interval, by bootstrap over the seeds."""
    status: Status
    fit: PowerLaw | None = field(repr=False, compare=False)
    tolerance: float = TOLERANCE
    """How far the exponent may lie from what is expected."""
    slowest: float | None = None
    """The highest exponent that the theory allows for this network, before the tolerance."""


@dataclass(frozen=True)
class Size:
    """How large a variable of one network gets, beside what is tolerated."""

    name: str
    largest: float
    step: int
    """Where it is largest."""
    tolerance: float
    exceeded_at: int | None
    """The first step at which it is above the tolerance."""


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
    """For one of a grid's `slices`: its setting."""
    rates: tuple[BestRates, ...] = field(default=(), repr=False)
    """For a grid of rates: the best one at each width, and then along its other numeric axes."""

    sizes: tuple[Size, ...] = field(default=(), repr=False)
    """For a watch or a fine-tuning, which has no claims: what it is judged by."""
    not_lazy_from: int | None = None
    """For those: the first measured step at which the network is beyond a tolerance."""

    def to_dict(self) -> dict[str, Any]:
        """What `ntklab verify --json` prints."""
        claims = [{k: v for k, v in vars(claim).items() if k != "fit"} for claim in self.claims]
        always: dict[str, Any] = {"verdict": self.verdict, "reasons": list(self.reasons)}
        always["claims"] = claims
        extras = {
            "at": self.at,
            "largest": self.largest and asdict(self.largest),
            "slices": [part.to_dict() for part in self.slices],
            "rates": list(map(asdict, self.rates)),
        }
        if self.sizes:
            always |= {"sizes": list(map(asdict, self.sizes)), "not_lazy_from": self.not_lazy_from}
        return always | {key: value for key, value in extras.items() if value}


def common_verdict(parts: Sequence[Verdict]) -> tuple[Answer, str]:
    """The verdict of a grid's settings if they agree; and their tally, as "3 lazy, 1 not lazy"."""
    counts = Counter(part.verdict for part in parts)
    tally = ", ".join(f"{count} {answer}" for answer, count in counts.most_common())
    return parts[0].verdict if len(counts) == 1 else "inconclusive", tally
