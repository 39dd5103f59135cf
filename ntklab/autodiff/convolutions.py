"""Make the convolutions inside a compiled loop fast on a CPU.

XLA has a fast routine for a convolution whose axes are in one standard order, and transposes others
into that order, but not inside a loop. Those of a backward pass are never in that order. Without
this module, a step of the ResNet in examples/ takes ten times as long.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from ntklab.autodiff.jax_tools import current_device
from ntklab.autodiff.jaxprs import with_rewritten

CONVOLUTION = "conv_general_dilated"


def _in_standard_order(eqn: core.JaxprEqn) -> core.JaxprEqn:
    """This convolution as a call of one on (batch, *space, channels) and (*space, in, out)."""
    image, window, result = eqn.params["dimension_numbers"]
    space = range(len(image) - 2)
    by_example = (0, len(space) + 1, *(axis + 1 for axis in space))
    standard = lax.ConvDimensionNumbers(
        by_example, (len(space) + 1, len(space), *space), by_example
    )

    def convolve(x: Array, w: Array) -> Array:
        x = jnp.transpose(x, (image[0], *image[2:], image[1]))
        w = jnp.transpose(w, (*window[2:], window[1], window[0]))
        y = eqn.primitive.bind(x, w, **eqn.params | {"dimension_numbers": standard})
        return jnp.transpose(y, np.argsort((result[0], *result[2:], result[1])).tolist())

    (call,) = jax.make_jaxpr(jax.jit(convolve))(*(variable.aval for variable in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def with_fast_convolutions(compute: Callable[[], Any]) -> Any:
    """The result of `compute()`, which is being traced. Call this outside any differentiation."""
    if current_device().platform != "cpu":
        return compute()
    return with_rewritten(compute, CONVOLUTION, _in_standard_order)
