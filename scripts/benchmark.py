"""Time ntklab beside the tool that you would use instead, and check that the two agree.

    python scripts/benchmark.py [sweeps] [kernel] [rate] [memory] [--repeats 3]

On a CPU the peer is neural-tangents 0.6.5 with optax on JAX 0.4.23, which is installed into
.peer/ on first use and needs Python 3.11 or 3.12. Elsewhere, or with --plain, it is plain JAX and
optax in this environment. The contenders take turns, and the median of the repeats is reported.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

# This process and the ones that it times share the GPU, so none may claim all its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

import jax

import ntklab
from ntklab.experiments import memory
from ntklab.model.mlp import count_parameters
from ntklab.runs.devices import environment, find_hardware
from ntklab.training.clock import Clock
from ntklab.training.descent import Descent, cell_key, initial_weights, numerics

HERE = Path(__file__).resolve().parent
PEER_PACKAGES = "jax==0.4.23 jaxlib==0.4.23 numpy<2 scipy<1.13 optax==0.1.9 frozendict"
NET, DATA = ntklab.MLP(depth=2), ntklab.Data(dim=16, train=32, test=128)
WIDTHS, SEEDS = (256, 512, 1024, 2048), 2
SWEEPS = {"A": ntklab.Training(steps=200), "B": ntklab.Training(steps=400, batch_size=1)}


def timed(command: list[str]) -> tuple[float, float]:
    """The wall time of a whole command, and its peak host memory in bytes."""
    # Through a small launcher, because a child's peak starts from its parent's size.
    launcher = (
        "import resource, subprocess, sys, time; begun = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
        "print(time.perf_counter() - begun, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", launcher, *command], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = map(float, done.stdout.split())
    return seconds, peak * (1 if sys.platform == "darwin" else 1024)


def time_ntklab(flags: str) -> tuple[float, float]:
    """`timed` for `ntklab sweep` with these flags."""
    with tempfile.TemporaryDirectory() as out:
        return timed([sys.executable, "-m", "ntklab", "sweep", *flags.split(), "--out", out])


class Peer:
    """Runs benchmarks/peer.py in its own environment."""

    def __init__(self, plain: bool) -> None:
        self.name, self.python = "plain JAX and optax", sys.executable
        os.environ["PEER"] = "jax" if plain else "neural-tangents"
        if not plain:
            home = HERE.parent / ".peer"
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
            cost = timed([self.python, str(HERE / "benchmarks" / "peer.py"), task, *files])
            return dict(np.load(files[1])), *cost


def as_arrays(params: tuple) -> dict[str, np.ndarray]:
    """The weights as the peer reads them."""
    return {f"{k}{i}": v for i, layer in enumerate(params) for k, v in layer._asdict().items()}


def agree(what: str, difference: float, allowed: float) -> None:
    print(f"  {what} differs from the peer's by {difference:.1e}")
    if not difference <= allowed:
        sys.exit(f"That is more than {allowed}: the two did not do the same work.")


def sweeps(peer: Peer, repeats: int) -> None:
    """Whole commands, with ntklab's default probes and plots."""
    task = ntklab.load_task(DATA)
    for name, training in SWEEPS.items():
        print(f"Sweep {name}")
        ours = ntklab.train(NET, task, WIDTHS[0], training)
        size = training.batch_size or DATA.train
        (whole,) = Clock([0, training.steps], DATA.train, size).segments((0, WIDTHS[0], 0))
        in_order = np.tile(np.arange(size), (training.steps, 1))
        job = {key: getattr(task, key).astype("f") for key in ("x", "y", "x_test", "y_test")} | {
            "learning_rate": ours.history.learning_rate.item(),
            "checkpoints": np.geomspace(1, training.steps, 8).round().astype(int),
            "batches": in_order if whole.batches is None else whole.batches[: training.steps],
        }
        theirs, *_ = peer.run("sweep", **job, widths=WIDTHS[:1], seeds=1, **as_arrays(ours.start))
        names = ("test_error", "weight_change", "kernel_drift", "linear_gap")
        for key, value in zip(names, theirs["rows"][0, 0, -1], strict=True):
            # Rounding can switch a ReLU unit, which the last two feel.
            agree(key, abs(ours.history[key][-1].item() / value - 1), 0.02)

        flags = f"--widths {' '.join(map(str, WIDTHS))} --seeds {SEEDS} --data.dim {DATA.dim}"
        flags += f" --data.train {DATA.train} --training.steps {training.steps}"
        flags += f" --training.batch-size {size}"
        turns = [
            (*time_ntklab(flags), *peer.run("sweep", **job, widths=WIDTHS, seeds=SEEDS)[1:])
            for _ in range(repeats)
        ]
        seconds, peak, their_seconds, their_peak = np.median(turns, axis=0)
        ratios = ", ".join(f"{turn[2] / turn[0]:.1f}" for turn in turns)
        print(
            f"  ntklab {seconds:.1f} s, {peak / 1e9:.2f} GB; peer {their_seconds:.1f} s, "
            f"{their_peak / 1e9:.2f} GB: {their_seconds / seconds:.1f} times as fast ({ratios})"
        )


