"""Refuse, before any training, a model whose signature, shapes or errors show that it is wrong."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp

from ntklab.checks import Refusal
from ntklab.families.network import NetworkSpec

# The refusals. Each takes the model's name.
FOR_TRAINING = (
    "To train such a model, return a Flax module or a ntklab.Stateful, and {} in its evaluation "
    "mode"
)
MIXES_EXAMPLES = (
    "{} mixes the examples of a batch, as batch statistics do, so it is not a function of one "
    "input. For the kernel of a whole batch, pass coupled=True. "
) + FOR_TRAINING.format("use running averages")
NEEDS_KEY = (
    "{} needs a random key to be applied, as dropout does, so it is not one fixed function. For a "
    "kernel, switch that off, or fix the key and pass coupled=True. "
) + FOR_TRAINING.format("draw nothing")
DRAWS_MASKS = (
    "{} draws random numbers by an example's place in the batch, as dropout does even with a fixed "
    "key, so it is not a function of one input. For the kernel of a whole batch, pass "
    "coupled=True. "
) + FOR_TRAINING.format("draw nothing")
AS_IS = "pass as_is=True to the Task, or set data.as_is for arrays or an NPZ file"
# What Flax, Equinox and stax raise if they get no random key, or no state for batch statistics.
LIBRARY_ERRORS = {
    r"InvalidRngError|requires (a key|apply_fun to be called with a PRNG)|rngs? arg": NEEDS_KEY,
    r"ModifyScopeVariableError|BatchNorm.*missing.*state": MIXES_EXAMPLES,
}
# What JAX and Flax raise if they get floats for indices.
NEEDS_WHOLE_NUMBERS = r"(?i)(index|indices|input type).*\binteger"


@contextmanager
def as_refusals(name: str, spec: NetworkSpec | None = None) -> Iterator[None]:
    """Turn a library's complaint about dropout, batch statistics or tokens into a refusal.

    `spec` describes the inputs of a network that is to be trained.
    """
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        for pattern, message in LIBRARY_ERRORS.items():
            if re.search(pattern, f"{type(error).__name__}: {error}"):
                raise Refusal(message.format(name)) from error
        if spec and not spec.form and re.search(NEEDS_WHOLE_NUMBERS, str(error)):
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
            raise Refusal(NEEDS_KEY.format(name)) from None
        raise Refusal(f"{name}'s apply cannot be called with (params, x): {error}") from None


def check_real(name: str, output: Any) -> None:
    """Refuse outputs that are not real floats."""
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise Refusal(
            f"{name} gives outputs of type {output.dtype}, and ntklab differentiates only real "
            "floats; if they are complex, give the real and imaginary parts as two outputs"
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
    check_real(name, output)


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
