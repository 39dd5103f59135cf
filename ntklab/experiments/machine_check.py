"""Does this machine's accelerator give the numbers that its CPU gives?"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from ntklab.experiments import driver
from ntklab.experiments.config import SweepConfig
from ntklab.experiments.sweep import Sweep
from ntklab.model.mlp import MLP
from ntklab.runs.options import Device
from ntklab.runs.progress import Progress
from ntklab.training.options import Training

# Smooth, because rounding can flip a ReLU unit. The wider width also holds updates back.
CONFIG = SweepConfig(
    widths=(64, 512), seeds=2, model=MLP(activation="erf"), training=Training(steps=50), workers=1
)
# float32 rounding stays well inside this, and products at reduced precision do not.
RELATIVE, ABSOLUTE = 1e-4, 5e-6


def compare_with_cpu(device: Device, config: SweepConfig = CONFIG) -> dict[str, float]:
    """Each variable's largest difference between the devices, where 1 is the most allowed."""
    with tempfile.TemporaryDirectory() as folder:
        there = driver.run(
            Sweep, replace(config, device=device), Path(folder, "a"), None, Progress()
        )
        here = driver.run(Sweep, replace(CONFIG, device="cpu"), Path(folder, "b"), None, Progress())
    return {
        str(name): float(
            np.max(abs(there[name].values - v.values) / (ABSOLUTE + RELATIVE * abs(v.values)))
        )
        for name, v in here.data_vars.items()
        if v.dtype.kind == "f"
    }
