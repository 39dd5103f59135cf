"""Compute groups of cells as Slurm job arrays, through submitit.

The jobs are named after their run folder, so that a later command finds those that are still alive.
squeue, unlike the sacct that submitit asks, works without an accounting database.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed. Each
Slurm task computes one `Group` of cells, by calling the run's pickled `Job`, and writes them into
the run folder. A group that is `on_host` needs no GPU.
"""

import hashlib
import json
import math
import os
import pickle
import re
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from typing import Any

from ntklab._util.checks import Refusal
from ntklab.config import Placement, Slurm
from ntklab.execution.cache import mend_cache_on_errors
from ntklab.execution.group import Group, Job, compute_group
from ntklab.execution.progress import Progress, Terminated, Unfinished
from ntklab.execution.signals import stopping_on_signals
from ntklab.store.files import write_whole
from ntklab.store.folder import Cell, RunFolder, cell_name, cell_names

JOB_FILE = "slurm/job.pickle"
GRACE = 90.0  # seconds for a file to show on NFS, which caches for 60
PATIENCE = 180.0  # seconds for which squeue may keep failing
FAILED = {"FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL", "DEADLINE"}
ENDED = {*FAILED, "COMPLETED", "PREEMPTED", "REVOKED"}
MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}  # sbatch takes only one of them


def check_slurm() -> None:
    """Refuse to go on where no job could be submitted."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise Refusal("the slurm executor needs submitit; install ntklab's [slurm] extra") from None
    if not shutil.which("sbatch"):
        raise Refusal("executor is slurm, but there is no sbatch here; use a login node")


def _slurm_command(*command: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(command, capture_output=True, text=True)


def largest_job_array() -> int:
    """The cluster's MaxArraySize, or its max_array_tasks if that is lower."""
    shown = _slurm_command("scontrol", "show", "config").stdout if shutil.which("scontrol") else ""
    limits = map(int, re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", shown))
    return max(min(limits, default=1001), 1)


def run_task(group: Group, folder: RunFolder, placement: Placement) -> None:
    """Run one Slurm task. Near its time limit, or preempted, it saves its cells and requeues."""
    job, job_id = pickle.loads((folder.path / JOB_FILE).read_bytes()), os.environ["SLURM_JOB_ID"]
    if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # the last task's own id is the array's too
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}"
    mend_cache_on_errors()
    try:
        with stopping_on_signals(signal.SIGTERM, signal.SIGUSR2):
            compute_group(job, group, folder, placement)
    except Terminated as ending:
        if all(map(folder.read_cell, group.cells)):
            return
        described = _slurm_command("scontrol", "show", "job", job_id).stdout
        was_preempted = re.search(r"PreemptTime=\d", described)
        has_progress = any(folder.state_path(cell).exists() for cell in group.cells)
        if was_preempted or (ending.code == 128 + signal.SIGUSR2 and has_progress):
            _slurm_command("scontrol", "requeue", job_id)
        raise


def _parameters(slurm: Slurm, gpus: int) -> dict[str, Any]:
    """What submitit needs to ask for a task with these settings, and so many GPUs."""
    options = {key.replace("_", "-"): v for key, v in slurm.options.items() if v is not False}
    if not gpus:  # sbatch rejects these in a task without GPUs
        options = {key: value for key, value in options.items() if not key.endswith("-per-gpu")}
    cpus, has_memory = options.pop("cpus-per-task", slurm.cpus), MEMORY_OPTIONS & set(options)
    has_cpus = "cpus-per-gpu" in options
    return {
        **{key: getattr(slurm, key) for key in ("partition", "account", "qos", "constraint")},
        "time": slurm.minutes,
        "mem": None if has_memory else f"{math.ceil(slurm.memory_gb * 1024)}M",
        "cpus_per_task": None if has_cpus else cpus,
        # From Slurm 22.05 to 23.02, srun does not inherit this from sbatch.
        "srun_args": [] if has_cpus else [f"--cpus-per-task={cpus}"],
        "gres": ":".join(filter(None, ["gpu", slurm.gpu_type, str(gpus)])) if gpus else None,
        "signal_delay_s": min(120, 20 * slurm.minutes),
        "additional_parameters": ({} if "no-requeue" in options else {"requeue": True}) | options,
    }


