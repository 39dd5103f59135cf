"""The descent that a sweep would take on a training set of any size, under the learner's kernel.

A `Setup` is one network's model, width and training settings, with its data.

A sweep trains real networks at several widths. The *learner* stands in for one, under a fixed
kernel; `limit` is the analytic kernel at infinite width, if the model has one. A *trial* is one
training set with its test set, and a *draw* is a random network with one or more trials. A
`Curvature` is a kernel's top eigenvalue and largest diagonal entry, which bound the stable rate.
`learner.coupled` is the number of rows that the kernel has for each example.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab.data.population import ORDER
from ntklab.data.task import Task, hash_arrays
from ntklab.prediction.simulation import Experiment
from ntklab.prediction.twin import fits
from ntklab.prediction.twin.fits import KernelFit, KernelProblem
from ntklab.prediction.twin.learner import KernelLearner
from ntklab.theory.dynamics import Dynamics
from ntklab.theory.spectrum import Spectrum
from ntklab.training.kernel_descent import work_of
from ntklab.training.limit import Curvature, curvature_of
from ntklab.training.plan import Plan
from ntklab.training.schedules import step_factors

MOST_STEPS = 10**5  # the longest descent that is followed step by step
MOST_WORK = 1e12  # the most operations in those steps on one training set: some 15 seconds


def has_closed_form(plan: Plan, samples: int) -> bool:
    """Whether the fit after any step follows from the kernel's modes, without the steps before."""
    training = plan.training
    is_constant = training.batch(samples) == samples and not training.is_scheduled
    return is_constant and training.loss_function.is_squared_error


@dataclass(frozen=True, eq=False)
class KernelDescent:
    """Chooses the learning rate η as a sweep would, and fits the learner's trials with it.

    Attributes:
        learner: The plan and its population.
        points: Gives typical examples.
        spectrum: The kernel's spectrum, if it is known.
        learning_rate: The rate η, if every training set has the same.
        cache: Results that the descents of several widths can share.
    """

    learner: KernelLearner
    points: Callable[[], Task]
    spectrum: Spectrum | None
    learning_rate: float | None
    cache: dict[Any, Any]

    def _analytic_curvature(self, x: Float[np.ndarray, "P dim"]) -> Curvature:
        if (key := (self.learner.limit, hash_arrays(x))) not in self.cache:
            self.cache[key] = curvature_of(self.learner.analytic(x, len(x)))
        return self.cache[key]

    def _typical_curvature(self, samples: int) -> Curvature:
        """The analytic kernel's curvature on a typical training set of this size."""
        if (spectrum := self.spectrum) is None:
            return self._analytic_curvature(self.points().x[:samples])
        # A degree has N_k modes of eigenvalue λ_k, and its `mass` is λ_k N_k. On P examples their
        # eigenvalues spread into a band (Marchenko-Pastur), whose upper edge is about
        # (√(P λ_k) + √(λ_k (N_k - 1)))². The rest of the trace, K(x, x), shifts it as a ridge does.
        rest = np.maximum(spectrum.mass - spectrum.eigenvalues, 0)
        root = np.sqrt(samples * spectrum.eigenvalues) + np.sqrt(rest)
        band_edges = root**2 - spectrum.mass + spectrum.trace  # the upper one, for each degree
        return Curvature(top=float(band_edges.max()), diagonal=spectrum.trace)

    def typical_learning_rate(self, samples: int) -> float:
        """The rate η that a formula uses: the sweep's own, or that of a typical training set."""
        return self.learning_rate or self.learner.setup.learning_rate_for(
            self._typical_curvature(samples), samples
        )

    def rate_with_equal_stability(self, samples: int, others: int) -> float:
        """The rate on `others` examples that is as near to divergence as that on `samples`."""
        setup = self.learner.setup
        stable_on_samples, stable_on_others = [
            setup.default_learning_rate(self._typical_curvature(p), p) for p in (samples, others)
        ]
        return self.typical_learning_rate(samples) * stable_on_others / stable_on_samples

    def step_on(self, trial: KernelProblem) -> float:
        """The learning rate η that a sweep would take on this trial."""
        learner, setup, samples = self.learner, self.learner.setup, len(trial.y)
        if self.learning_rate or (setup.network.limit and learner.population.is_sphere):
            return self.typical_learning_rate(samples)  # on the sphere η hardly varies between sets
        if setup.network.limit:
            return setup.learning_rate_for(self._analytic_curvature(trial.x), samples)
        return setup.learning_rate_for(curvature_of(trial.train, learner.coupled), samples)

    @cached_property
    def _factors(self) -> Float[np.ndarray, " step"] | None:
        """The schedule's factor on the learning rate at each step; None without a schedule."""
        training = self.learner.plan.training
        return step_factors(training, 0, training.steps) if training.is_scheduled else None

    def dynamics(self, samples: int, steps: np.ndarray, rate: float = 1.0) -> Dynamics:
        """The descent on `samples` examples with η = `rate`, up to each of `steps`."""
        training = self.learner.plan.training
        batch_share = Fraction(training.batch(samples), samples)
        momentum, decay = training.momentum, training.decay
        return Dynamics(steps * 1.0, rate, momentum, decay, batch_share, self._factors)

    def fit(
        self,
        trials: list[KernelProblem],
        steps: np.ndarray,
        seeds: Sequence[Sequence[int]],
    ) -> list[KernelFit | None]:
        """Fit trials of one size, for each of `steps`. The fit of one that diverges is None.

        Each has its batches from `seeds`, and takes the learning rate that a sweep would.
        """
        dynamics, objective = self.dynamics(len(trials[0].y), steps), self.learner.plan.objective
        rates = list(map(self.step_on, trials))
        return fits.after_descent(trials, objective, dynamics, rates, seeds)

    def work(self, samples: int, last_step: float, sets: int = 1) -> float:
        """The operations of taking every step on so many `sets`; 0 if they need not be taken."""
        learner, outputs = self.learner, self.learner.plan.outputs
        if has_closed_form(learner.plan, samples):
            return 0.0
        dynamics = self.dynamics(samples, np.array([last_step]))
        return work_of(dynamics, sets, samples * learner.coupled, outputs // learner.coupled)

    def draws(self, samples: int, steps: np.ndarray) -> Experiment:
        """The learner's results after each of `steps`, on training sets of `samples` examples."""
        seed = self.learner.population.base_seed, ORDER, samples  # for the order of the batches

        def fit(trials: list[KernelProblem], draw: int) -> list[KernelFit | None]:
            return self.fit(trials, steps, [(*seed, draw, index) for index in range(len(trials))])

        work = self.work(samples, steps.max(), self.learner.sizes(samples).sets)
        return self.learner.draws(samples, fit, work)

    @cached_property
    def most_examples(self) -> int:
        """The largest training set on which this descent can be simulated."""
        steps, most = self.learner.plan.training.steps, self.learner.most_examples
        allowed = MOST_WORK * self.learner.plan.reach**3  # as diagonalizing a kernel grows
        return bisect_right(range(1, most + 1), allowed, key=lambda size: self.work(size, steps))
