"""Time ntklab beside the tool that you would use instead, and check that the two agree.

    python scripts/benchmark.py [PART ...] [--repeats 3] [--baseline CHECKOUT]

On a CPU the peer is neural-tangents 0.6.5 with optax on JAX 0.4.23, which is installed into
.peer/ on first use and needs Python 3.11 or 3.12. Elsewhere, or with --plain, it is plain JAX and
optax in this environment. The contenders take turns, and the median of the repeats is reported,
with their range.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

# This process and the ones that it times share the GPU, so none may claim all its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import pandas as pd
from benchmarks import example_steps, gpu_memory, models, scaling, tuning
from benchmarks.timing import HERE, ROOT, Peer, fastest, time_ntklab, timed

import ntklab
from ntklab.data.sources import read_examples
from ntklab.data.task import TaskSizes
from ntklab.execution import memory
from ntklab.execution.devices import environment, find_hardware
from ntklab.training.clock import Clock
from ntklab.training.plan import Plan

NET, DATA, SEEDS = ntklab.MLP(depth=2), ntklab.Data(dim=16, train=32, test=128), 2
WIDTHS = 240, 480, 960, 1920  # the peer is unusually slow at powers of two
ACCELERATOR_WIDTHS = 1920, 3840, 7680, 15360
FIGURES = (
    "polynomial_fits u_curve parameters_and_data deep_double_descent double_descent "
    "weight_matrices training_loss weight_change lazy_and_mup solution_manifold linearization "
    "spherical_harmonics spectrum_by_depth mode_errors large_d_stages"
)


def as_arrays(params):
    """The weights as the peer reads them."""
    return {f"{k}{i}": v for i, layer in enumerate(params) for k, v in layer._asdict().items()}


def agree(what, difference, allowed):
    if not difference <= allowed:
        sys.exit(f"{what} differs from the peer's by {difference:.1e}: the work was not the same.")


def cost(turns):
    (seconds, peak), every = np.median(turns, axis=0), np.transpose(turns)[0]
    return f"{seconds:.1f} s ({every.min():.1f} to {every.max():.1f}), {peak / 1e9:.2f} GB"


def product_rate():
    """The operations a second in a large matrix product in float32, as of now."""
    size = 2048 if jax.default_backend() == "cpu" else 16384
    square, matrix = jax.jit(lambda w: w @ w), jax.numpy.ones((size, size))
    with jax.default_matmul_precision("highest"):
        return 2 * size**3 / fastest(partial(square, matrix), 10)


def one_sweep(peer, options, steps, batch, widths=None, model=None):
    """Whole commands, with ntklab's default probes and theory, and with and without its plots."""
    widths = widths or (WIDTHS if jax.default_backend() == "cpu" else ACCELERATOR_WIDTHS)
    task, training = ntklab.load_task(DATA), ntklab.Training(steps=steps, batch_size=batch)
    net = ntklab.Model(getattr(models, model)) if model else NET
    ours, batches = ntklab.train(net, task, WIDTHS[0], training), []
    for segment in Clock(training, DATA.train, [(0, WIDTHS[0], 0)]).segments():
        whole = np.tile(np.arange(batch), (segment.steps, 1))
        batches.append(whole if segment.batches is None else segment.batches[0, : segment.steps])
    job = {key: getattr(task, key).astype("f") for key in ("x", "y", "x_test", "y_test")}
    job["learning_rate"], job["batches"] = (
        ours.history.learning_rate.item(),
        np.concatenate(batches),
    )
    job["checkpoints"] = np.geomspace(1, steps, 8).round().astype(int)
    flags = f"--seeds {SEEDS} --data.dim {DATA.dim} --data.train {DATA.train}"
    flags += f" --training.steps {steps} --training.batch-size {batch}"
    if model:
        job["model"], flags = [model], f"{flags} --model.source {HERE}/models.py:{model}"
    elif steps <= 400:  # later, rounding has switched too many ReLU units
        theirs, *_ = peer.run("sweep", **job, widths=WIDTHS[:1], seeds=1, **as_arrays(ours.start))
        names = ("test_error", "weight_change", "kernel_drift", "linear_gap")
        for key, value in zip(names, theirs["rows"][0, 0, -1], strict=True):
            agree(key, abs(ours.history[key][-1].item() / value - 1), 0.02)
    line, turns, rates = f"sweep --widths {' '.join(map(str, widths))} {flags}", [], []
    starts = ["cold", "warm"] if steps <= 400 and not model else ["cold"]
    for _ in range(options.repeats):
        own = [
            t
            for plots in ("", " --no-plots")
            for t in time_ntklab(line + plots, warm=len(starts) > 1)
        ]
        earlier = time_ntklab(line, options.baseline) if options.baseline and not model else []
        turns.append([peer.run("sweep", **job, widths=widths, seeds=SEEDS)[1:], *own, *earlier])
        rates.append(product_rate())
    # The share of the product rate counts only the networks' own steps, as three forward passes.
    plans = [Plan(net, training, width, task.sizes) for width in widths]
    flops = 3 * batch * steps * SEEDS * sum(plan.network.layout.flops for plan in plans)
    (theirs, *others), rate = np.swapaxes(turns, 0, 1), np.median(rates)
    print(f"{model or 'MLP'}, {steps} steps of batch {batch}, at {rate / 1e9:.0f} GFLOP/s")
    print(f"  peer: {cost(theirs)}")
    names = [*starts, *(f"{start}, without plots" for start in starts), "baseline"]
    for name, each in zip(names, others, strict=False):
        seconds, ratios = np.median(each[:, 0]), theirs[:, 0] / each[:, 0]
        print(
            f"  {name}: {cost(each)}; {np.median(theirs[:, 0]) / seconds:.1f} times as fast "
            f"({ratios.min():.1f} to {ratios.max():.1f}); {flops / seconds / rate:.0%} of the rate",
            flush=True,
        )


