"""What a `Watch` measures: a user's function on fixed examples, at any weights that it is shown.

A `Watch` is called from the user's training loop, and compares the weights, the NTK and the outputs
with those at the initial weights w₀. P counts the examples, and C the outputs of each.

In a model rescaled to muP, SGD multiplies the rate of each array w by some g², where g is the
array's *gain*. The kernel and the sharpness are then taken in u = w / g, where SGD has one rate.
"""

import math
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Bool, Float

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.analysis.width_law import widened_for_few
from ntklab.autodiff import products, room, trials
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.function import DIRECTIONS, MOST_EXACT_OUTPUTS, Function, Weights, trained_part
from ntklab.autodiff.gains import gains_in
from ntklab.autodiff.jax_tools import is_key, scaled_by
from ntklab.autodiff.kernel import kernel_on
from ntklab.autodiff.linearity import Expansion, difference, root_of_ratio
from ntklab.autodiff.traced import TracedFunction
from ntklab.config.descriptions.losses import Loss
from ntklab.data.task import Task
from ntklab.networks.adapters import vetting
from ntklab.networks.as_function import Kept
from ntklab.networks.network import NetworkSpec
from ntklab.training.objective import Costs, NeededOutputs, Objective, check_users_loss
from ntklab.training.probes import weight_changes

ROUNDING_SHARE = 1e-4  # a thousand roundings in float32 change an entry by at most this share


@brief_jit()
def _sizes(arrays: list[Array], start: list[Array]) -> Float[Array, "3 array"]:
    """|w - w₀|², |w₀|² and the largest |w - w₀| / |w₀| of an entry, for each array.

    A key counts as 0, and so does an infinite w₀.
    """

    def of_array(w: Array, w0: Array) -> list[Array]:
        if is_key(w):
            return [jnp.zeros(())] * 3
        w, w0 = (a.astype(jnp.promote_types(a.dtype, jnp.float32)) for a in (w, w0))
        change, first = abs(difference(w, w0)), abs(w0)
        share = jnp.max(change / first, where=change > 0, initial=0)
        return [jnp.sum(change**2), jnp.sum(first**2, where=~jnp.isinf(w0)), share]

    return jnp.array(list(map(of_array, arrays, start))).T


def _moved(
    squares: Float[np.ndarray, " array"], shares: Float[np.ndarray, " array"], start: list[Array]
) -> Bool[np.ndarray, " array"]:
    """Which arrays have moved, given each one's |w - w₀|² and largest relative change of an entry.

    Averaging the weights, as in an EMA or a schedule-free optimizer, adds rounding error to frozen
    arrays. A real step would change a matrix's near-zero entries by a large share, so a matrix with
    only faint changes (up to ROUNDING_SHARE) is a sign of rounding. Then all faintly changed arrays
    count as unmoved, provided that their total change is small beside that of the others.
    """
    is_faint = (squares > 0) & (shares <= ROUNDING_SHARE)
    has_matrix = any(array.ndim > 1 for array in compress(start, is_faint))
    is_rounded = has_matrix and squares[is_faint].sum() < 1e-4 * squares.sum()
    return (squares != 0) & ~(is_faint & is_rounded)  # type: ignore[no-any-return]


@brief_jit()
def _change(function: Function, arrays: list[Array], start: list[Array]) -> Weights:
    """w - w₀ of the trained arrays."""
    return jax.tree.map(difference, *(trained_part(function.layout, w) for w in (arrays, start)))


def _standard_error(without_each: Float[np.ndarray, " P"]) -> float:
    """The jackknife's error of a number, from its values with each example left out in turn.

    It is infinite if one example alone decides the number.
    """
    count = len(without_each)
    if count == 1 or not np.isfinite(without_each).all():
        return np.inf
    return float(widened_for_few(np.sqrt((count - 1) * without_each.var()), count))


