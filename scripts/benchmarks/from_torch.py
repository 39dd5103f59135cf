"""The kernel of MiniLM as transformers gives it: against the hand-written one, and against PyTorch.

PyTorch's two ways are those of its tutorial "Neural Tangent Kernels": a contraction of Jacobians,
and products of the kernel with unit vectors. Each runs in a process of its own, under a limit on
its memory. It needs: pip install ".[torch]" transformers
"""

import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import psutil
import torch
from benchmarks import minilm
from benchmarks.large_kernels import milliseconds
from benchmarks.timing import HERE, fastest
from torch.func import functional_call, jacrev, jvp, vjp, vmap
from transformers import AutoModelForSequenceClassification

import ntklab

EXAMPLES, TOKENS = 32, 16


def model_and_tokens():
    """MiniLM with one output, and sentences of which half end in padding."""
    torch.manual_seed(0)
    # vmap has no forward mode for PyTorch's fused attention.
    options = {"num_labels": 1, "attn_implementation": "eager"}
    model = AutoModelForSequenceClassification.from_pretrained(minilm.NAME, **options)
    tokens = np.random.default_rng(0).integers(1000, 30_000, (EXAMPLES, TOKENS))
    tokens[::2, -5:] = model.config.pad_token_id
    return model, tokens


def batch_of(tokens):
    return {"input_ids": tokens, "attention_mask": tokens > 0}


def by_contraction(output, weights, x):
    jacobians = vmap(jacrev(output), (None, 0))(weights, x).values()
    return sum(rows @ rows.T for rows in (each.flatten(1) for each in jacobians))


def by_products(output, weights, x):
    def entry(one, two):
        value, pull_back = vjp(lambda w: output(w, one), weights)
        return jvp(lambda w: output(w, two), (weights,), pull_back(torch.ones_like(value)))[1]

    return vmap(vmap(entry, (None, 0)), (0, None))(x, x)


WAYS = {way.__name__: way for way in (by_contraction, by_products)}


def in_pytorch(way, repeats):
    """Print the seconds that this way takes, and its kernel's norm."""
    model, tokens = model_and_tokens()
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def output(weights, tokens):  # a mask of floats spares transformers a branch that vmap lacks
        mask = torch.where(tokens > 0, 0.0, -1e9)[None, None, None]
        return functional_call(model, weights, (tokens[None], mask)).logits[0, 0]

    kernel = partial(WAYS[way], output, weights, torch.tensor(tokens))
    print(kernel().norm().item(), fastest(kernel, repeats))


def report(repeats):
    model, tokens = model_and_tokens()
    begun = time.perf_counter()
    f, params = ntklab.from_torch(model, batch_of(tokens))
    converted = time.perf_counter()
    norm = np.linalg.norm(ntklab.empirical_ntk(f, params, batch_of(tokens)))
    whole = time.perf_counter() - converted
    by_hand = minilm.forward, jax.device_put(minilm.pretrained_params(1)), tokens
    whole_by_hand = fastest(partial(ntklab.empirical_ntk, *by_hand), 1)
    print(
        f"MiniLM from PyTorch, {EXAMPLES} examples of {TOKENS} tokens: converting "
        f"{converted - begun:.1f} s; a first kernel {whole:.1f} s; by hand {whole_by_hand:.1f} s"
    )
    kernels = [
        partial(jax.jit(partial(ntklab.empirical_ntk, function)), weights, x)
        for function, weights, x in ((f, params, batch_of(tokens)), by_hand)
    ]
    own, other = milliseconds(kernels, repeats) / 1e3
    print(f"  compiled: {own:.2f} s; by hand {other:.2f} s; {own / other:.2f} times as long")
    room = int(0.75 * psutil.virtual_memory().total)
    for way in WAYS:
        code = f"from benchmarks import from_torch; from_torch.in_pytorch({way!r}, {repeats})"
        limit = f"import resource as r; r.setrlimit(r.RLIMIT_DATA, ({room}, {room})); "
        command = [sys.executable, "-c", limit + code]
        done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
        if "allocate memory" in done.stderr:
            print(f"  PyTorch {way}: out of memory, with {room / 1e9:.0f} GB")
            continue
        if done.returncode:
            sys.exit(done.stderr)
        their_norm, seconds = map(float, done.stdout.split()[-2:])
        if not abs(their_norm / norm - 1) < 1e-3:
            sys.exit(f"PyTorch's kernel has the norm {their_norm}, and ntklab's {norm}.")
        print(f"  PyTorch {way}: {seconds:.2f} s; ntklab is {seconds / own:.1f} times as fast")
