"""The coordinate check: how each layer's size and change go with the width, and how they should.

Under muP no layer's size or change grows with the width, and every layer keeps learning (Yang et
al. 2022). Under NTK scaling only the outputs change by order 1, and the other layers' changes fall
as 1/√width.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab.theory.power_law import PowerLaw, fit_power_law

if TYPE_CHECKING:
    import pandas as pd

TOLERANCE = 0.2  # how far an exponent may lie from what is expected

SCALED_TWICE = (
    "The likely cause is that the model already divides by √width, or by the width, and so is "
    "scaled twice; remove that factor, and put it into the initial weights."
)


class LayerLaw(NamedTuple):
    """How one quantity of one layer goes with the width, and the exponents that are right.

    Those run from `lowest` to `highest`, and `fit` is the measured power law.
    """

    layer: str
    quantity: str
    """Such as "change" or "initial size"."""
    fit: PowerLaw
    lowest: float
    highest: float

    def _beyond(self, exponent: float) -> float:
        return exponent - float(np.clip(exponent, self.lowest, self.highest))

    @property
    def excess(self) -> float:
        """How far the exponent lies above what is right; negative if it lies below."""
        return self._beyond(self.fit.exponent)

    @property
    def least_excess(self) -> float:
        """The gap between the exponent's 95% interval and the right range; 0 if they meet."""
        low, high = map(self._beyond, self.fit.interval or [self.fit.exponent] * 2)
        return max(low, -high, 0)

    @property
    def is_surely_off(self) -> bool:
        """Whether the exponent is off by over TOLERANCE, and its whole interval is off too."""
        return abs(self.excess) > TOLERANCE and self.least_excess > 0

    def words(self, axis: str = "width") -> str:
        interval = " [{:z.2f}, {:z.2f}]".format(*self.fit.interval) if self.fit.interval else ""
        verb = "grows" if self.fit.exponent > 0 else "fades"
        expected = f"{self.fit.exponent - self.excess:z.2g}"
        if self.lowest < self.highest:
            expected = f"at most {expected}" if self.excess > 0 else f"at least {expected}"
        return (
            f"the {self.quantity} of {self.layer} {verb} as {axis}^{self.fit.exponent:z.2f}"
            f"{interval}, where {expected} is expected"
        )


@dataclass(frozen=True)
class CoordinateCheck:
    """The outcome of `coordinate_check`. `plots.coordinate_check` draws it.

    Attributes:
        holds: Whether every layer goes with the width as the scaling says.
        statement: That in words. Otherwise it names the first layer that breaks, and the remedy.
        first_broken: That layer's name, or None.
        description: The model, its scaling and the optimizer, in words.
        widths: The widths that were tried.
        layers: The name of each weight in the order of its use, and of any scores of growing heads.
        sizes: The root mean square of each layer's result before training.
        changes: The root mean square of its change in the steps, to first order.
    """

    holds: bool
    statement: str
    first_broken: str | None = field(repr=False)
    description: str = field(repr=False)
    widths: tuple[int, ...] = field(repr=False)
    layers: tuple[str, ...] = field(repr=False)
    sizes: Float[np.ndarray, "layer width seed"] = field(repr=False, compare=False)
    changes: Float[np.ndarray, "layer width seed"] = field(repr=False, compare=False)

    def _exponents(self, values: Float[np.ndarray, "layer width seed"]) -> dict[str, float]:
        fits = (fit_power_law(np.array(self.widths, float), each) for each in values)
        return {name: fit.exponent for name, fit in zip(self.layers, fits, strict=True) if fit}

    @property
    def exponents(self) -> dict[str, float]:
        """p in change ∝ width^p, for each layer that changes."""
        return self._exponents(self.changes)

    @property
    def size_exponents(self) -> dict[str, float]:
        """p in initial size ∝ width^p, for each layer that does not start at zero."""
        return self._exponents(self.sizes)

    def table(self) -> "pd.DataFrame":
        """A row for each layer, with its `size_exponent` and its `change_exponent`."""
        import pandas as pd

        columns = {"size_exponent": self.size_exponents, "change_exponent": self.exponents}
        return pd.DataFrame(columns, index=pd.Index(self.layers, name="layer")).reset_index()
