"""What must hold before the exponents of a sweep can be trusted.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. GAPS names the distances from the network's outputs to each twin's, and
DRIFTS the relative changes of its features and its kernel. A cell is one seed at one size.
"""

import xarray as xr

from ntklab.analysis import rounding
from ntklab.analysis.claims.catalogue import is_constant
from ntklab.analysis.datasets import axis_of, final, places_of
from ntklab.analysis.divergence import why_diverged
from ntklab.config.variables import DRIFTS, GAPS
from ntklab.theory.rules import FEWEST_SEEDS, LEAST_SPAN

# A size is a width or an output scale. The span is the largest size divided by the smallest.
FEWEST_SIZES = 3
HARDLY_TRAINED = 0.9  # a network hardly trained if more than this share of its first loss is left
NOT_COMPARED = (
    "Laziness cannot be judged: with training.compare = false the run has no twins and no kernels, "
    "and so no kernel_drift or linear_gap. To measure them, sweep without it, in a new folder."
)


def diverged_twins(run: xr.Dataset) -> tuple[str, bool]:
    """Describe the twins that diverged.

    Returns:
        A sentence, which is empty if no twin diverged; and whether a twin diverged for most seeds
        at the largest width or scale.
    """
    flags = [run[name] for name in ("linear_diverged", "limit_diverged") if name in run]
    if not any(flag.any() for flag in flags):
        return "", False
    either, axis = flags[0] | flags[-1], axis_of(run)
    lasts = bool(either.isel({axis: -1}).mean() > 0.5)
    text = f"In {int(either.sum())} of {either.size} cells a twin diverged"
    text += f" ({places_of(either, axis)}). {why_diverged(run, either, of_twins=True)}"
    if lasts and not run.diverged.any():
        text += " Networks that converge where their twins diverge have left the lazy regime."
    return text, lasts


def failed_preconditions(run: xr.Dataset) -> list[str]:
    """A sentence for each reason not to trust this sweep's exponents, with what to change."""
    axis, reasons = axis_of(run), []
    sizes = run[axis].values
    if missing := int((~run.finished).sum()):
        reasons.append(f"The run is incomplete: {missing} cells are missing. Repeat its command.")
    if (seeds := run.sizes["seed"]) < FEWEST_SEEDS:
        reasons.append(f"Too few seeds: {seeds}. Use at least {FEWEST_SEEDS}, and better 8.")
    if len(sizes) < FEWEST_SIZES or sizes.max() < LEAST_SPAN * sizes.min():
        reasons.append(
            f"Too few {axis}s: {len(sizes)}, from {sizes.min():g} to {sizes.max():g}. Use at least "
            f"{FEWEST_SIZES} that span a factor of {LEAST_SPAN}, and better 6 that span 32."
        )
    if diverged := int(run.diverged.sum()):
        or_else = "" if run.diverged.any("seed").all() else f" Or leave out those {axis}s."
        count = (
            f"{diverged} of {run.diverged.size} seeds diverged ({places_of(run.diverged, axis)})"
        )
        reasons.append(f"{count}. {why_diverged(run, run.diverged)}{or_else}")
    first = run.train_loss.isel(step=0)  # a user's loss may be negative
    left = (1 - (first - final(run, "train_loss")) / abs(first)).to_pandas().median(axis=1)
    if left.max() > HARDLY_TRAINED:
        reasons.append(
            f"The network hardly trained: at {axis} {left.idxmax():g}, {left.max():.0%} of the "
            "loss is left. Raise training.steps or training.learning_rate."
        )
    if rounded := _at_rounding_level(run):
        reasons.append(f"Down at rounding level: {', '.join(rounded)}. {rounding.remedy(run)}")
    if are_one_network(run) and not is_constant(run, "kernel_drift"):
        reasons.append(
            "The seeds are all one network, so they give no interval. Draw the initial weights "
            "from the key that init is given."
        )
    return reasons


def are_one_network(run: xr.Dataset) -> bool:
    """Whether all the seeds start from the same kernel, as they do if an `init` ignores its key.

    Runs of earlier formats lack the initial kernel's norm, and are judged by their final drift.
    Runs without kernels are judged by how far their weights moved.
    """
    names = "initial_kernel_norm", "kernel_drift", "weight_change"
    values = final(run, next(name for name in names if name in run))
    spread = (values.max("seed") / values.min("seed") - 1).where(values.count("seed") > 1)
    return bool(spread.notnull().any() and spread.max() < 1e-6)


def _at_rounding_level(run: xr.Dataset) -> list[str]:
    """The names of the drifts and gaps that are down at rounding level at some size.

    The change of the weights is never among them: it is summed from the updates, not subtracted.
    """
    if is_constant(run, "kernel_drift"):
        return []
    names = (*DRIFTS, *GAPS)
    return [name for name in names if name in run and rounding.is_rounding(run, name).any()]
