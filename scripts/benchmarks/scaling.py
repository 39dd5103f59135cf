"""The time of the coordinate check, and of the guard in `rescale`, on the example's transformer."""

import sys

import numpy as np
from benchmarks.timing import ROOT, timed

START = f"""
import dataclasses, runpy, tempfile, warnings, ntklab
warnings.simplefilter("ignore")
example = runpy.run_path({str(ROOT / "examples" / "mup.py")!r})
task, build = example["language_task"](), example["Transformer"]
"""
CHECK = "assert ntklab.coordinate_check(build, task.x, 32, outputs=20).holds"
SWEEP = """
keys = {"steps": 3, "learning_rate": 1e-3}
config = example["tuning"].with_values({"widths": (32, 128, 512), "seeds": 4, "training": keys})
with tempfile.TemporaryDirectory() as folder:
    ntklab.sweep(dataclasses.replace(config, grid={}), folder, data=task)
"""
RESCALE = "ntklab.rescale(build, task.x, 256, 32, outputs=20)"
NO_GUARD = """
from ntklab.networks.scaling import rescale
rescale.refuse_unless_it_scales = lambda *given: None
"""


def report(repeats, baseline):
    """Each in a new process. The sweep has the check's widths, steps and seeds."""
    jobs = {
        "coordinate_check": (CHECK, ROOT),
        "a sweep of three steps": (SWEEP, baseline or ROOT),
        "rescale": (RESCALE, ROOT),
        "rescale without its guard": (NO_GUARD + RESCALE, ROOT),
    }
    turns = [
        [timed([sys.executable, "-c", START + code], cwd=place)[0] for code, place in jobs.values()]
        for _ in range(repeats)
    ]
    for name, seconds in zip(jobs, np.transpose(turns), strict=True):
        print(f"{name}: {np.median(seconds):.1f} s ({seconds.min():.1f} to {seconds.max():.1f})")
