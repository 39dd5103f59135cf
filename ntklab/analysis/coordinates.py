"""The coordinate check of a stored sweep: does each layer's change keep its size?

Along the width it should under muP. Under NTK scaling only the output's does, and the others fall
as width^-½. Along another axis, such as the depth, every layer's should.

A `LayerLaw` is one layer's fitted power law, with the range of exponents that would be right. Its
`excess` is how far the exponent lies outside that range, and TOLERANCE (0.2) is allowed. It
`is_surely_off` if the excess is larger, and the exponent's whole 95% interval lies outside too.

A rescaled model is a user's own, to which ntklab has applied muP or NTK scaling. A grid lists
values for some config keys, and a setting is one combination of them.
"""

import math
from collections.abc import Iterator

import numpy as np
import xarray as xr

from ntklab._util.notes import Note, note
from ntklab.analysis.datasets import (
    RATES,
    all_settings,
    axis_of,
    config_of,
    final,
    grid_dims,
    trimmed,
)
from ntklab.theory.coordinates import SCALED_TWICE, TOLERANCE, LayerLaw
from ntklab.theory.power_law import fit_power_law
from ntklab.theory.rules import LEAST_SPAN

UNEVEN_RATES = 1.3  # learning rates that differ by more than this factor can account for a failure

GROWS = (
    "A rate near divergence can do that. ntklab.coordinate_check, which takes three small steps, "
    "shows whether it is the model."
)
WITH_DEPTH = "If that is a residual network's depth, divide each branch by the number of blocks."


def _laws_by_width(run: xr.Dataset) -> list[LayerLaw]:
    """The law of each layer that changes, if the widths of one setting span enough for that."""
    values = final(run, "preactivation_change").transpose("layer", "width", "seed")
    values, laws = values.dropna("width", how="all"), {}
    is_mup = config_of(run).model.scaling.learns_features
    # The names of the layers at or behind an inner layer of fixed size.
    behind = str(run.behind_bottlenecks.item()).split("\n") if "behind_bottlenecks" in run else []
    for layer, changes in zip(values.layer.values, values.values, strict=True):
        is_output = np.array_equal(changes, values.values[-1], equal_nan=True)
        fit = fit_power_law(values.width.values.astype(float), changes)
        if fit and fit.sizes.max() >= LEAST_SPAN * fit.sizes.min():
            name = f"the output, at {values.layer.values[-1]}," if is_output else str(layer)
            expected = 0 if is_output or is_mup else -0.5
            # What lies behind a fixed-size layer starts slowly under muP, and is never lazy.
            lowest, highest = (-math.inf, 0) if layer in behind else (expected, expected)
            laws[name] = LayerLaw(name, "change", fit, lowest, highest)
    return list(laws.values())


def _doubt(run: xr.Dataset) -> str:
    """The mistake that an earlier release found in the model, and stored with the run; or ""."""
    return str(run.scaling_doubt.item()) if "scaling_doubt" in run else ""


def _is_checked_by_width(run: xr.Dataset) -> bool:
    return "preactivation_change" in run and axis_of(run) == "width" and "width" in run.dims


def passes_coordinate_check(run: xr.Dataset) -> bool:
    """Whether one setting of a sweep shows that its model follows its scaling."""
    laws = _laws_by_width(run) if _is_checked_by_width(run) and not _doubt(run) else []
    return bool(laws) and all(abs(law.excess) <= TOLERANCE for law in laws)


