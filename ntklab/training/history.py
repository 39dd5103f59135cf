"""Turn one seed's training record into named result arrays, and flag any divergence.

A `Setup` is one network's model, width and training settings, with its data. A network's twins are
trained beside it: the linear twin is its linearization, and the limit twin uses the infinite-width
NTK.

A sweep trains many widths and seeds. Its *variables* are the arrays that it stores, whose
dimensions are listed in VARIABLES. A twin's begin with `linear_` or `limit_`, the keys of TWINS.
BLOW_UP is the factor by which a loss must grow to count as having blown up.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ntklab.config.variables import TWINS, VARIABLES, NamedArrays
from ntklab.theory.rules import BLOW_UP
from ntklab.training import rounding
from ntklab.training.routine import Record
from ntklab.training.setup import Setup

# The variables that are known at step 0, and keep their values if the network diverges.
KEPT_IF_DIVERGED = (
    "learning_rate",
    "top_eigenvalue",
    "weight_decay",
    "initial_kernel_norm",
    "rounding",
)


def _size_of(losses: Float[np.ndarray, " step"]) -> float:
    """The first loss; or the size of the lowest, since a user's loss may be negative."""
    return max(losses[0] + 1e-12, -np.nanmin([0, *losses]))


def ends_too_high(losses: Float[np.ndarray, " step"], is_steady: bool) -> bool:
    """Whether a training loss ends further above its first value than stable descent would.

    Steady gradient descent never ends above its first loss, so it is allowed 1%. Noisy or adaptive
    steps can, so they are allowed a factor of 3.
    """
    return not losses[-1] <= losses[0] + 1e-12 + (0.01 if is_steady else 2.0) * _size_of(losses)


def has_diverged(setup: Setup, losses: Float[np.ndarray, " step"], peak: float = 0.0) -> bool:
    """Whether the training loss ended above its first value, or blew up and did not recover.

    `peak` is the largest loss of any batch. It counts because a ReLU network can blow up and then
    die, which brings its loss down to that of the best constant. A catapult, in which the loss
    spikes and then converges, is no divergence: it must end at a tenth or less of both that
    constant's loss and the first loss.
    """
    first, last, training, y = losses[0] + 1e-12, losses[-1], setup.training, setup.y
    is_noisy = setup.batch < setup.examples or setup.network.has_modes
    is_steady = training.is_sgd and not (
        is_noisy or training.decay or setup.objective.loss.is_users
    )
    if ends_too_high(losses, is_steady):
        return True
    if peak <= BLOW_UP * _size_of(losses):
        return False
    loss, mean = setup.objective.loss, np.broadcast_to(y.mean(axis=0), y.shape)
    constant = setup.objective.mean(np.log(mean + 1e-300) if loss.needs_classes else mean, y)
    return not last <= 0.1 * min(first, constant)


def _until_blow_up(losses: Float[np.ndarray, " n"], first: float) -> Float[np.ndarray, " n"]:
    """The losses until one exceeds BLOW_UP times `first`, the initial loss; NaN after that one."""
    past = np.cumsum(~(losses <= BLOW_UP * abs(first)))
    return np.where((np.r_[0, past[:-1]] == 0) & np.isfinite(losses), losses, np.nan)


@np.errstate(all="ignore")
def history(setup: Setup, record: Record) -> NamedArrays:
    """One seed's variables, from its record.

    If a twin diverged, its variables are NaN. If the network diverged, all variables are NaN except
    the flags of divergence, KEPT_IF_DIVERGED, and the network's loss up to the blow-up. Its loss at
    the last step is NaN too, so that no average of results includes it.
    """
    arrays = {name: np.array(values) for name, values in record.series.items()}
    arrays |= {"step_loss": np.concatenate(record.batch_losses)}
    losses, batch_losses, steps = arrays["train_loss"], arrays["step_loss"], np.array(record.steps)
    flags = {"diverged": has_diverged(setup, losses, batch_losses.max())}
    for twin in (twin for twin in TWINS if f"{twin}_gap" in arrays):
        flags[f"{twin}_diverged"] = has_diverged(setup, arrays[f"{twin}_train_loss"])
        if flags[f"{twin}_diverged"]:
            names = [name for name in arrays if name.startswith(f"{twin}_") and name in VARIABLES]
            arrays |= {name: arrays[name] * np.nan for name in names}
    if not flags["diverged"]:
        arrays = rounding.blanked(setup, arrays, record.constants["rounding"])
    arrays |= {name: np.array(value) for name, value in record.constants.items()}
    if flags["diverged"]:
        arrays |= {n: value * np.nan for n, value in arrays.items() if n not in KEPT_IF_DIVERGED}
        arrays["step_loss"] = _until_blow_up(batch_losses, losses[0])
        is_before = steps < np.isfinite(arrays["step_loss"]).sum()
        arrays["train_loss"] = np.where(is_before & np.isfinite(losses), losses, np.nan)

    flagged = {name: np.array(flag) for name, flag in flags.items()} | arrays
    return with_dimensions(flagged, record.steps, setup.network.layout.layers)


def with_dimensions(
    arrays: dict[str, np.ndarray], steps: Sequence[int], layers: Sequence[int | str]
) -> NamedArrays:
    """One network's variables, with their dimensions and coordinates. A user's are by step."""
    table: NamedArrays = {}
    coordinates = {"step": np.array(steps), "layer": np.array(layers)}
    for name, array in arrays.items():
        dims_if_users = ("step", *(f"{name}_{axis}" for axis in range(array.ndim - 1)))
        dims = VARIABLES[name].dims if name in VARIABLES else dims_if_users
        table[name] = dims, array
        for dim, size in zip(dims, array.shape, strict=True):
            table[dim] = (dim,), coordinates.get(dim, np.arange(size) + (1 if dim == "rank" else 0))
    return table
