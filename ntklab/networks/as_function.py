"""Turn a user's model, parameters and inputs into a checked function f(params, x).

`empirical_ntk`, `ntk_operator`, `linearize` and `Watch` (a monitor for any training loop) all begin
here. A `Function` (here a `TracedFunction`) is f with the shapes of its arguments, but no weights.
It is "coupled" if one example's output depends on the others in the batch, as under batch norm.
A `Model` builds a network at any width. If it has `rescale`, ntklab imposes muP or NTK scaling on
it, by a factor on its outputs and a "gain", a constant factor, on each array of weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product, zip_longest
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs, parameters, trials
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import float64, full_precision, is_traced, scaled_by
from ntklab.autodiff.parameters import ParameterTree
from ntklab.autodiff.traced import TracedFunction
from ntklab.config.descriptions.architecture import Architecture
from ntklab.config.descriptions.custom import Model
from ntklab.networks.adapters.building import Functions, builder_of
from ntklab.networks.adapters.flax_modules import is_linen
from ntklab.networks.evaluate import apply, is_an_mlp, is_stax, kernel_inputs
from ntklab.networks.scaling.growth import Growth
from ntklab.networks.scaling.network import mark_gains
from ntklab.networks.scaling.traces import Traces

AnyModel = Architecture | Callable[..., Any]
"""A function f(params, x), an `MLP`, a `Model`, a `Pretrained`, or a network of linen or stax."""

JOINED = (
    "each array that {} takes or gives needs a row for each example, but they have {} rows. For "
    "the kernel of a whole batch, such as graphs that are joined, pass coupled=True"
)


def dtype_of(params: Any) -> Any:
    """The dtype for the inputs' floats: float64 if any array of `params` is, or else float32."""
    leaves = jax.tree.leaves(params)
    return np.float64 if any(getattr(a, "dtype", 0) == np.float64 for a in leaves) else np.float32


def tree_inputs(x1: Any, x2: Any = None, name: str = "x1") -> tuple[Inputs, Inputs]:
    """Like `kernel_inputs`, for inputs that may be trees of arrays."""
    (ones, structure), (twos, other) = inputs.flattened(x1), inputs.flattened(x2)
    if x2 is not None and other != structure:
        raise Refusal(f"x1 and x2 must be trees of one structure, not {structure} and {other}")
    if not ones:
        raise Refusal(f"{name} holds no arrays")
    pairs = [kernel_inputs(*pair, flat=False, name=name) for pair in zip_longest(ones, twos)]
    rows, columns = (jax.tree.unflatten(structure, arrays) for arrays in zip(*pairs, strict=True))
    return rows, rows if x2 is None else columns


def _of_model(model: Model, params: Any, x: Inputs) -> tuple[Callable[..., Any], str | None]:
    """A model's function, at the width and the outputs for which its `init` gives such `params`.

    The second result is the branch of `params` that may hold weights, or None for any.
    """
    build = builder_of(model.loaded(references.Loader()))

    def shapes(tree: Any) -> list[tuple[int, ...]]:
        arrays = parameters.split(tree, "the model", array_types=Array | np.ndarray)[1]
        return list(map(np.shape, arrays))

    def gives_params(functions: Functions) -> bool:
        found = []
        jax.eval_shape(lambda x: found.append(shapes(functions.init(jax.random.key(0), x))), x)
        return functions.is_pretrained or found == [shapes(params)]

    sizes = sorted({1, *(size for shape in shapes(params) for size in shape)})
    others = {round(size * k) for size in sizes for k in (1 / 8, 1 / 4, 1 / 3, 1 / 2, 2, 4, 8)}
    for width, outputs in product([*sizes[::-1], *sorted(others - {0, *sizes})[::-1]], sizes):
        with suppress(Exception), jax.numpy_rank_promotion("allow"):  # it need not take any width
            if gives_params(functions := build(width, outputs)):
                break
    else:
        raise Refusal(
            "this Model gives no parameters like these, on such inputs, at any width that their "
            "sizes suggest. Give the inputs in the shape that the model takes; or, in its place, "
            "pass its function f(params, x)"
        )
    if not model.rescale:
        factor = model.scaling.output_factor(width)
        return lambda params, x: scaled_by(functions.apply(params, x), factor), functions.weights_in
    with jax.core.eval_context():
        growth = Growth(Traces("the model", partial(build, outputs=outputs), x, model.base_width))
        rescaling = growth.rates_at(width, -model.scaling.output_power)

    def rescaled(params: Any, x: Inputs) -> Array:
        mark_gains(rescaling, functions.weights_in, params)
        return rescaling.with_factor(functions.apply(params, x))  # type: ignore[no-any-return]

    return rescaled, functions.weights_in


