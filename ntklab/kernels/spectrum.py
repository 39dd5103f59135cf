"""The spectrum on the sphere of a network's kernel, or of any dot-product kernel."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ntklab import checks
from ntklab.model.mlp import MLP, kernel_width
from ntklab.theory.quadrature import quadrature_spectrum
from ntklab.theory.rodrigues import exact_spectrum
from ntklab.theory.spectrum import Spectrum


def sphere_spectrum(
    net: MLP | Callable[[np.ndarray], np.ndarray],
    dim: int,
    max_degree: int = 100,
    radius: float | None = None,
    *,
    kind: str = "ntk",
    width: int | None = None,
) -> Spectrum:
    """The λ_k in K(z) = Σ_k λ_k N(d, k) P_k(z), where z is the cosine between two inputs.

    For relu and erf, every eigenvalue up to `max_degree` is good to a relative 1e-9, or a
    ValueError is raised. Other kernels are integrated numerically. Their spectrum ends at the last
    degree that is good to 1e-6, `spectrum.max_degree`, and the rest of the trace is its tail.

    Args:
        net: An MLP, or a function that maps an array of cosines z to K(z).
        dim: d, the dimension of the inputs.
        max_degree: The last degree wanted.
        radius: The length of an MLP's inputs; by default sqrt(dim).
        kind: "ntk" or "nngp".
        width: As for `analytic_ntk`.
    """
    dim, max_degree = checks.whole("dim", dim, 2), checks.whole("max_degree", max_degree, 0)
    if not isinstance(net, MLP):
        if not callable(net):
            raise ValueError(f"net must be an MLP or a function of the cosine, not {net!r}")
        if radius is not None:
            raise ValueError("radius applies only to an MLP; build it into your function of z")
        return quadrature_spectrum(net, dim, max_degree)
    length = dim**0.5 if radius is None else checks.positive("radius", radius)
    width = kernel_width(net, width, kind)
    if net.activation in ("relu", "erf"):
        return exact_spectrum(net, dim, max_degree, length, kind, width)

    from ntklab.kernels.analytic import analytic_kernel  # relu and erf need not wait for JAX

    def of_cosine(z: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        x = np.zeros((1 + len(z), dim))
        x[0, 0], x[1:, 0], x[1:, 1] = 1, z, np.sqrt((1 - z) * (1 + z))
        x *= length
        return analytic_kernel(net, kind, x[:1], x[1:], width=width, refinement=4)[0]

    return quadrature_spectrum(of_cosine, dim, max_degree)
