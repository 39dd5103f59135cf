"""Which arrays of a user's parameters are weights, and which of those are differentiated.

Arrays of floats are weights, unless Flax keeps them as state; see `split`. The user picks those to
differentiate by patterns of their names, as `wrt` or `training.trainable`; see `chosen_layers`.
Neither depends on the function that takes the tree, which may be wrapped in any way.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntklab._util import checks
from ntklab._util.checks import Refusal

# The leaves that count as arrays. All others, such as plain Python numbers, are constants.
ARRAY_TYPES = jax.Array | np.ndarray | np.inexact


@dataclass(frozen=True)
class ParameterTree:
    """A user's tree of parameters, without its arrays.

    Attributes:
        paths: The place of each array, such as `params/Dense_0/kernel`.
        layers: For each array of weights, the name by which it is reported and selected, such as
            `Dense_0/kernel`. It is None for any other array; see `split`.
        structure: The tree's structure, as `jax.tree.flatten` gives it.
        others: For each leaf, None if it is an array, and otherwise the leaf itself.
        graph: NNX's description of the tree, if it holds NNX's modules or variables.
    """

    paths: tuple[str, ...]
    layers: tuple[int | str | None, ...]
    structure: Any
    others: tuple[Any, ...]
    graph: Any = None

    @property
    def is_weight(self) -> tuple[bool, ...]:
        """For each array, whether it holds weights."""
        return tuple(layer is not None for layer in self.layers)

    @property
    def weight_layers(self) -> tuple[int | str, ...]:
        """The names of the weights, each once."""
        return tuple(dict.fromkeys(layer for layer in self.layers if layer is not None))

    def selected(
        self, patterns: Sequence[str] | None, key: str, readout: Sequence[int | str] = ()
    ) -> tuple[bool, ...]:
        """For each array, whether it is a weight that `chosen_layers` selects."""
        layers = self.weight_layers
        chosen = dict(zip(layers, chosen_layers(layers, readout, patterns, key), strict=True))
        return tuple(chosen.get(layer, False) for layer in self.layers)  # type: ignore[arg-type]

    def joined(self, arrays: Sequence[Any]) -> Any:
        """The user's tree, with these arrays in it."""
        remaining = iter(arrays)
        leaves = [next(remaining) if other is None else other for other in self.others]
        tree = jax.tree.unflatten(self.structure, leaves)
        return tree if self.graph is None else sys.modules["flax.nnx"].merge(self.graph, tree)

    def arrays_like(self, params: Any, first: Sequence[Any]) -> list[Any]:
        """The arrays of other parameters of this form. They must be shaped like the `first`."""
        tree, arrays = split(params, "f")
        before = list(zip(self.paths, map(np.shape, first), strict=True))
        now = list(zip(tree.paths, map(np.shape, arrays), strict=True))
        if sorted(now) != sorted(before):
            raise Refusal(_difference(dict(before), dict(now)))
        by_path = dict(zip(tree.paths, arrays, strict=True))
        return arrays if now == before else [by_path[path] for path in self.paths]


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


def _matching(pattern: str, layers: Sequence[int | str]) -> list[int | str]:
    """The layers that a pattern selects. Linen's "params/" may stand before either, or not."""

    def matches(layer: str, pattern: str) -> bool:
        is_inside = layer.startswith((f"{pattern}/", f"{pattern}."))
        return layer == pattern or fnmatchcase(layer, pattern) or is_inside

    inner = pattern.removeprefix("params/")
    exactly = [layer for layer in layers if matches(str(layer), pattern)]
    return exactly or [n for n in layers if matches(str(n).removeprefix("params/"), inner)]


def chosen_layers(
    layers: Sequence[int | str],
    readout: Sequence[int | str],
    patterns: Sequence[str] | None,
    key: str = "training.trainable",
) -> tuple[bool, ...]:
    """For each of the `layers`, whether one of the `patterns` selects it. None selects all.

    A pattern is a name, a shell pattern, or the part of a name before a "/" or a ".". The pattern
    "readout" selects the layers in `readout`, unless a layer has that name. `key` is what a message
    calls the patterns.
    """
    if patterns is None:
        return (True,) * len(layers)
    chosen: set[int | str] = set()
    for pattern in patterns:
        if not (named := _matching(pattern, layers) or (readout if pattern == "readout" else ())):
            known = checks.listed(dict.fromkeys([*layers, "readout"] if readout else layers), 30)
            raise Refusal(f"{key} names {pattern!r}, but this model's layers are {known}")
        chosen.update(named)
    return tuple(layer in chosen for layer in layers)


