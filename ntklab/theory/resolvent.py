"""The self-consistent equation of kernel regression, at any complex ridge r.

Averaged over training sets, a mode of eigenvalue λ has the resolvent G = 1 / (λ + s). Each kind of
kernel has its own equation between r and the unknown s. The equation has many roots, so it is
solved by Newton's method along a path of ridges. The path begins far out on the positive axis,
where the right root is close to (r + trace) / P.

A *level* is a set of modes that share one eigenvalue: a degree on the sphere, or one eigenvector of
a Gram matrix. A *node* is one ridge of a path. P counts the training examples. A spectrum's *tail*
is the trace beyond its last degree. A *pool* is a finite set of M points, with a known Gram matrix,
from which the training sets are drawn.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from ntklab.theory.neurons import SEPARATE
from ntklab.theory.spectrum import Spectrum

MOST_NEWTON_STEPS = 30  # at each ridge
GUESS_FROM = 5  # a root is guessed from the roots at so many ridges before it

ByNode = Complex[np.ndarray, " node"]
"""A complex number for each ridge along a path."""


class Solution(NamedTuple):
    """The equation's solution at some ridges."""

    ridge: ByNode
    kappa: ByNode
    """The effective ridge: P over the trace of (K + r)⁻¹."""
    resolvent: Complex[np.ndarray, "node level"]
    """G_k, for each ridge and each level k."""
    mass: Complex[np.ndarray, "node level"]
    """The number of modes N_k, times the eigenvalue that level k effectively has."""

    def conjugate(self) -> "Solution":
        return Solution(*(np.conj(part) for part in self))


class Equation(ABC):
    """Base class for the equation between the ridge r and the unknown s.

    Args:
        values: The eigenvalue λ_k of each level.
        mass: N_k λ_k, each level's share of the trace.
        samples: P, the number of training examples.

    Attributes:
        scale: About the largest eigenvalue of the kernel matrix.
        converged: Whether every `solve` so far has found the right root.
    """

    small_step = 1e-6
    """The tolerance on Newton's last step. The remaining error is about its square."""

    def __init__(
        self, values: Float[np.ndarray, " level"], mass: Float[np.ndarray, " level"], samples: float
    ):
        self.values, self.mass, self.samples = values, mass, samples
        self.scale = float(samples * values.max() + mass.sum())
        self.converged = True

    @abstractmethod
    def ridge_at(self, s: Any) -> tuple[Any, Any]:
        """The ridge r for which s is a root, and the derivative dr/ds."""

    @abstractmethod
    def solved(self, ridges: ByNode, states: np.ndarray) -> Solution:
        """The `Solution` at these ridges, given the root at each."""

    def far_root(self, ridge: float) -> Any:
        """The root at a very large ridge, from which Newton's method starts."""
        return complex(ridge + self.mass.sum()) / self.samples

    def guess(self, ridges: ByNode, states: list[Any]) -> Any:
        """A first guess of the root at the last of `ridges`, from the roots at those before it."""
        return states[-1]

    def improved(self, s: Any, ridge: complex) -> tuple[Any, float]:
        """Take one Newton step from s. Return the new s, and the step's relative size."""
        value, slope = self.ridge_at(s)
        step = (ridge - value) / slope
        return s + step, abs(step / s)

    def solve(self, path: ByNode) -> Solution:
        """Solve at each ridge of a `path`, which begins near the positive axis, in small steps.

        A *state* is a value of the unknowns: s, and any others that a subclass has.
        """
        far = max(10 * self.scale, abs(path[0]))
        approach = np.geomspace(far, abs(path[0]), 2 + int(np.log2(far / abs(path[0]))))
        state, states = self.far_root(far), list[Any]()
        with np.errstate(all="ignore"):
            for index, ridge in enumerate(np.r_[approach, path]):
                if (known := index - len(approach)) >= GUESS_FROM:
                    state = self.guess(path[known - GUESS_FROM : known + 1], states[-GUESS_FROM:])
                for _ in range(MOST_NEWTON_STEPS):
                    state, size = self.improved(state, ridge)
                    if size < self.small_step:
                        break
                else:
                    self.converged = False
                states.append(state)
            solved = self.solved(path, np.array(states[len(approach) :]))
        # Only the right root has κ on the same side of the real axis as r.
        sides = solved.kappa.imag * np.sign(path.imag)
        self.converged &= bool((sides >= -1e-9 * abs(solved.kappa)).all())
        return solved


class OnSpectrum(Equation):
    """r = P s - Σ N_k λ_k s / (λ_k + s), with κ = P s. The tail is a last level, with λ = 0."""

    def __init__(self, spectrum: Spectrum, levels: int, samples: float):
        spare = np.zeros(levels - len(spectrum.mass))
        eigenvalues = np.r_[spectrum.eigenvalues, spare, 0]
        super().__init__(eigenvalues, np.r_[spectrum.mass, spare, spectrum.tail], samples)

    def ridge_at(self, s: Any) -> tuple[Any, Any]:
        g = 1 / np.add.outer(s, self.values)
        slope = self.samples - (g * g) @ (self.mass * self.values)
        return s * (self.samples - g @ self.mass), slope

    def solved(self, ridges: ByNode, states: np.ndarray) -> Solution:
        g = 1 / np.add.outer(states, self.values)
        return Solution(ridges, self.samples * states, g, np.broadcast_to(self.mass, g.shape))


