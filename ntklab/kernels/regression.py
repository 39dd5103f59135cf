"""Kernel ridge regression: predictions, posterior variance, and each example's influence.

The predictions are those at which gradient descent on squared error ends under a fixed kernel K.
In shapes, P counts training examples, T test points, and C outputs. B is the number of rows that
an example has in the matrix, `coupled`: C if the kernel is one across the outputs, and otherwise 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.theory.gram import as_gram, eigenmodes
from ntklab.theory.lanczos import top_eigenvalue

ILL_CONDITIONED = 1e10  # a condition number above this draws a warning
CHOLESKY_FROM = 1000  # above this many examples, a Cholesky factor is tried before the eigenvectors


Solve = Callable[[np.ndarray], np.ndarray]
"""b ↦ (K + ridge·I)⁺ b"""


@dataclass(frozen=True, eq=False, repr=False)
class Regression(checks.BriefRepr):
    """The predictions, and the rank and condition number of A = K + ridge·I.

    If y has the shape (P,), the arrays here have no axis of outputs.
    """

    prediction: Float[np.ndarray, " T *outputs"]
    """f at the test points."""
    rank: int
    """The number of eigenvalues above rounding level."""
    condition: float
    """The largest eigenvalue over the smallest; infinite if the rank is not full."""
    variance: Float[np.ndarray, " T *outputs"] | None = None
    """The posterior variance k(x, x) - k(x)ᵀ A⁻¹ k(x) of each output; None without `k_self`."""
    _influence: Callable[[], np.ndarray] = field(default=None, repr=False)  # type: ignore[assignment]

    @cached_property
    def influence(self) -> Float[np.ndarray, "T P *outputs"]:
        """The prediction at each test point, less what it would be without each training example.

            (k(x)ᵀ A⁻¹)_i [(A⁻¹)_ii]⁻¹ (A⁻¹ y)_i

        i stands for the block of one example's outputs. This is exact, and takes no refit. It is
        computed when it is first asked for, and is refused if A is singular.
        """
        if np.isinf(self.condition):
            raise Refusal(
                f"the kernel matrix is singular (its rank is {self.rank}), as with repeated "
                "examples, and then leaving one out has no closed form; give a larger ridge"
            )
        influence = self._influence()
        return influence.reshape(*influence.shape[:2], *self.prediction.shape[1:])


def _influence(
    solve: Solve, rows: Float[np.ndarray, "T*B P*B"], y: Float[np.ndarray, "P*B C"], coupled: int
) -> Float[np.ndarray, "T P B C"]:
    """`Regression.influence`, from the test points' `rows` k(x)ᵀ and the labels `y`."""
    inverse, count = solve(np.eye(len(y))), len(y) // coupled
    blocks = np.einsum("pipj->pij", inverse.reshape(count, coupled, count, coupled))
    # The residual of each example, if the fit leaves that example out.
    left_out = np.linalg.solve(blocks, solve(y).reshape(count, coupled, -1))
    return np.einsum(
        "tipj,pjc->tpic", (rows @ inverse).reshape(-1, coupled, count, coupled), left_out
    )


def _side_by_side(name: str, kernel: ArrayLike, outputs: int) -> Any:
    """A kernel of shape (T, P, C, C) as a matrix, with a row for each example and output."""
    if (kernel := checks.unmasked(name, kernel)).shape[2:] != (outputs, outputs):
        raise Refusal(
            f"{name} must have the shape (examples, examples, {outputs}, {outputs}), since k_train "
            f"is a kernel across outputs and y has {outputs}; not {kernel.shape}"
        )
    return kernel.swapaxes(1, 2).reshape(len(kernel) * outputs, -1)


def _variance(
    k_self: ArrayLike, explained: Float[np.ndarray, " T*B"], shape: tuple[int, ...]
) -> Float[np.ndarray, "T B"]:
    """The diagonal of `k_self`, which must have this shape, less what the examples explain."""
    if (prior := checks.finite_array("k_self", k_self)).shape != shape:
        raise Refusal(
            f"k_self must hold each test point's kernel with itself, in the shape {shape}, not "
            f'{prior.shape}; np.einsum("tt...->t...", kernel) takes that from a whole kernel'
        )
    prior = prior[:, None] if prior.ndim == 1 else np.einsum("tii->ti", prior)
    if (variance := prior - explained.reshape(prior.shape)).min() < -0.01 * abs(prior).max():
        raise Refusal(
            f"k_self gives a variance of {variance.min():.3g}, so it is not of the same kernel as "
            "k_train and k_test; or rounding decides it, which a ridge would mend"
        )
    return np.maximum(variance, 0)  # type: ignore[no-any-return]


