"""Recognize PyTorch's tensors and modules, and read a tensor, without ever importing PyTorch.

If the user has not imported it, nothing that they pass can be one of its objects.
"""

import sys
from typing import Any

import numpy as np

CONVERT = (
    "convert the module with f, params = ntklab.from_torch(module, x), and pass those. To follow a "
    "PyTorch loop, use ntklab.Watch.from_torch(module, x)"
)


def is_tensor(value: Any) -> bool:
    """Whether this is a `torch.Tensor`."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_module(value: Any) -> bool:
    """Whether this is a `torch.nn.Module`."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def widened(tensor: Any) -> Any:
    """A tensor without its gradient's history, and in float32 if its floats are narrower."""
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.detach().float() if is_narrow else tensor.detach()


def as_numpy(value: Any) -> np.ndarray:
    """`np.asarray`, also for a tensor that needs gradients, is in bfloat16, or lies on a GPU."""
    if isinstance(value, list | tuple) and value and is_tensor(value[0]):
        return np.asarray(list(map(as_numpy, value)))
    return widened(value).numpy(force=True) if is_tensor(value) else np.asarray(value)  # type: ignore[no-any-return]
