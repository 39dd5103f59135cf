"""Targets on the sphere with a chosen, exact power in each degree."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ntklab import sphere
from ntklab.data.task import Task

POLES = 64


class SphereTarget:
    """f(x) = Σ_k Σ_j c_kj P_k(u_j · x/|x|), with random poles u_j and random c.

    The mean square of degree k is c_kᵀ P_k(U Uᵀ) c_k / N(d, k), and c_k is scaled to make it
    `powers[k]`. With many poles, the values are close to Gaussian at any degree.
    """

    def __init__(self, rng: np.random.Generator, dim: int, powers: Sequence[float]) -> None:
        self.dim, self.powers, self.max_degree = dim, tuple(powers), len(powers) - 1
        self.poles = sphere.sample_directions(rng, POLES, dim)
        c = rng.standard_normal((len(powers), POLES))
        overlap = sphere.gegenbauer(dim, self.max_degree, self.poles @ self.poles.T)
        root_count = np.exp(sphere.log_degeneracy(dim, self.max_degree) / 2)
        factor = root_count * np.sqrt(self.powers / np.einsum("ki,kij,kj->k", c, overlap, c))
        self.coefficients = c * factor[:, None]

    def __call__(self, x: Float[np.ndarray, "P dim"]) -> Float[np.ndarray, " P"]:
        cosines = (x / np.linalg.norm(x, axis=1, keepdims=True)) @ self.poles.T
        polynomials = sphere.each_gegenbauer(self.dim, self.max_degree, cosines)
        return np.sum([p @ c for p, c in zip(polynomials, self.coefficients, strict=True)], axis=0)

    def task(self, rng: np.random.Generator, train: int, test: int, noise_var: float = 0.0) -> Task:
        """Draw inputs of length sqrt(dim). Only the training labels get noise."""
        x, x_test = (
            self.dim**0.5 * sphere.sample_directions(rng, count, self.dim)
            for count in (train, test)
        )
        y = self(x) + noise_var**0.5 * rng.standard_normal(train)
        powers = " and ".join(f"{v:g} in degree {k}" for k, v in enumerate(self.powers) if v)
        description = (
            f"A sphere in {self.dim} dimensions. The target has power {powers}, and the label "
            f"noise has variance {noise_var:g}."
        )
        return Task(x, y, x_test, self(x_test), description=description)
