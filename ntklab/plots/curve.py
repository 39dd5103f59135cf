"""The plots of a stored learning curve.

The run is a dataset of test errors by number of examples (`samples`), width and trial. Width
∞ is kernel regression. "The formula" predicts that error from the kernel's eigenvalues and the
target's power in each mode. The `fine_` variables hold the theory at more numbers of examples, for
smooth lines. Results that belong to no run, such as a `LearningCurve`, go to `plots.theory`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util.checks import Refusal
from ntklab.analysis.datasets import ROUNDED_ERROR, Run, mean_and_error, opened
from ntklab.plots import style, theory
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.plots.theory import DEGREES_SHOWN, SAMPLES, TEST_ERROR
from ntklab.plots.words import title_of
from ntklab.theory.curves import LearningCurve
from ntklab.theory.descent import TrainingCurve
from ntklab.theory.gram import GramSpectrum
from ntklab.theory.signal import SignalSpectrum
from ntklab.theory.spectrum import Spectrum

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


def learning_curve(run: Run | LearningCurve, ax: Ax = None, *, label: str | None = None) -> Figure:
    """The test error against the number of examples.

    For a stored curve, it shows the theory beside kernel regression and the trained networks. For
    a `LearningCurve`, it shows the formula beside any simulation, with `label` in the legend.
    """
    if isinstance(run, LearningCurve):
        return theory.learning_curve(run, ax, label)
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
        style.log_log(axes, xlabel=SAMPLES, ylabel=TEST_ERROR)
    return figure_of([axes])


def error_by_degree(run: Run | LearningCurve | TrainingCurve, ax: Ax = None) -> Figure:
    """Draw the test error by harmonic degree, with a panel for each width, ∞ included.

    It shows the degrees that hold at least 2% of the predicted error at some number of examples.
    A `LearningCurve` or a `TrainingCurve` has one panel.
    """
    if isinstance(run, LearningCurve | TrainingCurve):
        return theory.error_by_degree(run, ax)
    run = _curve_with(run, "theory_error_in_degree")
    share = (run.theory_error_in_degree / run.theory_error).fillna(0)
    widths, degrees = run.width.values[::-1], run.degree.values[share.max("samples").values >= 0.02]
    hidden = "Points less than two standard errors above zero are not shown."
    note = f"Lines: theory at infinite width. {ERROR_BARS} {hidden}"
    with panels(ax, len(widths), title_of(run), note, sharey=True) as drawn:
        for axes, width in zip(drawn, widths, strict=False):
            for index, k in enumerate(degrees):
                series, line = style.series(index), run.fine_theory_error_in_degree.sel(degree=k)
                style.line(axes, run.fine_samples, line.where(line > 0), color=series["color"])
                errors = run.error_in_degree.sel(width=width, degree=k)
                trial_means(axes, errors, standard_errors=2, label=f"k = {k}", **series)
            axes.set_title(_learner_name(width))
        for axes in drawn:
            is_left = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
            style.log_log(axes, xlabel=SAMPLES, ylabel="Error in degree k" if is_left else "")
    return figure_of(drawn)


def spectrum(
    run: Run | GramSpectrum | Spectrum,
    ax: Ax = None,
    *,
    label: str | None = None,
    signal: SignalSpectrum | None = None,
) -> Figure:
    """The kernel's eigenvalues, and how much of any target lies in the leading ones.

    It takes a stored curve, a `GramSpectrum` or a `Spectrum`. `label` names it in the legend.
    A `signal`, from `signal_spectrum`, is drawn beside a `GramSpectrum`.
    """
    if signal and not isinstance(run, GramSpectrum):
        raise Refusal("a signal's spectrum is drawn beside the gram_spectrum of the same responses")
    if isinstance(run, GramSpectrum | Spectrum):
        return theory.spectrum(run, ax, label, signal)
    run = _curve_with(run, "log_eigenvalue")
    on_sphere = "degree" in run.dims  # a level is then a degree, and otherwise a mode
    shown = run.isel(level=slice(max(DEGREES_SHOWN, run.sizes["degree"]))) if on_sphere else run
    cumulative = (shown.target_power.cumsum() / run.target_power.sum()).values
    with panels(ax, 2, title_of(run)) as drawn:
        values = np.exp(shown.log_eigenvalue.values)
        theory.draw_spectrum(drawn, values, cumulative, on_sphere, label)
    return figure_of(drawn)


def curve_plots(run: xr.Dataset) -> dict[str, Callable[[xr.Dataset], Figure]]:
    """The functions that draw this learning curve, by the name of their file."""
    functions: list[Callable[..., Figure]] = [learning_curve]
    functions += [error_by_degree] if "theory_error_in_degree" in run else []
    functions += [spectrum] if "log_eigenvalue" in run else []
    return {function.__name__: function for function in functions}
