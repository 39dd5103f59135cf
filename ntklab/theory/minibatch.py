"""Descent step by step, with reshuffled minibatches or a schedule, in the kernel matrix's modes.

Each epoch goes through the training set in a new random order. Averaged over those orders, a mode
of the kernel matrix with eigenvalue μ behaves like a small linear system of its own:

    x = y - μ a + Σ_k m_k p_k                             the residual of the batch's examples
    v ← β v + b (x + n) - γ a,                a ← a + η v
    w_k ← β w_k + b (x + n - μ_k p_k) - γ p_k,    p_k ← p_k + η w_k

Here a is the mode's coefficient, y its part of the labels, v its velocity, η the learning rate,
β the momentum, γ the weight decay, and b the batch's share of the training set. The batch's
examples have not yet had their turn in this epoch, so their residual exceeds the mean one,
y - μ a. The *memory* p_k holds that excess, and is cleared when an epoch ends. Its masses m_k and
eigenvalues μ_k come from `Densities`, a fit of the kernel matrix's spectrum by a few real modes.

n is the noise of the batch's choice. It is independent between modes. With M(t, s) the mean product
of an example's residuals x at two steps, its covariance within an epoch is

    N(t, s) = δ_ts M(t, t) / b - M(t, s)

and there is none between epochs. The second term makes the noise cancel over an epoch, since each
example comes once. For s < t it is taken to be α_t √(M(t, t) M(s, s)), with the α_t that gives the
right sum over s. That is exact for modes much slower than an epoch, and the term hardly acts on
much faster ones. Then each step needs only the step before, and the cost is linear in the steps.
A mode's own share of M is taken out of its noise, since that share is its mean update.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ntklab.theory.densities import Densities
from ntklab.theory.dynamics import Dynamics

# A mode's state holds x, n, a, v and the sum of b x over the epoch so far; then the p_k and w_k.
RESIDUAL, NOISE, COEFFICIENT, VELOCITY, EPOCH_SUM, MEMORY = range(6)
# Descent has come to rest once the loss has stayed below SETTLED times its first value for QUIET
# steps. It has diverged once the loss is BLOWN_UP times that value.
SETTLED, QUIET, BLOWN_UP = 1e-10, 100, 1e3


class Visit(NamedTuple):
    """A batch; or one of its two parts, if an epoch ends inside it."""

    share: float
    """The share of the training set that it holds."""
    rate: float
    """The learning rate η c_t that follows it; 0 if the batch has a second part."""
    starts_step: bool
    ends_step: bool
    ends_epoch: bool


def _visits(dynamics: Dynamics) -> Iterator[Visit]:
    """The visits of all steps up to the last one, in their order.

    `dynamics.share` is b as an exact fraction, and `dynamics.factor` is the schedule c_t.
    """
    batch, examples = dynamics.share.as_integer_ratio()
    waiting = examples  # those that have not had their turn in this epoch
    for step in range(int(dynamics.steps.max())):
        rate = dynamics.rate * dynamics.factor(step)
        if batch > waiting:
            yield Visit(
                waiting / examples, rate=0, starts_step=True, ends_step=False, ends_epoch=True
            )
            rest = (batch - waiting) / examples
            yield Visit(rest, rate, starts_step=False, ends_step=True, ends_epoch=False)
        else:
            yield Visit(
                batch / examples,
                rate,
                starts_step=True,
                ends_step=True,
                ends_epoch=batch == waiting,
            )
        waiting = (waiting - batch) % examples or examples


def _transition(dynamics: Dynamics, densities: Densities, visit: Visit) -> np.ndarray:
    """The matrix that takes any mode's state through a visit. It leaves x and n at zero."""
    count = len(densities.memory_modes)
    p, w = MEMORY + np.arange(2 * count).reshape(2, count)
    positions, velocities = np.append(COEFFICIENT, p), np.append(VELOCITY, w)
    matrix = np.eye(MEMORY + 2 * count)
    matrix[:COEFFICIENT] = 0
    if visit.starts_step:
        matrix[velocities, velocities] = dynamics.momentum
        matrix[velocities, positions] = -dynamics.decay
    matrix[velocities, :COEFFICIENT] = matrix[EPOCH_SUM, RESIDUAL] = visit.share
    matrix[w, p] -= visit.share * densities.memory_modes
    matrix[positions] += visit.rate * matrix[velocities]
    if visit.ends_epoch:
        matrix[EPOCH_SUM:] = 0
    return matrix


def _times(matrix: np.ndarray, states: np.ndarray) -> np.ndarray:
    """A real matrix or vector times real or complex `states`, without making it complex first."""
    return (matrix @ states.view(float)).view(states.dtype)


