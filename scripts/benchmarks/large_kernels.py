"""The kernels of pretrained models against one gradient, of a large table, and of large images.

It downloads two models, and needs: pip install huggingface_hub safetensors
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import minilm
from benchmarks.timing import fastest, timed
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file

import ntklab

EXAMPLES = 64

LARGE_IMAGES = """
import jax, numpy as np, ntklab

def f(w, x):
    for filters in w[:2]:
        axes = "NHWC", "HWIO", "NHWC"
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, axes))
    return x.mean((1, 2)) @ w[2]

rng = np.random.default_rng(0)
weights = [rng.standard_normal(shape, "f") for shape in [(3, 3, 3, 16), (3, 3, 16, 16), (16, 1)]]
assert ntklab.empirical_ntk(f, weights, rng.standard_normal((1000, 128, 128, 3), "f")).all()
"""


def resnet18():
    """timm's ResNet-18 in evaluation mode, with one of its outputs: (f, params)."""
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    stored |= {name: stored[name][:1] for name in ("fc.weight", "fc.bias")}

    def forward(params, x):
        def layer(conv, norm, h, stride):
            w = params[f"{conv}.weight"].transpose(2, 3, 1, 0)
            padding, axes = [(len(w) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            h = lax.conv_general_dilated(h, w, (stride, stride), padding, dimension_numbers=axes)
            h = (h - stored[f"{norm}.running_mean"]) / np.sqrt(stored[f"{norm}.running_var"] + 1e-5)
            return h * params[f"{norm}.weight"] + params[f"{norm}.bias"]

        h = jax.nn.relu(layer("conv1", "bn1", x, 2))
        padding = (0, 0), (1, 1), (1, 1), (0, 0)
        h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
            stride = 2 if f"{block}.downsample.0.weight" in params else 1
            inner = jax.nn.relu(layer(f"{block}.conv1", f"{block}.bn1", h, stride))
            if stride > 1:
                h = layer(f"{block}.downsample.0", f"{block}.downsample.1", h, stride)
            h = jax.nn.relu(h + layer(f"{block}.conv2", f"{block}.bn2", inner, 1))
        return h.mean((1, 2)) @ params["fc.weight"].T + params["fc.bias"]

    return forward, {name: w for name, w in stored.items() if name.endswith(("weight", "bias"))}


def milliseconds(functions, repeats):
    """The median time of each function, as they take turns."""
    return 1e3 * np.median([[fastest(f, 2) for f in functions] for _ in range(repeats)], axis=0)


def against_gradient(name, f, params, x, repeats):
    params, x = jax.device_put((params, x))
    kernel = jax.jit(partial(ntklab.empirical_ntk, f))
    gradient = jax.jit(jax.grad(lambda params, x: f(params, x).sum()))
    with jax.default_matmul_precision("highest"):
        own, other = milliseconds([partial(g, params, x) for g in (kernel, gradient)], repeats)
    print(
        f"{name}, inputs {x.shape}: {own:.0f} ms; gradient {other:.0f} ms; {own / other:.1f} times"
    )


def embedding(repeats):
    """Whole calls, with their tracing and compiling; and under jit."""

    def f(w, tokens):
        return jnp.tanh(w["table"][tokens] @ w["hidden"] / 20).mean(axis=1) @ w["readout"]

    rng, calls = np.random.default_rng(0), []
    for rows in 384, 50_000:
        shapes = {"table": (rows, 384), "hidden": (384, 384), "readout": (384, 1)}
        w = {name: jnp.asarray(rng.standard_normal(shape, "f")) for name, shape in shapes.items()}
        kernel, tokens = partial(ntklab.empirical_ntk, f), rng.integers(0, rows, (48, 16))
        calls += [partial(kernel, w, tokens), partial(jax.jit(kernel), w, tokens)]
    small, small_jit, large, large_jit = milliseconds(calls, repeats)
    print(
        f"An embedding of 384 and of 50,000 rows: {small:.0f} and {large:.0f} ms; under jit "
        f"{small_jit:.1f} and {large_jit:.1f} ms"
    )


def report(repeats):
    embedding(repeats)
    seconds, peak = timed([sys.executable, "-c", LARGE_IMAGES])
    print(f"1,000 images of 128 × 128 × 3: {seconds:.0f} s, {peak / 1e9:.2f} GB")
    rng = np.random.default_rng(0)
    tokens = rng.integers(1000, 30_000, (EXAMPLES, 16))
    against_gradient("MiniLM", minilm.forward, minilm.pretrained_params(1), tokens, repeats)
    for side in 32, 96:
        images = rng.standard_normal((EXAMPLES, side, side, 3), "f")
        against_gradient("ResNet-18", *resnet18(), images, repeats)
