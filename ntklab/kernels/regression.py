"""Kernel regression: where the twins' training ends."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.theory.gram import as_gram, eigenmodes

ILL_CONDITIONED = 1e10  # a condition number above this draws a warning
CHOLESKY_FROM = 1000  # above this many examples, a Cholesky factor is tried before the eigenvectors


@dataclass(frozen=True, repr=False)
class Regression(checks.BriefRepr):
    """The predictions, and the rank and condition number of K + ridge·I."""

    prediction: Float[np.ndarray, " T *outputs"]
    """f at the test points: of shape (T,) if y has shape (P,), and otherwise (T, outputs)."""
    rank: int
    """The number of eigenvalues above rounding level."""
    condition: float
    """The largest eigenvalue over the smallest; infinite if the rank is not full."""


def kernel_regression(
    k_train: ArrayLike, y: ArrayLike, k_test: ArrayLike, ridge: float = 0.0
) -> Regression:
    """f(x) = k(x)ᵀ (K + ridge·I)⁺ y, in float64.

    The pseudo-inverse makes this the limit of gradient descent also where K is singular. For a
    network that starts from f₀ ≠ 0, pass y - f₀(X) and add f₀(x) to the result.

    Args:
        k_train: K, of shape (P, P). It is refused unless symmetric and positive semi-definite.
        y: The labels, of shape (P,) or (P, outputs).
        k_test: The rows k(x)ᵀ, of shape (T, P).
        ridge: The absolute ridge: it is not scaled by P or by the size of K.
    """
    fit = regress(k_train, y, k_test, ridge)
    if fit.rank < (size := np.shape(y)[0]):
        checks.warn(
            f"the kernel matrix is singular or ill-conditioned (rank {fit.rank} of {size}), as "
            "with repeated inputs or a nearly constant kernel; this is the least-squares fit of "
            "smallest norm. A ridge would steady it"
        )
    elif fit.condition > ILL_CONDITIONED:
        checks.warn(
            f"the kernel matrix is ill-conditioned (condition number {fit.condition:.1e}), so "
            "the predictions are sensitive to rounding. A ridge would steady them"
        )
    return fit


def regress(k_train: ArrayLike, y: ArrayLike, k_test: ArrayLike, ridge: float) -> Regression:
    """`kernel_regression` without its warnings, for callers that report the conditioning."""
    ridge = checks.non_negative("ridge", ridge)
    gram, rounding = as_gram("k_train", k_train)
    size = len(gram)
    targets, rows = checks.labels("y", y, size), checks.matrix("k_test", k_test)
    if rows.shape[1] != size:
        raise Refusal(f"k_test must have shape (test points, {size}), not {rows.shape}")
    solved = _by_cholesky(gram, targets, ridge, rounding) if size > CHOLESKY_FROM else None
    weights, rank, condition = solved or _by_eigenmodes(gram, targets, ridge, rounding)
    prediction = rows @ weights
    return Regression(prediction[:, 0] if np.ndim(y) == 1 else prediction, rank, condition)


def _by_eigenmodes(
    gram: Float[np.ndarray, "P P"], y: Float[np.ndarray, "P C"], ridge: float, rounding: float
) -> tuple[Float[np.ndarray, "P C"], int, float]:
    """(K + ridge)⁺ y, the rank and the condition number. `rounding` is K's machine epsilon."""
    # With a ridge, a mode is cut only if the matrix itself shows rounding as large as that ridge.
    values, vectors, floor = eigenmodes("k_train", gram, np.finfo(float).eps if ridge else rounding)
    values = values + ridge
    kept = values > floor
    inverse = np.divide(1, values, out=np.zeros_like(values), where=kept)
    condition = values[0] / values[-1] if kept.all() else np.inf
    return vectors @ (inverse[:, None] * (vectors.T @ y)), int(kept.sum()), float(condition)


def _by_cholesky(
    gram: Float[np.ndarray, "P P"], y: Float[np.ndarray, "P C"], ridge: float, rounding: float
) -> tuple[Float[np.ndarray, "P C"], int, float] | None:
    """(K + ridge)⁻¹ y, the rank and the condition number, with only one more copy of K.

    The result is None unless K + ridge is safely positive definite.
    """
    from scipy import linalg

    size = len(gram)
    shifted = gram.copy().T  # in Fortran order, which LAPACK can overwrite
    shifted[np.diag_indices(size)] += ridge
    try:
        factor = linalg.cho_factor(shifted, overwrite_a=True, check_finite=False)
    except linalg.LinAlgError:
        return None

    def solve(b: np.ndarray) -> np.ndarray:
        return linalg.cho_solve(factor, b, check_finite=False)

    largest = top_eigenvalue(gram.dot, size) + ridge
    smallest = 1 / top_eigenvalue(solve, size, tolerance=1e-2)
    if smallest < max(100 * size * rounding * largest, 0.99 * ridge):
        return None
    return solve(y), size, largest / smallest


def top_eigenvalue(
    times: Callable[[np.ndarray], np.ndarray],
    size: int,
    tolerance: float = 1e-12,
    is_symmetric: bool = True,
) -> float:
    """The largest eigenvalue of the matrix A, given `times(v) = A v`, by Lanczos.

    If A need not be symmetric, it is the largest real part of an eigenvalue, by Arnoldi.
    """
    if size <= 64:
        matrix = [times(unit) for unit in np.eye(size)]
        return float((np.linalg.eigvalsh if is_symmetric else np.linalg.eigvals)(matrix).real.max())
    from scipy.sparse.linalg import LinearOperator, eigs, eigsh

    operator = LinearOperator((size, size), times, dtype=np.float64)
    start = np.random.default_rng(0).standard_normal(size)
    if not np.any(start := times(start)):  # ARPACK cannot start on the zero matrix
        return 0.0
    solve, largest = (eigsh, "LA") if is_symmetric else (eigs, "LR")
    return float(solve(operator, 1, which=largest, v0=start, ncv=10, tol=tolerance)[0][0].real)
