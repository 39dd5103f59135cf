"""Estimate a cell's peak memory from its plan, and refuse a cell that cannot fit.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes. A cell
is the unit of a run that is computed and stored by itself, such as one width and seed.

A sweep trains networks of several widths and seeds on a task of one size, and a learning curve
varies the number of training examples. `arrays_of` lists training's large arrays, each as an
`Allocation` of bytes. WORKING_NUMBERS bounds the numbers in a computation that is done in blocks.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ntklab._util.checks import Refusal
from ntklab._util.machine import gigabytes
from ntklab.autodiff.blocks import WORKING_NUMBERS
from ntklab.data.sphere_task import POLES
from ntklab.data.task import TaskSizes
from ntklab.execution.arrays import UNPADDED, Allocation, arrays_of
from ntklab.execution.devices import Hardware
from ntklab.kernels.regression import CHOLESKY_FROM
from ntklab.networks.network import split_axis
from ntklab.training.plan import MOST_SIMULATED, MOST_SIMULATED_ROWS, Plan

PROCESS = 0.5e9  # the bytes of Python, JAX and the compiled programs
# With several devices, a matrix that they do not divide may have up to so many numbers.
MOST_UNSPLIT = 2**24
GPU_SHARE = (
    "That is JAX's share of the card, which XLA_CLIENT_MEM_FRACTION sets, less what this process "
    "or another already holds. "
)


class Peak(NamedTuple):
    """A cell's peak bytes, with the same fields as an `Allocation`.

    `device` is on each device, and `on_gpu` or `on_tpu` is added on that kind. `host` is in the
    host's memory, and `in_transit` is added there for copies to an accelerator or several devices.
    """

    device: float
    host: float
    on_gpu: float
    on_tpu: float
    in_transit: float

    def on_host(self, hardware: Hardware) -> float:
        """The bytes of `hardware.host_memory` that the cell takes, apart from any CPU devices'."""
        return self.host + (self.in_transit if hardware.accelerated or hardware.devices > 1 else 0)

    def on(self, hardware: Hardware) -> float:
        """The bytes of `hardware.memory` that the cell takes. CPU devices use the host's memory."""
        if not hardware.accelerated:
            return self.on_host(hardware) + hardware.devices * self.device
        return self.device + (self.on_tpu if hardware.platform == "tpu" else self.on_gpu)

    def fits(self, hardware: Hardware) -> bool:
        is_on_host = self.on_host(hardware) <= hardware.host_memory
        return is_on_host and self.on(hardware) <= hardware.memory


def _peak(arrays: list[Allocation], sizes: TaskSizes, is_sphere: bool) -> Peak:
    """Add up the arrays' bytes. Drawing a sphere's examples, earlier, may set the host's peak."""
    total = Peak(*(sum(getattr(array, place) for array in arrays) for place in Peak._fields))
    drawing = 8 * (sizes.train + sizes.test) * (7 * POLES + 3 * sizes.dim) if is_sphere else 0
    return total._replace(host=PROCESS + max(total.host, drawing))


def _simulation_numbers(plan: Plan) -> int:
    """How many numbers it takes to predict a sweep's errors by simulating descent under a kernel.

    They are the kernel and its blocks. No such prediction is made, and the result is 0, if the task
    is too large, the network is not compared with its linearization, or the optimizer is not sgd.
    """
    rows = plan.examples * plan.sizes.outputs
    is_small = rows <= MOST_SIMULATED_ROWS and plan.examples <= MOST_SIMULATED
    if not (is_small and plan.is_compared and plan.training.is_sgd):
        return 0
    entries = rows * (rows + 512 * plan.sizes.outputs)
    return entries + 2 * min(entries, WORKING_NUMBERS)


def sweep_peak(plan: Plan, is_sphere: bool, seeds: int = 1, cells: int = 1) -> Peak:
    """The peak of `seeds` cells that train together, in a sweep of so many `cells` in all."""
    training, sizes = plan.training, plan.sizes
    per_checkpoint = 100
    if "weights" in training.probes:
        per_checkpoint += plan.network.layout.count()
    if "predictions" in training.probes:
        per_checkpoint += 3 * sizes.test * plan.outputs
    per_cell = training.steps + per_checkpoint * (training.checkpoint_count + 1)
    results = Allocation("the run's results", host=8 * (3 * cells + 2 * seeds) * per_cell)
    simulation = Allocation("the theory's simulation", host=8 * _simulation_numbers(plan))
    return _peak([*arrays_of(plan, seeds), results, simulation], sizes, is_sphere)


def curve_peak(plan: Plan, is_sphere: bool) -> Peak:
    """The peak of one network in a learning curve."""
    losses = Allocation("each step's loss", host=24 * min(plan.training.steps, 10**6))
    # The linearization error takes four copies of the weights. Plain descent has held only three.
    is_plain = plan.training.is_sgd and not plan.training.momentum
    copy = np.dtype(plan.training.dtype).itemsize * plan.network.layout.count() / plan.devices
    at_the_end = Allocation("weights", is_plain * copy)
    return _peak([*arrays_of(plan), losses, at_the_end], plan.sizes, is_sphere)


