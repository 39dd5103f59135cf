"""The eigenvalues of a random kernel matrix, as a few dozen real modes with weights.

The theory of regression gives the effective ridge κ at every ridge r. Three functions of κ are sums
over modes, with weights that are not negative:

    1 / κ = Σ_i ρ_i / (μ_i + r)                 ρ_i is the share of the eigenvalues near μ_i
    trace - (κ - r) = Σ_i τ_i / (μ_i + r)       τ_i is the test error of a unit of variance there
    κ - r = Σ_k m_k κ / (μ_k + κ)               how one example acts on itself through the others

Each is fitted on a grid of μ by non-negative least squares, which leaves few weights above zero. So
the same code serves a spectrum, a finite width and a Gram matrix.

P is the number of examples. A *level* is a set of the kernel's modes that share an eigenvalue λ_k,
such as a degree on the sphere. The third sum is the *memory*: `theory.minibatch` uses it for the
excess residual of the examples that have not yet had their turn in an epoch.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab.theory.contour import Crossing
from ntklab.theory.dynamics import Dynamics
from ntklab.theory.resolvent import Equation

RIDGES, GRID = 60, 300  # so many ridges r are fitted, with so many eigenvalues μ to choose from
# The μ_k to choose from, as rates of decay in an epoch. Faster ones hold under 1% of the memory.
MEMORY_RATES = np.r_[0, 3.0 ** np.arange(-1, 5)]


class Densities(NamedTuple):
    """The fitted modes and weights, in the symbols of this module's equations."""

    modes: Float[np.ndarray, " mode"]
    """The eigenvalues μ_i, rising."""
    weights: Float[np.ndarray, " mode"]
    """ρ_i"""
    test_weights: Float[np.ndarray, " mode"]
    """τ_i"""
    level_weights: Float[np.ndarray, "mode level"]
    """For a spectrum: τ_i, divided among the levels in which that test error lies."""
    memory_modes: Float[np.ndarray, " memory"]
    """The eigenvalues μ_k. For a spectrum they stand for its P λ_k."""
    memory_masses: Float[np.ndarray, " memory"]
    """m_k"""


def _fitted(terms: Float[np.ndarray, "r mu"], sums: Float[np.ndarray, " r"]) -> np.ndarray:
    """The weights w ≥ 0 for which `terms` @ w has the least relative distance from `sums`."""
    from scipy.optimize import nnls

    relative = terms / sums[:, None]
    norms = np.linalg.norm(relative, axis=0)
    return nnls(relative / norms, np.ones(len(sums)), maxiter=50 * len(norms))[0] / norms


def densities_of(equation: Equation, dynamics: Dynamics, crossing: Crossing) -> Densities:
    """Fit the modes of the kernel matrix that `equation` describes.

    Eigenvalues too small to act within the steps of `dynamics` count as zero. Those beyond the
    `crossing` of the contour are held at its `top`, as they are for the mean predictor.
    """
    per_epoch = dynamics.peak_rate / (1 - dynamics.momentum)
    epochs = max(float(dynamics.share) * dynamics.steps.max(), 1)
    slowest = min(1 / (per_epoch * epochs), equation.scale) / 10
    ridges = np.geomspace(30 * equation.scale, slowest, RIDGES)
    at = equation.solve(ridges + 0j)
    kappa, grid = at.kappa.real, np.r_[0, np.geomspace(slowest, 4 * equation.scale, GRID)]
    terms, excess = 1 / np.add.outer(ridges, grid), kappa - ridges
    tested = np.maximum(equation.mass.sum() - excess, 1e-12 * excess)
    weights, test_weights = _fitted(terms, 1 / kappa), _fitted(terms, tested)

    is_tested, by_level = test_weights > 0, np.zeros((GRID + 1, len(equation.mass)))
    of_levels = equation.mass - (kappa[:, None] / equation.samples * at.mass * at.resolvent).real
    relative = terms[:, is_tested] * test_weights[is_tested] / tested[:, None]
    shares = np.linalg.lstsq(relative, of_levels / tested[:, None], rcond=1e-8)[0]
    by_level[is_tested] = test_weights[is_tested, None] * shares

    held = np.where(grid > crossing.at, crossing.top, np.minimum(grid, crossing.top))
    modes = np.unique(held[(weights > 0) | is_tested])
    merged = (modes[:, None] == held) * 1.0

    levels = np.unique(
        np.minimum(MEMORY_RATES / per_epoch, equation.samples * equation.values.max())
    )
    near = np.sort(np.argsort(abs(np.log(kappa * per_epoch / 5)))[: RIDGES // 3])  # within an epoch
    masses = _fitted(kappa[near, None] / np.add.outer(kappa[near], levels), excess[near])
    by_mode = merged @ weights, merged @ test_weights, merged @ by_level
    return Densities(modes, *by_mode, levels[masses > 0], masses[masses > 0])
