"""The unit of work: a group of cells, computed together and stored.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np

from ntklab.config import Placement
from ntklab.config.variables import NamedArrays
from ntklab.execution.devices import find_devices
from ntklab.execution.progress import Unfinished
from ntklab.execution.signals import RECEIVED, STORING, stop_if_signalled
from ntklab.store.folder import Cell, RunFolder, cell_names


class Job(Protocol):
    """Something that computes cells, and can be pickled."""

    def compute(self, cells: list[Cell], saver: Any) -> list[NamedArrays]:
        """Compute each cell's variables. `saver`, a `FolderStateSaver`, gets progress and state."""


@dataclass(frozen=True)
class Group:
    """Cells that are computed together, with their estimated operations and their peak bytes."""

    cells: list[Cell]
    work: float
    memory: float
    on_host: bool = False
    """Whether the group needs only the CPU, so that its Slurm task asks for no GPU."""


@dataclass
class FolderStateSaver:
    """Saves cells in mid-training: every `save_every` seconds, at a signal, and for `keep_state`.

    It has the interface of `training.routine.StateSaver`. `save_every`, and `keep_state`, which
    keeps the state after the last step too, are the user's settings in `placement`.

    Attributes:
        saved: The state from which each of the `cells` goes on. Empty if they begin at step 0.
        advance: Training calls it with each further share of its work that is done.
        last: The time of the last save, or else of the start.
        finished: Whether training has taken its last step.
    """

    folder: RunFolder
    placement: Placement
    cells: list[Cell]
    saved: Sequence[Mapping[str, np.ndarray]]
    advance: Callable[[float], None]
    last: float = field(default_factory=time.monotonic)
    finished: bool = False

    def is_due(self, finished: bool) -> bool:
        """Whether to `save` now. Asked after each segment of steps; `finished` marks the last."""
        self.finished = finished
        if finished:
            return self.placement.keep_state
        return bool(RECEIVED) or time.monotonic() - self.last >= self.placement.save_every

    def save(self, states: Iterable[Mapping[str, np.ndarray]]) -> None:
        """Gather each cell's state, and store it. In mid-training, then stop at any signal."""
        self.last = time.monotonic()
        with STORING:
            for cell, state in zip(self.cells, states, strict=True):
                self.folder.write_state(cell, dict(state))
        if not self.finished:
            stop_if_signalled()


def _weighted(on_share: Callable[[float], None], weight: float, share: float) -> None:
    on_share(weight * share)


def compute_group(
    job: Job,
    group: Group,
    folder: RunFolder,
    placement: Placement,
    on_share: Callable[[float], None] = lambda share: None,
) -> None:
    """Compute a group's cells, each from where it was left, and store them.

    This is all that a worker does. `on_share` is called with each further fraction of the group's
    work that is done.
    """
    stop_if_signalled()
    device = find_devices(placement.device, placement.devices_per_cell)[0]
    device_record = {"_device": ((), np.array(device.device_kind))}
    by_step = defaultdict(list)  # the unfinished cells, by the step from which they go on
    for cell in (cell for cell in group.cells if folder.read_cell(cell) is None):
        state = folder.read_state(cell)
        by_step[int(state["step"]) if state else 0].append((cell, state))
    for step, pairs in by_step.items():
        cells, weight = [cell for cell, _ in pairs], len(pairs) / len(group.cells)
        saved: Any = [state for _, state in pairs] if step else ()
        advance = partial(_weighted, on_share, weight)
        saver = FolderStateSaver(folder, placement, cells, saved, advance)
        try:
            with jax.default_device(device):
                results = job.compute(cells, saver)
        except (MemoryError, RuntimeError, ValueError) as error:
            if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
                raise
            raise Unfinished(
                f"{cell_names(cells)} ran out of memory (the estimate was {group.memory / 1e9:.1f} "
                "GB); free some, raise devices_per_cell, or leave out the largest size"
            ) from None
        with STORING:
            for cell, arrays in zip(cells, results, strict=True):
                folder.write_cell(cell, arrays | device_record)  # type: ignore[operator]
                if not placement.keep_state:
                    folder.state_path(cell).unlink(missing_ok=True)
