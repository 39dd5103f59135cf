"""Build the network that a description stands for.

A description (`Architecture`) is a model's settings, without a width. A `Model` names the user's
code, or else a built-in model, and only then has a `like_mlp`. A `NetworkSpec` adds the width and
the shapes. Its `form` is set for examples that are passed to the model as they are (`as_is`), and
its `features` is the size of a flattened image, or 0.
"""

from functools import singledispatch

import jax

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.autodiff.jax_tools import enable_x64
from ntklab.config.descriptions.architecture import Architecture
from ntklab.config.descriptions.custom import Model
from ntklab.config.descriptions.mlp import MLP
from ntklab.networks.adapters.building import Functions, builder_of
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.mlp import MLPNetwork
from ntklab.networks.network import Network, NetworkSpec
from ntklab.networks.pretrained import PretrainedNetwork
from ntklab.networks.scaling.network import RescaledNetwork

DEEPEST = 1000  # the largest model.depth: tracing and compiling take seconds per hundred layers


@singledispatch
def build_network(model: Architecture, spec: NetworkSpec) -> Network:
    """Build a network from the pair (init, apply) that its description gives.

    The families that need more than that register their own functions below.
    """
    return FunctionNetwork(
        model.source, Functions(*model.functions(spec.width, spec.outputs)), spec
    )


build_network.register(MLP, MLPNetwork.of)


@build_network.register
def _of_model(model: Model, spec: NetworkSpec) -> Network:
    """A user's model gets images in their shape; or flat, if only that gives the right outputs."""

    def built(spec: NetworkSpec) -> Network:
        if model.rescale:
            return RescaledNetwork(model, spec)
        functions = builder_of(model, spec.has_images)(spec.width, spec.outputs)
        family = PretrainedNetwork if functions.is_pretrained else FunctionNetwork
        return family(references.name_of(model.source), functions, spec, model.like_mlp)

    try:
        return built(spec)
    except Exception as error:
        if not spec.features or model.like_mlp:
            raise
        try:
            return built(spec._replace(input_shape=(spec.features,)))
        except Exception as on_flat:
            if str(on_flat) != str(error):
                error.add_note(f"That was for images. Given them flat, it said: {on_flat}")
            raise error from None


def _check_is_plain(model: Architecture, spec: NetworkSpec) -> None:
    """Refuse examples, used as they are, which a built-in model cannot take."""
    x = spec.batch(1)
    is_floats = hasattr(x, "dtype") and x.dtype == spec.dtype and x.ndim > 1
    if not is_floats or spec.positions or (x.ndim > 2 and not model.traits.takes_images):
        raise Refusal(
            f"the built-in {model.source} cannot take these examples as they are: it needs a row "
            "of floats for each, or an image, and gives one row of outputs. Use a model of your "
            "own, or leave out as_is"
        )


def network_of(model: Architecture, spec: NetworkSpec) -> Network:
    """The network of this description and these sizes.

    For a built-in model, or for one whose code is `loaded` already, the same object comes back, and
    with it its compiled programs.
    """
    if (depth := model.record().get("depth", 1)) > DEEPEST:
        raise Refusal(f"model.depth is {depth:,}, and ntklab's limit is {DEEPEST:,}; lower it")
    if model.traits.needs_images and len(spec.input_shape) != 3:
        raise Refusal(
            f"{model.source} needs images, and these examples are flat; use digits, arrays of "
            "shape (examples, height, width[, channels]), or set data.image_shape"
        )
    if spec.form and not model.traits.takes_any_input:
        _check_is_plain(model, spec)
    with enable_x64(spec.dtype == "float64"), jax.default_matmul_precision(spec.precision):
        return model.loaded(references.Loader()).kept(build_network, spec)
