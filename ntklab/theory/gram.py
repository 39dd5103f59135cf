"""The eigenmodes of a Gram matrix."""

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab import checks
from ntklab.checks import Refusal

# A kernel's own arithmetic can leave errors of this size, relative to its top eigenvalue: the
# ReLU recursion keeps eight digits between parallel inputs, and float32 keeps seven.
ROUNDING_SIZED = 1e-6


def as_gram(name: str, value: ArrayLike) -> tuple[Float[np.ndarray, "P P"], float]:
    """Return a symmetric matrix in float64, and the machine epsilon of the dtype it came in."""
    gram = checks.matrix(name, value)
    if gram.shape[0] != gram.shape[1]:
        raise Refusal(f"{name} must be square, not of shape {gram.shape}")
    slack = 10 * ROUNDING_SIZED * max(gram.max(), -gram.min())
    for first in range(0, len(gram), 256):
        rows = slice(first, first + 256)
        if abs(gram[rows] - gram[:, rows].T).max() > slack:
            raise Refusal(f"{name} is not symmetric; pass the kernel of the inputs with themselves")
    single = getattr(value, "dtype", None) == np.float32
    return gram, float(np.finfo(np.float32 if single else np.float64).eps)


def eigenmodes(
    name: str, gram: Float[np.ndarray, "P P"], rounding: float
) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, "P P"], float]:
    """Diagonalize a Gram matrix, and estimate which eigenvalues are only rounding error.

    `rounding` is the machine epsilon from `as_gram`, and `name` names the matrix in a refusal.

    Returns:
        The eigenvalues, largest first; their eigenvectors, as columns; and the floor below which an
        eigenvalue is rounding error. A negative eigenvalue shows how large that error really is: it
        can raise the floor, and is returned as 0. One too large for rounding is refused.
    """
    values, vectors = np.linalg.eigh(gram)
    values, vectors = values[::-1], np.ascontiguousarray(vectors[:, ::-1])
    top = abs(values).max()
    if values[-1] < -ROUNDING_SIZED * top:
        raise Refusal(
            f"{name} is not a kernel matrix: it has the eigenvalue {values[-1]:.6g}, and a "
            "kernel has none below 0"
        )
    floor = max(2 * np.sqrt(len(gram)) * rounding * top, -10 * values[-1])
    return np.maximum(values, 0.0), vectors, float(floor)
