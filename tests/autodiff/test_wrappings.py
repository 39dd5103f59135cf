"""A model gives the same numbers however its function is wrapped, and they are a Jacobian's."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian
from jax.flatten_util import ravel_pytree

import ntklab

DIM, OUTPUTS, BASE = 3, 2, 2
WRAPPINGS = {
    "as it is": lambda f: f,
    "jit": jax.jit,
    "lambda": lambda f: lambda params, x: f(params, x),
    "partial": partial,
    "checkpoint": jax.checkpoint,
}


class Case(NamedTuple):
    """A model whose weights are known by construction: `joined(weights)` gives its params."""

    f: Any
    weights: dict
    joined: Any
    rates: dict


def plain_model(width):
    def init(key, x):
        keys, shapes = jax.random.split(key, 3), [(DIM, width), (width, width), (width, OUTPUTS)]
        first, hidden, last = (
            jax.random.normal(k, s) / s[0] ** 0.5 for k, s in zip(keys, shapes, strict=True)
        )
        return {"first": first, "hidden": hidden, "last": last, "order": jnp.arange(DIM)[::-1]}

    def apply(p, x):
        return jnp.tanh(jnp.tanh(x[:, p["order"]] @ p["first"]) @ p["hidden"]) @ p["last"]

    return init, apply


class Linen(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        mixing = self.variable("features", "mixing", lambda: jnp.eye(DIM) + 0.3)
        h = nn.BatchNorm(True, use_scale=False, use_bias=False)(jnp.sin(x @ mixing.value))
        for name in "first", "hidden":
            h = nn.tanh(nn.Dense(self.width, use_bias=False, name=name)(h))
        return nn.Dense(OUTPUTS, use_bias=False, name="last")(h)


def nnx_model(width, rngs):
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self):
            linear = partial(nnx.Linear, use_bias=False, param_dtype=float, rngs=rngs)
            self.first, self.hidden = linear(DIM, width), linear(width, width)
            self.last, self.shift = linear(width, OUTPUTS), nnx.BatchStat(jnp.full((1, DIM), 0.2))

        def __call__(self, x):
            return self.last(jnp.tanh(self.hidden(jnp.tanh(self.first(x - self.shift[...])))))

    return Net()


class Equinox(eqx.Module):
    first: jax.Array
    hidden: jax.Array
    last: jax.Array
    activation: Any = eqx.field(static=True)

    def __call__(self, x):
        return self.activation(self.activation(x @ self.first) @ self.hidden) @ self.last


def equinox_model(width):
    def init(key, x):
        p = plain_model(width)[0](key, x)
        return Equinox(p["first"], p["hidden"], p["last"], jnp.sin)

    return init, lambda model, x: jax.vmap(model)(x)


def drawn(library, rng, x):
    """A model of this library, rescaled or not, with a few of its three matrices frozen."""
    width, to = int(rng.choice([4, 6])), rng.choice(["", "mup", "ntk"])
    key = jax.random.key(rng.integers(1000))
    build = {"plain": plain_model, "linen": lambda w: Linen(w), "equinox": equinox_model}.get(
        library, nnx_model
    )
    if to:
        init, f, _ = ntklab.rescale(build, x, width, BASE, str(to))
        params = init(key)
    elif library == "nnx":
        from flax import nnx

        params, f = build(width, nnx.Rngs(key)), lambda module, x: module(x)
    else:
        init, f = (Linen(width).init, Linen(width).apply) if library == "linen" else build(width)
        params = init(key, x)
    params = jax.tree.map(lambda a: a.astype(float) if a.dtype.kind == "f" else a, params)
    leaves, structure = jax.tree.flatten_with_path(params)
    names = [name for name in ("first", "hidden", "last") if rng.random() < 0.7] or ["hidden"]
    places = {n: i for i, (path, _) in enumerate(leaves) for n in names if n in str(path)}

    def joined(weights):
        arrays = {places[name]: array for name, array in weights.items()}
        return jax.tree.unflatten(structure, [arrays.get(i, a) for i, (_, a) in enumerate(leaves)])

    power = {"": None, "mup": 2, "ntk": 1}[to]  # SGD's rate goes as m^(2a - growing axes)
    rates = {n: (width / BASE) ** (power - 1 - (n == "hidden")) if to else 1 for n in names}
    return Case(f, {name: leaves[places[name]][1] for name in names}, joined, rates)


def check(case, wrappings, rng, x):
    start, y = case.weights, rng.standard_normal((len(x), OUTPUTS))
    now = {name: w + 0.1 * rng.standard_normal(w.shape) for name, w in start.items()}
    wrt = None if len(start) == 3 else list(start)

    def outputs(weights):
        return case.f(case.joined(weights), x)

    def mean_kernel(j, rates=1):
        return np.einsum("pin,qin->pq", j * rates, j) / OUTPUTS

    j0, j1, norm = jacobian(outputs, start), jacobian(outputs, now), np.linalg.norm
    rows, delta = j0.reshape(y.size, -1), ravel_pytree(now)[0] - ravel_pytree(start)[0]
    rates = np.concatenate([np.full(start[name].size, case.rates[name]) for name in sorted(start)])
    first, moved = np.asarray(outputs(start)), np.asarray(outputs(now) - outputs(start))
    step = -0.01 * rows.T @ (first - y).ravel()
    expected = {
        "kernel": mean_kernel(j0),
        "operator": rows @ rows.T @ y.ravel(),
        "linear": first + j0 @ delta,
        "drift": norm(mean_kernel(j1, rates) - mean_kernel(j0, rates))
        / norm(mean_kernel(j0, rates)),
        "missed": norm(moved - j0 @ delta) / norm(moved),
        "a step": ravel_pytree(case.joined(ravel_pytree(start)[1](ravel_pytree(start)[0] + step)))[
            0
        ],
        "its twin": np.sum((first + j0 @ step - y) ** 2) / len(y),
    }
    before, after = case.joined(start), case.joined(now)
    training = ntklab.Training(1, learning_rate=0.01, trainable=wrt, dtype="float64")
    for name in wrappings:
        f = WRAPPINGS[name](case.f)
        row = ntklab.Watch(f, before, x)(after)
        trained = ntklab.train(
            ntklab.Pretrained(f, before), ntklab.Task(x, y, -x, y), None, training
        )
        found = {
            "kernel": ntklab.empirical_ntk(f, before, x, wrt=wrt),
            "operator": ntklab.ntk_operator(f, before, x, wrt=wrt) @ y.ravel(),
            "linear": ntklab.linearize(f, before, wrt=wrt)(after, x),
            "drift": row["kernel_drift"],
            "missed": row["linearization_error"],
            "a step": ravel_pytree(trained.params)[0],
            "its twin": trained.history.linear_train_loss[-1],
        }
        for key, value in found.items():
            np.testing.assert_allclose(value, expected[key], 1e-8, 1e-11, err_msg=f"{name}: {key}")


LIBRARIES = "plain", "linen", "nnx", "equinox"


@pytest.mark.parametrize(
    ("seed", "wrappings"),
    [(seed, [name]) for seed, name in enumerate(list(WRAPPINGS)[1:])]
    + [pytest.param(seed, list(WRAPPINGS), marks=pytest.mark.slow) for seed in range(4, 28)],
)
def test_all_wrappings_agree_with_the_jacobian(x64, seed, wrappings):
    if (library := LIBRARIES[seed % 4]) == "nnx":
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((5, DIM))
    with jax.numpy_rank_promotion("allow"):
        case = drawn(library, rng, x)
        print(library, case.rates)
        check(case, wrappings, rng, x)
