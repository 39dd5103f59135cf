"""The errors of a weighted sum of ridge regressions, f = Σ c f_r. They are quadratic in the c.

f_r is the predictor with the ridge r, and c is its weight. The resolvent G_k of level k and the
effective ridge κ come from `resolvent.Solution`. With v_k the target's power, σ² the noise variance
and H(r) = Σ v_k G_k / P + σ² / κ, a pair of ridges r and r' contributes the test error E in

    E(r, r') + σ² = κ κ' D,    training loss = r r' D,    D = (H(r') - H(r)) / (r - r')

The error is a square, and its two factors are the two sides of a `Mixture`. They use different
ridges, so that r is never r'. Each 1 / (r - r') is summed over one side first, which makes the
split by degree as cheap as the total.

A *level* is a set of modes that share an eigenvalue λ_k, such as a degree on the sphere. With P
examples, G_k = 1 / (λ_k + κ / P) on a spectrum at infinite width. In shapes, "case" counts the
predictors and "node" the ridges. A name that ends in 2 is a primed quantity, of the right side.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ntklab.theory.neurons import SEPARATE
from ntklab.theory.resolvent import Solution

Weights = Complex[np.ndarray, "case node"]
ByLevel = Float[np.ndarray, "case level"]


class Side(NamedTuple):
    """Some predictors, each as the real part of a sum of ridge regressions.

    `at` is the equation's solution at the ridges, and `weights` has a row of c for each predictor.
    """

    at: Solution
    weights: Weights


def _differences(
    matrix: Complex[np.ndarray, "left right"],
    c: Weights,
    c2: Weights,
    f: np.ndarray,
    f2: np.ndarray,
) -> np.ndarray:
    """Re Σ_ij c_i c'_j matrix_ij (f'_j - f_i) for each predictor, with c' = `c2` and f' = `f2`."""
    return ((c2 * (c @ matrix)) @ f2 - (c * (c2 @ matrix.T)) @ f).real


class Mixture:
    """The errors of some predictors, each written in two ways as a sum of ridge regressions.

    Args:
        left: The predictors, as sums over one set of ridges.
        right: The same predictors, as sums over different ridges.
        samples: P, the number of training examples.
        power: v_k, the target's power in each level.
        noise: σ², the variance of the label noise.
    """

    def __init__(
        self,
        left: Side,
        right: Side,
        samples: float,
        power: Float[np.ndarray, " level"],
        noise: float,
    ):
        self.sides, self.samples, self.power, self.noise = (left, right), samples, power, noise
        self.inverse_ridge_gap = 1 / np.subtract.outer(left.at.ridge, right.at.ridge)
        # H(r), at the ridges of each side.
        self.h = [at.resolvent @ power / samples + noise / at.kappa for at, _ in self.sides]

    def _weights_times(self, factor: str) -> list[Weights]:
        """For each side, its weights c times κ or r. `factor` is "kappa" or "ridge"."""
        return [weights * getattr(at, factor) for at, weights in self.sides]

    def totals(self) -> tuple[Float[np.ndarray, " case"], Float[np.ndarray, " case"]]:
        """The test error, against the noise-free target, and the training loss."""
        c_kappa, c_kappa2 = self._weights_times("kappa")
        c_ridge, c_ridge2 = self._weights_times("ridge")
        both = _differences(
            self.inverse_ridge_gap, np.r_[c_kappa, c_ridge], np.r_[c_kappa2, c_ridge2], *self.h
        )
        return both[: len(c_kappa)] - self.noise, both[len(c_kappa) :]

    def unlearned(self) -> ByLevel:
        """The share of each level of the target that the mean predictor lacks."""
        return (self._weights_times("kappa")[1] @ self.sides[1].at.resolvent).real / self.samples

    def from_level(self) -> ByLevel:
        """The error that each level of the target causes."""
        c_kappa, c_kappa2 = self._weights_times("kappa")
        g, g2 = (at.resolvent for at, _ in self.sides)
        differences = _differences(self.inverse_ridge_gap, c_kappa, c_kappa2, g, g2)
        return self.power * differences / self.samples

    def in_level(self) -> ByLevel:
        """The error that lies in each level of a spectrum: its bias, and its share of the variance.

        Sampling the examples adds (E + σ²) (U - U') / (κ - κ'), with U = s N λ̃ G, where s = κ / P
        and N λ̃ is `Solution.mass`: the level's number of modes, times their effective eigenvalue.
        That depends on the ridge only at finite width. There, sampling the hidden units adds more
        error, which is divided among the degrees in proportion to the variance of each one's
        resolvent.
        """
        (left, _), (right, _) = self.sides
        c_kappa, c_kappa2 = self._weights_times("kappa")
        inverse_kappa_gap = 1 / np.subtract.outer(left.kappa, right.kappa)
        u, u2 = (at.kappa[:, None] * at.mass * at.resolvent / self.samples for at in (left, right))
        pair_matrix = np.subtract.outer(*self.h) * self.inverse_ridge_gap * inverse_kappa_gap
        bias = self.power * self.unlearned() ** 2
        error = bias + _differences(pair_matrix, c_kappa, c_kappa2, u, u2)
        if (left.mass == left.mass[0]).all() and (right.mass == left.mass[0]).all():
            return error  # infinite width
        # At finite width, each degree below SEPARATE has its own share; all higher ones have one.
        # That last group is k = -1, and its error is put into the last level.
        variances: list[np.ndarray] = []
        for k in [*range(min(SEPARATE, len(self.power) - 1)), -1]:
            levels = slice(len(variances), None) if k < 0 else slice(k, k + 1)
            masses = (at.mass[:, levels].sum(axis=1) for at in (left, right))
            c_kappa_g = c_kappa * left.resolvent[:, k], c_kappa2 * right.resolvent[:, k]
            variances.append(np.maximum(-_differences(inverse_kappa_gap, *c_kappa_g, *masses), 0))
        shares = np.transpose(variances / np.maximum(np.sum(variances, axis=0), 1e-300))
        from_units = np.maximum(self.totals()[0] - error.sum(axis=1), 0)
        error[:, [*range(len(variances) - 1), -1]] += from_units[:, None] * shares
        return error
