"""What a recorded population, or any other kernel, can learn, and from how many examples."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.config import Data
from ntklab.data import splitting
from ntklab.data.responses import read_recording
from ntklab.prediction import gram as on_gram
from ntklab.prediction.gram_regression import FLOOR, Simulation, least_ridge
from ntklab.prediction.search import SampleSize
from ntklab.prediction.splits import Points
from ntklab.runs.progress import Progress
from ntklab.theory.curves import LearningCurve
from ntklab.theory.gram import GramSpectrum, gram_spectrum
from ntklab.theory.pool import given_pool

SIZES_SHOWN = 16  # unless the user chooses them


class KernelStudy(NamedTuple):
    """The results of `ntklab kernel`. There is no `curve` without a target."""

    modes: GramSpectrum
    notes: list[str]
    curve: LearningCurve | None = None
    needed: SampleSize | None = None

    def spectrum_table(self) -> pd.DataFrame:
        """A row for each mode."""
        modes = self.modes
        columns = {"mode": range(1, len(modes.gram) + 1), "eigenvalue": modes.eigenvalues}
        power = {"target_power": modes.power, "cumulative_power": modes.cumulative_power}
        return pd.DataFrame(columns | ({} if modes.power is None else power))

    def curve_table(self) -> pd.DataFrame:
        """A row for each number of examples; none without a target."""
        if (curve := self.curve) is None:
            return pd.DataFrame()
        errors = {"formula": curve.error, "simulation": curve.measured}
        sizes = {"samples": curve.samples.astype(int)}
        return pd.DataFrame(sizes | errors | {"simulation_se": curve.measured_se})


def _sizes_to_show(points: Points, asked: Sequence[int]) -> np.ndarray:
    """The sizes that were `asked` for, or else a ladder of the searched ones."""
    if asked and max(asked) > (most := splitting.most_to_train_on(points.groups)):
        raise Refusal(
            f"samples goes up to {max(asked)}, which could leave none of the {len(points.groups)} "
            f"stimuli to test on; keep it up to {most}"
        )
    searched = on_gram.searched_sizes(points)
    if not searched[-1]:
        raise Refusal("all stimuli evoke the same responses, so none can be held out to test on")
    ladder = searched[np.searchsorted(searched, np.geomspace(1, searched[-1], SIZES_SHOWN) - 0.5)]
    return np.unique(asked or ladder)


def _part_of(curve: LearningCurve, kept: np.ndarray, floor: float) -> LearningCurve:
    """The curve at the sizes that are `kept`, with 0 for an error below `floor`."""
    values = {key.name: getattr(curve, key.name) for key in fields(curve)}
    values["error"] = np.where(curve.error < floor, 0, curve.error)
    return replace(curve, **{k: v[kept] for k, v in values.items() if isinstance(v, np.ndarray)})


def study_kernel(
    data: Data,
    has_target: bool,
    samples: Sequence[int],
    ridge: float,
    target_error: float | None,
    progress: Progress,
) -> KernelStudy:
    """Read the file `data.source`, and find its spectrum and any learning curve.

    The curve is given at `samples`, by default a ladder of sizes. The number of examples that
    reach a `target_error` comes from the same simulation.
    """
    asked = checks.axis(checks.whole, least=0)("samples", samples)
    checks.non_negative("ridge", ridge)
    checks.optional(checks.positive)("target_error", target_error)
    progress.begin(3, 4)
    progress.advance(0, 0)
    gram, y, description, notes = read_recording(data, has_target)
    progress.say(description)
    if y is None and (asked or ridge or data.noise_var or target_error):
        raise Refusal(
            f"a learning curve needs a target, and {data.source} gives none; add an array y to an "
            "NPZ file, or set data.target_column for a table"
        )
    progress.advance(1, 1)
    modes = gram_spectrum(gram, y)
    progress.advance(1, 1)
    if y is None:
        progress.advance(1, 2)
        return KernelStudy(modes, notes)

    points = Points.of(given_pool(modes, y, data.noise_var))
    shown = _sizes_to_show(points, asked)
    ridge = max(ridge, least_ridge(modes))  # beyond the rank, the formula needs it too
    sizes = np.union1d(shown, on_gram.searched_sizes(points)) if target_error else shown
    curve, simulation = on_gram.simulated_curve(
        points, sizes, ridge, lambda part: progress.advance(0, 2 * part)
    )
    progress.advance(1, 0)
    needed = None
    if target_error:
        needed = on_gram.surely_needed(points, curve, simulation, target_error, ridge)
    kept = np.isin(sizes, shown)
    curve = _part_of(curve, kept, FLOOR * points.pool.modes.power.sum())
    notes += on_gram.doubts(points, curve, Simulation(*(values[kept] for values in simulation)))
    if repeats := len(y) - 1 - points.groups.max():
        notes.append(
            f"{repeats} stimuli evoke the same responses as another, and are never tested on when "
            "that one is trained on."
        )
    return KernelStudy(modes, notes, curve, needed)
