"""A Flax module as three functions: `init`, `apply` and `train` of `building.Functions`.

`init(key, x)` gives the variables, and `apply(variables, x)` the outputs in evaluation mode.
`train(variables, x, key)` gives the outputs in training mode, and the updated variables.
Flax is imported only here, and only if the user's model is one of its modules.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array

from ntklab._util.checks import Refusal
from ntklab.autodiff.inputs import Inputs

ThreeFunctions = tuple[Callable[..., Any], Callable[..., Any], Callable[..., Any]]

# The keywords by which a module's `__call__` may be told its mode, with their values in training.
MODE_KEYWORDS = dict.fromkeys(("train", "training", "is_training"), True)
# The attributes that put a layer, such as Dropout or BatchNorm, into evaluation mode.
SWITCHES = ("deterministic", "use_running_average")
MODE_KEYWORDS |= dict.fromkeys(SWITCHES, False)
# The collections of linen's variables that a training step leaves as they are.
FIXED_COLLECTIONS = ("params", "constants", "intermediates", "losses", "perturbations")


def _mode_keywords(module: Any, is_training: bool) -> dict[str, bool]:
    """Those of MODE_KEYWORDS that the module takes, with their values in this mode."""
    taken = set(inspect.signature(module.__call__).parameters)
    taken -= {name for name in SWITCHES if isinstance(vars(module).get(name), bool)}  # not twice
    return {name: value == is_training for name, value in MODE_KEYWORDS.items() if name in taken}


def _in_mode(is_training: bool, method: Any, arguments: Any, keywords: Any, context: Any) -> Any:
    """Call a method of a linen layer in this mode. It is for `linen.intercept_methods`.

    For evaluation, each of the layer's SWITCHES is turned on, whatever the model says. In training
    one that the model leaves open is turned off, and the others stay as they were written.
    """
    layer = context.module
    switches = [name for name in SWITCHES if isinstance(vars(layer).get(name, 0), bool | None)]
    if context.method_name != "__call__" or not switches:
        return method(*arguments, **keywords)
    call = inspect.signature(context.orig_method).bind(*arguments, **keywords)
    for name in switches:
        if isinstance(given := call.arguments.get(name), bool):
            call.arguments[name] = given or not is_training
        elif given is None and (getattr(layer, name) is None or not is_training):
            object.__setattr__(layer, name, not is_training)  # linen applies a copy of the model
    return method(*call.args, **call.kwargs)


def _is_sown(collection: Any) -> bool:
    """Whether a collection holds the tuples that `sow` makes, which grow with every call."""
    parts = jax.tree.leaves(collection, lambda part: type(part) is tuple)
    return any(type(part) is tuple for part in parts)


def is_linen(built: Any) -> bool:
    """Whether this is a linen module."""
    return "flax.linen" in sys.modules and isinstance(built, sys.modules["flax.linen"].Module)


def of_linen(module: Any) -> ThreeFunctions:
    """The functions of a linen module. Its variables are the whole dictionary of collections."""
    from flax import linen

    def call(method: Any, first: Any, x: Inputs, is_training: bool = False, **more: Any) -> Any:
        with linen.intercept_methods(partial(_in_mode, is_training)):
            return method(first, x, **_mode_keywords(module, is_training), **more)

    def train(variables: Any, x: Inputs, key: Array) -> tuple[Array, Any]:
        mutable = [n for n in variables if not (n in FIXED_COLLECTIONS or _is_sown(variables[n]))]
        # A stream of any other name falls back on "params".
        rngs = dict(zip(("dropout", "params"), jax.random.split(key), strict=True))
        outputs, changed = call(module.apply, variables, x, True, rngs=rngs, mutable=mutable)
        return outputs, {**variables, **changed}

    return partial(call, module.init), partial(call, module.apply), train


def of_nnx(name: str, build: Callable[..., Any]) -> ThreeFunctions:
    """The functions of the NNX module that `build(rngs=...)` makes. Its variables are that module.

    Its dropout draws from the module's own streams, which are part of its state. If it has none,
    it is called with `rngs` from the step's key. Each call gets a fresh copy, and may change it.
    """
    from flax import nnx

    def layers_of(module: Any) -> list[Any]:
        return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]

    def init(key: Array, x: Inputs) -> Any:
        if not isinstance(module := build(rngs=nnx.Rngs(key)), nnx.Module):
            raise Refusal(
                f"{name} takes `rngs`, so it must return an NNX module, not {type(module).__name__}"
            )
        # While this is traced, NNX takes a plain array for a part of the module's structure.
        for layer in layers_of(module):
            for attribute, value in dict(vars(layer)).items():
                if isinstance(value, Array):
                    setattr(layer, attribute, nnx.data(value))
        return module

    def call(module: Any, x: Inputs, key: Array, is_training: bool) -> Array:
        keywords: dict[str, Any] = _mode_keywords(module, is_training)
        if rngs := inspect.signature(module.__call__).parameters.get("rngs"):
            has_streams = jax.tree.leaves(nnx.state(module, nnx.RngState))
            if rngs.default is rngs.empty or not has_streams:
                keywords["rngs"] = nnx.Rngs(key)
        outputs = module(x, **keywords)
        nnx.pop(module, nnx.Intermediate)
        return outputs

    def apply(module: Any, x: Inputs) -> Array:
        module.eval()
        return call(module, x, jax.random.key(0), False)

    def train(module: Any, x: Inputs, key: Array) -> tuple[Array, Any]:
        switches = [(layer, name) for layer in layers_of(module) for name in SWITCHES]
        frozen = [(layer, name) for layer, name in switches if vars(layer).get(name) is True]
        module.train()
        for layer, name in frozen:  # as in linen, what was built in evaluation mode stays so
            setattr(layer, name, True)
        return call(module, x, key, True), module

    return init, apply, train