def _without_each(squares: Float[np.ndarray, "P ..."]) -> Float[np.ndarray, " P"]:
    """The sum of a vector, or of a symmetric matrix, without each example's entries in turn."""
    own = squares if squares.ndim == 1 else 2 * squares.sum(axis=1) - squares.diagonal()
    return np.maximum(squares.sum() - own, 0)


def _share(name: str, part: np.ndarray, whole: np.ndarray) -> dict[str, float]:
    """√(Σ part / Σ whole) under this `name`, with its standard error over the examples."""
    error = _standard_error(root_of_ratio(_without_each(part), _without_each(whole)))
    return {name: float(root_of_ratio(part.sum(), whole.sum())), f"{name}_se": error}


class WatchMeasurement(NamedTuple):
    """What was measured at one set of parameters.

    Attributes:
        numbers: The variables that every watch has, by name.
        values: The outputs on the examples.
        kernel: The kernel on them.
        is_finite: Whether every weight, output and gradient is.
        has_moved: Whether any array differs from the initial one.
        new_state: The paths of the arrays that have changed and are not differentiated.
    """

    numbers: dict[str, Any]
    values: Float[np.ndarray, "P C"]
    kernel: Float[np.ndarray, "P P"]
    is_finite: bool
    has_moved: bool
    new_state: list[str]


