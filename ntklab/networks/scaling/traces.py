"""A user's model at any width, traced without any array being built."""

from collections.abc import Callable
from functools import cached_property
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntklab._util import references
from ntklab._util.checks import Refusal, listed
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.parameters import ParameterTree
from ntklab.autodiff.sites import Sites
from ntklab.networks.adapters.building import Functions

EXAMPLES = 2  # a model is traced on so many examples, and tried on as many

Shapes = dict[str, tuple[int, ...]]
"""The shape of each array of weights, by its path."""


class Trace:
    """A model at one width, as its author wrote it, and as a function of a list of its arrays.

    Attributes:
        tree: Where those arrays go in the model's own parameters.
        arrays: Their shapes and types.
        shapes: The shapes of those that hold weights.
    """

    tree: ParameterTree

    def __init__(self, name: str, functions: Functions, x: Inputs) -> None:
        if functions.is_pretrained:
            raise Refusal(
                f"{name} is pretrained, so it has no width by which to scale it, or to tell its "
                "hidden matrices; leave out model.rescale, and use another optimizer than muon"
            )
        self.name, self.functions, self.x = name, functions, x
        self.arrays = jax.eval_shape(lambda key: self.init(key), jax.eval_shape(jax.random.key, 0))
        by_path = zip(self.tree.paths, map(np.shape, self.arrays), strict=True)
        self.shapes: Shapes = dict(compress(by_path, self.tree.is_weight))

    def init(self, key: Array) -> list[Any]:
        """The arrays that the model's own `init` gives."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            variables = self.functions.init(key, jax.tree.map(jnp.asarray, self.x))
        self.tree, arrays = self.functions.split(self.name, variables)
        return arrays

    def apply(self, arrays: list[Array], x: Inputs) -> Any:
        """The model's outputs in evaluation mode: an array, or a tree of them."""
        with references.users_code(), jax.numpy_rank_promotion("allow"):
            return self.functions.apply(self.tree.joined(arrays), x)

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.apply, self.arrays, self.x, self.tree.is_weight)


class Traces:
    """A model's `Trace` at each width. Each is made when it is first asked for.

    Args:
        name: What messages call the model.
        functions_at: The model at any width.
        x: A batch of inputs, or its shape.
        base: The base width.
    """

    def __init__(
        self, name: str, functions_at: Callable[[int], Functions], x: Inputs, base: int
    ) -> None:
        self.name, self.functions_at, self.base = name, functions_at, base
        self.x = jax.tree.map(lambda array: np.zeros((EXAMPLES, *array.shape[1:]), array.dtype), x)
        self._made: dict[int, Trace] = {}

    def __getitem__(self, width: int) -> Trace:
        if width not in self._made:
            self._made[width] = Trace(self.name, self.functions_at(width), self.x)
        return self._made[width]

    def growing_axes(self, wider: int) -> dict[str, tuple[int, ...]]:
        """For each array of weights, the axes that are longer at a `wider` width than at base."""
        narrow, wide = self[self.base].shapes, self.shapes_like_base(wider)
        axes = {p: tuple(np.flatnonzero(np.greater(wide[p], narrow[p])).tolist()) for p in narrow}
        if not any(axes.values()):
            raise Refusal(
                f"the width changes nothing in {self.name}, but rescaling and muon go by the axes "
                "that grow with it; use build's argument `width`"
            )
        return axes

    def shapes_like_base(self, width: int) -> Shapes:
        """The shapes at another width. A tree that differs from the base width's is refused."""
        both = self[width].shapes, self[self.base].shapes
        one, two = ({(path, len(shape)) for path, shape in shapes.items()} for shapes in both)
        if differing := sorted({path for path, _ in one ^ two}):
            raise Refusal(
                f"the tree of weights of {self.name} changes with its width, so its layers cannot "
                f"be scaled: widths {self.base} and {width} differ in {listed(differing, 4)}. Let "
                "the width change only the sizes of the arrays, and not their number or their names"
            )
        return both[0]
