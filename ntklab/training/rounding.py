"""Replace by NaN those of a network's results that are so small that rounding could explain them.

A `Setup` is one network's model, width and training settings, with its data.

A relative difference below EPSILONS machine epsilons counts as rounding. DRIFTS names the relative
changes of the features and of the kernel. GAPS names the RMS distances of the network's outputs
from those of its linearization and of its infinite-width limit, whose results begin with `linear_`
and `limit_`.
"""

import numpy as np
from jaxtyping import Float

from ntklab.config.variables import DRIFTS, EPSILONS, GAPS
from ntklab.training.setup import Setup

# If the rounding level is below this share of the labels' size, every value is stored. A value that
# small is zero to five digits, which is worth knowing. No power law is fitted through it, though.
HARMLESS = 1e-5


def epsilon(setup: Setup) -> float:
    """The machine epsilon of the least precise floats that the network computes in."""
    return max(float(np.finfo(setup.training.dtype).eps), setup.network.layout.epsilon)


def _label_size(setup: Setup) -> float:
    return float(np.sqrt(np.mean(np.sum(setup.y**2, axis=1))))


def rounding_level(setup: Setup, first: Float[np.ndarray, "N C"]) -> float:
    """The RMS difference of outputs that rounding could account for. `first` is f(x; w₀).

    The model is α (f(x; w) - f(x; w₀)), so α magnifies the rounding of f.
    """
    size = setup.scale * np.sqrt(np.mean(np.sum(np.square(first, dtype=float), axis=1)))
    return float(EPSILONS * epsilon(setup) * max(size, _label_size(setup)))


def blanked(setup: Setup, arrays: dict[str, np.ndarray], level: float) -> dict[str, np.ndarray]:
    """The variables in `arrays`, with NaN for each value that rounding could have decided.

    `level` is this network's `rounding_level`. An exact zero stays, as that of a frozen layer does.
    """
    if not level > HARMLESS * _label_size(setup):
        return arrays
    distances = (*GAPS, "output_change")
    levels = dict.fromkeys(distances, level) | dict.fromkeys(DRIFTS, EPSILONS * epsilon(setup))
    if setup.training.loss_function.is_squared_error:
        levels |= dict.fromkeys(("train_loss", "test_error", "step_loss"), level**2)
    if level > _label_size(setup):  # then training itself followed noise
        of_network = [name for name in arrays if not name.startswith(("linear_", "limit_"))]
        levels = dict.fromkeys([*of_network, *distances], np.inf)
    below = {n: (v != 0) & (v < levels[n]) for n, v in arrays.items() if n in levels}
    return arrays | {name: np.where(below[name], np.nan, arrays[name]) for name in below}
