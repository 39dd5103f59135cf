"""Refuse a converted module unless its outputs and one gradient are those that PyTorch computes.

torchax can differ from PyTorch in silence: in a default, in a write through a view, or in a
backward pass that the module's author wrote. Both run one copy of the module, on a few examples.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import torch

from ntklab._util import checks, references, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs
from ntklab.autodiff.compiling import quick_jit
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import float64, full_precision
from ntklab.autodiff.pytorch.module import (
    ModuleFunction,
    array_of,
    by_name,
    collections_of,
    ordinary_modes,
)

EXAMPLES = 4
# The relative differences that are allowed. In a large network, rounding switches a few ReLUs.
OUTPUTS_TO, GRADIENTS_TO = 1e-4, 1e-2
NEGLIGIBLE = 1e-3  # an array's gradient counts as at least this share of the largest one


@contextmanager
def plain_torch() -> Iterator[None]:
    """Have PyTorch compute in full float32, and give back its random state afterwards.

    cuDNN would round to TF32, and has no backward pass for an RNN in evaluation mode.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    products = torch.backends.cuda.matmul
    before = torch.backends.cudnn.enabled, products.fp32_precision
    torch.backends.cudnn.enabled, products.fp32_precision = False, "ieee"
    try:
        with ordinary_modes(), torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        torch.backends.cudnn.enabled, products.fp32_precision = before


def few_examples(x: Inputs) -> Inputs:
    """The first EXAMPLES of a batch; or all, if its arrays differ in length as a graph's do."""
    lengths = {np.shape(array)[:1] for array in jax.tree.leaves(x)}
    return inputs.first(x, EXAMPLES) if len(lengths) == 1 and () not in lengths else x


def as_tensors(x: Inputs, like: torch.Tensor) -> Any:
    """A batch on the device of a weight, with floats of its type, and with PyTorch's int64."""

    def converted(array: Any) -> torch.Tensor:
        kind = {"f": like.dtype, "i": torch.int64}.get(array.dtype.kind)
        return torch.tensor(np.array(array), dtype=kind, device=like.device)

    return jax.tree.map(converted, x)


def _trial_weight(weight: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """The weight; or small numbers if it is all zeros, as that would hide other gradients."""
    if not (weight := tensors.widened(weight)).any():
        weight = torch.tensor(0.02 * rng.standard_normal(weight.shape)).to(weight)
    return weight.requires_grad_()


def _compare(name: str, ours: Any, theirs: Any) -> None:
    """Refuse if two pairs (outputs, gradients by name) differ by more than rounding."""
    norm = np.linalg.norm
    if not (difference := norm(ours[0] - theirs[0])) <= OUTPUTS_TO * norm(theirs[0]):
        raise Refusal(
            f"the outputs of {name} in JAX differ from PyTorch's own, by a share of "
            f"{difference / norm(theirs[0]):.1e}. It may draw random numbers even in evaluation "
            "mode, or write into a view of a tensor, which torchax does not always follow"
        )
    least = NEGLIGIBLE * max(map(norm, theirs[1].values()))
    if wrong := [
        weight
        for weight, gradient in theirs[1].items()
        if not norm(ours[1][weight] - gradient) <= GRADIENTS_TO * max(norm(gradient), least)
    ]:
        raise Refusal(
            f"the gradients of {name} in JAX differ from PyTorch's own, in "
            f"{checks.listed(wrong, 4)}. It may have a backward pass of its own, as in a hook or a "
            "torch.autograd.Function, which JAX does not see. Write that with .detach()"
        )


def check_against_torch(f: ModuleFunction, module: torch.nn.Module, x: Inputs) -> None:
    """Compare f(w, x) and the gradient of v · f, for a random v, at the weights w of `module`."""
    name, rng, collections = f.__name__, np.random.default_rng(0), collections_of(module)
    x = few_examples(x)
    with plain_torch():
        weights = {key: _trial_weight(each, rng) for key, each in collections.pop("params").items()}
        rest = {key: tensors.widened(each) for key, each in by_name(collections).items()}
        # A module may write into its buffers, and these are still the user's own.
        copies = {key: rest[key].clone() for key in collections.get("buffers", ())}
        with references.users_code():
            batch = as_tensors(x, first := next(iter(weights.values())))
            output = f.on_tensors(weights | rest | copies, batch)
        if not (output.requires_grad and output.isfinite().all()):
            raise Refusal(
                f"in PyTorch itself, the outputs of {name} on x are not finite, or do not depend "
                "on any of its parameters that has requires_grad"
            )
        v = torch.tensor(rng.standard_normal(output.shape)).to(output)
        gradients = torch.autograd.grad(output, weights, v, materialize_grads=True)  # type: ignore[arg-type]
        theirs = jax.tree.map(tensors.as_numpy, (output, dict(gradients)))

    def in_jax(weights: Any, rest: Any, x: Inputs, v: Any) -> Any:
        values, pull_back = jax.vjp(lambda w: f({"params": w, "frozen": rest}, x), weights)
        return values, pull_back(v.astype(values.dtype))[0]

    is_double = first.dtype == torch.float64
    with float64() if is_double else full_precision():
        weights, rest, v = jax.tree.map(array_of, (weights, rest, v))
        x = inputs.cast(x, np.float64 if is_double else np.float32)
        ours = jax.device_get(quick_jit(in_jax)(weights, rest, x, v))
    _compare(name, ours, theirs)
