"""A kernel's eigenvalues, each with its multiplicity."""

from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory.neurons import Neurons


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(checks.BriefRepr):
    """Eigenvalues λ_k with degeneracies N_k, such that Σ λ_k N_k + tail = K(x, x).

    Both are kept as logarithms, since in high dimension they leave float64's range long before
    their product does.
    """

    log_eigenvalues: Float[np.ndarray, " degree"]
    """The natural logarithm of λ_k; -inf for an exact zero."""
    log_degeneracies: Float[np.ndarray, " degree"]
    """The natural logarithm of N_k."""
    tail: float = 0.0
    """The trace beyond the last degree."""
    dim: int | None = None
    """The dimension of the inputs, for a spectrum on the sphere."""
    neurons: Neurons | None = field(default=None, repr=False)
    """At finite width: how the hidden units scatter about these mean eigenvalues."""

    @classmethod
    def from_eigenvalues(
        cls, eigenvalues: ArrayLike, degeneracies: ArrayLike, tail: float = 0.0
    ) -> "Spectrum":
        """Build a spectrum from the λ_k and the N_k, one entry of each per level."""
        values = non_negative_vector("eigenvalues", eigenvalues)
        counts = non_negative_vector("degeneracies", degeneracies)
        if len(values) != len(counts):
            raise Refusal(f"there are {len(values)} eigenvalues but {len(counts)} degeneracies")
        if counts.min() < 1:
            raise Refusal(f"each of degeneracies must be at least 1, not {counts.min():g}")
        with np.errstate(divide="ignore"):
            return cls(np.log(values), np.log(counts), checks.non_negative("tail", tail))

    @property
    def eigenvalues(self) -> Float[np.ndarray, " degree"]:
        """λ_k, which may underflow to 0."""
        return np.exp(self.log_eigenvalues)

    @property
    def degeneracies(self) -> Float[np.ndarray, " degree"]:
        """N_k, which may overflow to inf."""
        with np.errstate(over="ignore"):
            counts = np.exp(self.log_degeneracies)
        whole = counts.round()  # exp(log(n)) is not quite n, and P = rank must be recognized
        return np.where(np.isclose(counts, whole, rtol=1e-13, atol=0), whole, counts)

    @property
    def mass(self) -> Float[np.ndarray, " degree"]:
        """λ_k N_k, each degree's share of the trace."""
        return np.exp(self.log_eigenvalues + self.log_degeneracies)

    @property
    def trace(self) -> float:
        """K(x, x)."""
        return float(self.mass.sum() + self.tail)

    @property
    def max_degree(self) -> int:
        """The last degree held."""
        return len(self.log_eigenvalues) - 1


def non_negative_vector(name: str, values: ArrayLike) -> Float[np.ndarray, " n"]:
    """Return a number or a list of numbers as a vector, if none is negative."""
    array = np.atleast_1d(values)
    if array.dtype == object and all(isinstance(v, Real) for v in array.flat):  # beyond int64
        array = array.astype(float)
    vector = checks.finite_array(name, array)
    if vector.ndim != 1 or vector.size == 0:
        raise Refusal(f"{name} must be a list of numbers, not an array of shape {vector.shape}")
    if vector.min() < 0:
        raise Refusal(f"each of {name} must be at least 0, not {vector.min():g}")
    return vector
