"""The infinite-width kernel as a power series, for a smooth activation without a closed form.

For Gaussian u and v with variances q and q' and correlation ρ, Mehler's formula gives

    E[φ(u) φ(v)] = Σ_n a_n(q) a_n(q') ρⁿ,    a_n(q) = E[φ(√q z) h_n(z)]

with h_n the orthonormal Hermite polynomials. The a_n cost one quadrature for each input, and an
entry of the kernel then costs two operations a term. φ is the activation, and z is standard normal.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ntklab._util.checks import Refusal
from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.kernels import _neural_tangents

# tanh's kernel is good to about 1e-9 with TERMS_PER_VARIANCE terms for each unit of the
# pre-activations' variance. A variance above MOST_VARIANCE is refused.
TERMS_PER_VARIANCE, FEWEST_TERMS, MOST_VARIANCE = 64, 160, 40.0
MOST_TERMS = int(TERMS_PER_VARIANCE * MOST_VARIANCE)


def terms_for(activation: str, variance: float) -> int:
    """How many terms the series needs, for pre-activations of at most this variance."""
    if variance > MOST_VARIANCE:
        raise Refusal(
            f"the {activation} kernel cannot be integrated accurately at a pre-activation variance "
            f"of {variance:.3g}, only up to {MOST_VARIANCE:g}; scale the inputs down, lower "
            "model.w_std, or use erf"
        )
    doublings = math.ceil(math.log2(max(1, TERMS_PER_VARIANCE * variance / FEWEST_TERMS)))
    return FEWEST_TERMS * 2**doublings


@cache
def _rule(terms: int) -> tuple[Float[np.ndarray, " node"], Float[np.ndarray, "term node"]]:
    """A quadrature for the a_n: its nodes z_i, and its weights times h_n(z_i).

    It is the trapezoid rule, which is exact to rounding at this spacing.
    """
    nodes, spacing = np.linspace(-12, 12, 18 * math.isqrt(terms), retstep=True)
    weighted = np.zeros((terms + 1, len(nodes)))
    weighted[1] = spacing * np.exp(-(nodes**2) / 2) / math.sqrt(2 * math.pi)
    for n in range(1, terms):
        weighted[n + 1] = (nodes * weighted[n] - math.sqrt(n - 1) * weighted[n - 1]) / math.sqrt(n)
    return nodes, weighted[1:]


def _mean_product(
    function: Callable[[Array], Array], terms: int, covariance: Array, q1: Array, q2: Array
) -> Array:
    """E[φ(u) φ(v)] for φ = `function`, and Gaussian scalars u and v of variances q1 and q2.

    The result is NaN if either variance needs a series longer than `terms`.
    """
    nodes, weighted = (jnp.asarray(part, covariance.dtype) for part in _rule(terms))
    deviations = [jnp.sqrt(jnp.maximum(q, 1e-30)) for q in (q1, q2)]
    left, right = (weighted @ function(deviation * nodes) for deviation in deviations)
    rho = covariance / deviations[0] / deviations[1]

    def horner(total: Array, a: tuple[Array, Array]) -> tuple[Array, None]:
        return total * rho + a[0] * a[1], None

    total, _ = lax.scan(horner, jnp.zeros_like(rho), (left, right), reverse=True, unroll=16)
    return jnp.where(jnp.maximum(q1, q2) * TERMS_PER_VARIANCE <= 1.001 * terms, total, jnp.nan)


def activation_layer(activation: str, terms: int = MOST_TERMS) -> tuple[Callable[..., Any], ...]:
    """The activation as a stax layer: neural-tangents' own, or one with a series of `terms`."""
    stax, row = _neural_tangents.load("stax"), ACTIVATIONS[activation]
    if row.layer:
        return row.layer(stax)
    duals = (partial(_mean_product, function, terms) for function in (row.function, row.slope))
    return stax.Elementwise(row.function, *duals)
