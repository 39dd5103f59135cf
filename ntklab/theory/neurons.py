"""One hidden layer's tangent kernel as a mean over m independent units, on the sphere.

A unit is v φ(z), with z = a w·x + c b. Its part of the kernel is the inner product of its features,
which are its gradients in its own weights. Three of those depend on x only through the cosine u
between x and w, and are called radial: the gradients in v, in b, and in w along w itself. The
gradients in the d - 1 directions across w are tangential.

Expand the features in spherical harmonics, and let M_k be the matrix of their second moments in
degree k. With few units, a fit uses up each unit's features, and degree k acts as if it had the
mass

    N_k λ̃_k = E_unit tr[ M_k (I + Σ_j G_j M_j / m)⁻¹ ],    G_j = 1 / (λ̃_j + s)

N_k is the number of harmonics of degree k, and λ̃_k is their effective eigenvalue at this width.
The mass is their product: the degree's part of the kernel's trace. G_j is the resolvent at s, the
effective ridge for which `theory.resolvent` solves. As m grows, λ̃_k tends to the eigenvalue λ_k.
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
        width: The width at which the layers' scales are taken. It is m, unless the user asked for
            the kernel on the scale of another width.
        units: m, the number of hidden units.
    """

    def __init__(self, net: MLP, dim: int, radius: float, kind: str, width: int, units: int):
        # Gauss rules over a unit's |w|², its normal bias b, and its v². Only v² varies much.
        normal = _gauss_rule(np.zeros(3), np.sqrt([1, 2]))
        rules = _chi_square(dim, 3), normal, _chi_square(1, 8)
        nodes = np.meshgrid(*(rule[0] for rule in rules), indexing="ij")
        w_squared, b, v_squared = (each.reshape(-1, 1) for each in nodes)
        probability = np.einsum("i,j,k->ijk", *(rule[1] for rule in rules)).ravel()
        angle, angle_weight = sphere.angle_rule(dim, SEPARATE, 600)
        u, phi, b_std = np.cos(angle), ACTIVATIONS[net.activation], net.b_std * net.bias
        z = net.w_std * radius * np.sqrt(w_squared / dim) * u + b_std * b

        # The features, by unit and angle. A layer's `a` multiplies its weights, and `c` its biases.
        hidden, readout = layer_scales(net, dim, width)
        is_ntk, output_factor = kind == "ntk", width**net.scaling.output_power
        in_z = is_ntk * output_factor * net.w_std * np.sqrt(v_squared) * phi.slope(z)
        in_v = output_factor * (readout.a * width**0.5 if is_ntk else net.w_std) * phi.function(z)
        in_w = hidden.a * radius * in_z  # times a direction's cosine with x
        radial = np.stack([in_v, hidden.c * in_z, in_w * u], axis=1)

        # Each M_k has three rows for the radial features, and one for any of the tangential ones.
        # The last matrix first gets the total over all degrees, and then keeps what is left of it.
        moments = np.zeros((len(z), SEPARATE + 1, 4, 4))
        parts = _projections(radial, angle_weight, sphere.gegenbauer(dim, SEPARATE - 1, u))
        moments[:, :-1, :3, :3] = np.einsum("nik,njk->nkij", parts, parts)
        moments[:, -1, :3, :3] = (radial * angle_weight) @ radial.swapaxes(1, 2)
        # A tangential harmonic of degree k is a polynomial of degree k - 1 for d + 2 dimensions.
        across = angle_weight * (1 - u**2) / (dim - 1)
        polynomials = sphere.gegenbauer(dim + 2, SEPARATE - 2, u)
        moments[:, 1:-1, 3, 3] = _projections(in_w, across, polynomials) ** 2
        moments[:, -1, 3, 3] = in_w**2 @ across
        moments[:, -1] -= moments[:, :-1].sum(axis=1)

        self.units, self.moments = units, moments.astype(complex)
        # What each row counts in E_unit tr: its node's probability, times the features it stands
        # for.
        self.counts = np.outer(probability, [1, 1, 1, dim - 1])[:, None]
        # The readout's bias belongs to no unit.
        bias = output_factor * (readout.c if is_ntk else b_std)
        self.fixed = np.eye(SEPARATE + 1)[0] * bias**2
        self.mass = self.fixed + (moments.diagonal(0, 2, 3) * self.counts).sum((0, 2))

    def shrinkage(
        self, resolvent: Complex[np.ndarray, " group"]
    ) -> tuple[Complex[np.ndarray, " group"], Complex[np.ndarray, "group group"]]:
        """The factors λ̃_k / λ_k at the resolvents G_j, and the matrix of ∂ log(λ̃_k / λ_k) / ∂G_j.

        A group is one of the SEPARATE first degrees, or all the higher ones together.
        """
        count, groups = self.moments.shape[:2]
        summed = (resolvent @ self.moments.reshape(count, groups, 16)).reshape(count, 4, 4)
        inverse = np.linalg.inv(np.eye(4) + summed / self.units)
        product = (self.moments.reshape(count, -1, 4) @ inverse).reshape(self.moments.shape)
        weighted = product * self.counts[..., None]
        # A group that the kernel lacks gets a mass of 1 above and below, and so the factor 1.
        absent: Float[np.ndarray, " group"] = 1.0 * (self.mass <= 1e-13 * self.mass.sum())
        mass = self.fixed + np.einsum("ngii->g", weighted) + absent
        slope = np.tensordot(weighted, product, ([0, 2, 3], [0, 3, 2])) / -self.units
        return mass / (self.mass + absent), slope / mass[:, None]
