"""Measure how a model's layers go with its width, and judge that by muP or by NTK scaling.

This is the coordinate check. A `WidthTrial` takes a few steps at one width, and reads each layer's
initial size, its change, and its aligned change: what its own update would do if all terms of its
sum had one sign. Each is fitted as width^p. A `LayerLaw` holds p and the range that is right, and
its `excess` is how far p lies outside. `WidthSums` finds the layers that sum over the width; those
that sum into a fixed size are `narrowing`, and `bottlenecks` if wide layers follow. Its `fading`
values may start at a size that falls with the width. At the base width, rescaling changes nothing.

`a` is 1 for muP, and 1/2 for NTK scaling. A layer's `kind` is "weight" for a use of a weight,
"scores" for attention scores, "sum" for a readout without weights, or "output" for an output that
has no readout.
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ntklab._util import checks
from ntklab._util.checks import Refusal, listed
from ntklab.autodiff import inputs
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import full_precision
from ntklab.autodiff.trials import varied_batch
from ntklab.networks.scaling.growth import Growth
from ntklab.networks.scaling.rule import NORMALIZED, why_not_under_sgd
from ntklab.networks.scaling.subject import Subject
from ntklab.networks.scaling.sums import MeasuredLayer, WidthSums
from ntklab.networks.scaling.traces import EXAMPLES
from ntklab.networks.scaling.trial import STEPS, LayerReading, WidthTrial, layers_by_name
from ntklab.theory.coordinates import SCALED_TWICE, TOLERANCE, CoordinateCheck, LayerLaw
from ntklab.theory.power_law import fit_power_law
from ntklab.theory.rules import LEAST_SPAN

SEEDS, MOST_SEEDS = 4, 16  # seeds are added while an exponent is off, but not clearly
USUAL_WIDEST = 256  # a check goes up to this width at least, if that is cheap to try

SIZE, CHANGE, ALIGNED = "initial size", "change", "aligned change"
HEADS_GROW = (
    "The heads of this attention grow with the width, and their scores are not divided by the "
    "head's size d, as muP needs: √d is too little. Add more heads of one size, or divide by d."
)
WIDTH_FACTOR = (
    "The likely cause is a factor that depends on the width, such as √width on an embedding, or a "
    "sum over the width that has no weights. Use a constant in its place, such as the root of the "
    "base width; and for such a sum, a mean."
)
ALREADY_NORMALIZED = (
    "The likely cause is that this sum over the width is normalized already, as a cosine is, and "
    "so is scaled twice. Project to a fixed size first; or return the features, and take the sum "
    "in the loss."
)
HIDDEN_SUM = (
    "The likely cause is a sum over the width that no single weight takes part in, such as a "
    "product with a constant matrix. Make that a weight, or take a mean."
)
AS_WRITTEN = {
    SIZE: "Its initial weights, or the factor on it, must shrink with the width.",
    CHANGE: "Its rate, or the factor on it, must shrink with the width.",
    ALIGNED: "Its rate, or the factor on it or on its inputs, shrinks too fast with the width.",
}


def _readings(
    trials: Sequence[WidthTrial], names: Sequence[str], seed: int
) -> list[list[LayerReading]]:
    """Each layer's readings by width, for one seed."""
    by_width = [trial(seed) for trial in trials]
    absent = LayerReading(size=0, change=0, aligned_change=0)
    return [[found.get(name, absent) for found in by_width] for name in names]


def _right_exponents(
    sums: WidthSums, uses: list[MeasuredLayer], a: float
) -> Iterator[tuple[str, float, float]]:
    """Each quantity by which a layer is judged, with its lowest and highest right exponent.

    `uses` are the places at which the layer acts; a weight that is shared has several. No lower
    bound is set on an aligned change that `may_fade`, as when it is multiplied by a fading value.
    """
    is_last = any(map(sums.is_at_outputs, uses))
    if a == 1 or not is_last:  # under NTK scaling, the first output of tied embeddings grows
        yield SIZE, -math.inf, 0
    if uses[0].kind in ("scores", "sum"):
        may_fade = not (is_last and sums.fading.isdisjoint(v for v, _ in uses[0].factors))
        yield ALIGNED, -math.inf if may_fade else 1 - a, 1 - a
    if uses[0].kind != "weight":
        return
    yield CHANGE, -math.inf, 0
    operations = {operation for layer in uses for operation in layer.operations}
    factors = {value for layer in uses for value, _ in layer.factors}
    may_fade = (
        not sums.axes[uses[0].weight]
        or not sums.repeated.isdisjoint(operations)
        or any(layer.result in sums.before_scores for layer in uses)
        or not sums.fading.isdisjoint(factors)
    )
    if not may_fade:
        yield ALIGNED, 0 if is_last or uses[0] in sums.narrowing else a - 1, math.inf


