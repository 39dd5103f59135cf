"""The large arrays that training will hold, from its plan. The memory estimate adds them up.

Sizes are in bytes. A factor of 8 below is the size of one float64.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes. A
network's twins are trained beside it: the linear twin is its linearization, and the limit twin uses
the infinite-width NTK. The linear twin trains either its own weights ("weight") or its outputs
under a stored kernel ("function"). A cell is one width and seed of a run. A measurement is the
pause at a checkpoint in which kernels and features are computed; probes are optional further
measurements.

`plan.network.layout` gives the network's sizes. Its `leaves` are the arrays of parameters, `count`
adds up their entries, and `activations` is how many numbers one example leaves for the backward
pass. `count_on_each` is how many entries of an array each device holds. w₀ is the initial weights.
The factors are the form of the gradients from which the NTK is built, and WORKING_NUMBERS bounds
the numbers in a computation that is done in blocks.
"""

from typing import NamedTuple

import numpy as np

from ntklab._util import references
from ntklab.autodiff.blocks import WORKING_NUMBERS
from ntklab.autodiff.factors import most_rows
from ntklab.autodiff.tangent import block_sizes
from ntklab.networks.network import count_on_each, split_axis
from ntklab.training.limit import SHRINK_FACTORS
from ntklab.training.plan import MOST_LIMIT_ENTRIES, Plan

SLACK = 1.04  # a factor on the weights' memory, for the compiler's scratch space
FEW_ROWS = 2e6  # a product has few rows if their number times the width is at most this
UNPADDED = 64  # a GPU never pads a matrix whose rows are a multiple of this
# How many copies of the weights each optimizer keeps. Any other is taken to keep two.
OPTIMIZER_COPIES = {"sgd": 0, "adagrad": 1, "lion": 1, "rmsprop": 1}


class Allocation(NamedTuple):
    """Arrays that exist at the peak of a cell's training, with their size in bytes."""

    name: str
    device: float = 0.0
    """Bytes on each of the cell's devices."""
    host: float = 0.0
    """Bytes in the host's memory."""
    on_gpu: float = 0.0
    """Further bytes on each device, but only if it is a GPU."""
    on_tpu: float = 0.0
    """The same for a TPU."""
    in_transit: float = 0.0
    """Further bytes on the host, on their way to or from an accelerator or several devices."""


def _learners(plan: Plan) -> int:
    """How many sets of weights train: the network's, and those of a linear twin in weight space."""
    return 2 if plan.linear_twin == "weight" else 1


def _padded_numbers(plan: Plan) -> int:
    """How many numbers XLA may copy on a GPU, to pad a matrix.

    If a product has few rows, XLA cuts its sum into equal parts, and first pads a matrix that they
    do not divide. A step pads one at a time, or two in a spread linear twin; a measurement, two.
    """
    leaves, devices = plan.network.layout.leaves, plan.devices
    leaf = max(leaves, key=lambda leaf: count_on_each(leaf.shape, devices))
    rows = count_on_each(leaf.shape, devices) // max(leaf.shape[-1:], default=1)
    few = FEW_ROWS / plan.width
    # How many matrices are padded at once. A product has a row for each example that it takes.
    in_step = (_learners(plan) if devices > 1 else 1) if 1 < plan.batch <= few else 0
    in_measurement = 2 if 1 < (max(plan.measured_rows()) or plan.point_count) <= few else 0
    return (
        count_on_each(leaf.shape, devices) * max(in_step, in_measurement) if rows % UNPADDED else 0
    )


def _of_weights(plan: Plan) -> Allocation:
    """One seed's weights and their optimizer's state, with any of its linear twin."""
    training, layout = plan.training, plan.network.layout
    optimizer = OPTIMIZER_COPIES.get(references.name_of(training.optimizer), 2)
    # The state holds w - w₀ and the optimizer's copies. Beside it and w₀, a step holds one more
    # copy: first w, and then the gradient in its place. A TPU's compiler keeps those two apart.
    copies = _learners(plan) * (1 + optimizer + (training.momentum > 0))
    counts = [count_on_each(leaf.shape, plan.devices) for leaf in layout.leaves]
    trained = sum(count for count, leaf in zip(counts, layout.leaves, strict=True) if leaf.trained)
    # Updates of hidden-to-hidden (`square`) matrices may wait `held_steps` steps, as two factors.
    held = (
        2 * plan.held_steps * plan.batch * plan.width * sum(each.square for each in layout.leaves)
    )
    device = SLACK * (sum(counts) + (copies + 1) * trained) + held
    # The host gathers the whole state to save it, and joins each shard of w₀ from its parts.
    in_transit = max(copies * layout.count(trained_only=True), 2 * max(counts))
    itemsize = np.dtype(training.dtype).itemsize
    return Allocation(
        "weights",
        device=itemsize * device,
        host=0,
        on_gpu=itemsize * _padded_numbers(plan),
        on_tpu=itemsize * trained,
        in_transit=itemsize * in_transit,
    )


