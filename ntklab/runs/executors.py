"""Compute groups of cells: in this process, in one process per device, or on Slurm."""

import os
import threading
from collections import deque
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    ThreadPoolExecutor,
    wait,
)
from functools import partial
from typing import Any

from ntklab.runs.devices import Hardware
from ntklab.runs.folder import RunFolder, name_some
from ntklab.runs.group import Group, Job, compute_group
from ntklab.runs.options import Placement
from ntklab.runs.progress import Progress, Unfinished
from ntklab.runs.slurm import on_slurm

SMALL_GROUP = 0.7e9  # bytes, including what the process needs anyway


def execute(
    job: Job,
    groups: list[Group],
    folder: RunFolder,
    placement: Placement,
    hardware: Hardware,
    progress: Progress,
) -> None:
    """Compute the groups, the costliest first, so that no worker is left with a long one."""
    groups = sorted(groups, key=lambda group: -group.work)
    progress.begin(sum(len(group.cells) for group in groups), sum(group.work for group in groups))
    if placement.executor == "slurm":
        on_slurm(job, groups, folder, placement, hardware, progress)
    elif hardware.workers > 1:
        _on_workers(job, groups, folder, placement, hardware, progress)
    else:
        _in_this_process(job, groups, folder, placement, hardware, progress)


def _in_this_process(
    job: Job,
    groups: list[Group],
    folder: RunFolder,
    placement: Placement,
    hardware: Hardware,
    progress: Progress,
) -> None:
    """Work from the costly end, while a second thread takes small groups from the other.

    A small group's time goes on compiling, which leaves the device and most cores idle.
    """
    waiting, lock, stop = deque(groups), threading.Lock(), threading.Event()
    spare = min(SMALL_GROUP, hardware.memory - max(group.memory for group in groups))

    def take(costly: bool) -> Group | None:
        with lock:
            if stop.is_set() or not waiting:
                return None
            if costly:
                return waiting.popleft()
            return waiting.pop() if waiting[-1].memory <= spare else None

    def report(cells: int, work: float) -> None:
        with lock:
            progress.advance(cells, work)

    def on_share(group: Group, share: float) -> None:
        if stop.is_set():
            raise CancelledError
        report(0, share * group.work)

    def work(costly: bool) -> None:
        while group := take(costly):
            compute_group(job, group, folder, placement.device, partial(on_share, group))
            report(len(group.cells), 0)

    pool = ThreadPoolExecutor(1)
    try:
        helper = pool.submit(work, False)
        work(True)
        helper.result()
    finally:
        stop.set()
        pool.shutdown(wait=False)


def worker_environments(hardware: Hardware) -> list[dict[str, str]]:
    """For each worker, the variables that show it one GPU, among those visible here, or none."""
    if not hardware.accelerated:
        return [{"JAX_PLATFORMS": "cpu"}] * hardware.workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(hardware.workers)]
    return [{"CUDA_VISIBLE_DEVICES": name.strip()} for name in names[: hardware.workers]]


def _on_workers(
    job: Job,
    groups: list[Group],
    folder: RunFolder,
    placement: Placement,
    hardware: Hardware,
    progress: Progress,
) -> None:
    import loky  # unlike multiprocessing, it does not run the user's script again in each worker

    # The timeout ends an idle worker, and so one whose parent was killed.
    pools = [loky.ProcessPoolExecutor(1, timeout=10, env=e) for e in worker_environments(hardware)]
    waiting, idle = groups[::-1], list(pools)
    running: dict[Any, tuple[Any, Group]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                pool, group = idle.pop(), waiting.pop()
                running[pool.submit(compute_group, job, group, folder, placement.device)] = (
                    pool,
                    group,
                )
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                pool, group = running.pop(future)
                try:
                    future.result()
                except BrokenExecutor:
                    raise Unfinished(
                        f"the worker for {name_some(group.cells)} was killed, perhaps for memory"
                    ) from None
                progress.advance(len(group.cells), group.work)
                idle.append(pool)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