def _laws(
    sums: WidthSums,
    a: float,
    widths: Sequence[int],
    readings: Float[np.ndarray, "seed layer width quantity"],
) -> list[LayerLaw]:
    """The laws by which the layers are judged, in the order of the model."""
    laws = []
    for (name, uses), values in zip(
        layers_by_name(sums).items(), readings.transpose(1, 2, 3, 0), strict=True
    ):
        for quantity, lowest, highest in _right_exponents(sums, uses, a):
            of_quantity = values[:, (SIZE, CHANGE, ALIGNED).index(quantity)]
            if fit := fit_power_law(np.array(widths, float), of_quantity):
                laws.append(LayerLaw(name, quantity, fit, lowest, highest))
    return laws


def _remedy(subject: Subject, sums: WidthSums, law: LayerLaw) -> str:
    """The likely cause of a broken law, and what to do."""
    layer = layers_by_name(sums)[law.layer][0]
    if layer.kind == "scores" and law.excess > 0:
        return HEADS_GROW
    if subject.growth and layer.kind != "weight":
        return ALREADY_NORMALIZED if law.excess < 0 else WIDTH_FACTOR
    if subject.growth is None:
        return f"{AS_WRITTEN[law.quantity]} Rescaling to muP sets those."
    if law.quantity != CHANGE:
        return WIDTH_FACTOR if law.quantity == SIZE else SCALED_TWICE
    has_fading_input = not sums.fading.isdisjoint(layer.operations[0].inputs)
    return f"The likely cause is {NORMALIZED}." if has_fading_input else HIDDEN_SUM


def _remarks(subject: Subject, sums: WidthSums, exponents: dict[str, float]) -> Iterator[str]:
    """Why some exponents of a model that holds are not the usual ones."""
    bottlenecks = listed(sums.bottlenecks, 3)
    if bottlenecks and subject.a < 1:
        yield f"But the fixed-size layer {bottlenecks} moves by order 1, so it is lazy at no width."
    lowest = min(exponents, key=exponents.__getitem__)
    if exponents[lowest] < subject.a - 1 - TOLERANCE:
        why = "a layer with fewer units than the batch has positions may, at such widths"
        if bottlenecks or sums.scores:
            why = "a layer at or behind a fixed-size one may, since that starts small"
        yield f"The change of {lowest} fades as width^{exponents[lowest]:.2f}, as {why}."


def checked(subject: Subject, widths: Sequence[int]) -> CoordinateCheck:
    """The coordinate check at these widths, in rising order."""
    traces, a = subject.traces, subject.a
    x = inputs.first(varied_batch(subject.x, np.random.default_rng(0), signed=True), EXAMPLES)
    with ThreadPoolExecutor(2) as compiler, jax.core.eval_context(), full_precision():
        trials = []
        for width in widths:
            other = traces[widths[-1] if width < widths[-1] else widths[0]]
            sums = WidthSums(traces[width], other)
            trials.append(WidthTrial(sums, x, subject.scaled(width), compiler))
        names, by_seed = list(layers_by_name(sums)), list[Any]()
        while len(by_seed) < MOST_SEEDS:
            by_seed += [_readings(trials, names, len(by_seed) + seed) for seed in range(SEEDS)]
            laws = _laws(sums, a, widths, np.array(by_seed))
            if subject.growth:  # its rates are right, so a change that grows has another cause
                laws.sort(key=lambda law: law.quantity == CHANGE)
            # Stop if no exponent is off, or if the first that is has its whole 95% interval off.
            doubtful = (law for law in laws if abs(law.excess) > TOLERANCE)
            if (first := next(doubtful, None)) is None or first.least_excess > TOLERANCE:
                break
    return _judged(subject, sums, tuple(widths), laws, np.array(by_seed))