def patterns_in(wrt: Any, params: Any) -> tuple[str, ...] | None:
    """A user's `wrt` as patterns. A filter of NNX becomes the paths of the arrays it passes."""
    if wrt is None:
        return None
    nnx, parts = sys.modules.get("flax.nnx"), [wrt] if callable(wrt) else wrt
    if nnx and isinstance(parts, list | tuple) and (filters := list(filter(callable, parts))):
        parts = [part for part in parts if not callable(part)]
        for each in filters:
            state = nnx.state(params, nnx.All(nnx.Param, each)) or nnx.state(params, each)
            if not (leaves := jax.tree.leaves_with_path(state)):
                raise Refusal(f"wrt has the filter {each}, which passes no array of these params")
            parts += [path_text(path) for path, _ in leaves]
    return checks.each(checks.text)("wrt", checks.names("wrt", parts))


def is_nnx(leaf: Any) -> bool:
    """Whether this is a module or a variable of Flax NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(leaf, nnx.Module | nnx.Variable)


def _is_collections(node: Any) -> bool:
    """Whether this has the form of linen's variables: a mapping, with another under "params"."""
    return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)


def path_text(path: Any) -> str:
    """A path in a tree as its keys, with slashes between them."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _are_weights(tree: Any, modules: Sequence[str]) -> list[bool]:
    """For each leaf, whether it lies where Flax would keep weights.

    `modules` are the paths at which the tree had NNX modules, before they were split.
    """
    are_weights: list[bool] = []
    nodes = jax.tree.leaves_with_path(tree, lambda node: is_nnx(node) or _is_collections(node))
    for path, node in nodes:
        if is_nnx(node):
            is_param = isinstance(node, sys.modules["flax.nnx"].Param)
            are_weights += [is_param] * len(jax.tree.leaves(node))
        elif _is_collections(node):
            for key, part in jax.tree.leaves_with_path(node, lambda part: part is not node):  # noqa: B023
                is_other_collection = isinstance(part, Mapping) and path_text(key) != "params"
                are_weights += [not is_other_collection] * len(jax.tree.leaves(part))
        else:  # a plain array in an NNX module, such as a mask, is a constant
            text = path_text(path)
            are_weights.append(not any(text.startswith(f"{m}/") or not m for m in modules))
    return are_weights


def split(
    tree: Any,
    name: str,
    weights_in: str | None = None,
    patterns: Sequence[str] | None = None,
    array_types: Any = ARRAY_TYPES,
) -> tuple[ParameterTree, list[Any]]:
    """Take the arrays out of a tree of parameters.

    Every array of floats holds weights, except where Flax keeps other things: in a mapping that
    stands beside linen's "params", and in NNX's variables other than `nnx.Param`.

    Args:
        tree: Any tree. A weight that NNX modules share is taken out once.
        name: The model's name, for messages.
        weights_in: The one branch of the tree that may hold weights, if the user has said so.
        patterns: The user's names for what is differentiated. One that selects no weight makes
            weights of the other arrays of floats that it names.
        array_types: The leaves that count as arrays.

    Returns:
        The tree without its arrays, and the arrays. `ParameterTree.joined` puts them back.
    """
    graph, nodes = None, jax.tree.leaves_with_path(tree, is_nnx)
    prefix = f"{weights_in or 'params'}/" if weights_in or _is_collections(tree) else ""
    if modules := [path_text(path) for path, node in nodes if is_nnx(node)]:
        graph, tree = sys.modules["flax.nnx"].split(tree)
    leaves, structure = jax.tree.flatten_with_path(tree)
    checks.not_torch("params", *(leaf for _, leaf in leaves))
    paths, arrays, others = [], list[Any](), []
    floats, weights = dict[int, str](), dict[int, str]()
    for (keys, leaf), is_usual in zip(leaves, _are_weights(tree, modules), strict=True):
        others.append(None if isinstance(leaf, array_types) else leaf)
        if not isinstance(leaf, array_types):
            continue
        path = path_text(keys)
        may_be_weight = not weights_in or path.partition("/")[0] == weights_in
        if may_be_weight and is_usual and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise Refusal(
                f"{name} has complex weights ({path or 'params'}), and ntklab differentiates "
                "only real ones; keep the real and imaginary parts as two real arrays"
            )
        if may_be_weight and jnp.issubdtype(leaf.dtype, jnp.floating):
            layer = path.removeprefix(prefix) if path != weights_in else ""
            (weights if is_usual else floats)[len(arrays)] = layer or "params"
        paths.append(path)
        arrays.append(leaf)
    further = [p for p in patterns or () if not _matching(p, list(weights.values()))]
    weights |= {i: n for i, n in floats.items() if any(_matching(p, [n]) for p in further)}
    layers = tuple(map(weights.get, range(len(arrays))))
    return ParameterTree(tuple(paths), layers, structure, tuple(others), graph), arrays
