"""Refuse, before any training, a model whose signature, shapes or errors show that it is wrong.

`name` is the model's name in messages. `spec` has the sizes for which it was built. `spec.form` is
set only if the data are used as they are (`as_is`); otherwise the inputs were made rows of floats.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ntklab._util.checks import Refusal
from ntklab.autodiff import trials
from ntklab.autodiff.graph import LINK, Graph
from ntklab.autodiff.jaxprs import REORDERING
from ntklab.networks.network import NetworkSpec

AS_IS = "pass as_is=True to the Task, or set data.as_is for arrays or an NPZ file"
# Operations that only pick or move the entries of their first operand, and those that round them.
MOVING = {*REORDERING - {"reduce_sum"}, "slice", "dynamic_slice", "gather", "split", "unstack"}
ROUNDING = {"round", "floor", "ceil"}
# What JAX and Flax raise if they get floats for indices.
NEEDS_WHOLE_NUMBERS = r"(?i)(index|indices|input type).*\binteger"


@contextmanager
def as_refusals(name: str, spec: NetworkSpec) -> Iterator[None]:
    """Turn the errors of a model's first call into refusals that name their cause, where known.

    One cause is added to those of `trials.as_refusals`: tokens that were made floats.
    """
    try:
        with trials.as_refusals(name):
            yield
    except Refusal:
        raise
    except Exception as error:
        if not spec.form and re.search(NEEDS_WHOLE_NUMBERS, str(error)):
            raise Refusal(
                f"{name} seems to need whole numbers, such as tokens, and its inputs were made "
                f"floats; {AS_IS}. It said: {error}"
            ) from error
        raise


def check_apply(name: str, apply: Callable[..., Any]) -> None:
    """Refuse an `apply` that needs more than the parameters and the inputs."""
    try:
        inspect.signature(apply).bind("params", "x")
    except TypeError as error:
        if re.search("key|rng", str(error).rpartition(":")[2]):
            raise Refusal(trials.NEEDS_KEY.format(name)) from None
        raise Refusal(f"{name}'s apply cannot be called with (params, x): {error}") from None


def check_casts_only_whole_numbers(
    name: str, f: Callable[[Any, Array], Array], weights: list[Array], x: Float[Any, "P ..."]
) -> None:
    """Refuse a model that casts inputs which are not whole, such as scaled tokens, to integers."""
    graph = Graph(f, weights, x)
    # Follow the inputs through the operations. `origins` maps each value that still holds entries
    # of x to its last form before any rounding; a LINK only passes a value into or out of a nested
    # call. `cast` collects the origins of what is cast to integers. Those must be whole already.
    origins, cast = {graph.inputs[-1]: graph.inputs[-1]}, []
    for operation in graph.operations:
        if not operation.inputs or (given := operation.inputs[0]) not in origins:
            continue
        is_cast = operation.name == "convert_element_type"
        if is_cast and jnp.issubdtype(operation.outputs[0].dtype, jnp.integer):
            cast.append(origins[given])
        elif is_cast or operation.name in (*ROUNDING, LINK):
            origins[operation.outputs[0]] = origins[given]
        elif operation.name in MOVING:
            origins |= {value: value for value in operation.outputs}
    before_casts = jax.jit(lambda *given: graph.computed(cast, given))
    if cast and any(np.any(values % 1) for values in before_casts(*weights, x)):
        raise Refusal(
            f"{name} casts its inputs to whole numbers, but they are not whole, perhaps because "
            f"ntklab has standardized them, so different tokens would become one; {AS_IS}"
        )


def _shape_words(output: Any) -> str:
    return f"shape {output.shape}" if hasattr(output, "shape") else type(output).__name__


def check_output(name: str, output: Any, examples: int, spec: NetworkSpec) -> None:
    """Refuse outputs that do not have the shape which the labels ask for."""
    needed = (examples, *spec.positions, spec.outputs)
    shape: tuple[int, ...] = getattr(output, "shape", ())
    if spec.has_class_numbers and shape[:-1] == needed[:-1]:
        if shape[-1] < spec.outputs:
            raise Refusal(
                f"there is a label {spec.outputs - 1}, which lies beyond the {shape[-1]} outputs "
                f"of {name}; end it with a layer of `outputs` units, or correct the labels"
            )
    elif shape != needed:
        axes = "examples, positions, outputs" if spec.positions else "examples, outputs"
        remedy = "end it with a layer of `outputs` units, and keep that axis"
        if spec.has_class_numbers:
            remedy += ". Whole labels are taken for class numbers, so give any others as floats"
        elif spec.form and spec.form.label_range:
            remedy += ". If the labels are class numbers, set training.loss to cross_entropy"
        elif not spec.form and len(shape) > 2:
            remedy += f". For sequences, and for outputs at each position, {AS_IS}"
        raise Refusal(
            f"{name} must give outputs of shape ({axes}), here {needed}, but it gives "
            f"{_shape_words(output)}; {remedy}"
        )
    trials.check_real(name, output)


def check_same_outputs(name: str, in_training: Any, in_evaluation: Any) -> None:
    """Refuse a model whose outputs have another shape in training than in evaluation."""
    if getattr(in_training, "shape", None) != in_evaluation.shape:
        raise Refusal(
            f"{name} gives outputs of {_shape_words(in_evaluation)} in evaluation mode, but "
            f"{_shape_words(in_training)} in training mode; give one array of one shape in both"
        )


def check_same_state(name: str, before: dict[str, Any], after: dict[str, Any]) -> None:
    """Refuse a training step that changes which arrays a model has, by name, or their shapes."""

    def words(array: Any) -> str:
        if array is None:
            return "missing"
        is_whole = jnp.issubdtype(array.dtype, jnp.integer)
        return f"{'whole numbers' if is_whole else 'an array'} of shape {array.shape}"

    for path in [*before, *after]:
        if (old := words(before.get(path))) != (new := words(after.get(path))):
            raise Refusal(
                f"the state of {name} changes its shape in a training step: {path} is {old} before "
                f"it, and {new} after it. Make init give each array with the shape and the type "
                "that it will keep, whatever the size of the batch"
            )
