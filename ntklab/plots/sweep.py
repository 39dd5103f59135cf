"""The plots of a stored sweep, or of one setting of a grid.

A sweep is a dataset of training runs by size, seed and step. The size is the width m or the output
scale α, as `axis_of` says. A grid repeats a sweep over further options, such as the learning rate.
A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
descends under the infinite-width NTK. `GAPS` names the network's RMS distances to those two. "The
theory" (`theory_*`) is the linear twin's predicted mean over training sets. A `Claim` compares a
variable's fitted power law in the size with the expected one.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.analysis.claims.catalogue import expectations
from ntklab.analysis.claims.exponents import fit_variable
from ntklab.analysis.claims.verdict import Claim
from ntklab.analysis.datasets import (
    Run,
    axis_of,
    config_of,
    final,
    grid_dims,
    is_compared,
    moments,
    opened,
    trimmed,
)
from ntklab.analysis.divergence import SUBJECTS, batch_share
from ntklab.analysis.sweep_notes import twin_holds
from ntklab.config.kinds import kind_of
from ntklab.config.variables import GAPS, VARIABLES, label_of
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.words import title_of

AXIS_LABELS = {"width": "Width m", "scale": "Output scale α"}
SYMBOLS = {"width": "m", "scale": "α"}
# The variables that `scaling` and `over_time` show by default.
SCALED = ("weight_change", "feature_change", "kernel_error", "kernel_drift", *GAPS)
IN_TIME = ("kernel_drift", *GAPS, "test_accuracy")
SPREAD = "Points: geometric mean over seeds. Bars: one standard deviation."
MOST_LAYERS = 12


def one_sweep(run: Run) -> xr.Dataset:
    """Open a run, and refuse it unless it is a sweep without a grid, or one setting of a grid."""
    if "seed" not in (run := opened(run)).coords:
        raise Refusal(f"this plot needs a sweep, and this run is a {kind_of(run).noun}")
    if dims := grid_dims(run):
        example = f"run.sel({dims[0]}={run[dims[0]].values[0].item()!r})"
        raise Refusal(f"this plot shows one setting of a grid; choose it, as with {example}")
    return trimmed(run)


def check_is_compared(run: xr.Dataset) -> None:
    """Refuse a run that lacks the twins and the kernels, for a plot that shows them."""
    if not is_compared(run):
        raise Refusal(
            "this plot needs the twins and the kernels, which training.compare = false leaves "
            "out; sweep without it, in a new folder"
        )


def axis_label(run: xr.Dataset, name: str) -> str:
    """What a variable's numbers are, for the vertical axis."""
    if name.endswith(("train_loss", "test_error")):
        if kind_of(run).config is None:
            return f"Mean {json.loads(run.attrs['config'])['loss']}"
        is_varied = "loss" in grid_dims(run)
        return f"Mean {'loss' if is_varied else config_of(run).training.loss_function.label}"
    return VARIABLES[name].formula if name in VARIABLES else ""


def sweep_panels(run: xr.Dataset, ax: Ax, count: int, more: str = "", points: str = SPREAD) -> Any:
    """`panels`, with the run's title, and a note that says what the `points` are, and `more`."""
    note = points if run.sizes["seed"] > 1 else "One seed."
    counts = {who: int(run[name].sum()) for name, who in SUBJECTS.items() if name in run}
    if lost := [f"{count} {who}" for who, count in counts.items() if count]:
        note += f" Diverged, and left out of the means: {', '.join(lost)}."
    return panels(ax, count, title_of(run), note + more)


def limit_label(run: xr.Dataset) -> str:
    """What a legend calls the twin of infinite width."""
    is_mup = config_of(run).model.scaling.learns_features
    return "NTK twin, not\nmuP's limit" if is_mup else "Infinite width"


