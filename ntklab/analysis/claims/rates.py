"""Which learning rate of a grid is best at each width, and whether it transfers.

The best rate transfers if it stays about the same at all widths; or along another axis, such as the
output scale or the depth. A *size* is a value along that axis. A grid lists values for some config
keys, and a *setting* is one combination of them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from ntklab._util.notes import setting_words
from ntklab.analysis import rounding
from ntklab.analysis.datasets import (
    RATES,
    all_settings,
    axis_of,
    by_setting,
    final,
    grid_dims,
    median_interval,
)

TRANSFER = 2  # a rate transfers if the best ones at all sizes lie within this factor
ROUNDING = 1.05  # rates that are written with two digits, as 0.0078 and 0.016, are off by this
FITTED = 1e-10  # a loss below this share of its first value says only that training is over


@dataclass(frozen=True)
class BestRates:
    """The rate with the lowest median final training loss, at one setting of the other keys."""

    at: dict[str, Any]
    """The setting of the other keys."""
    key: str
    """Which rate the grid varies."""
    sizes: tuple[float, ...]
    """The widths; or the values along the other axis."""
    best: tuple[float | None, ...]
    """The best rate at each size. A rate at which any seed diverged does not count.

    It is None if no rate is left, or if several rates bring the loss down to rounding level.
    """
    transfers: bool | None
    """Whether the best rates lie within a factor of 2; None if the grid cannot tell."""
    statement: str
    along: str = "width"
    """The axis that has the `sizes`."""


def comparable_finals(run: xr.Dataset, name: str) -> xr.DataArray:
    """A variable's last values by setting, size and seed, for comparing the settings.

    A training loss that is down at rounding level counts as 0, since it ranks nothing.
    """

    def of_setting(part: xr.Dataset) -> xr.DataArray:
        values = final(part, name)
        if name != "train_loss":
            return values
        first = part[name].isel(step=0, drop=True)
        # `output_level` is the RMS difference of outputs that rounding could account for.
        floor = np.fmax(rounding.output_level(part) ** 2, FITTED * abs(first))
        # A cell without even a first loss was not run, or its training followed rounding noise.
        return values.where((abs(values) >= floor) | first.isnull() | part.diverged, 0)

    return by_setting(run, name, of_setting)


def contenders(values: Float[np.ndarray, "setting seed"]) -> Bool[np.ndarray, " setting"]:
    """Which settings may have the lowest value: their interval overlaps the lowest median's.

    A setting with a NaN is ruled out. A single seed gives no interval, so it rules nothing out.
    """
    is_whole = ~np.isnan(values).any(axis=1)
    if not is_whole.any() or values.shape[1] < 2:
        return is_whole
    median, low, high = median_interval(values)
    return is_whole & (low <= high[np.argmin(np.where(is_whole, median, np.inf))])


def _best_by_size(
    losses: Float[np.ndarray, "size rate seed"], rates: np.ndarray
) -> list[float | None]:
    """The rate with the lowest median loss at each size, as in `BestRates.best`."""
    medians = np.nan_to_num(np.median(losses, axis=2), nan=np.inf)
    has_best = (medians.min(axis=1) < np.inf) & (np.sum(medians == 0, axis=1) < 2)
    lowest = rates[medians.argmin(axis=1)].tolist()
    return [rate if is_best else None for rate, is_best in zip(lowest, has_best, strict=True)]


def _are_close(best: list[float | None]) -> bool | None:
    """Whether these rates lie within the factor TRANSFER; None if one is unknown."""
    known = [rate for rate in best if rate]
    return None if None in best else max(known) <= TRANSFER * ROUNDING * min(known)


def _transfer(
    losses: Float[np.ndarray, "size rate seed"], rates: np.ndarray, axis: str
) -> tuple[bool | None, str]:
    """Whether the best rate transfers, and a sentence that says so or says what would tell.

    The answer is None if the grid cannot tell. `rates` rise, and `axis` names the sizes' axis.
    """
    best, seeds = _best_by_size(losses, rates), losses.shape[2]
    unknown = "Whether it transfers cannot be told"
    if (np.sum(np.median(losses, axis=2) == 0, axis=1) > 1).any():
        return None, (
            f"{unknown}: several rates fit the training set down to rounding, which ranks nothing. "
            "Use fewer training.steps, or more examples."
        )
    more_rates = (
        f"To judge its transfer, try rates on both sides of it at several values of {axis}."
    )
    if (are_close := _are_close(best)) is None or len(best) < 2:
        return None, more_rates
    # At each size, the rates that may be best within the seeds' spread.
    contending = [rates[contenders(row)] for row in losses]
    may_be_close = max(map(min, contending)) <= TRANSFER * ROUNDING * min(map(max, contending))
    # At an end of the grid, the true best rate may lie beyond it.
    if are_close and {rates[0], rates[-1]} & set(best):
        return None, more_rates
    best_indices = np.searchsorted(rates, [rate for rate in best if rate])
    # The largest factor between a best rate and a neighbour of it in the grid.
    widest_spacing = max(
        rates[1:][lower] / rates[lower]
        for index in best_indices
        for lower in (index - 1, index)
        if 0 <= lower < len(rates) - 1
    )
    # A best rate lies anywhere between its neighbours, so two adjacent ones may be the same.
    if widest_spacing > TRANSFER * ROUNDING and np.ptp(best_indices) < 2:
        return None, (
            f"{unknown}: the rates around the best lie a factor of {widest_spacing:.3g} apart. "
            f"Add rates there, at most a factor of {TRANSFER} apart."
        )
    # The answer must survive leaving out any one seed, and moving among the contending rates.
    leave_one_out = (_best_by_size(np.delete(losses, seed, axis=2), rates) for seed in range(seeds))
    is_robust = seeds > 1 and all(_are_close(each) == are_close for each in leave_one_out)
    reaches_an_end = any({rates[0], rates[-1]} & set(each) for each in contending)
    if not is_robust or (reaches_an_end if are_close else may_be_close):
        return None, f"{unknown}: the seeds do not agree on the best rates. Add seeds."
    known = [rate for rate in best if rate]
    ending = "transfers" if are_close else "does not transfer"
    return are_close, f"It varies by a factor of {max(known) / min(known):.3g}, so it {ending}."


def _in_words(losses: Float[np.ndarray, "rate seed"], rates: np.ndarray, best: float | None) -> str:
    """The best rate at one size as text, with any rates whose loss is within the seeds' spread."""
    if best is None:
        return "none"
    rivals = [f"{rate:g}" for rate in rates[contenders(losses)] if rate != best]
    if losses.shape[1] < 2 or not rivals:
        return f"{best:g}"
    return f"{best:g} (or {', '.join(rivals)}, within the seeds' spread)"