def _judged(
    subject: Subject,
    sums: WidthSums,
    widths: tuple[int, ...],
    laws: list[LayerLaw],
    readings: Float[np.ndarray, "seed layer width quantity"],
) -> CoordinateCheck:
    """The verdict on these laws, in words. It names the first layer that breaks its law."""
    name, optimizer = subject.traces.name, subject.optimizer
    optimizer = optimizer if isinstance(optimizer, str) else "your optimizer"
    how = f"rescaled to {subject.scaling}" if subject.growth else "as it is written"
    sizes, changes, _ = readings.transpose(3, 1, 2, 0)
    description = f"{name}, {how}, after {STEPS} steps of {optimizer}"
    check = CoordinateCheck(
        holds=False,
        statement="",
        first_broken=None,
        description=description,
        widths=widths,
        layers=tuple(layers_by_name(sums)),
        sizes=sizes,
        changes=changes,
    )
    opening = f"{name}, {'rescaled' if subject.growth else how},"
    where = f"at widths {widths[0]} to {widths[-1]} with {optimizer}"
    if not any(law.quantity == CHANGE for law in laws):
        raise Refusal(
            f"{opening} has no layer whose change is finite and above zero, so its scaling cannot "
            "be checked. Give inputs like the real ones, on which its gradients are finite"
        )
    if optimizer == "sgd" and subject.a == 1 and (why := why_not_under_sgd(name, sums.bottlenecks)):
        return replace(check, statement=f"{why}.", first_broken=sums.bottlenecks[0])
    if broken := next((law for law in laws if law.is_surely_off), None):
        statement = f"{opening} breaks {subject.scaling} {where}: {broken.words()}."
        remedy = _remedy(subject, sums, broken)
        return replace(check, statement=f"{statement} {remedy}", first_broken=broken.layer)
    worst = max(abs(law.excess) for law in laws)
    statement = (
        f"{opening} follows {subject.scaling} {where}: no layer's size or change grows with the "
        f"width, and no update is too small. The exponents miss that by at most {worst:.2f}."
    )
    remarks = _remarks(subject, sums, check.exponents)
    return replace(check, holds=True, statement=" ".join([statement, *remarks]))


def check_at_usual_widths(subject: Subject, widths: Sequence[int] | None = None) -> CoordinateCheck:
    """The coordinate check at the user's `widths`, or at three that are cheap to try.

    It fails too if a rescaled model's sizes stop growing before the widest that was wanted.
    """
    widest = max(16 * subject.traces.base, USUAL_WIDEST)
    if widths is None:
        narrow, wide = subject.widths(widest, span=16, cost=2)
        middle = narrow << round(math.log2(wide / narrow) / 2)
        widths = sorted({narrow, wide, middle if subject.can_try(middle) else wide})
    else:
        widths = checks.axis(checks.whole)("widths", widths)
        if (widest := widths[-1]) < LEAST_SPAN * widths[0]:
            raise Refusal(f"widths must span a factor of {LEAST_SPAN}, such as (32, 128, 512)")
    check = checked(subject, widths)
    try:
        if subject.growth:
            subject.growth.check_in_proportion(widest)
    except Refusal as refusal:
        return replace(check, holds=False, statement=f"{refusal}.")
    return check


def refuse_unless_it_scales(growth: Growth, a: float, x: Inputs, width: int) -> None:
    """Refuse a rescaled model whose layers do not go with the width as the scaling says.

    It is measured with Adam at two widths that are cheap to try. A deep and narrow network can miss
    by its finite width alone, so a failure must show at wider ones too, if those can be tried.
    `width` is the widest that is wanted. If that is wider, it must have the same sums.
    """
    subject = Subject(growth.traces, growth, a, optimizer="adam", x=x)
    widths = subject.widths(max(4 * growth.base, USUAL_WIDEST), span=8)
    if not (check := checked(subject, widths)).holds:
        wider = subject.widths(4 * widths[1], span=8, cost=8)
        is_final = wider == widths or NORMALIZED in check.statement  # that levels off, but stays
        if is_final or not (check := checked(subject, wider)).holds:
            raise Refusal(check.statement)
    if width > widths[1]:
        beyond = WidthSums(growth.traces[width], growth.traces[widths[1]])
        if new := [name for name in layers_by_name(beyond) if name not in check.layers]:
            raise Refusal(
                f"{growth.name} cannot be rescaled: between widths {widths[1]} and {width} it "
                f"begins to sum over the width, in {new[0]}, as when the number of heads is "
                "capped. Let it grow in one way at all widths"
            )
