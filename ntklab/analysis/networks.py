"""Read a run of single networks, which have no width: a watch, or a fine-tuning.

A watch holds measurements from the user's own training loop. A setting is one combination of the
config values that the run varies.
"""

from collections.abc import Iterator

import xarray as xr

from ntklab._util.notes import Setting
from ntklab.analysis.datasets import slices


def networks_of(run: xr.Dataset) -> Iterator[tuple[Setting, xr.Dataset]]:
    """Yield (setting, its variables by seed and step), for each setting and each output scale."""
    if "seed" not in run.dims:  # a watch, or one seed that the user selected
        run = run.expand_dims("seed")
    for setting, part in slices(run):
        if "scale" not in part.dims:
            yield setting, part
            continue
        for scale in part.scale.values.tolist():
            at = setting | ({"scale": scale} if part.sizes["scale"] > 1 else {})
            yield at, part.sel(scale=scale)