def regression_peak(plan: Plan, is_sphere: bool) -> Peak:
    """The peak of kernel regression in a learning curve. The plan's width plays no part."""
    train, test, dim, *_ = plan.sizes
    copies = 2 if train > CHOLESKY_FROM else 4
    numbers = 3 * (train + test) * dim + copies * train**2 + test * train
    if not plan.training.center:  # the initial function is drawn from its covariance
        numbers += 4 * (train + test) ** 2
    return _peak([Allocation("regression", host=8 * numbers)], plan.sizes, is_sphere)


def _resized(plan: Plan, size: str, value: int) -> Plan:
    """The plan with another "width" or number of "steps", or another value in its `sizes`."""
    if size == "width":
        return replace(plan, width=value)
    if size == "steps":
        count = plan.training.checkpoint_count
        training = replace(plan.training, steps=value, checkpoints=count, warmup_steps=None)
        return replace(plan, training=training)
    return replace(plan, sizes=plan.sizes._replace(**{size: value}))  # type: ignore[arg-type]


def _remedy(
    plan: Plan, fits: Callable[[Plan], bool], train_key: str, is_sphere: bool, width_unit: int
) -> str:
    """Name the size that would have to shrink least, on a log scale, and a value that would fit.

    Only multiples of `width_unit` are tried as widths.
    """
    sizes = {
        "width": ("width", plan.width),
        "train": (train_key, plan.sizes.train),
        "test": ("data.test", plan.sizes.test),
        "steps": ("training.steps", plan.training.steps),
    }
    if plan.network.is_pretrained:
        del sizes["width"]
    if is_cheap := plan.model.traits.is_cheap_to_size:
        sizes |= {"dim": ("data.dim", plan.sizes.dim)} if is_sphere else {}
    remedy = "Lower the numbers of examples, features, steps and cells, or use a larger machine"
    best = 0.0
    for size, (key, now) in sizes.items():
        # A model that is not cheap to size takes time to trace, and may refuse odd widths. So its
        # width is only halved until it fits.
        only_halves, unit = size == "width" and not is_cheap, width_unit if size == "width" else 1
        low, high = 0, math.ceil(now / unit)
        while high - low > 1 and not (only_halves and low):
            middle = (low + high) // 2
            does_fit = fits(_resized(plan, size, middle * unit))
            low, high = (middle, high) if does_fit else (low, middle)
        if low and (kept := math.log1p(low * unit) / math.log1p(now)) > best:
            remedy = f"{'A' if only_halves else 'The largest'} {key} that would fit is {low * unit}"
            best = kept
    return remedy


def check_is_spread(plan: Plan) -> None:
    """Refuse a plan with a large matrix that each of several devices would hold whole."""
    devices, width = plan.devices, plan.width
    for shape in (leaf.shape for leaf in plan.network.layout.leaves if len(leaf.shape) > 1):
        if math.prod(shape) > MOST_UNSPLIT and split_axis(shape, devices) is None:
            nearest = round(width / devices) * devices
            raise Refusal(
                f"devices_per_cell is {devices}, which divides no axis of a matrix of shape "
                f"{shape} at width {width}, so each device would hold all of it; change "
                f"devices_per_cell{f', or use width {nearest}' if nearest != width else ''}"
            )


def check_fits(
    plan: Plan, peak_of: Callable[..., Peak], is_sphere: bool, hardware: Hardware, train_key: str
) -> None:
    """Refuse a plan that cannot fit, and say which size to lower.

    Args:
        plan: A cell of a run.
        peak_of: `sweep_peak`, `curve_peak` or `regression_peak`.
        is_sphere: Whether the examples are drawn from a sphere.
        hardware: What the cell will have.
        train_key: The config key that sets the number of training examples.
    """
    check_is_spread(plan)
    if (peak := peak_of(plan, is_sphere)).fits(hardware):
        return
    unit = plan.devices * (UNPADDED if hardware.platform == "gpu" else 1)  # others may be padded
    remedy = _remedy(
        plan, lambda other: peak_of(other, is_sphere).fits(hardware), train_key, is_sphere, unit
    )
    needed, available, where = peak.on(hardware), hardware.memory, hardware.description
    if needed <= available:
        needed, available, where = peak.on_host(hardware), hardware.host_memory, "the host"
        remedy = f"On Slurm, raise slurm.memory_gb. {remedy}"
    elif hardware.accelerated:
        share = GPU_SHARE if hardware.platform == "gpu" else ""
        remedy = f"{share}devices_per_cell spreads a network over several. {remedy}"
    what = "the pretrained model" if plan.network.is_pretrained else f"width {plan.width}"
    what = "the kernel" if peak_of is regression_peak else what
    raise Refusal(
        f"{what} with {plan.examples} training examples and {plan.training.steps} steps needs an "
        f"estimated {gigabytes(needed)} of memory, and {gigabytes(available)} is available on "
        f"{where}. {remedy}"
    )
