"""Descent under fixed kernel matrices, simulated step by step, on several training sets at once."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float, Int

from ntklab.theory.dynamics import Dynamics

Slope = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""The cost's derivative in the outputs f, given f and the labels y: f - y for squared error."""

STEP_OVERHEAD = 1e6  # NumPy's calls in one step take as long as so many operations
NOISY_RISE = 3.0  # a loss that ends at so many times its first value has diverged, and is not noise


def _batches(
    rng: np.random.Generator, sets: int, examples: int, size: int
) -> Iterator[Int[np.ndarray, "sets B"]]:
    """Each set's batches, taken in turn from one random order of its examples after another."""
    waiting, in_order = np.empty((sets, 0), int), np.tile(np.arange(examples), (sets, 1))
    while True:
        if waiting.shape[1] < size:
            waiting = np.hstack([waiting, rng.permuted(in_order, axis=1)])
        yield waiting[:, :size]
        waiting = waiting[:, size:]


def kernel_times(
    kernels: Float[np.ndarray, "sets N*K P*K"], a: Float[np.ndarray, "sets P C"]
) -> Float[np.ndarray, "sets N C"]:
    """K a for each set. K is C if the kernel couples the outputs, and 1 if they share it."""
    columns = a.reshape(len(a), kernels.shape[2], -1).astype(kernels.dtype, copy=False)
    return (kernels @ columns).reshape(len(a), -1, a.shape[2])


def descend_on(
    kernels: Float[np.ndarray, "sets P*K P*K"],
    y: Float[np.ndarray, "sets P C"],
    dynamics: Dynamics,
    rng: np.random.Generator,
    slope: Slope = np.subtract,
    first: Float[np.ndarray, "sets P C"] | None = None,
    rates: Float[np.ndarray, " sets"] | None = None,
) -> Float[np.ndarray, "t sets P C"]:
    """The coefficients a of f = f₀ + K a after each of `dynamics.steps`. They may overflow.

    Args:
        kernels: K on each training set, as for `kernel_times`.
        y: The labels.
        dynamics: The descent.
        rng: Draws the orders of the examples.
        slope: The cost's derivative.
        first: f₀. Omitted: zero.
        rates: Each set's own step η, in place of `dynamics.rate`.
    """
    (sets, examples, _), size = y.shape, int(dynamics.share * y.shape[1])
    first = np.zeros(y.shape) if first is None else first
    rate = dynamics.rate if rates is None else rates[:, None, None]
    by_example, each_set = kernels.reshape(sets, examples, -1), np.arange(sets)[:, None]
    batches = _batches(rng, sets, examples, size)
    a, velocity = np.zeros((2, *y.shape))
    steps, order = np.unique(dynamics.steps.astype(int), return_inverse=True)
    kept = np.empty((len(steps), *y.shape))
    with np.errstate(all="ignore"):
        for index, (start, end) in enumerate(zip(np.r_[0, steps[:-1]], steps, strict=True)):
            for step in range(start, end):
                velocity = dynamics.momentum * velocity - dynamics.decay * a
                if size == examples:
                    velocity -= slope(first + kernel_times(kernels, a), y)
                else:  # a batch that spans two epochs can hold an example twice
                    rows = each_set, next(batches)
                    f = kernel_times(by_example[rows].reshape(sets, -1, kernels.shape[2]), a)
                    np.subtract.at(velocity, rows, slope(first[rows] + f, y[rows]))
                a += rate * dynamics.factor(step) * velocity
            kept[index] = a
    return kept[order]


def work_of(dynamics: Dynamics, sets: int, rows: int, columns: int = 1) -> float:
    """Estimate the operations of `descend_on`, for `sets` kernels of so many `rows`."""
    reading = 40 * float(dynamics.share) * rows**2  # the speed of memory sets the pace
    return dynamics.steps.max() * (STEP_OVERHEAD + sets * (reading + 200 * rows * columns))
