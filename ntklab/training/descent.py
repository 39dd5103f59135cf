"""Networks in training, each beside its twins: several seeds of one width, in step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jaxtyping import Float, Int

from ntklab.families.network import Params, sharding_of, trained_part
from ntklab.kernels.compiling import brief_jit, quick_jit
from ntklab.kernels.empirical import most_rows
from ntklab.kernels.precision import current_device, float64
from ntklab.kernels.regression import top_eigenvalue
from ntklab.training import engines, loop, measure, twins
from ntklab.training.autodiff import Autodiff, Linearized, Start
from ntklab.training.clock import CAPACITY, Clock, Segment
from ntklab.training.limit import Curvature
from ntklab.training.loop import Change, Learner, Rates, Recipe, State
from ntklab.training.measure import Look
from ntklab.training.setup import Setup, limit_twin, linear_twin_space

SEGMENT_FLOPS = {"cpu": 3e11}  # a few seconds of work, so that progress and signals are prompt
LONG_RUN = 3e8  # numbers that a network's steps rewrite in all


@brief_jit()
def _folded(numbers: Int[np.ndarray, " n"]) -> Array:
    first = jax.random.key(numbers[0])
    return lax.scan(lambda key, n: (jax.random.fold_in(key, n), None), first, numbers[1:])[0]


def cell_key(base_seed: int, *coordinates: int) -> Array:
    """A key that depends on a cell's coordinates, and not on which other cells there are."""
    return _folded(np.array([base_seed, *coordinates], np.uint32))


def mesh_of(count: int) -> Mesh | None:
    """So many devices of the current kind, over which a network is spread; None for one."""
    devices = jax.local_devices(backend=current_device().platform)[:count]
    return Mesh(np.array(devices), ("width",)) if count > 1 else None


@dataclass
class Runner:
    """A learner, with its state."""

    learner: Learner
    recipe: Recipe
    rates: Rates
    y: Float[Array, "P C"]
    state: State
    values: Any = None
    """A twin's, at every point."""
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    is_long: bool = False
    """Whether its steps repay the compiler's best effort."""

    def advance(self, segment: Segment) -> Float[Array, "seeds capacity"]:
        """Start on a segment, and return its losses without waiting for them."""
        program = loop.advance.at["most"] if self.is_long else loop.advance
        with self.precision():
            self.state, losses, self.values = program(
                self.recipe, self.learner, self.y, self.rates, self.state, segment
            )
        return losses


