"""What lazy training predicts for each quantity. docs/verify.md gives the reasons."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xarray as xr

from ntklab.experiments.summary import axis_of, config_of


@dataclass(frozen=True)
class Prediction:
    """How one variable should scale with the width or the output scale."""

    name: str
    subject: str
    expected: float
    is_bound: bool = False
    """Whether falling faster than `expected` also bears it out."""
    slowest: float | None = None
    """An exponent above `expected` that the theory also allows for this network."""
    layer: int | None = None

    def sentence(self, axis: str) -> str:
        """The claim in plain words."""
        if self.expected == 0:
            return f"{self.subject} does not depend on the {axis}."
        how = "at least as fast as" if self.is_bound else "as"
        slowed = self.slowest is not None and self.slowest > self.expected + 0.02
        allowance = f" (as slowly as {axis}^{self.slowest:.2g} for this network)" if slowed else ""
        return f"{self.subject} falls {how} {axis}^{self.expected:g}{allowance}."


WEIGHTS, FEATURES = "The relative change of all weights", "The movement of the last hidden layer"
DRIFT, LINEAR = "The kernel's drift during training", "The gap to the linearized network"
LIMIT = "The gap to the infinite-width limit"


def predictions(run: xr.Dataset) -> list[Prediction]:
    """The claims that this sweep can test."""
    model = config_of(run)["model"]
    claims = _against_width(run, model) if axis_of(run) == "width" else _against_scale(model)
    return [claim for claim in claims if "linear_gap" in run or not claim.name.endswith("_gap")]


def _by_layer(exponents: list[float]) -> list[Prediction]:
    names = ["the first layer", *(f"layer {n}" for n in range(2, len(exponents))), "the readout"]
    return [
        Prediction("layer_weight_change", f"The relative change of {name}", exponent, layer=layer)
        for layer, (name, exponent) in enumerate(zip(names, exponents, strict=True), start=1)
    ]


def _against_width(run: xr.Dataset, model: dict) -> list[Prediction]:
    depth = model["depth"]
    if model["parameterization"] == "standard":
        # Its step shrinks as 1/width, which all but freezes the first layer.
        first, features = -1.5, -0.5 if depth > 1 else -1.5
        weights = Prediction("weight_change", WEIGHTS, -1.0)
    else:
        # |w - w₀| stays of order 1, and |w₀|² counts the weights. With many inputs, the first
        # layer's share of that count holds the exponent above its limit.
        first = features = -0.5
        widths = run.width.values.astype(float)
        fans = [int(run.input_dim), *[widths] * depth, int(run.outputs)]
        count = np.sum([(a + 1) * b * np.ones_like(widths) for a, b in pairwise(fans)], axis=0)
        finite = np.polyfit(np.log(widths), -np.log(count) / 2, 1)[0] if len(widths) > 1 else None
        weights = Prediction("weight_change", WEIGHTS, -1.0 if depth > 1 else -0.5, slowest=finite)
    return [
        weights,
        *_by_layer([first, *[-1.0] * (depth - 1), -0.5]),
        Prediction("feature_change", FEATURES, features),
        Prediction("kernel_error", "The initial kernel's distance from the analytic one", -0.5),
        Prediction("kernel_drift", DRIFT, -0.5, is_bound=True),
        Prediction("linear_gap", LINEAR, -0.5, is_bound=True),
        Prediction("limit_gap", LIMIT, -0.5),
    ]


def _against_scale(model: dict) -> list[Prediction]:
    # A share 1/scale of the ReLU units switch, each changing the kernel by a fixed amount of
    # either sign, so their sum falls only as scale^(-1/2).
    slowest = -0.5 if model["activation"] == "relu" else None
    return [
        Prediction("weight_change", WEIGHTS, -1.0),
        *_by_layer([-1.0] * (model["depth"] + 1)),
        Prediction("feature_change", FEATURES, -1.0),
        Prediction("kernel_drift", DRIFT, -1.0, is_bound=slowest is not None, slowest=slowest),
        Prediction("linear_gap", LINEAR, -1.0, is_bound=True, slowest=slowest),
        Prediction("limit_gap", LIMIT, 0.0),
    ]
