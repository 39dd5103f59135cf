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

    Eigenvalues too small to act within the steps of `dynamics` count as zero. The mean predictor is
    a contour integral around the eigenvalues, which crosses the real axis at `crossing.at`, and
    takes any larger ones to lie at `crossing.top`. So does this fit.

    `equation.scale` is about the matrix's top eigenvalue. `equation.values` holds the λ_k, and
    `equation.mass` each level's part of the trace. `dynamics.share` is the batch size over P.
    """
    effective_rate = dynamics.peak_rate / (1 - dynamics.momentum)  # times μ: decay per epoch
    epochs = max(float(dynamics.share) * dynamics.steps.max(), 1)
    slowest = min(1 / (effective_rate * epochs), equation.scale) / 10
    # Fit the first two sums, for ρ_i and τ_i.
    ridges = np.geomspace(30 * equation.scale, slowest, RIDGES)
    solution = equation.solve(ridges + 0j)
    kappa, grid = solution.kappa.real, np.r_[0, np.geomspace(slowest, 4 * equation.scale, GRID)]
    terms, memory_sum = 1 / np.add.outer(ridges, grid), kappa - ridges
    test_sum = np.maximum(equation.mass.sum() - memory_sum, 1e-12 * memory_sum)
    weights, test_weights = _fitted(terms, 1 / kappa), _fitted(terms, test_sum)

    # Divide each τ_i among the levels, by fitting each level's part of the second sum.
    has_test_weight, by_level = test_weights > 0, np.zeros((GRID + 1, len(equation.mass)))
    test_sum_by_level = (
        equation.mass
        - (kappa[:, None] / equation.samples * solution.mass * solution.resolvent).real
    )
    relative = terms[:, has_test_weight] * test_weights[has_test_weight] / test_sum[:, None]
    shares = np.linalg.lstsq(relative, test_sum_by_level / test_sum[:, None], rcond=1e-8)[0]
    by_level[has_test_weight] = test_weights[has_test_weight, None] * shares

    # Hold the largest eigenvalues at `crossing.top`, and keep only those that have a weight.
    held = np.where(grid > crossing.at, crossing.top, np.minimum(grid, crossing.top))
    modes = np.unique(held[(weights > 0) | has_test_weight])
    to_modes = (modes[:, None] == held) * 1.0

    # Fit the third sum, at the ridges whose κ is nearest to a decay by e⁻⁵ within an epoch.
    memory_modes = np.unique(
        np.minimum(MEMORY_RATES / effective_rate, equation.samples * equation.values.max())
    )
    within_epoch = np.sort(np.argsort(abs(np.log(kappa * effective_rate / 5)))[: RIDGES // 3])
    memory_masses = _fitted(
        kappa[within_epoch, None] / np.add.outer(kappa[within_epoch], memory_modes),
        memory_sum[within_epoch],
    )
    return Densities(
        modes=modes,
        weights=to_modes @ weights,
        test_weights=to_modes @ test_weights,
        level_weights=to_modes @ by_level,
        memory_modes=memory_modes[memory_masses > 0],
        memory_masses=memory_masses[memory_masses > 0],
    )
