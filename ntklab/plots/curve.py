"""The plots of a stored learning curve."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ntklab.checks import Refusal
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.words import title_of
from ntklab.results.datasets import ROUNDED_ERROR, Run, mean_and_error, opened

SAMPLES = "Training examples P"
DEGREES_SHOWN = 13  # the degrees in a plot of a sphere's spectrum, unless the run measured more
ERROR_BARS = "Points: mean over trials. Bars: one standard error."


def _curve_with(run: Run, needed: str) -> xr.Dataset:
    """Open a run, and refuse it unless it has the variable `needed`."""
    if needed not in (run := opened(run)):
        kind = run.attrs["kind"]
        raise Refusal(f"this plot needs a learning curve that has {needed}; this {kind} has none")
    return run


def _learner_name(width: float) -> str:
    return "Kernel regression" if np.isinf(width) else f"Network, m = {width:.0f}"


def trial_means(
    axes: Axes, values: xr.DataArray, standard_errors: float = 0, **keywords: Any
) -> None:
    """Draw the means over trials that are more than so many `standard_errors` above zero."""
    mean, error = (part.fillna(0) for part in mean_and_error(values))
    shown = mean.where(mean > standard_errors * error)
    samples = values.samples.values
    style.points(axes, samples, shown, error.values, size=0.8, fillstyle="none", **keywords)


def _theory(axes: Axes, run: xr.Dataset) -> None:
    """Draw the theory at infinite width. It is dotted where no simulation confirms the formula."""
    error = run.fine_theory_error.where(run.fine_theory_error > ROUNDED_ERROR).values
    line = partial(style.line, axes, run.fine_samples.values, color=style.text_colour())
    if "fine_formula_holds" not in run:
        line(error, label="Theory,\nunchecked")
        return
    if (holds := run.fine_formula_holds.values).any():
        line(np.where(holds, error, np.nan), label="Theory")
    if np.isfinite(error[~holds]).any():
        on_sphere = "degree" in run.dims  # there the dotted line is still the formula
        label = "Theory, not\nconfirmed" if on_sphere else "Theory, by\nsimulation"
        line(error, ":", label=label)


def learning_curve(run: Run, ax: Ax = None) -> Figure:
    """The theory beside kernel regression and the trained networks."""
    run = _curve_with(run, "theory_error")
    note = ERROR_BARS if run.sizes["trial"] > 1 else "One trial."
    if unconverged := int((run.finished & ~run.converged).sum()):
        note += f" {unconverged} networks diverged or had not converged."
    with panels(ax, 1, title_of(run), note) as (axes,):
        if "fine_theory_error" in run:
            _theory(axes, run)
        for index, width in enumerate(run.width.values[::-1]):
            series, part = style.series(index), run.sel(width=width)
            label = _learner_name(width) + (
                " (no results)" if part.test_error.isnull().all() else ""
            )
            trial_means(axes, part.test_error, label=label, **series)
            if "width_theory_error" in run and part.width_theory_error.notnull().any():
                dashed = partial(style.line, axes, thickness=0.5, linestyle="--", marker="_")
                dashed(run.samples, part.width_theory_error, color=series["color"])
                dashed([], [], color=style.GREY, label="Theory at that width")
        style.log_log(axes, xlabel=SAMPLES, ylabel="Test error (mean squared)")
    return figure_of([axes])


def error_by_degree(run: Run, ax: Ax = None) -> Figure:
    """Draw the test error by harmonic degree, with a panel for each width, ∞ included.

    It shows the degrees that hold at least 2% of the predicted error at some number of examples.
    """
    run = _curve_with(run, "theory_error_in_degree")
    share = (run.theory_error_in_degree / run.theory_error).fillna(0)
    widths, degrees = run.width.values[::-1], run.degree.values[share.max("samples").values >= 0.02]
    hidden = "Points less than two standard errors above zero are not shown."
    note = f"Lines: theory at infinite width. {ERROR_BARS} {hidden}"
    with panels(ax, len(widths), title_of(run), note, sharey=True) as drawn:
        for axes, width in zip(drawn, widths, strict=False):
            for index, k in enumerate(degrees):
                series, theory = style.series(index), run.fine_theory_error_in_degree.sel(degree=k)
                style.line(axes, run.fine_samples, theory.where(theory > 0), color=series["color"])
                errors = run.error_in_degree.sel(width=width, degree=k)
                trial_means(axes, errors, standard_errors=2, label=f"k = {k}", **series)
            axes.set_title(_learner_name(width))
        for axes in drawn:
            is_left = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
            style.log_log(axes, xlabel=SAMPLES, ylabel="Error in degree k" if is_left else "")
    return figure_of(drawn)


def spectrum(run: Run, ax: Ax = None) -> Figure:
    """The kernel's eigenvalues, and how much of the target lies in the leading ones.

    The run's dimension `level` counts distinct eigenvalues: degrees on the sphere, or else modes.
    """
    run = _curve_with(run, "log_eigenvalue")
    on_sphere = "degree" in run.dims
    shown = run.isel(level=slice(max(DEGREES_SHOWN, run.sizes["degree"]))) if on_sphere else run
    level, marker = (shown.level.values, "o") if on_sphere else (shown.level.values + 1, "")
    values = np.exp(shown.log_eigenvalue.values)
    with panels(ax, 2, title_of(run)) as drawn:
        drawn[0].plot(level, np.where(values > 0, values, np.nan), color=style.BLUE, marker=marker)
        style.log_scale(drawn[0], "y")
        drawn[0].set(title="Spectrum of the NTK", ylabel="Eigenvalue λ")
        for axes in drawn[1:]:
            cumulative = shown.target_power.cumsum() / run.target_power.sum()
            axes.plot(level, cumulative, color=style.RED, marker=marker)
            axes.set(title="The target's power", ylabel="Cumulative share", ylim=(-0.03, 1.05))
        for axes in drawn:
            axes.set_xlabel("Degree k" if on_sphere else "Mode ρ")
            if on_sphere:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            else:
                style.log_scale(axes, "x")
    return figure_of(drawn)


def curve_plots(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw this learning curve, by the name of their file."""
    functions = [learning_curve]
    functions += [error_by_degree] if "theory_error_in_degree" in run else []
    functions += [spectrum] if "log_eigenvalue" in run else []
    return {function.__name__: function for function in functions}
