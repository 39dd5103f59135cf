"""Helper processes end with their command, and share the machine as they should."""

import os
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
from helpers import NTKLAB, stored_step, wait_for
from threadpoolctl import threadpool_info, threadpool_limits

from ntklab._util import machine
from ntklab.execution import executors, processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and signals")


def are_gone(helpers):
    """Whether these processes end within ten seconds. Any that do not are then ended."""

    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while (alive := list(filter(is_alive, helpers))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in alive:
        process.kill()
    return not alive


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_killed_command_leaves_no_process(tmp_path, workers):
    line = "sweep --widths 64 --seeds 2 --training.steps 10000000 --save-every 0 --device cpu"
    command = subprocess.Popen([*NTKLAB, *line.split(), f"--workers={workers}", "--out", tmp_path])
    try:
        wait_for(lambda: stored_step(tmp_path), command)
        helpers = psutil.Process(command.pid).children(recursive=True)
    finally:
        command.kill()
    assert len(helpers) >= workers and are_gone(helpers)


@pytest.mark.parametrize(
    "call",
    [
        "from ntklab.execution.processes import in_new_process as f; f({}, work)",
        "from ntklab.cli.finisher import finisher as f\nwith f(int, work) as run: run()",
    ],
    ids=["in_new_process", "finisher"],
)
def test_helpers_at_work_end_with_a_terminated_command(tmp_path, call):
    work = "import time\ndef work(): open('begun', 'w').close(); time.sleep(100)\n"
    command = subprocess.Popen([sys.executable, "-c", work + call], cwd=tmp_path)
    wait_for((tmp_path / "begun").exists, command)
    helpers = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(signal.SIGTERM)
    assert helpers and are_gone(helpers)


def test_a_worker_that_grows_is_not_restarted():
    def grow():
        sys.kept = np.ones(50_000_000)
        time.sleep(1.1)  # loky looks once a second

    with processes.new_worker({}) as worker, warnings.catch_warnings(action="error"):
        first = worker.submit(os.getpid).result()
        worker.submit(grow).result()
        assert worker.submit(os.getpid).result() == first


@pytest.mark.parametrize(("given", "cores", "expected"), [(1, 128, 1), (4, 4, 2), (4, 1, 1)])
def test_blas_gets_half_of_the_jobs_cores_or_the_users_fewer(monkeypatch, given, cores, expected):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    with threadpool_limits(given, "blas"), executors.sharing_blas():
        counts = {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}
    assert counts == {expected}


def test_a_limit_for_each_process_is_not_divided_among_the_workers(monkeypatch):
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (10**8, 10**8))
    assert machine.host_memory(1) == machine.host_memory(4) == 1e8
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (-1, -1))
    assert machine.host_memory(1) == 4 * machine.host_memory(4)
