"""A PyTorch module as a JAX function f(params, x), and its tensors as those params.

The params have the form of Flax's variables, so the rest of ntklab knows which arrays are weights:
they are {"params": …, "frozen": …, "buffers": …}, each a dict by PyTorch's own names.
"""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import nn

from ntklab._util import checks, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import current_device, is_traced
from ntklab.autodiff.pytorch.copies import named_tensors, without_weights
from ntklab.autodiff.pytorch.operations import Environment, as_refusals

Collections = dict[str, dict[str, Any]]
"""Tensors or arrays, by their collection and then by their name in the module."""

# A call puts its arrays into a module for a while, and sweeps trace in two threads.
CALLING = threading.RLock()
PLATFORMS = {"cpu": "cpu", "cuda": "gpu"}  # JAX's names for PyTorch's kinds of device


def unwrapped(module: nn.Module) -> nn.Module:
    """The module itself, from within `torch.compile` or a wrapper for several GPUs."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    compiled = dict(module.named_children()).get("_orig_mod")
    return module if compiled is None else unwrapped(compiled)


def collections_of(module: nn.Module) -> Collections:
    """The module's own tensors. A weight that is tied stands once, under its first name."""
    parameters = dict(module.named_parameters())
    if lazy := [name for name, each in parameters.items() if nn.parameter.is_lazy(each)]:
        raise Refusal(f"{checks.listed(lazy, 4)} have no size yet; call the module once, first")
    found: Collections = {
        "params": {name: each for name, each in parameters.items() if each.requires_grad},
        "frozen": {name: each for name, each in parameters.items() if not each.requires_grad},
        "buffers": dict(module.named_buffers()),
    }
    if not found["params"]:
        raise Refusal("no parameter of this module has requires_grad, so nothing of it trains")
    return {collection: named for collection, named in found.items() if named}


def by_name(collections: Collections) -> dict[str, Any]:
    """The tensors or arrays of all collections together."""
    return {name: each for named in collections.values() for name, each in named.items()}


def array_of(tensor: torch.Tensor) -> Array | np.ndarray:
    """A tensor's entries, which the result may share with it. Half precision becomes float32.

    Float32 on JAX's kind of device passes by DLPack. All else passes through NumPy, which also
    keeps 64 bits where JAX would not.
    """
    if tensor.is_meta:
        raise Refusal('the module has tensors on the device "meta"; load its weights first')
    tensor = tensors.widened(tensor).contiguous()
    is_near = PLATFORMS.get(tensor.device.type) == current_device().platform
    if is_near and tensor.dtype == torch.float32:
        return jnp.from_dlpack(tensor)
    return tensors.as_numpy(tensor)


def batch_of(x: Any) -> Inputs:
    """A batch of tensors, arrays or lists, such as a tokenizer's, as a tree of arrays."""
    parts, structure = inputs.flattened(x)
    return structure.unflatten(a if is_traced(a) else checks.finite("x", a) for a in parts)


def _arguments(module: nn.Module, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A mapping as keywords and a tuple as several arguments, unless the module takes it whole."""
    if isinstance(x, Mapping | tuple):
        spread = ((), dict(x)) if isinstance(x, Mapping) else (x, {})
        try:
            inspect.signature(module.forward).bind(*spread[0], **spread[1])
            return spread
        except TypeError:
            pass
    return (x,), {}


def _output_in(result: Any) -> torch.Tensor:
    """The one tensor that counts as the output, in what a module returns."""
    if isinstance(result, Mapping):
        found = result.get("logits")
    elif isinstance(result, tuple) and len(result) == 1:
        found = result[0]
    else:
        found = getattr(result, "logits", result)
    if not isinstance(found, torch.Tensor):
        parts = f" with {checks.listed(result)}" if isinstance(result, Mapping) else ""
        raise Refusal(
            f"the module must return one tensor, or something with logits, not a "
            f"{type(result).__name__}{parts}; wrap it in a module that picks the output you mean"
        )
    return found


def called(module: nn.Module, x: Any) -> torch.Tensor:
    """The module's output on a batch of tensors."""
    arguments, keywords = _arguments(module, x)
    return _output_in(module(*arguments, **keywords))


@contextmanager
def ordinary_modes() -> Iterator[None]:
    """Leave any `no_grad`, `inference_mode` or `autocast` from which the user called ntklab."""
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, PLATFORMS):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


class ModuleFunction:
    """f(params, x), for a module in evaluation mode. It keeps a copy, without the weights."""

    def __init__(self, evaluated: nn.Module, name: str) -> None:
        self.__name__, self.module = name, without_weights(evaluated)
        self.names = set(named_tensors(evaluated))

    def __call__(self, params: Collections, x: Inputs) -> Array:
        checks.not_torch("params", *jax.tree.leaves(params))
        is_whole = isinstance(params, Mapping) and all(
            isinstance(c, Mapping) for c in params.values()
        )
        if not is_whole or by_name(params).keys() != self.names:
            raise Refusal(
                'f takes the whole params that from_torch gave, with "params" and any "frozen" and '
                '"buffers". To change the weights alone, pass params | {"params": weights}'
            )
        arrays = jax.tree.map(jnp.asarray, (by_name(params), batch_of(x)))
        with CALLING, ordinary_modes(), jax.numpy_rank_promotion("allow"):
            with jax.core.eval_context():  # it makes a random key
                environment = Environment()
            with as_refusals(self.__name__), environment:
                named, batch = jax.tree.map(environment.j2t_iso, arrays)
                result = torch.func.functional_call(
                    self.module, named, *_arguments(self.module, batch)
                )
                output: Array = environment.t2j_iso(_output_in(result))
        # On a batch of one, a bare `.squeeze()` takes the examples' axis too.
        is_one = {array.shape[:1] for array in jax.tree.leaves(arrays[1])} == {(1,)}
        return output[None] if is_one and output.shape[:1] != (1,) else output
