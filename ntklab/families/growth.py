"""How to rescale any model to muP or to NTK scaling, from how its arrays grow with its width.

Let m be the width over the base width, and a = 1/2 for NTK scaling or 1 for muP. The output is
multiplied by m^-a, and each array is scaled by its `Role`. That is the rule of Yang et al. (2022),
in a form in which the first layer and the readout are alike. So it needs no names.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntklab import references
from ntklab.autodiff import parameters
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_key, replaced
from ntklab.autodiff.trials import varied_batch
from ntklab.checks import Refusal, listed
from ntklab.families.building import Functions

SAMPLE = 2000  # an array's initial size is measured on at least so many numbers
UNEVEN = 0.25  # an axis may grow unevenly by this share, as one does that is rounded


class Role(NamedTuple):
    """How one array is scaled.

    Attributes:
        size: Its initial size is m^size times that at the base width.
        sgd: Its rate under SGD is multiplied by m^(2a - sgd).
        adam: Its rate under Adam is multiplied by m^(a - adam).
    """

    size: float
    sgd: int
    adam: int


OUTPUT_BIAS = Role(0, 0, 0)  # it does not grow, and adds to the output
VECTOR = Role(0, 1, 1)  # one axis grows: an embedding, a first layer, a readout, a bias or a gain
MATRIX = Role(-0.5, 2, 2)  # two axes grow
# It does not grow, and acts through wide layers, as a gate or a temperature does. So the output's
# factor does not shrink its effect, and its rate must not make up for that.
INNER = Role(0, 2, 1)


@dataclass(frozen=True)
class Rescaling:
    """The factors for one width. Each method takes the path of an array of weights.

    Attributes:
        m: The width over the base width.
        a: 1/2 for NTK scaling, and 1 for muP.
        roles: Each array's role.
        resizing: The factor on each array, as the model's own `init` gives it.
    """

    m: float
    a: float
    roles: dict[str, Role]
    resizing: dict[str, float]

    @property
    def output(self) -> float:
        """The factor on the output."""
        return float(self.m**-self.a)

    def gain(self, path: str) -> float:
        """g in w = g u. Plain SGD on u, with its step over `output`², gives w its scaled rate."""
        return float(self.m ** (-self.roles[path].sgd / 2))

    def update(self, path: str) -> float:
        """The factor on an optimizer's update."""
        return float(self.m ** (self.a - self.roles[path].adam))

    def gradient(self, path: str) -> float:
        """The factor on the gradient, before the optimizer sees it.

        It keeps Adam's ε in proportion. Times `update`, it is the factor on SGD's rate.
        """
        return float(self.m ** (self.a + self.roles[path].adam - self.roles[path].sgd))


