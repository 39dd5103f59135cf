"""Compute groups of cells: in this process, in one process per device, or on Slurm."""

import os
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, wait
from typing import Any

from ntklab.runs.devices import Hardware
from ntklab.runs.folder import RunFolder, name_some
from ntklab.runs.group import Group, Job, compute_group
from ntklab.runs.options import Placement
from ntklab.runs.progress import Progress, Unfinished
from ntklab.runs.slurm import on_slurm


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
        for group in groups:

            def on_share(share: float, work: float = group.work) -> None:
                progress.advance(0, share * work)

            compute_group(job, group, folder, placement.device, on_share)
            progress.advance(len(group.cells), 0)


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
