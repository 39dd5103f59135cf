"""SGD at several batch sizes: its theory, descent under the analytic kernel, and networks.

NET is a ReLU MLP with one hidden layer. The inputs lie on a sphere, and POWERS holds the target's
mean square in the harmonic degrees 0, 1 and 2.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ntklab._util.checks import Refusal
from ntklab.config import Data, SweepConfig, Training
from ntklab.kernels.spectrum import sphere_spectrum
from ntklab.lecture.figure import (
    Caption,
    LectureFigure,
    PanelGrid,
    dim_setting,
    number,
    seeds_setting,
    setting,
    several,
    steps_setting,
    whole,
    width_setting,
)
from ntklab.lecture.predicted import NET, POWERS, examples_setting
from ntklab.lecture.tools import (
    range_note,
    run_once,
)
from ntklab.plots import style
from ntklab.theory.descent import training_curve

OUTPUT_SCALE = 30.0  # α in the model α (f(w) - f(w₀)); a large α keeps the networks lazy
# The variables of a run, with their columns in the table. "limit" is the infinite-width limit.
MEASURED = {"test_error": "network", "limit_test_error": "kernel_descent"}


@dataclass(frozen=True, kw_only=True)
class BatchSizes(LectureFigure):
    """The error of SGD against the step at several batch sizes, with its theory."""

    seconds = 60
    batch_sizes: tuple[int, ...] = setting(
        (1, 4, 20, 200), several(whole(1, 2000)), "The batch sizes B.", rough=(1, 20)
    )
    examples: int = examples_setting(200)
    dim: int = dim_setting(20)
    noise_var: float = setting(0.1, number(0, 100), "The variance σ² of the label noise.")
    steps: int = steps_setting(3000, rough=1000)
    width: int = width_setting(1024, rough=512)
    seeds: int = seeds_setting(16, rough=8)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_sizes[-1] > self.examples:
            raise Refusal(
                f"batch_sizes goes up to {self.batch_sizes[-1]}, and there are {self.examples} "
                "examples; lower it"
            )

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid(size=(13, 6.5))

    def compute(self) -> pd.DataFrame:
        """The mean test error by step and batch size, with a new training set for each seed.

        A batch of B takes the learning rate η = 1 / (B λ₀ + K(x, x)). That stays below both limits
        on the learning rate: that of the top eigenvalue λ₀, and that of the batches' noise.
        """
        examples, noise, spectrum = self.examples, self.noise_var, sphere_spectrum(NET, self.dim)
        theory_steps, parts = np.unique(np.geomspace(1, self.steps, 90).round()), []
        data = Data(
            dim=self.dim, train=examples, test=500, powers=POWERS, noise_var=noise, resample=True
        )
        config = SweepConfig(widths=(self.width,), seeds=self.seeds, model=NET, data=data)
        for batch in self.batch_sizes:
            rate = 1 / (batch * spectrum.eigenvalues[0] + spectrum.trace)
            training = Training(
                self.steps,
                batch_size=batch,
                learning_rate=rate,
                output_scale=OUTPUT_SCALE,
                checkpoints=12,
            )
            run = run_once(replace(config, training=training))
            draws = run[list(MEASURED)].rename(MEASURED).isel(step=slice(1, None))
            by_step = draws.to_dataframe().groupby("step")
            measured = by_step.mean().join(by_step.sem().add_suffix("_sem")).reset_index()
            curve = training_curve(
                spectrum,
                POWERS,
                examples,
                theory_steps,
                rate,
                momentum=0,
                noise_var=noise,
                batch_size=batch,
            )
            theory = pd.DataFrame({"step": theory_steps, "theory_error": curve.error})
            parts += [t.assign(batch_size=batch, learning_rate=rate) for t in (measured, theory)]
        return pd.concat(parts).assign(width=self.width, seeds=self.seeds)

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        (axes,), width, seeds = panels, table.width.iloc[0], table.seeds.iloc[0]
        groups, ring = table.groupby("batch_size"), {"fillstyle": "none", "size": 1.7}
        for colour, (batch, part) in zip(style.ordered_colours(len(groups)), groups, strict=True):
            theory, measured = part.dropna(subset="theory_error"), part.dropna(subset="network")
            style.line(axes, theory.step, theory.theory_error, color=colour, label=f"B = {batch}")
            style.points(axes, measured.step, measured.kernel_descent, color=colour, **ring)
            mean, standard_error = measured.network, measured.network_sem
            style.points(axes, measured.step, mean, standard_error, color=colour, size=0.8)
        ink = style.text_colour()  # what follows has no data, and only adds keys to the legend
        style.line(axes, [], [], color=ink, label="Theory")
        style.points(axes, [], [], color=ink, label="Kernel descent", **ring)
        style.points(axes, [], [], color=ink, size=0.8, label=f"Networks,\nm = {width}")
        style.log_log(axes, xlabel="Step", ylabel="Test error")
        task = f"d = {self.dim}, P = {self.examples}, σ² = {self.noise_var:g}"
        drawn = f"Means over {seeds} training sets. Bars: standard error."
        note = f"{drawn if seeds > 1 else 'One training set.'} η = 1 / (B λ₀ + K(x, x))."
        return Caption(f"The test error of SGD by batch size ({task})", note + range_note(self.dim))
