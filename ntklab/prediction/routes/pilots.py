"""Pilots: real, usually narrower networks that are trained to predict a network's errors.

Draw number i has the same training set and the same batches at every width, so that the ratio of
two widths' errors varies far less than either. A few pilots are *compared*: they have their linear
twins beside them, as in a sweep.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes. A
*draw* is one random network with its training set. The linear twin is a network's linearization,
trained by itself.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count, takewhile
from typing import Any

import numpy as np
from jaxtyping import Int

from ntklab._util.checks import Refusal
from ntklab.data import trees
from ntklab.data.population import Population
from ntklab.data.task import Task
from ntklab.execution import memory
from ntklab.execution.devices import Hardware
from ntklab.execution.progress import ProgressByParts
from ntklab.prediction.simulation import DrawScores, Experiment
from ntklab.prediction.twin.fine_tuning import is_repeatable, random_part
from ntklab.prediction.twin.learner import example_setup
from ntklab.training.history import history
from ntklab.training.measure import relative_distance
from ntklab.training.plan import Plan
from ntklab.training.probes import scores
from ntklab.training.routine import train_seeds
from ntklab.training.setup import Setup
from ntklab.training.snapshot import Checkpoint

# A pilot's scores are those of any training, and how far its outputs have moved. A compared one
# also has its linear twin's, and its kernel's drift at the last step.
SCORES = ("test_error", "train_loss", "test_accuracy", "output_change")
COMPARED_SCORES = (*SCORES, *(f"linear_{name}" for name in SCORES[:3]), "kernel_drift")
# Their places in COMPARED_SCORES, which begins with SCORES.
NETWORK_SCORES, OUTPUT_CHANGE, OF_TWIN, DRIFT = slice(3), 3, slice(4, 7), 7
FEWEST_TESTS, MOST_TESTS = 256, 2048  # a pilot has so many test examples, if there are that many
NARROWEST = 8  # no pilot is narrower
LARGEST_ODD_FACTOR = 32  # a larger odd factor of the user's width is not kept in the pilots' widths

# Work is counted in operations, of which two cores do about 1.2e11 in a second. Whatever else takes
# time is counted as so many of them:
OF_A_RUN, OF_A_CHECKPOINT, OF_A_STEP = 7e8, 6e7, 4e5
OF_A_WEIGHT, OF_AN_ACTIVATION = 40, 80  # in each step, for moving them through the memory
OF_DRAWING_A_WEIGHT = 1000
COMPARING = 3  # a compared pilot takes up to so many times the work


@dataclass(frozen=True, eq=False)
class Pilots:
    """The pilots of one model and training, on training sets of one size, at any width.

    Attributes:
        plan: The run that is predicted. Its width is one at which the model is known to build.
        population: What the examples are drawn from. A fine-tuning keeps those of its sweep.
        samples: The number of training examples.
        steps: The rising steps at which they are scored, from 0. They stop at the last.
        hardware: What they are trained on.
        progress: Is told the work of each pilot that has been trained.
    """

    plan: Plan
    population: Population
    samples: int
    steps: Int[np.ndarray, " t"]
    hardware: Hardware
    progress: ProgressByParts
    _known: dict[Any, Any] = field(default_factory=dict, init=False)

    @property
    def is_repeatable(self) -> bool:
        """Whether every draw is the same, so that one will do."""
        return is_repeatable(self.plan, self.population, self.samples)

    def forget(self) -> None:
        """Drop the draws. They refer to these pilots, and so would keep the model in memory."""
        self._known.clear()

    def _once(self, key: tuple, make: Callable[[], Any]) -> Any:
        """The result of `make`, which is called only the first time that this `key` is asked."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    @cached_property
    def _plan(self) -> Plan:
        """The plan of a pilot, but for its width."""
        plan, tests = self.plan, self.plan.sizes.test
        if not plan.network.is_pretrained:
            wanted = min(max(tests, FEWEST_TESTS), MOST_TESTS)
            tests = int(min(wanted, self.population.most_tested(self.samples)))
        steps = {"steps": max(plan.training.steps, self.steps[-1]), "checkpoints": self.steps}
        training = replace(plan.training, **steps, probes=())  # type: ignore[arg-type]
        sizes = plan.sizes._replace(train=self.samples, test=tests)
        return replace(plan, training=training, sizes=sizes)

    def plan_at(self, width: int, is_compared: bool = False) -> Plan:
        """The plan of a pilot of this width, with its linear twin if it `is_compared`."""

        def make() -> Plan:
            training = replace(self._plan.training, compare=is_compared)
            return replace(self._plan, width=width, training=training)

        return self._once(("plan", width, is_compared), make)

    def can_train(self, width: int, is_compared: bool = False) -> bool:
        """Whether the model can be built at this width, and its training fits in memory."""
        try:
            peak = memory.sweep_peak(self.plan_at(width, is_compared), self.population.is_sphere)
        except Refusal:  # a user's model may need, say, a whole number of heads
            return False
        return peak.fits(self.hardware)

    def widths_below(self, width: float) -> Iterator[int]:
        """Yield the widths up to half of this one at which pilots can be trained, in rising order.

        Each is twice the last. For a user's model they are halvings or doublings of a width that
        the user has named, since it may not take others.
        """
        model = self.plan.model
        # Without a `base_width`, a model whose limit at infinite width is known gets powers of two.
        named = model.scaling.base_width or (1 if model.traits.has_known_limit else self.plan.width)
        odd_part = named // (named & -named)  # n & -n is the largest power of two that divides n
        doublings = ((odd_part if odd_part <= LARGEST_ODD_FACTOR else 1) * 2**k for k in count())
        narrower = takewhile(lambda n: n <= width / 2, doublings)
        return (n for n in narrower if n >= NARROWEST and self.can_train(n))

    @cached_property
    def _work_of_learning_rate(self) -> float:
        """The operations of the analytic kernel that sets the default rate; 0 if none does."""
        if (limit := self.plan.network.limit) is None:
            return 0.0
        inputs = example_setup(self.plan, self.population).points
        return 150.0 * limit.numbers_per_entry(inputs) * min(self.samples, 4096) ** 2

    def work(self, width: int) -> float:
        """Estimate the operations of one pilot of this width.

        `layout.flops` and `layout.activations` are for one example's forward pass, and
        `layout.count` counts the weights. An optimizer other than sgd moves them three times over.
        """
        plan = self.plan_at(width)
        layout, training = plan.network.layout, plan.training
        weights = layout.count(trained_only=True) * (1 if training.is_sgd else 3)
        moved = OF_A_WEIGHT * weights + OF_AN_ACTIVATION * layout.activations * plan.batch
        step = OF_A_STEP + layout.step_flops(plan.batch) + moved
        checkpoint = OF_A_CHECKPOINT + plan.point_count * layout.flops
        start = OF_A_RUN + OF_DRAWING_A_WEIGHT * layout.count()
        if training.is_sgd and not training.learning_rate:
            start += self._work_of_learning_rate or 30 * layout.step_flops(self.samples)
        return start + int(self.steps[-1]) * step + len(self.steps) * checkpoint

    def task(self, draw: int) -> Task:
        """The examples of a draw."""
        if not self.plan.network.is_pretrained:
            return self.population.draw_in_turn(self.samples, self._plan.sizes.test, draw).task
        task = self._once(("task",), self.population.sweep_task)
        x, y = trees.take((task.x, task.y), random_part(self.population, self.samples, draw))
        return replace(task, x=x, y=y)

    def _last_drift(self, checkpoint: Checkpoint, seed: int) -> dict[str, float]:
        """A probe of the kernel's drift, which measures it only at the last step."""
        initial = checkpoint.descent.first_kernel  # the NTK at step 0, if it was measured
        if initial is None or checkpoint.descent.step < self.steps[-1]:
            return {"kernel_drift": np.nan}
        return {"kernel_drift": relative_distance(checkpoint.compared_kernel[seed], initial[seed])}

    def _train(self, width: int, is_compared: bool, draw: int) -> DrawScores:
        """Train one pilot. Return its scores, of shape (1, score, step), or none if it diverges."""
        setup = Setup.from_plan(self.plan_at(width, is_compared), self.task(draw))
        seeds, last = [(self.population.base_seed, 0, 0, draw)], self.steps[-1]
        probes = [scores, self._last_drift]
        (record,) = train_seeds(setup, seeds, probes, until=lambda r: r.steps[-1] >= last).records
        self.progress.advance(self.draws(width, is_compared).work)
        found = {name: values for name, (_, values) in history(setup, record).items()}
        names = COMPARED_SCORES if is_compared else SCORES
        values = np.array([[found.get(name, np.nan * self.steps) for name in names]])
        has_diverged = any(found[name] for name in ("diverged", "linear_diverged") if name in found)
        return DrawScores(values[:0], diverged=1) if has_diverged else DrawScores(values)

    def draws(self, width: int, is_compared: bool = False) -> Experiment:
        """The results of the pilots of this width. A compared one diverges if its twin does."""

        def make() -> Experiment:
            work = self.work(width) * (COMPARING if is_compared else 1)
            return Experiment(partial(self._train, width, is_compared), work)

        return self._once(("draws", width, is_compared), make)
