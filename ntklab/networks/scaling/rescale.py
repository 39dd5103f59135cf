"""The public functions `rescale` and `coordinate_check`, for a model in the user's own loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs, trials
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import full_precision, scaled_by
from ntklab.config.descriptions.parameterizations import RESCALED_OUTPUT
from ntklab.networks.adapters.building import arguments_of, functions_of
from ntklab.networks.as_function import tree_inputs
from ntklab.networks.scaling.apply import RescaledApply
from ntklab.networks.scaling.check import check_at_usual_widths, refuse_unless_it_scales
from ntklab.networks.scaling.growth import Growth
from ntklab.networks.scaling.optimizers import is_adaptive, named_optimizer, scaled_optimizer
from ntklab.networks.scaling.rule import Rescaling, why_not_under_sgd
from ntklab.networks.scaling.subject import Subject
from ntklab.networks.scaling.traces import Traces
from ntklab.theory.coordinates import CoordinateCheck


class Rescaled(NamedTuple):
    """What `rescale` returns.

    Attributes:
        init: `init(key)` gives the parameters, in the model's own form, at their rescaled sizes.
            A batch x may follow the key.
        apply: `apply(params, x)` gives the rescaled outputs, in evaluation mode; an NNX module
            stays in its own mode. With any further arguments it calls the model's own `apply`
            with them.
        wrap: Takes an optax optimizer with the rate that suits the base width, and gives the one
            for this width. That takes all of the parameters, or just the weights among them.
            `wrap("muon", rate, **options)` gives Muon for the hidden matrices and Adam for the
            rest; the options are those of `optax.contrib.muon`.
    """

    init: Callable[..., Any]
    apply: Callable[..., Any]
    wrap: Callable[..., optax.GradientTransformation]


def _check_can_be_scaled(growth: Growth, a: float, optimizer: Any, params: Any) -> None:
    """Refuse an optimizer that the rule does not cover, or does not for this model."""
    is_mup_by_sgd = not is_adaptive(optimizer, params) and a == 1
    if is_mup_by_sgd and (why := why_not_under_sgd(growth.name, growth.sums.bottlenecks)):
        raise Refusal(why)


def _wrap(
    growth: Growth, rescaling: Rescaling, optimizer: Any, /, *given: Any, **named: Any
) -> Any:
    """`Rescaled.wrap`. The further arguments are those of muon."""
    weights_in = growth.traces[growth.base].functions.weights_in
    if isinstance(optimizer, str) and optimizer == "muon" and (given or "learning_rate" in named):
        made = named_optimizer(growth.traces, "muon", *given, **named)
        return scaled_optimizer(made, rescaling, weights_in, is_muon=True)
    if given or named or not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise Refusal(
            "wrap takes an optimizer that is already made, as in wrap(optax.adam(1e-3)); or "
            'wrap("muon", rate)'
        )
    if not isinstance(optimizer, optax.GradientTransformation):  # such as MultiSteps
        optimizer = optax.GradientTransformation(optimizer.init, optimizer.update)

    def is_checked(params: Any) -> bool:
        try:
            _check_can_be_scaled(growth, rescaling.a, optimizer, params)
        except Refusal:
            raise
        except Exception:  # one with a mask needs the model's own tree
            return False
        return True

    was_checked = is_checked([np.zeros((2, 2), np.float32)] * 2)
    scaled = scaled_optimizer(optimizer, rescaling, weights_in)

    def init(params: Any) -> Any:
        state = scaled.init(params)
        if not (was_checked or is_checked(params)):
            checks.warn("this optimizer could not be tried; it must treat each weight by itself")
        return state

    return optax.GradientTransformationExtraArgs(init, scaled.update)


def _traces_of(build: Any, x: Inputs, base_width: int, outputs: int | None) -> Traces:
    """The model that the arguments of `rescale` describe. `x` is checked already."""
    base = checks.whole("base_width", base_width)
    checks.not_torch("build", build)
    if not callable(build):
        raise Refusal(f"build must be a function of the width, not {type(build).__name__}")
    name = references.name_of(build).rpartition(":")[2]
    needed = [each for each in arguments_of(build) if each.default is each.empty]
    needed = [each for each in needed if each.name != "rngs"]
    count = checks.whole("outputs", 1 if outputs is None else outputs)
    more = {"outputs": count} if outputs is not None or len(needed) > 1 else {}
    traces = Traces(name, lambda width: functions_of(name, build, {"width": width} | more), x, base)
    with jax.core.eval_context():
        traces.functions_at(base).check(x)
    return traces


def _first_inputs(x: Any) -> Inputs:
    with jax.ensure_compile_time_eval():
        return jax.tree.map(jnp.asarray, inputs.first(tree_inputs(x, name="x")[0], 2))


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

    Let r = width / base_width, and a = 1 for muP or 1/2 for NTK scaling. For an array of which n
    axes grow with the width,

        its initial size is that at the base width, times r^(-1/2) if n = 2,
        its rate is multiplied by r^(2a - n) under SGD, and by r^(a - n) under Adam,

    and every product that sums over the width into a fixed size is multiplied by r^(-a): a readout,
    a router or a latent code. At the base width nothing changes. ε is scaled with the gradients,
    and AdamW's decay takes the same share of each weight at any width.

    It makes a short `coordinate_check`, and refuses a model that fails it.

    Args:
        build: As for `Model`: it takes the width, and perhaps `outputs` and `rngs`. The model may
            return an array, or a tuple or a dict of them.
        x: A batch of inputs. The model is tried on the first two.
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
    width, x = checks.whole("width", width), _first_inputs(x)
    a = -RESCALED_OUTPUT[checks.choice("to", to, RESCALED_OUTPUT)]
    traces = _traces_of(build, x, base_width, outputs)
    with trials.as_refusals(traces.name), full_precision(), jax.core.eval_context():
        rescaling = (growth := Growth(traces)).at(width, a)
        refuse_unless_it_scales(growth, a, x, width)
    functions = traces[width].functions

    def init(key: Array, x: Inputs = x) -> Any:
        tree, arrays = functions.split(traces.name, functions.init(key, x))
        factors = [rescaling.resizing.get(path, 1) for path in tree.paths]
        return tree.joined(list(map(scaled_by, arrays, factors)))

    return Rescaled(
        init, RescaledApply(functions, growth, rescaling), partial(_wrap, growth, rescaling)
    )


def coordinate_check(
    build: Callable[..., Any],
    x: Inputs,
    base_width: int,
    to: str | None = "mup",
    *,
    optimizer: Any = "adam",
    outputs: int | None = None,
    widths: Sequence[int] | None = None,
    learning_rate: float | None = None,
) -> CoordinateCheck:
    """Does this model follow muP? Take three steps at a few widths, and measure every layer.

    Each layer's initial size, and its change in those steps, is fitted as width^p. Under muP no p
    is above 0, and no layer's own update fades. The loss is c · f(x) for a random direction c, so
    no labels are needed.

    Args:
        build: As for `rescale`.
        x: A batch of inputs. The model is tried on the first two.
        base_width: The width at which the model is as its author wrote it.
        to: "mup" or "ntk", to rescale the model and check that. None checks it as it is written
            against muP, such as one that you have scaled yourself.
        optimizer: A name, as in `Training`. Or an optax optimizer; or a function from the width to
            one, for rates of your own. It gets the weights as a dict, by their paths.
        outputs: As for `rescale`.
        widths: They must span a factor of 4. Omitted: three that are cheap to try, over a factor
            of up to 16. For a large model they lie below the base width.
        learning_rate: A named optimizer's rate at the base width. Omitted: 0.03 / base_width.

    >>> import jax, ntklab
    >>> def build(width):
    ...     def init(key, x):
    ...         return [jax.random.normal(key, s) / s[0] ** 0.5 for s in [(3, width), (width, 1)]]
    ...     return init, lambda w, x: jax.nn.relu(x @ w[0]) @ w[1]
    >>> ntklab.coordinate_check(build, np.eye(3), base_width=32, to=None).first_broken
    '1'
    """
    x = _first_inputs(x)
    a = -RESCALED_OUTPUT[checks.choice("to", "mup" if to is None else to, RESCALED_OUTPUT)]
    traces = _traces_of(build, x, base_width, outputs)
    rate = checks.optional(checks.positive)("learning_rate", learning_rate)
    if not isinstance(given := optimizer, str):
        if rate or not (hasattr(given, "update") or callable(given)):
            raise Refusal(
                "optimizer must be a name, an optax optimizer, or a function from the width to "
                "one; and learning_rate goes only with a name"
            )
        optimizer = (lambda _: given) if hasattr(given, "update") else given
    with trials.as_refusals(traces.name), full_precision(), jax.core.eval_context():
        growth = None if to is None else Growth(traces)
        if growth and not isinstance(optimizer, str):
            _check_can_be_scaled(growth, a, optimizer(traces.base), _stand_ins(growth))
        return check_at_usual_widths(Subject(traces, growth, a, optimizer, x, rate), widths)


def _stand_ins(growth: Growth) -> dict[str, Any]:
    return {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in growth.shapes.items()}