class Growth:
    """How a model's arrays grow with its width, from their shapes at 1, 2 and 4 times the base.

    Args:
        name: What messages call the model.
        functions_at: The model at any width, as its author wrote it.
        x: A batch of inputs, or its shape.
        base: The base width.

    Attributes:
        axes: How many axes of each array of weights grow, by its path.
    """

    def __init__(
        self, name: str, functions_at: Callable[[int], Functions], x: Inputs, base: int
    ) -> None:
        self.name, self.functions_at, self.base = name, functions_at, base
        self.x = jax.tree.map(lambda array: np.zeros((2, *array.shape[1:]), array.dtype), x)
        self.shapes = self._shapes(base)
        double, fourfold = self._shapes_like_base(2 * base), self._shapes_like_base(4 * base)
        self.axes = {
            path: self._growing_axes(path, shape, double[path], fourfold[path])
            for path, shape in self.shapes.items()
        }
        if not any(self.axes.values()):
            raise Refusal(
                f"the width changes nothing in {name}, so there is nothing to rescale; use build's "
                "argument `width`"
            )

    def split(self, functions: Functions, key: Array) -> tuple[parameters.ParameterTree, list[Any]]:
        """The tree and the arrays that the model's own `init` gives."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            variables = functions.init(key, jax.tree.map(jnp.asarray, self.x))
        return functions.split(self.name, variables)

    def traced(
        self, width: int
    ) -> tuple[Callable[..., Array], parameters.ParameterTree, list[Any]]:
        """The model as a function of (arrays, x), its tree, and the shapes of those arrays."""
        functions, trees = self.functions_at(width), []
        if functions.is_pretrained:
            raise Refusal("a pretrained model has no width, so it cannot be rescaled")

        def arrays(key: Array) -> list[Any]:
            tree, arrays = self.split(functions, key)
            trees.append(tree)
            return arrays

        def apply(arrays: list[Array], x: Inputs) -> Array:
            with references.users_code(), jax.numpy_rank_promotion("allow"):
                result = functions.apply(trees[0].joined(arrays), x)
            return result[0] if isinstance(result, tuple) else result

        shapes = jax.eval_shape(arrays, jax.eval_shape(jax.random.key, 0))
        return apply, trees[0], shapes

    def _shapes(self, width: int) -> dict[str, tuple[int, ...]]:
        _, tree, arrays = self.traced(width)
        return dict(compress(zip(tree.paths, map(np.shape, arrays), strict=True), tree.is_weight))

    def _shapes_like_base(self, width: int) -> dict[str, tuple[int, ...]]:
        """The shapes at another width. A tree that differs from the base width's is refused."""
        shapes = self._shapes(width)
        ranks = [{(path, len(shape)) for path, shape in s.items()} for s in (shapes, self.shapes)]
        if differing := sorted({path for path, _ in ranks[0] ^ ranks[1]}):
            raise Refusal(
                f"the tree of weights of {self.name} changes with its width, so it cannot be "
                f"rescaled: widths {self.base} and {width} differ in {listed(differing, 4)}. Let "
                "the width change only the sizes of the arrays, and not their number or their names"
            )
        return shapes

    def _uncovered(self, path: str, how: str, shapes: dict[int, tuple[int, ...]]) -> Refusal:
        found = ", ".join(f"{shape} at width {width}" for width, shape in shapes.items())
        return Refusal(
            f"{self.name} cannot be rescaled: {path or 'its array'} {how}. Its shape is {found}. "
            "The rule covers arrays of which up to two axes grow, each in proportion to the width; "
            "if the model rounds its sizes, raise base_width"
        )

    def _growing_axes(self, path: str, *shapes: tuple[int, ...]) -> int:
        first, second = np.diff(np.array(shapes, int), axis=0)
        by_width = dict(zip((self.base, 2 * self.base, 4 * self.base), shapes, strict=True))
        if (first < 0).any() or (abs(second - 2 * first) > UNEVEN * second).any():
            raise self._uncovered(path, "does not grow in proportion to the width", by_width)
        if ((first > 0) & (second == 2 * first) & (first != shapes[0])).any():
            how = "has a part that grows and one that does not, as for concatenated inputs; make "
            raise self._uncovered(path, how + "them two arrays", by_width)
        if (count := np.count_nonzero(first)) > 2:
            raise self._uncovered(path, f"grows along {count} axes", by_width)
        return int(count)

    def typical(self, width: int, seed: int) -> list[Any]:
        """Random arrays at this width that follow the rule. Those that do not grow are all ones."""
        rng, (_, tree, shapes) = np.random.default_rng(seed), self.traced(width)

        def drawn(path: str, array: Any) -> Any:
            if is_key(array):
                return jax.random.split(jax.random.key(0), array.shape)
            if not (axes := self.axes.get(path)):
                return np.ones(array.shape, array.dtype)
            noise = rng.standard_normal(array.shape, np.float32) * (
                0.1 if axes == 1 else width**-0.5
            )
            return (noise + (array.ndim == 1)).astype(array.dtype)

        return list(map(drawn, tree.paths, shapes))

    @cached_property
    def roles(self) -> dict[str, Role]:
        """The role of each array.

        One that does not grow is an OUTPUT_BIAS if its gradient is the same at any wide weights.
        """
        apply, tree, _ = self.traced(self.base)
        roles = {path: (INNER, VECTOR, MATRIX)[count] for path, count in self.axes.items()}
        is_fixed = [roles.get(path) is INNER for path in tree.paths]

        @brief_jit()
        def gradients(arrays: list[Array], x: Inputs) -> list[Array]:
            def total(fixed: list[Array]) -> Array:
                outputs = apply(replaced(arrays, is_fixed, fixed), x)
                return jnp.vdot(outputs, jnp.linspace(1, 2, outputs.size, dtype=outputs.dtype))

            return jax.grad(total)(list(compress(arrays, is_fixed)))

        if any(is_fixed):
            x = varied_batch(self.x, np.random.default_rng(0), True)
            both = (gradients(self.typical(self.base, seed), x) for seed in (0, 1))
            for path, one, two in zip(compress(tree.paths, is_fixed), *both, strict=True):
                if np.any(one) and np.allclose(one, two, 1e-4, 0):
                    roles[path] = OUTPUT_BIAS
        return roles

    def _initial_sizes(self, width: int, shapes: dict[str, tuple[int, ...]]) -> dict[str, float]:
        """The root mean square of each array that grows, as the model's own `init` draws it."""
        functions, paths = self.functions_at(width), [p for p, n in self.axes.items() if n]
        draws = math.ceil(SAMPLE / max(min(math.prod(shapes[path]) for path in paths), 8))

        def mean_squares(key: Array) -> Array:
            tree, arrays = self.split(functions, key)
            by_path = dict(zip(tree.paths, arrays, strict=True))
            return jnp.stack([jnp.mean(jnp.asarray(by_path[path], "f") ** 2) for path in paths])

        def over_draws() -> Array:
            return lax.map(mean_squares, jax.random.split(jax.random.key(0), draws)).mean(axis=0)

        numbers = draws * sum(map(math.prod, shapes.values()))
        squares = brief_jit(lambda: numbers / 10)(over_draws)()  # it runs once, and not ten times
        return dict(zip(paths, np.sqrt(np.asarray(squares, float)), strict=True))

    @cached_property
    def _base_sizes(self) -> dict[str, float]:
        return self._initial_sizes(self.base, self.shapes)

    def _own_factor(self, m: float, at_base: float, at_width: float) -> float:
        """By what factor the model's own `init` changes an array's size, from two measured sizes.

        Within their sampling error of a half-integer power of m, it is exactly that power.
        """
        if not (at_base and at_width):
            return 1.0
        measured = math.log(at_width / at_base)
        power = round(2 * measured / math.log(m)) / 2
        is_power = abs(measured - power * math.log(m)) < 4 / math.sqrt(SAMPLE)
        return m**power if is_power else float(f"{math.exp(measured):.3g}")

    def at(self, width: int, a: float) -> Rescaling:
        """The factors at this width. `a` is 1/2 for NTK scaling, and 1 for muP."""
        m, resizing = width / self.base, dict.fromkeys(self.shapes, 1.0)
        if width != self.base:
            shapes = self._shapes_like_base(width)
            for path in (path for path, shape in self.shapes.items() if not self.axes[path]):
                if shapes[path] != self.shapes[path]:
                    by_width = {self.base: self.shapes[path], width: shapes[path]}
                    raise self._uncovered(path, "grows only at some widths", by_width)
            for path, size in self._initial_sizes(width, shapes).items():
                own = self._own_factor(m, self._base_sizes[path], size)
                resizing[path] = m ** self.roles[path].size / own
        return Rescaling(m, a, self.roles, resizing)
