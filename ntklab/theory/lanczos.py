"""The top eigenvalue of a matrix that is known by its products with vectors."""

from collections.abc import Callable

import numpy as np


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
