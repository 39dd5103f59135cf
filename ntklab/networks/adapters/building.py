"""Call a model's `build`, and convert the network that it returns to `Functions`.

A `Model` describes a network by a function `build(width, outputs, **options)`. That may return a
pair (init, apply), a module of Flax or PyTorch, a stax network, a function with given weights
(`Pretrained`), or a pair that also carries a state (`Stateful`). `name` is always what messages
call the model.
"""

import inspect
import re
import reprlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntklab._util import references, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff import parameters
from ntklab.autodiff.inputs import Inputs
from ntklab.config.descriptions.custom import Model, Stateful, given_weights
from ntklab.networks.adapters import flax_modules, stax_models, torch_modules

# Names of an argument that takes the number of outputs, such as outputs, n_out, dout, num_classes
# or vocab_size; but not label_smoothing or output_scale.
NAME_OF_OUTPUTS = re.compile(
    r"_.*|(n|nb|no|num|number_of|d|dim|size|features|channels|c)?_?"
    r"(out|output|class|classe|categorie|label|target|logit|vocab|vocabulary)s?"
    r"(_?(d|dim|dimension|size|feature|channel|unit|count|num|width|classe)s?)*",
    re.IGNORECASE,
)
CHANNELS_FIRST = (
    "It got images with their channels moved first, of shape {}. If your arrays have them first "
    "already, set as_is"
)


class Functions(NamedTuple):
    """A network as functions of its variables, whichever library it came from.

    The variables are a tree that holds the weights, and any state such as running statistics.

    Attributes:
        init: `init(key, x)` gives the variables for a batch x.
        apply: `apply(variables, x)` gives the outputs, in evaluation mode.
        train: `train(variables, x, key)` gives the outputs in training mode, and the variables
            with their new state. It is None for a model that cannot have such a mode.
        weights_in: For a `Stateful`, the branch of the tree that may hold weights.
        kernel: For stax layers, neural-tangents' `kernel_fn`.
        is_pretrained: Whether `init` gives the user's own weights, whatever its arguments.
        own_apply: The model's `apply` as its library has it, if that is not `apply`.
        check: `check(x)` tries the model on a batch, and refuses what its library alone can show.
        has_channels_first: Whether it takes images as (examples, channels, height, width).
    """

    init: Callable[[Array, Inputs], Any]
    apply: Callable[[Any, Inputs], Array]
    train: Callable[[Any, Inputs, Array], tuple[Array, Any]] | None = None
    weights_in: str | None = None
    kernel: Callable[..., Any] | None = None
    is_pretrained: bool = False
    own_apply: Callable[..., Any] | None = None
    check: Callable[[Inputs], None] = lambda x: None
    has_channels_first: bool = False

    def split(
        self, name: str, variables: Any, patterns: Sequence[str] | None = None
    ) -> tuple[parameters.ParameterTree, list[Any]]:
        """Split the variables into a description of their tree, and a list of their arrays.

        A NumPy scalar that `init` makes, such as √2, is a constant.
        """
        types = parameters.ARRAY_TYPES if self.is_pretrained else Array | np.ndarray
        return parameters.split(variables, name, self.weights_in, patterns, types)


def _call_module(module: Any, *arguments: Any, **keywords: Any) -> Any:
    return module(*arguments, **keywords)


def _check_call(name: str, function: Callable[..., Any], /, *names: str, **keywords: Any) -> None:
    """Refuse a function that does not take arguments of these `names`, and these `keywords`."""
    try:
        inspect.signature(function).bind(*names, **keywords)
    except TypeError as error:
        call = ", ".join([*names, *keywords])
        raise Refusal(f"{name} cannot be called with ({call}): {error}") from None


def arguments_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The arguments of a function, or those after `self` of a class's `__init__`."""
    is_class = inspect.isclass(function)
    called = function.__init__ if is_class else function  # type: ignore[misc]
    return list(inspect.signature(called).parameters.values())[is_class:]


def _check_takes_outputs(name: str, function: Callable[..., Any]) -> None:
    """Refuse a `build` whose second argument is some other setting, such as a module's depth.

    A class, or an argument with a default, was probably not written for ntklab. Given the number of
    outputs, it could quietly become another network.
    """
    for second in arguments_of(function)[1:2]:
        is_doubtful = inspect.isclass(function) or second.default is not second.empty
        is_positional = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
        if is_doubtful and is_positional and not NAME_OF_OUTPUTS.fullmatch(second.name):
            raise Refusal(
                f"{name} is called with (width, outputs), so its argument {second.name} would get "
                "the number of outputs. Write a function build(width, outputs) that returns your "
                "model, and name that"
            )