def theory_parts(
    values: Float[np.ndarray, " n"], holds: Bool[np.ndarray, " n"]
) -> Iterator[tuple[Float[np.ndarray, " n"], dict[str, Any]]]:
    """Yield the solid and the dotted part of a theory line, each with its label and its dashes.

    The theory is that of the linear twin. It is dotted unless that twin's error `holds` for the
    networks. A part that has no positive value is left out.
    """
    is_beside_miss = np.convolve(~holds, np.ones(3))[1:-1] > 0  # so that the two lines join
    solid = {"label": "Theory", "linestyle": "-"}
    dotted = {"label": "Theory, where the\ntwins miss the\nnetworks' error", "linestyle": ":"}
    for shown, key in (holds, solid), (is_beside_miss, dotted):
        if np.isfinite(part := np.where(shown & (values > 0), values, np.nan)).any():
            yield part, key


def why_empty(run: xr.Dataset, name: str) -> str:
    """Why a variable has nothing to show on a logarithmic axis."""
    twin = f"{name.partition('_')[0]}_diverged"
    if run.diverged.all():
        return "Every network diverged."
    if twin in run and (run[twin] | run.diverged).all():
        return "Every such twin diverged: the learning rate is too large for it."
    is_zero = (run[name] == 0).any()
    return "It is exactly zero." if is_zero else "Nothing was measured above rounding."


def is_signed(run: xr.Dataset, name: str) -> bool:
    """Whether a variable is ever negative, as a user's loss may be, and so needs a linear axis."""
    return name in run and bool((run[name] < 0).any())


def _stability_limit(axes: Axes, run: xr.Dataset) -> None:
    """Draw the sharpness from which descent diverges, 2 (1 + β) P / (η B).

    β is the momentum, η the learning rate and B the batch size. P / B enters because a step sums
    over B examples, and the Hessian over all P. There is no line if η changes with the step, or
    differs from network to network.
    """
    training, rates = config_of(run).training, run.learning_rate
    share = batch_share(run)  # B / P
    rate = float(rates.max())
    if training.is_sgd and not training.is_scheduled and share > 0 and rates.min() > 0.99 * rate:
        label = "Stability limit" if share == 1 else "Stability limit of\nthe mean update"
        limit = 2 * (1 + training.momentum) / (rate * share)
        axes.axhline(limit, color=style.RED, linestyle="--", label=label)


def _line_with_key(axes: Axes, x: Any, y: Any, colour: Any, label: str, **keywords: Any) -> None:
    """A line in the colour of its width, with one grey key in the legend for all such lines."""
    if np.isfinite(y).any():
        style.line(axes, x, y, color=colour, **keywords)
        style.line(axes, [], [], color=style.GREY, label=label, **keywords)


def _against_step(axes: Axes, run: xr.Dataset, name: str) -> None:
    """Draw a variable against the step: the networks as points, their twins and theory as lines."""
    # Only a probe is shown at step 0, where other variables are 0 or all alike.
    skipped = 0 if name in probed(run) else 1
    axis, steps = axis_of(run), run.step.values[skipped:]
    is_log = name in VARIABLES and not name.endswith(("accuracy", "alignment"))
    is_log = is_log and not is_signed(run, name)

    def mean_and_bars(variable: str) -> tuple[np.ndarray, np.ndarray]:
        values = run[variable].where(~run.diverged)[..., skipped:]
        if is_log:
            return style.geometric_mean(values)
        mean, deviation = moments(values.values, 1)  # over the seeds
        return mean, np.stack([deviation] * 2)

    mean, bars = mean_and_bars(name)
    twin = mean_and_bars(f"linear_{name}")[0] if f"linear_{name}" in run else mean * np.nan
    theory = run[f"theory_{name}"].values[:, skipped:] if f"theory_{name}" in run else mean * np.nan
    holds = twin_holds(run).values[:, skipped:]  # where the twins' error is like the networks'
    colours = style.ordered_colours(run.sizes[axis])
    for i, (size, colour) in enumerate(zip(run[axis].values, colours, strict=True)):
        label = f"{SYMBOLS[axis]} = {size:g}"
        style.points(axes, steps, mean[i], bars[:, i], color=colour, label=label)
        _line_with_key(axes, steps, twin[i], colour, "Linear twins", linestyle="--")
        for part, key in theory_parts(theory[i], holds[i]):
            _line_with_key(axes, steps, part, colour, thickness=2.2, alpha=0.3, **key)
    if f"limit_{name}" in run:
        limit_by_size, _ = mean_and_bars(f"limit_{name}")
        if np.isfinite(limit := limit_by_size[-1]).any():  # one line, from the largest size
            colour = style.text_colour()
            style.line(axes, steps, limit, thickness=0.8, color=colour, label=limit_label(run))
    if name == "sharpness":
        _stability_limit(axes, run)
    axes.set(title=label_of(name), xlabel="Step", ylabel=axis_label(run, name))
    if not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        style.say_why_empty(axes, why_empty(run, name))
        return
    if skipped:
        style.log_scale(axes, "x")
    else:
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
    if is_log:
        style.log_scale(axes, "y")


