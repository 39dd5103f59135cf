"""Put the cells of a run together into one dataset.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
It holds (dimensions, array) by name; names that begin with an underscore are metadata. A run's grid
is the config keys that it varies, such as the learning rate. Each is a further axis of the cells.
"""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from ntklab._util.notes import Note, merged_over_widths
from ntklab.config.variables import CELL_AXES, VARIABLES, NamedArrays

ON_THE_LINE = "On the theory's line at"  # a sweep has other notes too, so these say their subject


def _union(coordinates: list[np.ndarray]) -> np.ndarray:
    """All the coordinates that cells have along one dimension. In a grid they may differ."""
    if all(np.array_equal(each, coordinates[0]) for each in coordinates[1:]):
        return coordinates[0]
    if all(each.dtype.kind != "U" for each in coordinates):
        return np.unique(np.concatenate(coordinates))
    return np.array(list(dict.fromkeys(str(name) for each in coordinates for name in each)))


def _places(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """The index in `whole` of each of one cell's coordinates."""
    order = np.argsort(whole)
    return order[np.searchsorted(whole, part.astype(whole.dtype), sorter=order)]


def _theory_notes(axes: dict[str, list], cells: Sequence[NamedArrays | None]) -> list[str]:
    """The cells' notes on their theory. Earlier releases stored prose that began with the width."""
    notes, prose = list[Note](), list[str]()
    for values, cell in zip(itertools.product(*axes.values()), cells, strict=True):
        place = zip(axes, values, strict=True)
        setting = {axis: value for axis, value in place if axis not in CELL_AXES}
        if cell and "_theory_notes" in cell:
            stored = [Note(**record) for record in json.loads(str(cell["_theory_notes"][1]))]
            notes += [note.at(setting | note.where) for note in stored]
        if cell and "_notes" in cell:
            prose += [f"{ON_THE_LINE} width {text}" for text in cell["_notes"][1]]
    return merged_over_widths(notes, ON_THE_LINE) + list(dict.fromkeys(prose))


def stacked(
    axes: dict[str, list], cells: Sequence[NamedArrays | None], common: NamedArrays
) -> xr.Dataset:
    """The dataset of a run. What a cell lacks is NaN in it, or False.

    Args:
        axes: The coordinates of the cells.
        cells: The variables of each cell, in the order of `itertools.product` over the axes; None
            for a missing one.
        common: The variables that belong to no one cell.
    """
    shape, stored = tuple(map(len, axes.values())), [cell for cell in cells if cell]
    # A variable that is named after its one dimension, such as `step`, holds its coordinates.
    inner_dims = dict.fromkeys(
        name for cell in stored for name, (dims, _) in cell.items() if dims == (name,)
    )
    coords = {dim: _union([cell[dim][1] for cell in stored if dim in cell]) for dim in inner_dims}
    arrays: dict[str, Any] = {}  # (dimensions, array) by name, over the whole run
    for index, cell in zip(np.ndindex(shape), cells, strict=True):
        if cell is None:
            continue
        places = {dim: _places(cell[dim][1], coords[dim]) for dim in coords if dim in cell}
        for name, (dims, array) in cell.items():
            if name in coords or name in axes or name.startswith("_"):
                continue
            # A `shared` variable is the same for all seeds or trials, and lacks that last axis.
            is_shared = name in VARIABLES and VARIABLES[name].shared
            axis_count = len(axes) - is_shared
            lengths = dict(zip(dims, array.shape, strict=True))
            if name not in arrays:
                sizes = [len(coords[d]) if d in coords else n for d, n in lengths.items()]
                fill = False if array.dtype == bool else np.nan
                blank = np.full((*shape[:axis_count], *sizes), fill)
                arrays[name] = (*list(axes)[:axis_count], *dims), blank
            within = (places.get(d, np.arange(n)) for d, n in lengths.items())
            _, whole = arrays[name]
            whole[(*index[:axis_count], *np.ix_(*within))] = array
    arrays["finished"] = tuple(axes), np.reshape([cell is not None for cell in cells], shape)
    run = xr.Dataset(arrays, axes | coords).merge(common, join="left", compat="override")
    devices = Counter(str(cell["_device"][1]) for cell in stored if "_device" in cell)
    notes = _theory_notes(axes, cells)
    run.attrs = {"devices": json.dumps(devices), "theory_notes": json.dumps(notes)}
    return run
