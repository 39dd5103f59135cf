"""Take a few steps with a model at one width, and measure what they do to each of its layers.

No labels are needed: the loss is c · f(x), for a random direction c that is the same at all widths.

`scaling.check` compares these readings across widths, to test for muP or NTK scaling. `WidthSums`
supplies the traced model and its layers. A `MeasuredLayer` is a use of a weight (its `operand`), or
a place without one, such as attention scores. Each entry of its `result` sums `terms` products, of
which the other multipliers are its `factors`.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.graph import Value
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.sites import ALL_PRODUCTS
from ntklab.networks.scaling.growth import count_of
from ntklab.networks.scaling.sums import MeasuredLayer, WidthSums

# If a readout or a gate starts at zero, the layers before it move only from the second step on.
STEPS = 3
ENTRIES = 4096  # a value's root mean square is taken over about so many of its entries


class LayerReading(NamedTuple):
    """What a trial finds at one layer. Each is a root mean square over its result's entries."""

    size: float
    """Before training."""
    change: float
    """The change over the steps, to first order, so that rounding and routing cannot decide it."""
    aligned_change: float
    """How large the change from its own update would be if all the terms of its sum had one sign.

    That is the number of terms times a term's size. Training aligns the terms, so a wide layer's
    real change is in proportion to this; but not always that of a layer with fewer units than the
    batch has positions. For attention scores it is their size if query and key were aligned.
    Without a sum it is NaN.
    """


class Scaled(NamedTuple):
    """How a model of one width is tried."""

    optimizer: optax.GradientTransformation
    """It takes a dict of the weights by their paths."""
    sizes: dict[str, float]
    """The root mean square that each of these weights starts with, in place of its own."""
    output_factor: float
    """The factor on those outputs that take one."""
    wide_output_factor: float
    """The length of c for an output that grows with the width, which a readout would give it."""


def layers_by_name(sums: WidthSums) -> dict[str, list[MeasuredLayer]]:
    """The model's layers, with all uses of a weight together; but a tied table's two apart."""
    named = defaultdict[str, list[MeasuredLayer]](list)
    first_use_is_product = dict[int, bool]()  # by the weight's index
    for layer in sums.layers:
        name, is_product = sums.name_of(layer.weight), layer.operations[0].name in ALL_PRODUCTS
        if layer.kind != "weight":
            name = f"the {layer.kind} after {name}"
        elif first_use_is_product.setdefault(layer.weight, is_product) != is_product:
            name += " in a product" if is_product else " outside its product"
        named[name].append(layer)
    return dict(named)


