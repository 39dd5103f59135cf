"""The unit of work: a group of cells, computed together and stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
import xarray as xr

from ntklab.runs.devices import find_devices
from ntklab.runs.folder import Cell, RunFolder, name_some
from ntklab.runs.progress import Unfinished


class Job(Protocol):
    """Something that computes cells, and can be pickled."""

    def compute(self, cells: list[Cell], on_share: Callable[[float], None]) -> list[xr.Dataset]:
        """The cells' variables. It reports each further share of the work that it has done."""


@dataclass(frozen=True)
class Group:
    """Cells that are computed together, and their estimated cost."""

    cells: list[Cell]
    work: float
    memory: float


def compute_group(
    job: Job,
    group: Group,
    folder: RunFolder,
    device: str,
    on_share: Callable[[float], None] = lambda share: None,
) -> None:
    """Compute the cells and store them. This is all that a worker does."""
    try:
        with jax.default_device(find_devices(device)[0]):
            datasets = job.compute(group.cells, on_share)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not (isinstance(error, MemoryError) or "memory" in str(error).lower()):
            raise
        raise Unfinished(
            f"{name_some(group.cells)} ran out of memory (the estimate was "
            f"{group.memory / 1e9:.1f} GB); free some, or leave out the largest size"
        ) from None
    for cell, dataset in zip(group.cells, datasets, strict=True):
        folder.write_cell(cell, dataset)