def sweeps(peer, options):
    one_sweep(peer, options, 200, DATA.train)
    one_sweep(peer, options, 400, 1)


def long_sweeps(peer, options):
    one_sweep(peer, options, 2000, DATA.train)
    one_sweep(peer, options, 4000, 1)


def model_sweep(peer, options):
    if not peer.is_plain:
        one_sweep(peer, options, 200, DATA.train, (120, 240, 480, 960), "residual")


def examples(peer, options):
    example_steps.report(options.repeats)


def whole_examples(peer, options):
    for name in "resnet", "transformer":
        turns = []
        for _ in range(options.repeats):
            with tempfile.TemporaryDirectory() as folder:
                turns.append(timed([sys.executable, f"{ROOT}/examples/{name}.py"], cwd=folder))
        print(f"examples/{name}.py: {cost(turns)}")


def rate_grid(peer, options):
    tuning.report(options.repeats)


def kernels(peer, options):
    """The empirical NTK, compiled, against the peer's fastest method."""
    rng, cases = np.random.default_rng(0), []
    for width, points, outputs in (2048, 512, 1), (1920, 512, 1), (1024, 128, 10), (960, 128, 10):
        net, x = ntklab.MLP(outputs=outputs), rng.standard_normal((points, DATA.dim), "f")
        params = ntklab.init(net, jax.random.key(0), DATA.dim, width)
        theirs = partial(peer.run, "kernel", x=x, **as_arrays(params))
        cases.append((f"MLP, width {width}, {outputs} outputs", net, params, x, theirs))
    shapes = {
        "residual": (512, (256, 16)),
        "convolutional": (64, (128, 8, 8, 3)),
        "attention": (128, (128, 16, 16)),
    }
    for name, (width, shape) in ({} if peer.is_plain else shapes).items():
        (init, apply), x = getattr(models, name)(width, 1), rng.standard_normal(shape, "f")
        params = init(jax.random.key(0), x)
        theirs = partial(
            peer.run, "model_kernel", name=name, x=x, **{f"p {k}": v for k, v in params.items()}
        )
        cases.append((f"{name}, width {width}", apply, params, x, theirs))
    for name, net, params, x, theirs in cases:
        kernel = partial(ntklab.empirical_ntk, net)
        if not isinstance(net, ntklab.MLP):  # a function is compiled at each call, unless under jit
            kernel = jax.jit(kernel)
        ours, turns = lambda k=kernel, given=(params, x): np.asarray(k(*given)), []
        for _ in range(options.repeats):
            result = theirs()[0]
            turns.append((fastest(ours, 10), result["seconds"]))
        agree(name, np.linalg.norm(ours() - result["kernel"]) / np.linalg.norm(ours()), 1e-4)
        own, other = 1e3 * np.median(turns, axis=0)
        print(
            f"{name}, inputs {x.shape}: {own:.0f} ms; peer {other:.0f} ms; "
            f"{other / own:.1f} times as fast"
        )


