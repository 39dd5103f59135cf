"""A cell's random keys, and the initial weights that they give.

A *cell* is one network of a sweep. Its coordinates are whole numbers, such as its width and the
number of its seed. A `Setup` is one network's model, width and training settings, with its data.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Int

from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.function import Params
from ntklab.autodiff.jax_tools import current_device
from ntklab.training.setup import Setup

STEP_KEYS = 1  # folded into a cell's key, for the random keys of its steps


@brief_jit()
def _folded(numbers: Int[np.ndarray, " n"]) -> Array:
    """The random key of the first number, with each of the other numbers folded in."""
    first = jax.random.key(numbers[0])
    return lax.scan(lambda key, n: (jax.random.fold_in(key, n), None), first, numbers[1:])[0]


def cell_key(base_seed: int, *coordinates: int) -> Array:
    """A random key that depends on a cell's coordinates, and not on which other cells there are."""
    return _folded(np.array([base_seed, *coordinates], np.uint32))


def mesh_of(count: int) -> Mesh | None:
    """A mesh of `count` devices of the current kind, to spread a network over; None for one."""
    devices = jax.local_devices(backend=current_device().platform)[:count]
    return Mesh(np.array(devices), ("width",)) if count > 1 else None


def initial_weights(setup: Setup, seeds: Sequence[Sequence[int]]) -> Params:
    """The w₀ of each seed, stacked along a leading axis. A seed is a cell's coordinates."""
    keys, x = [cell_key(*seed) for seed in seeds], setup.first_points(setup.compared_count)
    return setup.network.start(keys, x, mesh_of(setup.devices))
