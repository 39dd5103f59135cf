"""Why no exponent of a sweep can be trusted, and what to change."""

import xarray as xr

from ntklab.claims.catalogue import is_constant
from ntklab.experiments import rounding
from ntklab.experiments.divergence import why_diverged
from ntklab.experiments.summary import axis_of, final, where

FEWEST_SEEDS, FEWEST_SIZES, LEAST_SPAN = 3, 3, 4
HARDLY_TRAINED = 0.9  # the share of the first loss that is left at the end


def diverged_twins(run: xr.Dataset) -> tuple[str, bool]:
    """A sentence on the twins that diverged, if any; and whether that lasts to the largest size."""
    flags = [run[name] for name in ("linear_diverged", "limit_diverged") if name in run]
    if not any(flag.any() for flag in flags):
        return "", False
    either, axis = flags[0] | flags[-1], axis_of(run)
    lasts = bool(either.isel({axis: -1}).mean() > 0.5)
    catapult = " Networks that converge where their twins diverge have left the lazy regime."
    return (
        f"In {int(either.sum())} of {either.size} cells a twin diverged ({where(either, axis)}). "
        f"{why_diverged(run, either, of_twins=True)}"
        + catapult
        * (lasts and not run.diverged.any())
    ), lasts


def obstacles(run: xr.Dataset) -> list[str]:
    """Why no exponent of this sweep can be trusted, and what to change."""
    axis, found = axis_of(run), []
    sizes = run[axis].values
    if missing := int((~run.finished).sum()):
        found.append(f"The run is incomplete: {missing} cells are missing. Run its command again.")
    if (seeds := run.sizes["seed"]) < FEWEST_SEEDS:
        found.append(f"Too few seeds: {seeds}. Use at least {FEWEST_SEEDS}, and better 8.")
    if len(sizes) < FEWEST_SIZES or sizes.max() < LEAST_SPAN * sizes.min():
        found.append(
            f"Too few {axis}s: {len(sizes)}, from {sizes.min():g} to {sizes.max():g}. Use at least "
            f"{FEWEST_SIZES} that span a factor of {LEAST_SPAN}, and better 6 that span 32."
        )
    if diverged := int(run.diverged.sum()):
        found.append(
            f"{diverged} of {run.diverged.size} seeds diverged ({where(run.diverged, axis)}). "
            f"{why_diverged(run, run.diverged)}"
            + f" Or leave out those {axis}s."
            * (not run.diverged.any("seed").all())
        )
    left = (final(run, "train_loss") / run.train_loss.isel(step=0)).to_pandas().median(axis=1)
    if left.max() > HARDLY_TRAINED:
        found.append(
            f"The network hardly trained: at {axis} {left.idxmax():g}, {left.max():.0%} of the "
            "loss is left. Raise training.steps or training.learning_rate."
        )
    if rounded := _at_rounding_level(run):
        found.append(f"Down at rounding level: {', '.join(rounded)}. {rounding.remedy(run)}")
    if are_one_network(run) and not is_constant(run, "kernel_drift"):
        found.append(
            "The seeds are all one network, so they give no interval. Draw the initial weights "
            "from the key that init is given."
        )
    return found


def are_one_network(run: xr.Dataset) -> bool:
    """Whether all the seeds start from the same kernel, as they do if an `init` ignores its key.

    Runs of earlier formats show that only by ending alike.
    """
    values = final(run, "initial_kernel_norm" if "initial_kernel_norm" in run else "kernel_drift")
    spread = (values.max("seed") / values.min("seed") - 1).where(values.count("seed") > 1)
    return bool(spread.notnull().any() and spread.max() < 1e-6)


def _at_rounding_level(run: xr.Dataset) -> list[str]:
    """The differences that rounding could account for. w - w₀ is no difference: it is summed."""
    if is_constant(run, "kernel_drift"):
        return []
    names = (*rounding.RELATIVE, *rounding.DISTANCES)
    return [name for name in names if name in run and rounding.is_rounding(run, name).any()]
