"""The `ntklab kernel` command: the spectrum and learning curve of recorded neurons, or a kernel.

A recording holds the responses to M stimuli, in one or more trials each. The readout is kernel
regression from those responses to a target. Its error is found by the "formula", the spectral
theory of `theory.curves`, and by the "simulation", which is regression on random train/test splits.
`Points` holds the stimuli to split: their `pool` (Gram matrix and labels), and `groups` of
duplicates that stay on one side. The signal is the part of the responses that repeats over trials.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.machine import gigabytes, host_memory
from ntklab.data import splitting
from ntklab.data.recordings.read import Recording
from ntklab.data.repeats import means_by_stimulus
from ntklab.execution.progress import Progress
from ntklab.prediction.gram import curves as on_gram
from ntklab.prediction.gram.regression import FLOOR, HeldOutErrors, least_ridge
from ntklab.prediction.gram.splits import Points
from ntklab.prediction.search import SampleSize
from ntklab.studies.signal import signal_of
from ntklab.theory.curves import LearningCurve
from ntklab.theory.gram import GramSpectrum, gram_spectrum
from ntklab.theory.pool import given_pool
from ntklab.theory.signal import SignalSpectrum

SIZES_SHOWN = 16  # unless the user chooses them
MATRICES, FOR_SIGNAL = 6, 7  # so many M × M matrices exist at once, and so many more with repeats
READOUTS = {
    "means": "The readout sees the mean of each stimulus's trials; --readout trials gives it "
    "single trials.",
    "trials": "The readout sees single trials: one of each stimulus, drawn anew for each split.",
}


@dataclass(frozen=True)
class Questions:
    """What is asked of a recording. The attributes are the flags of `ntklab kernel`."""

    readout: str = "means"
    samples: Sequence[int] = ()
    ridge: float = 0.0
    noise_var: float = 0.0
    target_error: float | None = None

    def __post_init__(self) -> None:
        checks.choice("readout", self.readout, READOUTS)
        checks.axis(checks.whole, least=0)("samples", self.samples)
        checks.non_negative("ridge", self.ridge)
        checks.optional(checks.positive)("target_error", self.target_error)


class KernelStudy(NamedTuple):
    """The results of `ntklab kernel`. `signal` needs repeats, and `curve` a target."""

    modes: GramSpectrum
    signal: SignalSpectrum | None
    notes: list[str]
    curve: LearningCurve | None = None
    needed: SampleSize | None = None
    """How many examples reach the `target_error`, if one was asked for."""
    mean_square: float = np.nan
    """The mean square of the target."""

    def spectrum_table(self) -> pd.DataFrame:
        """A row for each mode."""
        modes = self.modes
        columns = {"mode": range(1, len(modes.gram) + 1), "eigenvalue": modes.eigenvalues}
        if self.signal:  # it has no modes for stimuli that were shown only once
            eigenvalues = pd.Series(self.signal.eigenvalues)
            columns["signal_eigenvalue"] = eigenvalues.reindex(range(len(modes.gram)))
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
    """The training-set sizes that were `asked` for, or else up to SIZES_SHOWN log-spaced ones."""
    if asked and max(asked) > (most := splitting.most_to_train_on(points.groups)):
        raise Refusal(
            f"samples goes up to {max(asked)}, which could leave none of the {len(points.groups)} "
            f"stimuli to test on; keep it up to {most}"
        )
    searched = on_gram.searched_sizes(points)  # every size up to 100, and then steps of 1%
    if not searched[-1]:
        raise Refusal("all stimuli evoke the same responses, so none can be held out to test on")
    ladder = searched[np.searchsorted(searched, np.geomspace(1, searched[-1], SIZES_SHOWN) - 0.5)]
    return np.unique(asked or ladder)


def _part_of(curve: LearningCurve, kept: np.ndarray, floor: float) -> LearningCurve:
    """The curve at the sizes that are `kept`, with 0 for an error below `floor`."""
    values = {key.name: getattr(curve, key.name) for key in fields(curve)}
    values["error"] = np.where(curve.error < floor, 0, curve.error)
    return replace(curve, **{k: v[kept] for k, v in values.items() if isinstance(v, np.ndarray)})


def _check_fits(recording: Recording, is_by_trials: bool) -> None:
    """Refuse a recording whose float64 matrices would not fit in the host's memory."""
    trials = recording.trials  # `counts` has an entry for each stimulus, and `x` for each trial
    stimuli, matrices = len(trials.counts), MATRICES + FOR_SIGNAL * trials.has_repeats
    needed = 8 * (matrices * stimuli**2 + 2 * is_by_trials * len(trials.x) ** 2)
    if needed > host_memory():
        other_remedy = ", or use --readout means" if is_by_trials else ""
        raise Refusal(
            f"the spectrum of {stimuli:,} stimuli takes about {gigabytes(needed)}, and there are "
            f"{gigabytes(host_memory())}; save a random part of the stimuli{other_remedy}"
        )


