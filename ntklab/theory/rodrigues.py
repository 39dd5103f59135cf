"""Exact spectra of the relu and erf kernels.

Projecting K(z) on a Gegenbauer polynomial cancels away all digits at high degree. Integrating by
parts k times (Rodrigues' formula) leaves an integral that does not cancel:

    λ_k = E_z[ K⁽ᵏ⁾(z) (1 - z²)ᵏ ] / ( 2ᵏ ((d - 1)/2)_k )

Here z is the cosine between two inputs, d is their dimension, and (a)_k is the rising factorial.
The derivatives come from carrying Taylor series through the kernel's layer recursion.
`layer_scales` gives the factors a and c of each layer z = a h W + c b, whose input is h. `kind` is
"ntk" or "nngp", and `radius` is the inputs' length.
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
    """The moments of φ(z), and E[φ'(z) φ'(z')]: the arc-cosine kernels."""
    cosine, versine = z.covariance / z.variance, z.gap / z.variance
    sine_squared = versine * (2 - versine)
    sine = np.sqrt(sine_squared)
    angle = np.arctan2(sine, cosine[0])
    slope = series.compose(np.pi - angle, series.arcsine_slope(cosine, sine_squared), cosine)
    slope /= 2 * np.pi
    value = z.covariance[0] * slope[0] + z.variance * sine / (2 * np.pi)
    taylor = angle**3 / 3 * (1 - angle**2 / 10 + angle**4 / 280)
    cubic = np.where(angle < 0.02, taylor, sine - angle * cosine[0])  # sin t - t cos t
    gap = z.variance / 2 * (versine - cubic / np.pi)
    return Moments(z.variance / 2, series.compose(value, slope, z.covariance), gap), slope


def _through_erf(z: Moments) -> tuple[Moments, Series]:
    """The moments of φ(z) for φ = erf, and the series of E[φ'(z) φ'(z')].

    With the covariance c and the variance q of z, E[φ(z) φ(z')] = (2/π) arcsin(c / (q + 1/2)).
    """
    scale = z.variance + 0.5
    sine, below_one = z.covariance / scale, (z.gap + 0.5) / scale
    slope = 2 / (np.pi * scale) * series.arcsine_slope(sine, below_one * (2 - below_one))
    variance, value = (2 / np.pi * np.arcsin(u) for u in (z.variance / scale, sine[0]))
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
    square = radius**2 / dim
    overlap = np.zeros((order + 1, len(angle)))
    overlap[0], overlap[1:2] = square * np.cos(angle), square * stride
    h = Moments(square, overlap, square * 2 * np.sin(angle / 2) ** 2)
    one = np.eye(order + 1, 1)
    w2, b2 = net.w_std**2, net.b_std**2 * net.bias
    carried = np.zeros_like(overlap)  # the NTK of the layers below, as it reaches h
    for layer, scales in enumerate(layer_scales(net, dim, width)):
        z = Moments(w2 * h.variance + b2, w2 * h.covariance + b2 * one, w2 * h.gap)
        ntk = scales.a**2 * scales.fan_in * h.covariance + scales.c**2 * one + w2 * carried
        if layer < net.depth:
            h, slope = THROUGH[net.activation](z)
            carried = series.product(slope, ntk)
    return (ntk if kind == "ntk" else z.covariance) * width ** (2 * net.scaling.output_power)


def _exact_zeros(net: MLP, kind: str, max_degree: int) -> Bool[np.ndarray, " degree"]:
    """Which degrees vanish. Without biases erf is odd, and one ReLU layer is linear plus even."""
    k = np.arange(max_degree + 1)
    first = layer_scales(net, 1, 1)[0]
    if first.b_start > 0 or (first.c > 0 and kind == "ntk"):
        return np.zeros(len(k), bool)
    if net.activation == "erf":
        return k % 2 == 0
    return (k % 2 == 1) & (k > 1) & (net.depth == 1)


def exact_spectrum(
    net: MLP, dim: int, max_degree: int, radius: float, kind: str, width: int
) -> Spectrum:
    """The spectrum by Rodrigues' formula, with the nodes doubled until two results agree."""
    zeros = _exact_zeros(net, kind, max_degree)
    # Strides in proportion to the distance of K's singularity keep the coefficients in range.
    reach = 1.0 if net.activation == "relu" else 1 + dim / (2 * (net.w_std * radius) ** 2)
    previous = np.full(max_degree + 1, np.nan)
    with np.errstate(all="ignore"):
        for nodes in NODES:
            angle, weight = sphere.angle_rule(dim, max_degree, nodes)
            stride = reach * np.sin(angle) ** 2 / 2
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
        log_prefactor = np.cumsum(np.log((k + 1) / ((k + (dim - 1) / 2) * reach)))
        log_values = np.where(zeros, -np.inf, np.log(mean) + np.r_[0, log_prefactor])
        trace = kernel_series(net, dim, radius, kind, width, np.zeros(1), np.zeros(1), 0).item()
    log_counts = sphere.log_degeneracy(dim, max_degree)
    return Spectrum(log_values, log_counts, _tail(trace, np.exp(log_values + log_counts)), dim)


def _tail(trace: float, mass: Float[np.ndarray, " degree"]) -> float:
    """The trace beyond the last degree, `trace - mass.sum()`, to within 1e-11 of the trace.

    A smaller difference is rounding error, which would pass for a ridge. Only masses that decay
    geometrically leave so little, so their series is extrapolated instead, two degrees at a time
    because of parity.
    """
    left, resolution = float(trace - mass.sum()), 1e-11 * trace
    last, before = mass[-2:].sum(), mass[-4:-2].sum()
    if left > resolution or not last < before:
        return max(left, 0.0)
    return float(min(last * (last / (before - last)), resolution))
