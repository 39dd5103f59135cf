"""Exact spectra of the relu and erf kernels.

Projecting K(u) on a Gegenbauer polynomial cancels away all digits at high degree. Integrating by
parts k times (Rodrigues' formula) leaves an integral that does not cancel:

    λ_k = E_u[ K⁽ᵏ⁾(u) (1 - u²)ᵏ ] / ( 2ᵏ ((d - 1)/2)_k )

Here u is the cosine between two inputs, d is their dimension, and (·)_k is the rising factorial.
The derivatives come from carrying Taylor series in u through the kernel's layer recursion. A
`Series` is an array whose row i holds the coefficient of εⁱ, so that row 0 is the value. It has a
column for each node of the quadrature over u.

A layer computes the pre-activation z = a h W + c b from its input h, and `layer_scales` gives its
factors a and c. `kind` is "ntk" or "nngp", and `radius` is the inputs' length.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab._util.checks import Refusal
from ntklab.config.descriptions.mlp import MLP, layer_scales
from ntklab.theory import series, sphere
from ntklab.theory.series import Series
from ntklab.theory.spectrum import Spectrum

AGREEMENT = 2e-10  # the relative difference below which two successive quadrature rules agree
NODES = (64, 128, 256, 512, 1024, 2048, 4096)  # the sizes of those rules, in the order tried


class Moments(NamedTuple):
    """The second moments of one unit at two inputs of the same length."""

    variance: float
    covariance: Series
    gap: Float[np.ndarray, " node"]
    """variance - covariance, stored separately: the subtraction loses digits at small angles."""


def _through_relu(z: Moments) -> tuple[Moments, Series]:
    """The moments of φ(z), and E[φ'(z) φ'(z')]: the arc-cosine kernels.

    The second is the `slope` of E[φ(z) φ(z')] as a function of the covariance of z and z'.
    """
    cosine, versine = z.covariance / z.variance, z.gap / z.variance
    sine_squared = versine * (2 - versine)
    sine = np.sqrt(sine_squared)
    angle = np.arctan2(sine, cosine[0])
    # `compose(F(x₀), series of F'(x), x)` integrates the chain rule, to give the series of F(x).
    # `arcsine_slope(x, 1 - x₀²)` is the series of 1 / √(1 - x²), the derivative of π - arccos x.
    slope = series.compose(np.pi - angle, series.arcsine_slope(cosine, sine_squared), cosine)
    slope /= 2 * np.pi
    value = z.covariance[0] * slope[0] + z.variance * sine / (2 * np.pi)
    taylor = angle**3 / 3 * (1 - angle**2 / 10 + angle**4 / 280)
    cubic = np.where(angle < 0.02, taylor, sine - angle * cosine[0])  # sin t - t cos t
    gap = z.variance / 2 * (versine - cubic / np.pi)
    return Moments(z.variance / 2, series.compose(value, slope, z.covariance), gap), slope


def _through_erf(z: Moments) -> tuple[Moments, Series]:
    """The moments of φ(z) for φ = erf, and the series of E[φ'(z) φ'(z')].

    E[φ(z) φ(z')] = (2/π) arcsin(covariance / (variance + 1/2)), in the moments of z.
    """
    scale = z.variance + 0.5
    sine, below_one = z.covariance / scale, (z.gap + 0.5) / scale
    slope = 2 / (np.pi * scale) * series.arcsine_slope(sine, below_one * (2 - below_one))
    variance, value = (2 / np.pi * np.arcsin(x) for x in (z.variance / scale, sine[0]))
    return Moments(variance, series.compose(value, slope, z.covariance), variance - value), slope


THROUGH = {"relu": _through_relu, "erf": _through_erf}


def kernel_series(
    net: MLP,
    dim: int,
    radius: float,
    kind: str,
    width: int,
    angle: Float[np.ndarray, " node"],
    stride: Float[np.ndarray, " node"],
    order: int,
) -> Series:
    """The Taylor coefficients in ε of K(cos(angle) + stride·ε), up to `order`."""
    input_variance = radius**2 / dim
    input_covariance = np.zeros((order + 1, len(angle)))
    input_covariance[0] = input_variance * np.cos(angle)
    input_covariance[1:2] = input_variance * stride
    h = Moments(input_variance, input_covariance, input_variance * 2 * np.sin(angle / 2) ** 2)
    one = np.eye(order + 1, 1)  # the series of the constant 1
    w_var, b_var = net.w_std**2, net.b_std**2 * net.bias
    carried = np.zeros_like(input_covariance)  # the NTK of the layers below, as it reaches h
    for layer, scales in enumerate(layer_scales(net, dim, width)):
        z = Moments(w_var * h.variance + b_var, w_var * h.covariance + b_var * one, w_var * h.gap)
        ntk = scales.a**2 * scales.fan_in * h.covariance + scales.c**2 * one + w_var * carried
        if layer < net.depth:
            h, slope = THROUGH[net.activation](z)
            carried = series.product(slope, ntk)
    # The network's output is multiplied by width ** output_power. That power is 0 except under muP.
    return (ntk if kind == "ntk" else z.covariance) * width ** (2 * net.scaling.output_power)


def _exact_zeros(net: MLP, kind: str, max_degree: int) -> Bool[np.ndarray, " degree"]:
    """Which degrees vanish. Without biases erf is odd, and one ReLU layer is linear plus even."""
    k = np.arange(max_degree + 1)
    first_layer = layer_scales(net, 1, 1)[0]
    # Biases count if they start at random (`b_start` is b's deviation), or in the NTK if c > 0.
    if first_layer.b_start > 0 or (first_layer.c > 0 and kind == "ntk"):
        return np.zeros(len(k), bool)
    if net.activation == "erf":
        return k % 2 == 0
    return (k % 2 == 1) & (k > 1) & (net.depth == 1)


def exact_spectrum(
    net: MLP, dim: int, max_degree: int, radius: float, kind: str, width: int
) -> Spectrum:
    """The spectrum by Rodrigues' formula, with the nodes doubled until two results agree."""
    zeros = _exact_zeros(net, kind, max_degree)
    # The cosine at which the first layer's kernel is singular. The series' variable is scaled by
    # it, which keeps the coefficients within float64's range. The prefactor below undoes that.
    singularity = 1.0 if net.activation == "relu" else 1 + dim / (2 * (net.w_std * radius) ** 2)
    previous = np.full(max_degree + 1, np.nan)
    with np.errstate(all="ignore"):
        for nodes in NODES:
            angle, weight = sphere.angle_rule(dim, max_degree, nodes)
            # With this stride, coefficient k is K⁽ᵏ⁾(u) (1 - u²)ᵏ / 2ᵏ, times singularityᵏ / k!.
            stride = singularity * np.sin(angle) ** 2 / 2
            mean = kernel_series(net, dim, radius, kind, width, angle, stride, max_degree) @ weight
            settled = zeros | ((mean > 1e-290) & (abs(previous / mean - 1) < AGREEMENT))
            if settled.all():
                break
            previous = mean
        else:
            failed = int(np.argmin(settled))
            raise Refusal(
                f"the eigenvalue of degree {failed} cannot be computed to 1e-9 in float64 for this "
                f"network; ask for a max_degree below {failed}, or set a tiny b_std to 0"
            )
        k = np.arange(max_degree)
        log_prefactor = np.cumsum(np.log((k + 1) / ((k + (dim - 1) / 2) * singularity)))
        log_values = np.where(zeros, -np.inf, np.log(mean) + np.r_[0, log_prefactor])
        trace = kernel_series(net, dim, radius, kind, width, np.zeros(1), np.zeros(1), 0).item()
    log_counts = sphere.log_degeneracy(dim, max_degree)
    return Spectrum(log_values, log_counts, _tail(trace, np.exp(log_values + log_counts)), dim)


def _tail(trace: float, mass: Float[np.ndarray, " degree"]) -> float:
    """The trace beyond the last degree, `trace - mass.sum()`, to within 1e-11 of the trace.

    The trace is K(x, x). A degree's `mass` is its part of that: λ_k times its number of harmonics.

    A difference below 1e-11 of it is rounding error, which would pass for a ridge. Only masses that
    decay geometrically leave so little, so their series is extrapolated instead, two degrees at a
    time because of parity.
    """
    remainder, resolution = float(trace - mass.sum()), 1e-11 * trace
    last_pair, pair_before = mass[-2:].sum(), mass[-4:-2].sum()
    if remainder > resolution or not last_pair < pair_before:
        return max(remainder, 0.0)
    return float(min(last_pair * (last_pair / (pair_before - last_pair)), resolution))