def _of_activations(plan: Plan) -> Allocation:
    """One seed's activations in a step or a measurement, and the hidden layers kept from step 0."""
    network, sizes, per_example = plan.network, plan.sizes, plan.network.layout.activations
    points, kept = sizes.train + sizes.test, 0
    if network.has_preactivations:
        if split_axis(network.layout.leaves[0].shape, plan.devices) == 1:
            # The first layer is split between the devices as well.
            per_example -= plan.width - plan.width // plan.devices
        points_with_features, _ = plan.measured_rows()
        kept = points_with_features * per_example
    measuring = min(points * per_example, WORKING_NUMBERS) + kept
    numbers = kept + max(3 * plan.batch * per_example, measuring)
    numbers += points * (sizes.dim + 4 * plan.outputs)
    return Allocation("activations", np.dtype(plan.training.dtype).itemsize * numbers)


def _of_training_mode(plan: Plan) -> Allocation:
    """What one seed adds if the model has a training mode, as with batch norm or dropout.

    That is copies of the running statistics, and the work on one column of the kernel. The
    column holds a gradient, and for each point the activations and their derivatives.
    """
    layout, probes = plan.network.layout, set(plan.training.probes)
    statistics = sum(  # a leaf that is in no layer is a constant, such as a running mean
        count_on_each(leaf.shape, plan.devices) for leaf in layout.leaves if leaf.layer is None
    )
    # These two probes take the kernel on all training examples, and not just on the first few.
    points = plan.examples if probes & {"spectrum", "alignment"} else plan.compared_count
    numbers = 4 * statistics + layout.count(trained_only=True) / plan.devices
    numbers += 6 * (points + plan.batch) * layout.activations
    return Allocation("training mode", np.dtype(plan.training.dtype).itemsize * numbers)


def _twin_kernel_numbers(plan: Plan, seeds: int) -> int:
    """How many numbers the kernels of the linear and the limit twin hold together."""
    entries = plan.point_count * plan.examples
    linear = seeds * entries * plan.outputs**2 if plan.linear_twin == "function" else 0
    # The limit's kernel is stored whole; or, under weight decay toward zero, once for each pair of
    # factors by which w₀ may have shrunk; or it is recomputed from the inputs, block by block.
    limit = {
        None: 0,
        "matrix": entries,
        "shrinking": len(SHRINK_FACTORS) ** 2 * entries,
        "streamed": plan.point_count * plan.sizes.dim + WORKING_NUMBERS,
    }
    return linear + limit[plan.limit_twin]


def _factor_bytes(plan: Plan, seeds: int) -> int:
    """The size of the gradients' factors that are held at once for the kernels."""
    shapes = plan.network.factor_shapes(False)
    per_example = sum(shape.numbers for shape in shapes)
    usual = 12 * seeds * min(plan.compared_count * per_example, WORKING_NUMBERS)
    count = plan.point_count if plan.linear_twin == "function" else plan.compared_count
    rows, held = block_sizes(shapes, False, seeds, count)
    if rows <= max(most_rows(shapes, False) // seeds, 1):
        return usual
    # A large model's blocks are larger. Beside those of the columns there is one of rows.
    return max(usual, 4 * seeds * per_example * min((held + 1) * rows, 2 * count))


def arrays_of(plan: Plan, seeds: int = 1) -> list[Allocation]:
    """The large arrays that exist while `seeds` networks of this plan train together."""
    sizes, probes = plan.sizes, set(plan.training.probes)
    points = sizes.train + sizes.test
    arrays = [_of_weights(plan), _of_activations(plan)] * seeds
    arrays.append(Allocation("inputs", host=8 * 3 * points * sizes.dim))
    if plan.is_tested:  # it is followed on the test set too
        arrays.append(Allocation("outputs", host=8 * 8 * seeds * points * plan.outputs))
    if plan.is_compared:  # it has twins, and its NTK is built from factors of the gradients
        kernels = 8 * _twin_kernel_numbers(plan, seeds)
        arrays.append(Allocation("the twins' kernels", device=kernels, host=kernels))
        arrays.append(Allocation("the kernel's factors", device=_factor_bytes(plan, seeds)))
    elif plan.training.is_sgd:
        kernel = 8 * min(sizes.train**2, MOST_LIMIT_ENTRIES)
        arrays.append(Allocation("the kernel that sets the learning rate", host=kernel))
    if plan.network.has_modes:
        arrays += [_of_training_mode(plan)] * seeds
    if probes & {"spectrum", "alignment"}:
        arrays.append(Allocation("the probes' kernel", host=8 * 3 * seeds * sizes.train**2))
    if "sharpness" in probes:
        size, itemsize = plan.network.layout.count(), np.dtype(plan.training.dtype).itemsize
        on_host = 8 * 14 * size * plan.network.layout.has_own_backward_pass  # for Arnoldi
        arrays.append(Allocation("Lanczos vectors", 6 * itemsize * size / plan.devices, on_host))
    return arrays
