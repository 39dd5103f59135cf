"""A grid that only tunes a rate, against a jitted loop of Flax and optax, as whole programs.

Both train the example's transformer at its widest, and give each run's last test loss.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "transformer.py"
RATES, SEEDS, WIDTH = [2.0**power for power in range(-13, -6)], 3, 128


def by_ntklab(example):
    from dataclasses import replace

    import ntklab

    training = replace(example["config"].training, compare=False, checkpoints=1)
    changes = {"widths": (WIDTH,), "seeds": SEEDS, "grid": {"training.learning_rate": RATES}}
    config = replace(example["config"], training=training, **changes)
    with tempfile.TemporaryDirectory() as out:
        run = ntklab.sweep(config, out, data=example["copying_task"](), plots=False)
    return run.test_error.isel(step=-1).squeeze().values


def written_out(example):
    import jax
    import optax

    task, training = example["copying_task"](), example["config"].training
    module, adam = example["build"](WIDTH, example["SYMBOLS"]), optax.scale_by_adam()

    @jax.jit
    def loss(params, x, y):
        losses = optax.softmax_cross_entropy_with_integer_labels(module.apply(params, x), y.clip(0))
        return losses.mean(where=y >= 0)

    def step(params, state, rate, x, y):
        updates, state = adam.update(jax.grad(loss)(params, x, y), state)
        return jax.tree.map(lambda w, u: w - rate * u, params, updates), state

    step, init = jax.jit(step, donate_argnums=(0, 1)), jax.jit(module.init)

    def trained(rate, seed):
        state = adam.init(params := init(jax.random.key(seed), task.x[:1]))
        size = training.steps, training.batch_size
        for rows in np.random.default_rng(seed).integers(len(task.y), size=size):
            params, state = step(params, state, rate, task.x[rows], task.y[rows])
        return float(loss(params, task.x_test, task.y_test))

    return [[trained(rate, seed) for seed in range(SEEDS)] for rate in RATES]


def report(repeats):
    from benchmarks.timing import timed

    ways = by_ntklab.__name__, written_out.__name__
    turns = [[timed([sys.executable, __file__, way])[0] for way in ways] for _ in range(repeats)]
    ours, theirs = np.median(turns, axis=0)
    print(
        f"{len(RATES)} rates and {SEEDS} seeds at width {WIDTH}: {ours:.1f} s; written out "
        f"{theirs:.1f} s; {ours / theirs:.2f} times as long"
    )


if __name__ == "__main__":
    print(np.median(globals()[sys.argv[1]](runpy.run_path(str(EXAMPLE))), axis=1))
