"""A training step of each model in examples/, in ntklab and in a written-out jitted loop."""

import runpy
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from benchmarks.timing import ROOT, fastest

import ntklab
from ntklab.autodiff.jax_tools import select_seed
from ntklab.training.descent import Descent
from ntklab.training.setup import Setup, numerics

STEPS, RATE = 100, 1e-4


def written_out(module, variables, x, y, batch):
    """A function that takes STEPS steps as a user of Flax and optax would."""
    optimizer, params = optax.sgd(RATE), variables["params"]
    statistics = {name: value for name, value in variables.items() if name != "params"}
    mode = {"train": True} if statistics else {}

    @partial(jax.jit, donate_argnums=0)
    def step(carry, rows):
        def cost(params):
            variables = {"params": params} | carry[1]
            logits, changed = module.apply(variables, x[rows], **mode, mutable=list(statistics))
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, y[rows].clip(0))
            return jnp.sum(losses * (y[rows] >= 0)), changed

        gradient, changed = jax.grad(cost, has_aux=True)(carry[0])
        updates, moments = optimizer.update(gradient, carry[2])
        return optax.apply_updates(carry[0], updates), changed, moments

    def train():
        carry = jax.tree.map(jnp.copy, (params, statistics, optimizer.init(params)))
        for rows in np.random.default_rng(0).integers(len(y), size=(STEPS, batch)):
            carry = step(carry, rows)
        return carry

    return train


def time_steps(name, width, repeats):
    """The seconds of a step in ntklab and in the loop, for each repeat."""
    example = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    config, steps = example["config"], STEPS * 10 * repeats
    task = example.get("copying_task", partial(ntklab.load_task, config.data))()
    checkpoints = tuple(range(0, steps, STEPS))
    training = replace(config.training, steps=steps, checkpoints=checkpoints, learning_rate=RATE)
    with numerics(training):
        setup = Setup.of(config.model, task, training, width, is_tested=False)
        descent = Descent(setup, [(0, width, 0)])
        segments = descent.run()

        def ours():
            until = descent.step + STEPS
            while descent.step < until:
                next(segments)

        module = example["build"](width, setup.network.layout.output_shape[-1])
        labels = jnp.asarray(task.y if task.as_is else task.y.argmax(axis=1))
        start = select_seed(descent.start, 0)
        theirs = written_out(module, start, descent.points, labels, setup.batch)
        return [[fastest(each, 3) / STEPS for each in (ours, theirs)] for _ in range(repeats)]


def report(repeats):
    """Print the times at each example's narrowest and widest width."""
    for name, widths in ("resnet", (8, 64)), ("transformer", (16, 128)):
        for width in widths:
            ours, theirs = 1e3 * np.median(time_steps(name, width, repeats), axis=0)
            print(
                f"{name}, width {width}: {ours:.2f} ms a step; written out {theirs:.2f} ms; "
                f"{ours / theirs:.2f} times as long",
                flush=True,
            )
