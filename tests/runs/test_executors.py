import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from helpers import assert_same_results

from ntklab import CurveConfig, Slurm, SweepConfig, Training
from ntklab.experiments.machine_check import compare_with_cpu
from ntklab.runs.devices import Hardware
from ntklab.runs.executors import worker_environments
from ntklab.runs.progress import Unfinished

SMALL = SweepConfig(widths=(8, 16), seeds=2, training=Training(steps=20), device="cpu")
HAS_ACCELERATOR = jax.default_backend() != "cpu"


@pytest.mark.parametrize(
    "config", [SMALL, CurveConfig(samples=(12,), trials=2, widths=(16,), device="cpu")]
)
def test_two_workers_equal_the_serial_run(compute, config):
    assert_same_results(compute(replace(config, workers=2)), compute(config))


def test_each_worker_sees_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")
    found = worker_environments(Hardware("GPU", 1e9, accelerated=True, workers=2))
    assert found == [{"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "5"}]


@pytest.mark.skipif(not HAS_ACCELERATOR, reason="needs a GPU or TPU")
def test_the_accelerator_agrees_with_the_cpu():
    assert max(compare_with_cpu("auto").values()) <= 1


@pytest.mark.skipif(HAS_ACCELERATOR, reason="needs a machine without a GPU")
def test_without_a_gpu(cli, tmp_path):
    code, _, errors = cli("sweep", "--device", "gpu", "--out", tmp_path / "run")
    assert code == 2 and "no GPU" in errors and not (tmp_path / "run").exists()
    code, output, _ = cli("check")
    assert code == 0 and "no GPU or TPU" in output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch):
    """A one-node Slurm on loopback, with daemons of its own."""
    if not all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])) or os.geteuid():
        pytest.skip("needs Slurm and munge, and root to start their daemons")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        (home / "key").touch(0o600)
        (home / "key").write_bytes(os.urandom(1024))
        settings = f"""
            ClusterName=test
            SlurmctldHost=localhost(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmdPort={free_port()}
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            SlurmUser=root
            AuthInfo=socket={home}/munge.sock
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MpiDefault=none
            SelectType=select/cons_tres
            SlurmdParameters=config_overrides
            StateSaveLocation={home}/state
            SlurmdSpoolDir={home}/spool
            SlurmctldPidFile={home}/slurmctld.pid
            SlurmdPidFile={home}/slurmd.pid
            NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
            PartitionName=main Nodes=ALL Default=YES State=UP
        """
        (home / "slurm.conf").write_text("\n".join(map(str.strip, settings.splitlines())))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        munge = f"munged -F -f --key-file={home}/key --socket={home}/munge.sock"
        munge += f" --pid-file={home}/munge.pid --seed-file={home}/munge.seed"
        for name in "state", "spool":
            (home / name).mkdir()
        for command in munge, "slurmctld -D", "slurmd -D -N localhost":
            daemon = stack.enter_context(subprocess.Popen(command.split(), cwd=home))
            stack.callback(daemon.terminate)
            time.sleep(1)
        for _ in range(60):
            if "idle" in subprocess.run(["sinfo"], capture_output=True, text=True).stdout:
                break
            time.sleep(0.5)
        yield


def test_slurm_equals_the_serial_run_and_failed_cells_are_picked_up(
    cluster, compute, tmp_path, monkeypatch
):
    on_slurm = replace(
        SMALL, executor="slurm", slurm=Slurm(partition="main", minutes=5, memory_gb=1.5)
    )
    with pytest.raises(ValueError, match="Slurm refused"):
        compute(replace(on_slurm, slurm=Slurm(partition="none")))
    with monkeypatch.context() as broken, pytest.raises(Unfinished, match="1 cells failed"):
        broken.setenv("PYTHONHOME", "/nonexistent")  # the task dies without a word
        compute(replace(on_slurm, widths=(8,), seeds=1), tmp_path / "on slurm")
    assert_same_results(compute(on_slurm, tmp_path / "on slurm"), compute(SMALL))
