"""The kernels of tables, which must equal the Jacobian's without touching the unused rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jacobian, normal
from jax import lax

import ntklab
from ntklab.autodiff.backward import Backward
from ntklab.autodiff.factors import Lookup

ROWS = 300


def head(w, h):
    return jnp.tanh(h).mean(axis=1) @ w["readout"]


def indexed(w, tokens):
    return head(w, w["table"][tokens])


def taken_with_positions(w, tokens):
    positions = w["positions"][: tokens.shape[1]][None] + w["positions_too"][1][None, None]
    return head(w, jnp.take(2 * w["table"], tokens, axis=0) + positions)


def clipped(w, tokens):
    return head(w, jnp.take(w["table"], 2 * tokens, axis=0, mode="clip"))


def filled(w, tokens):
    return head(w, jnp.take(w["table"], 2 * tokens, axis=0, fill_value=0.5))


def twice(w, tokens):
    return head(w, w["table"][tokens[:, :2]] * w["table"][tokens[:, 2:3] // 2])


def by_columns(w, tokens):
    return head(w, jnp.moveaxis(w["table"].T[:, tokens], 0, -1))


def by_two_indices(w, tokens):
    return head(w, w["table"].reshape(20, 15, 4)[tokens % 20, tokens % 3])


def one_by_one(w, tokens):
    return head(w, jax.vmap(jax.vmap(lambda token: w["table"][token]))(tokens))


def before_a_loop(w, tokens):
    steps = jnp.take(w["table"], tokens, axis=0).swapaxes(0, 1)
    return lax.scan(lambda h, x: (jnp.tanh(h + x), None), steps[0], steps)[0] @ w["readout"]


def tied(w, tokens):
    return jnp.tanh(w["table"][tokens]).mean(axis=1) @ w["table"][:2].T


def overlapping(w, tokens):
    def window(token):
        return lax.dynamic_slice_in_dim(w["table"], token, 2).prod(axis=0)

    return head(w, jax.vmap(jax.vmap(window))(tokens))


QUICK, LOOKUPS = (taken_with_positions, filled, twice, before_a_loop), (indexed, clipped)
LOOKUPS += (*QUICK, by_columns, by_two_indices, one_by_one)
SHAPES = {"table": (ROWS, 4), "positions": (ROWS, 4), "positions_too": (ROWS, 4), "readout": (4, 2)}
WEIGHTS = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(SHAPES.items())}
TOKENS = np.random.default_rng(0).choice([0, 1, 2, 3, 160, 170, ROWS - 1], (6, 3))


@pytest.mark.parametrize(
    "f",
    [
        pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow, id=f.__name__)
        for f in (*LOOKUPS, tied, overlapping)
    ],
)
def test_equals_the_jacobian_product(x64, f):
    j = jacobian(lambda w: f(w, TOKENS), WEIGHTS)
    expected = np.einsum("pin,qjn->pqij", j, j)
    np.testing.assert_allclose(
        ntklab.empirical_ntk(f, WEIGHTS, TOKENS, full=True), expected, atol=1e-12
    )
    mean = jax.jit(lambda w, x: ntklab.empirical_ntk(f, w, x[:2], x))(WEIGHTS, TOKENS)
    np.testing.assert_allclose(mean, expected[:2].trace(axis1=2, axis2=3) / 2, atol=1e-12)


@pytest.mark.parametrize("f", [*LOOKUPS, tied, overlapping], ids=lambda f: f.__name__)
def test_the_unused_rows_are_not_touched(f):
    arrays, structure = jax.tree.flatten(jax.tree.map(np.float32, WEIGHTS))
    trained = [name != "positions" and name != "positions_too" for name in sorted(WEIGHTS)]
    trained = [True] * 4 if f is taken_with_positions else trained

    def flat(arrays, x):
        return f(jax.tree.unflatten(structure, arrays), x)

    cuts = Backward(flat, arrays, TOKENS, trained).cuts(False)
    assert (cuts[-1].kind is Lookup) == (f in LOOKUPS)
    assert f not in LOOKUPS or sum(cut.shape.numbers for cut in cuts) < 100


def test_a_huge_table_takes_no_memory():
    shapes = {"table": jax.ShapeDtypeStruct((10**6, 64), "f"), "readout": np.ones((64, 1), "f")}
    kernel = jax.jit(lambda w: ntklab.empirical_ntk(indexed, w, TOKENS))
    with pytest.MonkeyPatch.context() as patch:  # the trial would draw a table of that size
        patch.setattr("ntklab.autodiff.trials.why_coupled", lambda *_: None)
        assert kernel.lower(shapes).compile().memory_analysis().temp_size_in_bytes < 1e6
