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
`limit` is the largest stable eigenvalue. `peak_rate` is the largest learning rate of its schedule,
and `decay` is the weight decay. `Equation` is the theory's self-consistent equation for the
effective ridge κ. Its `values` are the kernel's distinct eigenvalues, `mass` is each one's part of
the trace, and `scale` is about the top eigenvalue of the kernel matrix.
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
    # Along the real axis, the ellipse reaches from -decay_shift to the stability limit.
    semi_minor_axis = (1 - dynamics.momentum) / (dynamics.peak_rate * float(dynamics.share))
    decay_shift = dynamics.decay / float(dynamics.share)
    # The contour passes zero at this distance.
    clearance = min(semi_minor_axis / max(dynamics.steps.max(), 4), crossing / 4)

    def height(x: float) -> float:
        place = (x + decay_shift) / (dynamics.limit + decay_shift)  # along the ellipse, from 0 to 1
        return max(min(x, semi_minor_axis * np.sqrt(max(place * (1 - place), 0))), clearance)

    stretch = PANEL
    while True:
        xs = [clearance]
        while xs[-1] < crossing and len(xs) <= MOST_PANELS:
            length = min(stretch * height(xs[-1]), stretch / PANEL * xs[-1])
            xs.append(min(xs[-1] + length, crossing))
        if xs[-1] == crossing:
            break
        stretch *= 1.2  # at some cost in accuracy, which the caller measures
    way_down = crossing + 1j * height(crossing) * np.r_[3.0 ** -np.arange(1, 5), 0]
    return np.r_[
        -clearance,
        clearance * (-1 + 1j),
        clearance * 1j,
        [x + 1j * height(x) for x in xs],
        way_down,
    ]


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
    largest = values.max()
    others = values < largest
    second_largest = values[others].max(initial=0)
    # How far the kernel's other modes push the top eigenvalue up.
    repulsion = mass[others] @ (values / np.maximum(largest - values, largest / 2))[others]
    top = equation.scale - largest + repulsion  # the kernel matrix's typical top eigenvalue
    if not largest > 0:
        return [Crossing(min(2 * top, (top + limit) / 2), top=0, beyond=0)] if top < limit else []
    # `ridge_at(s)` gives the ridge r and dr/ds, at a value s of the equation's unknown. For a real
    # s with dr/ds > 0, μ = -r lies outside the bands of eigenvalues. That finds the upper edge of
    # the top band, and any points in a gap between that band and the next.
    with np.errstate(all="ignore"):
        upper_edge = np.nanmin(-equation.ridge_at(-largest * (1 + np.geomspace(1e-6, 1e8, 280)))[0])
        ridges, slopes = equation.ridge_at(-np.linspace(second_largest, largest, 102)[1:-1])
    in_gap, crossings = -ridges[(slopes > 0) & (ridges < 0)], []
    if is_steady and top < limit and len(in_gap) > 2:
        crossings.append(Crossing(min(np.sqrt(in_gap.min() * in_gap.max()), top), top, beyond=1))
    if upper_edge < 0.98 * limit:
        places = [min(room * upper_edge, (upper_edge + 3 * limit) / 4) for room in (1.5, 6)]
        crossings += [Crossing(place, top=upper_edge, beyond=0) for place in places]
    last_resort = top if is_steady else 0.97 * limit
    return (
        [*crossings, Crossing(last_resort, top=last_resort, beyond=None)]
        if top < limit
        else crossings
    )


def until_settled(equation: Equation, dynamics: Dynamics) -> Dynamics:
    """`dynamics`, with no step far beyond the time in which the slowest mode decays.

    Later steps would change nothing, and would take the contour so near zero that digits are lost.
    The smallest eigenvalue is about κ (dr/dκ)² at the ridge r = 0, with κ the effective ridge.
    With minibatches or a schedule, where `has_closed_form` is false, the steps stay as they are.
    """
    least_cap = 1e4 / (1 - dynamics.momentum)  # no step up to this one is changed
    if dynamics.steps.max() <= least_cap or not dynamics.has_closed_form:
        return dynamics
    (ridge,), (kappa,), *_ = equation.solve(np.array([1e-14 * equation.scale * (1 + 0.1j)]))
    smallest = kappa.real * (ridge.imag / kappa.imag) ** 2
    settled_by = 1e3 * (1 - dynamics.momentum) / dynamics.rate / smallest  # 1000 decay times
    return dynamics._replace(steps=np.fmin(dynamics.steps, np.ceil(max(least_cap, settled_by))))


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