def kernel_regression(
    k_train: ArrayLike,
    y: ArrayLike,
    k_test: ArrayLike,
    ridge: float = 0.0,
    *,
    k_self: ArrayLike | None = None,
) -> Regression:
    """f(x) = k(x)ᵀ (K + ridge·I)⁺ y in float64, with its variance and each example's influence.

    The pseudo-inverse makes this the limit of gradient descent also where K is singular. For a
    network that starts from f₀ ≠ 0, pass y - f₀(X) and add f₀(x) to the result.

    Args:
        k_train: K, of shape (P, P), which serves each output by itself; or (P, P, C, C) across the
            outputs, as `empirical_ntk` gives it with `full`. It is refused unless symmetric and
            positive semi-definite.
        y: The labels, of shape (P,) or (P, C).
        k_test: The rows k(x)ᵀ, of shape (T, P) or (T, P, C, C).
        ridge: The absolute ridge: it is not scaled by P or by the size of K.
        k_self: k(x, x) at each test point, of shape (T,) or (T, C, C). With it, the result has the
            `variance` of a Gaussian process whose labels have noise of variance `ridge`.

    >>> fit = kernel_regression([[1.0]], [2.0], [[0.5]], k_self=[1.0])
    >>> fit.prediction, fit.variance, fit.influence
    (array([1.]), array([0.75]), array([[1.]]))
    """
    is_across_outputs, y_is_vector = np.ndim(k_train) == 4, np.ndim(y) == 1
    labels = checks.labels("y", y, len(k_train) if np.ndim(k_train) else 0).copy()  # type: ignore[arg-type]
    coupled = labels.shape[1] if is_across_outputs else 1
    if is_across_outputs:
        k_train = _side_by_side("k_train", k_train, coupled)
        k_test = _side_by_side("k_test", k_test, coupled)
    targets, test_rows = (
        labels.reshape(coupled * len(labels), -1),
        checks.matrix("k_test", k_test).copy(),
    )
    solve, rank, condition = _solver(k_train, ridge)
    if test_rows.shape[1] != (size := len(targets)):
        raise Refusal(
            f"k_test must have shape (test points, {len(labels)}), not {np.shape(k_test)}"
        )
    prediction_shape, variance = (len(test_rows) // coupled, *labels.shape[1 + y_is_vector :]), None
    if k_self is not None:
        explained = np.einsum("tp,pt->t", test_rows, solve(test_rows.T))
        k_self_shape = prediction_shape[:1] + (coupled,) * 2 * is_across_outputs
        variance = _variance(k_self, explained, k_self_shape)
        variance = (
            np.broadcast_to(variance, (prediction_shape[0], labels.shape[1]))
            .reshape(prediction_shape)
            .copy()
        )
    influence = partial(_influence, solve, test_rows, targets, coupled)
    fit = Regression(
        (test_rows @ solve(targets)).reshape(prediction_shape), rank, condition, variance, influence
    )
    if fit.rank < size:
        checks.warn(
            f"the kernel matrix is singular or ill-conditioned (rank {fit.rank} of {size}), as "
            "with repeated inputs or a nearly constant kernel; this is the least-squares fit of "
            "smallest norm. A ridge would steady it"
        )
    elif fit.condition > ILL_CONDITIONED:
        checks.warn(
            f"the kernel matrix is ill-conditioned (condition number {fit.condition:.1e}), so "
            "the predictions are sensitive to rounding. A ridge would steady them"
        )
    return fit


def regress(k_train: ArrayLike, y: np.ndarray, k_test: np.ndarray, ridge: float) -> Regression:
    """Only the predictions, without copies or warnings, for callers that report the condition."""
    solve, rank, condition = _solver(k_train, ridge)
    return Regression(
        checks.matrix("k_test", k_test) @ solve(checks.finite_array("y", y)), rank, condition
    )


def _solver(k_train: ArrayLike, ridge: float) -> tuple[Solve, int, float]:
    """Factorize K + ridge·I. Return its pseudo-inverse, its rank and its condition number."""
    ridge = checks.non_negative("ridge", ridge)
    gram, rounding = as_gram("k_train", k_train)
    solved = _by_cholesky(gram, ridge, rounding) if len(gram) > CHOLESKY_FROM else None
    return solved or _by_eigenmodes(gram, ridge, rounding)


def _in_modes(vectors: np.ndarray, inverse: np.ndarray, b: np.ndarray) -> np.ndarray:
    """V diag(`inverse`) Vᵀ b, for a vector or a matrix b."""
    return vectors @ (inverse * (vectors.T @ b).T).T  # type: ignore[no-any-return]


def _by_eigenmodes(
    gram: Float[np.ndarray, "P P"], ridge: float, rounding: float
) -> tuple[Solve, int, float]:
    """As `_solver`. `rounding` is K's machine epsilon, and `floor` the rounding in eigenvalues."""
    # With a ridge, a mode is cut only if the matrix itself shows rounding as large as that ridge.
    values, vectors, floor = eigenmodes("k_train", gram, np.finfo(float).eps if ridge else rounding)
    values = values + ridge
    kept = values > floor
    inverse = np.divide(1, values, out=np.zeros_like(values), where=kept)
    condition = values[0] / values[-1] if kept.all() else np.inf
    return partial(_in_modes, vectors, inverse), int(kept.sum()), float(condition)


def _by_cholesky(
    gram: Float[np.ndarray, "P P"], ridge: float, rounding: float
) -> tuple[Solve, int, float] | None:
    """As `_solver`, with only one more copy of K.

    The result is None unless K + ridge is safely positive definite.
    """
    from scipy import linalg

    size = len(gram)
    shifted = gram.copy().T  # in Fortran order, which LAPACK can overwrite
    shifted[np.diag_indices(size)] += ridge
    try:
        factor = linalg.cho_factor(shifted, overwrite_a=True, check_finite=False)
    except linalg.LinAlgError:
        return None
    solve = partial(linalg.cho_solve, factor, check_finite=False)
    largest = top_eigenvalue(gram.dot, size) + ridge
    smallest = 1 / top_eigenvalue(solve, size, tolerance=1e-2)
    if smallest < max(100 * size * rounding * largest, 0.99 * ridge):
        return None
    return solve, size, largest / smallest
