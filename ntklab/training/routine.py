"""The one training routine. Its callers differ in what they probe and when they stop.

A `Setup` is one network's model, width and training settings, with its data. A `Descent` holds the
networks of several seeds, and steps them in *segments*, each one call of a compiled loop. Beside
each network it trains any *twins*: its linearization and its infinite-width limit, whose analytic
kernel is `setup.limit`. A *probe* is a function that measures named values at a checkpoint.
VARIABLES lists the built-in names.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab._util.checks import Refusal
from ntklab.autodiff.function import Params
from ntklab.config.variables import VARIABLES
from ntklab.training.descent import Descent
from ntklab.training.measure import relative_distance
from ntklab.training.probes import Probe
from ntklab.training.rounding import rounding_level
from ntklab.training.setup import Setup, numerics
from ntklab.training.snapshot import Checkpoint, TrainedWeights

SavedState = Mapping[str, np.ndarray]
"""One seed in mid-training, as plain arrays. `step` says how far it is."""


class StateSaver:
    """Base class for saving the state during training. By default it saves nothing."""

    saved: Sequence[SavedState] = ()
    """The state from which each seed goes on. If this is empty, training begins at step 0."""

    def advance(self, share: float) -> None:
        """Called when a further `share` of the work is done."""

    def is_due(self, finished: bool) -> bool:
        """Whether to `save` now. Asked after each segment of steps; `finished` marks the last."""
        return False

    def save(self, states: Iterable[SavedState]) -> None:
        """Store the state of each seed."""


@dataclass
class Record:
    """All that was measured of one seed, at the checkpoints in `steps`."""

    steps: list[int] = field(default_factory=list)
    series: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """What the probes gave at each of those steps."""
    batch_losses: list[Float[np.ndarray, " _step"]] = field(default_factory=list)
    """The mean loss on each step's batch, just before that step; segment by segment."""
    constants: dict[str, float] = field(default_factory=dict)
    """What does not change in training, such as the learning rate η."""

    def add(self, step: int, values: Iterable[tuple[str, Any]]) -> None:
        """Record what the probes gave at a checkpoint, by name."""
        self.steps.append(step)
        for name, value in values:
            if name in VARIABLES and name not in self.series:  # as in an earlier release's state
                self.series[name] = [np.nan * value] * (len(self.steps) - 1)
            self.series[name].append(value)
        for name, series in self.series.items():
            if len(series) != len(self.steps) or np.shape(series[0]) != np.shape(series[-1]):
                raise Refusal(
                    f"the probes must give {name!r} once, and in one shape, at every step"
                )

    def saved(self) -> dict[str, np.ndarray]:
        series = {f"series {name}": np.array(values) for name, values in self.series.items()}
        return series | {"steps": np.array(self.steps), "losses": np.concatenate(self.batch_losses)}

    def restore(self, saved: SavedState) -> None:
        self.steps, self.batch_losses = saved["steps"].tolist(), [saved["losses"]]
        self.series = {k.split()[1]: list(saved[k]) for k in saved if k.startswith("series ")}


@dataclass(frozen=True)
class TrainingResult:
    """The records of the seeds, and the networks as they ended."""

    records: list[Record]
    descent: Descent

    def fitted(self, seed: int = 0) -> TrainedWeights:
        return TrainedWeights.of(self.descent, seed)


def _constants(descent: Descent, seed: int) -> dict[str, float]:
    """The variables of one seed that are known at step 0, and stay as they are."""
    setup, curvature = descent.setup, descent.curvatures[seed]
    constants = {"learning_rate": descent.learning_rates[seed]}
    if setup.training.is_sgd:
        constants["top_eigenvalue"] = curvature.top if curvature else np.nan
    if setup.training.decay:
        constants["weight_decay"] = setup.training.decay
    if descent.first_kernel is not None:
        constants["initial_kernel_norm"] = np.linalg.norm(descent.first_kernel[seed])
    if setup.is_tested:
        constants["rounding"] = rounding_level(setup, np.asarray(descent.first.output)[seed])
    if descent.first_kernel is not None and setup.limit:
        analytic = setup.limit.compared
        constants["kernel_error"] = relative_distance(descent.first_kernel[seed], analytic)
    return constants


def train_seeds(
    setup: Setup,
    seeds: Sequence[Sequence[int]],
    probes: Sequence[Probe],
    saver: StateSaver | None = None,
    until: Callable[[Record], bool] = lambda record: False,
    start: Params = None,
) -> TrainingResult:
    """Train some networks together, beside their twins, and probe them at every checkpoint.

    Args:
        setup: What trains, and how.
        seeds: For each network, the numbers that seed its weights and its batches.
        probes: What to measure.
        saver: Saves the state now and then, and holds any state that was saved before.
        until: Asked at each checkpoint after step 0. Training ends once it holds for every seed.
        start: The initial weights, if they are not to be drawn.
    """
    saver, total = saver or StateSaver(), setup.training.steps
    checkpoints = set(setup.training.checkpoint_steps().tolist())

    def probe() -> None:
        checkpoint = Checkpoint(descent)
        for seed, record in enumerate(records):
            values = (item for each in probes for item in each(checkpoint, seed).items())
            record.add(descent.step, values)

    with numerics(setup.training):
        descent = Descent(setup, seeds, start)
        records = [Record(constants=_constants(descent, seed)) for seed in range(len(seeds))]
        if saver.saved:
            descent.restore(int(saver.saved[0]["step"]), saver.saved)
            for record, saved in zip(records, saver.saved, strict=True):
                record.restore(saved)
            saver.advance(descent.step / total)
        else:
            probe()
        for losses in descent.run():
            for record, seed_losses in zip(records, losses, strict=True):
                record.batch_losses.append(seed_losses)
            if descent.step in checkpoints:
                probe()
                if all(map(until, records)):
                    saver.advance(1 - (descent.step - losses.shape[1]) / total)
                    break
            if saver.is_due(finished=descent.step == total):
                step = {"step": np.array(descent.step)}
                saver.save(step | descent.saved(i) | r.saved() for i, r in enumerate(records))
            saver.advance(losses.shape[1] / total)
    return TrainingResult(records, descent)
