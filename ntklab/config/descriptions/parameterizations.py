"""How a network scales with its width m. To add a way, add a row to PARAMETERIZATIONS."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Parameterization:
    """How a network's multipliers, initial weights and learning rates depend on its width m."""

    unit_weights: bool = True
    """True: the weights start as N(0, 1), and w_std / sqrt(fan_in) and b_std multiply them in the
    forward pass. False: those factors are in the initial weights, and the NTK grows with m."""
    output_power: float = 0.0
    """The output is multiplied by m to this power. The gradient is divided by that factor squared,
    which gives sgd its rate and keeps an adaptive optimizer's ε in proportion."""
    square_power: float = 0.0
    """An adaptive optimizer's rate for a hidden-to-hidden matrix is multiplied by m to this."""
    adaptive_learning_rate: float = 1e-2
    """The default learning rate of an adaptive optimizer."""
    first_layer_exponent: float = -0.5
    """In lazy training, the first layer's relative change goes as m to this."""
    learns_features: bool = False
    """Whether features move at any width, so that training does not tend to the NTK's dynamics."""
    base_width: int | None = None
    """For a user's model that is rescaled: m is the width divided by this."""

    @property
    def stax_name(self) -> str:
        """neural-tangents' name for it. That library has no factor on the output."""
        return "ntk" if self.unit_weights else "standard"

    @property
    def is_rescaled(self) -> bool:
        return self.base_width is not None

    def output_factor(self, width: Any) -> Any:
        """The factor on the output, at one width or at an array of them."""
        return (width / (self.base_width or 1)) ** self.output_power


PARAMETERIZATIONS = {
    "ntk": Parameterization(),
    "mup": Parameterization(output_power=-0.5, square_power=-0.5, learns_features=True),
    # Its learning rate shrinks as 1/m, which all but freezes the first layer.
    "standard": Parameterization(
        unit_weights=False, adaptive_learning_rate=1e-3, first_layer_exponent=-1.5
    ),
}
AS_WRITTEN = Parameterization(adaptive_learning_rate=1e-3)
"""The parameterization of a user's model, to which ntklab adds no scaling."""
RESCALED_OUTPUT = {"mup": -1.0, "ntk": -0.5}
"""The ways to rescale a user's model, with their `output_power`. See `networks.scaling`."""
SCALING_RULE = 2
"""The version of `networks.scaling`'s method of rescaling a user's model, stored with each run.

A run with version 1 got its factors from the arrays' shapes alone, without any check.
"""


def rescaled(to: str, base_width: int) -> Parameterization:
    """The parameterization of a user's model that is rescaled to "mup" or "ntk"."""
    power, is_mup = RESCALED_OUTPUT[to], to == "mup"
    return replace(AS_WRITTEN, output_power=power, learns_features=is_mup, base_width=base_width)