def against_size(
    axes: Axes, run: xr.Dataset, name: str, layer: Any = None, **keywords: Any
) -> bool:
    """Draw a variable's final values against the width or the scale. Return whether it has any."""
    axis, (mean, bars) = axis_of(run), style.geometric_mean(final(run, name, layer))
    style.points(axes, run[axis].values, mean, bars, **{"color": style.BLUE} | keywords)
    axes.set(title=label_of(name), ylabel=axis_label(run, name), xlabel=AXIS_LABELS[axis])
    return bool(np.isfinite(mean).any())


def size_axes(axes: Axes, sizes: np.ndarray, is_log: bool = True) -> None:
    """Make the axes logarithmic, the vertical only if `is_log`, with a tick at each size."""
    axes.update_datalim([(size, 1) for size in sizes], updatey=False)
    style.log_scale(axes, "x", list(sizes))
    if is_log:
        style.log_scale(axes, "y")


def with_fit(axes: Axes, run: xr.Dataset, name: str, layer: int | None = None) -> None:
    """Draw a variable's final values against the width or the scale, with a fitted power law.

    Any power law that lazy training predicts is dashed, and starts at the fit's first point.
    """
    if not against_size(axes, run, name, layer):
        style.say_why_empty(axes, why_empty(run, name))
        return
    heading = axes.get_title() + (f", layer {layer}" if layer else "")
    lazy = next((e for e in expectations(run) if (e.name, e.layer) == (name, layer)), None)
    if fit := fit_variable(run, name, layer):
        style.line(axes, fit.sizes, fit(fit.sizes), color=style.BLUE, label="Fit")
        heading += f"\nslope {fit.exponent:z.2f}"
        if lazy and not lazy.caveat:  # a caveat says why the exponent means nothing in this run
            law = fit(fit.sizes)[0] * (fit.sizes / fit.sizes[0]) ** lazy.expected
            style.line(axes, fit.sizes, law, "--", color=style.text_colour(), label="Lazy training")
            heading += f"; lazy: {'≤ ' if lazy.is_bound else ''}{lazy.expected:g}"
    axes.set_title(heading.replace(" -", " −"))
    size_axes(axes, run[axis_of(run)].values.astype(float))


def claim_plot(run: xr.Dataset, claim: Claim) -> Figure:
    """A small picture of one claim's measurements and power laws, for the report."""
    figure, (axes,) = style.new_figure(size=(7, 5.6))
    with_fit(axes, run, claim.name, claim.layer)
    style.legend(figure, columns=2)
    return figure


def by_layer(axes: Axes, run: xr.Dataset, name: str, last: str) -> None:
    """Draw each layer's final value by width or scale. The legend calls the last layer `last`."""
    layers, has_any = run.layer.values.tolist(), False
    places = np.linspace(0, len(layers) - 1, min(len(layers), MOST_LAYERS)).round().astype(int)
    if len(places) < len(layers):  # those that rise and fall most must be among them
        means, _ = style.geometric_mean(final(run, name).transpose("layer", ...))
        rises = np.nan_to_num(np.log(means[:, -1] / means[:, 0]))
        with_room_for_two = np.delete(places, [3, -4])
        places = np.unique([*with_room_for_two, rises.argmin(), rises.argmax()])
    shown = [layers[place] for place in places]
    labels = style.labels_of(list(map(str, shown)), most=28)
    for index, (layer, label) in enumerate(zip(shown, labels, strict=True)):
        if label.isdigit():
            label = last if layer == layers[-1] else f"Layer {layer}"
        elif layer == layers[-1] and name == "preactivation_change":
            label += " (output)"
        if not (final(run, name, layer) > 0).any():
            label += " (none)"
        series = style.series(index)
        has_any |= against_size(axes, run, name, layer, label=label, joined=":", **series)
    count = "Each layer" if shown == layers else f"{len(shown)} of {len(layers)} layers"
    axes.set_title(f"{count}, at step {run.step.values[-1]}")
    if has_any:
        size_axes(axes, run[axis_of(run)].values)
    else:
        style.say_why_empty(axes, why_empty(run, name))


