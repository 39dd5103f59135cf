"""Timing a call, a whole command, and the peer."""

import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path

import jax
import matplotlib
import numpy as np

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PEER_PACKAGES = "jax==0.4.23 jaxlib==0.4.23 numpy<2 scipy<1.13 optax==0.1.9 frozendict"


def timed(command: list[str], **options) -> tuple[float, float]:
    """The wall time of a whole command, and its peak host memory in bytes."""
    # Through a small launcher, because a child's peak starts from its parent's size.
    launcher = (
        "import resource, subprocess, sys, time; begun = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
        "print(time.perf_counter() - begun, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", launcher, *command], capture_output=True, text=True, **options
    )
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


def time_ntklab(line: str, checkout: Path = ROOT, warm: bool = False) -> list[tuple[float, float]]:
    """`timed` for a command of this checkout: with an empty cache, and then perhaps a warm one."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ntklab", *line.split(), "--out"]
        own = os.environ | {"XDG_CACHE_HOME": folder, "MPLCONFIGDIR": matplotlib.get_cachedir()}
        own.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        return [timed([*command, f"{folder}/{n}"], cwd=checkout, env=own) for n in range(1 + warm)]


class Peer:
    """Runs benchmarks/peer.py in its own environment."""

    def __init__(self, plain: bool) -> None:
        self.is_plain = plain
        self.name, self.python = "plain JAX and optax", sys.executable
        os.environ["PEER"] = "jax" if plain else "neural-tangents"
        if not plain:
            home = ROOT / ".peer"
            self.name, self.python = "neural-tangents 0.6.5", str(home / "bin" / "python")
            if not (home / "ready").exists():
                venv.create(home, with_pip=True)
                pip = [self.python, "-m", "pip", "install", "-q"]
                subprocess.run([*pip, *PEER_PACKAGES.split()], check=True)
                subprocess.run([*pip, "--no-deps", "neural-tangents==0.6.5"], check=True)
                (home / "ready").touch()

    def run(self, task: str, **job: object) -> tuple[dict[str, np.ndarray], float, float]:
        """The result, the wall time and the peak memory."""
        with tempfile.TemporaryDirectory() as folder:
            files = [f"{folder}/job.npz", f"{folder}/result.npz"]
            np.savez(files[0], **job)
            cost = timed([self.python, str(HERE / "peer.py"), task, *files])
            return dict(np.load(files[1])), *cost


def fastest(function: Callable[[], object], repeats: int) -> float:
    """The shortest of several calls, after one that compiles."""
    seconds = []
    for _ in range(1 + repeats):
        begun = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - begun)
    return min(seconds)
