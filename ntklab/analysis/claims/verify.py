"""Is it lazy? `exponents` answers for a sweep, and `sizes` for one network.

A sweep trains networks at several sizes (widths or output scales), each beside its linearization,
the "linear twin". A watch holds measurements of one network in the user's own training loop.
"""

import xarray as xr

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.analysis.claims.exponents import judge_by_exponents
from ntklab.analysis.claims.sizes import judge_by_sizes
from ntklab.analysis.claims.verdict import Verdict
from ntklab.analysis.datasets import Run, check_has_results
from ntklab.config.kinds import kind_of
from ntklab.store.folder import RunFolder


def with_verdict(run: Run) -> xr.Dataset:
    """Open the run if it is a path, and refuse it unless it can be judged."""
    dataset = run if isinstance(run, xr.Dataset) else RunFolder(run).assemble()[0]
    if not (kind := kind_of(dataset)).has_verdict:
        raise Refusal(
            f"this run is a {kind.noun}; only a run of ntklab sweep, or a watch, can be judged"
        )
    check_has_results(dataset)
    if not dataset.sizes.get("step", 1):
        raise Refusal("this watch has no rows to judge; call it first, as watch(params, step)")
    return dataset


def verify(run: Run, tolerance: float | None = None) -> Verdict:
    """Judge a stored run, given as its folder or its dataset. Nothing is trained.

    A sweep is lazy if feature movement and kernel drift both fall faster than size^(-1/4), by their
    whole intervals. It is not lazy if at least one of those intervals lies wholly above -1/4, and
    neither lies wholly below; or if the gap to the linear twin is large and does not fall.

    A watch or a fine-tuning has no widths. It is lazy if at every step `kernel_drift` is at most
    0.2 and `linearization_error` at most 0.1, or both are at most a given `tolerance`.

    Each setting of a grid is judged by itself, and the grid has their verdict if they agree.
    """
    tolerance = checks.optional(checks.positive)("tolerance", tolerance)
    is_by_sizes = kind_of(run := with_verdict(run)).is_judged_by_sizes
    return (judge_by_sizes if is_by_sizes else judge_by_exponents)(run, tolerance)
