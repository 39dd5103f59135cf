"""One description of a network, from which its finite and infinite-width forms are both built."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Literal, get_args

from ntklab import checks

Activation = Literal["relu", "erf", "gelu", "tanh"]
Parameterization = Literal["ntk", "mup", "standard"]


@dataclass(frozen=True)
class MLP:
    """A fully connected network, apart from its width and its input dimension.

    Under "ntk", every layer computes `w_std / sqrt(fan_in) * h W + b_std * b`, and the entries of
    W and b start as N(0, 1). "mup" multiplies that network's output by `width ** -0.5`.
    "standard" computes `h W + b`, and puts the same factors into the initial W and b instead.
    """

    depth: int = 2
    """The number of hidden layers."""
    activation: Activation = "relu"
    """The nonlinearity of every hidden layer."""
    w_std: float = 2**0.5
    """The scale of the weights."""
    b_std: float = 0.1
    """The scale of the biases."""
    parameterization: Parameterization = "ntk"
    """How the layers scale with the width."""
    outputs: int = 1
    """The number of outputs. In a sweep or a curve, the data sets it."""

    def __post_init__(self) -> None:
        checks.check_fields(
            self,
            "model.",
            depth=checks.whole,
            activation=partial(checks.choice, options=get_args(Activation)),
            w_std=checks.positive,
            b_std=checks.non_negative,
            parameterization=partial(checks.choice, options=get_args(Parameterization)),
            outputs=checks.whole,
        )


def layer_shapes(net: MLP, input_dim: int, width: int) -> list[tuple[int, int]]:
    """The (fan_in, fan_out) of each layer, the readout last."""
    return list(pairwise([input_dim, *[width] * net.depth, net.outputs]))


def count_parameters(net: MLP, input_dim: int, width: int) -> int:
    """The number of weights and biases."""
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in layer_shapes(net, input_dim, width))


def kernel_width(net: MLP, width: int | None, kind: str) -> int:
    """The width to build an analytic kernel with: 1 where it plays no part."""
    checks.choice("kind", kind, ("ntk", "nngp"))
    if width is None and net.parameterization == "standard" and kind == "ntk":
        raise ValueError("the NTK of the standard parameterization grows with width; pass width=")
    return 1 if width is None else checks.whole("width", width)
