"""Which family makes the networks of which description."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ntklab import references
from ntklab.checks import Refusal
from ntklab.families import vetting
from ntklab.families.function import FunctionNetwork
from ntklab.families.mlp import MLPNetwork
from ntklab.families.network import Network
from ntklab.model.custom import AnyModel, Model
from ntklab.model.mlp import MLP

FAMILIES: dict[type, Callable[..., Network]] = {MLP: MLPNetwork.of, Model: FunctionNetwork}
DEEPEST = 1000  # tracing and compiling take seconds a hundred layers


def network_of(
    model: AnyModel,
    width: int,
    input_shape: tuple[int, ...],
    outputs: int,
    trainable: tuple[str, ...] | None = None,
    dtype: str = "float32",
) -> Network:
    """The network at this width.

    For a built-in model, or for one whose code is `loaded` already, the same object comes back, and
    with it its compiled programs.
    """
    if (depth := model.record().get("depth", 1)) > DEEPEST:
        raise Refusal(f"model.depth is {depth:,}, and ntklab's limit is {DEEPEST:,}; lower it")
    if model.source == "convnet" and len(input_shape) != 3:
        raise Refusal(
            "convnet needs images, and these examples are flat; use digits, arrays of shape "
            "(examples, height, width[, channels]), or set data.image_shape"
        )
    return _network(
        model.loaded(references.Loader()), width, input_shape, outputs, trainable, dtype
    )


@lru_cache(maxsize=256)
def _network(model: AnyModel, *sizes: Any) -> Network:
    with jax.enable_x64(sizes[-1] == "float64"):
        return FAMILIES[type(model)](model, *sizes)


def vet(
    model: AnyModel, network: Network, other: Network | None, x: Float[np.ndarray, "P ..."]
) -> None:
    """Try a user's model on some inputs. `other` is the same at another width, if widths vary."""
    if not references.is_code(model.source):
        return
    name = references.name_of(model.source)
    if other and other.layout.count() == network.layout.count():
        raise Refusal(
            f"the width changes nothing in {name}: it has {network.layout.count()} parameters at "
            f"widths {network.layout.width} and {other.layout.width}; use build's argument `width`"
        )
    with jax.enable_x64(x.dtype == np.float64):
        start = network.start([jax.random.key(0)], x, None)
        weights = [leaf[0] for leaf in jax.device_get(jax.tree.leaves(start))]
        vetting.check_separate(name, network.apply, weights, x)
