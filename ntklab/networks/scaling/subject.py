"""The model and optimizer of a coordinate check, and the widths at which it can try them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ntklab.autodiff.backward import cost_of
from ntklab.autodiff.inputs import Inputs
from ntklab.networks.scaling.growth import Growth, count_of
from ntklab.networks.scaling.optimizers import named_optimizer, scaled_optimizer
from ntklab.networks.scaling.sums import WidthSums
from ntklab.networks.scaling.traces import Traces
from ntklab.networks.scaling.trial import Scaled, layers_by_name
from ntklab.theory.rules import LEAST_SPAN

NARROWEST = 16  # widths below this are too noisy, unless the base is one
# A trial's widest network has at most so many weights, and so many operations in a forward pass.
USUAL_WEIGHTS, USUAL_FLOPS = 2**21, 1e9
SMALL_RATE = 0.03  # the rate is this over the base width, so a step changes a layer by about this


@dataclass(frozen=True)
class Subject:
    """What is checked.

    Attributes:
        traces: The model, as it is written. `traces[width]` is it at one width, and `traces.base`
            is its base width.
        growth: What rescales it; None to take it as it is.
        a: 1 for muP, and 1/2 for NTK scaling.
        optimizer: One of ntklab's names, or a function from the width to an optax optimizer.
        x: Inputs. The first few are used.
        learning_rate: The rate of a named optimizer at the base width; None for a small one.
    """

    traces: Traces
    growth: Growth | None
    a: float
    optimizer: str | Callable[[int], Any]
    x: Inputs
    learning_rate: float | None = None

    @property
    def scaling(self) -> str:
        return "muP" if self.a == 1 else "NTK scaling"

    def scaled(self, width: int) -> Scaled:
        """The optimizer, the initial sizes and the factors on the outputs, at this width."""
        traces, given = self.traces, self.optimizer
        rate = self.learning_rate or SMALL_RATE / traces.base
        optimizer = named_optimizer(traces, given, rate) if isinstance(given, str) else given(width)
        of_wide_outputs = (width / traces.base) ** (0.5 - self.a)
        if self.growth is None:
            return Scaled(
                optimizer, sizes={}, output_factor=1.0, wide_output_factor=of_wide_outputs
            )
        rescaling = self.growth.rates_at(width, self.a)
        optimizer = scaled_optimizer(optimizer, rescaling, weights_in=None, is_muon=given == "muon")
        sizes = self.growth.sizes_at(width, self.a)
        return Scaled(optimizer, sizes, rescaling.output, of_wide_outputs)

    def _layers_between(self, width: int, other: int) -> set[str]:
        return set(layers_by_name(WidthSums(self.traces[width], self.traces[other])))

    def can_try(self, width: int) -> bool:
        """Whether the model works at this width, and grows from there as it does from the base.

        Far below its base width a model may have no heads left, or one head that grows.
        """
        base, growth = self.traces.base, self.growth
        try:
            (growth.check_in_proportion if growth else self.traces.shapes_like_base)(width)
            has_no_empty_array = 0 not in map(math.prod, self.traces[width].shapes.values())
            layers = self._layers_between(width, 4 * base)
        except Exception:
            return False
        return has_no_empty_array and (
            width >= base or layers <= self._layers_between(base, 4 * base)
        )

    def cost(self, width: int) -> float:
        """About how many times larger than a usual trial's this width's network is."""
        base = self.traces.base
        narrow, wide = self.traces[base], self.traces[4 * base]
        r, base_weights = width / base, count_of(narrow.shapes)
        # The model is not traced at this width. Each axis that grows is taken to be r times longer.
        weights = sum(
            math.prod(shape) * r ** np.not_equal(shape, wide.shapes[path]).sum()
            for path, shape in narrow.shapes.items()
        )
        base_flops, _ = cost_of(narrow.sites.graph.jaxpr.jaxpr)
        flops = base_flops * weights / base_weights
        return float(max(weights / USUAL_WEIGHTS, flops / USUAL_FLOPS))

    def widths(self, widest: int, span: int, cost: float = 1) -> tuple[int, int]:
        """Two widths to try, up to `widest` and up to this `cost`, that are at most `span` apart.

        Each is the base width times a power of two, or a divisor of it. If the model is too
        large at all widths, they are its narrowest.
        """
        base = self.traces.base
        divisors = [n for n in range(NARROWEST, base) if not base % n]
        ladder = divisors + [base << k for k in range(12)]
        cheap = [n for n in ladder if n <= widest and self.cost(n) <= cost]
        wide = next(filter(self.can_try, cheap[::-1]), None)
        wide = wide or next(filter(self.can_try, ladder))
        below = [n for n in ladder if wide / span <= n < wide]
        narrow = next(filter(self.can_try, below), wide)
        least_span = LEAST_SPAN if self.cost(LEAST_SPAN * narrow) <= 8 else 2
        return narrow, max(wide, least_span * narrow)
