"""The plots of a stored sweep, or of one setting of a grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.claims.catalogue import predictions
from ntklab.claims.verdict import fit_variable
from ntklab.experiments.divergence import batch_share
from ntklab.experiments.findings import is_rich
from ntklab.experiments.summary import (
    Run,
    axis_of,
    final,
    grid_dims,
    moments,
    opened,
    settings_of,
    trimmed,
)
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.words import title_of
from ntklab.training.losses import LOSSES
from ntklab.variables import VARIABLES, label_of

AXIS_LABELS = {"width": "Width m", "scale": "Output scale α"}
SYMBOLS = {"width": "m", "scale": "α"}
SCALED = (
    "weight_change",
    "feature_change",
    "kernel_error",
    "kernel_drift",
    "linear_gap",
    "limit_gap",
)
IN_TIME = ("kernel_drift", "linear_gap", "limit_gap", "test_accuracy")
SPREAD = "Points: geometric mean over seeds. Bars: one standard deviation."
MOST_LAYERS = 12


def one_sweep(run: Run) -> xr.Dataset:
    """Open a run, and refuse it unless it is a plain sweep or one setting of a grid."""
    run = opened(run)
    if run.attrs["kind"] == "curve":
        raise Refusal("this run is a learning curve; draw it with ntklab.plots.learning_curve")
    if dims := grid_dims(run):
        example = f"run.sel({dims[0]}={run[dims[0]].values[0].item()!r})"
        raise Refusal(f"this plot shows one setting of a grid; choose it, as with {example}")
    return trimmed(run)


def axis_label(run: xr.Dataset, name: str) -> str:
    """What a variable's numbers are."""
    if name.endswith(("train_loss", "test_error")):
        return (
            "Mean loss"
            if "loss" in grid_dims(run)
            else f"Mean {LOSSES[settings_of(run).training.loss].label}"
        )
    return VARIABLES[name].formula if name in VARIABLES else ""


def _panels(run: xr.Dataset, ax: Ax, count: int, more: str = "") -> Any:
    lost = {
        "networks": "diverged",
        "linear twins": "linear_diverged",
        "limit twins": "limit_diverged",
    }
    counts = [f"{int(run[n].sum())} {who}" for who, n in lost.items() if n in run and run[n].any()]
    note = SPREAD if run.sizes["seed"] > 1 else "One seed."
    note += f" Diverged, and left out of the means: {', '.join(counts)}." if counts else ""
    return panels(ax, count, title_of(run), note + more)


def why_empty(run: xr.Dataset, name: str) -> str:
    """For a variable that has nothing to show on a logarithmic axis."""
    twin = f"{name.partition('_')[0]}_diverged"
    if run.diverged.all():
        return "Every network diverged."
    if twin in run and (run[twin] | run.diverged).all():
        return "Every such twin diverged: the step is too large for it."
    return (
        "It is exactly zero." if (run[name] == 0).any() else "Nothing was measured above rounding."
    )


def _stability_limit(axes: Axes, run: xr.Dataset) -> None:
    """2 (1 + β) P / (η B): a step sums over B examples, and the Hessian over all P.

    There is no line if η changes with the step, or differs from network to network.
    """
    training, share, rates = settings_of(run).training, batch_share(run), run.learning_rate
    rate = float(rates.max())
    if training.is_sgd and not training.is_scheduled and share > 0 and rates.min() > 0.99 * rate:
        label = "Stability limit" if share == 1 else "Stability limit of\nthe mean step"
        limit = 2 * (1 + training.momentum) / (rate * share)
        axes.axhline(limit, color=style.RED, linestyle="--", label=label)