class AtFiniteWidth(OnSpectrum):
    """The equation of `OnSpectrum` for one hidden layer of finite width.

    With only m hidden units, each λ_k acts as if multiplied by a factor, which `Neurons.shrinkage`
    gives. Each degree below SEPARATE has its own factor, and all higher degrees form one group that
    shares one. The unknowns are s, and then these factors.
    """

    small_step = 3e-5

    def __init__(self, spectrum: Spectrum, levels: int, samples: float):
        super().__init__(spectrum, levels, samples)
        assert spectrum.neurons
        # `group` is the group of each level. The tail belongs to the last one.
        self.neurons, self.group = spectrum.neurons, np.minimum(np.arange(levels + 1), SEPARATE)
        self.group[-1] = SEPARATE
        # By group and level: the mass of the group's own levels, and that as a share of its total.
        self.mass_by_group = np.eye(SEPARATE + 1)[self.group].T * self.mass
        self.share_by_group = self.mass_by_group / np.maximum(
            self.mass_by_group.sum(axis=1, keepdims=True), 1e-300
        )

    def far_root(self, ridge: float) -> Any:
        return np.r_[super().far_root(ridge), np.ones(SEPARATE + 1)]

    def guess(self, ridges: ByNode, states: list[Any]) -> Any:
        """Extrapolate by a polynomial in the logarithms, which saves most of Newton's steps."""
        log_ridges = np.log(ridges[:-1] / ridges[-1])
        lagrange_weights = np.linalg.solve(
            np.vander(log_ridges / log_ridges[0], increasing=True).T, np.eye(len(log_ridges))[0]
        )
        change = lagrange_weights @ np.log(np.array(states) / states[-1])
        return states[-1] * np.exp(change * (abs(change).max() < 1))

    def improved(self, s: Any, ridge: complex) -> tuple[Any, float]:
        """Newton's step, taken in logarithms because s and the factors all vanish for small m.

        The argument `s` is the whole state. The first equation is that for the ridge. The others
        say that each factor equals its `shrinkage`, whose logarithm has the derivative `slope` in
        the groups' mean resolvents.
        """
        state, s, factors = s, s[0], s[1:]
        g = 1 / (s + self.values * factors[self.group])
        unlearned = s * g  # the share of each level that is not learned
        shrinkage, slope = self.neurons.shrinkage(self.share_by_group @ g)
        unlearned_mass = factors * (self.mass_by_group @ unlearned)
        unlearned_squared_mass = factors * (self.mass_by_group @ unlearned**2)
        jacobian = np.empty((len(state), len(state)), complex)
        jacobian[0, 0] = self.samples * s - (unlearned_mass - unlearned_squared_mass).sum()
        jacobian[0, 1:] = -unlearned_squared_mass
        jacobian[1:, 0] = slope @ (self.share_by_group @ (g * unlearned))
        jacobian[1:, 1:] = np.eye(len(factors)) + slope * (
            self.share_by_group @ (g * (1 - unlearned))
        )
        residuals = np.append(
            self.samples * s - ridge - unlearned_mass.sum(), np.log(factors / shrinkage)
        )
        step = np.linalg.solve(jacobian, -residuals)
        size = abs(step).max()
        return state * np.exp(step / max(size, 1)), size

    def solved(self, ridges: ByNode, states: np.ndarray) -> Solution:
        s, factors = states[:, 0], states[:, 1 + self.group]
        g = 1 / (s[:, None] + factors * self.values)
        return Solution(ridges, self.samples * s, g, factors * self.mass)


class OnPool(Equation):
    """For P of the M points of a Gram matrix: r = M s - M (M - P) / Σ G, with κ = P M / Σ G."""

    def ridge_at(self, s: Any) -> tuple[Any, Any]:
        size, g = len(self.values), 1 / np.add.outer(s, self.values)
        rest = (size - self.samples) / g.sum(axis=-1)
        return size * (s - rest), size * (1 - rest * (g * g).sum(axis=-1) / g.sum(axis=-1))

    def solved(self, ridges: ByNode, states: np.ndarray) -> Solution:
        g = 1 / np.add.outer(states, self.values)
        kappa = self.samples * len(self.values) / g.sum(axis=1)
        return Solution(ridges, kappa, g, np.broadcast_to(self.mass, g.shape))


def equation_of(spectrum: Spectrum, levels: int, samples: float) -> OnSpectrum:
    """The equation for this spectrum, padded with zero modes to `levels` levels before the tail."""
    return (AtFiniteWidth if spectrum.neurons else OnSpectrum)(spectrum, levels, samples)
