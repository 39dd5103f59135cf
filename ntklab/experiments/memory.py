"""Peak memory, estimated from the sizes alone, and the refusal of what cannot fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ntklab.checks import Refusal
from ntklab.data.sphere_task import POLES
from ntklab.experiments.config import RunConfig
from ntklab.families.network import Network
from ntklab.families.registry import network_of
from ntklab.forecasts.learner import MOST_EXAMPLES, MOST_ROWS
from ntklab.kernels.blocks import WORKING_NUMBERS
from ntklab.kernels.regression import LARGE
from ntklab.model.mlp import MLP
from ntklab.runs.devices import Hardware
from ntklab.training import limit
from ntklab.training.setup import limit_twin, linear_twin_space

PROCESS = 0.5e9  # Python, JAX and the compiled programs
SLACK = 1.04  # for the compiler's scratch space
OPTIMIZER_COPIES = {"sgd": 0, "adagrad": 1, "lion": 1, "rmsprop": 1}  # the others keep two


@dataclass(frozen=True)
class Sizes:
    """The sizes of one cell. A width of 0 means that no network is trained."""

    dim: int
    train: int
    test: int
    width: int
    steps: int
    outputs: int = 1
    image: tuple[int, ...] | None = None

    def network(self, config: RunConfig) -> Network:
        shape = self.image if self.image and config.model.takes_images else (self.dim,)
        own = config.training
        return network_of(config.model, self.width, shape, self.outputs, own.trainable, own.dtype)  # type: ignore[arg-type]


class Need(NamedTuple):
    """In bytes."""

    device: float
    """On each of the cell's devices."""
    host: float
    on_tpu: float = 0.0
    """Further, since a TPU's compiler does not put the gradient where w was."""

    def on(self, hardware: Hardware) -> float:
        """What it takes of `hardware.memory`. A CPU's devices share the host's."""
        if hardware.accelerated:
            return self.device + self.on_tpu * hardware.description.startswith("TPU")
        return self.host + hardware.devices * self.device

    def fits(self, hardware: Hardware) -> bool:
        return self.on(hardware) <= hardware.memory and self.host <= hardware.host_memory


def _copy_bytes(config: RunConfig, sizes: Sizes) -> float:
    count = sizes.network(config).layout.count(trained_only=True) / config.devices_per_cell
    return count * (8 if config.training.dtype == "float64" else 4)


def _network_bytes(config: RunConfig, sizes: Sizes, learners: int) -> float:
    """w₀; each learner's w - w₀ and optimizer; in a step w or the gradient, and activations."""
    training, layout = config.training, sizes.network(config).layout
    name = training.optimizer if isinstance(training.optimizer, str) else ""
    kept = 1 + OPTIMIZER_COPIES.get(name, 2) + (training.momentum > 0)
    weights = SLACK * (layout.count() + (learners * kept + 1) * layout.count(trained_only=True))
    batch, points = min(training.batch_size or sizes.train, sizes.train), sizes.train + sizes.test
    passes = max(3 * batch * layout.activations, min(points * layout.activations, WORKING_NUMBERS))
    numbers = weights / config.devices_per_cell + passes + points * (sizes.dim + 4 * sizes.outputs)
    return numbers * (8 if training.dtype == "float64" else 4)


def _drawing_numbers(config: RunConfig, sizes: Sizes) -> int:
    """While the target is evaluated on the sphere: arrays of points by poles, and the points."""
    points = sizes.train + sizes.test
    return (config.data.source == "sphere") * points * (7 * POLES + 3 * sizes.dim)


def _theory_numbers(config: RunConfig, sizes: Sizes) -> int:
    """The kernel of a simulation, and the blocks that it is made from."""
    rows = sizes.train * sizes.outputs
    if rows > MOST_ROWS or sizes.train > MOST_EXAMPLES or not config.training.is_sgd:
        return 0
    entries = rows * (rows + 512 * sizes.outputs)
    return entries + 2 * min(entries, WORKING_NUMBERS)


