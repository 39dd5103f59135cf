"""The eigenmodes of a Gram matrix."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal

# A kernel's own arithmetic can leave errors of this size, relative to its top eigenvalue: the
# ReLU recursion keeps eight digits between parallel inputs, and float32 keeps seven.
ROUNDING_SIZED = 1e-6
BETWEEN_REPEATS = (
    "If it is the kernel between two repeats, give the repeats themselves, as responses of shape "
    "(repeats, stimuli, neurons), to ntklab kernel or to ntklab.signal_spectrum"
)


def as_gram(name: str, value: ArrayLike) -> tuple[Float[np.ndarray, "P P"], float]:
    """Return a symmetric matrix in float64, and the machine epsilon of the dtype it came in."""
    gram = checks.matrix(name, value)
    if gram.shape[0] != gram.shape[1]:
        raise Refusal(
            f"{name} must be square, not of shape {gram.shape}; if it holds responses x, a row "
            "for each stimulus, their kernel is x @ x.T / x.shape[1]"
        )
    slack = 10 * ROUNDING_SIZED * max(gram.max(), -gram.min())
    for first in range(0, len(gram), 256):
        rows = slice(first, first + 256)
        if (gaps := abs(gram[rows] - gram[:, rows].T)).max() > slack:
            i, j = np.add(np.unravel_index(gaps.argmax(), gaps.shape), (first, 0))
            raise Refusal(
                f"{name} is not symmetric: entry [{i}, {j}] is {gram[i, j]:.6g}, and entry "
                f"[{j}, {i}] is {gram[j, i]:.6g}. Pass the kernel of the inputs with themselves, "
                f"or (K + K.T) / 2 if the difference is rounding. {BETWEEN_REPEATS}"
            )
    single = getattr(value, "dtype", None) == np.float32
    return gram, float(np.finfo(np.float32 if single else np.float64).eps)


def _worst_entry(gram: Float[np.ndarray, "P P"], vector: Float[np.ndarray, " P"]) -> str:
    """Words for the entry that is most to blame for the negative eigenvalue of this eigenvector."""
    if (diagonal := gram.diagonal()).min() < 0:
        i = diagonal.argmin()
        return f"Entry [{i}, {i}] is {diagonal[i]:.6g}, and no entry on the diagonal may be below 0"
    excess = abs(gram) - np.outer(diagonal**0.5, diagonal**0.5)
    i, j = np.unravel_index(excess.argmax(), excess.shape)
    if excess[i, j] > ROUNDING_SIZED * diagonal.max():
        return (
            f"Entry [{i}, {j}] is {gram[i, j]:.6g}, which is larger in size than the geometric "
            f"mean of the entries [{i}, {i}] and [{j}, {j}]"
        )
    i, j = np.sort(np.argsort(abs(vector))[-2:])
    return f"Entry [{i}, {j}] has the most weight in its eigenvector"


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
            f"{name} is not a kernel matrix: it has the eigenvalue {values[-1]:.6g}, and a kernel "
            f"is positive semidefinite. {_worst_entry(gram, vectors[:, -1])}. {BETWEEN_REPEATS}. "
            "Otherwise compute it again as inner products, not distances, and save all its digits"
        )
    floor = max(2 * np.sqrt(len(gram)) * rounding * top, -10 * values[-1])
    return np.maximum(values, 0.0), vectors, float(floor)


@dataclass(frozen=True, eq=False, repr=False)
class GramSpectrum(checks.BriefRepr):
    """The modes of a kernel on M stimuli, and how a target lies in them."""

    eigenvalues: Float[np.ndarray, " M"]
    """λ_ρ: those of gram / M, largest first. One that is only rounding error is 0."""
    eigenfunctions: Float[np.ndarray, "M M"]
    """φ_ρ at each stimulus: one in each column, of mean square 1."""
    power: Float[np.ndarray, " M"] | None
    """v_ρ: the target's mean square in each mode. None without a target."""
    gram: Float[np.ndarray, "M M"]
    """The matrix itself, in float64."""
    rounding: float
    """The size up to which an eigenvalue is only rounding error."""

    @property
    def cumulative_power(self) -> Float[np.ndarray, " M"] | None:
        """The share of the target's mean square in the first 1, 2, … modes; None without one."""
        if self.power is None:
            return None
        total = self.power.cumsum()
        return total / total[-1]

    @property
    def rank(self) -> int:
        """The number of eigenvalues above 0."""
        return int(np.count_nonzero(self.eigenvalues))


def gram_spectrum(gram: ArrayLike, y: ArrayLike | None = None) -> GramSpectrum:
    """Decompose any kernel's matrix on M stimuli into its modes.

        K(x, x′) = Σ_ρ λ_ρ φ_ρ(x) φ_ρ(x′),    v_ρ = ( mean over stimuli of φ_ρ(x) y(x) )²

    A readout learns the modes in the order of their eigenvalues λ_ρ. So the sooner the target's
    power v_ρ adds up, the fewer examples it takes. Where eigenvalues are equal, any rotation of
    their eigenfunctions would do, and only the sum of their powers has a meaning.

    Args:
        gram: K, of shape (M, M). For responses x of shape (stimuli, neurons), pass
            `x @ x.T / neurons`. It is refused unless symmetric and positive semidefinite.
        y: The target at each stimulus, of shape (M,) or (M, outputs). It is not centred.

    >>> modes = gram_spectrum([[3.0, 1.0], [1.0, 3.0]], [1.0, 0.0])
    >>> modes.eigenvalues.round(6), modes.cumulative_power.round(6)
    (array([2., 1.]), array([0.5, 1. ]))
    """
    matrix, _ = as_gram("gram", gram)
    size, power = len(matrix), None
    labels = None if y is None else checks.labels("y", y, size)
    if labels is not None and not labels.any():
        raise Refusal(
            "y is 0 at every stimulus, so it has no power; give a target, or leave it out"
        )
    values, vectors, floor = eigenmodes("gram", matrix, float(np.finfo(np.float64).eps))
    values[values <= floor] = 0
    vectors *= size**0.5
    if labels is not None:
        power = ((vectors.T @ labels / size) ** 2).sum(axis=1)
    return GramSpectrum(values / size, vectors, power, matrix, floor / size)
