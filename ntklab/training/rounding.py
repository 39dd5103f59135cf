"""Which of a cell's numbers rounding could have decided. Those are not stored."""

import numpy as np
from jaxtyping import Float

from ntklab.training.setup import Setup
from ntklab.variables import EPSILONS

# A level below this share of the labels' size blanks nothing. A value there is zero to five digits,
# and says so; only power laws are not fitted through it.
HARMLESS = 1e-5
DISTANCES = ("linear_gap", "limit_gap", "output_change")
SQUARES = ("train_loss", "test_error", "step_loss")
RELATIVE = ("kernel_drift", "feature_change")


def epsilon(setup: Setup) -> float:
    """The machine epsilon of the least precise floats that the network computes in."""
    return max(float(np.finfo(setup.training.dtype).eps), setup.network.layout.epsilon)


def _label_size(setup: Setup) -> float:
    return float(np.sqrt(np.mean(np.sum(setup.task.y**2, axis=1))))


def level(setup: Setup, first: Float[np.ndarray, "N C"]) -> float:
    """The RMS difference of outputs that rounding could account for, given f(x; w₀).

    The model is α (f(x; w) - f(x; w₀)), so α magnifies the rounding of f.
    """
    size = setup.scale * np.sqrt(np.mean(np.sum(np.square(first, dtype=float), axis=1)))
    return float(EPSILONS * epsilon(setup) * max(size, _label_size(setup)))


def blanked(setup: Setup, arrays: dict[str, np.ndarray], level: float) -> dict[str, np.ndarray]:
    """The variables, with NaN for each value that is below its rounding level and is not zero."""
    if not level > HARMLESS * _label_size(setup):
        return arrays
    levels = dict.fromkeys(DISTANCES, level) | dict.fromkeys(RELATIVE, EPSILONS * epsilon(setup))
    if setup.training.loss == "squared":
        levels |= dict.fromkeys(SQUARES, level**2)
    if level > _label_size(setup):  # then training itself followed noise
        levels = {
            name: np.inf for name in arrays if not name.startswith(("linear_", "limit_"))
        } | dict.fromkeys(DISTANCES, np.inf)
    return arrays | {
        name: np.where((values != 0) & (values < levels[name]), np.nan, values)
        for name, values in arrays.items()
        if name in levels
    }
