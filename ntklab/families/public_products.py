"""Products with the Jacobian of a user's function on fixed inputs, and the public functions
`ntk_operator` and `linearize` that are made of them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.sparse.linalg import LinearOperator

from ntklab.autodiff import inputs
from ntklab.autodiff.backward import cost_of
from ntklab.autodiff.blocks import WORKING_NUMBERS, even_block
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jacobian import linearized
from ntklab.autodiff.jax_tools import current_device, is_traced, replaced
from ntklab.autodiff.jaxprs import coarsest_epsilon
from ntklab.checks import Refusal
from ntklab.families import trials, vetting
from ntklab.families.flat import FlatFunction
from ntklab.families.public_kernel import tree_inputs
from ntklab.model.mlp import MLP


def own_copy(arrays: list[Any]) -> list[Array]:
    """Copies on the current device, which outlive any donation or change of the originals."""
    arrays = [np.asarray(a) if getattr(a, "weak_type", False) else a for a in arrays]
    return [
        jnp.copy(jax.device_put(array, current_device())).block_until_ready() for array in arrays
    ]


def _push(flat: FlatFunction, arrays: list[Array], x: Inputs, v: list[Array]) -> tuple[Any, Any]:
    values, times = linearized(flat.of_weights(arrays, x), flat.weights_in(arrays))
    return values, times(v)


def _pull(flat: FlatFunction, arrays: list[Array], x: Inputs, u: Array) -> list[Array]:
    values, times = jax.vjp(flat.of_weights(arrays, x), flat.weights_in(arrays))
    return times(u.astype(values.dtype))[0]


class Jacobian:
    """J, the derivative of f(x; w) in the chosen weights, on fixed inputs x and at any w.

    Each product compiles once, and takes the examples in blocks that fit in memory. Build it and
    use it inside `flat.numerics()`.

    Args:
        flat: The function f.
        arrays: Parameters at which it is checked.
        x: The inputs, as the user gave them.

    Attributes:
        x: A copy of the inputs.
        output_shape: The shape in which f gives its outputs on x.
        is_coupled: Whether f mixes the examples of its batch. Then x is one block.
        epsilon: The machine epsilon of the least precise floats that f computes.
    """

    def __init__(self, flat: FlatFunction, arrays: list[Array], x: Any) -> None:
        self.x = jax.tree.map(np.array, inputs.cast(tree_inputs(x, name="x")[0], flat.dtype))
        self.count = inputs.count(self.x)
        with vetting.as_refusals(flat.name):
            program = jax.make_jaxpr(flat.shaped)(arrays, self.x)
            self.is_coupled = bool(trials.why_coupled(flat.name, flat, arrays, self.x))
        self.output_shape = program.out_avals[0].shape
        self.epsilon = coarsest_epsilon(program.jaxpr)
        most = WORKING_NUMBERS // 4 * self.count // max(cost_of(program.jaxpr)[1], 1)
        self.size = self.count if self.is_coupled else even_block(self.count, most)
        self._push, self._pull = jax.jit(partial(_push, flat)), jax.jit(partial(_pull, flat))

    def blocks(self, u: np.ndarray) -> Iterator[tuple[Inputs, np.ndarray]]:
        """Yield each block of the inputs with its rows of u, which are zero where they only pad."""
        padded = np.pad(u, ((0, -self.count % self.size), (0, 0)))
        for first in range(0, self.count, self.size):
            yield inputs.block(self.x, first, self.size), padded[first : first + self.size]

    def values_and_times(
        self, arrays: list[Array], v: list[Array]
    ) -> tuple[Float[np.ndarray, "P C"], Float[np.ndarray, "P C"]]:
        """f(x; w) and J v in float64, where `arrays` holds w, and v is shaped like the weights."""
        starts = range(0, self.count, self.size)
        parts = [self._push(arrays, inputs.block(self.x, i, self.size), v) for i in starts]
        values, product = (np.concatenate(p).astype(float) for p in zip(*parts, strict=True))
        return values[: self.count], product[: self.count]

    def transpose_times(self, arrays: list[Array], u: Float[np.ndarray, "P C"]) -> list[Array]:
        """Jᵀ u, shaped like the weights."""
        total = None
        for x, rows in self.blocks(u):
            part = self._pull(arrays, x, rows)
            total = part if total is None else jax.block_until_ready(_added(total, part))
        return total  # type: ignore[return-value]


_added = jax.jit(partial(jax.tree.map, jnp.add))


def ntk_operator(
    f: MLP | Callable[[Any, Any], Any], params: Any, x: Inputs, *, wrt: Any = None
) -> LinearOperator:
    """The empirical NTK on x as a SciPy `LinearOperator`, which never forms the matrix.

    It multiplies by K = J Jᵀ, where J is the Jacobian of f(params, x) in the weights. For P
    examples of C outputs it has P · C rows, and row p · C + i belongs to output i of example p. A
    product is one backward and one forward pass over x, in the dtype of `params`. If f mixes the
    examples of its batch, x is one batch.

    Args:
        f: An MLP, or any JAX function `f(params, x)`.
        params: Its weights w. The operator keeps a copy.
        x: The inputs, as for `empirical_ntk`.
        wrt: Differentiate only these weights, as for `empirical_ntk`.

    >>> from scipy.sparse.linalg import eigsh
    >>> kernel = ntk_operator(lambda w, x: x @ w, np.zeros((3, 1)), np.diag([1.0, 2.0, 3.0]))
    >>> eigsh(kernel, k=1)[0].round(6)
    array([9.])
    """
    if is_traced(params, x):
        raise Refusal("ntk_operator is for SciPy, and cannot be made under jax.jit, grad or vmap")
    flat, arrays = FlatFunction.of("f", f, params, wrt)
    with flat.numerics():
        jacobian = Jacobian(flat, arrays := own_copy(arrays), x)

    def times(v: np.ndarray) -> np.ndarray:
        size = abs(v).max() or 1.0  # the products may be in half precision, whose range is small
        with flat.numerics():
            u = (np.asarray(v) / size).reshape(jacobian.count, -1).astype(flat.dtype)
            _, product = jacobian.values_and_times(arrays, jacobian.transpose_times(arrays, u))
        return size * product.ravel()

    rows = int(np.prod(jacobian.output_shape))
    return LinearOperator((rows, rows), times, times, dtype=np.float64)


def linearize(f: MLP | Callable[..., Any], params: Any) -> Callable[..., Any]:
    """The first-order expansion of f in its weights, as a function that is called like f.

        g(w, x) = f(w₀, x) + ∇_w f(w₀, x) · (w - w₀)

    g works under `jax.jit`, `grad` and `vmap`, so it trains in your own loop. It passes any further
    arguments on to f. Whatever in the parameters is no weight, such as running statistics, stays as
    it is in `params`.

    Args:
        f: An MLP, or any JAX function `f(params, ...)`.
        params: The weights w₀. g keeps a copy.

    >>> g = linearize(lambda w, x: (w * x) ** 2, np.array(1.0, "f"))
    >>> float(g(np.array(2.0, "f"), 1.0))
    3.0
    """
    flat, arrays = FlatFunction.of("f", f, params)
    with jax.core.eval_context():
        start = [a if is_traced(a) else a.copy() for a in arrays]

    def linear(params: Any, /, *arguments: Any, **keywords: Any) -> Any:
        def of_weights(weights: list[Array]) -> Any:
            tree = flat.tree.joined(replaced(map(jnp.asarray, start), flat.chosen, weights))
            return flat.f(tree, *arguments, **keywords)

        first = list(map(jnp.asarray, flat.weights_in(start)))
        now = flat.weights_in(flat.arrays_of(params, start))
        values, times = linearized(of_weights, first)
        change = times([jnp.asarray(w, w0.dtype) - w0 for w, w0 in zip(now, first, strict=True)])
        return jax.tree.map(_plus, values, change)

    return linear


def _plus(value: Array, change: Array) -> Array:
    """An output with its first-order change. One that is no float, such as a count, has none."""
    return value if change.dtype == jax.dtypes.float0 else value + change
