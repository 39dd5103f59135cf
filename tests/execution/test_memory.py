import gzip
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import NTKLAB

import ntklab
from ntklab import MLP, CurveConfig, Data, SweepConfig, Training
from ntklab.data.task import TaskSizes
from ntklab.execution import memory
from ntklab.execution.devices import Hardware
from ntklab.studies.sweep import Sweep
from ntklab.training import plan

FASHION = Path("/usr/share/datasets/fashion-mnist")


def peak_of(*arguments):
    """Of a whole command, through a launcher: a child's peak starts from its parent's size."""
    launcher = (
        "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2);"
        "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return 1024 * int(
        subprocess.check_output([sys.executable, "-c", launcher, *NTKLAB, *map(str, arguments)])
    )


@pytest.mark.parametrize(
    ("line", "config", "need", "most"),
    [
        ("sweep --seeds 1 --training.checkpoints 1", SweepConfig(), memory.sweep_peak, 1),
        pytest.param(
            "curve --trials 1 --samples 16 --model.depth 2",
            CurveConfig(model=MLP()),
            memory.curve_peak,
            1.1,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["sweep", "curve"],
)
def test_the_estimate_is_near_the_measured_peak(line, config, need, most, tmp_path, monkeypatch):
    """At this width, one more copy of the weights would exceed the bound."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    line += " --widths 8192 --training.steps 2 --data.dim 8 --data.test 128 --device cpu"
    peak = peak_of(*line.split(), "--out", tmp_path)
    cell = plan.Plan(config.model, replace(config.training, steps=2), 8192, TaskSizes(16, 128, 8))
    cell = replace(cell, is_tested=config.command == "sweep")
    estimate = sum(need(cell, True)[:2])
    assert 0.75 * estimate < peak < most * estimate


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--training.momentum 0.9", "", "--training.optimizer adam"])
def test_a_resumed_cell_takes_no_more_than_a_fresh_one(tmp_path, flags):
    line = f"sweep --seeds 1 --widths 8192 --training.checkpoints 1 --device cpu {flags}".split()
    fresh = peak_of(*line, "--training.steps", 4, "--out", tmp_path / "fresh")
    peak_of(*line, "--training.steps", 2, "--keep-state", "--out", tmp_path / "run")
    resumed = peak_of(*line, "--training.steps", 4, "--out", tmp_path / "run")
    print(f"fresh {fresh / 1e9:.2f} GB, resumed {resumed / 1e9:.2f} GB")
    assert resumed < 1.15 * fresh


@pytest.mark.parametrize(
    ("change", "key"),
    [({"widths": (10**7,)}, "width"), ({"data": Data(train=5 * 10**6)}, "data.train")],
)
def test_what_cannot_fit_is_refused_with_the_largest_that_would(change, key):
    hardware = Hardware("a laptop", 4e9, "cpu", 1)
    with pytest.raises(ValueError, match=f"GB.*largest {key} that would fit") as refusal:
        Sweep(SweepConfig(**change), None, hardware)
    most = int(re.search(r"\d+$", str(refusal.value))[0])
    sized = lambda n: {"widths": (n,)} if key == "width" else {"data": Data(train=n)}  # noqa: E731
    Sweep(SweepConfig(**sized(most)), None, hardware)
    with pytest.raises(ValueError, match="GB"):
        Sweep(SweepConfig(**sized(most + 1)), None, hardware)


def test_the_host_and_the_device_are_each_held_to_their_own_memory():
    long, wide = SweepConfig(training=Training(steps=10**7)), SweepConfig(widths=(32768,))
    Sweep(long, None, Hardware("GPU", 2e9, "gpu", 1, host_memory=64e9))
    Sweep(wide, None, Hardware("GPU", 20e9, "gpu", 1, host_memory=10e9))
    with pytest.raises(ValueError, match="on the host"):
        Sweep(long, None, Hardware("GPU", 80e9, "gpu", 1, host_memory=4e9))
    with pytest.raises(ValueError, match=r"on TPU\. devices_per_cell"):
        Sweep(wide, None, Hardware("TPU", 16e9, "tpu", 1))


@pytest.fixture
def fashion(tmp_path):
    if not FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    arrays = {}
    for ours, theirs in ("train", "train"), ("test", "t10k"):
        images, labels = (
            gzip.decompress((FASHION / f"{theirs}-{kind}-ubyte.gz").read_bytes())
            for kind in ("images-idx3", "labels-idx1")
        )
        arrays[f"x_{ours}"] = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
        arrays[f"y_{ours}"] = np.frombuffer(labels, np.uint8, offset=8)
    np.savez(tmp_path / "fashion.npz", **arrays)
    return tmp_path / "fashion.npz"


@pytest.mark.slow
def test_all_of_fashion_mnist_trains_with_both_twins_in_4_gb(fashion, tmp_path):
    line = "sweep --widths 256 --seeds 1 --training.batch-size 64 --training.steps 100"
    line += " --data.train 60000 --data.classes --data.scaling shared"
    peak = peak_of(*line.split(), "--data.source", fashion, "--out", tmp_path / "run")
    end = ntklab.open_run(tmp_path / "run").isel(step=-1)
    print(f"peak: {peak / 1e9:.2f} GB")
    assert (
        peak < 4e9
        and min(end.test_accuracy, end.linear_test_accuracy, end.limit_test_accuracy) > 0.6
    )


@pytest.mark.slow
def test_at_2000_images_the_streamed_twins_equal_the_dense_ones(fashion, compute, monkeypatch):
    x, y = (np.load(fashion)[name][:2200] for name in ("x_train", "y_train"))
    training = Training(steps=40, batch_size=32, checkpoints=2, dtype="float64")
    config = SweepConfig(
        widths=(32,), seeds=1, training=training, data=Data(train=2000, scaling="shared")
    )
    dense = compute(config, data=(x, y < 5))
    monkeypatch.setattr(plan, "MOST_LIMIT_ENTRIES", 0)
    monkeypatch.setattr(plan, "MOST_TANGENT_ENTRIES", 0)
    xr.testing.assert_allclose(compute(config, data=(x, y < 5)), dense, rtol=1e-6)
