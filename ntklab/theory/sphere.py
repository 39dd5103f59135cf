"""Spherical harmonics on S^(d-1), orthonormal under the uniform probability measure."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal

BLOCK_ROWS = 32  # sums over pairs of points take so many rows of cosines at a time


def log_degeneracy(dim: int, max_degree: int) -> Float[np.ndarray, " degree"]:
    """log N(d, k) for k = 0..max_degree, where d is `dim`.

    N(d, k) = (2k + d - 2) / k · C(k + d - 3, k - 1) counts the harmonics of degree k. The binomial
    is a running sum of logarithms, which keeps digits that a difference of log-gammas would lose.
    """
    dim = checks.whole("dim", dim, 2)
    k = np.arange(1, checks.whole("max_degree", max_degree, 0) + 1)
    log_factors = np.log1p((dim - 2) / k)
    log_binomial = np.concatenate([[0.0], np.cumsum(log_factors)])[:-1]
    return np.concatenate([[0.0], np.log((2 * k + dim - 2) / k) + log_binomial])


def each_gegenbauer(
    dim: int, max_degree: int, z: Float[np.ndarray, "*shape"]
) -> Iterator[Float[np.ndarray, "*shape"]]:
    """Yield P_0(z)..P_max_degree(z) by (k + d - 2) P_{k+1} = (2k + d - 2) z P_k - k P_{k-1}."""
    current, following = np.ones_like(z), z
    yield current
    for k in range(1, max_degree + 1):
        if k > 1:
            j = k - 1
            step = ((2 * j + dim - 2) * z * following - j * current) / (j + dim - 2)
            current, following = following, step
        yield following


def gegenbauer(dim: int, max_degree: int, z: ArrayLike) -> Float[np.ndarray, "degree ..."]:
    """The Gegenbauer polynomials P_k(z) of S^(dim-1), with P_k(1) = 1, for k = 0..max_degree.

    For unit vectors, Σ_m Y_km(x) Y_km(x') = N(d, k) P_k(x · x').
    """
    dim, max_degree = checks.whole("dim", dim, 2), checks.whole("max_degree", max_degree, 0)
    return np.stack(list(each_gegenbauer(dim, max_degree, checks.finite_array("z", z))))


def spherical_harmonics(degree: int, x: ArrayLike) -> Float[np.ndarray, "P order"]:
    """The 2k + 1 real harmonics Y_km of degree k, m = -k..k, at the directions of `x` (P, 3)."""
    degree, points = checks.whole("degree", degree, 0), checks.matrix("x", x)
    if points.shape[1] != 3:
        raise Refusal(f"explicit harmonics need x of shape (P, 3), not {points.shape}")
    polar = np.arctan2(np.hypot(points[:, 0], points[:, 1]), points[:, 2])[:, None]
    azimuth = np.arctan2(points[:, 1], points[:, 0])[:, None]
    order = np.arange(-degree, degree + 1)
    from scipy.special import sph_harm_y

    value = (-1.0) ** order * sph_harm_y(degree, abs(order), polar, azimuth)
    return np.sqrt(np.where(order, 8, 4) * np.pi) * np.where(order < 0, value.imag, value.real)


def sample_directions(rng: np.random.Generator, count: int, dim: int) -> Float[np.ndarray, "P d"]:
    """Unit vectors, uniform on the sphere."""
    x = rng.standard_normal((count, dim))
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@cache
def _legendre_rule(nodes: int) -> tuple[np.ndarray, np.ndarray]:
    from scipy.special import roots_legendre

    return roots_legendre(nodes)  # type: ignore[no-any-return]


def angle_rule(
    dim: int, max_degree: int, nodes: int
) -> tuple[Float[np.ndarray, " node"], Float[np.ndarray, " node"]]:
    """Angles t and weights w with E[g(x · x')] ≈ Σ w g(cos t), for uniform x and x'.

    The rule is Gauss-Legendre in the angle, in which the ReLU kernels are smooth. In high
    dimension it covers only the band about the equator where integrands of degree up to
    `max_degree` live. The band widens with `nodes`, so that comparing two rules tests it too.
    """
    deviations = 2 + np.log2(nodes) + max_degree / np.sqrt(dim)
    position, weight = _legendre_rule(nodes)
    latitude = min(np.pi / 2, deviations / np.sqrt(dim)) * position
    weight = weight * np.cos(latitude) ** (dim - 2)
    return np.pi / 2 - latitude, weight / weight.sum()


def _pair_sums(
    unit: Float[np.ndarray, "P d"], values: Float[np.ndarray, " P"], degrees: int
) -> Float[np.ndarray, " degree"]:
    """Σ_ij g_i g_j P_k(x_i · x_j) for each k < `degrees`, with x = `unit` and g = `values`."""
    sums = np.zeros(degrees)
    for first in range(0, len(unit) if degrees else 0, BLOCK_ROWS):
        rows, weights = slice(first, first + BLOCK_ROWS), 2 * values[first:]
        weights[:BLOCK_ROWS] /= 2  # the pairs beyond this block stand for their mirror images too
        cosines = unit[rows] @ unit[first:].T
        for k, p_k in enumerate(each_gegenbauer(unit.shape[1], degrees - 1, cosines)):
            sums[k] += values[rows] @ p_k @ weights
    return sums


@cache
def _monomial_counts(dim: int, order: int) -> list[Float[np.ndarray, "_left _right"]]:
    """How often each monomial occurs in x^⊗order, in the blocks that `_moments` forms."""

    def count(left: tuple[int, ...], right: tuple[int, ...]) -> float:
        repeats = Counter(left + right).values()
        return math.factorial(order) / math.prod(map(math.factorial, repeats))

    picks, counts = itertools.combinations_with_replacement, []
    for j in range(dim):
        lefts = [(j, *rest) for rest in picks(range(j, -1, -1), order // 2 - 1)]
        rights = list(picks(range(j, dim), order - order // 2))
        counts.append(np.array([[count(left, right) for right in rights] for left in lefts]))
    return counts


def _moments(
    unit: Float[np.ndarray, "P d"], values: Float[np.ndarray, " P"], orders: int
) -> list[float]:
    """Σ_ij g_i g_j (x_i · x_j)ⁿ = |Σ_i g_i x_i^⊗n|², from that tensor's distinct monomials.

    x is `unit` and g is `values`. The result has one sum for each n < `orders`.

    A monomial's coordinates are sorted and cut in the middle. The lower halves that end in
    coordinate j then pair with all the upper halves that have none below j: one matrix product.
    """
    dim, x = unit.shape[1], np.ascontiguousarray(unit.T)

    def add_order(halves: list[np.ndarray], rows: np.ndarray) -> None:
        """Add the next order: each coordinate, times the monomials that have none before it."""
        order, last = len(halves), halves[-1]
        sizes = [math.comb(dim - j + order - 2, order - 1) for j in range(dim)]
        halves.append(np.empty((sum(sizes), len(unit))))
        for row, size, end in zip(rows, sizes, itertools.accumulate(sizes), strict=True):
            np.multiply(row, last[-size:], out=halves[-1][end - size : end])

    # Entry i of each list holds the monomials of order i, by point. The lower ones are times g.
    lower, upper, moments = [values[None]], [np.ones((1, len(unit)))], []
    for n in range(orders):
        # The two halves grow in turn, so that their orders add up to n.
        if n:
            add_order(*((upper, x) if n % 2 else (lower, x[::-1])))
        if n <= 2:  # the whole tensor is one small product
            moments.append(np.sum((lower[-1] @ upper[-1].T) ** 2))
            continue
        total, end = 0.0, len(lower[-1])
        for counts in _monomial_counts(dim, n):
            start = end - len(counts)
            total += np.vdot(counts, (lower[-1][start:end] @ upper[-1][-counts.shape[1] :].T) ** 2)
            end = start
        moments.append(total)
    return moments


def _pair_sums_by_moments(
    unit: Float[np.ndarray, "P d"], values: Float[np.ndarray, " P"], degrees: int
) -> Float[np.ndarray, " degree"]:
    """The sums of `_pair_sums`, from `_moments`. In low dimension that is faster than all pairs."""
    # Interpolate each P_k, to find its coefficients in the powers of the cosine.
    nodes = np.cos(np.linspace(0, np.pi, degrees))
    at_nodes = gegenbauer(unit.shape[1], degrees - 1, nodes).T
    in_powers = np.linalg.solve(np.vander(nodes, increasing=True), at_nodes)
    return _moments(unit, values, degrees) @ in_powers


def power_by_degree(
    x: Float[np.ndarray, "P d"], values: Float[np.ndarray, " P"], max_degree: int
) -> Float[np.ndarray, " degree"]:
    """Estimate the power of a function g in each degree, from its values at uniform points.

    The power in degree k is the mean square of g's component in that degree. With the P points x_i
    as unit vectors, N(d, k) · mean_{i≠j} g(x_i) g(x_j) P_k(x_i · x_j) estimates it without bias.
    The noise is about sqrt(2 N(d, k)) / P of the total power; where that share exceeds a quarter,
    the entry is NaN.
    """
    count, dim = x.shape
    log_harmonics = log_degeneracy(dim, max_degree)
    measurable = int(np.sum(log_harmonics < np.log((count / 4) ** 2 / 2)))
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    # Moments serve for few degrees, and where the monomials of half the order are under P / 2.
    by_moments = 0 < measurable <= 9 and math.comb(dim + measurable // 2 - 1, dim - 1) < count / 2
    pairs = (_pair_sums_by_moments if by_moments else _pair_sums)(unit, values, measurable)
    pairs -= values @ values  # the terms with i = j
    power = np.full(max_degree + 1, np.nan)
    power[:measurable] = np.exp(log_harmonics[:measurable]) * pairs / (count * (count - 1))
    return power