def _against_step(axes: Axes, run: xr.Dataset, name: str) -> None:
    """The networks as points. Their twins and the theory, where the variable has them, as lines."""
    first = 0 if name in probed(run) else 1  # the others are 0, or all alike, at step 0
    axis, steps = axis_of(run), run.step.values[first:]
    is_log = name in VARIABLES and not name.endswith(("accuracy", "alignment"))

    def centre(of: str) -> tuple[np.ndarray, np.ndarray]:
        values = run[of].copy(
            data=np.where(run.diverged.values[..., None], np.nan, run[of].values)
        )[..., first:]
        if is_log:
            return style.typical(values)
        mean, deviation = moments(values.values, 1)
        return mean, np.stack([deviation] * 2)

    (mean, bars), thin = centre(name), style.thick(0.6)
    twin = centre(f"linear_{name}")[0] if f"linear_{name}" in run else None
    theory = run[f"theory_{name}"].values[:, first:] if f"theory_{name}" in run else mean * np.nan
    rich, colours = is_rich(run).values, style.ordered_colours(run.sizes[axis])
    for i, (size, colour) in enumerate(zip(run[axis].values, colours, strict=True)):
        style.points(
            axes, steps, mean[i], bars[:, i], color=colour, label=f"{SYMBOLS[axis]} = {size:g}"
        )
        if twin is not None:
            axes.plot(steps, twin[i], "--", color=colour, linewidth=thin)
        if np.isfinite(theory[i]).any():
            look: dict[str, Any] = {
                "linewidth": style.thick(2.2),
                "alpha": 0.3,
                "linestyle": ":" if rich[i] else "-",
            }
            axes.plot(steps, np.where(theory[i] > 0, theory[i], np.nan), color=colour, **look)
            label = "Theory, out of\nits range" if rich[i] else "Theory"
            axes.plot([], [], color=style.GREY, label=label, **look)
        if name == "train_loss" and run.diverged[i].any():
            losses = run.step_loss.values[i, run.diverged.values[i].argmax(), 1:]
            axes.plot(
                np.arange(1, len(losses) + 1),
                losses,
                ":x",
                color=colour,
                linewidth=thin,
                markevery=0.1,
            )
            axes.plot([], [], ":x", color=style.GREY, linewidth=thin, label="A diverged seed")
    if twin is not None and np.isfinite(twin).any():
        axes.plot([], [], "--", color=style.GREY, linewidth=thin, label="Linear twins")
    if f"limit_{name}" in run and np.isfinite(limit := centre(f"limit_{name}")[0][-1]).any():
        is_limit = not settings_of(run).model.scaling.learns_features
        axes.plot(
            steps,
            limit,
            color=style.ink(),
            linewidth=style.thick(0.8),
            label="Infinite width" if is_limit else "NTK twin, not\nmuP's limit",
        )
    if name == "sharpness":
        _stability_limit(axes, run)
    axes.set(title=label_of(name), xlabel="Step", ylabel=axis_label(run, name))
    if not any(np.isfinite(line.get_ydata()).any() for line in axes.lines):
        return style.nothing(axes, why_empty(run, name))
    if first:
        style.log_scale(axes, "x")
    else:
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
    if is_log:
        style.log_scale(axes, "y")
    return None


def against_size(axes: Axes, run: xr.Dataset, name: str, layer: Any = None, **look: Any) -> bool:
    """Final values against the width or the scale, and whether there are any."""
    axis, (mean, bars) = axis_of(run), style.typical(final(run, name, layer))
    style.points(axes, run[axis].values, mean, bars, **{"color": style.BLUE} | look)
    axes.set(title=label_of(name), ylabel=axis_label(run, name), xlabel=AXIS_LABELS[axis])
    return bool(np.isfinite(mean).any())


def size_axes(axes: Axes, sizes: np.ndarray) -> None:
    """Logarithmic axes that reach all the sizes that were run, and are marked at them."""
    axes.update_datalim([(size, 1) for size in sizes], updatey=False)
    style.log_scale(axes, "x", list(sizes))
    style.log_scale(axes, "y")


def with_fit(axes: Axes, run: xr.Dataset, name: str, layer: int | None = None) -> None:
    """The same with its power law, and that of lazy training through the fit's first point."""
    if not against_size(axes, run, name, layer):
        return style.nothing(axes, why_empty(run, name))
    sizes = run[axis_of(run)].values.astype(float)
    heading = axes.get_title() + (f", layer {layer}" if layer else "")
    claim = next((c for c in predictions(run) if (c.name, c.layer) == (name, layer)), None)
    if fit := fit_variable(run, name, layer):
        fitted = fit.sizes
        axes.plot(fitted, fit(fitted), color=style.BLUE, linewidth=style.thick(0.6), label="Fit")
        heading += f"\nslope {fit.exponent:z.2f}"
        if claim and not claim.caveat:
            expected = fit(fitted)[0] * (fitted / fitted[0]) ** claim.expected
            axes.plot(
                fitted,
                expected,
                "--",
                color=style.ink(),
                linewidth=style.thick(0.6),
                label="Lazy training",
            )
            heading += f"; lazy: {'≤ ' * claim.is_bound}{claim.expected:g}"
    axes.set_title(heading.replace(" -", " −"))
    return size_axes(axes, sizes)


def _by_layer(axes: Axes, run: xr.Dataset, name: str, last: str) -> None:
    layers, drawn = run.layer.values.tolist(), False
    shown = np.unique(
        np.linspace(0, len(layers) - 1, min(len(layers), MOST_LAYERS)).round()
    ).astype(int)
    labels = style.labels_of([str(layers[i]) for i in shown], 28)
    for index, (layer, label) in enumerate(zip((layers[i] for i in shown), labels, strict=True)):
        if label.isdigit():
            label = last if layer == layers[-1] else f"Layer {layer}"
        if not (final(run, name, layer) > 0).any():
            label += " (none)"
        drawn |= against_size(
            axes,
            run,
            name,
            layer,
            label=label,
            linestyle=":",
            linewidth=style.thick(0.4),
            **style.series(index),
        )
    count = "Each layer" if len(shown) == len(layers) else f"{len(shown)} of {len(layers)} layers"
    axes.set_title(f"{count}, at step {run.step.values[-1]}")
    return (
        size_axes(axes, run[axis_of(run)].values)
        if drawn
        else style.nothing(axes, why_empty(run, name))
    )


