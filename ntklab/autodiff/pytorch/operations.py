"""The environment in which PyTorch's operations compute on JAX arrays.

Inside it a module runs as it is written, on torchax's tensors, which wrap JAX's arrays or tracers.
This file has what ntklab changes in torchax: a few operations, and the treatment of devices and of
`torch.no_grad`.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from jaxtyping import Float, Int
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from ntklab._util.checks import Refusal
from ntklab._util.tensors import as_numpy
from ntklab.autodiff.pytorch.copies import OUT_OF_REACH
from ntklab.autodiff.pytorch.loading import torchax

WRAPPERS = torchax.tensor.Tensor, torchax.view.View
NEEDS_VALUES = (  # what JAX raises if Python asks for the value of what is being traced
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def _embedding(
    table: Float[Array, "rows columns"],
    tokens: Int[Array, "*places"],
    padding_idx: int = -1,
    *_: Any,
) -> Float[Array, "*places columns"]:
    """The tokens' rows. That of `padding_idx` gets no gradient.

    torchax zeroes that row in the table's whole gradient, which hides the lookup from the kernel.
    """
    rows = jnp.take(table, tokens, axis=0)
    if padding_idx < 0:
        return rows
    return jnp.where((tokens == padding_idx)[..., None], lax.stop_gradient(rows), rows)


def _linear(input: Array, weight: Array, bias: Array | None = None) -> Array:
    """x Wᵀ + b. The arguments have PyTorch's names, since a module may give them as keywords."""
    product = jnp.tensordot(input, weight, (-1, -1))
    return product if bias is None else product + bias


def _attention(
    query: Float[Array, "... L E"],
    key: Float[Array, "... S E"],
    value: Float[Array, "... S V"],
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Float[Array, "... L V"]:
    """softmax(scale · Q Kᵀ + mask) V. A query that may see nothing gets 0, and not NaN."""
    if dropout_p:
        raise NotImplementedError("its attention has dropout even in evaluation mode")
    if enable_gqa:
        key, value = (a.repeat(query.shape[-3] // a.shape[-3], axis=-3) for a in (key, value))
    scores = query @ key.swapaxes(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    if attn_mask is None:
        return jax.nn.softmax(scores) @ value
    if attn_mask.dtype != bool:
        scores, attn_mask = scores + attn_mask, attn_mask > -jnp.inf
    sees_any = attn_mask.any(axis=-1, keepdims=True)
    scores = jnp.where(attn_mask, scores, jnp.where(sees_any, -jnp.inf, 0))
    return jnp.where(sees_any, jax.nn.softmax(scores) @ value, 0)


# To add or mend an operation, add a row: PyTorch's function, and one of JAX arrays.
OPERATIONS: dict[Any, Callable[..., Array]] = {
    torch.ops.aten.embedding.default: _embedding,
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
}


def _is_cut_off() -> bool:
    """Whether the module is in `torch.no_grad`, or in `torch.inference_mode`.

    The forward pass of a `torch.autograd.Function` has no gradients either, but is differentiated.
    It differs in that it also turns off forward mode.
    """
    has_forward_mode = torch.autograd.forward_ad._is_fwd_grad_enabled()
    return torch.is_inference_mode_enabled() or (has_forward_mode and not torch.is_grad_enabled())


@contextmanager
def as_refusals(name: str) -> Iterator[None]:
    """Turn what goes wrong while a module runs in JAX into a refusal that names the cause."""
    try:
        yield
    except Refusal:
        raise
    except NEEDS_VALUES as error:
        raise Refusal(
            f"{name} reads a tensor's values in Python, as `if`, .item() and packed sequences do, "
            "or makes a shape from them. JAX cannot trace that; use torch.where and masks"
        ) from error
    except torchax.tensor.OperatorNotFound as error:
        remedy = "Write that part of the module with other operations"
        raise Refusal(f"{name} uses an operation that torchax lacks: {error}. {remedy}") from error
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise Refusal(f"{name} cannot run through torchax on these inputs. {cause}") from error


class Environment(torchax.tensor.Environment):  # type: ignore[name-defined]
    """torchax's environment, in which every tensor is JAX's, whichever device the module names."""

    def __init__(self) -> None:
        super().__init__()
        # PyTorch's whole numbers have 64 bits, and JAX says at each one that it keeps 32.
        warnings.filterwarnings("ignore", "Explicitly requested dtype", module="torchax")
        for theirs, ours in OPERATIONS.items():
            self.override_op_definition(theirs, self._on_tensors(ours))

    def _on_tensors(self, operation: Callable[..., Array]) -> Callable[..., Any]:
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            arguments, keywords = self.t2j_iso((arguments, keywords))
            return self.j2t_iso(operation(*arguments, **keywords))

        return wrapped

    def _should_use_torchax_tensor(self, device: Any) -> bool:
        return True

    def _is_same_device(self, tensor: Any, device: Any) -> bool:
        return True

    def _wrapped(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that is no parameter or buffer, such as a fixed mask, as a constant."""
        if isinstance(tensor, WRAPPERS):
            return tensor
        if tensor.is_meta:
            raise Refusal(f"the module {OUT_OF_REACH}")
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            return self.j2t_iso(jnp.asarray(as_numpy(tensor)))  # type: ignore[no-any-return]

    def dispatch(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """Carry out one of PyTorch's operations."""
        if any(isinstance(each, WRAPPERS) for each in tree_leaves((arguments, keywords))):
            arguments, keywords = tree_map_only(torch.Tensor, self._wrapped, (arguments, keywords))
        result = super().dispatch(function, types, arguments, keywords)
        if _is_cut_off():
            for tensor in tree_leaves(result):
                is_new = all(tensor is not given for given in tree_leaves(arguments))
                if is_new and isinstance(tensor, torchax.tensor.Tensor):
                    tensor.apply_jax_(lax.stop_gradient)
        return result
