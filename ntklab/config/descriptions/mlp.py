"""The description of an MLP, from which its networks and its infinite-width kernel are built."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from ntklab._util import checks
from ntklab._util.checks import key
from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.config.descriptions.architecture import Architecture, Traits
from ntklab.config.descriptions.parameterizations import PARAMETERIZATIONS, Parameterization


@dataclass(frozen=True)
class MLP(Architecture):
    """A fully connected network, apart from its width and its input dimension.

    Under "ntk", every layer computes `w_std / sqrt(fan_in) * h W + b_std * b`, and the entries of
    W and b start as N(0, 1). "mup" multiplies that network's output by `width ** -0.5`.
    "standard" computes `h W + b`, and puts the same factors into the initial W and b instead.

    Attributes:
        depth: The number of hidden layers.
        activation: relu, erf, gelu, tanh, silu, leaky_relu, abs, sin or identity.
        w_std: The scale of the weights.
        b_std: The scale of the biases.
        parameterization: How the layers scale with the width: ntk, mup or standard.
        outputs: The number of outputs that `init` makes. In training, the data sets it.
        bias: Whether the layers have biases. Without them, each b is zero and is never read.

    >>> MLP(depth=3, activation="erf").title
    'An MLP of depth 3 (erf, ntk)'
    """

    depth: int = key(2, checks.whole)
    activation: str = key("relu", checks.choice, options=ACTIVATIONS)
    w_std: float = key(2**0.5, checks.positive)
    b_std: float = key(0.1, checks.non_negative)
    parameterization: str = key("ntk", checks.choice, options=PARAMETERIZATIONS)
    outputs: int = key(1, checks.whole)
    bias: bool = key(True, checks.flag)

    source = "mlp"

    def __post_init__(self) -> None:
        checks.check_keys(self, "model.")

    @property
    def traits(self) -> Traits:
        biases = "" if self.bias else ", no biases"
        return Traits(
            noun="An MLP",
            details=f" of depth {self.depth} ({self.activation}, {self.parameterization}{biases})",
            expects_unit_inputs=True,
            is_cheap_to_size=True,
            is_smooth=not ACTIVATIONS[self.activation].kink,
            has_known_limit=True,
            has_spectrum=True,
            has_finite_width_spectrum=self.depth == 1,
            layer_exponents=(self.scaling.first_layer_exponent, *[-1.0] * (self.depth - 1), -0.5),
        )

    @property
    def scaling(self) -> Parameterization:
        return PARAMETERIZATIONS[self.parameterization]

    @classmethod
    def key_names(cls) -> tuple[str, ...]:
        """All fields but `outputs`, which the data sets."""
        return tuple(name for name in super().key_names() if name != "outputs")

    def record(self) -> dict[str, Any]:
        return {"source": self.source} | {name: getattr(self, name) for name in self.key_names()}


class LayerScales(NamedTuple):
    """The sizes and scales of one layer, z = a h W + c b.

    h is the layer's input. W and b start as N(0, 1) times `w_start` and `b_start`.
    """

    fan_in: int
    fan_out: int
    a: float
    c: float
    w_start: float
    b_start: float

    @property
    def size(self) -> int:
        """The number of weights and biases."""
        return (self.fan_in + 1) * self.fan_out


def layer_scales(net: MLP, input_dim: int, width: int) -> list[LayerScales]:
    """The scales of each layer, the readout last. muP's factor on the output is left out."""
    layers, b_std = [], net.b_std * net.bias
    for fan_in, fan_out in pairwise([input_dim, *[width] * net.depth, net.outputs]):
        w_scale = net.w_std / math.sqrt(fan_in)
        if net.scaling.unit_weights:
            layers.append(LayerScales(fan_in, fan_out, w_scale, b_std, 1.0, float(b_std > 0)))
        else:
            layers.append(LayerScales(fan_in, fan_out, 1.0, float(net.bias), w_scale, b_std))
    return layers
