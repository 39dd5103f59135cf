"""One hidden layer's tangent kernel as a mean over m independent units, on the sphere.

A unit has three radial features (its readout weight, its bias, and its input weights along
themselves) and d - 1 tangential ones. With M_k its matrix of their second moments in degree k, and
G_k the resolvent of that degree, degree k acts as if it had the mass

    N_k λ̃_k = E_unit tr[ M_k (I + Σ_j G_j M_j / m)⁻¹ ]

N_k is the number of harmonics of degree k, and λ̃_k is their effective eigenvalue at this width.
The mass is their product: the degree's part of the kernel's trace.
"""

import numpy as np
from jaxtyping import Complex, Float

from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.config.descriptions.mlp import MLP, layer_scales
from ntklab.theory import sphere

SEPARATE = 9  # each degree below this has its own matrix M_k. All higher degrees share one


def _gauss_rule(diagonal: np.ndarray, beside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nodes and weights of a Gauss rule, from its tridiagonal Jacobi matrix.

    `diagonal` is the matrix's diagonal, and `beside` its off-diagonal.
    """
    nodes, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(beside, -1))
    return nodes, vectors[0] ** 2


def _chi_square(freedom: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` nodes and weights of a Gauss rule for χ² with `freedom` degrees of freedom."""
    n = np.arange(count)
    return _gauss_rule(4.0 * n + freedom, 2 * np.sqrt(n[1:] * (n[1:] + freedom / 2 - 1)))


def _projections(values: np.ndarray, weight: np.ndarray, polynomials: np.ndarray) -> np.ndarray:
    """The coefficients of functions in normalized `polynomials`, from their values at the nodes."""
    return values @ (weight * polynomials).T / np.sqrt(polynomials**2 @ weight)


class Neurons:
    """The matrices M_k of one hidden layer's units, at quadrature nodes over their weights.

    Args:
        net: An MLP of depth 1.
        dim: d, the dimension of the inputs.
        radius: The length of the inputs.
        kind: "ntk" or "nngp".
        width: The width of the mean kernel, which sets its scale.
        units: m, the number of hidden units.
    """

    def __init__(self, net: MLP, dim: int, radius: float, kind: str, width: int, units: int):
        rules = _chi_square(dim, 3), _gauss_rule(np.zeros(3), np.sqrt([1, 2])), _chi_square(1, 8)
        # A unit is given by its input weights' squared norm, its bias, and its squared readout.
        nodes = np.meshgrid(*(rule[0] for rule in rules), indexing="ij")
        norm, b, readout = (each.reshape(-1, 1) for each in nodes)
        chance = np.einsum("i,j,k->ijk", *(rule[1] for rule in rules)).ravel()
        angle, weight = sphere.angle_rule(dim, SEPARATE, 600)
        u, phi, b_std = np.cos(angle), ACTIVATIONS[net.activation], net.b_std * net.bias
        z = net.w_std * radius * np.sqrt(norm / dim) * u + b_std * b
        first, last = layer_scales(net, dim, width)
        is_ntk, factor = kind == "ntk", width**net.scaling.output_power
        back = is_ntk * factor * net.w_std * np.sqrt(readout) * phi.slope(z)
        out = factor * (last.a * width**0.5 if is_ntk else net.w_std) * phi.function(z)
        sideways = first.a * radius * back
        radial = np.stack([out, first.c * back, sideways * u], axis=1)

        moments = np.zeros((len(z), SEPARATE + 1, 4, 4))
        parts = _projections(radial, weight, sphere.gegenbauer(dim, SEPARATE - 1, u))
        moments[:, :-1, :3, :3] = np.einsum("nik,njk->nkij", parts, parts)
        moments[:, -1, :3, :3] = (radial * weight) @ radial.swapaxes(1, 2)
        side = weight * (1 - u**2) / (dim - 1)
        polynomials = sphere.gegenbauer(dim + 2, SEPARATE - 2, u)
        moments[:, 1:-1, 3, 3] = _projections(sideways, side, polynomials) ** 2
        moments[:, -1, 3, 3] = sideways**2 @ side
        moments[:, -1] -= moments[:, :-1].sum(axis=1)

        self.units, self.moments = units, moments.astype(complex)
        self.counts = np.outer(chance, [1, 1, 1, dim - 1])[:, None]
        # The readout's bias belongs to no unit.
        self.fixed = np.eye(SEPARATE + 1)[0] * (factor * (last.c if is_ntk else b_std)) ** 2
        self.mass = self.fixed + (moments.diagonal(0, 2, 3) * self.counts).sum((0, 2))

    def shrinkage(
        self, resolvent: Complex[np.ndarray, " group"]
    ) -> tuple[Complex[np.ndarray, " group"], Complex[np.ndarray, "group group"]]:
        """The factors λ̃_k / λ_k at the resolvents G_j, and the matrix of ∂ log(λ̃_k / λ_k) / ∂G_j.

        A group is one of the SEPARATE first degrees, or all the higher ones together.
        """
        count, groups = self.moments.shape[:2]
        q = (resolvent @ self.moments.reshape(count, groups, 16)).reshape(count, 4, 4)
        product = self.moments.reshape(count, -1, 4) @ np.linalg.inv(np.eye(4) + q / self.units)
        product = product.reshape(self.moments.shape)
        weighted = product * self.counts[..., None]
        absent: Float[np.ndarray, " group"] = 1.0 * (self.mass <= 1e-13 * self.mass.sum())
        mass = self.fixed + np.einsum("ngii->g", weighted) + absent
        slope = np.tensordot(weighted, product, ([0, 2, 3], [0, 3, 2])) / -self.units
        return mass / (self.mass + absent), slope / mass[:, None]