def _some_entries(array: Array) -> Array:
    """About ENTRIES of an array's entries, from all its rows and columns."""
    flat = jnp.ravel(array)
    stride = max(flat.size // ENTRIES, 1)
    while math.gcd(stride, flat.size) > 1:
        stride += 1
    return flat[::stride].astype(jnp.promote_types(flat.dtype, jnp.float32))


def _rms(entries: Any) -> float:
    """The root mean square, without the infinities of a mask."""
    entries = np.asarray(entries, float)
    return float(np.sqrt(np.mean(np.where(np.isinf(entries), 0, entries) ** 2)))


def _typical_update(entries: Any) -> float:
    """The size of the entries that have moved, however many have not, as in an unused expert.

    It is √(Σ u⁴ / Σ u²) of the entries u, which zeros do not change.
    """
    squares = np.asarray(entries, float) ** 2
    return float(np.sqrt(np.sum(squares**2) / np.sum(squares)))


class WidthTrial:
    """The compiled programs for one width. Call it with a seed, to get each layer's `LayerReading`.

    Args:
        sums: The model at this width, with its sums over the width.
        x: The inputs.
        scaled: How it is scaled and trained.
        compiler: Compiles the programs, while the next ones are traced.
    """

    def __init__(self, sums: WidthSums, x: Inputs, scaled: Scaled, compiler: Executor) -> None:
        self.sums, self.trace, self.scaled = sums, sums.trace, scaled
        self.x = jax.tree.map(jnp.asarray, x)  # NumPy's arrays cannot be indexed by what is traced
        self.layers = layers_by_name(sums)
        of_layers = (
            [layer.result, layer.operand, *(value for value, _ in layer.factors)]
            for layer in sums.layers
        )
        # The values of the traced graph that the readings need.
        self.wanted = list(dict.fromkeys(v for values in of_layers for v in values if v))

        def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
            """A `Future` of the function, compiled for arguments like these."""
            program = brief_jit(lambda *_: count_of(self.trace.shapes))(function)
            return compiler.submit(program.lowered(*arguments).compile)

        self._draw = compiled(self._drawn, jax.random.key(0))
        arrays, change, state = jax.eval_shape(self._drawn, jax.random.key(0))
        self._step = compiled(self._stepped, arrays, change, state, self._direction(0))
        self._measure = compiled(self._measured, arrays, change)

    def _drawn(self, key: Array) -> tuple[list[Array], dict[str, Array], Any]:
        """The model's own initial arrays, w - w₀ for each weight, and the optimizer's state.

        The last two are in float32 at least, whatever the weights are.
        """
        arrays = [jnp.asarray(array, array.dtype) for array in self.trace.init(key)]
        weights = compress(arrays, self.trace.tree.is_weight)
        zeros = (jnp.zeros(w.shape, jnp.promote_types(w.dtype, jnp.float32)) for w in weights)
        change = dict(zip(self.trace.shapes, zeros, strict=True))
        return arrays, change, self.scaled.optimizer.init(change)

    def _direction(self, seed: int) -> list[np.ndarray]:
        """c, with a part for each output, and with the factor on that output."""
        parts = []
        for place, output in enumerate(self.sums.graph.outputs):
            c = np.random.default_rng([seed, place]).standard_normal(output.shape)
            c /= np.sqrt(c.size)
            if not self.sums.has_fixed_size[place]:
                c *= self.scaled.wide_output_factor
            elif output in self.sums.at_outputs:
                c *= self.scaled.output_factor
            parts.append(c.astype(np.float32))
        return parts

    def _moved(self, arrays: list[Array], change: dict[str, Array]) -> list[Array]:
        """w₀ + change for each weight, and the model's other arrays as they are."""
        pairs = zip(self.trace.tree.paths, arrays, strict=True)
        return [(w + change[path]).astype(w.dtype) if path in change else w for path, w in pairs]

    def _stepped(
        self, arrays: list[Array], change: dict[str, Array], state: Any, direction: list[Array]
    ) -> tuple[dict[str, Array], Any]:
        """Take one step on the loss c · f(x). Return the new w - w₀, and the optimizer's state."""

        def loss(change: dict[str, Array]) -> Any:
            outputs = jax.tree.leaves(self.trace.apply(self._moved(arrays, change), self.x))
            return sum(jnp.sum(c * f) for c, f in zip(direction, outputs, strict=True))

        by_path = dict(zip(self.trace.tree.paths, arrays, strict=True))
        weights = {path: by_path[path] + change[path] for path in change}
        with jax.numpy_rank_promotion("allow"):
            update, state = self.scaled.optimizer.update(jax.grad(loss)(change), state, weights)
        return optax.apply_updates(change, update), state

    def _measured(self, arrays: list[Array], change: dict[str, Array]) -> tuple[Any, Any]:
        """Some entries of the `wanted` values at w₀ + change, and their derivatives along it."""

        def values(change: dict[str, Array]) -> list[Array]:
            given = [*self._moved(arrays, change), *jax.tree.leaves(self.x)]
            return self.sums.graph.computed(self.wanted, given, _some_entries)

        return jax.jvp(values, (change,), (change,))

    def _resized(self, path: str, array: Any) -> Any:
        """An initial array at the size that the rule gives it."""
        if (size := self.scaled.sizes.get(path)) and (own := _rms(array)):
            return (np.asarray(array) * (size / own)).astype(array.dtype)
        return array

    def __call__(self, seed: int) -> dict[str, LayerReading]:
        arrays, change, state = self._draw.result()(jax.random.key(seed))
        arrays = list(map(self._resized, self.trace.tree.paths, arrays))
        step, measure = self._step.result(), self._measure.result()
        (initial_entries, _), direction = measure(arrays, change), self._direction(seed)
        for _ in range(STEPS):
            change, state = step(arrays, change, state, direction)
        entries = initial_entries, *measure(arrays, change)
        initial, final, changes = (dict(zip(self.wanted, each, strict=True)) for each in entries)

        def reading(layer: MeasuredLayer) -> list[float]:
            """The three numbers of a `LayerReading`, for one use of a layer."""
            aligned = math.nan
            if layer.operations[0].name in (*ALL_PRODUCTS, "gather") or layer.terms > 1:
                aligned = layer.terms * _size_of_factors(layer, final)
                aligned *= _typical_update(changes[layer.operand]) if layer.operand else 1
            factor = self.scaled.output_factor if self.sums.is_at_outputs(layer) else 1
            numbers = _rms(initial[layer.result]), _rms(changes[layer.result]), aligned
            return [factor * number for number in numbers]

        with np.errstate(all="ignore"):  # a weight that has not moved gives NaN, and is left out
            return {  # each number is the root mean square over the layer's uses
                name: LayerReading(*map(_rms, np.nan_to_num(list(map(reading, uses))).T))
                for name, uses in self.layers.items()
            }


def _size_of_factors(layer: MeasuredLayer, values: dict[Value, Array]) -> float:
    """The product of the root mean squares of what multiplies a layer. A divisor has power -1."""
    return math.prod(_rms(np.asarray(values[v], float) ** power) for v, power in layer.factors)
