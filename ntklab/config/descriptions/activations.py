"""The nonlinearities of the built-in networks. To add one, add a row to ACTIVATIONS."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

LEAK = 0.01  # the slope of leaky_relu below zero, as in JAX and PyTorch


@dataclass(frozen=True)
class Activation:
    """A nonlinearity φ and its slope φ', which both take NumPy's arrays and JAX's alike."""

    function: Callable[[Any], Any]
    slope: Callable[[Any], Any]
    layer: Callable[[Any], Any] | None = None
    """Given neural-tangents' `stax` module, returns the layer for φ, which knows its limit kernel.
    Without one, that kernel is a Hermite series, and φ must be as smooth as tanh."""
    kink: tuple[float, float] | None = None
    """The slopes below and above zero, if φ is two straight lines that meet there."""


def special_functions(z: Any) -> Any:
    """The special functions for this kind of array: SciPy's, or JAX's."""
    return import_module("scipy.special" if isinstance(z, np.ndarray) else "jax.scipy.special")


def _namespace(z: Any) -> Any:
    """numpy or jax.numpy, whichever this array belongs to."""
    return z.__array_namespace__()


def _kinked(below: float, above: float) -> Activation:
    """The activation that has these slopes below and above zero."""

    def slope(z: Any) -> Any:
        rises = (z > 0).astype(z.dtype)
        return below + (above - below) * rises if (below, above) != (0, 1) else rises

    return Activation(
        lambda z: z * slope(z), slope, lambda stax: stax.ABRelu(below, above), (below, above)
    )


def _normal_cdf(z: Any) -> Any:
    return special_functions(z).erfc(-z / math.sqrt(2)) / 2


def _silu_slope(z: Any) -> Any:
    gate = special_functions(z).expit(z)
    return gate * (1 + z * (1 - gate))


ACTIVATIONS = {
    "relu": _kinked(0, 1),
    "erf": Activation(
        lambda z: special_functions(z).erf(z),
        lambda z: 2 / math.sqrt(math.pi) * _namespace(z).exp(-z * z),
        lambda stax: stax.Erf(),
    ),
    "gelu": Activation(
        lambda z: z * _normal_cdf(z),
        lambda z: _normal_cdf(z) + z * _namespace(z).exp(-z * z / 2) / math.sqrt(2 * math.pi),
        lambda stax: stax.Gelu(),
    ),
    "tanh": Activation(lambda z: _namespace(z).tanh(z), lambda z: 1 - _namespace(z).tanh(z) ** 2),
    "silu": Activation(lambda z: z * special_functions(z).expit(z), _silu_slope),
    "leaky_relu": _kinked(LEAK, 1),
    "abs": _kinked(-1, 1),
    "sin": Activation(
        lambda z: _namespace(z).sin(z), lambda z: _namespace(z).cos(z), lambda stax: stax.Sin()
    ),
    "identity": Activation(
        lambda z: z, lambda z: _namespace(z).ones_like(z), lambda stax: stax.Identity()
    ),
}