def fastest(function: Callable[[], object], repeats: int) -> float:
    """The shortest of several calls, after one that compiles."""
    seconds = []
    for _ in range(1 + repeats):
        begun = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - begun)
    return min(seconds)


def kernel(peer: Peer, repeats: int) -> None:
    """The empirical NTK, compiled, against the peer's fastest method."""
    for width, points, outputs in (2048, 512, 1), (1024, 128, 10):
        print(f"Empirical NTK at width {width}, {points} points, {outputs} outputs")
        net = ntklab.MLP(depth=2, outputs=outputs)
        params = ntklab.init(net, jax.random.key(0), DATA.dim, width)
        x = np.random.default_rng(0).standard_normal((points, DATA.dim), "f")
        turns = []
        for _ in range(repeats):
            theirs, *_ = peer.run("kernel", x=x, repeats=10, **as_arrays(params))
            seconds = fastest(lambda: ntklab.empirical_ntk(net, params, x), 10)  # noqa: B023
            turns.append((seconds, theirs["seconds"]))
        ours = ntklab.empirical_ntk(net, params, x)
        agree("the kernel", np.linalg.norm(ours - theirs["kernel"]) / np.linalg.norm(ours), 1e-4)
        seconds, their_seconds = np.median(turns, axis=0)
        print(
            f"  ntklab {seconds * 1e3:.1f} ms; peer {their_seconds * 1e3:.1f} ms: "
            f"{their_seconds / seconds:.1f} times as fast"
        )


def rate(peer: Peer, repeats: int) -> None:
    """Training's operations a second, against those of one large matrix product."""
    width, batch, steps, training = 4096, 256, 32, ntklab.Training()
    task = ntklab.load_task(ntklab.Data(dim=DATA.dim, train=batch))
    # Three products a layer, but nothing is propagated back through the first.
    flops = batch * (6 * count_parameters(NET, DATA.dim, width) - 2 * DATA.dim * width)
    with numerics(training):
        start = initial_weights(NET, [cell_key(0)], DATA.dim, width)
        descent = Descent(NET, training, start, task.x, task.y, learning_rate=1e-3)
        matrix, square = start[1].w[0], jax.jit(lambda w: w @ w)
        stretches, turns = descent.run(range(0, 2**20, steps), [(0,)]), []
        next(stretches)
        for _ in range(3 * repeats):
            begun = time.perf_counter()
            next(stretches)
            middle = time.perf_counter()
            for _ in range(6):
                square(matrix).block_until_ready()
            end = time.perf_counter()
            turns.append((steps * flops / (middle - begun), 6 * 2 * width**3 / (end - middle)))
    trained, product = np.median(turns, axis=0) / 1e9
    print(
        f"Training at width {width}, batch {batch}: {trained:.0f} GFLOP/s. A square product: "
        f"{product:.0f} GFLOP/s. Share: {median(a / b for a, b in turns):.0%}"
    )


def peak_memory(peer: Peer, repeats: int) -> None:
    """Peak host memory against the estimate, and its growth with steps and seeds."""
    print("Memory (of the host: on a GPU, the weights are elsewhere)")
    cases = [(16384, 16, 4, 1), (256, 8000, 4, 1), (8192, 4000, 2, 1)]
    cases += [(2048, 32, 200, 1), (2048, 32, 2000, 1), (2048, 32, 200, 10)]
    for width, train, steps, seeds in cases:
        flags = f"--widths {width} --data.train {train} --training.steps {steps} --seeds {seeds}"
        seconds, peak = time_ntklab(flags)
        sizes = memory.Sizes(8, train, 128, width)
        estimate = memory.sweep_bytes(NET, ntklab.Training(steps=steps), sizes)
        print(
            f"  {flags}: {seconds:.0f} s, {peak / 1e9:.2f} GB (estimate {estimate / 1e9:.2f} GB), "
            f"{peak / (4 * count_parameters(NET, 8, width)):.1f} copies of the weights"
        )


def main() -> None:
    parts = {"sweeps": sweeps, "kernel": kernel, "rate": rate, "memory": peak_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="compare with plain JAX and optax")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(parts)}")
    hardware = find_hardware(ntklab.SweepConfig())
    peer = Peer(arguments.plain or hardware.accelerated or sys.version_info >= (3, 13))
    print(environment(hardware), f"\nPeer: {peer.name}")
    for name in arguments.parts or parts:
        parts[name](peer, arguments.repeats)


if __name__ == "__main__":
    main()
