"""A user's function f(params, x), as a function of a list of arrays.

`empirical_ntk`, `ntk_operator`, `linearize` and `Watch` all take such a function, or an MLP.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab import checks
from ntklab.autodiff import inputs, parameters
from ntklab.autodiff.factors import random_signs
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import float64, full_precision, replaced
from ntklab.checks import Refusal
from ntklab.families import vetting
from ntklab.families.network import chosen_layers
from ntklab.families.public import apply, is_an_mlp

ARRAY_TYPES = Array | np.ndarray | np.inexact


def dtype_of(params: Any) -> Any:
    """The dtype for the inputs' floats: float64 if any array of `params` is, or else float32."""
    leaves = jax.tree.leaves(params)
    return np.float64 if any(getattr(a, "dtype", 0) == np.float64 for a in leaves) else np.float32


@dataclass(frozen=True, eq=False)
class FlatFunction:
    """A function f(params, x), with the form of its parameters but without their values.

    Call it as `flat(arrays, x)`. It gives a row of outputs for each example.

    Attributes:
        name: What messages call it.
        f: The user's function.
        tree: Where the arrays go in `params`.
        layers: For each array, the name that `wrt` selects it by; None if it is no weight.
        chosen: For each array, whether it is differentiated.
        dtype: The `dtype_of` its parameters.
        directions: If set, the outputs are so many random mixtures of those of f.
        gains: If set, each array's gradient is multiplied by its entry here.
    """

    name: str
    f: Callable[..., Any]
    tree: parameters.ParameterTree
    layers: tuple[int | str | None, ...]
    chosen: tuple[bool, ...]
    dtype: Any
    directions: int | None = None
    gains: tuple[float, ...] | None = None

    @classmethod
    def of(
        cls, name: str, net: Any, params: Any, wrt: Any = None
    ) -> tuple["FlatFunction", list[Any]]:
        """The flat form of an MLP or a function `net`, and the arrays of its `params`."""
        is_mlp = is_an_mlp(net)
        if not (is_mlp or callable(net)):
            raise Refusal(
                f"{name} must be an MLP or a function f(params, x), not {type(net).__name__}; for "
                "a Model, pass the apply function that its build returns"
            )
        weights_in = "params" if parameters.is_linen(net) else None
        tree, arrays = parameters.split(params, name, weights_in, ARRAY_TYPES)
        if not any(tree.is_weight):
            raise Refusal("params holds no arrays of floats, so there is nothing to differentiate")
        names: Sequence[int | str] = tree.weight_names(weights_in)
        if is_mlp:  # a pair (w, b) is one layer
            names = [1 + index // 2 for index in range(len(names))]
        patterns = (
            None if wrt is None else checks.each(checks.text)("wrt", checks.names("wrt", wrt))
        )
        selected = chosen_layers(names, names[-1:] if is_mlp else (), patterns, "wrt")
        layers = replaced([None] * len(arrays), tree.is_weight, names)
        chosen = replaced(tree.is_weight, tree.is_weight, selected)
        f = partial(apply, net) if is_mlp else net
        return cls(name, f, tree, tuple(layers), tuple(chosen), dtype_of(arrays)), arrays

    def arrays_of(self, params: Any, first: Sequence[Any]) -> list[Any]:
        """The arrays of other parameters for f. They must be shaped like the `first` ones."""
        tree, arrays = parameters.split(params, self.name, None, ARRAY_TYPES)
        before = list(zip(self.tree.paths, map(np.shape, first), strict=True))
        now = list(zip(tree.paths, map(np.shape, arrays), strict=True))
        if sorted(now) != sorted(before):
            raise Refusal(_difference(dict(before), dict(now)))
        by_path = dict(zip(tree.paths, arrays, strict=True))
        return arrays if now == before else [by_path[path] for path in self.tree.paths]

    def numerics(self) -> AbstractContextManager[Any]:
        """The context in which to compute it: at full precision, in float64 if its arrays are."""
        return float64() if self.dtype == np.float64 else full_precision()

    def shaped(self, arrays: Sequence[Any], x: Inputs) -> Float[Array, "P ..."]:
        """The outputs of f, in the shape that it gives them."""
        if self.gains:
            arrays = list(map(_with_gain, arrays, self.gains))
        with jax.numpy_rank_promotion("allow"):
            output = self.f(self.tree.joined(arrays), x)
        if getattr(output, "shape", ())[:1] != (inputs.count(x),):
            found = f"the shape {output.shape}" if hasattr(output, "shape") else "several things"
            raise Refusal(
                f"{self.name} must give one array with a row for each example, not {found}"
            )
        vetting.check_real(self.name, output)
        return output

    def __call__(self, arrays: Sequence[Any], x: Inputs) -> Float[Array, "P outputs"]:
        output = self.shaped(arrays, x).reshape(inputs.count(x), -1)
        if self.directions is None:
            return output
        count, dtype = output.shape[1], jnp.promote_types(output.dtype, jnp.float32)
        return output @ (random_signs(count, self.directions) / count**0.5).astype(dtype)

    def along(self, directions: int | None) -> "FlatFunction":
        """A function whose outputs are v · f / √C, for so many vectors v of C random signs.

        The mean kernel of those outputs estimates that of the C outputs of f, without bias.
        """
        return replace(self, directions=directions)

    def by_rates(self) -> "FlatFunction":
        """The function whose kernel weights each array by its rate, if f is from `rescale`."""
        gain_of = getattr(self.f, "kernel_gain", None)
        return replace(self, gains=gain_of and tuple(map(gain_of, self.tree.paths)))

    def weights_in(self, arrays: Sequence[Any]) -> list[Any]:
        """Those of the arrays that are differentiated."""
        return list(compress(arrays, self.chosen))

    def of_weights(self, arrays: Sequence[Any], x: Inputs) -> Callable[[list[Array]], Array]:
        """The outputs on x as a function of the `weights_in` the arrays. The others stay fixed."""
        return lambda weights: self(replaced(arrays, self.chosen, weights), x)


def _with_gain(array: Array, gain: float) -> Array:
    """The same values, with their derivative multiplied by `gain`."""
    if gain == 1:
        return array
    fixed = jax.lax.stop_gradient(array)
    return fixed + gain * (array - fixed)


def _difference(before: dict[str, Any], now: dict[str, Any]) -> str:
    """A message on how two trees differ, from the shapes of their arrays by name."""
    parts = []
    if missing := [path or "an array" for path in before if path not in now]:
        parts.append(f"they lack {checks.listed(missing, 4)}")
    if added := [path or "a bare array" for path in now if path not in before]:
        parts.append(f"they have {checks.listed(added, 4)}, which is new")
    for path in [path for path in now if before.get(path, now[path]) != now[path]][:2]:
        parts.append(f"{path or 'the array'} has the shape {now[path]}, and had {before[path]}")
    return (
        f"these params differ from the initial ones: {'; '.join(parts)}. Pass the same tree each "
        "time, and not the optimizer's state, or a copy for each device"
    )