class Queue:
    """The groups that a run still waits for, and its jobs."""

    def __init__(self, folder: RunFolder, groups: list[Group], progress: Progress) -> None:
        self.folder, self.waiting, self.progress = folder, list(groups), progress
        self.logs, self.task_list = folder.path / "slurm", folder.path / "slurm" / "tasks.json"
        self.name = "ntklab-" + hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()[:12]

    def _states(self) -> dict[str, str]:
        """The state of each of this run's tasks that Slurm still remembers, by its id."""
        begun, options = time.monotonic(), ("-h", "-r", "-t", "all", "-n", self.name, "-o", "%i %T")
        while (listing := _slurm_command("squeue", *options)).returncode:
            if (waited := time.monotonic() - begun) > PATIENCE:
                raise Unfinished(f"squeue keeps failing ({listing.stderr.strip()}); any jobs go on")
            time.sleep(min(1 + waited / 2, 30))
        return dict(re.findall(r"^(\S+) (\S+)$", listing.stdout, re.MULTILINE))

    def _collect(self) -> None:
        """Take the groups whose cells are all stored off the waiting list."""
        names = set(os.listdir(self.folder.path / "cells"))  # which also refreshes NFS's view
        still = []
        for group in self.waiting:
            is_listed = all(self.folder.cell_path(cell).name in names for cell in group.cells)
            if is_listed and all(map(self.folder.read_cell, group.cells)):
                self.progress.advance(len(group.cells), group.work)
            else:
                still.append(group)
        self.waiting = still

    def _wait(self, tasks: dict[str, list[Cell]]) -> None:
        """Wait until no job is alive, and the cells of those `tasks` that did not fail can be seen.

        Ctrl-C cancels the jobs. A hang-up or SIGTERM leaves them running.
        """
        pause, states = 1.0, self._states()
        try:
            while self.waiting and set(states.values()) - ENDED:
                time.sleep(pause := min(pause * 1.1, 30))
                states = self._states()
                self._collect()
            due = [cell for task in tasks if states.get(task) not in FAILED for cell in tasks[task]]
            deadline, read = time.monotonic() + GRACE, self.folder.read_cell
            while (due := [cell for cell in due if not read(cell)]) and time.monotonic() < deadline:
                time.sleep(1)
                self._collect()
        except KeyboardInterrupt:
            _slurm_command("scancel", "-n", self.name)
            raise
        self._collect()

    def wait_for_earlier_jobs(self) -> None:
        """Wait for any jobs that an earlier command left in the queue."""
        if not (self.task_list.exists() and shutil.which("squeue")):
            return
        if alive := {task for task, state in self._states().items() if state not in ENDED}:
            self.progress.say(f"Waiting for {len(alive)} Slurm tasks that are still alive.")
            earlier = json.loads(self.task_list.read_text())
            self._wait({task: cells for task, cells in earlier.items() if task in alive})
        self._collect()

    def _submit(self, placement: Placement, at_once: int) -> dict[str, list[Cell]]:
        """Submit as many of the waiting groups as Slurm takes, in arrays that follow one another.

        Returns:
            The cells of each task, by its id.
        """
        import submitit

        size, tasks = largest_job_array(), dict[str, list[Cell]]()
        self.task_list.write_text("{}")
        for on_host in dict.fromkeys(group.on_host for group in self.waiting):
            groups = [group for group in self.waiting if group.on_host == on_host]
            where = replace(placement, device="cpu", devices_per_cell=1) if on_host else placement
            parameters = _parameters(placement.slurm, 0 if on_host else placement.slurm.gpus)
            parameters |= {"job_name": self.name, "array_parallelism": at_once}
            for first in range(0, len(groups), size):
                part, executor = groups[first : first + size], submitit.SlurmExecutor(self.logs)
                executor.update_parameters(**parameters)
                try:
                    with executor.batch():
                        jobs = [executor.submit(run_task, g, self.folder, where) for g in part]
                except submitit.core.utils.FailedJobError as error:
                    if tasks:  # as when a user may queue only so many
                        return tasks
                    raise Refusal(
                        f"Slurm refused the job; check the slurm settings: {error}"
                    ) from None
                tasks |= {job.job_id: group.cells for job, group in zip(jobs, part, strict=True)}
                write_whole(self.task_list, json.dumps(tasks))
                array = jobs[0].job_id.partition("_")[0]
                message = f"Submitted Slurm job {array}, with {len(jobs)} tasks. Logs: {self.logs}"
                self.progress.say(message)
                parameters["additional_parameters"]["dependency"] = f"afterany:{array}"
        return tasks

    def compute(self, job: Job, placement: Placement, at_once: int) -> None:
        """Submit a task for each group that is left, and wait. At most `at_once` run together."""
        import cloudpickle

        self.logs.mkdir(exist_ok=True)
        write_whole(self.folder.path / JOB_FILE, cloudpickle.dumps(job))
        while self.waiting:
            self._wait(tasks := self._submit(placement, at_once))
            tried = {cell_name(cell) for cells in tasks.values() for cell in cells}
            if cells := [c for group in self.waiting for c in group.cells if cell_name(c) in tried]:
                raise Unfinished(
                    f"{len(cells)} cells failed, timed out or were cancelled "
                    f"({cell_names(cells)}); their logs are in {self.logs}"
                )
