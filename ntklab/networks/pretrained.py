"""A network that starts from given weights.

The user describes it by a `Pretrained`: a function f(params, x) with its weights. So the network's
`functions.init` ignores its arguments and returns those weights, and all seeds start alike. It has
no width, and hence no `limit`, the kernel at infinite width.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from ntklab.autodiff.compiling import quick_jit
from ntklab.autodiff.function import Params
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_key
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.network import Network, sharding_of


def _repeated(network: Network, params: Params, seeds: int) -> Params:
    """Repeat the parameters along a new leading axis of `seeds`.

    `network` is unused here: `quick_jit` keeps the compiled program with it.
    """
    return jax.tree.map(lambda array: jnp.broadcast_to(array, (seeds, *array.shape)), params)


class PretrainedNetwork(FunctionNetwork):
    """The network of a `Pretrained`. Its weights never become constants of a compiled program."""

    is_pretrained, limit = True, None
    why_no_limit = "a pretrained model has no width"

    @property
    def _arrays(self) -> list[Any]:
        """The arrays of the parameters, as the user gave them."""
        return self._split(self.functions.init(None, None))[1]  # type: ignore[arg-type]

    def start(self, keys: Sequence[Array], x: Inputs, mesh: Mesh | None) -> Params:
        """The given weights, once for each key."""
        shardings = mesh and jax.tree.map(lambda leaf: sharding_of(leaf.shape, mesh), self.shapes)
        params = jax.device_get(self.init(keys[0], x))  # wherever the user had placed them
        repeated = quick_jit(_repeated, static_argnums=2, out_shardings=shardings)
        return repeated(self, params, len(keys))

    @cached_property
    def weights_hash(self) -> str:
        """The SHA-256 hash of the given arrays."""
        digest = hashlib.sha256()
        for array in self._arrays:
            digest.update(
                np.asarray(jax.random.key_data(array) if is_key(array) else array).tobytes()
            )
        return digest.hexdigest()

    @cached_property
    def zero_layers(self) -> list[int | str]:
        """The trained layers that start at zero, as LoRA's do."""
        pairs = zip(self.layout.leaves, self._arrays, strict=True)
        zeros = [
            leaf.layer for leaf, array in pairs if leaf.trained and not np.asarray(array).any()
        ]
        return [self.layout.layers[layer] for layer in zeros]  # type: ignore[index]