class Descent:
    """The model α (f(x; w) - f(x; w₀)) of each seed. Build it and use it under `numerics`.

    Args:
        setup: What trains, and how.
        seeds: For each network, the numbers that seed its weights and its batches.
        start: The w₀ of each, stacked along a leading axis, in place of those drawn from `seeds`.
    """

    def __init__(self, setup: Setup, seeds: Sequence[Sequence[int]], start: Params = None) -> None:
        self.setup, self.seeds, self.step, network = setup, seeds, 0, setup.network
        self.dtype, self.mesh = np.dtype(setup.training.dtype), mesh_of(setup.devices)
        self.points = jax.device_put(setup.points.astype(self.dtype))
        if start is None:
            head = setup.points[: setup.head].astype(self.dtype)
            start = network.start([cell_key(*seed) for seed in seeds], head, self.mesh)
        self.start, at_rest = start, measure.at_rest(network, start)

        self.first = self.look(at_rest)
        output = np.asarray(self.first.output)
        self.offset = output if setup.training.center else np.zeros_like(output)
        own, scale = (
            Start(start, jax.device_put(self.offset)),
            jax.device_put(self.dtype.type(setup.scale)),
        )
        self.general = Autodiff(own, network, self.points, scale)
        self.first_values = self.model(self.first.output)
        self.first_kernel = self.head_kernel(self.first, at_rest) if setup.compared else None
        tangent = self._tangent_kernel(at_rest)
        self.first = self.first._replace(factors=[])

        self.curvatures = [self._curvature(seed, tangent, at_rest) for seed in range(len(seeds))]
        self.step_sizes = np.array(list(map(setup.step_size, self.curvatures)))
        engine = engines.pick(
            self.general, setup.training, setup.recipe, setup.batch, bool(self.mesh)
        )
        self.runners = {"network": self._in_weight_space(engine, at_rest)}
        if setup.compared:
            self.runners["linear"] = self._linear_twin(tangent)
            if not isinstance(
                limit_twin(network, setup.training, setup.examples, len(setup.points)), str
            ):
                self.runners["limit"] = self._limit_twin()

    @property
    def change(self) -> Change:
        """w - w₀ of the networks."""
        return self.runners["network"].state.change

    def model(self, output: Float[Any, "seeds N C"]) -> Float[np.ndarray, "seeds N C"]:
        """The model's values, from those of f."""
        return self.setup.scale * (np.asarray(output, np.float64) - self.offset)

    @cached_property
    def _factor_rows(self) -> int:
        """At how many points `look` takes factors. Where they are cheap it takes them all, and the
        linear twin needs no program of its own."""
        setup, points = self.setup, len(self.setup.points)
        most = most_rows(setup.network.factor_shapes(False), False) // len(self.seeds)
        if not setup.compared or setup.head > most:
            return 0
        return (
            points if points <= min(most, 256) and setup.network.layout.outputs == 1 else setup.head
        )

    def look(self, change: Change) -> Look:
        """Measure the networks at this change. The result stays on the device."""
        rows = self.setup.head * self.setup.compared
        taken = measure.look(
            self.setup.network, self.start, change, self.points, rows, self._factor_rows
        )
        return jax.block_until_ready(taken)  # before the loop takes its memory

    def kernel(
        self, change: Change, rows: int, columns: int, full: bool = False
    ) -> Float[np.ndarray, "seeds rows K columns K"]:
        """The empirical NTK between the first points."""
        x = self.setup.points[:rows].astype(self.dtype)
        return measure.kernel_in_blocks(self.setup.network, self.start, change, x, columns, full)

    def head_kernel(self, now: Look, change: Change) -> Float[np.ndarray, "seeds rows rows"]:
        """The kernel on which the drift is measured."""
        head, outputs = self.setup.head, self.setup.network.layout.outputs
        if now.factors:
            return measure.kernel_from(now.factors, head, head, outputs)
        return self.kernel(change, head, head)[:, :, 0, :, 0]

    def _tangent_kernel(self, at_rest: Change) -> Float[np.ndarray, "seeds N K P K"] | None:
        """The linear twin's kernel, if that twin runs in function space."""
        setup, sizes = self.setup, (len(self.setup.points), self.setup.examples)
        if (
            not setup.compared
            or linear_twin_space(setup.network, setup.training, *sizes[::-1]) == "weight"
        ):
            return None
        if self._factor_rows == sizes[0]:
            return measure.kernel_from(self.first.factors, *sizes, 1)[:, :, None, :, None]
        return self.kernel(at_rest, *sizes, full=True)

    def _curvature(
        self, seed: int, tangent: np.ndarray | None, at_rest: Change
    ) -> Curvature | None:
        """Of the analytic kernel, or else of this seed's own. None if costly and not needed."""
        setup, training, limit = self.setup, self.setup.training, self.setup.limit
        is_at_hand = limit.is_formed if limit else tangent is not None
        if not training.is_sgd or (training.learning_rate and not is_at_hand):
            return None
        if limit:
            is_rough = setup.batch < setup.examples and not training.relative_rate
            return limit.rough_curvature if is_rough else limit.curvature
        shape = setup.task.y.shape

        def times(v: np.ndarray) -> np.ndarray:
            if tangent is not None:
                return np.ravel(tangent[seed, : setup.examples].reshape(-1, v.size) @ v)
            return np.ravel(
                measure.kernel_times(
                    self.general, at_rest, seed, v.reshape(shape).astype(self.dtype)
                )
            ).astype(float)

        if (head := self.first_kernel) is None:
            head = self.kernel(at_rest, setup.head, setup.head)[:, :, 0, :, 0]
        tolerance = 1e-12 if tangent is not None else float(np.finfo(self.dtype).eps) ** 0.5
        top = top_eigenvalue(times, setup.task.y.size, tolerance)
        return Curvature(top, head[seed].diagonal().max())

    def _runner(
        self, learner: Learner, recipe: Recipe, change: Change, gradient: float, dtype: Any
    ) -> Runner:
        setup, mesh = self.setup, self.mesh if isinstance(learner, Autodiff) else None
        numbers = self.step_sizes, [setup.training.momentum], [setup.decay], [gradient]
        rates, y = jax.device_put(
            (Rates(*(np.asarray(n, dtype) for n in numbers)), setup.task.y.astype(dtype))
        )
        at_rest = partial(loop.optimizer_at_rest, recipe)
        memory = jax.eval_shape(at_rest, learner, rates, change)
        if jax.tree.leaves(memory):  # plain SGD has none, and need not compile a program for it
            shardings = mesh and jax.tree.map(lambda a: sharding_of(a.shape[1:], mesh), memory)
            compiled = quick_jit(loop.optimizer_at_rest, static_argnums=0, out_shardings=shardings)
            memory = compiled(recipe, learner, rates, change)
        return Runner(learner, recipe, rates, y, State(change, memory), self.first_values)

    def _in_weight_space(self, learner: Autodiff, change: Change) -> Runner:
        setup, layout = self.setup, self.setup.network.layout
        runner = self._runner(learner, setup.recipe, change, setup.gradient_factor, self.dtype)
        rewritten = layout.count(trained_only=True) / (getattr(learner, "hold", 0) or 1)
        numbers = setup.training.steps * (rewritten + setup.batch * layout.activations)
        return replace(runner, is_long=numbers > LONG_RUN)

    def _in_function_space(self, learner: Learner, change: Change) -> Runner:
        with float64():
            learner, change = jax.device_put((learner, change), current_device())
            runner = self._runner(learner, self.setup.recipe, change, 1.0, np.float64)
        return replace(runner, precision=float64, is_long=isinstance(learner, twins.Streamed))

    def _linear_twin(self, tangent: Float[np.ndarray, "seeds N K P K"] | None) -> Runner:
        if tangent is not None:
            return self._formed(tangent)
        own = Start(self.start, jax.device_put(self.offset - np.asarray(self.first.output)))
        learner = Linearized(own, self.setup.network, self.points, self.general.scale)
        return self._in_weight_space(learner, measure.at_rest(self.setup.network, self.start))

    def _formed(self, kernel: Float[np.ndarray, "#seeds N K P K"]) -> Runner:
        coefficients = np.zeros((len(self.seeds), *self.setup.task.y.shape))
        return self._in_function_space(twins.Formed.of(kernel, self.first_values), coefficients)

    def _limit_twin(self) -> Runner:
        setup, limit, seeds = self.setup, self.setup.limit, len(self.seeds)
        assert limit is not None
        if setup.training.shrinks:
            moving = trained_part(setup.network.layout, self.start)
            shrunk = (jax.tree.map(lambda w, c=c: float(c - 1) * w, moving) for c in twins.NODES)
            values = np.stack([self.model(self.look(change).output) for change in shrunk], axis=2)
            change = np.zeros((seeds, len(twins.NODES), *setup.task.y.shape)), np.zeros(seeds)
            return self._in_function_space(twins.Shrinking(values, limit.shrinking), change)  # type: ignore[arg-type]
        if limit.is_formed:
            return self._formed(limit.matrix[None, :, None, :, None])
        learner = twins.Streamed(self.first_values, limit.blocks)  # type: ignore[arg-type]
        return self._in_function_space(learner, np.zeros(self.first_values.shape))

    def run(self) -> Iterator[Float[np.ndarray, "seeds step"]]:
        """Train on from `step`. After each segment, yield the loss of each of its batches."""
        setup, layout = self.setup, self.setup.network.layout
        flops = layout.step_flops(setup.batch) * sum(
            isinstance(r.learner, Autodiff) for r in self.runners.values()
        )
        if any(isinstance(runner.learner, twins.Streamed) for runner in self.runners.values()):
            flops += setup.batch * (4 * setup.points.size + 1000 * len(setup.points))
        longest = int(
            SEGMENT_FLOPS.get(current_device().platform, 3e13) / (len(self.seeds) * flops + 1)
        )
        unit = getattr(self.runners["network"].learner, "hold", 0) or 1
        longest = min(max(longest // unit, 1), CAPACITY // unit) * unit
        for segment in Clock(setup.training, setup.examples, self.seeds, longest).segments(
            self.step
        ):
            losses = jax.block_until_ready(
                [runner.advance(segment) for runner in self.runners.values()]
            )
            self.step += segment.steps
            yield np.asarray(losses[0])[:, : segment.steps].astype(np.float64)

    def end(self) -> None:
        """Free all but w₀. A measurement at w₀ takes as much memory as w - w₀ did."""
        self.runners.clear()

    def saved(self, seed: int) -> dict[str, np.ndarray]:
        """One seed's state, twins and optimizers included, as plain arrays."""
        states = {name: runner.state for name, runner in self.runners.items()}
        return {
            f"{name} {index}": np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)[
                seed
            ]
            for name, state in states.items()
            for index, leaf in enumerate(jax.tree.leaves(state))
        }

    def restore(self, step: int, saved: Sequence[dict[str, np.ndarray]]) -> None:
        """Go on from what `saved` gave for each seed at this step."""
        self.step = step
        for name, runner in self.runners.items():
            leaves, structure = jax.tree.flatten(runner.state)
            with runner.precision():
                for index, leaf in enumerate(leaves):
                    array: Any = np.stack([arrays[f"{name} {index}"] for arrays in saved])
                    array = jax.random.wrap_key_data(array) if _is_key(leaf) else array
                    leaves[index] = jax.device_put(array, leaf.sharding if leaf.committed else None)
            runner.state = jax.tree.unflatten(structure, leaves)


def _is_key(leaf: Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
