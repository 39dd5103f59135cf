"""Shared thresholds: when a network counts as lazy, and when two test errors agree.

Every command, plot and note uses `is_lazy` and `errors_agree` to compare a network with its linear
twin, which is its linearization at the initial weights, trained on the same batches.

The two answer different questions. A lazy network can have half its twin's test error, if that
error is small. And one that is not lazy can end with the same error as its twin.

Both take numbers, NumPy's arrays or xarray's, and are False where a value is NaN.
"""

from typing import Any

MOST_DRIFT = 0.2  # the kernel drift ‖K - K₀‖ / ‖K₀‖ up to which a network is lazy
MOST_GAP = 0.1  # and the share of its function's change that the linear model may then miss
AGREEMENT = 0.1  # two errors agree if they are within this share
BLOW_UP = 1e6  # a network has diverged if its loss is so many times its first value
MOST_DIVERGED = 0.1  # a mean omits diverged runs, and is given only if at most this share diverged
# Fitting a law in the width needs at least this many seeds, and widths that span this factor.
FEWEST_SEEDS, LEAST_SPAN = 3, 4


def lazy_limits(tolerance: float | None = None) -> tuple[float, float]:
    """The largest drift and gap that are lazy. A user's `tolerance` replaces both."""
    return tolerance or MOST_DRIFT, tolerance or MOST_GAP


def is_lazy(drift: Any, gap: Any, tolerance: float | None = None) -> Any:
    """Whether one network is lazy: its kernel has hardly moved, and a linear model describes it.

    Args:
        drift: ‖K - K₀‖ / ‖K₀‖, the relative change of its empirical NTK.
        gap: The distance of its outputs from the linear model's, as a share of how far they have
            moved. That model is the linear twin, which was trained beside it. For a network that
            is judged without a twin, as when a user's own training loop is watched, it is the
            linearization evaluated at the network's current weights.
        tolerance: As for `lazy_limits`.

    >>> is_lazy(0.15, 0.05), is_lazy(0.35, 0.05), is_lazy(0.05, 0.4)
    (True, False, False)
    """
    most_drift, most_gap = lazy_limits(tolerance)
    return (drift <= most_drift) & (gap <= most_gap)


def errors_agree(claimed: Any, measured: Any, slack: Any = 0.0) -> Any:
    """Whether a `claimed` test error holds: it is within 10% of the `measured` one.

    This decides whether a twin's error holds for its network, on the same training sets; and
    whether a theoretical error holds for a simulation. A difference of up to `slack` is accepted
    too, such as one that the noise of the measurement or its rounding could explain.

    >>> errors_agree(0.105, 0.1), errors_agree(0.037, 0.024)
    (True, False)
    """
    distance = abs(claimed - measured)
    return (distance <= AGREEMENT * abs(measured)) | (distance <= slack)
