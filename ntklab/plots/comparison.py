"""Several runs of one kind on one plot.

A run is a result as an xarray dataset. A sweep trains networks at several widths or output scales,
and a learning curve at several numbers of examples. A fine-tuning trains a pretrained model, and a
watch records a network in the user's own loop. A grid repeats a run at several settings.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import setting_words
from ntklab.analysis.datasets import Run, axis_of, opened, slices
from ntklab.config.kinds import for_kind_of
from ntklab.plots import style
from ntklab.plots.curve import SAMPLES, trial_means
from ntklab.plots.layout import Ax, Labelled, figure_of, panels
from ntklab.plots.networks import compare_networks
from ntklab.plots.sweep import SPREAD, against_size, axis_label, size_axes

USUAL_NAMES = ("test_error", "kernel_drift")


def compare_sweeps(runs: Labelled, ax: Ax, names: Sequence[str]) -> Figure:
    """A panel for each variable in `names`, with each sweep's final values by width or scale."""
    for name in (name for name in names if not any(name in run for _, run in runs)):
        raise Refusal(f"none of these runs has a variable {name}")
    with panels(ax, len(names), "", SPREAD) as drawn:
        for axes, name in zip(drawn, names, strict=False):
            for index, (label, run) in enumerate(runs):
                if name in run:
                    against_size(axes, run, name, label=label, joined=":", **style.series(index))
            if len({axis_label(run, name) for _, run in runs}) > 1:
                axes.set_ylabel("Each run's own mean loss")
            size_axes(axes, np.unique(np.concatenate([run[axis_of(run)] for _, run in runs])))
    return figure_of(drawn)


def compare_curves(runs: Labelled, ax: Ax, names: Sequence[str]) -> Figure:
    """Draw the test error at every width of every learning curve. There are no other `names`."""
    if tuple(names) not in (USUAL_NAMES, ("test_error",)):
        raise Refusal("learning curves are compared by their test_error alone; leave out names")
    learners = [(label, run, width) for label, run in runs for width in run.width.values]
    with panels(ax, 1, "") as (axes,):
        for index, (label, run, width) in enumerate(learners):
            errors, label = run.test_error.sel(width=width), f"{label}, m = {width:g}"
            trial_means(axes, errors, label=label, joined=":", **style.series(index))
        style.log_log(axes, xlabel=SAMPLES, ylabel="Test error")
    return figure_of([axes])


COMPARISONS = {
    "sweep": compare_sweeps,
    "curve": compare_curves,
    "fine-tuning": compare_networks,
    "watch": compare_networks,
}


def compare(
    runs: Mapping[str, Run] | Sequence[Run],
    ax: Ax = None,
    names: str | Sequence[str] = USUAL_NAMES,
) -> Figure:
    """Several sweeps' final values, or several learning curves or watches, on one plot.

    `runs` is a list, or a dict by the labels to show. Each setting of a grid counts as a run.
    `names` are the variables to draw, one in each panel; learning curves show their test error.
    """
    given: Any = [runs] if isinstance(runs, xr.Dataset | str) else runs
    parts, seen = [], Counter[str]()
    for name, run in given.items() if isinstance(given, Mapping) else ((None, r) for r in given):
        for setting, part in slices(opened(run)):
            label = ": ".join(filter(None, [name or part.attrs["name"], setting_words(setting)]))
            seen[label] += 1
            label += f" ({seen[label]})" if seen[label] > 1 else ""
            # The space keeps a label that begins with an underscore in the legend.
            parts.append((style.wrapped(f" {label}", mpl.rcParams["font.size"] / 4.5), part))
    if len(kinds := {run.attrs["kind"] for _, run in parts}) != 1:
        listed = checks.listed(sorted(kinds))
        raise Refusal(f"runs on one plot must be of one kind, and these are: {listed}")
    return for_kind_of(parts[0][1], COMPARISONS, "comparison")(
        parts, ax, checks.names("names", names)
    )
