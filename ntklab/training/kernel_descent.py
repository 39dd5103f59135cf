"""Descent under given kernel matrices, on several training sets at once.

It is the loop that trains a network's twins, so it runs on the device and takes any loss.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. In shapes, P counts the training points, N all points, and C the
outputs.
"""

from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Float

from ntklab.autodiff.jax_tools import current_device, float64
from ntklab.theory.dynamics import Dynamics
from ntklab.training import loop
from ntklab.training.clock import segments_until
from ntklab.training.loop import State
from ntklab.training.objective import Objective
from ntklab.training.optimizers import Hyperparameters, UpdateRule
from ntklab.training.twins import MatrixTwin

STEP_OVERHEAD = 3e5  # a step on the smallest kernel takes as long as so many operations


def descend_on(
    kernels: Float[np.ndarray, "sets N K P K"],
    first: Float[np.ndarray, "sets N C"],
    y: Float[np.ndarray, "sets P C"],
    objective: Objective,
    dynamics: Dynamics,
    rates: Sequence[float],
    seeds: Sequence[Sequence[int]],
) -> Float[np.ndarray, "t sets N C"]:
    """The values of f = f₀ + K a after each of `dynamics.steps`. They may overflow.

    Args:
        kernels: K, from all N points to the P training points, which come first. Its axes K are
            the C outputs if it couples them, and otherwise 1.
        first: f₀.
        y: The training labels.
        objective: The loss.
        dynamics: The momentum, decay, schedule `factors`, batch `share` B / P, and the `steps`
            after which the values are wanted.
        rates: Each set's learning rate η, in place of `dynamics.rate`.
        seeds: For each set, the numbers that seed its batches, as they would a network's.
    """
    examples, factors = y.shape[1], dynamics.factors
    steps, order = np.unique(dynamics.steps.astype(int), return_inverse=True)
    decay = "in the gradient" if dynamics.decay else None
    rule = UpdateRule(objective, has_momentum=dynamics.momentum > 0, decay=decay)  # type: ignore[arg-type]
    hyper = Hyperparameters(
        learning_rate=np.asarray(rates, float),
        momentum=np.asarray([dynamics.momentum], float),
        decay=np.asarray([dynamics.decay], float),
        gradient=np.asarray([1], float),  # the factor on the cost
    )
    schedule = None if factors is None else lambda start, end: factors[start:end]
    batch, by_step = round(dynamics.share * examples), []
    with float64():
        twin, a = MatrixTwin.of(kernels.astype(float, copy=False), first), np.zeros(y.shape)
        shapes = jax.eval_shape(partial(loop.initial_optimizer_state, rule), twin, hyper, a)
        optimizer_state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        state = State(change=a, optimizer=optimizer_state)
        twin, hyper, labels, state = jax.device_put((twin, hyper, y, state), current_device())
        now, values = 0, first
        # A segment is the steps of one call of the compiled loop. Each of `steps` ends one.
        segments = segments_until(steps, examples, batch, seeds, schedule)
        for step in steps:
            while now < step:
                segment = next(segments)
                state, _, values = loop.advance(rule, twin, labels, hyper, state, segment)
                now += segment.steps
            by_step.append(values)
    return np.array(jax.device_get(by_step))[order]


def work_of(dynamics: Dynamics, sets: int, rows: int, columns: int = 1) -> float:
    """Estimate the operations of `descend_on`, for `sets` kernels of so many `rows`.

    `columns` is the number of columns of the coefficients that each kernel multiplies.
    """
    reading = 40 * float(dynamics.share) * rows**2  # the speed of memory sets the pace
    return dynamics.steps.max() * (STEP_OVERHEAD + sets * (reading + 100 * rows * columns))
