"""The rule of muP and of NTK scaling: each array's factors, by its role.

Let r be the width over the base width, and a = 1 for muP or 1/2 for NTK scaling. Every product that
sums over the width into a fixed size is multiplied by r^-a. That is the rule of Yang et al. (2022),
in a form that needs no names. Where the outputs are linear in such products, the factor is on the
outputs. Elsewhere it is put into the weights, so the model's own code stays as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

import jax

from ntklab._util.checks import Refusal, listed
from ntklab.autodiff.jax_tools import scaled_by
from ntklab.networks.scaling.sums import WidthSums

NOT_UNDER_SGD = (
    "muP for {name} is refused under SGD: the width is narrowed to a fixed size at {layers}, and "
    "wide layers follow. The gradient through such a layer starts at a size that falls as "
    "1/√width, so a wide network starts at a saddle, and learns more slowly than a narrow one. Use "
    "adam, adamw or muon, which undo that; or let that size grow with the width"
)
TIED = (
    "{name} cannot be rescaled: {layer} is summed over the width, and is used in another way too, "
    "as tied embeddings are. So its factor must be on the outputs, but they are not linear in it "
    "alone. Return the logits, and leave any softmax, tanh or added term to the loss; or untie it"
)
NORMALIZED = (
    "a normalization after a fixed-size layer, which magnifies that layer's small start. Leave "
    "that normalization out, or let the layer grow with the width"
)
MERGED = (
    "{name} cannot be rescaled: {layers} are multiplied together before they meet the inputs, so "
    "their product changes as no hidden matrix may. Apply one after the other, as in (h @ a) @ b"
)


class Role(Enum):
    """What an array is to the width."""

    MATRIX = "two axes grow: a hidden matrix"
    VECTOR = "one axis grows: a first layer, an embedding, a bias, a gain, or the outputs' readout"
    NARROWING = "one axis grows and is summed over, and the array takes the factor r^-a"
    OUTPUT_BIAS = "no axis grows, and it adds to outputs that take the factor r^-a"
    INNER = "no axis grows, and it acts through the wide layers, as a gate or a temperature does"
    LAST = "no axis grows, and it acts after all wide layers and their factors"


class Powers(NamedTuple):
    """The powers of r in an array's initial size, and in its rates, against the base width."""

    size: float
    sgd: float
    adam: float


def powers_of(role: Role, a: float) -> Powers:
    """The rule. `a` is 1 for muP, and 1/2 for NTK scaling."""
    return {
        Role.MATRIX: Powers(-0.5, 2 * a - 2, a - 2),
        Role.VECTOR: Powers(0, 2 * a - 1, a - 1),
        Role.NARROWING: Powers(-a, -1, -1),
        Role.OUTPUT_BIAS: Powers(0, 2 * a, a),
        Role.INNER: Powers(0, 2 * a - 2, a - 1),
        Role.LAST: Powers(0, 0, 0),
    }[role]


def roles_in(sums: WidthSums) -> dict[str, Role]:
    """The role of each array of weights, by its path."""
    if sums.merged:
        raise Refusal(MERGED.format(name=sums.trace.name, layers=listed(sums.merged)))
    if sums.batch_normalized and sums.trace.functions.train:  # a trial is in evaluation mode
        first = sums.batch_normalized[0]
        raise Refusal(f"{sums.trace.name} cannot be rescaled: at {first} it has {NORMALIZED}")
    narrowing = [layer for layer in sums.narrowing if not sums.is_at_outputs(layer)]
    with_factor = {layer.weight for layer in narrowing}
    for layer in sums.layers:
        if layer.operand and layer.weight in with_factor and layer not in narrowing:
            raise Refusal(TIED.format(name=sums.trace.name, layer=sums.name_of(layer.weight)))
    inner = sums.before_sums | sums.graph.upstream(sums.at_outputs)

    def role(weight: int) -> Role:
        if weight in with_factor:
            return Role.NARROWING
        if count := sums.axes[weight]:
            return Role.VECTOR if count == 1 else Role.MATRIX
        if (array := sums.graph.inputs[weight]) in sums.at_outputs:
            return Role.OUTPUT_BIAS
        return Role.INNER if array in inner else Role.LAST

    return {sums.trace.tree.paths[weight]: role(weight) for weight in sums.axes}


def why_not_under_sgd(name: str, bottlenecks: Sequence[str]) -> str | None:
    """A message if muP is degenerate under SGD, for a model with these `WidthSums.bottlenecks`."""
    return NOT_UNDER_SGD.format(name=name, layers=listed(bottlenecks, 3)) if bottlenecks else None


@dataclass(frozen=True)
class Rescaling:
    """The factors for one width. The methods that take a `path` are for that array of weights.

    Attributes:
        r: The width over the base width.
        a: 1 for muP, and 1/2 for NTK scaling.
        roles: Each array's role.
        takes_factor: A tree like the model's outputs: whether each is multiplied by `output`.
        resizing: The factor on each array, as the model's own `init` gives it.
    """

    r: float
    a: float
    roles: dict[str, Role]
    takes_factor: Any
    resizing: dict[str, float]

    def powers(self, path: str) -> Powers:
        return powers_of(self.roles[path], self.a)

    @property
    def output(self) -> float:
        """r^-a, the factor on the outputs."""
        return float(self.r**-self.a)

    def with_factor(self, outputs: Any) -> Any:
        """The model's outputs, with the factor on those that take it."""
        return jax.tree.map(
            lambda takes, array: scaled_by(array, self.output if takes else 1),
            self.takes_factor,
            outputs,
        )

    def gain(self, path: str) -> float:
        """g in w = g u. Plain SGD on u, with its rate over `output`², gives w its scaled rate."""
        return float(self.r ** (self.powers(path).sgd / 2 - self.a))

    def update(self, path: str, is_muon: bool = False) -> float:
        """The factor on an optimizer's update. Muon's of a matrix has a fixed spectral norm."""
        is_spectral = is_muon and self.roles[path] is Role.MATRIX
        return float(self.r ** (self.a - 1 if is_spectral else self.powers(path).adam))

    def gradient(self, path: str) -> float:
        """The factor on the gradient, before the optimizer sees it.

        It keeps Adam's ε in proportion. Times `update`, it is the factor on SGD's rate.
        """
        return float(self.r ** (self.powers(path).sgd - self.powers(path).adam))
