"""Descent as a sum of ridge regressions.

After t steps, a mode of the kernel matrix with eigenvalue μ has the share q_t(μ) of its residual
left. By Cauchy's formula, round zero and the eigenvalues,

    f_t = (1 / 2πi) ∮ q_t(μ) f_ridge(r = -μ) dμ / μ

Here f_t is the predictor after t steps, and f_ridge(r) that of regression with the ridge r. So the
theory of ridge regression, at complex r, gives the errors of descent.

One contour serves every t. In the complex plane, q_t(μ) decays with t inside an ellipse around the
stable eigenvalues, and grows outside it. The contour runs halfway between the real axis and that
ellipse. To enclose zero it must leave the ellipse, and it does so by so little that q_t stays of
order 1 even at the last step.

`Dynamics` holds descent's settings. Its `share` is the batch's fraction of the P examples, and its
`limit` is the largest stable eigenvalue. `Equation` is the theory's self-consistent equation for
the effective ridge κ. Its `values` are the kernel's distinct eigenvalues, `mass` is each one's part
of the trace, and `scale` is about the top eigenvalue of the kernel matrix.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex

from ntklab.theory.dynamics import Dynamics
from ntklab.theory.resolvent import Equation

# The contour is made of straight panels. A panel's length is up to PANEL times its distance from
# the real axis. If that takes more than MOST_PANELS panels, they are made longer.
PANEL, MOST_PANELS = 1.5, 160


def corners(dynamics: Dynamics, crossing: float) -> Complex[np.ndarray, " corner"]:
    """The corners of the contour's upper half, from just left of zero to `crossing`.

    `crossing` is the point at which the contour returns to the real axis on the right.
    """
    slack = (1 - dynamics.momentum) / (dynamics.peak_rate * float(dynamics.share))
    shift = dynamics.decay / float(dynamics.share)
    near = min(slack / max(dynamics.steps.max(), 4), crossing / 4)

    def height(x: float) -> float:
        place = (x + shift) / (dynamics.limit + shift)  # along the ellipse, from 0 to 1
        return max(min(x, slack * np.sqrt(max(place * (1 - place), 0))), near)

    stretch = PANEL
    while True:
        xs = [near]
        while xs[-1] < crossing and len(xs) <= MOST_PANELS:
            length = min(stretch * height(xs[-1]), stretch / PANEL * xs[-1])
            xs.append(min(xs[-1] + length, crossing))
        if xs[-1] == crossing:
            break
        stretch *= 1.2  # at some cost in accuracy, which the caller measures
    drop = crossing + 1j * height(crossing) * np.r_[3.0 ** -np.arange(1, 5), 0]
    return np.r_[-near, near * (-1 + 1j), near * 1j, [x + 1j * height(x) for x in xs], drop]


class Crossing(NamedTuple):
    """The contour crosses the real axis at `at`. Larger eigenvalues are taken to lie at `top`."""

    at: float
    top: float
    beyond: float | None
    """How many eigenvalues should exceed `at`; None if the contour cuts through their band."""


def crossings_of(equation: Equation, dynamics: Dynamics, is_steady: bool) -> list[Crossing]:
    """The places at which the contour may cross the real axis on its right, the best first.

    The theory takes every eigenfunction for Gaussian, and so spreads the top eigenvalue over a
    band. But if the top eigenfunction `is_steady`, with about the same size at every point as the
    constant on a sphere has, then its eigenvalue hardly varies.
    """
    values, mass, limit = equation.values, equation.mass, dynamics.limit
    first = values.max()
    others = values < first
    second = values[others].max(initial=0)
    repulsion = mass[others] @ (values / np.maximum(first - values, first / 2))[others]
    top = equation.scale - first + repulsion  # the kernel matrix's typical top eigenvalue
    if not first > 0:
        return [Crossing(min(2 * top, (top + limit) / 2), 0, 0)] if top < limit else []
    with np.errstate(all="ignore"):
        edge = np.nanmin(-equation.ridge_at(-first * (1 + np.geomspace(1e-6, 1e8, 280)))[0])
        ridges, slopes = equation.ridge_at(-np.linspace(second, first, 102)[1:-1])
    gap, crossings = -ridges[(slopes > 0) & (ridges < 0)], []
    if is_steady and top < limit and len(gap) > 2:
        crossings.append(Crossing(min(np.sqrt(gap.min() * gap.max()), top), top, 1))
    if edge < 0.98 * limit:
        places = [min(room * edge, (edge + 3 * limit) / 4) for room in (1.5, 6)]
        crossings += [Crossing(place, edge, 0) for place in places]
    last = top if is_steady else 0.97 * limit
    return [*crossings, Crossing(last, last, None)] if top < limit else crossings


def until_settled(equation: Equation, dynamics: Dynamics) -> Dynamics:
    """`dynamics`, with no step far beyond the time in which the slowest mode decays.

    Later steps would change nothing, and would take the contour so near zero that digits are lost.
    The smallest eigenvalue is about κ (dr/dκ)² at the ridge r = 0, with κ the effective ridge.
    """
    fast = 1e4 / (1 - dynamics.momentum)
    if dynamics.steps.max() <= fast or not dynamics.has_closed_form:
        return dynamics
    (ridge,), (kappa,), *_ = equation.solve(np.array([1e-14 * equation.scale * (1 + 0.1j)]))
    smallest = kappa.real * (ridge.imag / kappa.imag) ** 2
    slow = 1e3 * (1 - dynamics.momentum) / dynamics.rate / smallest
    return dynamics._replace(steps=np.fmin(dynamics.steps, np.ceil(max(fast, slow))))


def nodes_on(corners: Complex[np.ndarray, " corner"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two quadrature rules along a contour's corners, with 10 and 11 Gauss nodes on each panel.

    Under either rule, (1 / 2πi) ∮ F dμ = 2 Re Σ w F(μ), for an F that is real on the real axis.

    Returns:
        The nodes μ of both rules, in their order along the contour; their weights w; and a mask
        that is True at the nodes of the 10-node rule.
    """
    rules = [np.polynomial.legendre.leggauss(count) for count in (10, 11)]
    position, weight = np.concatenate(rules, axis=1)
    order, half = position.argsort(), np.diff(corners)[:, None] / 2
    mu, weights = corners[:-1, None] + half * (1 + position[order]), half * weight[order]
    return mu.ravel(), weights.ravel() / (-2j * np.pi), np.tile(order < 10, len(half))
