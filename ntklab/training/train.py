"""Train networks beside their two twins, and measure how they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float

from ntklab import checks
from ntklab.data.task import Task
from ntklab.kernels import dynamics
from ntklab.kernels.analytic import analytic_ntk
from ntklab.kernels.precision import float64, widened
from ntklab.model.mlp import MLP
from ntklab.model.network import Params
from ntklab.training import probes
from ntklab.training.advice import advice
from ntklab.training.clock import checkpoint_steps, choose_learning_rate
from ntklab.training.descent import Descent, allowed_growth, cell_key, initial_weights, numerics
from ntklab.training.history import Trace, history
from ntklab.training.options import Training


@dataclass(frozen=True)
class Trained:
    """The outcome of `train`."""

    history: xr.Dataset
    """The variables of a sweep, for this one width and seed."""
    predictions: xr.Dataset
    """`network`, `linear` and `limit` on the test inputs, by step, point and output."""
    params: Params
    """The final weights. Centred, the model is `output_scale * (apply(params) - apply(start))`."""
    start: Params
    """The initial weights."""


def limit_kernel(net: MLP, task: Task, width: int) -> Float[np.ndarray, "N P"]:
    """The analytic kernel that governs training, from every point to the training points.

    muP's factor 1/width is left out, because its step makes up for it.
    """
    standard = net.parameterization == "standard"
    return analytic_ntk(net, task.points, task.x, width=width if standard else None)


def train_seeds(
    net: MLP,
    task: Task,
    training: Training,
    width: int,
    seeds: Sequence[int],
    base_seed: int,
    limit: Float[np.ndarray, "N P"],
    on_steps: Callable[[int], None] = lambda steps: None,
) -> tuple[Descent, list[Trace]]:
    """Train `seeds` together, then run the twins of each. `limit` is `limit_kernel`'s result."""
    examples, steps = len(task.x), checkpoint_steps(training)
    learning_rate = choose_learning_rate(net, training, limit[:examples])
    has_twins = training.optimizer == "sgd"
    compared = min(examples, probes.KERNEL_POINTS)
    # The twin needs factors at every point, once. Where they are cheap, every snapshot takes them
    # all, which saves compiling a second program.
    later_rows = len(limit) if len(limit) * net.outputs <= 256 else compared
    batch_seeds = [(base_seed, width, seed) for seed in seeds]

    with numerics(training), np.errstate(all="ignore"):  # divergence is flagged later
        keys = [cell_key(base_seed, width, seed) for seed in seeds]
        start = initial_weights(net, keys, task.x.shape[1], width)
        first_rows = len(limit) if has_twins else later_rows
        descent = Descent(net, training, start, task.points, task.y, learning_rate, first_rows)
        first = descent.first

        def measure(now: probes.Snapshot) -> tuple[Any, ...]:
            compare = probes.kernel_and_feature_change(descent.net, now, first, compared)
            return now.output, now.moved, *zip(*compare, strict=True)

        measured = [measure(first)]
        for _ in descent.run(list(steps), batch_seeds, on_steps):
            measured.append(measure(descent.snapshot(later_rows)))

    values = np.stack([descent.model(output) for output, *_ in measured], axis=1)
    moved, kernels, features = (np.stack([row[k] for row in measured], axis=1) for k in (1, 2, 3))
    clock, losses, traces = descent.clock(list(steps)), descent.step_losses(), []
    for i, batch_seed in enumerate(batch_seeds):
        functions = {"network": values[i]}
        if has_twins:
            with float64():
                tangent = dynamics.tangent_kernel(descent.net, widened(first.factors, i), examples)
            for name, kernel in ("linear", tangent), ("limit", dynamics.SharedKernel(limit)):
                segments = clock.segments(batch_seed)
                functions[name] = dynamics.evolve(
                    kernel, values[i, 0], task.y, segments, learning_rate, training.momentum
                )
        traces.append(
            Trace(
                steps=steps,
                learning_rate=learning_rate,
                allowed_growth=allowed_growth(training, examples),
                functions=functions,
                step_loss=losses[i],
                moved=moved[i].astype(np.float64),
                size=np.asarray(first.size, np.float64)[i],
                feature_change=features[i],
                kernels=kernels[i],
                analytic=limit[:compared, :compared],
            )
        )
    return descent, traces


def train(
    net: MLP,
    task: Task,
    width: int,
    training: Training | None = None,
    *,
    seed: int = 0,
    base_seed: int = 0,
) -> Trained:
    """Train one network beside its twins: the cell (`width`, `seed`) of a sweep.

    The task sets the number of outputs. Divergence is reported in `history.diverged`.
    """
    net, task = checks.instance("net", net, MLP), checks.instance("task", task, Task)
    training = checks.instance("training", training or Training(), Training)
    net = replace(net, outputs=task.y.shape[1])
    width, seed = checks.whole("width", width), checks.seed("seed", seed)
    for note in advice(net, task, training):
        checks.caution(note)
    limit = limit_kernel(net, task, width)
    base_seed = checks.seed("base_seed", base_seed)
    descent, (trace,) = train_seeds(net, task, training, width, [seed], base_seed, limit)
    predictions = {
        name: (("step", "point", "output"), f[:, len(task.x) :])
        for name, f in trace.functions.items()
    }
    with numerics(training):
        params, start = descent.params(), jax.tree.map(lambda leaf: leaf[0], descent.start)
    return Trained(
        history(trace, task), xr.Dataset(predictions, {"step": trace.steps}), params, start
    )
