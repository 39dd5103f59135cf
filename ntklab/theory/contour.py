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
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

# The contour is made of straight panels. A panel's length is up to PANEL times its distance from
# the real axis. If that takes more than MOST_PANELS panels, they are made longer.
PANEL, MOST_PANELS = 1.5, 160


class Dynamics(NamedTuple):
    """Descent on half the sum of squares: its `steps` t, its `rate` η and its `momentum` β."""

    steps: Float[np.ndarray, " t"]
    rate: float
    momentum: float

    @property
    def limit(self) -> float:
        """The stability limit 2 (1 + β) / η: a mode with a larger eigenvalue diverges."""
        return 2 * (1 + self.momentum) / self.rate

    def residual(self, mu: Complex[np.ndarray, " node"]) -> Complex[np.ndarray, "t node"]:
        """q_t(μ): the share of its residual that a mode of eigenvalue μ has left after t steps.

        It solves q_{t+1} = (1 + β - η μ) q_t - β q_{t-1}. That recursion's two roots are written
        1 - δ, with a `small` and a `large` δ, which keeps their digits when η μ is tiny.
        """
        x = self.rate * mu * (1 + 1e-15j)  # the imaginary part keeps the two roots apart
        half = (1 - self.momentum + x) / 2
        root = np.sqrt(half * half - x)
        large = half + np.where((root * half.conj()).real < 0, -root, root)
        small = x / large

        def power(delta: np.ndarray) -> np.ndarray:
            size = np.log1p(np.maximum(abs(delta) ** 2 - 2 * delta.real, -1 + 2e-16)) / 2
            size = np.where(size < -1, np.log(abs(1 - delta) + 1e-300), size)
            return np.exp(np.outer(self.steps + 1, size + 1j * np.angle(1 - delta)))

        return (large * power(small) - small * power(large)) / (large - small)

    def corners(self, crossing: float) -> Complex[np.ndarray, " corner"]:
        """The corners of the contour's upper half, from just left of zero to `crossing`.

        `crossing` is the point at which the contour returns to the real axis on the right.
        """
        slack = (1 - self.momentum) / self.rate
        near = min(slack / max(self.steps.max(), 4), crossing / 4)

        def height(x: float) -> float:
            return max(min(x, slack * np.sqrt(max(x / self.limit * (1 - x / self.limit), 0))), near)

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
