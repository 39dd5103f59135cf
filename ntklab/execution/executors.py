"""Compute groups of cells: in this process, in one process per device, or on Slurm.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed. A
`Group` is cells that are computed together, with estimates of their operations (`work`) and peak
bytes (`memory`). A `Job` computes cells, and a `Placement` is the user's choice of where.
"""

import os
import signal
import threading
from collections import deque
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    CancelledError,
    ThreadPoolExecutor,
    wait,
)
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from threadpoolctl import ThreadpoolController

from ntklab.config import Placement
from ntklab.execution import slurm
from ntklab.execution.devices import Hardware, visible_gpus
from ntklab.execution.group import Group, Job, compute_group
from ntklab.execution.processes import new_worker, usable_cores
from ntklab.execution.progress import Progress, Terminated, Unfinished
from ntklab.execution.signals import RECEIVED, stop_if_signalled, stopping_on_signals
from ntklab.store.folder import RunFolder, cell_names

# A second thread takes only groups whose peak memory in bytes, with the process's, is at most this.
SMALL_GROUP = 0.75e9


@dataclass(frozen=True)
class Work:
    """A job, and where it runs."""

    job: Job
    folder: RunFolder
    placement: Placement
    hardware: Hardware
    progress: Progress


def execute(work: Work, groups: list[Group]) -> None:
    """Compute the groups, the costliest first, so that no worker ends alone on a long group."""
    groups, hardware = sorted(groups, key=lambda group: -group.work), work.hardware
    cells = sum(len(group.cells) for group in groups)
    work.progress.begin(cells, sum(group.work for group in groups))
    if hardware.platform == "gpu":  # so that a worker whose GPU fails does not fall back on its CPU
        work = replace(work, placement=replace(work.placement, device="gpu"))
    # Even a local run waits for any Slurm jobs that an earlier command left at work on this folder.
    queue = slurm.Queue(work.folder, groups, work.progress)
    queue.wait_for_earlier_jobs()
    if not queue.waiting:
        return
    if work.placement.executor == "slurm":
        queue.compute(work.job, work.placement, hardware.workers)
    else:
        # Workers have deadlines of their own. They would end with this process, in mid-save.
        with stopping_on_signals(signal.SIGTERM, has_deadline=hardware.workers == 1):
            (_on_workers if hardware.workers > 1 else _in_this_process)(work, queue.waiting)


def sharing_blas() -> AbstractContextManager[Any]:
    """Give BLAS half the usable cores, unless the user gave it fewer.

    Two threads that each use all cores are several times slower.
    """
    blas = ThreadpoolController().select(user_api="blas")
    given = [library["num_threads"] for library in blas.info()]
    return blas.limit(limits=max(min([usable_cores() // 2, *given]), 1))  # type: ignore[no-any-return]


def _in_this_process(work: Work, groups: list[Group]) -> None:
    """Compute the groups from the costliest down, while a second thread takes the cheapest ones.

    A small group's time goes on compiling, which leaves the device and most cores idle. Without
    the second thread, the default sweep takes 17% longer on two cores.
    """
    waiting, lock, stop = deque(groups), threading.Lock(), threading.Event()
    spare = min(SMALL_GROUP, work.hardware.memory - max(group.memory for group in groups))
    if work.hardware.devices > 1:  # two programs that span devices could wait for each other
        spare = 0

    def take(costly: bool) -> Group | None:
        with lock:
            if stop.is_set() or not waiting:
                return None
            if costly:
                return waiting.popleft()
            return waiting.pop() if waiting[-1].memory <= spare else None

    def report(cells: int, amount: float) -> None:
        with lock:
            work.progress.advance(cells, amount)

    def on_share(group: Group, share: float) -> None:
        if stop.is_set():
            raise CancelledError
        report(0, share * group.work)

    def compute(costly: bool) -> None:
        while group := take(costly):
            compute_group(work.job, group, work.folder, work.placement, partial(on_share, group))
            report(len(group.cells), 0)

    def help_out() -> None:
        if len(groups) > 1 and groups[-1].memory <= spare:
            with sharing_blas():
                compute(False)

    pool = ThreadPoolExecutor(1)
    helper = pool.submit(help_out)
    try:
        compute(True)
        helper.result()
    except Terminated:
        wait([helper])  # let the second thread save the cell that it is training
        raise
    finally:
        stop.set()
        pool.shutdown(wait=False)


def worker_environments(hardware: Hardware) -> list[dict[str, str]]:
    """Each worker's environment variables, which give it its own GPUs, or only the CPU."""
    if not hardware.accelerated:
        return [{"JAX_PLATFORMS": "cpu"}] * hardware.workers
    each = hardware.devices
    names = visible_gpus() or list(map(str, range(hardware.workers * each)))
    parts = (names[index * each : (index + 1) * each] for index in range(hardware.workers))
    return [{"CUDA_VISIBLE_DEVICES": ",".join(part)} for part in parts]


def _in_worker(job: Job, group: Group, folder: RunFolder, placement: Placement) -> None:
    with stopping_on_signals(signal.SIGTERM, has_deadline=True):
        compute_group(job, group, folder, placement)


def _on_workers(work: Work, groups: list[Group]) -> None:
    """Hand each group to the next idle worker process, and pass SIGTERM on to those at work."""
    pools = list(map(new_worker, worker_environments(work.hardware)))
    waiting, idle = groups[::-1], list(pools)
    running: dict[Any, tuple[Any, Group, Any]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                pool, group = idle.pop(), waiting.pop()
                pid = pool.submit(os.getpid)
                future = pool.submit(_in_worker, work.job, group, work.folder, work.placement)
                running[future] = pool, group, pid
            done = wait(running, 1, FIRST_COMPLETED).done
            if RECEIVED:  # a signal has asked this process to end
                started = [f for f, (*_, pid) in running.items() if pid.done() and not f.done()]
                for future in started:
                    os.kill(running[future][2].result(), signal.SIGTERM)
                wait(started)
                stop_if_signalled()
            for future in done:
                pool, group, _ = running.pop(future)
                try:
                    future.result()
                except BrokenExecutor:
                    names = cell_names(group.cells)
                    message = f"the worker for {names} was killed, perhaps for memory"
                    raise Unfinished(message) from None
                work.progress.advance(len(group.cells), group.work)
                idle.append(pool)
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
