"""The coordinate check of a rescaled model: does each layer's change keep its size at any width?

Under muP it should. Under NTK scaling only the output's does, and the others fall as width^-½.
"""

from typing import NamedTuple

import numpy as np
import xarray as xr

from ntklab.notes import Note, note
from ntklab.results.datasets import axis_of, config_of, final
from ntklab.results.fit import PowerLaw, fit_power_law
from ntklab.rules import LEAST_SPAN

TOLERANCE = 0.2  # how far a layer's exponent may lie from what is expected

UNEVEN_RATES = 1.3  # steps that differ by more than this factor can account for a failure

FADES = (
    "The likely cause is that the model already divides by √width, or by the width, and so is "
    "scaled twice; remove that factor, and put it into the initial weights."
)
GROWS = (
    "The likely cause is a sum over the width that the shapes do not show: attention whose heads "
    "grow, or a narrow layer between wide ones. A rate near divergence can do it too."
)


class LayerLaw(NamedTuple):
    """How one layer's change goes with the width."""

    layer: str
    fit: PowerLaw
    expected: float

    @property
    def excess(self) -> float:
        return self.fit.exponent - self.expected

    @property
    def is_surely_off(self) -> bool:
        """Whether it is beyond the tolerance, and any interval leaves out what is expected."""
        low, high = self.fit.interval or (self.fit.exponent, self.fit.exponent)
        return abs(self.excess) > TOLERANCE and not low <= self.expected <= high

    def words(self) -> str:
        interval = " [{:z.2f}, {:z.2f}]".format(*self.fit.interval) if self.fit.interval else ""
        verb = "grows" if self.fit.exponent > 0 else "fades"
        return (
            f"the change of {self.layer} {verb} as width^{self.fit.exponent:z.2f}{interval}, where "
            f"{self.expected:g} is expected"
        )


def _laws(run: xr.Dataset, hidden: float) -> list[LayerLaw]:
    """The law of each layer that changes. `hidden` is what is expected of all but the output."""
    values = final(run, "preactivation_change").transpose("layer", "width", "seed")
    values, laws = values.dropna("width", how="all"), []
    for layer, changes in zip(values.layer.values, values.values, strict=True):
        is_output = np.array_equal(changes, values.values[-1], equal_nan=True)
        if fit := fit_power_law(values.width.values.astype(float), changes):
            name = f"the output, at {values.layer.values[-1]}," if is_output else str(layer)
            laws.append(LayerLaw(name, fit, 0 if is_output else hidden))
    return list({law.layer: law for law in laws}.values())


def coordinate_notes(run: xr.Dataset) -> list[Note]:
    """The check's outcome for one setting of a sweep; nothing unless its model is rescaled."""
    scaling = config_of(run).model.scaling
    if not (scaling.is_rescaled and axis_of(run) == "width" and "preactivation_change" in run):
        return []
    laws = _laws(run, 0 if scaling.learns_features else -0.5)
    doubt = str(run.scaling_doubt.item()) if "scaling_doubt" in run else ""
    if not laws or laws[0].fit.sizes.max() < LEAST_SPAN * laws[0].fit.sizes.min():
        wording = (
            "The coordinate check needs finished networks whose widths span a factor of {span}."
        )
        return [note("coordinate_check", wording, span=LEAST_SPAN)]
    off = [law for law in laws if law.is_surely_off]
    worst = max(off or laws, key=lambda law: abs(law.excess))
    rates = run.learning_rate.median("seed") if "width" in run.learning_rate.dims else np.ones(1)
    if off and not doubt and rates.max() > UNEVEN_RATES * rates.min():
        text = (
            f"The coordinate check is unclear: {worst.words()}, but the step differs between the "
            "widths. Set training.learning_rate, and take a few steps."
        )
    elif off:
        share = f" {len(off)} of {len(laws)} layers are off." if len(off) > 1 else ""
        cause = f"The likely cause: {doubt}" if doubt else GROWS if worst.excess > 0 else FADES
        text = f"The coordinate check fails: {worst.words()}.{share} {cause}"
    elif abs(worst.excess) > TOLERANCE:
        text = f"The coordinate check is unclear: {worst.words()}. Add seeds. {doubt}"
    else:
        within = f"each layer's exponent is within {abs(worst.excess):.2f} of what is expected"
        text = f"The coordinate check passes: {within}."
        if doubt:
            text = f"The coordinate check fails, although at these widths {within}. {doubt}"
    alone = " That is from a single seed." if worst.fit.seeds == 1 else ""
    return [Note("coordinate_check", text.strip() + alone)]
