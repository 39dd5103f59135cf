"""The public function `rescale`: muP or NTK scaling for a model in the user's own loop."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ntklab import checks, references
from ntklab.autodiff import inputs, parameters, trials
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import full_precision, times
from ntklab.checks import Refusal
from ntklab.families.building import Functions, functions_of
from ntklab.families.doubts import doubts_on
from ntklab.families.given import tree_inputs
from ntklab.families.growth import Growth, Rescaling
from ntklab.families.rescaled import mark_gains, paths_by_name
from ntklab.model.parameterizations import RESCALED_OUTPUT

TRIAL_STEPS = 130  # enough to get past a rate of zero, and an accumulation of gradients
KEEPS_WEIGHTS = (
    "this optimizer cannot be rescaled: it keeps a copy of the weights, as a schedule-free one "
    "does, and would get them in other units. Use sgd, adam or adamw"
)
NOT_ENTRYWISE = (
    "this optimizer cannot be rescaled: its update of one weight depends on the others, "
    "as that of lamb, adafactor or muon does, or of clipping by a norm. Use sgd, adam or "
    "adamw, and put any clipping outside: optax.chain(optax.clip_by_global_norm(1.0), wrap(...))"
)


class Rescaled(NamedTuple):
    """What `rescale` returns.

    Attributes:
        init: `init(key)` gives the parameters, in the model's own form, at their rescaled sizes.
            A batch x may follow the key.
        apply: `apply(params, x)` gives the rescaled outputs, in evaluation mode; an NNX module
            stays in its own mode. With any further arguments it calls the model's own `apply`
            with them, and rescales the outputs, which must come first.
        wrap: Takes an optax optimizer with the rate that suits the base width, and gives the one
            for this width. That takes all of the parameters, or just the weights among them.
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]
    wrap: Callable[[optax.GradientTransformation], optax.GradientTransformation]


def _rescaled_apply(functions: Functions, rescaling: Rescaling) -> Callable[..., Any]:
    """`Rescaled.apply`. It marks the weights with their gains, by which a `Watch` weights them."""

    def rescaled(params: Any, *arguments: Any, **keywords: Any) -> Any:
        mark_gains(rescaling, functions.weights_in, params)
        is_plain = len(arguments) == 1 and not keywords and not parameters.is_nnx(params)
        apply = functions.apply if is_plain else functions.own_apply
        result = (apply or functions.apply)(params, *arguments, **keywords)
        if isinstance(result, tuple):
            return times(result[0], rescaling.output), *result[1:]
        return times(result, rescaling.output)

    return rescaled


def _check_is_entrywise(optimizer: Any, params: Any) -> None:
    """Refuse an optimizer that mixes the entries of its arrays, or keeps a copy of the weights.

    It is tried on small arrays in the tree of `params`. The first entry of each is held fixed.
    """
    rng, structure = np.random.default_rng(0), jax.tree.structure(params)
    shapes = [(3,) * np.ndim(leaf) for leaf in jax.tree.leaves(params)]
    usual = [rng.standard_normal((2, math.prod(shape)), np.float32) for shape in shapes]
    others = [np.c_[pair[:, :1], 30 * pair[:, 1:] ** 3] for pair in usual]

    @jax.jit
    def trial(pairs: list[Array]) -> tuple[Any, Any]:
        weights, gradients = (
            jax.tree.unflatten(
                structure, [pair[side].reshape(s) for pair, s in zip(pairs, shapes, strict=True)]
            )
            for side in (0, 1)
        )

        def step(state: Any, _: Any) -> tuple[Any, list[Array]]:
            updates, state = optimizer.update(gradients, state, weights)
            return state, [update.ravel()[0] for update in jax.tree.leaves(updates)]

        state = optimizer.init(weights)
        floats = [a for a in jax.tree.leaves(state) if jnp.issubdtype(a.dtype, jnp.floating)]
        return floats, jax.lax.scan(step, state, length=TRIAL_STEPS)[1]

    with jax.core.eval_context(), jax.numpy_rank_promotion("allow"):
        (state, one), (other_state, two) = jax.device_get((trial(usual), trial(others)))
    if not np.allclose(one, two, rtol=1e-3, atol=0):
        raise Refusal(NOT_ENTRYWISE)
    if not all(map(np.array_equal, state, other_state)):
        raise Refusal(KEEPS_WEIGHTS)


def _is_checked(optimizer: Any, params: Any) -> bool:
    """Call `_check_is_entrywise`. Return False if the optimizer cannot run on these stand-ins."""
    try:
        _check_is_entrywise(optimizer, params)
    except Refusal:
        raise
    except Exception:  # one with a mask needs the model's own tree, and some need the loss
        return False
    return True


