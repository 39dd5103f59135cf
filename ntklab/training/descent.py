"""Train several seeds of one width together, each network beside its twins.

A `Setup` is one network's model, width and training settings, with its data. The twins are trained
on the network's batches, and the setup says in which form:

- The linear twin is the network's linearization. It is trained in "function" space, under its
  kernel matrix, or in "weight" space if that matrix would not fit or not suffice.
- The limit twin descends under the infinite-width NTK. That kernel is a stored "matrix", or is
  "streamed" in blocks. Under a decay toward zero it is "shrinking": the initial weights then fall
  to c w₀, so the network is measured at a few values of c, and interpolated between them.

The *engine* computes the network's steps: JAX's derivatives, or a faster pass written for the MLP.
That one may hold back the updates of `held_steps` steps, and apply them at once. A network that
`has_modes` has a training mode, for dropout or batch statistics.

In shapes, P counts the training points, N these and the test points, n the points on which kernels
are compared, and C the outputs. K is C for a kernel between all outputs, and 1 for one they share.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from ntklab.autodiff import products
from ntklab.autodiff.compiling import quick_jit
from ntklab.autodiff.function import Params, trained_part
from ntklab.autodiff.jax_tools import current_device, float64
from ntklab.autodiff.kernel import kernel_on, tangent_kernel
from ntklab.autodiff.linearity import Expansion
from ntklab.networks.network import sharding_of
from ntklab.theory.lanczos import top_eigenvalue
from ntklab.training import loop, measure, twins
from ntklab.training.autodiff import Autodiff, Start
from ntklab.training.clock import CAPACITY, Clock
from ntklab.training.limit import SHRINK_FACTORS, Curvature, TaskLimit
from ntklab.training.loop import Change, Learner, Running, State
from ntklab.training.measure import NetworkMeasurement
from ntklab.training.optimizers import Hyperparameters
from ntklab.training.runner import Runner, engine_of, twin_of
from ntklab.training.seeds import STEP_KEYS, cell_key, initial_weights, mesh_of
from ntklab.training.setup import Setup
from ntklab.training.stateful import first_running

# The operations in one segment, which is one call of the compiled loop: a few seconds of work, so
# that progress and signals are prompt.
CPU_SEGMENT_FLOPS, ACCELERATOR_SEGMENT_FLOPS = 1e11, 3e13
LONG_RUN = 3e8  # training that writes more numbers than this is compiled with the most effort


class Descent:
    """The model α (f(x; w) - f(x; w₀)) of each seed, and its twins, during training.

    Build it and use it inside the context `numerics(setup.training)`.

    Args:
        setup: What trains, and how.
        seeds: For each network, the numbers that seed its weights and its batches.
        start: The w₀ of each, stacked along a leading axis, in place of those drawn from `seeds`.

    Attributes:
        step: How many steps have been taken.
        offset: What is subtracted from f at every point: `setup.subtracted` times f(x; w₀).
        first: The measurement at step 0.
        first_values: The model's values at every point, at step 0.
        first_kernel: The empirical NTK on the compared examples at step 0, if it is followed.
        autodiff: The network with JAX's own derivatives, whichever engine trains it.
        curvatures: For each seed, the `Curvature` of the kernel that sets its rate, or None.
        learning_rates: For each seed, its learning rate η.
        runners: The "network", and the "linear" and the "limit" twin if there are any.
    """

    def __init__(self, setup: Setup, seeds: Sequence[Sequence[int]], start: Params = None) -> None:
        self.setup, self.seeds, self.step = setup, seeds, 0
        self.dtype = np.dtype(setup.training.dtype)
        self.points = jax.device_put(setup.first_points(setup.point_count))
        self.start = initial_weights(setup, seeds) if start is None else start
        zero = measure.zero_change(setup.network, self.start)

        self.first = self.measure(zero)
        output = np.asarray(self.first.output)
        self.offset = output * setup.subtracted if setup.subtracted else np.zeros_like(output)
        self.first_values = self.model(output)
        self.first_kernel = self.compared_kernel(self.first, zero) if setup.is_compared else None
        tangent = self._tangent_kernel(zero) if setup.linear_twin == "function" else None
        self.first = self.first._replace(factors=[])  # they are large, and are needed no more

        scale = jax.device_put(self.dtype.type(setup.scale))
        per_seed = Start(self.start, jax.device_put(self.offset))
        self.autodiff = Autodiff(per_seed, setup.network, self.points, scale)
        self.curvatures = [self._curvature(seed, tangent, zero) for seed in range(len(seeds))]
        self.learning_rates = np.array(list(map(setup.learning_rate_for, self.curvatures)))

        engine = engine_of(setup, per_seed, setup.network, self.points, scale)
        self.runners = {"network": self._in_weight_space(engine, zero, setup.held_steps)}
        if setup.linear_twin:
            self.runners["linear"] = self._linear_twin(tangent)
        if setup.limit_twin and setup.limit:
            self.runners["limit"] = self._limit_twin(setup.limit)

    @property
    def change(self) -> Change:
        """w - w₀ of the networks."""
        return self.runners["network"].state.change

    @property
    def running(self) -> Running:
        """The networks' running statistics, and what else changes besides their weights."""
        return self.runners["network"].state.running

    def model(self, output: Float[Any, "seeds N C"]) -> Float[np.ndarray, "seeds N C"]:
        """The model's values, α (f - offset), from those of f."""
        return self.setup.scale * (np.asarray(output, np.float64) - self.offset)

    def measure(self, change: Change) -> NetworkMeasurement:
        """Measure the networks at w₀ + change. The result stays on the device."""
        network = self.setup.network
        rows, factor_rows = self.setup.measured_rows(len(self.seeds))
        result = measure.measure(network, self.start, change, self.points, rows, factor_rows)
        return jax.block_until_ready(result)  # before the training loop takes its memory

    def kernel(self, change: Change, count: int) -> Float[np.ndarray, "seeds count count"]:
        """The empirical NTK on the first `count` points, averaged over the outputs."""
        return kernel_on(self.setup.network, self.start, change, self.setup.first_points(count))

    def compared_kernel(
        self, now: NetworkMeasurement, change: Change
    ) -> Float[np.ndarray, "seeds n n"]:
        """The kernel on which the drift ‖K - K₀‖ / ‖K₀‖ is measured.

        It is built from `now.factors`, the gradients in factored form, if those were measured.
        """
        count = self.setup.compared_count
        if now.factors:
            return measure.kernel_from(now.factors, count, count, self.setup.outputs)
        return self.kernel(change, count)

    @cached_property
    def linearization(self) -> Expansion:
        """The networks' expansion at w₀, on the examples at which the drift is measured."""
        x = self.setup.first_points(self.setup.compared_count)
        return Expansion(self.setup.network, self.start, x)

    def _tangent_kernel(self, zero: Change) -> Float[np.ndarray, "seeds N K P K"]:
        """The linear twin's kernel: the full initial NTK, from every point to the training set."""
        setup, sizes = self.setup, (self.setup.point_count, self.setup.examples)
        _, factor_rows = setup.measured_rows(len(self.seeds))
        if factor_rows == setup.point_count:  # the first measurement has every point's gradients
            return measure.kernel_from(self.first.factors, *sizes, outputs=1)[:, :, None, :, None]
        tangent = tangent_kernel(setup.network, self.start, zero, full=True)
        return tangent.matrix(*map(setup.first_points, sizes))

    def _curvature(self, seed: int, tangent: np.ndarray | None, zero: Change) -> Curvature | None:
        """The curvature of the analytic kernel, or else of this seed's own initial kernel.

        A curvature is a kernel's top eigenvalue and its largest diagonal entry. It is None for
        optimizers other than sgd, and if the user gave the learning rate and the curvature would
        be costly to compute. `tangent` is the linear twin's kernel, if that has been formed.
        """
        setup, training, limit = self.setup, self.setup.training, self.setup.limit
        is_cheap = setup.stores_limit and training.compare if limit else tangent is not None
        if not training.is_sgd or (training.learning_rate and not is_cheap):
            return None
        if limit:
            may_be_rough = setup.batch < setup.examples and not training.relative_rate
            return limit.rough_curvature if may_be_rough else limit.curvature

        def matvec(v: np.ndarray) -> np.ndarray:
            if tangent is not None:
                return np.ravel(tangent[seed, : setup.examples].reshape(-1, v.size) @ v)
            v = v.reshape(setup.y.shape).astype(self.dtype)
            product = products.kernel_times(setup.network, self.start, seed, x, v)
            return np.ravel(product).astype(float)

        x = setup.first_points(setup.examples)
        if (compared := self.first_kernel) is None:
            compared = self.kernel(zero, setup.compared_count)
        tolerance = 1e-12 if tangent is not None else float(np.finfo(self.dtype).eps) ** 0.5
        top = top_eigenvalue(matvec, setup.y.size, tolerance)
        # The second number is the largest kernel of an example with itself. A sequence has an
        # output at each position, whose gradients may add up, so it counts that many times.
        return Curvature(top, compared[seed].diagonal().max() * np.prod(setup.objective.positions))

    def _runner(
        self, learner: Learner, change: Change, cost_factor: float, dtype: Any, mesh: Mesh | None
    ) -> Runner:
        """A learner with its optimizer's state at step 0. `cost_factor` multiplies its cost."""
        setup, rule = self.setup, self.setup.update_rule
        hyper = Hyperparameters(
            learning_rate=np.asarray(self.learning_rates, dtype),
            momentum=np.asarray([setup.training.momentum], dtype),
            decay=np.asarray([setup.decay], dtype),
            gradient=np.asarray([cost_factor], dtype),
        )
        hyper = jax.device_put(hyper)
        state = jax.eval_shape(partial(loop.initial_optimizer_state, rule), learner, hyper, change)
        if jax.tree.leaves(state):  # plain SGD has no state, and need not compile a program for it
            shardings = mesh and jax.tree.map(lambda a: sharding_of(a.shape[1:], mesh), state)
            initial = loop.initial_optimizer_state
            make = quick_jit(initial, static_argnums=0, out_shardings=shardings)
            state = make(rule, learner, hyper, change)
        y = jax.device_put(setup.y.astype(dtype))
        return Runner(learner, rule, hyper, y, State(change, state), self.first_values)

    def _in_weight_space(self, learner: Autodiff, change: Change, held_steps: int = 0) -> Runner:
        """The runner of a network or a linear twin whose `change` is w - w₀."""
        setup, layout, mesh = self.setup, self.setup.network.layout, mesh_of(self.setup.devices)
        runner = self._runner(learner, change, setup.gradient_factor, self.dtype, mesh)
        if setup.network.has_modes:
            running = first_running(learner, [cell_key(*seed, STEP_KEYS) for seed in self.seeds])
            runner.state = runner.state._replace(running=running)
        weights_written = layout.count(trained_only=True) / (held_steps or 1)
        written = setup.training.steps * (weights_written + setup.batch * layout.activations)
        return replace(runner, is_long=written > LONG_RUN)

    def _in_function_space(self, learner: Learner, change: Change, is_long: bool = False) -> Runner:
        """The runner of a twin under a given kernel, in float64 and on one device."""
        with float64():
            learner, change = jax.device_put((learner, change), current_device())
            runner = self._runner(learner, change, cost_factor=1.0, dtype=np.float64, mesh=None)
        return replace(runner, precision=float64, is_long=is_long)

    def _matrix_twin(self, kernel: Float[np.ndarray, "#seeds N K P K"]) -> Runner:
        coefficients = np.zeros((len(self.seeds), *self.setup.y.shape))
        return self._in_function_space(twins.MatrixTwin.of(kernel, self.first_values), coefficients)

    def _linear_twin(self, tangent: Float[np.ndarray, "seeds N K P K"] | None) -> Runner:
        if tangent is not None:
            return self._matrix_twin(tangent)
        # This learner computes only ∇f · (w - w₀), so f(x; w₀) goes into its offset.
        start = Start(self.start, jax.device_put(self.offset - np.asarray(self.first.output)))
        learner = twin_of(self.setup, start, self.setup.network, self.points, self.autodiff.scale)
        return self._in_weight_space(learner, measure.zero_change(self.setup.network, self.start))

    def _limit_twin(self, limit: TaskLimit) -> Runner:
        setup, seeds = self.setup, len(self.seeds)
        if setup.limit_twin == "matrix":
            return self._matrix_twin(limit.matrix[None, :, None, :, None])
        if setup.limit_twin == "streamed":
            learner = twins.StreamedTwin(self.first_values, limit.streamed)  # type: ignore[arg-type]
            return self._in_function_space(learner, np.zeros(self.first_values.shape), is_long=True)
        # A shrinking twin needs the model's values at c w₀, which is a change of (c - 1) w₀.
        moving = trained_part(setup.network.layout, self.start)
        shifts = [float(factor - 1) for factor in SHRINK_FACTORS]
        changes = (jax.tree.map(partial(operator.mul, shift), moving) for shift in shifts)
        values = np.stack([self.model(self.measure(change).output) for change in changes], axis=2)
        coefficients = np.zeros((seeds, len(SHRINK_FACTORS), *setup.y.shape))
        zero = coefficients, np.zeros(seeds)  # the second part is c - 1
        return self._in_function_space(twins.ShrinkingTwin(values, limit.shrinking), zero)  # type: ignore[arg-type]

    def _longest_segment(self) -> int:
        """The most steps in one call of the compiled loop: a multiple of any `setup.held_steps`."""
        setup, unit = self.setup, self.setup.held_steps or 1
        networks = 2 if setup.linear_twin == "weight" else 1
        flops = networks * setup.network.layout.step_flops(setup.batch)
        if setup.limit_twin == "streamed":  # each step computes the kernel's columns for its batch
            flops += setup.batch * (4 * setup.points.size + 1000 * setup.point_count)
        is_cpu = current_device().platform == "cpu"
        budget = CPU_SEGMENT_FLOPS if is_cpu else ACCELERATOR_SEGMENT_FLOPS
        steps = int(budget / (len(self.seeds) * flops + 1))
        return min(max(steps // unit, 1), CAPACITY // unit) * unit

    def run(self) -> Iterator[Float[np.ndarray, "seeds step"]]:
        """Train on from `step`. After each segment, yield the loss of each of its batches."""
        clock = Clock(self.setup.training, self.setup.examples, self.seeds, self._longest_segment())
        for segment in clock.segments(self.step):
            losses = [runner.advance(segment) for runner in self.runners.values()]
            network_losses, *_ = jax.block_until_ready(losses)
            self.step += segment.steps
            yield np.asarray(network_losses)[:, : segment.steps].astype(np.float64)

    def end(self) -> None:
        """Free all but w₀, to make room: a measurement at w₀ takes as much memory as w - w₀ did."""
        self.runners.clear()

    def saved(self, seed: int) -> dict[str, np.ndarray]:
        """One seed's state, twins and optimizers included, as plain arrays."""
        parts = [runner.saved(name, seed) for name, runner in self.runners.items()]
        return {name: array for part in parts for name, array in part.items()}

    def restore(self, step: int, saved: Sequence[Mapping[str, np.ndarray]]) -> None:
        """Resume at `step`, from the arrays that the method `saved` gave then for each seed."""
        self.step = step
        for name, runner in self.runners.items():
            runner.restore(name, saved)
