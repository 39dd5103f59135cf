"""What a `Watch` reads of a PyTorch module that trains in the user's loop."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ntklab._util import checks, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff.pytorch.convert import from_torch

IGNORED_BY_TORCH = -100  # the class that PyTorch's losses leave out, where ntklab's leave out -1


def _with_classes_last(f: Callable[..., Any], shape: tuple[int, ...], y: np.ndarray) -> Any:
    """f, whose outputs have this `shape`, with the axis of the classes that y names at the end.

    PyTorch's losses have it second, and language models last.
    """
    if len(shape) < 3 or y.shape != (shape[0], *shape[2:]):
        return f
    if y.shape == shape[:-1]:
        raise Refusal(
            f"the outputs have the shape {shape}, so the classes of y could be on their second "
            "axis or on their last; watch examples of another length or size, or leave out y"
        )

    def moved(params: Any, x: Any) -> Any:
        return jax.numpy.moveaxis(f(params, x), 1, -1)

    moved.__name__ = f.__name__
    return moved


class WatchedModule:
    """A module at its initial weights, as the function, the parameters and the labels of a watch.

    Attributes:
        f: Its function f(params, x).
        params: Its tensors. All parameters count as weights, since a frozen one may train later.
        y: The labels, with -1 for a position that is ignored; or None.
        may_train: The names of the parameters that have had `requires_grad` at any time so far.
    """

    def __init__(self, module: Any, x: Any, y: Any) -> None:
        self.f, self.params = from_torch(module, x)
        self.may_train, self.y = set(self.params["params"]), y if y is None else tensors.as_numpy(y)
        self.params["params"] |= self.params.pop("frozen", {})
        if self.y is not None and self.y.dtype.kind in "iu":
            self.y = np.where(self.y == IGNORED_BY_TORCH, -1, self.y.astype(int))
            shape = jax.eval_shape(lambda params: self.f(params, x), self.params).shape
            self.f = _with_classes_last(self.f, shape, self.y)
        named = self._parameters_of(module)
        self._in_full_precision = {name for name, w in named.items() if w.element_size() >= 4}

    @staticmethod
    def _parameters_of(module: Any) -> dict[str, Any]:
        from ntklab.autodiff.pytorch.module import unwrapped

        if not tensors.is_module(module):
            raise Refusal("this watch is for PyTorch; call it as watch(module, step)")
        return dict(unwrapped(module).named_parameters())

    def present(self, module: Any) -> Any:
        """The module's tensors as they are now, in the tree of `params`."""
        from ntklab.autodiff.pytorch.module import array_of, unwrapped

        named = self._parameters_of(module)
        halves = [name for name, weight in named.items() if weight.element_size() < 4]
        if cast := [name for name in halves if name in self._in_full_precision]:
            raise Refusal(
                f"{checks.listed(cast, 4)} are in half precision, and were not, so rounding would "
                "decide their change; make the watch from weights of the type you train"
            )
        self.may_train |= {name for name, weight in named.items() if weight.requires_grad}
        buffers = dict(unwrapped(module).named_buffers())
        return jax.tree.map(array_of, {"params": named, "buffers": buffers})
