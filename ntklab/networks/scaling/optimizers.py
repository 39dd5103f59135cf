"""Give an optax optimizer the factors of muP or of NTK scaling, or refuse one that they do not fit.

As the width grows, each weight's gradient and update are multiplied by powers of the width, so that
a learning rate which suits the base width suits every width. A `Rescaling`, from `scaling.rule`,
has those factors by each weight's path; its `roles` list the paths. They are right only for an
optimizer that updates each entry by itself, as SGD and Adam do, and for ntklab's own Muon.

`Traces` holds the model's computation at each width. `weights_in` is the key under which a model's
variables hold its weights, such as "params"; or None.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.autodiff import parameters
from ntklab.autodiff.graph import Graph, Operation, Value
from ntklab.autodiff.jax_tools import scaled_by
from ntklab.autodiff.sites import ALL_PRODUCTS
from ntklab.config.training import OPTIMIZERS
from ntklab.networks.scaling.muon import hidden_matrices, muon
from ntklab.networks.scaling.rule import Rescaling
from ntklab.networks.scaling.traces import Traces

# Operations that mix an array's entries, and those by which an optimizer undoes a gradient's size.
MIXING = {*ALL_PRODUCTS, "reduce_sum", "reduce_max", "reduce_min", "sort", "top_k", "cumsum"}
MIXING |= {"eigh", "svd", "qr"}
NORMALIZING = {"sqrt", "rsqrt", "sign", "pow", "atan2"}

KEEPS_WEIGHTS = (
    "this optimizer cannot be rescaled: it keeps a copy of the weights, as a schedule-free one "
    "does, and would get them in other units. Use sgd, adam or adamw"
)
NOT_ENTRYWISE = (
    "this optimizer cannot be rescaled: its update of one weight depends on the others, as that of "
    "lamb, adafactor or optax's muon does, or of clipping by a norm. Use sgd, adam, adamw or "
    'wrap("muon", rate), and put any clipping outside: '
    "optax.chain(optax.clip_by_global_norm(1.0), wrap(...))"
)
COUPLED_DECAY = (
    "this optimizer cannot be rescaled: it adds a weight decay to the gradient before it "
    "normalizes that, and such a decay has no limit at large width. Use adamw"
)


def _normalizes(operation: Operation, sources: set[Value]) -> bool:
    if operation.name == "div":
        return operation.inputs[1] in sources
    return operation.name in NORMALIZING and not sources.isdisjoint(operation.inputs)


def is_adaptive(optimizer: Any, params: Any) -> bool:
    """Whether an optimizer normalizes its gradient, as Adam does. Refuse it if it cannot be scaled.

    That is read from the computation of two steps, so it does not depend on whether a threshold is
    reached, and a rate may be traced. Only the shapes of `params` are used.
    """

    def second_update(gradients: Any, weights: Any, first_weights: Any) -> Any:
        state = optimizer.init(first_weights)
        for _ in range(2):
            updates, state = optimizer.update(gradients, state, weights)
        return updates

    shapes = jax.tree.map(lambda w: jax.ShapeDtypeStruct(np.shape(w), jnp.result_type(w)), params)
    with jax.numpy_rank_promotion("allow"):
        graph = Graph(second_update, shapes, shapes, shapes)
    count = len(graph.inputs) // 3
    of_gradients, of_weights, of_first = (
        graph.downstream(graph.inputs[first : first + count], lambda op: op.outputs[0].is_float)
        for first in (0, count, 2 * count)
    )
    of_either = of_gradients | of_weights
    if any(op.name in MIXING and of_either.intersection(op.inputs) for op in graph.operations):
        raise Refusal(NOT_ENTRYWISE)
    if not of_first.isdisjoint(graph.outputs):
        raise Refusal(KEEPS_WEIGHTS)
    if any(_normalizes(operation, of_weights) for operation in graph.operations):
        raise Refusal(COUPLED_DECAY)
    return any(_normalizes(operation, of_gradients) for operation in graph.operations)


def paths_by_name(paths: Any, weights_in: str | None) -> dict[str, str]:
    """Map each name under which an optimizer may meet a weight to that weight's full path.

    It may get the weights without their container, or NNX's arrays without their wrappers. So
    "dense/kernel" maps to "params/dense/kernel", or to "dense/kernel/value".
    """
    found = dict[str, str]()
    for path in paths:
        for name in path, path.removeprefix(f"{weights_in or 'params'}/"):
            found |= {name: path, name.removesuffix("/value"): path}
    return found


def named_optimizer(traces: Traces, name: str, learning_rate: Any, **options: Any) -> Any:
    """optax's optimizer of this name; or for muon, the one for this model's hidden matrices."""
    if checks.choice("optimizer", name, OPTIMIZERS) != "muon":
        return getattr(optax, name)(learning_rate, **options)
    for option in filter(
        options.get, ["consistent_rms", "adaptive", "muon_weight_dimension_numbers"]
    ):
        raise Refusal(f"muon's option {option} changes how its update goes with the width; omit it")
    matrices = hidden_matrices(traces)
    by_name = paths_by_name(matrices, traces[traces.base].functions.weights_in)
    return muon(lambda _, path: matrices.get(by_name.get(path, "")), learning_rate, **options)


def scaled_optimizer(
    optimizer: Any, rescaling: Rescaling, weights_in: str | None, is_muon: bool = False
) -> optax.GradientTransformationExtraArgs:
    """The optimizer, with the gradients and the updates scaled as `rescaling` says.

    It sees each weight divided by the factor on its update, so a decay keeps its strength.
    """
    inner = optax.with_extra_args_support(optimizer)
    by_name = paths_by_name(rescaling.roles, weights_in)

    def scaled(tree: Any, factor_of: Callable[[str], float]) -> Any:
        pairs, structure = jax.tree.flatten_with_path(tree)
        paths = [by_name.get(parameters.path_text(path)) for path, _ in pairs]
        if None in paths and not set(rescaling.roles) <= set(paths):
            raise Refusal(
                "these are not the parameters that rescale's init gives, whose weights are "
                f"{checks.listed(rescaling.roles, 4)}"
            )
        factors = [1 if path is None else factor_of(path) for path in paths]
        return jax.tree.unflatten(
            structure, list(map(scaled_by, [leaf for _, leaf in pairs], factors))
        )

    def as_inner_sees(params: Any) -> Any:
        return scaled(params, lambda path: 1 / rescaling.update(path, is_muon))

    def update(gradients: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        updates, state = inner.update(
            scaled(gradients, rescaling.gradient), state, as_inner_sees(params), **extras
        )
        return scaled(updates, lambda path: rescaling.update(path, is_muon)), state

    return optax.GradientTransformationExtraArgs(
        lambda params: inner.init(as_inner_sees(params)), update
    )
