"""With a real Slurm. test_queue.py has what a healthy one-node cluster cannot show."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import NTKLAB, RESIDUAL, assert_same_results, stamps, stored_step, wait_for

import ntklab
from ntklab import Slurm, SweepConfig, Training, Unfinished

SMALL = SweepConfig(widths=(8,), seeds=2, training=Training(steps=20), device="cpu")
FLAGS = "sweep --executor slurm --slurm.memory-gb 1.5 --widths 8"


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
            AuthInfo=socket={home}/munge.sock,cred_expire=5
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            MaxArraySize=3
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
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


def test_a_grid_beyond_the_largest_job_array_survives_a_hang_up(cluster, compute, cli, tmp_path):
    (tmp_path / "own.py").write_text(RESIDUAL)
    out, source = tmp_path / "on slurm", f"{tmp_path}/own.py:build"
    own = "--seeds 2 --training.steps 20 --data.source digits --training.loss cross_entropy"
    line = [
        *FLAGS.split(),
        *own.split(),
        "--model.source",
        source,
        "--grid",
        "model.options.power=0.5,1",
        "--out",
        out,
    ]
    command = ["env", "--default-signal=HUP", *NTKLAB, *line]  # the tests may run under nohup
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        submitted = (said for said in process.stdout if said.startswith("Submitted"))
        assert "3 tasks" in next(submitted) and "1 tasks" in next(submitted)
        process.send_signal(signal.SIGHUP)
    code, output, _ = cli(*line)
    assert code == 0 and "still alive" in output and "Submitted" not in output
    assert len(list(out.glob("slurm/*_result.pkl"))) <= 4 == len(stamps(out))
    run = ntklab.open_run(out)
    assert "--executor slurm --slurm.memory-gb 1.5" in run.attrs["command"]
    assert_same_results(run, compute(SweepConfig.from_run(out)))


@pytest.mark.slow
def test_failed_tasks_are_named_and_picked_up(cluster, compute, tmp_path, monkeypatch):
    on_slurm = replace(
        SMALL, executor="slurm", slurm=Slurm(partition="main", minutes=5, memory_gb=1.5)
    )
    with pytest.raises(ValueError, match="Slurm refused"):
        compute(replace(on_slurm, slurm=Slurm(partition="none")))
    with monkeypatch.context() as broken, pytest.raises(Unfinished, match="1 cells failed"):
        broken.setenv("PYTHONHOME", "/nonexistent")  # the task dies without a word
        compute(replace(on_slurm, seeds=1), tmp_path / "on slurm")
    assert_same_results(compute(on_slurm, tmp_path / "on slurm"), compute(SMALL))


@pytest.mark.slow
def test_a_task_that_is_warned_is_requeued_and_goes_on(cluster, compute, tmp_path):
    out, steps = tmp_path / "run", 1_500_000
    line = [
        *FLAGS.split(),
        "--seeds",
        "1",
        "--training.steps",
        str(steps),
        "--save-every",
        "2",
        "--out",
        out,
    ]
    with subprocess.Popen([*NTKLAB, *line]) as process:
        wait_for(lambda: stored_step(out), process)
        subprocess.run(["scancel", "--signal", "USR2", "--user", "root"], check=True)
        wait_for(lambda: "PENDING" in subprocess.check_output(["squeue", "-o", "%T"], text=True))
        reached, later = stored_step(out), []
        subprocess.run(["scontrol", "update", "JobId=1", "StartTime=now"], check=True)
        while process.poll() is None:
            later.append(stored_step(out))
            time.sleep(0.2)
    assert process.returncode == 0 and 0 < reached == min(filter(None, later)) < steps
    assert_same_results(ntklab.open_run(out), compute(SweepConfig.from_run(out)))
