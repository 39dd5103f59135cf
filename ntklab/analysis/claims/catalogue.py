"""What lazy training predicts for each quantity. docs/verify.md gives the reasons.

A prediction is the exponent of a variable's final value against the width or the output scale.
`linear_gap` is the RMS distance of a network's test outputs from those of its linearization, and
`limit_gap` from those of gradient descent under the analytic NTK (the "NTK twin").
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import xarray as xr

from ntklab.analysis.datasets import axis_of, config_of, final
from ntklab.config.descriptions.architecture import Architecture


@dataclass(frozen=True)
class Expectation:
    """In lazy training, `name` should go as the width or the scale to the power `expected`."""

    name: str
    subject: str
    """The variable in words, to begin a sentence."""
    expected: float
    is_bound: bool = False
    """Whether an exponent below `expected` also supports the expectation."""
    slowest: float | None = None
    """An exponent above `expected` that the theory also allows for this network."""
    layer: int | None = None
    caveat: str = ""
    """Why the exponent says nothing here, whatever it is."""

    @property
    def highest(self) -> float:
        """The highest exponent that the theory allows: `slowest` if there is one."""
        return self.expected if self.slowest is None else self.slowest

    def sentence(self, axis: str) -> str:
        """The claim in plain words."""
        if self.expected == 0:
            return f"{self.subject} does not depend on the {axis}.{self.caveat}"
        how = "at least as fast as" if self.is_bound else "as"
        slowed = self.slowest is not None and self.slowest > self.expected + 0.02
        allowance = f" (as slowly as {axis}^{self.slowest:.2g} for this network)" if slowed else ""
        return f"{self.subject} falls {how} {axis}^{self.expected:g}{allowance}.{self.caveat}"


WEIGHTS, FEATURES = "The relative change of all weights", "The movement of the last hidden layer"
DRIFT, LINEAR = "The kernel's drift during training", "The gap to the linearized network"
LIMIT = "The gap to the infinite-width limit"
NOT_ITS_LIMIT = " This is not judged: the NTK twin is not muP's limit."


def expectations(run: xr.Dataset) -> list[Expectation]:
    """The expectations that this sweep can test."""
    model, expected = config_of(run).model, []
    for each in _against_width(run) if axis_of(run) == "width" else _against_scale(run):
        if each.name == "limit_gap" and model.scaling.learns_features:  # muP
            each = replace(each, subject="The gap to the NTK twin", caveat=NOT_ITS_LIMIT)
        has_layer = each.layer is None or str(each.layer) in map(str, run.layer.values)
        if each.name in run and has_layer and not is_constant(run, each.name, each.layer):
            expected.append(each)
    return expected


def is_constant(run: xr.Dataset, name: str, layer: int | None = None) -> bool:
    """Whether the variable `name` ends at exactly zero in all cells, as a frozen layer's does."""
    return name in run and bool((final(run, name, layer) == 0).all())


def _by_layer(exponents: Sequence[float]) -> list[Expectation]:
    """An expectation for each layer's relative change, from its exponent. The readout is last."""
    names = ["the first layer", *(f"layer {n}" for n in range(2, len(exponents))), "the readout"]
    return [
        Expectation("layer_weight_change", f"The relative change of {name}", exponent, layer=layer)
        for layer, (name, exponent) in enumerate(zip(names, exponents, strict=True), start=1)
    ]


def _of_dense_chain(run: xr.Dataset, model: Architecture) -> list[Expectation]:
    """How the weights' and features' changes fall with the width, in a chain of dense layers.

    The model's `layer_exponents` are the powers of the width at which each layer's relative change
    falls in lazy training. It has `unit_weights` if its weights start as N(0, 1).
    """
    exponents = model.traits.layer_exponents
    depth, weights = len(exponents) - 1, Expectation("weight_change", WEIGHTS, -1.0)
    if model.scaling.unit_weights:
        # |w - w₀| stays of order 1, and |w₀|² counts the weights. With many inputs, the first
        # layer's share of that count holds the exponent above its limit.
        widths = run.width.values.astype(float)
        layer_sizes = [int(run.input_dim), *[widths] * depth, int(run.outputs)]
        shapes = pairwise(layer_sizes)
        by_layer = [(fan_in + 1) * fan_out * np.ones_like(widths) for fan_in, fan_out in shapes]
        weight_count = np.sum(by_layer, axis=0)
        at_these_widths = (
            np.polyfit(np.log(widths), -np.log(weight_count) / 2, 1)[0] if len(widths) > 1 else None
        )
        weights = replace(weights, expected=-1.0 if depth > 1 else -0.5, slowest=at_these_widths)
    features = Expectation("feature_change", FEATURES, -0.5 if depth > 1 else exponents[0])
    return [weights, *_by_layer(exponents), features]


def _against_width(run: xr.Dataset) -> list[Expectation]:
    """The expectations for a sweep over widths. Each number is an exponent of the width."""
    model = config_of(run).model
    weights = Expectation("weight_change", WEIGHTS, -0.5, is_bound=True)
    return [
        *(_of_dense_chain(run, model) if model.traits.layer_exponents else [weights]),
        Expectation("kernel_error", "The initial kernel's distance from the analytic one", -0.5),
        Expectation("kernel_drift", DRIFT, -0.5, is_bound=True),
        Expectation("linear_gap", LINEAR, -0.5, is_bound=True),
        Expectation("limit_gap", LIMIT, -0.5),
    ]


def _against_scale(run: xr.Dataset) -> list[Expectation]:
    """The expectations for a sweep over output scales. Each number is an exponent of the scale."""
    # A share 1/scale of the units at a kink switch, each changing the kernel by a fixed amount of
    # either sign, so their sum falls only as scale^(-1/2).
    traits = config_of(run).model.traits
    slowest, layers = None if traits.is_smooth else -0.5, len(traits.layer_exponents)
    return [
        Expectation("weight_change", WEIGHTS, -1.0),
        *(_by_layer([-1.0] * layers) if layers else []),
        Expectation("feature_change", FEATURES, -1.0),
        Expectation("kernel_drift", DRIFT, -1.0, is_bound=not traits.is_smooth, slowest=slowest),
        Expectation("linear_gap", LINEAR, -1.0, is_bound=True, slowest=slowest),
        Expectation("limit_gap", LIMIT, 0.0),
    ]