def _chosen(run: xr.Dataset, names: Any, usual: Sequence[str], needs_steps: bool) -> list[str]:
    """The variables to draw: the user's `names`, checked; or else the `usual` ones that exist."""
    if names is None:
        return [name for name in usual if name in run]
    # The dimensions that a variable may have after its first, which is the size.
    allowed = [("seed", "step")] if needs_steps else [("seed", "step"), ("seed",)]
    known = [str(n) for n, v in run.data_vars.items() if v.dims[1:] in allowed and v.dtype != bool]
    return [checks.choice("names", name, known) for name in checks.names("names", names)]


def over_time(run: Run, ax: Ax = None, names: str | Sequence[str] | None = None) -> Figure:
    """Draw the variables `names` by step; by default kernel drift, gaps to twins and accuracy."""
    chosen = _chosen(run := one_sweep(run), names, IN_TIME, needs_steps=True)
    if not chosen:
        check_is_compared(run)
    has_theory = any(f"theory_{name}" in run for name in chosen)
    more = " The theory is a mean over training sets." if has_theory else ""
    with sweep_panels(run, ax, len(chosen), more) as drawn:
        for axes, name in zip(drawn, chosen, strict=False):
            _against_step(axes, run, name)
    return figure_of(drawn)


def probed(run: xr.Dataset) -> list[str]:
    """The variables of optional probes, and of the user's own, that are one number at each step."""
    numbers = [str(name) for name, v in run.data_vars.items() if v.dims[1:] == ("seed", "step")]
    return [name for name in numbers if name not in VARIABLES or VARIABLES[name].probe]


def probes(run: Run, ax: Ax = None) -> Figure:
    """Sharpness, alignment and the user's own numbers by step, and the kernel's spectrum."""
    names, axis = probed(run := one_sweep(run)), axis_of(run)
    if not (count := len(names) + ("kernel_eigenvalue" in run)):
        raise Refusal("this run has no probe to draw; set training.probes")
    with sweep_panels(run, ax, count) as drawn:
        for axes, name in zip(drawn, names, strict=False):
            _against_step(axes, run, name)
        for axes in drawn[len(names) :]:
            spectra, _ = style.geometric_mean(run.kernel_eigenvalue)
            colours = style.ordered_colours(run.sizes[axis])
            for size, by_step, colour in zip(run[axis].values, spectra, colours, strict=True):
                label = f"{SYMBOLS[axis]} = {size:g}"
                style.line(axes, run["rank"], by_step[0], thickness=0.4, color=colour)
                style.points(axes, run["rank"], by_step[-1], color=colour, label=label)
            title = "The kernel's spectrum\nfirst (lines) and last"
            style.log_log(axes, title=title, xlabel="Rank", ylabel="Eigenvalue")
    return figure_of(drawn)


def weight_movement(run: Run, ax: Ax = None) -> Figure:
    """How far the weights move: during training, and in the end by layer."""
    with sweep_panels(run := one_sweep(run), ax, 2) as drawn:
        _against_step(drawn[0], run, "weight_change")
        drawn[0].set_title("All weights, during training")
        for axes in drawn[1:]:
            by_layer(axes, run, "layer_weight_change", "Readout")
    return figure_of(drawn)


def scaling(run: Run, ax: Ax = None, names: str | Sequence[str] | None = None) -> Figure:
    """Draw final values by width or scale, with fitted power laws. `names` picks the variables."""
    chosen = _chosen(run := one_sweep(run), names, SCALED, needs_steps=False)
    with sweep_panels(run, ax, len(chosen)) as drawn:
        for axes, name in zip(drawn, chosen, strict=False):
            with_fit(axes, run, name)
    return figure_of(drawn)