def _in_words(laws: list[LayerLaw], rates: xr.DataArray, axis: str, doubt: str = "") -> Note:
    """The outcome of a check along this axis, along which the learning `rates` may differ."""
    off = [law for law in laws if law.is_surely_off]
    worst = max(off or laws, key=lambda law: abs(law.excess))
    check = "The coordinate check" if axis == "width" else f"The coordinate check along {axis}"
    if doubt:
        text = f"{check} fails. {doubt}"
    elif off and rates.max() > UNEVEN_RATES * rates.min():
        text = (
            f"{check} is unclear: {worst.words(axis)}, but the rate differs along that axis. Set "
            "training.learning_rate, and take a few steps."
        )
    elif off:
        share = f" {len(off)} of {len(laws)} layers are off." if len(off) > 1 else ""
        by_width = GROWS if worst.excess > 0 else SCALED_TWICE
        cause = by_width if axis == "width" else WITH_DEPTH * (worst.excess > 0)
        text = f"{check} fails: {worst.words(axis)}.{share} {cause}".strip()
    elif abs(worst.excess) > TOLERANCE:
        text = f"{check} is unclear: {worst.words(axis)}. Add seeds."
    else:
        within = f"each layer's exponent is within {abs(worst.excess):.2f} of what is expected"
        text = f"{check} passes: {within}."
    return Note("coordinate_check", text + " That is from a single seed." * (worst.fit.seeds == 1))


def coordinate_notes(run: xr.Dataset) -> list[Note]:
    """The check by width for one setting of a sweep; nothing unless its model is rescaled."""
    if not (config_of(run).model.scaling.is_rescaled and _is_checked_by_width(run)):
        return []
    if not (laws := _laws_by_width(run)):
        wording = (
            "The coordinate check needs finished networks whose widths span a factor of {span}."
        )
        return [note("coordinate_check", wording, span=LEAST_SPAN)] * (run.sizes["width"] > 1)
    rates = run.learning_rate.median("seed") if "width" in run.learning_rate.dims else np.ones(1)
    return [_in_words(laws, rates, "width", _doubt(run))]  # type: ignore[arg-type]


def _changes_along(run: xr.Dataset, axis: str) -> Iterator[tuple[str, np.ndarray]]:
    """The changes by `axis` and seed, of a run that has one width and no other axis.

    Models of different depths have different layers. So they are compared in their outputs, in
    whichever hidden layer changes most, and in each hidden layer that all of them have.
    """
    parts = [trimmed(run.sel({axis: value})) for value in run[axis].values]
    finals = (final(part, "preactivation_change").squeeze(axis_of(run)) for part in parts)
    by_model = [changes.transpose("layer", "seed") for changes in finals]
    yield "the output", np.array([changes[-1] for changes in by_model])
    # The output is the last layer. A hidden layer is one whose changes are not the output's.
    hidden = [
        changes[(changes.fillna(0) != changes[-1].fillna(0)).any("seed")] for changes in by_model
    ]
    if all(len(changes) for changes in hidden):
        yield "the layer that changes most", np.array([changes.max("layer") for changes in hidden])
    for layer in hidden[0].layer.values:
        if all(layer in changes.layer for changes in hidden):
            yield str(layer), np.array([changes.sel(layer=layer) for changes in hidden])


def coordinate_notes_along(run: xr.Dataset, axis: str) -> list[Note]:
    """The check along a numeric axis of a grid, at the largest width and the smallest rate.

    It is made for a model under muP or rescaled, and along the options of any user's model.
    """
    sizes, notes = run[axis].values.astype(float), []
    if "preactivation_change" not in run or not 0 < LEAST_SPAN * sizes.min() <= sizes.max():
        return []
    is_option = f"model.options.{axis}" in config_of(run).grid
    for setting in all_settings(run, [dim for dim in grid_dims(run) if dim != axis]):
        part, rate_dims = run.sel(setting).isel({axis_of(run): [-1]}), set(RATES) & set(setting)
        scaling = config_of(part.isel({axis: 0})).model.scaling
        is_wanted = is_option or scaling.is_rescaled or scaling.learns_features
        if not is_wanted or any(setting[dim] != run[dim].values[0] for dim in rate_dims):
            continue
        fits = ((name, fit_power_law(sizes, values)) for name, values in _changes_along(part, axis))
        if laws := [
            LayerLaw(name, "change", fit, lowest=0, highest=0) for name, fit in fits if fit
        ]:
            learning_rates = part.learning_rate.broadcast_like(part.finished).median("seed")
            notes.append(_in_words(laws, learning_rates, axis).at(setting))
    return notes