def study_kernel(recording: Recording, questions: Questions, progress: Progress) -> KernelStudy:
    """Find a recording's spectrum, and any learning curve.

    The curve is given at `samples`, by default a ladder of sizes. The number of examples that
    reach a `target_error` comes from the same simulation. An example is a stimulus, however many
    trials it has.
    """
    trials, y, notes = recording.trials, recording.y, list(recording.notes)
    asked, target_error = sorted(questions.samples), questions.target_error
    is_by_trials = trials.has_repeats and questions.readout == "trials"
    progress.say(recording.description)
    if y is None and questions != Questions():
        raise Refusal(
            f"a learning curve needs a target, and {trials.source} gives none; add an array y to "
            "an NPZ file, or set data.target_column for a table"
        )
    _check_fits(recording, is_by_trials)
    # Progress counts (stages done, work done). The spectrum and the signal are one unit of work
    # each, and the curve is two.
    progress.begin(3, 4)
    progress.advance(0, 0)
    mean_y = None if y is None else means_by_stimulus(y, trials.stimulus)
    modes = gram_spectrum(trials.kernel_of_means(), mean_y)
    progress.advance(1, 1)
    signal = signal_of(trials) if np.count_nonzero(trials.counts > 1) > 1 else None
    if signal and (once := np.count_nonzero(trials.counts == 1)):
        notes.append(
            f"The signal's spectrum leaves out the {once} stimuli that have only one trial."
        )
    progress.advance(1, 1)
    if y is None or mean_y is None:
        progress.advance(1, 2)
        return KernelStudy(modes, signal, notes)

    if trials.has_repeats:
        progress.say(f"{READOUTS[questions.readout]} A split keeps each stimulus on one side.")
    if is_by_trials:
        points = Points.of_trials(
            trials.kernel_of_trials(), y, trials.stimulus, questions.noise_var
        )
        if trials.missing:
            notes.append("In a single trial, a missing response counts as that neuron's mean.")
    else:
        points = Points.of(given_pool(modes, mean_y, questions.noise_var))
    shown = _sizes_to_show(points, asked)
    ridge = max(questions.ridge, least_ridge(points.pool.kernel))  # the formula needs it too
    sizes = np.union1d(shown, on_gram.searched_sizes(points)) if target_error else shown
    curve, simulation = on_gram.simulated_curve(
        points, sizes, ridge, lambda share: progress.advance(0, 2 * share)
    )
    progress.advance(1, 0)
    needed = None
    if target_error:
        needed = on_gram.surely_needed(points, curve, simulation, target_error, ridge)
    kept = np.isin(sizes, shown)
    mean_square = points.pool.modes.power.sum()  # of the target
    curve = _part_of(curve, kept, FLOOR * mean_square)
    notes += on_gram.doubts(points, curve, HeldOutErrors(*(values[kept] for values in simulation)))
    if duplicates := len(mean_y) - 1 - points.groups.max():  # the groups are numbered from 0
        notes.append(
            f"{duplicates} stimuli evoke the same responses as another, and are never tested on "
            "when that one is trained on."
        )
    return KernelStudy(modes, signal, notes, curve, needed, mean_square)
