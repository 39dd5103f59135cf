"""What a `Watch` measures: a user's function on fixed examples, at any weights that it is shown."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from ntklab import checks
from ntklab.autodiff import room
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import has_own_backward_pass, linearized
from ntklab.autodiff.jax_tools import is_key, replaced
from ntklab.autodiff.linearity import difference, linearization_error, nudge, rounding_of
from ntklab.checks import Refusal
from ntklab.data.task import Task
from ntklab.families import vetting
from ntklab.families.flat import FlatFunction
from ntklab.families.function import DIRECTIONS, MOST_EXACT_OUTPUTS
from ntklab.families.network import NetworkSpec
from ntklab.families.public_kernel import compiled_kernel
from ntklab.families.public_products import Jacobian, own_copy
from ntklab.kernels.regression import top_eigenvalue
from ntklab.model.losses import Loss
from ntklab.training.measure import relative_distance
from ntklab.training.objective import NeededOutputs, Objective, check_users_loss
from ntklab.training.probes import weight_changes


def _squares(array: Array) -> Array:
    values = jax.random.key_data(array) if is_key(array) else array
    return jnp.sum(values.astype(jnp.promote_types(values.dtype, jnp.float32)) ** 2)


def _minus(array: Array, first: Array) -> Array:
    return array != first if array.dtype == bool else difference(array, first)


class Reading(NamedTuple):
    """What was measured at one set of parameters.

    Attributes:
        numbers: The variables that every watch has, by name.
        values: The outputs on the examples.
        kernel: The kernel on them.
        has_diverged: Whether any weight, output or gradient is not finite.
        has_new_state: Whether an array has changed that is not differentiated.
    """

    numbers: dict[str, Any]
    values: Float[np.ndarray, "P C"]
    kernel: Float[np.ndarray, "P P"]
    has_diverged: bool
    has_new_state: bool


class Labels:
    """The labels of the watched examples, with the loss on them.

    Args:
        x: The inputs.
        y: Their labels, as in a `Task` with `as_is`.
        loss: The loss.
        shape: The shape of the function's outputs on x.
    """

    def __init__(self, x: Inputs, y: Any, loss: Loss, shape: tuple[int, ...]) -> None:
        y, shape, classes = np.array(checks.unmasked("y", y)), (*shape, 1)[: max(len(shape), 2)], ()
        if y.dtype.kind in "iub" and shape[-1] == 1:  # one logit, and not one for each class
            y = y.astype(float)
        elif y.dtype.kind in "iu" and y.ndim < len(shape) and y.max() < shape[-1]:
            classes = tuple(map(str, range(shape[-1])))  # type: ignore[assignment]
        self.task = task = Task(x, y, x, y, classes, as_is=True)
        needed = NeededOutputs.of(task.sizes, loss)
        outputs, *more = needed
        spec = NetworkSpec(1, (), outputs, None, "float32", task.form, *more)  # type: ignore[arg-type]
        vetting.check_output("f", jax.ShapeDtypeStruct(shape, "f"), len(task.y), spec)
        class_shape = task.y.shape[1:] if needed.has_class_numbers else None
        self.objective = objective = Objective(loss, needed.positions, class_shape)
        self.y = objective.encoded(task.y, math.prod(shape[1:]))
        self.are_classes = objective.are_classes(self.y)
        if loss.needs_classes and not self.are_classes:
            raise Refusal(
                "this loss needs classes; give y as class numbers of a whole type, or one-hot rows"
            )
        if loss.is_users:
            check_users_loss(objective, self.y)

    def scores(self, f: Float[np.ndarray, "P C"]) -> dict[str, float]:
        """The mean loss of these outputs, and for classes their accuracy."""
        scores = {"train_loss": self.objective.mean(f, self.y)}
        if self.are_classes:
            scores["train_accuracy"] = self.objective.accuracy(f, self.y)
        return scores


class Watched:
    """A function with its initial weights w₀ and its examples. Each program is compiled once.

    Build it and use it inside `flat.numerics()`.

    Args:
        flat: The function.
        arrays: Its initial parameters.
        x: The examples.
        directions: As for `empirical_ntk`. By default few outputs are exact, and many are not.

    Attributes:
        start: A copy of those parameters.
        first: The outputs at w₀.
        first_kernel: The kernel at w₀, averaged over the outputs.
        layers: The name of each array of weights, or of each layer of an MLP.
        squared_start: |w₀|² of each of those.
    """

    def __init__(
        self, flat: FlatFunction, arrays: list[Any], x: Any, directions: int | None
    ) -> None:
        self.flat, self.start = flat, own_copy(arrays)
        self.jacobian = jacobian = Jacobian(flat, self.start, x)
        outputs = math.prod(jacobian.output_shape[1:])
        self.directions = directions or (DIRECTIONS if outputs > MOST_EXACT_OUTPUTS else None)
        room.check_kernel_fits(jacobian.count, jacobian.count, 1)
        given = flat.by_rates().along(self.directions), self.start, jacobian.x
        self._kernel = compiled_kernel(*given, coupled=jacobian.is_coupled)
        self.layers = list(dict.fromkeys(layer for layer in flat.layers if layer is not None))

        self.first, self.level = self._first_with_rounding()
        self.first_kernel = self.kernel(self.start)
        if not 0 < np.linalg.norm(self.first_kernel) < np.inf:
            raise Refusal(
                "the kernel of f at the initial weights is zero or not finite, so there is nothing "
                "to compare with; watch weights that the outputs depend on"
            )
        self.squared_start = self.by_layer(self._differences(self.start, self.start)[2])

    def _first_with_rounding(self) -> tuple[Float[np.ndarray, "P C"], float]:
        """The outputs at w₀, and how large a difference of them rounding could account for."""
        flat, jacobian = self.flat, self.jacobian

        @jax.jit
        def nudged(weights: list[Array]) -> tuple[list[Array], list[Array]]:
            change = nudge(weights, jacobian.epsilon)
            return change, list(map(jnp.add, weights, change))

        change, weights = nudged(flat.weights_in(self.start))
        first, along = jacobian.values_and_times(self.start, change)
        now, _ = jacobian.values_and_times(replaced(self.start, flat.chosen, weights), change)
        return first, rounding_of(first, now, along, jacobian.epsilon)

    @cached_property
    def _differences(self) -> Any:
        """From (w, w₀) to: w - w₀ of the chosen weights, |w - w₀|² and |w₀|² of each array."""

        @jax.jit
        def differences(arrays: list[Array], start: list[Array]) -> Any:
            pairs = zip(arrays, start, strict=True)
            change = [jnp.zeros(()) if is_key(w) else _minus(w, w0) for w, w0 in pairs]
            finite = [w if is_key(w) else jnp.where(jnp.isinf(w), 0, w) for w in start]
            squares = (jnp.stack(list(map(_squares, each))) for each in (change, finite))
            return self.flat.weights_in(change), *squares

        return differences

    def by_layer(self, squares: Float[Any, " array"]) -> Float[np.ndarray, " layer"]:
        """Sum a number for each array over the arrays of each layer."""
        totals = dict.fromkeys([*self.layers, None], 0.0)
        for layer, square in zip(self.flat.layers, np.asarray(squares, float), strict=True):
            totals[layer] += square
        return np.array([totals[layer] for layer in self.layers])

    def arrays_of(self, params: Any) -> list[Array]:
        """The arrays of these parameters, with the types and the place of the initial ones."""

        def like(array: Any, first: Array, path: str) -> Array:
            types = {array.dtype, first.dtype}
            if len(types) > 1 and any(
                jnp.issubdtype(t, jnp.floating) and t.itemsize < 4 for t in types
            ):
                raise Refusal(
                    f"{path or 'the array'} is {array.dtype}, and was {first.dtype}, so rounding "
                    "would decide its change; make the watch from weights of the type you train"
                )
            if array.dtype != first.dtype or getattr(array, "weak_type", False):
                array = np.asarray(array).astype(first.dtype)
            return jax.device_put(array, first.sharding)

        return list(
            map(like, self.flat.arrays_of(params, self.start), self.start, self.flat.tree.paths)
        )

    def kernel(self, arrays: list[Array]) -> Float[np.ndarray, "P P"]:
        """The kernel on the examples, averaged over the outputs."""
        return np.array(self._kernel(arrays, self.jacobian.x, self.jacobian.x), float)

    def measure(self, arrays: list[Array]) -> Reading:
        """Compare the function at these parameters with that at the initial ones."""
        change, squares, _ = self._differences(arrays, self.start)
        _, at_start = self.jacobian.values_and_times(self.start, change)
        values, at_end = self.jacobian.values_and_times(arrays, change)
        kernel, moved = self.kernel(arrays), values - self.first
        numbers = {
            "kernel_drift": relative_distance(kernel, self.first_kernel),
            "linearization_error": linearization_error(moved, at_start, at_end, self.level),
            "output_change": np.sqrt(np.sum(moved**2) / len(moved)),
            **weight_changes(self.by_layer(squares), self.squared_start, is_fine_tuning=True),
        }
        is_state = np.logical_not(self.flat.chosen)
        has_diverged = not all(np.isfinite(each).all() for each in (squares, values, kernel))
        return Reading(
            numbers, values, kernel, has_diverged, bool(np.asarray(squares)[is_state].any())
        )

    @cached_property
    def _hessian_times(self) -> Any:
        def times(
            objective: Objective, arrays: list[Array], x: Inputs, y: Array, v: Array
        ) -> Array:
            weights, outputs = (
                self.flat.weights_in(arrays),
                self.flat.by_rates().of_weights(arrays, x),
            )
            counts, y = y[:, 0], y[:, 1:]

            def cost(weights: list[Array]) -> Array:
                return objective.loss.share * counts @ objective.per_example(outputs(weights), y)

            flat, unravel = ravel_pytree(weights)
            product = linearized(jax.grad(cost), weights)[1](unravel(v.astype(flat.dtype)))
            return ravel_pytree(product)[0]

        return jax.jit(times, static_argnums=0)

    @cached_property
    def _is_symmetric(self) -> bool:
        return not has_own_backward_pass(self.flat, self.start, self.jacobian.x)

    def sharpness(self, arrays: list[Array], labels: Labels) -> float:
        """The top eigenvalue of the Hessian of the cost, which sums over the examples."""
        counted = np.c_[np.ones(len(labels.y)), labels.y].astype(self.flat.dtype)

        def times(v: np.ndarray) -> np.ndarray:
            v, blocks = v.astype(self.flat.dtype), self.jacobian.blocks(counted)
            parts = (self._hessian_times(labels.objective, arrays, *block, v) for block in blocks)
            return sum(np.asarray(part, float) for part in parts)  # type: ignore[return-value]

        size = sum(array.size for array in self.flat.weights_in(arrays))
        if not np.isfinite(times(np.ones(size)).sum() ** 2):
            return np.nan
        return top_eigenvalue(times, size, 1e-4, self._is_symmetric)
