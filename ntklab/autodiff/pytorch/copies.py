"""Copies of a user's PyTorch module, so that ntklab never runs or changes the module itself."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ntklab._util import tensors
from ntklab._util.checks import Refusal

OUT_OF_REACH = (
    "uses a tensor that ntklab cannot put its own in place of. If a lambda, a hook or a patched "
    "forward calls one of its layers, make that a method or a submodule. If the tensor is in a "
    "list, use register_buffer"
)


def named_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The module's parameters and buffers. One that is tied stands once, under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


class _CopyingAnyTensor(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that has a gradient's history, such as a kept activation."""

    def __torch_function__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__:
            return tensors.widened(given[0]).clone()
        return function(*given, **named or {})


def _copy(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> nn.Module:
    """A copy that has `convert(tensor)` in the place of each parameter and buffer."""
    copies: dict[int, Any] = {id(each): convert(each) for each in module.buffers()}
    copies |= {id(w): nn.Parameter(convert(w), w.requires_grad) for w in module.parameters()}
    try:
        with _CopyingAnyTensor():
            return deepcopy(module, copies)
    except Exception as error:
        remedy = "Keep what cannot be copied, such as an open file, outside it"
        raise Refusal(f"the module cannot be copied: {error}. {remedy}") from error


def for_evaluation(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode, in float32 or better, and out of accelerate's mixed precision."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise Refusal("TorchScript cannot run in JAX; pass the module from before torch.jit")
    copy = _copy(module, lambda tensor: tensors.widened(tensor).clone())
    for part in copy.modules():
        if unmixed := vars(part).get("_original_forward"):
            part.forward = unmixed
    copy.eval()
    return copy


def without_weights(module: nn.Module) -> nn.Module:
    """A copy whose parameters and buffers have no entries, and so take no memory."""
    return _copy(module, lambda tensor: torch.empty_like(tensor, device="meta"))


def drop_observers_when_called(module: nn.Module) -> None:
    """Have each forward hook of a copy remove itself once it has returned nothing.

    Such a hook records activations, and would fill the user's lists with JAX's tracers.
    """

    def once(hooks: dict[int, Any], number: int, hook: Any) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            hooks[number] = hook
            if (result := hook(*arguments)) is None:
                del hooks[number]
            return result

        return call

    for hooks in (part._forward_hooks for part in module.modules()):
        hooks.update({number: once(hooks, number, hook) for number, hook in hooks.items()})


class Untouched(TorchFunctionMode):
    """Refuses any operation on a tensor of this module, while a copy of it runs.

    `deepcopy` does not copy functions. So a copy's lambda still calls the original's layers, whose
    weights would be constants to JAX, and be missing from the kernel.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.name = type(original).__name__
        self.theirs = set(map(id, named_tensors(original).values()))

    def __torch_function__(self, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if not self.theirs.isdisjoint(map(id, tree_leaves((given, named)))):
            raise Refusal(f"{self.name} {OUT_OF_REACH}")
        return function(*given, **named or {})
