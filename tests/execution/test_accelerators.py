"""What ntklab makes of a GPU or TPU, with stand-ins for JAX's devices and for nvidia-smi."""

import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import ntklab
from ntklab import Refusal, SweepConfig, Training
from ntklab.autodiff import jax_tools
from ntklab.data.sources import population_of
from ntklab.execution import devices
from ntklab.prediction.setting import Prediction
from ntklab.studies.sweep import Sweep
from ntklab.training import setup

GIB = 2**30


def use_only(monkeypatch, platform, count=1, **stats):
    """Make JAX show these accelerators, and no CPU."""
    card = SimpleNamespace(platform=platform, device_kind="card", memory_stats=lambda: stats)

    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return [card] * count

    monkeypatch.setattr(jax, "local_devices", local_devices)


@pytest.fixture
def held(tmp_path, monkeypatch):
    """Of two cards, the first has 79 GiB free, and the second 19."""
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-aa11, 80896'\necho '1, GPU-bb22, 19456'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("visible", "own", "free"),
    [
        ("0,1", {}, 60),  # JAX's share
        ("1,0", {}, 19),  # another process holds the rest
        ("GPU-bb", {}, 19),
        ("1", {"pool_bytes": 60 * GIB, "bytes_in_use": 45 * GIB}, 15),  # this one does
        ("MIG-cc", {}, 60),  # nvidia-smi cannot say
    ],
)
def test_only_free_memory_counts(held, monkeypatch, visible, own, free):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    use_only(monkeypatch, "gpu", bytes_limit=60 * GIB, **own)
    assert devices.find_hardware(SweepConfig(workers=1)).memory == free * GIB


def test_the_refusal_names_jaxs_share_and_a_width_that_fits():
    card = devices.Hardware("GPU", 19 * GIB, "gpu", 1, devices=3)
    with pytest.raises(Refusal, match=r"XLA_CLIENT_MEM_FRACTION.*would fit is \d+$") as refusal:
        Sweep(SweepConfig(widths=(98304,), devices_per_cell=3), None, card)
    Sweep(
        SweepConfig(widths=(int(str(refusal.value).split()[-1]),), devices_per_cell=3), None, card
    )


@pytest.mark.parametrize(
    ("widths", "cards", "nearest"),
    [((65536,), 3, 65535), ((50001,), 4, 50000), ((64, 32768, 49152), 3, 32769)],
)
def test_a_width_that_the_cards_do_not_divide_is_refused(widths, cards, nearest):
    slurm = {"gpus": cards, "memory_gb": 64}
    config = SweepConfig(widths=widths, devices_per_cell=cards, executor="slurm", slurm=slurm)
    with pytest.raises(Refusal, match=f"would hold all of it.*use width {nearest}"):
        Sweep(config, None, devices.find_hardware(config))


def test_the_host_must_hold_the_state_that_it_saves():
    config = SweepConfig(widths=(131072,), devices_per_cell=4, executor="slurm", slurm={"gpus": 4})
    with pytest.raises(Refusal, match=r"69\.\d GB of memory.*on the host.*slurm\.memory_gb"):
        Sweep(config, None, devices.find_hardware(config))


def test_without_the_cpu_backend_what_needs_it_is_refused(monkeypatch, cli):
    use_only(monkeypatch, "gpu")
    assert devices.find_hardware(SweepConfig(workers=1)).platform == "gpu"
    code, _, errors = cli("check")
    assert code == 2 and "JAX_PLATFORMS=cuda,cpu" in errors
    use_only(monkeypatch, "tpu")
    with pytest.raises(Refusal, match="tpu,cpu"):
        devices.find_hardware(SweepConfig())
    with pytest.raises(Refusal, match="tpu,cpu"):
        ntklab.analytic_ntk(ntklab.MLP(), np.eye(2))


def test_float64_on_a_tpu_is_refused(monkeypatch):
    use_only(monkeypatch, "tpu")
    assert jax_tools.current_device().platform == "tpu"
    with (
        pytest.raises(Refusal, match="TPU has no float64"),
        setup.numerics(Training(dtype="float64")),
    ):
        pass


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.slow)])
def test_the_cpu_can_be_split_beside_a_gpu_plugin(tmp_path, device):
    program = f"""
import jax, ntklab
from ntklab.data.sources import population_of
from ntklab.execution import devices
devices.has_gpu_plugin = lambda: True
devices.find_hardware(ntklab.SweepConfig(device="{device}", devices_per_cell=2))
assert len(jax.devices("cpu")) == 2
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def test_a_gpu_simulates_a_predictions_kernel_on_more_examples():
    config = SweepConfig(widths=(8,))
    most = [
        Prediction(
            config,
            population_of(config.data, 0, None),
            (),
            devices.Hardware("", 60 * GIB, kind, 1),
            None,
        )
        .forecasters[np.inf]
        .descent.most_examples
        for kind in ("cpu", "gpu")
    ]
    assert most == [2000, 4000]
