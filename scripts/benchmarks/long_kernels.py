"""MiniLM's kernel on long sentences, compiling included, against one gradient on those sentences.

Each is timed in a process of its own, so that its peak memory is known too.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
from benchmarks import minilm
from benchmarks.timing import HERE, fastest, timed

import ntklab

OUTPUTS, EXAMPLES, LENGTHS = 2, 128, (32, 64, 128)
BATCH = 32  # the gradient is summed over batches of this size, whose activations fit in memory


def kernel(params, tokens):
    begun = time.perf_counter()
    ntklab.empirical_ntk(minilm.forward, params, tokens)
    return time.perf_counter() - begun


def gradient(params, tokens):
    """The fastest of three, once it is compiled."""
    compute = jax.jit(jax.grad(lambda params, x: minilm.forward(params, x)[:, 0].sum()))
    with jax.default_matmul_precision("highest"):
        seconds = fastest(partial(compute, jax.device_put(params), tokens[:BATCH]), 3)
    return seconds * len(tokens) / BATCH


def measure(work, examples, length, path):
    tokens = np.random.default_rng(0).integers(1000, 30_000, (examples, length))
    Path(path).write_text(str(globals()[work](minilm.pretrained_params(OUTPUTS), tokens)))


def in_a_process(work, examples, length):
    """The seconds that the work takes, and the process's peak memory."""
    with tempfile.NamedTemporaryFile() as file:
        arguments = work.__name__, examples, length, file.name
        code = f"from benchmarks import long_kernels; long_kernels.measure{arguments}"
        _, peak = timed([sys.executable, "-c", code], cwd=HERE.parent)
        return float(Path(file.name).read_text()), peak


def report(repeats):
    for length in LENGTHS:
        turns = [
            [*in_a_process(kernel, EXAMPLES, length), in_a_process(gradient, EXAMPLES, length)[0]]
            for _ in range(repeats)
        ]
        seconds, peak, one = np.median(turns, axis=0)
        print(
            f"MiniLM, {EXAMPLES} sentences of {length} tokens: {seconds:.0f} s, {peak / 1e9:.1f} "
            f"GB; gradient {one:.1f} s; {seconds / one / OUTPUTS:.1f} gradients for each output",
            flush=True,
        )


def report_many():
    (few, _), (many, peak) = (in_a_process(kernel, n * EXAMPLES, LENGTHS[0]) for n in (1, 10))
    print(
        f"Ten times the sentences: {many:.0f} s, {peak / 1e9:.1f} GB; {many / few:.0f} times as "
        "long, for 100 times the pairs"
    )
