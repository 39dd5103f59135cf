"""The one training routine. Its callers differ in what they probe and when they stop."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab.checks import Refusal
from ntklab.families.network import Params
from ntklab.training import rounding
from ntklab.training.descent import Descent
from ntklab.training.probes import Probe, relative_distance
from ntklab.training.setup import Setup, numerics
from ntklab.training.snapshot import Fitted, Moment

Saved = dict[str, np.ndarray]
"""One seed in mid-training, as plain arrays. `step` says how far it is."""


class Keeper:
    """Hears of the progress, and may keep it. This one does neither."""

    saved: Sequence[Saved] = ()
    """For each seed, where to go on from; or nothing, to begin."""

    def advance(self, share: float) -> None:
        """So much more of the work is done."""

    def is_due(self, finished: bool) -> bool:
        """Whether it wants the state now."""
        return False

    def save(self, states: Sequence[Saved]) -> None:
        """Keep the state of each seed."""


@dataclass
class Record:
    """All that was measured of one seed."""

    steps: list[int] = field(default_factory=list)
    series: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    """What the probes gave at each of those steps."""
    batch_losses: list[Float[np.ndarray, " _step"]] = field(default_factory=list)
    """The mean loss on each step's batch, just before that step; segment by segment."""
    constants: dict[str, float] = field(default_factory=dict)

    def saved(self) -> Saved:
        series = {f"series {name}": np.array(values) for name, values in self.series.items()}
        return series | {"steps": np.array(self.steps), "losses": np.concatenate(self.batch_losses)}

    def restore(self, saved: Saved) -> None:
        self.steps, self.batch_losses = saved["steps"].tolist(), [saved["losses"]]
        self.series = {k.split()[1]: list(v) for k, v in saved.items() if k.startswith("series ")}


@dataclass(frozen=True)
class Outcome:
    """The records of the seeds, and the networks as they ended."""

    records: list[Record]
    descent: Descent

    def fitted(self, seed: int = 0) -> Fitted:
        return Fitted.of(self.descent, seed)


def _constants(descent: Descent, seed: int) -> dict[str, float]:
    setup, curvature = descent.setup, descent.curvatures[seed]
    found = {"learning_rate": descent.step_sizes[seed]}
    if setup.training.is_sgd:
        found["top_eigenvalue"] = curvature.top if curvature else np.nan
    if setup.training.decay:
        found["weight_decay"] = setup.training.decay
    if descent.first_kernel is not None:
        found["initial_kernel_norm"] = np.linalg.norm(descent.first_kernel[seed])
        found["rounding"] = rounding.level(setup, np.asarray(descent.first.output)[seed])
    if setup.limit and descent.first_kernel is not None:
        found["kernel_error"] = relative_distance(descent.first_kernel[seed], setup.limit.compared)
    return found


def train_seeds(
    setup: Setup,
    seeds: Sequence[Sequence[int]],
    probes: Sequence[Probe],
    keeper: Keeper | None = None,
    until: Callable[[Record], bool] = lambda record: False,
    start: Params = None,
) -> Outcome:
    """Train some networks together, beside their twins, and probe them at every checkpoint.

    Args:
        setup: What trains, and how.
        seeds: For each network, the numbers that seed its weights and its batches.
        probes: What to measure.
        keeper: Stores the progress, and has what was stored before.
        until: Asked at each checkpoint after step 0. Training ends once it holds for every seed.
        start: The initial weights, if they are not to be drawn.
    """
    keeper, total = keeper or Keeper(), setup.training.steps
    checkpoints = set(setup.training.checkpoint_steps().tolist())

    def probe() -> None:
        moment = Moment(descent)
        for seed, record in enumerate(records):
            record.steps.append(descent.step)
            for name, value in (item for each in probes for item in each(moment, seed).items()):
                record.series[name].append(value)
            if uneven := [
                n
                for n, values in record.series.items()
                if len(values) != len(record.steps) or np.shape(values[0]) != np.shape(values[-1])
            ]:
                raise Refusal(
                    f"the probes must give {uneven[0]!r} once, and in one shape, at every step"
                )

    with numerics(setup.training):
        descent = Descent(setup, seeds, start)
        records = [Record(constants=_constants(descent, seed)) for seed in range(len(seeds))]
        if keeper.saved:
            descent.restore(int(keeper.saved[0]["step"]), keeper.saved)
            for record, saved in zip(records, keeper.saved, strict=True):
                record.restore(saved)
            keeper.advance(descent.step / total)
        else:
            probe()
        for losses in descent.run():
            for record, own in zip(records, losses, strict=True):
                record.batch_losses.append(own)
            if descent.step in checkpoints:
                probe()
                if all(map(until, records)):
                    keeper.advance(1 - (descent.step - losses.shape[1]) / total)
                    break
            if keeper.is_due(finished=descent.step == total):
                step = {"step": np.array(descent.step)}
                keeper.save([step | descent.saved(i) | r.saved() for i, r in enumerate(records)])
            keeper.advance(losses.shape[1] / total)
    return Outcome(records, descent)
