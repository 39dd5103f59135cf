"""The plots of a stored learning curve."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ntklab.checks import Refusal
from ntklab.experiments.summary import ROUNDED_ERROR, Run, mean_and_error, opened
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.words import title_of

SAMPLES = "Training examples P"
ERROR_BARS = "Points: mean over trials. Bars: one standard error."


def _a_curve(run: Run, needed: str = "theory_error") -> xr.Dataset:
    if needed not in (run := opened(run)):
        raise Refusal(
            f"this plot needs a learning curve that has {needed}; this {run.attrs['kind']} has none"
        )
    return run


def learner_name(width: float) -> str:
    """What trains in the cells of this width."""
    return "Kernel regression" if np.isinf(width) else f"Network, m = {width:.0f}"


def measured(axes: Axes, values: xr.DataArray, least: float = 0, **look: Any) -> None:
    """The means that are more than `least` standard errors above zero."""
    mean, error = (part.fillna(0) for part in mean_and_error(values))
    shown = {"markersize": style.big(0.8), "fillstyle": "none"} | look  # open, so that bars show
    style.points(
        axes, values.samples.values, mean.where(mean > least * error), error.values, **shown
    )


def log_axes(axes: Axes, label: str) -> None:
    """Against the number of examples."""
    axes.set(xlabel=SAMPLES, ylabel=label)
    style.log_scale(axes, "x")
    style.log_scale(axes, "y")


def _theory(axes: Axes, run: xr.Dataset) -> None:
    """Dotted where no simulation confirms the formula."""
    samples, error = (
        run.fine_samples.values,
        run.fine_theory_error.where(lambda e: e > ROUNDED_ERROR).values,
    )
    look: dict[str, Any] = {"color": style.ink(), "linewidth": style.thick(0.6)}
    if "fine_formula_holds" not in run:
        axes.plot(samples, error, label="Theory,\nunchecked", **look)
        return
    holds = run.fine_formula_holds.values
    if holds.any():
        axes.plot(samples, np.where(holds, error, np.nan), label="Theory", **look)
    if np.isfinite(error[~holds]).any():
        label = "Theory, not\nconfirmed" if "degree" in run.dims else "Theory, by\nsimulation"
        axes.plot(samples, error, ":", label=label, **look)


def learning_curve(run: Run, ax: Ax = None) -> Figure:
    """The theory beside kernel regression and the trained networks."""
    run = _a_curve(run)
    late = int((run.finished & ~run.converged).sum())
    note = ERROR_BARS if run.sizes["trial"] > 1 else "One trial."
    note += f" {late} networks diverged or had not converged." * bool(late)
    with panels(ax, 1, title_of(run), note) as (axes,):
        if "fine_theory_error" in run:
            _theory(axes, run)
        for index, width in enumerate(run.width.values[::-1]):
            look, errors = style.series(index), run.test_error.sel(width=width)
            measured(
                axes,
                errors,
                label=learner_name(width) + " (none)" * bool(errors.isnull().all()),
                **look,
            )
            if (
                "width_theory_error" in run
                and (own := run.width_theory_error.sel(width=width)).notnull().any()
            ):
                line: dict[str, Any] = {
                    "linestyle": "--",
                    "marker": "_",
                    "linewidth": style.thick(0.5),
                }
                axes.plot(run.samples, own, color=look["color"], **line)
                axes.plot([], [], color=style.GREY, label="Theory at that width", **line)
        log_axes(axes, "Test error (mean squared)")
    return figure_of([axes])


def error_by_degree(run: Run, ax: Ax = None) -> Figure:
    """The error measured in each degree that ever holds 2% of it, for each learner."""
    run = _a_curve(run, "theory_error_in_degree")
    widths, share = (
        run.width.values[::-1],
        (run.theory_error_in_degree / run.theory_error).fillna(0),
    )
    note = f"Lines: theory at infinite width. {ERROR_BARS} Points within two of zero are not shown."
    with panels(ax, len(widths), title_of(run), note, sharey=True) as grid:
        for axes, width in zip(grid, widths, strict=False):
            for index, k in enumerate(run.degree.values[(share.max("samples") >= 0.02).values]):
                look, theory = style.series(index), run.fine_theory_error_in_degree.sel(degree=k)
                axes.plot(
                    run.fine_samples,
                    theory.where(theory > 0),
                    color=look["color"],
                    linewidth=style.thick(0.6),
                )
                measured(
                    axes,
                    run.error_in_degree.sel(width=width, degree=k),
                    2,
                    label=f"k = {k}",
                    **look,
                )
            axes.set_title(learner_name(width))
        for axes in grid:
            log_axes(axes, "Error in degree k" if axes.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
    return figure_of(grid)


def spectrum(run: Run, ax: Ax = None) -> Figure:
    """The kernel's eigenvalues, and how much of the target lies in the leading ones."""
    run = _a_curve(run, "log_eigenvalue")
    on_sphere = "degree" in run.dims
    shown = run.isel(level=slice(max(13, run.sizes["degree"]))) if on_sphere else run
    level, values = shown.level.values + (not on_sphere), np.exp(shown.log_eigenvalue.values)
    marker, cumulative = (
        "o" if on_sphere else "",
        shown.target_power.cumsum() / run.target_power.sum(),
    )
    with panels(ax, 2, title_of(run)) as grid:
        grid[0].plot(level, np.where(values > 0, values, np.nan), color=style.BLUE, marker=marker)
        style.log_scale(grid[0], "y")
        grid[0].set(title="Spectrum of the NTK", ylabel="Eigenvalue λ")
        for axes in grid[1:]:
            axes.plot(level, cumulative, color=style.RED, marker=marker)
            axes.set(title="The target's power", ylabel="Cumulative share", ylim=(-0.03, 1.05))
        for axes in grid:
            axes.set_xlabel("Degree k" if on_sphere else "Mode ρ")
            if on_sphere:
                axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            else:
                style.log_scale(axes, "x")
    return figure_of(grid)
