"""The spectrum of a dot-product kernel that is known only by its values.

On the sphere, the N_k harmonics of degree k share one eigenvalue λ_k, which is found here by
Gauss-Legendre quadrature in the angle. The trace is K(x, x) = Σ λ_k N_k.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory import sphere
from ntklab.theory.spectrum import Spectrum

ACCURACY = 1e-6  # the relative accuracy of each eigenvalue that is returned
NEGLIGIBLE = 1e-10  # a degree may count as zero if the error in λ_k N_k is below this × the trace
ROUNDING = 2e-14  # the rounding error of the kernel's values and the sum, relative to the trace


def quadrature_spectrum(
    kernel: Callable[[np.ndarray], np.ndarray], dim: int, max_degree: int
) -> Spectrum:
    """λ_k = E_z[K(z) P_k(z)], for the degrees at which the sum keeps six digits.

    K is `kernel`, z is the cosine between two inputs, and P_k is the Gegenbauer polynomial.

    The error of λ_k is the difference between two quadrature rules, plus the rounding in the sum.
    Below the last resolved degree, λ_k counts as zero if it is within three times its error of zero
    and that error is negligible, as where parity forbids the degree.
    """

    def values(z: Float[np.ndarray, " node"]) -> Float[np.ndarray, " node"]:
        result = checks.finite_array("the kernel's result", kernel(z))
        if result.shape != z.shape:
            raise Refusal(f"the kernel must return one value per cosine, not {result.shape}")
        return result

    def project(nodes: int) -> tuple[Float[np.ndarray, " degree"], Float[np.ndarray, " degree"]]:
        angle, weight = sphere.angle_rule(dim, max_degree, nodes)
        terms = sphere.gegenbauer(dim, max_degree, np.cos(angle)) * weight
        return terms @ values(np.cos(angle)), abs(terms).sum(axis=1)

    trace = float(values(np.ones(1))[0])
    nodes = max(128, 2 * max_degree)
    (coarse, _), (fine, size) = project(nodes), project(2 * nodes)
    error = abs(fine - coarse) + ROUNDING * abs(trace) * size
    log_counts = sphere.log_degeneracy(dim, max_degree)
    resolved = error < ACCURACY * abs(fine)
    if (negative := (fine < 0) & (error < 1e-3 * abs(fine))).any():
        k = int(np.argmax(negative))
        raise Refusal(f"this is not a kernel: its eigenvalue of degree {k} is {fine[k]:.3g}")
    zero = (abs(fine) <= 3 * error) & (error <= NEGLIGIBLE * trace * np.exp(-log_counts))
    usable = np.flatnonzero(resolved & np.logical_and.accumulate(resolved | zero))
    if not len(usable):
        raise Refusal(
            "no eigenvalue of this kernel could be resolved; it must be smooth in the angle, "
            "and computed in float64"
        )
    kept = slice(usable[-1] + 1)
    with np.errstate(divide="ignore"):
        log_values = np.log(np.where(resolved, fine, 0)[kept])
    left = trace - np.exp(log_values + log_counts[kept]).sum()
    doubt = np.exp(np.log(error[kept]) + log_counts[kept]).sum()
    return Spectrum(log_values, log_counts[kept], float(left) if left > doubt else 0.0, dim)
