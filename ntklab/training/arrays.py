"""The large arrays that training will hold, from its plan. The memory estimate adds them up.

Sizes are in bytes. A factor of 8 below is the size of one float64.
"""

from typing import NamedTuple

import numpy as np

from ntklab import references
from ntklab.kernels.blocks import WORKING_NUMBERS
from ntklab.training.limit import SHRINK_FACTORS
from ntklab.training.plan import MOST_LIMIT_ENTRIES, Plan

SLACK = 1.04  # a factor on the weights' memory, for the compiler's scratch space
# How many copies of the weights each optimizer keeps. Any other is taken to keep two.
OPTIMIZER_COPIES = {"sgd": 0, "adagrad": 1, "lion": 1, "rmsprop": 1}


class Allocation(NamedTuple):
    """Arrays that exist at the peak of a cell's training, with their size in bytes."""

    name: str
    device: float = 0.0
    """Bytes on each of the cell's devices."""
    host: float = 0.0
    """Bytes in the host's memory."""
    on_tpu: float = 0.0
    """Further bytes on each device, but only if it is a TPU."""


def _of_network(plan: Plan) -> Allocation:
    """One seed's weights, with those of a linear twin in weight space, and its activations."""
    training, layout, sizes = plan.training, plan.network.layout, plan.sizes
    itemsize, points = np.dtype(training.dtype).itemsize, sizes.train + sizes.test
    learners = 2 if plan.linear_twin == "weight" else 1
    optimizer = OPTIMIZER_COPIES.get(references.name_of(training.optimizer), 2)
    each_learner = 1 + optimizer + (training.momentum > 0)  # w - w₀, and the optimizer's state
    # Beside those and w₀, a step holds one more copy: first w, and then the gradient in its place.
    trained = layout.count(trained_only=True) / plan.devices
    weights = SLACK * (layout.count() / plan.devices + (learners * each_learner + 1) * trained)
    measuring = min(points * layout.activations, WORKING_NUMBERS)
    activations = max(3 * plan.batch * layout.activations, measuring)
    numbers = weights + activations + points * (sizes.dim + 4 * sizes.outputs)
    # A TPU's compiler does not put the gradient where w was.
    return Allocation("network", itemsize * numbers, on_tpu=itemsize * trained)


def _twin_kernel_numbers(plan: Plan, seeds: int) -> int:
    """How many numbers the kernels of the linear and the limit twin hold together."""
    entries = plan.point_count * plan.examples
    linear = seeds * entries * plan.sizes.outputs**2 if plan.linear_twin == "function" else 0
    limit = {
        None: 0,
        "matrix": entries,
        "shrinking": len(SHRINK_FACTORS) ** 2 * entries,
        "streamed": plan.point_count * plan.sizes.dim + WORKING_NUMBERS,
    }
    return linear + limit[plan.limit_twin]


def arrays_of(plan: Plan, seeds: int = 1) -> list[Allocation]:
    """The large arrays that exist while `seeds` networks of this plan train together."""
    sizes, probes, one = plan.sizes, set(plan.training.probes), _of_network(plan)
    points = sizes.train + sizes.test
    arrays = [one] * seeds + [Allocation("inputs", host=24 * points * sizes.dim)]
    if not plan.is_compared:
        kernel = 8 * min(sizes.train**2, MOST_LIMIT_ENTRIES)
        return [*arrays, Allocation("the kernel that sets the step", host=kernel)]
    kernels = 8 * _twin_kernel_numbers(plan, seeds)
    per_example = sum(shape.numbers for shape in plan.network.factor_shapes(False))
    factors = plan.compared_count * per_example
    arrays += [
        Allocation("the twins' kernels", device=kernels, host=kernels),
        Allocation("the kernel's factors", device=12 * seeds * min(factors, WORKING_NUMBERS)),
        Allocation("outputs", host=64 * seeds * points * sizes.outputs),
    ]
    if probes & {"spectrum", "alignment"}:
        arrays.append(Allocation("the probes' kernel", host=24 * seeds * sizes.train**2))
    if "sharpness" in probes:
        arrays.append(Allocation("Lanczos vectors", host=8 * 14 * plan.network.layout.count()))
    return arrays
