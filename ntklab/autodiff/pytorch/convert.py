"""The public function that turns a PyTorch module into a JAX function and its parameters."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from ntklab._util import tensors
from ntklab._util.checks import Refusal


def from_torch(module: Any, x: Any) -> tuple[Callable[[Any, Any], Array], dict[str, Any]]:
    """A `torch.nn.Module` in evaluation mode, as a JAX function f(params, x) and its weights.

    They serve `empirical_ntk`, `ntk_operator`, `linearize` and `Pretrained`. The outputs and one
    gradient are compared with PyTorch's own on the first examples of x, and a module for which they
    differ is refused. The module, its mode and PyTorch's random state stay as they were.

    Args:
        module: It must return a tensor with a row for each example, or something with `logits`.
            Weights in half precision are computed with in float32.
        x: A batch of tensors or arrays. A mapping, such as a tokenizer's batch, is passed as
            keywords, and a tuple as several arguments. f takes any batch of that form.

    Returns:
        f, and a copy of the module's tensors, by their own names: those with `requires_grad` are in
        params["params"], and only they are differentiated. Any others are in params["frozen"] and
        params["buffers"].

    >>> import ntklab, torch
    >>> x = torch.tensor([[1.0, 2.0], [0.0, 3.0]])
    >>> f, params = ntklab.from_torch(torch.nn.Linear(2, 1, bias=False), x)
    >>> ntklab.empirical_ntk(f, params, x)
    array([[5., 6.],
           [6., 9.]])
    """
    if not tensors.is_module(module):
        raise Refusal(f"module must be a torch.nn.Module, not {type(module).__name__}")
    from ntklab.autodiff.pytorch import agreement
    from ntklab.autodiff.pytorch import module as bridge

    collections = bridge.collections_of(module := bridge.unwrapped(module))
    params = jax.tree.map(lambda tensor: bridge.array_of(tensor).copy(), collections)
    return agreement.checked_function(module, bridge.batch_of(x)), jax.block_until_ready(params)
