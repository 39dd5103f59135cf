"""Run by test_users_functions.py on four CPU devices: the kernel of functions on a mesh."""

import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ntklab

rng = np.random.default_rng(0)
START = {"in": rng.standard_normal((4, 8), "f"), "out": rng.standard_normal((8, 2), "f")}
NOW = {name: w + 0.1 * rng.standard_normal(w.shape, "f") for name, w in START.items()}
X, Y = rng.standard_normal((8, 4), "f"), rng.standard_normal((8, 2), "f")


def plain(p, x):
    return jnp.tanh(x @ p["in"]) @ p["out"]


def summed_over_shards(p, x):
    return jnp.dot(jnp.tanh(x @ p["in"]), p["out"], out_sharding=P())


def numbers(f, put, context, coupled=False):
    with context():
        start, x = put(START), put(X)
        watch = ntklab.Watch(f, start, x, Y, probes=["sharpness"])
        operator, first = ntklab.ntk_operator(f, start, x), watch(put(NOW))
        kernel = ntklab.empirical_ntk(f, start, x, coupled=coupled)
        linear = ntklab.linearize(f, start)(put(NOW), x)
    assert watch(NOW) == first  # outside the mesh, and from the host
    return np.r_[list(first.values()), operator @ Y.ravel(), kernel.ravel(), np.ravel(linear)]


def cases(kind):
    mesh = jax.make_mesh((4,), ("data",), (kind,))

    def on(*axes):
        return lambda tree: jax.device_put(tree, NamedSharding(mesh, P(*axes)))

    def constrained(sharding):
        place = (
            jax.sharding.reshard if kind == AxisType.Explicit else jax.lax.with_sharding_constraint
        )
        return lambda p, x: plain(p, place(x, sharding))

    def by_hidden_unit(tree):
        places = {"in": on(None, "data"), "out": on("data")}
        return {name: places[name](w) for name, w in tree.items()} if tree is not X else tree

    def under():
        return jax.set_mesh(mesh)

    mapped = jax.shard_map(plain, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    is_explicit = kind == AxisType.Explicit
    yield "constrained by name", constrained(P("data")), on(), under, is_explicit
    yield "replicated", plain, on(), nullcontext
    yield "under the mesh", plain, on(), under
    yield "under the mesh, from the host", plain, lambda tree: tree, under
    yield "shard_map", lambda p, x: mapped(p, constrained_inputs(x)), on(), under, True
    if is_explicit:
        yield "sharded weights", summed_over_shards, by_hidden_unit, under
    else:
        yield "sharded weights", plain, on("data"), nullcontext
        by_mesh = constrained(NamedSharding(mesh, P("data")))
        yield "constrained to the mesh", by_mesh, on(), nullcontext
        yield "constrained, from the host", by_mesh, lambda tree: tree, nullcontext


def constrained_inputs(x):
    is_explicit = AxisType.Explicit in jax.sharding.get_abstract_mesh().axis_types
    return jax.sharding.reshard(x, P("data")) if is_explicit else x


if __name__ == "__main__":
    expected = numbers(plain, lambda tree: tree, nullcontext)
    for name, *case in list(cases(getattr(AxisType, sys.argv[1])))[: int(sys.argv[2])]:
        np.testing.assert_allclose(numbers(*case), expected, 2e-4, 2e-4, err_msg=name)
        print(name)
    with (
        jax.set_mesh(jax.make_mesh((4,), ("data",))),
        pytest.raises(ntklab.Refusal, match="outside"),
    ):
        ntklab.train(ntklab.Pretrained(plain, START), ntklab.Task(X, Y, -X, Y))