def _of_stateful(name: str, model: Stateful) -> Functions:
    """The functions of a `Stateful`. Its variables are the pair (params, state)."""
    _check_call(f"{name}'s apply", model.apply, "params", "state", "x", "key", "training")

    def checked(result: Any, function: str, first: str) -> tuple[Any, Any]:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise Refusal(
                f"{name}'s {function} must return a pair ({first}, state), not "
                f"{type(result).__name__}; if there is no state, return {first}, {{}}"
            )
        # A plain number, such as a count, would otherwise be taken for a constant.
        return result[0], jax.tree.map(
            lambda leaf: jnp.asarray(leaf) if jnp.isscalar(leaf) else leaf, result[1]
        )

    def init(key: Array, x: Inputs) -> Any:
        return checked(model.init(key, x), "init", "params")

    def run(variables: Any, x: Inputs, key: Array, training: bool) -> tuple[Array, Any]:
        outputs, state = checked(model.apply(*variables, x, key, training), "apply", "outputs")
        return outputs, (variables[0], state)

    def apply(variables: Any, x: Inputs) -> Array:
        return run(variables, x, jax.random.key(0), False)[0]

    return Functions(init, apply, partial(run, training=True), "0", own_apply=model.apply)


def _with_channels_last(functions: Functions) -> Functions:
    """The functions of a model that `has_channels_first`, for ntklab's images."""

    def moved(images: Array) -> Array:
        return images.transpose(0, 3, 1, 2)

    def apply(variables: Any, images: Array) -> Array:
        try:
            return functions.apply(variables, moved(images))
        except Refusal as error:
            raise Refusal(f"{error}. {CHANNELS_FIRST.format(moved(images).shape[1:])}") from error

    return functions._replace(apply=apply, check=lambda images: functions.check(moved(images)))


def builder_of(model: Model, gets_images: bool = False) -> Callable[..., Functions]:
    """A function from (width, outputs) to the `Functions` of a model whose code is loaded.

    If the model `gets_images`, they are (examples, height, width, channels) whatever its library.
    `like_mlp` is set only for the built-in convnet and resnet: an MLP with their depth and scales.
    """
    name, like = references.name_of(model.source), model.like_mlp
    function = getattr(stax_models, name) if like else model.source.value  # type: ignore[union-attr]
    options = {"like": like} if like else model.options

    def build(width: int, outputs: int) -> Functions:
        sizes = {"width": width, "outputs": outputs}
        functions = functions_of(name, function, sizes, **deepcopy(options))
        is_moved = gets_images and functions.has_channels_first
        return _with_channels_last(functions) if is_moved else functions

    return build


def functions_of(
    name: str, function: Callable[..., Any], sizes: dict[str, int], /, **options: Any
) -> Functions:
    """Call a `build` function with the values of `sizes` in their order, and with the `options`."""
    build = partial(function, *sizes.values(), **options)
    if "outputs" in sizes:
        _check_takes_outputs(name, function)
    if any(each.name == "rngs" for each in arguments_of(function)):
        _check_call(name, function, *sizes, **options, rngs=None)
        return Functions(*flax_modules.of_nnx(name, build), own_apply=_call_module)
    _check_call(name, function, *sizes, **options)
    if tensors.is_module(built := torch_modules.sketched(build)):
        return Functions(**torch_modules.of_torch(name, build, built), has_channels_first=True)  # type: ignore[arg-type]
    if given := given_weights(built):
        f, params = given
        return Functions(lambda key, x: params, f, is_pretrained=True)
    if isinstance(built, Stateful):
        return _of_stateful(name, built)
    if flax_modules.is_linen(built):
        return Functions(*flax_modules.of_linen(built), own_apply=built.apply)
    if parameters.is_nnx(built):
        raise Refusal(
            f"{name} returns an NNX module, so every seed would get the same weights; give it a "
            "keyword `rngs`, as in build(width, outputs, rngs), and draw the weights from that"
        )
    if hasattr(built, "init") and hasattr(built, "apply"):
        return Functions(built.init, built.apply)
    if not (isinstance(built, tuple | list) and len(built) in (2, 3) and all(map(callable, built))):
        raise Refusal(
            f"{name} must return a pair of functions (init, apply), a Flax module, a "
            f"PyTorch module, a ntklab.Stateful, a ntklab.Pretrained or a stax network, not "
            f"{reprlib.repr(built)}. For Equinox, docs/models.md shows the pair"
        )
    init, apply, *kernel = built
    if kernel or "input_shape" in inspect.signature(init).parameters:  # stax, also JAX's own
        # A new wrapper, so that no program that was compiled for an earlier call serves this one.
        wrapped = partial(kernel[0]) if kernel else None
        return Functions(lambda key, x: init(key, x.shape)[1], apply, kernel=wrapped)
    return Functions(init, apply)