def _names(
    run: xr.Dataset, names: str | Sequence[str] | None, usual: Sequence[str], dims: set[str]
) -> list[str]:
    known = [
        str(name)
        for name, v in run.data_vars.items()
        if set(v.dims[1:]) in ({"seed", "step"}, dims) and v.dtype != bool
    ]
    if names is None:
        return [name for name in usual if name in run]
    return [checks.choice("names", name, known) for name in checks.names("names", names)]


def over_time(run: Run, ax: Ax = None, names: str | Sequence[str] | None = None) -> Figure:
    """The kernel's drift, the gaps and the accuracy against the step; or any variables `names`."""
    run = one_sweep(run)
    chosen = _names(run, names, IN_TIME, {"seed", "step"})
    has_theory = any(f"theory_{name}" in run for name in chosen)
    with _panels(
        run, ax, len(chosen), " The theory is a mean over training sets." * has_theory
    ) as grid:
        for axes, name in zip(grid, chosen, strict=False):
            _against_step(axes, run, name)
    return figure_of(grid)


def loss(run: Run, ax: Ax = None) -> Figure:
    """The training loss and the test error of the networks, their twins and the theory."""
    return over_time(run, ax, ["train_loss", "test_error"])


def probed(run: xr.Dataset) -> list[str]:
    """The variables of optional probes, and of the user's own, that are one number at each step."""
    numbers = [str(name) for name, v in run.data_vars.items() if v.dims[1:] == ("seed", "step")]
    return [name for name in numbers if name not in VARIABLES or VARIABLES[name].probe]


def probes(run: Run, ax: Ax = None) -> Figure:
    """Sharpness, alignment and the user's own numbers by step, and the kernel's spectrum."""
    run = one_sweep(run)
    names, axis = probed(run), axis_of(run)
    if not (count := len(names) + ("kernel_eigenvalue" in run)):
        raise Refusal("this run has no probe to draw; set training.probes")
    with _panels(run, ax, count) as grid:
        for axes, name in zip(grid, names, strict=False):
            _against_step(axes, run, name)
        for axes in grid[len(names) :]:
            values, colours = (
                style.typical(run.kernel_eigenvalue)[0],
                style.ordered_colours(run.sizes[axis]),
            )
            for size, each, colour in zip(run[axis].values, values, colours, strict=True):
                axes.plot(run["rank"], each[0], color=colour, linewidth=style.thick(0.4))
                style.points(
                    axes, run["rank"], each[-1], color=colour, label=f"{SYMBOLS[axis]} = {size:g}"
                )
            axes.set(
                title="The kernel's spectrum\nfirst (lines) and last",
                xlabel="Rank",
                ylabel="Eigenvalue",
            )
            style.log_scale(axes, "x")
            style.log_scale(axes, "y")
    return figure_of(grid)


def weight_movement(run: Run, ax: Ax = None) -> Figure:
    """How far the weights move: during training, and in the end by layer."""
    run = one_sweep(run)
    with _panels(run, ax, 2) as grid:
        _against_step(grid[0], run, "weight_change")
        grid[0].set_title("All weights, during training")
        for axes in grid[1:]:
            _by_layer(axes, run, "layer_weight_change", "Readout")
    return figure_of(grid)


def coordinate_check(run: Run, ax: Ax = None) -> Figure:
    """Each layer's change in pre-activations against the width. Under muP every line is flat."""
    if "preactivation_change" not in (run := one_sweep(run)):
        raise Refusal(
            "this run has no preactivation_change; sweeps of an MLP measure it, from format 2 on"
        )
    with _panels(run, ax, 1, " Under muP every line should be flat.") as grid:
        _by_layer(grid[0], run, "preactivation_change", "Output")
        grid[0].set_title(f"Coordinate check: {grid[0].get_title().lower()}")
    return figure_of(grid)


def scaling(run: Run, ax: Ax = None, names: str | Sequence[str] | None = None) -> Figure:
    """Final values against the width or the scale, with their power laws; or those of `names`."""
    run = one_sweep(run)
    chosen = _names(run, names, SCALED, {"seed"})
    with _panels(run, ax, len(chosen)) as grid:
        for axes, name in zip(grid, chosen, strict=False):
            with_fit(axes, run, name)
    return figure_of(grid)
