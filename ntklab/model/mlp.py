"""One description of a network, from which its finite and infinite-width forms are both built."""

import math
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

from ntklab import checks, references
from ntklab.checks import Refusal
from ntklab.model.activations import ACTIVATIONS
from ntklab.model.parameterizations import PARAMETERIZATIONS, Parameterization

WIDTHS = (32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class MLP:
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

    depth: int = 2
    activation: str = "relu"
    w_std: float = 2**0.5
    b_std: float = 0.1
    parameterization: str = "ntk"
    outputs: int = 1
    bias: bool = True

    source: ClassVar[str] = "mlp"
    takes_images: ClassVar[bool] = False
    default_widths: ClassVar[tuple[int, ...]] = WIDTHS

    def __post_init__(self) -> None:
        checks.check_fields(
            self,
            "model.",
            depth=checks.whole,
            activation=partial(checks.choice, options=ACTIVATIONS),
            w_std=checks.positive,
            b_std=checks.non_negative,
            parameterization=partial(checks.choice, options=PARAMETERIZATIONS),
            outputs=checks.whole,
            bias=checks.flag,
        )

    @property
    def scaling(self) -> Parameterization:
        """Its row in the table of parameterizations."""
        return PARAMETERIZATIONS[self.parameterization]

    @property
    def shape_words(self) -> str:
        """Such as `of depth 2 (relu, ntk)`."""
        biases = "" if self.bias else ", no biases"
        return f"of depth {self.depth} ({self.activation}, {self.parameterization}{biases})"

    @property
    def title(self) -> str:
        """What it is, for the title of a plot."""
        return f"An MLP {self.shape_words}"

    def loaded(self, loader: references.Loader) -> "MLP":
        """Itself: it holds none of the user's code."""
        return self

    def record(self) -> dict[str, Any]:
        """Its table in a config file."""
        return {"source": self.source} | {k: v for k, v in asdict(self).items() if k != "outputs"}


class LayerPlan(NamedTuple):
    """A layer z = a h W + c b, whose W and b start as N(0, 1) times `w_start` and `b_start`."""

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


def layer_plans(net: MLP, input_dim: int, width: int) -> list[LayerPlan]:
    """Each layer, the readout last. The output's factor `width ** output_power` is left out."""
    plans, b_std = [], net.b_std * net.bias
    for fan_in, fan_out in pairwise([input_dim, *[width] * net.depth, net.outputs]):
        w_scale = net.w_std / math.sqrt(fan_in)
        if net.scaling.unit_weights:
            plans.append(LayerPlan(fan_in, fan_out, w_scale, b_std, 1.0, float(b_std > 0)))
        else:
            plans.append(LayerPlan(fan_in, fan_out, 1.0, float(net.bias), w_scale, b_std))
    return plans


def kernel_width(net: MLP, width: int | None, kind: str) -> int:
    """The width to build an analytic kernel with: 1 where it plays no part."""
    checks.choice("kind", kind, ("ntk", "nngp"))
    if width is None and not net.scaling.unit_weights and kind == "ntk":
        raise Refusal(
            f"the NTK of the {net.parameterization} parameterization grows with width; pass width="
        )
    return 1 if width is None else checks.whole("width", width)
