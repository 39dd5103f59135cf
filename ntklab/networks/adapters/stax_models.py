"""The built-in convnet and resnet, as networks of stax layers.

Each takes its depth, activation and scales from the MLP `like`. To add a model, add a function
here, and a row each to `config.descriptions.custom.BUILT_IN` and `config.model.FAMILIES`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from ntklab.config.descriptions.mlp import MLP
from ntklab.kernels import _neural_tangents, hermite

StaxNetwork = tuple[Callable[..., Any], ...]
TERMS = 640  # the length of an activation's series. It serves pre-activation variances up to 10


def _parts(like: MLP) -> tuple[Any, dict[str, Any], StaxNetwork]:
    """The module stax, the keywords for its dense and convolutional layers, and the activation."""
    b_std, style = like.b_std if like.bias else None, like.scaling.stax_name
    scales = {"W_std": like.w_std, "b_std": b_std, "parameterization": style}
    return _neural_tangents.load("stax"), scales, hermite.activation_layer(like.activation, TERMS)


def convnet(width: int, outputs: int, like: MLP) -> StaxNetwork:
    """`depth` convolutions of 3 × 3 with `width` channels, each halving the image; a readout."""
    stax, scales, phi = _parts(like)
    convolution = partial(stax.Conv, width, (3, 3), (2, 2), "SAME", **scales)
    hidden = [convolution(), phi] * like.depth
    return stax.serial(*hidden, stax.Flatten(), stax.Dense(outputs, **scales))


def resnet(width: int, outputs: int, like: MLP) -> StaxNetwork:
    """A dense layer, `depth - 1` blocks z ← z + Dense(φ(z)) / sqrt(depth); a readout of φ(z)."""
    stax, scales, phi = _parts(like)
    small = scales | {"W_std": like.w_std / like.depth**0.5}
    branch = stax.serial(phi, stax.Dense(width, **small))
    block = stax.serial(stax.FanOut(2), stax.parallel(branch, stax.Identity()), stax.FanInSum())
    first, blocks = stax.Dense(width, **scales), [block] * (like.depth - 1)
    return stax.serial(stax.Flatten(), first, *blocks, phi, stax.Dense(outputs, **scales))


@cache
def kernel_of(name: str, like: MLP) -> Callable[..., Any]:
    """The stax `kernel_fn` of the built-in model `name`: one for all widths, compiled once."""
    return globals()[name](1, 1, like)[2]


def square_matrices(paths: Sequence[str]) -> list[str]:
    """The paths of a built-in model's weight matrices that lie between hidden layers.

    A stax layer holds (W, b), so the path of each W ends in "/0".
    """
    return [path for path in paths if path.endswith("/0")][1:-1]
