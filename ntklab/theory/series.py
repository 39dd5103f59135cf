"""Truncated Taylor series. Row i holds the coefficient of εⁱ; each column is its own series."""

import numpy as np
from jaxtyping import Float

Series = Float[np.ndarray, "order node"]


def product(a: Series, b: Series) -> Series:
    """The series of a·b."""
    result = np.empty_like(a)
    for i in range(len(a)):
        np.einsum("jn,jn->n", a[: i + 1], b[i::-1], out=result[i])
    return result


def compose(value: Float[np.ndarray, " node"], slope: Series, u: Series) -> Series:
    """The series of F(u), from its value F(u₀) and the series `slope` of F'(u).

    It integrates F(u)' = F'(u) u' term by term.
    """
    order = np.arange(1, len(u))[:, None]
    return np.concatenate([value[None], product(slope[:-1], order * u[1:]) / order])


def arcsine_slope(u: Series, one_minus_square: Float[np.ndarray, " node"]) -> Series:
    """The series of y = (1 - u²)^(-1/2), given an accurate 1 - u₀².

    Matching coefficients in 2 (1 - u²) y' = (u²)' y gives each from those before it.
    """
    square = product(u, u)
    y = np.empty_like(u)
    y[0] = one_minus_square**-0.5
    for i in range(1, len(u)):
        weights = 1 - np.arange(1, i + 1) / (2 * i)
        y[i] = weights @ (square[1 : i + 1] * y[i - 1 :: -1]) / one_minus_square
    return y
