"""What sweeps really take on a GPU, beside their estimates."""

import tempfile
from dataclasses import replace
from pathlib import Path

import jax

import ntklab
from ntklab._util.machine import gigabytes
from ntklab.execution import memory
from ntklab.execution.devices import find_hardware
from ntklab.execution.processes import in_new_process
from ntklab.training.plan import Plan

BRIEF = {"steps": 8, "checkpoints": 2}


def cases():
    """Yield (name, config, width). A width of None is the widest that ntklab accepts."""
    example = ntklab.SweepConfig.from_toml(Path(__file__).parents[1] / "gpu_sweep.toml")
    yield "The default sweep", ntklab.SweepConfig(training=BRIEF), 32_768
    yield "gpu_sweep.toml", replace(example, training=replace(example.training, **BRIEF)), 32_768
    yield "The default sweep", ntklab.SweepConfig(training=BRIEF), None
    adam = BRIEF | {"optimizer": "adam", "learning_rate": 1e-4, "batch_size": 8}
    yield "Adam at depth 3", ntklab.SweepConfig(model={"depth": 3}, training=adam), None


def measure(config, width):
    """Run one cell. Return its width, its peak, its estimate, and the bytes that JAX may take."""
    config = replace(config, seeds=1, workers=1)
    hardware, sizes = find_hardware(config), ntklab.load_task(config.data).sizes

    def estimate(width):
        return memory.sweep_peak(Plan(config.model, config.training, width, sizes), is_sphere=True)

    width = width or next(w for w in range(2**17, 0, -256) if estimate(w).fits(hardware))
    with tempfile.TemporaryDirectory() as folder:
        ntklab.sweep(replace(config, widths=(width,)), out=folder)
    peak = jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]
    return width, peak, estimate(width).on(hardware), hardware.memory


def report():
    """Print each case, measured in a new process that takes JAX's usual share of the card."""
    for name, config, width in cases():
        width, *sizes = in_new_process(
            {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, measure, config, width
        )
        peak, estimate, share = map(gigabytes, sizes)
        print(f"{name}, width {width:,}: {peak}; estimate {estimate}, of {share}", flush=True)