def _wrap(rescaling: Rescaling, weights_in: str | None, optimizer: Any) -> Any:
    """The optimizer, with the gradients and the updates scaled as `rescaling` says.

    It sees each weight divided by the factor on its update, so a decay keeps its strength.
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise Refusal("wrap takes an optimizer that is already made, as in wrap(optax.adam(1e-3))")
    if not isinstance(optimizer, optax.GradientTransformation):  # such as MultiSteps
        optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)
    is_checked = _is_checked(optimizer, [np.zeros((1, 1))] * 2)
    inner, by_name = optax.with_extra_args_support(optimizer), paths_by_name(rescaling, weights_in)

    def scaled(tree: Any, factor_of: Callable[[str], float]) -> Any:
        pairs, structure = jax.tree.flatten_with_path(tree)
        paths = [by_name.get(parameters.path_text(path)) for path, _ in pairs]
        if None in paths and not set(rescaling.roles) <= set(paths):
            raise Refusal(
                "these are not the parameters that rescale's init gives, whose weights are "
                f"{checks.listed(rescaling.roles, 4)}"
            )
        factors = [1 if path is None else factor_of(path) for path in paths]
        return jax.tree.unflatten(structure, list(map(times, [leaf for _, leaf in pairs], factors)))

    def shown(params: Any) -> Any:
        return scaled(params, lambda path: 1 / rescaling.update(path))

    def init(params: Any) -> Any:
        state = inner.init(shown(params))
        if not (is_checked or _is_checked(optimizer, params)):
            checks.warn("this optimizer could not be tried; it must treat each weight by itself")
        return state

    def update(gradients: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        updates, state = inner.update(
            scaled(gradients, rescaling.gradient), state, shown(params), **extras
        )
        return scaled(updates, rescaling.update), state

    return optax.GradientTransformationExtraArgs(init, update)


def rescale(
    build: Callable[..., Any],
    x: Inputs,
    width: int,
    base_width: int,
    to: str = "mup",
    *,
    outputs: int | None = None,
) -> Rescaled:
    """A model at this width under muP or NTK scaling, for your own loop: (init, apply, wrap).

    Let m = width / base_width, and a = 1 for muP or 1/2 for NTK scaling. For an array of which n
    axes grow with the width,

        its initial size is that at the base width, times m^(-1/2) if n = 2,
        its rate is multiplied by m^(2a - n) under SGD, and by m^(a - n) under Adam,

    and the output is multiplied by m^(-a). At the base width nothing changes. ε is scaled with the
    gradients, and AdamW's decay takes the same share of each weight at any width.

    Args:
        build: As for `Model`: it takes the width, and perhaps `outputs` and `rngs`.
        x: A batch of inputs, for their shapes.
        width: The width that is wanted.
        base_width: The width at which the model is as its author wrote it.
        to: "mup" or "ntk".
        outputs: Passed on to `build`. If that needs it and it is omitted, it is 1.

    >>> import jax, optax, ntklab
    >>> def build(width):
    ...     def init(key, x):
    ...         return [jax.random.normal(key, s) / s[0] ** 0.5 for s in [(3, width), (width, 1)]]
    ...     return init, lambda w, x: jax.nn.relu(x @ w[0]) @ w[1]
    >>> init, apply, wrap = ntklab.rescale(build, np.ones((2, 3)), width=256, base_width=64)
    >>> params, optimizer = init(jax.random.key(0)), wrap(optax.adam(1e-3))
    >>> round(float(params[1].std()) * 8)  # the readout keeps its size at the base width
    1
    """
    width, base = checks.whole("width", width), checks.whole("base_width", base_width)
    a = -RESCALED_OUTPUT[checks.choice("to", to, RESCALED_OUTPUT)]
    if not callable(build):
        raise Refusal(f"build must be a function of the width, not {type(build).__name__}")
    given, name = inspect.signature(build).parameters, references.name_of(build).rpartition(":")[2]
    needed = [key for key, p in given.items() if p.default is p.empty and key != "rngs"]
    count = [checks.whole("outputs", 1 if outputs is None else outputs)]
    more = count if outputs is not None or len(needed) > 1 else []

    def functions_at(width: int) -> Functions:
        return functions_of(
            name, build, {"width": width} | dict(zip(["outputs"], more, strict=False))
        )

    x = jax.tree.map(jnp.asarray, inputs.first(tree_inputs(x, name="x")[0], 2))
    with trials.as_refusals(name), full_precision():
        growth = Growth(name, functions_at, x, base)
        functions, rescaling = functions_at(width), growth.at(width, a)
        for doubt in doubts_on(growth, to == "mup"):
            checks.warn(doubt.text)

    def init(key: Array, x: Inputs = x) -> Any:
        tree, arrays = functions.split(name, functions.init(key, x))
        factors = [rescaling.resizing.get(path, 1) for path in tree.paths]
        return tree.joined(list(map(times, arrays, factors)))

    wrap = partial(_wrap, rescaling, functions.weights_in)
    return Rescaled(init, _rescaled_apply(functions, rescaling), wrap)
