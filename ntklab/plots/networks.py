"""The plots of single networks, which have no width: a watch, or a fine-tuning.

A watch records a network in the user's own training loop, and a fine-tuning trains a pretrained
model. Each is a dataset by step, and may have several seeds or a grid of settings. The linear twin
(`linear_*`) is the network's linearization, trained beside it. A probe is an optional measurement,
such as the sharpness. Only a run that `is_compared` has a kernel drift.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import percent, setting_words
from ntklab.analysis.claims.sizes import judge_by_sizes, tolerances_for
from ntklab.analysis.datasets import Run, grid_dims, is_compared, opened
from ntklab.analysis.networks import networks_of
from ntklab.config.kinds import kind_of
from ntklab.config.variables import VARIABLES, label_of
from ntklab.plots import style
from ntklab.plots.grid import across_grid
from ntklab.plots.layout import Ax, Labelled, figure_of, panels
from ntklab.plots.sweep import axis_label, check_is_compared
from ntklab.plots.words import title_of

PROGRESS = ("train_loss", "test_error", "train_accuracy", "test_accuracy", "weight_change")
MOST_NETWORKS, MOST_BARS, MOST_MARKED = 10, 12, 30


def _labelled(run: Run) -> tuple[xr.Dataset, Labelled, str]:
    """Open a run. Return it, the networks that get a line, and a note on what is shown."""
    if not kind_of(run := opened(run)).is_judged_by_sizes:
        raise Refusal(f"this plot needs a watch or a fine-tuning, not a {kind_of(run).noun}")
    networks = [(setting_words(at).replace(", ", ",\n"), part) for at, part in networks_of(run)]
    note = "A line for each seed. " if run.sizes.get("seed", 1) > 1 else ""
    if len(networks) > MOST_NETWORKS:
        note += f"Only {MOST_NETWORKS} of {len(networks)} settings are shown. "
    if any(part.diverged.any() for _, part in networks):
        note += "A network that diverged has no line from there on. "
    if any(is_compared(part) and (part.kernel_drift == 0).all() for _, part in networks):
        note += "A change that is exactly zero has no line. "
    return run, networks[:MOST_NETWORKS], note


def _by_step(axes: Axes, networks: Labelled, name: str, reach: Sequence[float] = ()) -> None:
    """Draw a variable of each network against the step. The axis also covers values in `reach`."""
    steps = np.unique(np.concatenate([part.step.values for _, part in networks]))
    every = np.concatenate([part[name].values.ravel() for _, part in networks if name in part])
    is_log = name in VARIABLES and not name.endswith(("accuracy", "alignment"))
    is_log = is_log and not (every < 0).any() and bool((every > 0).any())
    for index, (label, part) in enumerate(networks):
        look: dict[str, Any] = style.series(index) | {"label": label or None}
        look |= {} if part.sizes["step"] <= MOST_MARKED else {"marker": "none"}
        for values in part[name].transpose("seed", "step").values if name in part else ():
            shown = np.where(values > 0, values, np.nan) if is_log else values
            style.points(axes, part.step.values, shown, joined="-", size=0.7, **look)
        if (twin := f"linear_{name}") in part:
            twins = part[twin].transpose("step", "seed").values
            style.line(axes, part.step.values, twins, "--", color=look["color"])
            style.line(axes, [], [], "--", color=style.GREY, label="Linear twin")
    labels = {axis_label(part, name) for _, part in networks if name in part}
    ylabel = labels.pop() if len(labels) == 1 else "Each one's own mean loss"
    axes.set(title=label_of(name), xlabel="Step", ylabel=ylabel)
    if not np.isfinite(every).any():
        style.say_why_empty(axes, "Nothing finite was measured.")
        return
    if len(gaps := np.diff(steps)) > 2 and gaps.max() > 8 * np.median(gaps[: len(gaps) // 2]):
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(left=max(-0.2, 0.8 * steps[0] - 0.2))
    else:
        axes.locator_params("x", integer=True, nbins=5)
    if is_log:
        axes.update_datalim([(steps[0], value) for value in reach], updatex=False)
        style.log_scale(axes, "y")


def laziness(run: Run, ax: Ax = None, tolerance: float | None = None) -> Figure:
    """The kernel's drift and the linearization error of a watch or a fine-tuning, by step.

    `tolerance` is the largest value of either that counts as lazy, as for `verify`.
    """
    run, networks, note = _labelled(run)
    check_is_compared(run)
    tolerance = checks.optional(checks.positive)("tolerance", tolerance)
    verdict = judge_by_sizes(run, tolerance)
    note += "A network is lazy while both stay below the dashed lines."
    with panels(ax, 2, title_of(run), note) as drawn:
        for axes, (name, most) in zip(drawn, tolerances_for(tolerance).items(), strict=False):
            axes.axhline(most, color=style.text_colour(), linestyle="--", linewidth=1.2)
            _by_step(axes, networks, name, [most / 1.3, most * 1.3])
            axes.set_title(f"{label_of(name)}\ntolerance {percent(most)}")
            if (step := verdict.not_lazy_from) is not None:
                label = f"Not lazy from\nstep {step}"
                axes.axvline(step, color=style.RED, linestyle=":", label=label)
    return figure_of(drawn)


def compare_networks(runs: Labelled, ax: Ax, names: Sequence[str]) -> Figure:
    """A panel for each variable in `names` that any of these runs has, by step."""
    networks = [
        (" ".join(filter(None, [label, setting_words(at)])), part)
        for label, run in runs
        for at, part in networks_of(run)
    ]
    if not (known := [name for name in names if any(name in run for _, run in runs)]):
        raise Refusal(f"none of these runs has a variable {names[0]}")
    with panels(ax, len(known), "") as drawn:
        for axes, name in zip(drawn, known, strict=False):
            _by_step(axes, networks, name)
    return figure_of(drawn)


def progress(run: Run, ax: Ax = None) -> Figure:
    """The losses, accuracies, weight change and probes of a watch or a fine-tuning, by step."""
    run, networks, note = _labelled(run)
    first = networks[0][1]
    numbers = [str(name) for name, v in first.data_vars.items() if v.dims == ("seed", "step")]
    probed = [name for name in numbers if name not in VARIABLES or VARIABLES[name].probe]
    names = [*(name for name in PROGRESS if name in first), *probed]
    with panels(ax, len(names), title_of(run), note) as drawn:
        for axes, name in zip(drawn, names, strict=False):
            _by_step(axes, networks, name)
    return figure_of(drawn)


def layers(run: Run, ax: Ax = None) -> Figure:
    """The arrays of weights that have moved most in a watch or a fine-tuning: two rankings."""
    run, networks, _ = _labelled(run)
    label, part = networks[-1]
    measured = part.step[part.layer_distance.notnull().any(["seed", "layer"])]
    end = part.sel(step=measured[-1] if len(measured) else part.step[-1]).mean("seed")
    count = min(part.sizes["layer"], MOST_BARS)
    note = f"The {count} of {part.sizes['layer']} arrays that moved most. "
    note = (note if count < part.sizes["layer"] else "") + (f"At {label}. " if label else "")
    note += "An array that starts at zero has its absolute change in both panels."
    with panels(ax, 2, title_of(run), note) as drawn:
        for axes, name in zip(drawn, ("layer_distance", "layer_weight_change"), strict=False):
            ranked = end[name].to_series().fillna(0).nlargest(count)[::-1]
            axes.barh(range(count), ranked.values, color=style.BLUE)
            names = style.labels_of(list(map(str, ranked.index)), 48)
            axes.set_yticks(range(count), names, parse_math=False, fontsize="x-small")
            axes.locator_params("x", nbins=2)
            title = f"{label_of(name)}\nat step {end.step.item()}"
            axes.set(title=title, xlabel=VARIABLES[name].formula)
    return figure_of(drawn)


def network_plots(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw a watch or a fine-tuning, by the name of their file."""
    plots: dict[str, Any] = {"laziness": laziness} if is_compared(run) else {}
    plots["progress"] = progress
    if grid_dims(run):
        names = "train_loss", "test_error"
        return plots | {f"{name}_across_grid": partial(across_grid, name=name) for name in names}
    return plots | {"layers": layers}
