"""How a gradient becomes an update: the optimizer, with any momentum, decay and scaled rates.

To add one of optax's optimizers, add its name to OPTIMIZERS in `config.training`. Any other is made
in `UpdateRule.transformation`, as muon is.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import optax
from jaxtyping import Float

from ntklab._util import references
from ntklab.config.training import DECOUPLED_DECAYS
from ntklab.networks.scaling.muon import MatrixAxes, muon
from ntklab.training.objective import Objective


class Hyperparameters(NamedTuple):
    """The numbers in an `UpdateRule`. Descents that differ only in these share a compiled loop."""

    learning_rate: Float[Any, "*seeds"]
    """η."""
    momentum: Float[Any, "*#seeds"]
    decay: Float[Any, "*#seeds"]
    gradient: Float[Any, "*#seeds"]
    """The factor on the cost, and so on its gradient."""


@dataclass(frozen=True)
class UpdateRule:
    """How a step turns a gradient into an update. Each rule has a compiled loop of its own.

    Attributes:
        objective: What is minimized.
        optimizer: One of optax's names; or the user's `Code` for a transformation, or for a
            function from the learning rate to one.
        has_momentum: Whether sgd has momentum.
        decay: How the weights decay: by a term "in the gradient", or "decoupled" from it as in
            adamw; or None.
        toward_zero: Whether they decay toward zero, and not toward w₀.
        leaf_rates: For muP under an adaptive optimizer: a factor for each array, which multiplies
            its update and divides its gradient.
        matrices: For muon: the axes of each array that is a hidden matrix, and None for the others.
    """

    objective: Objective
    optimizer: Any = "sgd"
    has_momentum: bool = False
    decay: Literal["in the gradient", "decoupled"] | None = None
    toward_zero: bool = False
    leaf_rates: tuple[float, ...] | None = None
    matrices: tuple[MatrixAxes | None, ...] | None = None

    @property
    def is_ready_made(self) -> bool:
        """Whether the optimizer is the user's own transformation, which has its own rate."""
        return not isinstance(self.optimizer, str) and hasattr(self.optimizer.value, "update")

    def transformation(self, hyper: Hyperparameters) -> Any:
        """The optax optimizer, without a schedule or a decay."""
        if not isinstance(self.optimizer, str):
            given = self.optimizer.value
            with references.users_code():
                made = given if self.is_ready_made else given(hyper.learning_rate)
            return optax.with_extra_args_support(made)
        if (matrices := self.matrices) is not None:
            return muon(lambda place, _: matrices[place], hyper.learning_rate)
        options = {"momentum": hyper.momentum} if self.has_momentum else {}
        options |= {"weight_decay": 0.0} if self.optimizer in DECOUPLED_DECAYS else {}
        return optax.with_extra_args_support(
            getattr(optax, self.optimizer)(hyper.learning_rate, **options)
        )