def split_model(
    name: str, net: AnyModel, params: Any, x: Inputs, wrt: Any = None
) -> tuple[Callable[..., Any], ParameterTree, list[Any], tuple[bool, ...]]:
    """A model's function f, the tree and the arrays of its `params`, and which `wrt` selects."""
    checks.not_torch(name, net)
    f: Any = net
    weights_in, patterns = None, parameters.patterns_in(wrt, params)
    if isinstance(net, Model):
        f, weights_in = _of_model(net, params, x)
    elif is_an_mlp(net):
        f = partial(apply, f)
    elif is_stax(net) or is_linen(net):
        f = f[1] if is_stax(net) else f.apply
    if not callable(f):
        raise Refusal(
            f"{name} must be a function f(params, x), an MLP or a Model, not {type(net).__name__}"
        )
    tree, arrays = parameters.split(params, name, weights_in, patterns)
    if not tree.weight_layers:
        raise Refusal("params holds no arrays of floats, so there is nothing to differentiate")
    if is_an_mlp(net):  # a pair (w, b) is one layer
        tree = replace(tree, layers=tuple(1 + index // 2 for index in range(len(arrays))))
    readout = tree.layers[-1:] if is_an_mlp(net) else ()
    return f, tree, arrays, tree.selected(patterns, "wrt", readout)  # type: ignore[arg-type]


def function_of(
    name: str, net: AnyModel, params: Any, x: Inputs, wrt: Any, coupled: bool | None
) -> tuple[TracedFunction, list[Any]]:
    """The `Function` of a model on checked inputs like x, and the arrays of its `params`.

    With `coupled=None`, f is run on x to find out whether it mixes the examples of a batch. With
    False, a function that mixes them is refused. With True, it is taken to mix them.
    """
    f, tree, arrays, trained = split_model(name, net, params, x, wrt)
    dtype = jax.dtypes.canonicalize_dtype(dtype_of(arrays))
    shapes, batch = jax.eval_shape(lambda *given: given, arrays, x)
    if len(set(counts := [len(array) for array in jax.tree.leaves(x)])) > 1 and coupled is False:
        raise Refusal(JOINED.format(name, checks.listed(counts)))
    with trials.as_refusals(name):
        function = TracedFunction(name, f, tree, shapes, batch, trained, dtype)
    output = function.output
    # Graphs are joined into one batch, whose arrays have rows for nodes or edges.
    is_joined = set(counts) != set(getattr(output, "shape", ())[:1])
    if not getattr(output, "shape", ()) or (is_joined and not (coupled or counts[1:])):
        found = f"the shape {output.shape}" if hasattr(output, "shape") else "several things"
        raise Refusal(f"{name} must give one array with a row for each example, not {found}")
    trials.check_real(name, output)
    why = JOINED.format(name, checks.listed([*counts, len(output)])) if is_joined else None
    function.is_coupled = bool(coupled or why)
    if not is_traced(arrays, x, function.forward.consts):
        with jax.core.eval_context():
            trials.check_lookups(function, lambda: arrays, x)
    if not function.is_coupled:
        why = trials.why_coupled(name, function.apply, arrays, x)
    if why and coupled is False:
        raise Refusal(why)
    function.is_coupled |= bool(why)
    return function, arrays


class Kept(NamedTuple):
    """A function with copies of its parameters and inputs, for use in later calls.

    The copies outlive any donation or change of the originals, and lie on the same devices.
    """

    function: TracedFunction
    start: list[Array]
    x: Inputs
    numerics: Callable[[], Any]
    """Gives the context in which to compute: the dtype, the precision and any mesh of devices."""


def kept(net: AnyModel, params: Any, x: Any, wrt: Any) -> Kept:
    """Trace the model and copy `params` and x, for `ntk_operator` or a `Watch` to use later."""
    # A new array shows any mesh of `jax.set_mesh`, which JAX 0.7 has no function to give.
    no_mesh = jax.sharding.Mesh(np.empty((), object), ())
    dtype, mesh = dtype_of(params), getattr(jnp.zeros(1).sharding, "mesh", no_mesh)

    @contextmanager
    def numerics() -> Iterator[None]:
        with float64() if dtype == np.float64 else full_precision(), jax.set_mesh(mesh):
            yield

    x = jax.tree.map(np.array, inputs.cast(tree_inputs(x, name="x")[0], dtype))
    with numerics():
        function, arrays = function_of("f", net, params, x, wrt, coupled=None)
        start = [jnp.array(np.asarray(a) if getattr(a, "weak_type", False) else a) for a in arrays]
    return Kept(function, jax.block_until_ready(start), x, numerics)
