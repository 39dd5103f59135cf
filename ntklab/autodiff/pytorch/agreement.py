"""Refuse a converted module unless its outputs and one gradient are those that PyTorch computes.

torchax can differ from PyTorch in silence: in a default, in a write through a view, or in a
backward pass that the module's author wrote. So both run the module, on a few examples.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import torch
from torch import nn

from ntklab._util import checks, references, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs
from ntklab.autodiff.compiling import quick_jit
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import float64, full_precision
from ntklab.autodiff.pytorch import copies
from ntklab.autodiff.pytorch.module import (
    ModuleFunction,
    array_of,
    called,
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


def changed_tensors(before: Mapping[str, torch.Tensor], module: nn.Module) -> list[str]:
    """The names of those tensors that differ from the module's present ones."""
    now = copies.named_tensors(module)
    pairs = {name: (tensors.widened(each), now.get(name)) for name, each in before.items()}
    return [n for n, (old, new) in pairs.items() if new is None or not torch.equal(old, new)]


def _compare(name: str, ours: Any, theirs: Any) -> None:
    """Refuse if two pairs (outputs, gradients by name) differ by more than rounding."""
    norm = np.linalg.norm
    if not (difference := norm(ours[0] - theirs[0])) <= OUTPUTS_TO * norm(theirs[0]):
        raise Refusal(
            f"the outputs of {name} in JAX differ from PyTorch's own, by a share of "
            f"{difference / norm(theirs[0]):.1e}. It may draw random numbers even in evaluation "
            "mode, use autocast, write into a view of a tensor, or keep a Python number that "
            "differs between seeds"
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


def _in_torch(module: nn.Module, copy: nn.Module, x: Inputs) -> tuple[Any, Any, Any]:
    """Run a module's `copy`. Give its tensors, a random v, and (f, the gradient of v · f)."""
    name, rng = type(module).__name__, np.random.default_rng(0)
    weights, parameters = collections_of(copy)["params"], dict(module.named_parameters())
    if changed := changed_tensors(parameters, copy):
        raise Refusal(
            f"eval() changes the weights of {name}: {checks.listed(changed, 4)}. If it merges an "
            "adapter, as loralib does, build it with merge_weights=False"
        )
    for weight in (each.data for each in weights.values() if not each.any()):
        weight += torch.tensor(0.02 * rng.standard_normal(weight.shape)).to(weight)
    before = jax.tree.map(lambda tensor: tensor.detach().clone(), collections_of(copy))
    copies.drop_observers_when_called(copy)
    batch = as_tensors(x, next(iter(weights.values())))
    try:
        with references.users_code(), copies.Untouched(module):
            output = called(copy, batch)
    except RuntimeError as error:
        error.add_note("That was in PyTorch, in a copy of the module that has no half precision.")
        raise
    if changed := changed_tensors(before["params"] | before.get("frozen", {}), copy):
        raise Refusal(
            f"{name} rewrites its own weights when it is called, as a max_norm does: "
            f"{checks.listed(changed, 4)}. Do that after the optimizer's step instead"
        )
    if not (output.requires_grad and output.isfinite().all()):
        raise Refusal(
            f"in PyTorch itself, the outputs of {name} on x are not finite, or do not depend on "
            "any of its parameters that has requires_grad"
        )
    v = torch.tensor(rng.standard_normal(output.shape)).to(output)
    gradients = torch.autograd.grad(output, weights, v, materialize_grads=True)  # type: ignore[arg-type]
    return before, v, jax.tree.map(tensors.as_numpy, (output, dict(gradients)))


def checked_function(
    module: nn.Module, x: Inputs, f: ModuleFunction | None = None
) -> ModuleFunction:
    """The module's JAX function, if that agrees with PyTorch on x. `f` is that function, if made.

    Arrays of zeros get small values for the comparison, as they would hide other gradients.
    """
    x = few_examples(x)
    with plain_torch():
        params, v, theirs = _in_torch(module, copy := copies.for_evaluation(module), x)
        function = f or ModuleFunction(copy, type(module).__name__)
    del copy

    def in_jax(params: Any, x: Inputs, v: Any) -> Any:
        values, pull_back = jax.vjp(lambda w: function(params | {"params": w}, x), params["params"])
        return values, pull_back(v.reshape(values.shape).astype(values.dtype))[0]

    is_double = any(each.dtype == torch.float64 for each in params["params"].values())
    with float64() if is_double else full_precision():
        params, v = jax.tree.map(array_of, (params, v))
        x = inputs.cast(x, np.float64 if is_double else np.float32)
        ours = jax.device_get(quick_jit(in_jax)(params, x, v))
    _compare(function.__name__, ours, theirs)
    return function