def pretrained(peer, options):
    from benchmarks import large_kernels

    large_kernels.report(options.repeats)


def long_sentences(peer, options):
    from benchmarks import long_kernels

    long_kernels.report(options.repeats)


def many_sentences(peer, options):
    from benchmarks import long_kernels

    long_kernels.report_many()


def pytorch(peer, options):
    from benchmarks import from_torch

    from_torch.report(options.repeats)


def _commands(lines, options):
    for line, warm in lines.items():
        turns = [
            [
                *time_ntklab(line, warm=warm),
                *(time_ntklab(line, options.baseline) if options.baseline else []),
            ]
            for _ in range(options.repeats)
        ]
        found = zip(["cold", *["warm"] * warm, "baseline"], np.swapaxes(turns, 0, 1), strict=False)
        print(f"ntklab {line[:60]}:", "; ".join(f"{name} {cost(each)}" for name, each in found))


def commands(peer, options):
    lines = {
        "sweep --widths 8 --seeds 1 --training.steps 1": True,
        "curve --samples 10 30 100 300 --trials 60 --widths": False,
        "sweep --data.source digits": False,
        "curve": False,
    }
    _commands(lines, options)


def predictions(peer, options):
    """`predict` in turn with the training that it stands for, and with any baseline's training."""
    one_network = "--model.parameterization mup --widths 4096 --seeds 1"
    larger = "--data.train 128", "--data.source digits --data.train 256"
    for flags in "", one_network, *(f"{one_network} {data}" for data in larger):
        runs = {"predict": (f"predict {flags}",), "sweep": (f"sweep {flags}",)}
        runs |= {"baseline": (f"sweep {flags}", options.baseline)} if options.baseline else {}
        turns = [[time_ntklab(*run)[0] for run in runs.values()] for _ in range(options.repeats)]
        found = zip(runs, np.swapaxes(turns, 0, 1), strict=True)
        print(f"{flags or 'The defaults'}:", "; ".join(f"{n} {cost(each)}" for n, each in found))


def coordinates(peer, options):
    scaling.report(options.repeats, options.baseline)


def figures(peer, options):
    _commands({f"figures --quick {FIGURES}": False}, options)


def table(peer, options):
    """A table of 100,000 rows by 100 columns."""
    with tempfile.TemporaryDirectory() as folder:
        path, values = (
            Path(folder, "table.csv"),
            np.random.default_rng(0).standard_normal((10**5, 100)),
        )
        pd.DataFrame(values).add_prefix("c").rename(columns={"c99": "y"}).to_csv(
            path, index=False, float_format="%.6f"
        )
        ours = fastest(lambda: read_examples(ntklab.Data(path)) and None, options.repeats)
        theirs = fastest(lambda: pd.read_csv(path).shape, options.repeats)
    print(
        f"A table: {ours:.2f} s; pandas.read_csv {theirs:.2f} s; {ours / theirs:.1f} times as long"
    )


