"""Kernel gradient descent with momentum and weight decay, and its effect on one eigenmode."""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from numpy.typing import ArrayLike

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab.theory.spectrum import non_negative_vector

LAST_STEP = 1e18  # the largest number of steps that may be asked for
MOST_FOLLOWED = 10**7  # and the largest if they have to be taken one by one

Schedule = Callable[[int], Any]
"""A function from the number of a step, counted from 0, to a factor on the learning rate."""


class Dynamics(NamedTuple):
    """Descent on half the sum of squares over a batch, for the coefficients a of f(x) = k(x)ᵀ a.

        v ← β v + (y - K a, on the batch's examples) - γ a,    a ← a + η c_t v

    Attributes:
        steps: The numbers of steps t after which the errors are wanted.
        rate: η.
        momentum: β.
        decay: γ, the weight decay toward the initial weights.
        share: b = B / P, the share of the P examples that is in a batch.
        factors: The schedule c_t, for every step up to the last. None if it is 1 throughout.
    """

    steps: Float[np.ndarray, " t"]
    rate: float
    momentum: float
    decay: float = 0.0
    share: Fraction = Fraction(1)
    factors: Float[np.ndarray, " every_step"] | None = None

    @property
    def has_closed_form(self) -> bool:
        """Whether all steps are alike, so that `residual` gives any step without those before."""
        return self.share == 1 and self.factors is None

    def factor(self, step: int) -> float:
        """c_t, at a step that is counted from 0."""
        return 1.0 if self.factors is None else self.factors[step]

    @property
    def peak_rate(self) -> float:
        """The largest η c_t."""
        return self.rate * (1 if self.factors is None else self.factors.max(initial=0) or 1)

    @property
    def limit(self) -> float:
        """The stability limit (2 (1 + β) / η - γ) / b: a mode with a larger eigenvalue diverges.

        The noise of minibatches can make descent diverge below it.
        """
        return (2 * (1 + self.momentum) / self.peak_rate - self.decay) / float(self.share)

    def residual(self, mu: Complex[np.ndarray, " node"]) -> Complex[np.ndarray, "t node"]:
        """q_t(μ): the share of its residual that a mode of eigenvalue μ has left after t steps.

        The μ are complex, since they are the nodes of a contour integral around the spectrum.
        This needs `has_closed_form`. A decay γ acts as a ridge: the share γ / (μ + γ) stays, and
        the rest falls as it would for the eigenvalue μ + γ.
        """
        falling = self._without_decay(mu + self.decay)
        return (self.decay + mu * falling) / (mu + self.decay) if self.decay else falling

    def _without_decay(self, mu: Complex[np.ndarray, " node"]) -> Complex[np.ndarray, "t node"]:
        """Solve q_{t+1} = (1 + β - η μ) q_t - β q_{t-1}.

        That recursion's two roots are written 1 - δ, with a `small` and a `large` δ, which keeps
        their digits when η μ is tiny.
        """
        x = self.rate * mu * (1 + 1e-15j)  # the imaginary part keeps the two roots apart
        half = (1 - self.momentum + x) / 2
        root = np.sqrt(half * half - x)
        large = half + np.where((root * half.conj()).real < 0, -root, root)
        small = x / large

        def power(delta: np.ndarray) -> np.ndarray:
            size = np.log1p(np.maximum(abs(delta) ** 2 - 2 * delta.real, -1 + 2e-16)) / 2
            size = np.where(size < -1, np.log(abs(1 - delta) + 1e-300), size)
            return np.exp(np.outer(self.steps + 1, size + 1j * np.angle(1 - delta)))

        return (large * power(small) - small * power(large)) / (large - small)


def dynamics_of(
    samples: int,
    steps: ArrayLike,
    learning_rate: float,
    momentum: float,
    batch_size: int | None,
    schedule: Schedule | None,
    weight_decay: float,
) -> Dynamics:
    """Check the arguments of `training_curve` that have these names, and make them `Dynamics`."""
    times = non_negative_vector("steps", steps)
    if (times % 1).any():
        raise Refusal(f"each of steps must be a whole number, not {times[times % 1 > 0][0]:g}")
    last = checks.whole("the last of steps", times.max(), 0, int(LAST_STEP))
    batch = samples if batch_size is None else checks.whole("batch_size", batch_size)
    if batch > samples:
        raise Refusal(f"batch_size is {batch}, but samples is only {samples}; lower it, or omit it")
    if (batch < samples or schedule is not None) and last > MOST_FOLLOWED:
        raise Refusal(
            f"steps goes up to {last:,}, and minibatches and schedules are followed step by step, "
            f"for at most {MOST_FOLLOWED:,}; learning_curve gives the error at the end of training"
        )
    rate = checks.positive("learning_rate", learning_rate)
    momentum = checks.fraction("momentum", momentum)
    decay = checks.non_negative("weight_decay", weight_decay)
    factors = None if schedule is None else factors_of("schedule", schedule, range(last))
    return Dynamics(times, rate, momentum, decay, Fraction(batch, samples), factors)


def factors_of(name: str, schedule: Schedule, steps: range) -> Float[np.ndarray, " step"]:
    """The factors that a user's schedule gives at these steps. `name` is for a refusal."""
    if not callable(schedule):
        raise Refusal(
            f"{name} must be a function from the step's number to a factor on the rate, such as "
            f"optax.cosine_decay_schedule(1, steps), not {schedule!r}"
        )
    with references.users_code():
        factors = np.array([float(schedule(step)) for step in steps])
    if len(bad := np.flatnonzero(~(np.isfinite(factors) & (factors >= 0)))):
        raise Refusal(
            f"{name} gives {factors[bad[0]]} at step {steps[bad[0]]}; it must give a finite factor "
            "of at least 0"
        )
    return factors