class ModeStates:
    """The mean and the covariance of each mode's state, over the orders of the examples.

    The mean is followed at complex eigenvalues, for the contour integral, and with y = 1. The
    covariance changes smoothly with the eigenvalue, so the real modes of `densities` do for it.
    Both have the entries of a state on their first axes, and the modes on the last. The arguments
    are those of `follow`.
    """

    def __init__(
        self,
        densities: Densities,
        mu: Complex[np.ndarray, " node"],
        labels: Complex[np.ndarray, " node"],
        samples: float,
    ) -> None:
        self.densities, self.mu, self.labels, self.samples = densities, mu, labels, samples
        count, modes = len(densities.memory_modes), len(densities.modes)
        size = MEMORY + 2 * count
        # The m_k, each at the place of its p_k in a state.
        self.masses = np.pad(densities.memory_masses, (MEMORY, count))
        self.mean = np.zeros((size, len(mu)), complex)
        self.covariance = np.zeros((size, size, modes))
        # The state that n = √M(s, s) would have made, over the epoch's steps s so far; and Σ b n.
        self.response, self.amplitude_sum = np.zeros((size, modes)), 0.0

    def _x_minus_y(self, states: Float[np.ndarray, "... state mode"]) -> np.ndarray:
        """x - y, in each real mode of these states."""
        return self.masses @ states - self.densities.modes * states[..., COEFFICIENT, :]

    def advance(self, matrix: Float[np.ndarray, "state state"], visit: Visit) -> float:
        """Fill in x and n, and apply the visit's `matrix`. Return the batch's loss, M(t, t)."""
        mean, covariance, response = self.mean, self.covariance, self.response
        x = mean[RESIDUAL] = 1 - self.mu * mean[COEFFICIENT] + _times(self.masses, mean)
        response[RESIDUAL] = self._x_minus_y(response)
        covariance[RESIDUAL] = covariance[:, RESIDUAL] = self._x_minus_y(covariance)
        variance = covariance[RESIDUAL, RESIDUAL] = self._x_minus_y(covariance[RESIDUAL])

        weighted_x = self.labels * x
        # The mean product of each entry of the state with x, summed over the modes. For x itself it
        # is M(t, t). `densities.weights` is the share of the eigenvalues near each real mode.
        product_with_x = (mean @ weighted_x).real + covariance[RESIDUAL] @ self.densities.weights
        loss = max(product_with_x[RESIDUAL], 0.0)
        amplitude = loss**0.5
        coherent = product_with_x[EPOCH_SUM] / (self.amplitude_sum or np.inf)  # α_t √M(t, t)
        # A mode's own residual is its mean update, and only that of the other modes is noise to it.
        own_loss = variance / self.samples
        own_loss[-1] += (weighted_x[-1] * x[-1]).real
        share_of_others = np.maximum(1 - own_loss / (loss or np.inf), 0)
        covariance_with_n = -min(max(coherent, 0), amplitude) * share_of_others * response
        covariance_with_n[NOISE] = (1 / visit.share - 1) * loss * share_of_others
        covariance[NOISE] = covariance[:, NOISE] = covariance_with_n
        response[NOISE] = amplitude

        self.mean = _times(matrix, mean)
        from_left = matrix @ covariance.reshape(len(matrix), -1)
        self.covariance = matrix @ from_left.reshape(covariance.shape)
        self.response = matrix @ response
        self.amplitude_sum += visit.share * amplitude
        if visit.ends_epoch:
            self.response[:], self.amplitude_sum = 0, 0.0
        return loss


class Followed(NamedTuple):
    """What `follow` finds, after each of the steps that were asked for."""

    residual: Complex[np.ndarray, "t node"]
    """q_t(μ) = 1 - μ a: the share of its residual that a mode has left, averaged over orders."""
    variance: Float[np.ndarray, "t mode"]
    """The variance of a between those orders, in each of `Densities.modes`."""


def follow(
    dynamics: Dynamics,
    densities: Densities,
    mu: Complex[np.ndarray, " node"],
    labels: Complex[np.ndarray, " node"],
    samples: float,
) -> Followed | None:
    """Take every step of `dynamics`. Return None if descent diverges.

    Args:
        dynamics: The descent.
        densities: The eigenvalues of the kernel matrix K.
        mu: The nodes μ of a contour, and last the top eigenvalue, which lies outside it.
        labels: Weights for which Re Σ labels · F(μ) = yᵀ F(K) y / P, for any polynomial F.
        samples: P, the number of training examples.
    """
    states, first_loss = ModeStates(densities, mu, labels, samples), labels.sum().real
    transition = lru_cache(maxsize=8)(partial(_transition, dynamics, densities))
    steps, order = np.unique(dynamics.steps, return_inverse=True)
    visits, step, quiet, residuals, variances = _visits(dynamics), 0, 0, [], []
    for wanted in steps.tolist():
        while step < wanted and quiet < QUIET:
            visit = next(visits)
            if not (loss := states.advance(transition(visit), visit)) <= BLOWN_UP * first_loss:
                return None
            step += visit.ends_step
            quiet = quiet + 1 if loss <= SETTLED * first_loss else 0
        residuals.append(1 - mu * states.mean[COEFFICIENT])
        variances.append(np.maximum(states.covariance[COEFFICIENT, COEFFICIENT], 0))
    return Followed(np.array(residuals)[order], np.array(variances)[order])
