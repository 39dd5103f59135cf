"""SGD at several batch sizes: its theory, descent under the analytic kernel, and networks."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from ntklab.config import Data, SweepConfig, Training
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.predicted import DIM, NET, POWERS
from ntklab.lecture.tools import FigureOptions, run_once
from ntklab.plots import style
from ntklab.theory.descent import training_curve

SAMPLES, NOISE_VAR, OUTPUT_SCALE = 200, 0.1, 30.0
MEASURED = {"test_error": "network", "limit_test_error": "kernel_descent"}


def batch_sizes(options: FigureOptions) -> pd.DataFrame:
    """The mean test error by step and batch size, with a new training set for each seed.

    A batch of B takes the step η = 1 / (B λ₀ + K(x, x)). That stays below both limits on the step:
    that of the top eigenvalue λ₀, and that of the batches' noise.
    """
    width, steps = options.widths_or((1024,), (512,))[-1], options.pick(3000, 1000)
    seeds, spectrum, parts = options.seeds_or(16, 8), sphere_spectrum(NET, DIM), []
    fine = np.unique(np.geomspace(1, steps, 90).round())
    data = Data(dim=DIM, train=SAMPLES, test=500, powers=POWERS, noise_var=NOISE_VAR, resample=True)
    for batch in options.pick((1, 4, 20, SAMPLES), (1, 20)):
        rate = 1 / (batch * spectrum.eigenvalues[0] + spectrum.trace)
        training = Training(
            steps, batch_size=batch, learning_rate=rate, output_scale=OUTPUT_SCALE, checkpoints=12
        )
        config = SweepConfig(widths=(width,), seeds=seeds, model=NET, data=data, training=training)
        draws = run_once(config)[list(MEASURED)].rename(MEASURED).isel(step=slice(1, None))
        by_step = draws.to_dataframe().groupby("step")
        measured = by_step.mean().join(by_step.sem().add_suffix("_sem")).reset_index()
        curve = training_curve(
            spectrum, POWERS, SAMPLES, fine, rate, noise_var=NOISE_VAR, batch_size=batch
        )
        theory = pd.DataFrame({"step": fine, "theory_error": curve.error})
        parts += [each.assign(batch_size=batch, learning_rate=rate) for each in (measured, theory)]
    return pd.concat(parts).assign(width=width, seeds=seeds)


def draw_batch_sizes(table: pd.DataFrame) -> Figure:
    """The error of SGD against the step at several batch sizes, with its theory."""
    width, seeds, ink = table.width.iloc[0], table.seeds.iloc[0], style.text_colour()
    title = f"The test error of SGD by batch size (d = {DIM}, P = {SAMPLES}, σ² = {NOISE_VAR})"
    figure, (axes,) = style.new_figure(size=(13, 6.5), title=title)
    groups, ring = table.groupby("batch_size"), {"fillstyle": "none", "size": 1.7}
    for colour, (batch, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
        theory, at = part.dropna(subset="theory_error"), part.dropna(subset="network")
        style.line(axes, theory.step, theory.theory_error, color=colour, label=f"B = {batch}")
        style.points(axes, at.step, at.kernel_descent, color=colour, **ring)
        style.points(axes, at.step, at.network, at.network_sem, color=colour, size=0.8)
    style.line(axes, [], [], color=ink, label="Theory")
    style.points(axes, [], [], color=ink, label="Kernel descent", **ring)
    style.points(axes, [], [], color=ink, size=0.8, label=f"Networks,\nm = {width}")
    style.log_log(axes, xlabel="Step", ylabel="Test error")
    style.legend(figure)
    drawn = f"Means over {seeds} training sets. Bars: standard error."
    drawn = drawn if seeds > 1 else "One training set."
    style.footnote(figure, f"{drawn} η = 1 / (B λ₀ + K(x, x)).")
    return figure
