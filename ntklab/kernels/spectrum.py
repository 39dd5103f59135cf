"""The spectrum on the sphere of a network's kernel, or of any dot-product kernel.

An MLP's "mean kernel" at width m is the analytic kernel that its empirical one scatters about. It
is the infinite-width kernel (a `Limit`), with any dependence on m that the parameterization adds:
the output is multiplied by m ** `output_power`, and without `unit_weights` the NTK grows with m.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.config.descriptions.architecture import kernel_width
from ntklab.config.descriptions.mlp import MLP
from ntklab.theory import rodrigues
from ntklab.theory.neurons import Neurons
from ntklab.theory.quadrature import quadrature_spectrum
from ntklab.theory.spectrum import Spectrum

if TYPE_CHECKING:
    from ntklab.kernels.analytic import Limit


def sphere_spectrum(
    net: MLP | Callable[[np.ndarray], np.ndarray],
    dim: int,
    max_degree: int = 100,
    radius: float | None = None,
    *,
    kind: str = "ntk",
    width: int | None = None,
    finite_width: int | None = None,
) -> Spectrum:
    """The λ_k in K(z) = Σ_k λ_k N(d, k) P_k(z), where z is the cosine between two inputs.

    N(d, k) is the number of harmonics of degree k, and P_k is the Gegenbauer polynomial.

    For relu and erf, every eigenvalue up to `max_degree` is good to a relative 1e-9, or a
    ValueError is raised. Other kernels are integrated numerically. Their spectrum ends at the last
    degree that is good to 1e-6, `spectrum.max_degree`, and the rest of the trace is its tail.

    Args:
        net: An MLP, or a function that maps an array of cosines z to K(z).
        dim: d, the dimension of the inputs.
        max_degree: The last degree wanted.
        radius: The length of an MLP's inputs; by default sqrt(dim).
        kind: "ntk" or "nngp".
        width: As for `analytic_ntk`: the mean kernel at this width.
        finite_width: The number of hidden units, for an MLP with one hidden layer. The eigenvalues
            stay those of the mean kernel, and `learning_curve` and `training_curve` add the effect
            of the random units' scatter about that mean.

    >>> sphere_spectrum(MLP(depth=1), dim=10).mass[:3].round(3)
    array([0.759, 2.01 , 0.92 ])
    """
    dim, max_degree = checks.whole("dim", dim, 2), checks.whole("max_degree", max_degree, 0)
    if not isinstance(net, MLP):
        if not callable(net):
            raise Refusal(
                f"net must be an MLP or a function of the cosine, not {net!r}; for any other "
                "model, give its kernel on some points to gram_learning_curve"
            )
        of_mlp = {"radius": radius, "width": width, "finite_width": finite_width}
        for name, value in (of_mlp | {"kind": None if kind == "ntk" else kind}).items():
            if value is not None:
                raise Refusal(f"{name} applies only to an MLP, and not to a function of z")
        return quadrature_spectrum(net, dim, max_degree)
    length = dim**0.5 if radius is None else checks.positive("radius", radius)
    if finite_width is None:
        return mlp_spectrum(net, dim, max_degree, length, kind, kernel_width(net, width, kind))
    units = checks.whole("finite_width", finite_width)
    if net.depth > 1:
        raise Refusal(
            f"finite_width needs one hidden layer, and this MLP has {net.depth}; give a measured "
            "empirical_ntk to gram_learning_curve or gram_training_curve"
        )
    width = kernel_width(net, width or (None if net.scaling.unit_weights else units), kind)
    neurons = Neurons(net, dim, length, kind, width, units)
    return replace(mlp_spectrum(net, dim, max_degree, length, kind, width), neurons=neurons)


def kernel_by_cosine(
    limit: "Limit", dim: int, radius: float, kind: str
) -> Callable[[Float[np.ndarray, " node"]], Float[np.ndarray, " node"]]:
    """The function K(z): the kernel between two inputs of length `radius` whose cosine is z."""

    def of_cosine(z: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        x = np.zeros((1 + len(z), dim))
        x[0, 0], x[1:, 0], x[1:, 1] = 1, z, np.sqrt((1 - z) * (1 + z))
        x *= radius
        return limit.matrix(x[:1], x[1:], kind)[0]

    return of_cosine


def mlp_spectrum(
    net: MLP, dim: int, max_degree: int, radius: float, kind: str, width: int
) -> Spectrum:
    """The spectrum of the mean kernel at this width."""
    if net.activation in rodrigues.THROUGH:  # relu and erf, whose spectra are exact
        return rodrigues.exact_spectrum(net, dim, max_degree, radius, kind, width)

    from ntklab.kernels.mlp_limit import MLPLimit  # relu and erf need not wait for JAX

    kernel = kernel_by_cosine(replace(MLPLimit.of(net, width), refinement=4), dim, radius, kind)
    factor = width ** (2 * net.scaling.output_power)
    return quadrature_spectrum(lambda z: kernel(z) * factor, dim, max_degree)
