import errno
import fcntl
import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import NTKLAB, assert_same_results

from ntklab import CurveConfig, NTKLabWarning, SweepConfig, Training, open_run
from ntklab._util import machine
from ntklab.execution import devices
from ntklab.execution.devices import Hardware
from ntklab.execution.executors import worker_environments
from ntklab.execution.progress import Unfinished
from ntklab.studies import machine_check
from ntklab.studies.machine_check import compare_with_cpu
from ntklab.studies.sweep import Sweep

SMALL = SweepConfig(widths=(8, 16), seeds=2, training=Training(steps=20), device="cpu")
HAS_ACCELERATOR = jax.default_backend() != "cpu"


@pytest.mark.parametrize(
    "config",
    [
        SMALL,
        pytest.param(
            CurveConfig(samples=(12,), trials=2, widths=(16,), device="cpu"), marks=pytest.mark.slow
        ),
    ],
)
def test_two_workers_equal_the_serial_run(compute, config):
    assert_same_results(compute(replace(config, workers=2)), compute(config))


def test_each_worker_sees_one_of_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")
    found = worker_environments(Hardware("GPU", 1e9, platform="gpu", workers=2))
    assert found == [{"CUDA_VISIBLE_DEVICES": "3"}, {"CUDA_VISIBLE_DEVICES": "5"}]


@pytest.mark.skipif(not HAS_ACCELERATOR, reason="needs a GPU or TPU")
def test_the_accelerator_agrees_with_the_cpu():
    assert max(each.share for each in compare_with_cpu("auto")) <= 1


@pytest.mark.skipif(HAS_ACCELERATOR, reason="needs a machine without a GPU")
def test_without_a_gpu(cli, tmp_path):
    code, _, errors = cli("sweep", "--device", "gpu", "--out", tmp_path / "run")
    assert code == 2 and "no GPU" in errors and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_check_compares_and_times(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(machine_check, "speeds", partial(machine_check.speeds, width=64))
    code, output, _ = cli("check", "--out", tmp_path)
    assert code == 0 and "agrees with the CPU" in output and "A step at width 64" in output
    table = (tmp_path / "check.md").read_text("utf-8")
    assert "8 points, summed in float64" in table and table in output
    assert all(f"| {work} |" in table for work in machine_check.TRIALS)


def test_check_fails_a_reduced_precision_and_a_nan_but_not_noise():
    expected = {"a": np.array([1.0, np.nan]), "b": np.ones(1), "c": np.ones(1), "d": np.ones(1)}
    found = {"a": [1 + 1e-6, np.nan], "b": [1.001], "c": [np.nan], "d": [1.01]}
    shares = machine_check.shares_of_tolerance(
        {name: np.array(values) for name, values in found.items()}, expected | {"d_se": 0.02}
    )
    assert [share <= 1 for share in shares.values()] == [True, False, False, True]


def test_workers_get_as_many_gpus_as_a_cell_needs(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    found = worker_environments(Hardware("GPU", 1e9, "gpu", workers=2, devices=2))
    assert [each["CUDA_VISIBLE_DEVICES"] for each in found] == ["0,1", "2,3"]


def test_each_cell_records_its_device(compute):
    assert json.loads(compute(SMALL).attrs["devices"]) == {"cpu": 4}


@pytest.mark.slow
def test_with_workers_the_parent_never_starts_jax(tmp_path):
    program = """
import jax, ntklab
from ntklab.plots import save
save.plots_of = lambda run: {}
from ntklab.execution import devices
devices.has_gpu_plugin = lambda: True
ntklab.sweep(ntklab.SweepConfig(widths=(8,), seeds=2, workers=2, training={"steps": 1}), "run")
jax.config.update("jax_num_cpu_devices", 3)  # which JAX refuses once it has started
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_gpus_own_error_is_shown(monkeypatch):
    def broken(backend=None):
        raise RuntimeError("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH")

    monkeypatch.setattr(jax, "local_devices", broken)
    for kind in "gpu", "auto":
        with pytest.raises(ValueError, match="DRIVER_MISMATCH"):
            devices.find_devices(kind)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job_7/step_0", "slurm/job_7/memory.max"),
        ("4:memory:/slurm/job_7", "memory/slurm/job_7/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_the_jobs_own_cgroup_counts(tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(line + "\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456789\n")
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    assert machine.host_memory() == 123456789


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("RESOURCE_EXHAUSTED: 17 GB", Unfinished),
        ("INTERNAL: illegal memory access", jax.errors.JaxRuntimeError),
    ],
)
def test_only_exhaustion_counts_as_out_of_memory(compute, monkeypatch, message, kind):
    def fail(*arguments):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(Sweep, "compute", fail)
    with pytest.raises(kind):
        compute(SMALL)


def test_a_file_system_without_locks_is_named(compute, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(NTKLabWarning, match="has no locks.*Lustre"):
        assert compute(SMALL).finished.all()


def test_reduced_precision_is_warned_of(compute):
    with pytest.warns(NTKLabWarning, match="TF32.*linear_gap"):
        compute(
            replace(SMALL, widths=(8,), seeds=1, training=Training(steps=1, precision="default"))
        )


def test_a_sharded_sweep_from_the_command_line_equals_the_plain_one(compute, tmp_path):
    line = "sweep --widths 16 --seeds 1 --training.steps 20 --device cpu --devices-per-cell 4 --out"
    subprocess.run([*NTKLAB, *line.split(), tmp_path / "four"], check=True)
    plain = compute(replace(SMALL, widths=(16,), seeds=1))
    xr.testing.assert_allclose(open_run(tmp_path / "four"), plain, rtol=1e-3, atol=1e-6)
