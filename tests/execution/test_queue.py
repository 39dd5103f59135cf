"""Slurm's commands replaced by scripts, for the faults that a healthy cluster does not show."""

import os
import re
import signal
import threading
from dataclasses import replace

import cloudpickle
import pytest

import ntklab
from ntklab import CurveConfig, Progress, Slurm, SweepConfig, Unfinished
from ntklab.execution import signals, slurm
from ntklab.execution.group import Group
from ntklab.execution.progress import Terminated
from ntklab.store.folder import RunFolder

CELL = {"width": 8, "seed": 0}


@pytest.fixture
def script(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def write(name, body):
        (folder / name).write_text(f"#!/bin/sh\ncd {tmp_path}\n{body}\n")
        (folder / name).chmod(0o755)

    write("sbatch", 'cat "$1" >> submitted; echo "Submitted batch job $(wc -l < submitted)"')
    for name in "srun", "scontrol", "squeue", "scancel":
        write(name, "")
    monkeypatch.setattr(slurm, "GRACE", 0)
    return write


def test_options_reach_sbatch_and_kernel_cells_ask_for_no_gpu(script, compute, tmp_path):
    options = {"exclusive": True, "mail_user": "a b", "mem-per-gpu": "40G"}
    wanted = Slurm(gpus=1, cpus=6, qos="long", constraint="a100|h100", options=options)
    with pytest.raises(Unfinished, match="2 cells failed"):
        compute(CurveConfig(samples=(10,), trials=1, widths=(8,), executor="slurm", slurm=wanted))
    _, networks, kernel = (tmp_path / "submitted").read_text().split("#!/bin/bash")
    for option in "qos=long", "constraint='a100|h100'", "exclusive", "mail-user='a b'", "requeue":
        assert f"#SBATCH --{option}\n" in networks
    assert "--gres=gpu:1" in networks and "gres" not in kernel
    assert re.findall(r"--mem\S*", networks) == ["--mem-per-gpu=40G"]
    assert re.findall(r"--mem\S*", kernel) == ["--mem=8192M"]
    assert re.search(r"^srun .*--cpus-per-task=6 ", networks, re.MULTILINE)


def test_a_task_that_asked_for_a_gpu_does_not_fall_back_to_the_cpu(script, compute, monkeypatch):
    placements = []
    monkeypatch.setattr(
        slurm.Queue, "compute", lambda self, job, where, _: placements.append(where) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        compute(SweepConfig(executor="slurm", slurm=Slurm(gpus=1)))
    assert placements[0].device == "gpu"


def test_a_failing_squeue_is_not_retried_for_ever(script, compute, monkeypatch):
    script("squeue", "echo no controller >&2; exit 1")
    monkeypatch.setattr(slurm, "PATIENCE", 0.5)
    with pytest.raises(Unfinished, match=r"squeue keeps failing \(no controller"):
        compute(SweepConfig(widths=(8,), seeds=1, executor="slurm"))


def test_a_cell_that_shows_late_has_not_failed(script, tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "run")
    (folder.path / "cells").mkdir(parents=True)
    monkeypatch.setattr(slurm, "GRACE", 60)
    queue = slurm.Queue(folder, [Group([CELL], 1, 1)], Progress())
    threading.Timer(2, folder.write_cell, (CELL, {"x": ((), 1)})).start()
    queue.compute(None, SweepConfig(), 1)
    assert not queue.waiting


class Interrupted:
    def __init__(self, number):
        self.number = number

    def compute(self, cells, saver):
        signals.RECEIVED.append(self.number)
        assert saver.is_due(finished=False)
        saver.save([{"step": 5}])


@pytest.mark.parametrize(
    ("number", "shown", "requeued"),
    [
        (signal.SIGTERM, "PreemptTime=2026-01-01T10:00:00", True),
        (signal.SIGTERM, "PreemptTime=None", False),  # as after scancel
        (signal.SIGUSR2, "", True),
    ],
)
def test_a_preempted_task_stores_its_cell_and_is_requeued(
    script, tmp_path, monkeypatch, number, shown, requeued
):
    script("scontrol", f'echo "$@" >> asked; echo {shown}')
    folder = RunFolder(tmp_path / "run")
    (folder.path / "slurm").mkdir(parents=True)
    (folder.path / slurm.JOB_FILE).write_bytes(cloudpickle.dumps(Interrupted(number)))
    for name, value in {"JOB_ID": "9", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "2"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(Terminated):
        slurm.run_task(Group([CELL], 1, 1), folder, replace(ntklab.SweepConfig(), device="cpu"))
    assert folder.read_state(CELL)["step"] == 5
    assert ("requeue 7_2" in (tmp_path / "asked").read_text()) == requeued
