"""Work stays on an accelerator. A CPU takes its branches here, and the transfers are counted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ntklab
from ntklab.autodiff import blocks, jax_tools
from ntklab.autodiff.kernel import tangent_kernel
from ntklab.networks.as_function import function_of

rng = np.random.default_rng(0)
W = [jnp.asarray(rng.standard_normal(shape, "f")) / 3 for shape in [(5, 70), (70, 2)]]
X = rng.standard_normal((12, 5), "f")


def f(w, x):
    return jnp.tanh(x @ w[0]) @ w[1]


@pytest.fixture
def transfers(monkeypatch, capfd):
    """Gives a function that counts the uploads and the downloads of a call, once it is compiled.

    JAX's guard sees an upload. It sees no download from a CPU, so those are counted where NumPy or
    Python asks for an array's entries.
    """
    monkeypatch.setattr(jax_tools, "algebra_on_device", lambda: True)
    downloads, array = [], type(W[0])

    def counting(original):
        def call(value, *arguments, **keywords):
            parts = value if isinstance(value, list | tuple) else [value]
            downloads.extend(part.shape for part in parts if isinstance(part, array))
            return original(value, *arguments, **keywords)

        return call

    def count(call):
        call()
        with monkeypatch.context() as patch, jax.transfer_guard_host_to_device("log_explicit"):
            for name in "asarray", "array":
                patch.setattr(np, name, counting(getattr(np, name)))
            for name in "__array__", "__float__", "__bool__", "item":
                patch.setattr(array, name, counting(getattr(array, name)))
            downloads.clear()
            capfd.readouterr()
            result = call()
        return capfd.readouterr().err.count("host-to-device transfer"), len(downloads), result

    return count


@pytest.fixture
def in_blocks_of(monkeypatch):
    def use(rows):
        monkeypatch.setattr("ntklab.autodiff.tangent.block_sizes", lambda *_: (rows, 2))

    return use


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_kernels_transfers_do_not_grow_with_its_blocks(transfers, in_blocks_of, chunk):
    function, arrays = function_of("f", f, W, X, None, False)
    found = []
    for rows in 6, 2:
        in_blocks_of(rows)
        tangent = tangent_kernel(function, arrays, None, full=True, chunk=chunk)
        found.append(transfers(lambda tangent=tangent: tangent.matrix(X, X)[0]))
    assert found[0][:2] == found[1][:2] == (1, 1)
    jacobian = np.concatenate([j.reshape(12, 2, -1) for j in jax.jacobian(f)(W, X)], axis=2)
    for *_, kernel in found:
        np.testing.assert_allclose(
            kernel, np.einsum("piw,qjw->piqj", jacobian, jacobian), atol=1e-4
        )


def test_a_kernel_that_is_large_for_the_device_is_fetched_in_parts(transfers, monkeypatch):
    def kernel():
        return ntklab.analytic_ntk(ntklab.MLP(), X, block_size=3)

    *_, at_once, whole = transfers(kernel)
    monkeypatch.setattr(blocks, "WAITING_SHARE", 200 / jax_tools.total_memory())
    *_, in_parts, same = transfers(kernel)
    assert at_once < in_parts < at_once + 9 and np.array_equal(whole, same)


def test_the_transfers_of_a_watchs_row_do_not_grow_with_its_blocks(transfers, in_blocks_of):
    watch, moved, found = ntklab.Watch(f, W, X), [1.1 * w for w in W], []
    for rows in 6, 2:
        in_blocks_of(rows)
        found.append(transfers(lambda: watch(moved, 1)))
    assert found[0][:2] == found[1][:2] and found[0][2] == pytest.approx(found[1][2], 1e-5)


def test_the_transfers_of_lanczos_do_not_grow_with_its_iterations(transfers):
    """One eigenvalue far above the others takes a few iterations, and close ones take many."""
    found, products = [], []

    def linear(w, x):
        jax.debug.callback(lambda: products.append(1))
        return x @ w

    for spectrum in np.r_[np.ones(99), 100], np.linspace(90, 100, 100):
        x, w = np.diag(spectrum**0.5).astype("f"), jnp.ones((100, 1))
        watch = ntklab.Watch(linear, w, x, np.zeros((100, 1)), probes="sharpness")
        products.clear()
        *counts, row = transfers(lambda watch=watch, w=w: watch(2 * w, 1))
        found.append((counts, len(products)))
        assert row["sharpness"] == pytest.approx(100, 1e-4)
    assert found[0][0] == found[1][0] and found[1][1] > found[0][1] + 10
