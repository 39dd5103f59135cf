"""The plots of the theory's own results, which belong to no run.

A `LearningCurve` holds kernel regression's error by number of examples, and a `TrainingCurve` that
of kernel descent by step. "The formula" predicts those from the kernel's eigenvalues and the
target's power in each mode; `measured` is a simulation. A degree is that of a spherical harmonic.
A `SignalSpectrum` is cross-validated over repeated recordings, to leave out their noise.
"""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ntklab._util.checks import Refusal
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of, panels
from ntklab.theory.curves import LearningCurve
from ntklab.theory.descent import TrainingCurve
from ntklab.theory.gram import GramSpectrum
from ntklab.theory.signal import SignalSpectrum
from ntklab.theory.spectrum import Spectrum

SAMPLES, TEST_ERROR = "Training examples P", "Test error (mean squared)"
DEGREES_SHOWN = 13  # the degrees in a plot of a sphere's spectrum, unless a run measured more
SIMULATED = "Points: mean over random training sets."
ZEROS = " Values of 0 or ∞ are not shown."


def _on_log_axis(values: Any) -> np.ndarray:
    """The values, with NaN for those that a logarithmic axis has no place for."""
    return np.where((values > 0) & np.isfinite(values), values, np.nan)


def _on_zeros(*series: Any) -> str:
    """A sentence for the caption, if any of these values cannot be shown."""
    hidden = (np.isnan(_on_log_axis(each)).any() for each in series if each is not None)
    return ZEROS if any(hidden) else ""


def draw_spectrum(
    drawn: list[Axes],
    eigenvalues: Float[np.ndarray, " level"],
    cumulative: Float[np.ndarray, " level"] | None,
    on_sphere: bool,
    label: str | None = None,
) -> None:
    """Draw eigenvalues on the first axes, and the target's `cumulative` power on any second."""
    level, marker = np.arange(len(eigenvalues)) + (not on_sphere), "o" if on_sphere else ""
    drawn[0].plot(level, _on_log_axis(eigenvalues), marker=marker, label=label)
    style.log_scale(drawn[0], "y")
    drawn[0].set(title="The kernel's spectrum", ylabel="Eigenvalue λ")
    for axes in drawn[1:]:
        axes.plot(level, np.asarray(cumulative), marker=marker, label=label)
        axes.set(title="The target's power", ylabel="Cumulative share", ylim=(-0.03, 1.05))
    for axes in drawn:
        axes.set_xlabel("Degree k" if on_sphere else "Mode ρ")
        if on_sphere:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        else:
            style.log_scale(axes, "x")


def _draw_signal(axes: Axes, signal: SignalSpectrum) -> None:
    """Draw the cross-validated spectrum: as a line where it can be trusted, and then as dots."""
    modes, values = np.arange(1, len(signal.eigenvalues) + 1), _on_log_axis(signal.eigenvalues)
    label, end = (
        "Signal" + (f", α = {signal.exponent:.2f}" if signal.exponent else ""),
        signal.trusted,
    )
    (line,) = axes.plot(modes[:end], values[:end], marker="o", markersize=3, label=label)
    faint: Any = {"color": line.get_color(), "markersize": 4, "alpha": 0.5}
    axes.plot(modes[end:], values[end:], ".", label="Signal, not\nto be trusted", **faint)


def spectrum(
    modes: GramSpectrum | Spectrum, ax: Ax, label: str | None, signal: SignalSpectrum | None = None
) -> Figure:
    """The eigenvalues, and the target's cumulative power if a Gram matrix's modes have one."""
    on_sphere = isinstance(modes, Spectrum) and modes.dim is not None
    cumulative = modes.cumulative_power if isinstance(modes, GramSpectrum) else None
    values = modes.eigenvalues[: DEGREES_SHOWN if on_sphere else None]
    note = "Values of 0 or below are not shown." if signal else _on_zeros(values)
    with panels(ax, 1 if cumulative is None else 2, "", note) as drawn:
        draw_spectrum(
            drawn, values, cumulative, on_sphere, label or ("With the noise" if signal else None)
        )
        if signal:
            _draw_signal(drawn[0], signal)
        if isinstance(modes, Spectrum) and not on_sphere:
            drawn[0].set_xlabel("Level, from 1")
    return figure_of(drawn)


def _beside_simulation(
    axes: Axes, x: np.ndarray, formula: np.ndarray, measured: Any, error: Any, label: str | None
) -> None:
    """Draw a formula as a line, and any simulation as points of the same colour."""
    x, marker = _on_log_axis(x), "_" if len(x) == 1 else ""
    axes.plot(x, _on_log_axis(formula), marker=marker, label=label or "Formula")
    if measured is not None:
        colour, name = axes.lines[-1].get_color(), None if label else "Simulation"
        error = None if error is None else [np.minimum(error, 0.9 * measured), error]
        style.points(axes, x, _on_log_axis(measured), error, color=colour, label=name)


def learning_curve(curve: LearningCurve, ax: Ax, label: str | None) -> Figure:
    """The error against the number of examples, beside any simulation."""
    note = "" if curve.measured is None else f"{SIMULATED} Bars: one standard error."
    with panels(ax, 1, "", note + _on_zeros(curve.error, curve.measured)) as (axes,):
        _beside_simulation(
            axes, curve.samples, curve.error, curve.measured, curve.measured_se, label
        )
        style.log_log(axes, title="Learning curve", xlabel=SAMPLES, ylabel=TEST_ERROR)
    return figure_of([axes])


def training_curve(curve: TrainingCurve, ax: Ax, label: str | None) -> Figure:
    """The training loss and the test error against the step, beside any simulation."""
    note = "" if curve.measured is None else SIMULATED
    with panels(ax, 2, "", note + _on_zeros(curve.train_loss, curve.error)) as drawn:
        _beside_simulation(drawn[0], curve.steps, curve.train_loss, None, None, label)
        style.log_log(drawn[0], xlabel="Step", ylabel="Training loss")
        for axes in drawn[1:]:
            _beside_simulation(axes, curve.steps, curve.error, curve.measured, None, label)
            style.log_log(axes, xlabel="Step", ylabel=TEST_ERROR)
    return figure_of(drawn)


def error_by_degree(curve: LearningCurve | TrainingCurve, ax: Ax) -> Figure:
    """The error in each degree that holds at least 2% of the error somewhere."""
    if curve.measured is not None or (errors := curve.error_in_degree) is None:
        raise Refusal(
            "a Gram matrix has modes and no degrees; draw its curve with plots.learning_curve or "
            "plots.loss, and its modes with plots.spectrum"
        )
    is_by_size = isinstance(curve, LearningCurve)
    x = curve.samples if isinstance(curve, LearningCurve) else curve.steps
    is_large = (errors > 0.02 * curve.error[:, None]).any(axis=0)
    with panels(ax, 1, "") as (axes,):
        for k in np.flatnonzero(is_large):
            axes.plot(_on_log_axis(x), _on_log_axis(errors[:, k]), label=f"k = {k}")
        style.log_log(axes, xlabel=SAMPLES if is_by_size else "Step", ylabel="Error in degree k")
    return figure_of([axes])