def sweep_need(config: RunConfig, sizes: Sizes, seeds: int = 1, cells: int = 1) -> Need:
    """For `seeds` cells that train together beside their twins, in a run of so many `cells`."""
    training, network, points = config.training, sizes.network(config), sizes.train + sizes.test
    whole = replace(training, batch_size=min(training.batch_size or sizes.train, sizes.train))
    in_weights = linear_twin_space(network, whole, sizes.train, points) == "weight"
    entries, outputs = points * sizes.train, sizes.outputs
    kernels = 0 if in_weights else seeds * entries * outputs**2
    if not isinstance(limit_twin(network, training, sizes.train, points), str):
        is_formed, copies = (
            entries <= limit.MOST_ENTRIES,
            len(limit.NODES) ** 2 if training.shrinks else 1,
        )
        kernels += copies * entries if is_formed else points * sizes.dim + WORKING_NUMBERS
    factors = sum(shape.numbers for shape in network.factor_shapes(False))
    probes = seeds * min(3 * min(sizes.train, limit.COMPARED) * factors, 3 * WORKING_NUMBERS)
    device = seeds * _network_bytes(config, sizes, 1 + in_weights) + 8 * kernels + 4 * probes

    asked, count = training.probes, network.layout.count()
    each = 100 + count * ("weights" in asked) + 3 * sizes.test * outputs * ("predictions" in asked)
    listed = (
        training.checkpoints if isinstance(training.checkpoints, int) else len(training.checkpoints)
    )
    results = (3 * cells + 2 * seeds) * (sizes.steps + each * min(listed + 1, sizes.steps + 1))
    whole_kernel = 3 * seeds * sizes.train**2 * bool({"spectrum", "alignment"} & set(asked))
    lanczos = 14 * count * ("sharpness" in asked)
    inputs = points * (3 * sizes.dim + 8 * seeds * outputs)
    arrays = inputs + kernels + results + whole_kernel + lanczos + _theory_numbers(config, sizes)
    host = PROCESS + 8 * max(arrays, _drawing_numbers(config, sizes))
    return Need(device, host, seeds * _copy_bytes(config, sizes))


def curve_need(config: RunConfig, sizes: Sizes) -> Need:
    """For one cell of a learning curve."""
    points, gram = sizes.train + sizes.test, 8 * sizes.train**2
    host = PROCESS + 8 * max(3 * points * sizes.dim, _drawing_numbers(config, sizes))
    if sizes.width:
        kernel = 8 * min(sizes.train**2, limit.MOST_ENTRIES)
        return Need(
            _network_bytes(config, sizes, 1),
            host + kernel + 24 * min(sizes.steps, 10**6),
            _copy_bytes(config, sizes),
        )
    work = (2 if sizes.train > LARGE else 4) * gram + 8 * sizes.test * sizes.train
    return Need(0, host + work + (0 if config.training.center else 4 * 8 * points**2))


def gigabytes(size: float) -> str:
    """Such as `1.2 GB`."""
    return f"{size / 1e9:,.1f} GB"


def _largest(fits: Callable[[int], bool], too_large: int, by_halving: bool) -> int:
    low, high = 0, too_large
    while high - low > 1 and not (by_halving and low):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def check_fits(
    config: RunConfig,
    estimate: Callable[[Sizes], Need],
    sizes: Sizes,
    hardware: Hardware,
    train_key: str,
) -> None:
    """Refuse sizes that cannot fit, and name the one that is most to blame."""
    if (need := estimate(sizes)).fits(hardware):
        return
    keys = {
        "width": "width",
        "train": train_key,
        "test": "data.test",
        "dim": "data.dim",
        "steps": "training.steps",
    }
    remedy, best = (
        "Lower the numbers of examples, features, steps and cells, or use a larger machine",
        0.0,
    )
    is_mlp = isinstance(config.model, MLP)
    for size, key in keys.items():
        if size == "dim" and not (is_mlp and config.data.source == "sphere"):
            continue
        now = getattr(sizes, size)

        def fits(value: int, size: str = size) -> bool:
            return estimate(replace(sizes, **{size: value})).fits(hardware)  # type: ignore[arg-type]

        # Another model may refuse some widths, and takes time to trace.
        by_halving = size == "width" and not is_mlp
        most = _largest(fits, now, by_halving)
        if most and (kept := math.log1p(most) / math.log1p(now)) > best:
            words = f"A {key} that would fit" if by_halving else f"The largest {key} that would fit"
            remedy, best = f"{words} is {most}", kept
    what = f"width {sizes.width}" if sizes.width else "the kernel"
    needed, there, where = need.on(hardware), hardware.memory, hardware.description
    if needed <= there:
        needed, there, where = need.host, hardware.host_memory, "the host"
    elif hardware.accelerated:
        remedy = f"devices_per_cell spreads a network over several. {remedy}"
    raise Refusal(
        f"{what} with {sizes.train} training examples and {sizes.steps} steps needs an estimated "
        f"{gigabytes(needed)} of memory, and {gigabytes(there)} is available on {where}. {remedy}"
    )
