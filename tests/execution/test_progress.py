"""A long cell stores its progress, and goes on from it."""

import signal
import subprocess
from dataclasses import replace

import pytest
from helpers import NTKLAB, assert_same_results, stored_step, wait_for

import ntklab
from ntklab import SweepConfig, Training
from ntklab.training.descent import Descent

TRAINING = Training(steps=100_000, batch_size=4, momentum=0.5, learning_rate=1e-5)
LONG = SweepConfig(widths=(8,), seeds=1, training=TRAINING, grid={"base_seed": [0, 1]})
FLAGS = (
    "sweep --widths 8 --seeds 1 --training.steps 100000 --training.batch-size 4 "
    "--training.momentum 0.5 --training.learning-rate 1e-5 --grid base_seed=0,1"
)


@pytest.mark.slow
def test_a_grid_that_is_killed_again_and_again_ends_with_the_same_numbers(
    compute, tmp_path, monkeypatch
):
    out, restore, restored = tmp_path / "run", Descent.restore, []
    for step in 1, 20_000:
        with subprocess.Popen(
            [*NTKLAB, *FLAGS.split(), "--save-every", "0", "--out", out]
        ) as process:
            wait_for(lambda step=step: stored_step(out) >= step, process)
            process.kill()
    last = stored_step(out)
    monkeypatch.setattr(
        Descent, "restore", lambda *given: (restored.append(given[1]), restore(*given))
    )
    assert_same_results(compute(LONG, out), compute(LONG))
    assert last in restored and not list(out.glob("state/*=*"))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_stores_the_cells_in_progress(tmp_path, workers):
    out, line = tmp_path / "run", FLAGS.replace("100000", "20000000").split()
    (tmp_path / "probe.py").write_text(
        "def touch(now):\n    open(f'{now.step}.seen', 'w')\n    return 0"
    )
    own = [
        "--training.probes",
        "probe.py:touch",
        "--workers",
        str(workers),
        "--device",
        "cpu",
        "--out",
        out,
    ]
    with subprocess.Popen(
        [*NTKLAB, *line, *own], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_for((tmp_path / "1.seen").exists, process)
        process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=120)[1]
    assert process.returncode == 143 and "same command again" in errors and stored_step(out) >= 1
    with pytest.raises(ValueError, match="different config"):  # the state is not lost to a slip
        ntklab.sweep(replace(LONG, base_seed=1), out)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_ends_a_command_that_is_inside_one_long_call(tmp_path, workers):
    """Like a compilation, this call of OpenSSL gives Python no chance to handle a signal."""
    (tmp_path / "probe.py").write_text(
        "import hashlib\ndef stall(now):\n    open('begun', 'w')\n"
        "    return len(hashlib.pbkdf2_hmac('sha512', b'a', b'b', 2**31 - 1))"
    )
    flags = f"sweep --widths 8 --training.probes probe.py:stall --workers {workers} --out run"
    command = [*NTKLAB, *flags.split(), "--device", "cpu"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for((tmp_path / "begun").exists, process)
            process.send_signal(signal.SIGTERM)
            errors = process.communicate(timeout=120)[1]  # the call would take half an hour
        finally:
            process.kill()
    assert process.returncode == 143 and "same command again" in errors