class Labels:
    """The labels of the watched examples, with the loss on them.

    Args:
        y: The labels, which keep their type and shape, as in a `Task` with `as_is`.
        loss: The loss.
        shape: The shape of the function's outputs on the examples.
    """

    def __init__(self, y: Any, loss: Loss, shape: tuple[int, ...]) -> None:
        y, shape, classes = np.array(checks.unmasked("y", y)), (*shape, 1)[: max(len(shape), 2)], ()
        if y.dtype.kind in "iub" and shape[-1] == 1:  # one logit, and not one for each class
            y = y.astype(float)
        elif y.dtype.kind in "iu" and y.ndim < len(shape) and y.max() < shape[-1]:
            classes = tuple(map(str, range(shape[-1])))  # type: ignore[assignment]
        numbers = np.arange(shape[0])  # for the inputs, which need have no row for each example
        self.task = task = Task(numbers, y, numbers, y, classes, as_is=True)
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
    """A function with its initial weights w₀ and its examples. Use it inside `given.numerics()`.

    Args:
        given: The function, with copies of w₀ and of the examples.
        follows_moves: Whether the arrays that are differentiated are those that have moved, and not
            those that the function names. While none has moved, they are all its weights.
        directions: Estimate the kernel from so many random projections of the outputs. By default
            it is exact up to MOST_EXACT_OUTPUTS outputs, and uses DIRECTIONS projections beyond.

    Attributes:
        function: The function, with the arrays that were differentiated in the last measurement.
        first: The outputs at w₀.
        squared_start: |w₀|² of each layer.
        may_train: For each array, whether it is differentiated once it has moved.
    """

    def __init__(self, given: Kept, follows_moves: bool, directions: int | None) -> None:
        function, self.start, self.x, _ = given
        has_many = function.layout.outputs > MOST_EXACT_OUTPUTS
        self.function = replace(function, directions=directions or DIRECTIONS * has_many)
        self.may_train = np.array(function.tree.is_weight) & follows_moves
        self._first_kernel = np.empty((0, 0))
        trials.check_keeps_its_weights(function, self.start, self.x)
        self._gains = gains_in(function.forward.jaxpr, len(self.start))
        room.check_kernel_fits(len(function.output), len(function.output), 1)
        first = products.outputs(function, self.start, None, self.x)
        # Arrays that have no fixed place get the one where f computes, which may be a mesh.
        mesh = getattr(first.sharding, "mesh", None)
        place = NamedSharding(mesh, PartitionSpec()) if mesh else first.sharding
        self.start = [a if a.committed else jax.device_put(a, place) for a in self.start]
        (self.first,) = np.asarray(first, float)
        u = np.random.default_rng(0).standard_normal(self.first.shape).astype(function.dtype)
        largest = products.largest_gradient(function, self.start, None, self.x, u)
        if not (0 < largest < np.inf and np.isfinite(self.first).all()):
            raise Refusal(
                "the kernel of f at the initial weights is zero or not finite, so there is nothing "
                "to compare with; watch weights that the outputs depend on"
            )
        self.squared_start = self._by_layer(np.asarray(_sizes(self.start, self.start))[1])

    def _by_layer(self, squares: Float[np.ndarray, " array"]) -> Float[np.ndarray, " layer"]:
        """Sum a number for each array over the arrays of each layer."""
        layers = [-1 if leaf.layer is None else leaf.layer for leaf in self.function.layout.leaves]
        return np.bincount(np.add(layers, 1), squares)[1:]

    def arrays_of(self, params: Any) -> list[Array]:
        """The arrays of these parameters, with the types and the places of the initial ones."""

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
            return jax.device_put(array, first.sharding)  # type: ignore[no-any-return]

        tree = self.function.tree
        return list(map(like, tree.arrays_like(params, self.start), self.start, tree.paths))

    def _differentiate(self, trained: tuple[bool, ...]) -> None:
        """Compare the kernel and the linearization in these arrays from now on."""
        self.function = self._by_rates = replace(self.function, trained=trained)
        if self._gains:
            self._by_rates = replace(self.function, gains=self._gains)
        if not self.function.is_coupled:
            room.check_example_fits(self._by_rates.backward, full=False)
        self._linearization = Expansion(self.function, self.start, self.x)
        self._first_kernel = self._kernel(self.start)

    def _in_gains(self, arrays: list[Array]) -> tuple[TracedFunction, list[Array]]:
        """The function in u = w / g, and u. Its kernel weights each array by its rate."""
        pairs = zip(arrays, self._gains, strict=False)
        return self._by_rates, [scaled_by(w, 1 / gain) for w, gain in pairs] or arrays

    def _kernel(self, arrays: list[Array]) -> Float[np.ndarray, "P P"]:
        """The kernel on the examples, averaged over the outputs."""
        return kernel_on(*self._in_gains(arrays), None, self.x, dtype=None)[0]

    def measure(self, arrays: list[Array]) -> WatchMeasurement:
        """Compare the function at these parameters with that at the initial ones."""
        squares, _, shares = np.asarray(_sizes(arrays, self.start), float)
        moved, trained = _moved(squares, shares, self.start), self.function.trained
        if (moved & self.may_train).any():
            trained = tuple((moved & self.may_train).tolist())
        if trained != self.function.trained or not self._first_kernel.size:
            self._differentiate(trained)
        change = _change(self.function, arrays, self.start)
        (values,), ((missed,), (whole,)) = self._linearization.against(change, arrays)
        kernel, first = self._kernel(arrays), self._first_kernel
        numbers = {
            **_share("kernel_drift", (kernel - first) ** 2, first**2),
            **_share("linearization_error", missed, whole),
            "output_change": np.linalg.norm(values - self._linearization.first[0])
            / len(values) ** 0.5,
            **weight_changes(self._by_layer(squares), self.squared_start, is_fine_tuning=True),
        }
        is_finite = all(np.isfinite(each).all() for each in (squares, values, kernel))
        new_state = list(compress(self.function.tree.paths, moved & np.logical_not(trained)))
        return WatchMeasurement(numbers, values, kernel, is_finite, bool(moved.any()), new_state)

    def sharpness(self, arrays: list[Array], labels: Labels) -> float:
        """The top eigenvalue of the Hessian of the cost, which sums over the examples."""
        y = labels.y.astype(self.function.dtype)
        costs = Costs(y, np.zeros_like(y), 1.0, labels.objective)
        return products.sharpness(*self._in_gains(arrays), None, None, self.x, costs, len(y))