def best_rates(run: xr.Dataset, along: str | None = None) -> tuple[BestRates, ...]:
    """The best rates `along` an axis, at each setting of the other keys. Empty without rates.

    The default axis is the width or the scale. Along any other, such as the depth, the losses are
    taken at the largest width or scale.
    """
    dims, axis = grid_dims(run), axis_of(run)
    along = along or axis
    varied = [d for d in dims if d in RATES and run[d].dtype.kind == "f" and run.sizes[d] > 1]
    if not varied:
        return ()
    key, losses = varied[0], comparable_finals(run, "train_loss")
    others, fixed = [dim for dim in dims if dim not in (key, along)], {}
    if along != axis:
        losses = losses.isel({axis: -1})
        fixed = {axis: losses[axis].item()} if run.sizes[axis] > 1 else {}
    rates, sizes, results = run[key].values, run[along].values.tolist(), []
    for setting in all_settings(run, others):
        table, at = losses.sel(setting).transpose(along, key, "seed").values, setting | fixed
        best, (transfers, ending) = _best_by_size(table, rates), _transfer(table, rates, along)
        by_size = zip(sizes, table, best, strict=True)
        pairs = "; ".join(f"{_in_words(row, rates, b)} at {size:g}" for size, row, b in by_size)
        opening = f"With {setting_words(at)}, the" if at else "The"
        method = "by the median over seeds of the final training loss"
        statement = f"{opening} best {key} by {along}, {method}, is {pairs}. {ending}"
        results.append(
            BestRates(
                at=at,
                key=key,
                sizes=tuple(sizes),
                best=tuple(best),
                transfers=transfers,
                statement=statement,
                along=along,
            )
        )
    return tuple(results)