def recording(peer, options):
    """`ntklab kernel` on the spike counts of 10,000 neurons, for 5,000 stimuli."""
    rng = np.random.default_rng(0)
    stimuli, preferred = rng.standard_normal((5000, 10)), rng.standard_normal((10, 10_000))
    x, y = rng.poisson(np.maximum(stimuli @ preferred, 0)), np.tanh(stimuli[:, 0] * stimuli[:, 1])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/counts.npz", x=x.astype("f"), y=y)
        table = pd.DataFrame(x).add_prefix("neuron_").assign(target=y)
        table.to_csv(f"{folder}/counts.csv", index=False)
        lines = (f"kernel {folder}/counts.{suffix} --target-error 0.1" for suffix in ("npz", "csv"))
        _commands(dict.fromkeys(lines, False), options)


def theory(peer, options):
    """Curves of 50 times."""
    steps, net = np.geomspace(1, 1e5, 50).round(), ntklab.MLP(depth=1)
    for width in None, 64:
        spectrum = ntklab.sphere_spectrum(net, 20, finite_width=width)
        curve = partial(ntklab.training_curve, spectrum, [0, 0.5, 0.5], 200, steps, 0.004, 0.9)
        print(f"On the sphere, finite_width {width}: {fastest(curve, options.repeats):.2f} s")
    spectrum = ntklab.sphere_spectrum(ntklab.MLP(), 20)
    for last in 3000, 30_000:  # at a learning rate so small that the loss never settles
        given = spectrum, [0.2, 0.4, 0.4], 1000, [last], 0.05 / spectrum.trace
        curve = partial(ntklab.training_curve, *given, noise_var=0.3, batch_size=1)
        print(f"{last} steps of batch 1: {fastest(curve, options.repeats):.2f} s")
    task = ntklab.load_task(ntklab.Data(dim=20, train=2000))
    curve = partial(
        ntklab.gram_training_curve, ntklab.analytic_ntk(net, task.x), task.y, 200, steps, 0.004, 0.9
    )
    print(f"A Gram matrix of 2,000 points: {fastest(curve, options.repeats):.2f} s")


def peak_memory(peer, options):
    """Peak memory against the estimate."""
    if jax.default_backend() == "gpu":
        return gpu_memory.report()
    for width, train, steps in (16384, 16, 4), (256, 8000, 4):
        line = f"sweep --widths {width} --data.train {train} --training.steps {steps} --seeds 1"
        plan = Plan(ntklab.MLP(), ntklab.Training(steps), width, TaskSizes(train, 128, 8))
        estimate = sum(memory.sweep_peak(plan, is_sphere=True)[:2])
        earlier = (
            f"; baseline {cost(time_ntklab(line, options.baseline))}" if options.baseline else ""
        )
        print(
            f"ntklab {line}: {cost(time_ntklab(line))}; estimate {estimate / 1e9:.2f} GB{earlier}"
        )


def main():
    beside_others = sweeps, long_sweeps, model_sweep, examples, kernels, pretrained, pytorch
    beside_others += rate_grid, long_sentences, many_sentences
    alone = commands, predictions, coordinates, figures, table, theory, peak_memory
    alone += whole_examples, recording
    parts = {part.__name__: part for part in (*beside_others, *alone)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="compare with plain JAX and optax")
    parser.add_argument("--baseline", type=Path, help="another checkout of ntklab, to time as well")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}; there are {', '.join(parts)}")
    hardware = find_hardware(ntklab.SweepConfig())
    peer = Peer(options.plain or hardware.accelerated or sys.version_info >= (3, 13))
    print(environment(hardware.description), f"\nPeer: {peer.name}")
    for name in options.parts or parts:
        parts[name](peer, options)


if __name__ == "__main__":
    main()
