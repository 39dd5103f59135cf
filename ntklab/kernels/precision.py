"""Kernel algebra is float64, whatever the training dtype and the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")
AnyArray = jax.Array | np.ndarray


def current_device() -> Any:
    """The device on which JAX would now place a new array."""
    chosen = jax.default_device.value
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


@contextmanager
def float64() -> Iterator[None]:
    """Compute in float64: on the current device, or on the host if that is a TPU."""
    device = current_device()
    if device.platform == "tpu":
        device = jax.local_devices(backend="cpu")[0]
    with jax.enable_x64(True), jax.default_device(device), jax.default_matmul_precision("highest"):
        yield


def widened(tree: Tree, index: Any = ()) -> Tree:
    """Each `array[index]` in float64: still on a GPU, or else in NumPy, which compiles nothing.

    Call it, and use the result, under `float64()`.
    """
    view: Any = np.asarray if current_device().platform == "cpu" else jnp.asarray
    return jax.tree.map(lambda array: view(array)[index].astype(float), tree)
