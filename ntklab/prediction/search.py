"""Search any learning curve for the fewest training examples that reach a target error."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

ErrorsAt = Callable[[Int[np.ndarray, " size"]], Float[np.ndarray, " size"]]
"""The error at each of some numbers of examples; NaN where there is none."""

EDGE = 1.15  # the largest size whose error is not NaN is sought to within this factor


@dataclass(frozen=True)
class SampleSize:
    """How many examples reach a given error, as a number and as a sentence."""

    samples: int | None
    """The smallest P that reaches the error; None if none does."""
    statement: str


@dataclass(frozen=True)
class Search:
    """What a search for the fewest examples that reach the `target` has seen so far.

    Attributes:
        target: The error to reach.
        errors: The error at each size that was tried.
    """

    target: float
    errors: dict[int, float]

    @property
    def answered(self) -> list[int]:
        """The sizes that have an error, in rising order."""
        return sorted(size for size, error in self.errors.items() if not np.isnan(error))

    @property
    def enough(self) -> int | None:
        """The smallest size that was seen to reach the target."""
        return next((size for size in self.answered if self.errors[size] <= self.target), None)

    def before(self, size: int) -> int:
        """The last size that was tried below this one; or 0."""
        return max((other for other in self.errors if other < size), default=0)

    @property
    def share(self) -> float:
        """Where the error passes the target, on a log scale from the size `before` to `enough`.

        The error is taken to follow a power law between the two. The result is from 0 to 1, and is
        1 if no power law passes through them.
        """
        assert self.enough is not None
        above, below = self.errors.get(low := self.before(self.enough)), self.errors[self.enough]
        if not (low and above and above > below > 0):
            return 1.0
        return math.log(above / self.target) / math.log(above / below)

    @property
    def samples(self) -> int | None:
        """The fewest examples that reach the target; None if no size does."""
        if not (high := self.enough):
            return high
        return min(math.ceil(self.before(high) ** (1 - self.share) * high**self.share), high)

    @property
    def is_bounded_below(self) -> bool:
        """Whether the size before `enough` is known not to reach the target."""
        return not np.isnan(self.errors.get(self.before(self.enough or 0), 0))

    @property
    def lowest(self) -> float:
        """The lowest error at any size; NaN if none has one."""
        return min((self.errors[size] for size in self.answered), default=np.nan)

    def rises_again(self, margin: float = 0.0) -> str:
        """A sentence to add, if sizes beyond `enough` are over this share above the target."""
        later = (size for size in self.answered if size > (self.enough or 0))
        again = [size for size in later if self.errors[size] > (1 + margin) * self.target]
        wording = " It is above that again between about {:,} and {:,}."
        return wording.format(again[0], again[-1]) if again else ""

    def next_size(self, most: int, closeness: float) -> int | None:
        """The size to try next; None if the search is over. Arguments as for `fewest_examples`."""
        high, last = self.enough, max(self.errors)
        if high is None:
            if not self.answered:
                return None
            if last in self.answered:
                return min(2 * last, most) if last < most else None
            # With a fixed rate, descent diverges on large training sets. Look just below those.
            high = min(size for size in self.errors if size > self.answered[-1])
            closeness = min(closeness, EDGE)
        if not (low := self.before(high)):
            return (high + 1) // 2 if high > 1 else None
        if high - low < 2 or high <= closeness * low:
            return None
        return int(np.clip(round(math.sqrt(low * high)), low + 1, high - 1))


def fewest_examples(
    errors_at: ErrorsAt, target: float, sizes: Iterable[int], most: int = 0, closeness: float = 1.0
) -> Search:
    """Find the fewest examples whose error is at most the `target`.

    A learning curve can rise again, so all of `sizes` are tried first. The search then halves or
    doubles the size until it has one on each side of the target, and bisects between those.

    Args:
        errors_at: The learning curve.
        target: The error to reach.
        sizes: The numbers of examples to begin with.
        most: The largest size that may be tried by doubling them. 0 means no doubling.
        closeness: It stops bisecting once the two sizes are within this factor, and interpolates.

    >>> fewest_examples(lambda sizes: 1 / sizes, 0.004, [10], most=1000).samples
    250
    """
    first = np.fromiter(sizes, np.int64)
    search = Search(target, dict(zip(first.tolist(), errors_at(first).tolist(), strict=True)))
    while size := search.next_size(most, closeness):
        search.errors[size] = errors_at(np.array([size])).item()
    return search
