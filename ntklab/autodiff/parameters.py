"""Which arrays of a user's parameters are weights. Training and `empirical_ntk` both ask this."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntklab.checks import Refusal

# The collections in which Flax linen keeps state beside its "params".
LINEN_STATE = ("batch_stats", "cache", "constants", "intermediates", "losses", "perturbations")


@dataclass(frozen=True)
class ParameterTree:
    """A user's tree of parameters, without its arrays.

    Attributes:
        paths: The name of each array, such as `params/Dense_0/kernel`.
        is_weight: For each array, whether it is differentiated and trained. Whole numbers, random
            keys, running statistics and all in an NNX module but its `nnx.Param`s are not.
        structure: The tree's structure, as `jax.tree.flatten` gives it.
        others: For each leaf, None if it is an array, and otherwise the leaf itself.
        graph: NNX's description of the tree, if it holds NNX's modules or variables.
    """

    paths: tuple[str, ...]
    is_weight: tuple[bool, ...]
    structure: Any
    others: tuple[Any, ...]
    graph: Any = None

    def weight_names(self, weights_in: str | None) -> tuple[str, ...]:
        """The name of each weight: its path, within the branch `weights_in` if there is one."""
        paths = compress(self.paths, self.is_weight)
        return tuple((path.partition("/")[2] if weights_in else path) or "params" for path in paths)

    def joined(self, arrays: Sequence[Any]) -> Any:
        """The user's tree, with these arrays in it."""
        remaining = iter(arrays)
        leaves = [next(remaining) if other is None else other for other in self.others]
        tree = jax.tree.unflatten(self.structure, leaves)
        return tree if self.graph is None else sys.modules["flax.nnx"].merge(self.graph, tree)


def is_linen(function: Any) -> bool:
    """Whether this is a Flax linen module's method, such as `module.apply`, or a partial of one."""
    module = getattr(getattr(function, "func", function), "__self__", None)
    return "flax.linen" in sys.modules and isinstance(module, sys.modules["flax.linen"].Module)


def is_nnx(leaf: Any) -> bool:
    """Whether this is a module or a variable of Flax NNX."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(leaf, nnx.Module | nnx.Variable)


def _is_collections(node: Any) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)


def path_text(path: Any) -> str:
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
            for (collection, *_), _ in jax.tree.leaves_with_path(node):
                name = jax.tree_util.keystr((collection,), simple=True)
                are_weights.append(name not in LINEN_STATE)
        else:  # a plain array in an NNX module, such as a mask, is a constant
            text = path_text(path)
            are_weights.append(not any(text.startswith(f"{m}/") or not m for m in modules))
    return are_weights


def split(
    tree: Any, name: str, weights_in: str | None, array_types: Any = jax.Array | np.ndarray
) -> tuple[ParameterTree, list[Any]]:
    """Take the arrays out of a tree of parameters.

    Args:
        tree: Any tree. A weight that NNX modules share is taken out once.
        name: The model's name, for messages.
        weights_in: The one branch of the tree that holds weights, such as a linen module's
            "params"; None if any may.
        array_types: The leaves that count as arrays. All others are constants.

    Returns:
        The tree without its arrays, and the arrays. `ParameterTree.joined` puts them back.
    """
    graph, nodes = None, jax.tree.leaves_with_path(tree, is_nnx)
    if modules := [path_text(path) for path, node in nodes if is_nnx(node)]:
        graph, tree = sys.modules["flax.nnx"].split(tree)
    leaves, structure = jax.tree.flatten_with_path(tree)
    paths, is_weight, arrays, others = [], [], [], []
    for (path, leaf), may_be_weight in zip(leaves, _are_weights(tree, modules), strict=True):
        is_array = isinstance(leaf, array_types)
        others.append(None if is_array else leaf)
        if not is_array:
            continue
        paths.append(path_text(path))
        may_be_weight = may_be_weight and weights_in in (None, paths[-1].partition("/")[0])
        if may_be_weight and jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise Refusal(
                f"{name} has complex weights ({paths[-1] or 'params'}), and ntklab differentiates "
                "only real ones; keep the real and imaginary parts as two real arrays"
            )
        is_weight.append(may_be_weight and bool(jnp.issubdtype(leaf.dtype, jnp.floating)))
        arrays.append(leaf)
    return ParameterTree(tuple(paths), tuple(is_weight), structure, tuple(others), graph), arrays
