"""The two ways to multiply factors, the size of a block, and Lanczos in a compiled loop."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ntklab
from ntklab.autodiff import factors, lanczos, tangent
from ntklab.autodiff.backward import Backward
from ntklab.autodiff.factors import Factor, FactorShape, contracted

SIZE = st.integers(1, 5)


@given(st.tuples(*[SIZE] * 6), st.booleans(), st.booleans(), st.booleans(), st.integers(1, 400))
def test_paired_or_formed_in_any_parts_they_give_the_gradients_products(
    sizes, full, is_formed, is_same, room
):
    (rows, columns, places, fan_in, outputs, fan_out), rng = sizes, np.random.default_rng(0)
    one, two = (
        Factor(rng.normal(size=(n, places, fan_in)), rng.normal(size=(n, places, outputs, fan_out)))
        for n in (rows, columns)
    )
    left, right = (np.einsum("psi,psco->pcio", *each) for each in (one, one if is_same else two))
    expected = np.einsum("pcio,qdio->pqcd", left, right)
    with (
        mock.patch.multiple(factors, WORKING_NUMBERS=room, FORMED_NUMBERS=room),
        mock.patch.object(FactorShape, "is_better_formed", lambda *_: is_formed),
    ):
        found = contracted([one], None if is_same else [two], outputs, full)
    mean = np.trace(expected, axis1=2, axis2=3)[..., None, None] / outputs
    np.testing.assert_allclose(found, expected if full else mean, atol=1e-10)


def test_long_sequences_are_kept_in_factors_and_formed_and_short_ones_are_paired():
    def f(w, x):
        return (jnp.tanh(x @ w[0]) ** 2).sum(axis=1)[:, :2]

    weights = [jax.ShapeDtypeStruct((384, 1536), "f")]
    for length, is_formed in (4, False), (128, True):
        (cut,) = Backward(f, weights, np.ones((1, length, 384), "f"), [True]).cuts(False)
        assert cut.shape == (length, 384, 2, 1536)
        assert cut.shape.is_better_formed(False, 128, 128, forms=128) == is_formed


def test_a_large_models_blocks_follow_the_total_memory(monkeypatch):
    shapes = [FactorShape(128, 384, 2, 1536)] * 18  # 32 MB for each example
    for gigabytes, rows in (1, 4), (24, 37), (800, 128):
        monkeypatch.setattr(tangent, "total_memory", lambda size=gigabytes: size * 1e9)
        assert tangent.block_sizes(shapes, False, 1, 1000)[0] == rows


@jax.jit
def top_of(matrix, start):
    def times(v):
        return list(jnp.split(matrix @ jnp.concatenate(v), [7]))

    return lanczos.top_eigenvalue(times, jnp.split(start, [7]), 1e-4)


@given(st.integers(0, 999), st.integers(0, 40), st.floats(-3, 3), st.sampled_from([1e-6, 1, 1e6]))
def test_lanczos_finds_the_top_of_any_spectrum(seed, rank, shift, scale):
    rng = np.random.default_rng(seed)
    values = scale * np.r_[rng.standard_normal(rank) + shift, np.zeros(40 - rank)]
    basis = np.linalg.qr(rng.standard_normal((40, 40)))[0]
    found, has_converged = top_of(basis * values @ basis.T, rng.standard_normal(40))
    assert has_converged
    assert found == pytest.approx(values.max(), abs=1e-4 * abs(values).max())


def test_lanczos_gives_nan_for_an_operator_that_is_not_finite():
    assert np.isnan(top_of(np.full((40, 40), np.inf), np.ones(40))[0])


def test_the_sharpness_is_right_where_lanczos_runs_out_of_steps():
    # The Hessian is diagonal, and its top is 1: a thousandth of the width of a dense spectrum.
    curvatures = np.linspace(-1000, 1, 5000, dtype="f")

    def f(w, x):
        return x * (w + curvatures * w**2 / 2).sum()

    def output_itself(outputs, y):
        return outputs[:, 0]

    w, x = np.zeros(5000, "f"), np.full((2, 1), 0.5, "f")  # the loss is summed
    too_low, has_converged = lanczos.top_eigenvalue(lambda v: curvatures * v, w + 1, 1e-4)
    assert too_low < 0.99 and not has_converged
    watch = ntklab.Watch(f, w, x, 0 * x, loss=output_itself, probes=["sharpness"])
    assert watch(w + 1e-3)["sharpness"] == pytest.approx(1, rel=1e-3)
