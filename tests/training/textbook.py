"""Small tasks, and a textbook training loop of optax's own parts to check ntklab's against."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import xarray as xr
from helpers import normal

import ntklab
from ntklab import Task
from ntklab.training.clock import Shuffler
from ntklab.training.history import history
from ntklab.training.probes import probes_of
from ntklab.training.routine import train_seeds

ONE_HOT = np.eye(2)[[0, 1, 1, 0, 1, 0, 0, 0, 1, 1]]
TASK = Task(normal(6, 3), ONE_HOT[:6], normal(4, 3, seed=2), ONE_HOT[6:], classes=("a", "b"))
SPHERE = ntklab.load_task(ntklab.Data())


def schedule_of(training, rate):
    steps, warmup = training.steps, training.warmup_steps
    if callable(training.schedule):
        return lambda count: rate * training.schedule(count.astype(float))
    if training.schedule == "constant":
        return rate
    drops = training.drop_steps or (steps // 2, 3 * steps // 4)
    schedule = {
        "warmup": optax.linear_schedule(0.0, rate, warmup or steps // 10),
        "cosine": optax.warmup_cosine_decay_schedule(0.0, rate, warmup or 0, steps),
        "steps": optax.piecewise_constant_schedule(
            rate, dict.fromkeys(drops, training.drop_factor)
        ),
    }[training.schedule]
    return lambda count: schedule(count.astype(float))  # of an int32 it would be a float32


def optimizer_of(net, training, width, rate):
    """For the sum of the loss of α f, with f as `ntklab.apply` gives it."""
    name, decay = training.optimizer, training.weight_decay
    if hasattr(name, "update"):
        return name
    if callable(name):
        return name(rate)
    schedule = schedule_of(training, rate)
    if name in ("adamw", "lion"):
        return getattr(optax, name)(schedule, **({} if decay is None else {"weight_decay": decay}))
    scale, options = 1.0, {}
    if name == "sgd":
        scale = (width if net.parameterization == "mup" else 1) / training.output_scale**2
        options = {"momentum": training.momentum}
    parts = optax.scale(scale), optax.add_decayed_weights(decay or 0.0)
    return optax.chain(*parts, getattr(optax, name)(schedule, **options))


def by_optax(net, trained, training, width, linearized):
    """The model on the test inputs, after training from the same start with the same batches."""
    start, names = trained.start, training.trainable or range(1, net.depth + 2)
    moving = [net.depth if name == "readout" else int(name) - 1 for name in names]
    first = {index: start[index] for index in moving}
    is_anchored = training.decay_toward == "initial"  # optax is then given w - w₀ as the weights

    def model(params, x):
        def f(layers):
            return ntklab.apply(net, [layers.get(i, own) for i, own in enumerate(start)], x)

        layers = jax.tree.map(jnp.add, first, params) if is_anchored else params
        f0, slope = jax.jvp(f, (first,), (jax.tree.map(jnp.subtract, layers, first),))
        values = f0 + slope if linearized else f(layers)
        return training.output_scale * (values - training.center * f0)

    loss = {"squared": optax.l2_loss, "cross_entropy": optax.softmax_cross_entropy}[training.loss]
    optimizer = optimizer_of(net, training, width, trained.history.learning_rate.item())

    def step(carry, batch):
        params, state = carry
        grads = jax.grad(lambda p: loss(model(p, batch[0]), batch[1]).sum())(params)
        updates, state = optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    @jax.jit
    def run(batches):
        params = jax.tree.map(jnp.zeros_like, first) if is_anchored else first
        (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
        return model(params, TASK.x_test)

    rows = Shuffler((0, width, 0), 6, training.batch_size or 6).take(training.steps)
    return run((TASK.x[rows[: training.steps]], TASK.y[rows[: training.steps]]))


def results(setup, seeds=(0,), saver=None):
    """All variables of these seeds, trained together, with the predictions."""
    keys = [(0, setup.width, seed) for seed in seeds]
    outcome = train_seeds(setup, keys, probes_of(["predictions", *setup.training.probes]), saver)
    return xr.concat([xr.Dataset(history(setup, record)) for record in outcome.records], "seed")


def assert_same(one, other, atol=1e-12):
    xr.testing.assert_allclose(one, other, rtol=1e-9, atol=atol)


def exponent(widths, values):
    """Of a power law, fitted to each column of the values."""
    return np.polyfit(np.log(widths), np.log(values), 1)[0]
