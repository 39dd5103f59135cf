"""The kernel learner's errors on one trial, after any number of steps or at the end."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab.forecasts.learner import Rate, Trial
from ntklab.kernels.regression import regress
from ntklab.theory.contour import Dynamics
from ntklab.theory.descent import RESOLUTION

LOSS_FLOOR = 1e-5  # a training loss is followed down to this share of its first value
DENSE = 400  # up to so many rows, all of a kernel's eigenvectors are cheaper than Lanczos iteration


class Fit(NamedTuple):
    """The errors of one fit, at each of some steps."""

    test_error: Float[np.ndarray, " t"]
    test_variance: Float[np.ndarray, " t"]
    """The variance of that test error, which comes from the choice of the test points."""
    train_loss: Float[np.ndarray, " t"]
    coefficients: Float[np.ndarray, "t P*K columns"]
    """a, in f(x) = k(x)ᵀ a."""


def _scored(trial: Trial, predictions: Float[np.ndarray, "t T*K columns"]) -> tuple[Any, Any]:
    """The test error of each prediction, and its variance."""
    tests = len(trial.task.x_test)
    each = ((predictions - trial.y_test) ** 2).reshape(len(predictions), tests, -1).sum(axis=2)
    return each.mean(axis=1), each.var(axis=1) / tests


def at_the_end(trial: Trial, ridge: float) -> Fit:
    """The fit of kernel regression with this ridge. Only its test error is filled in."""
    prediction = regress(trial.train, trial.y, trial.test, ridge).prediction
    return Fit(*_scored(trial, prediction[None]), np.zeros(1), np.zeros((1, *trial.y.shape)))


def _ritz_modes(trial: Trial) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ever better eigenvalues and eigenvectors of the kernel, as far as the labels reach them.

    A small kernel gives them all at once. A large one gives those of growing Krylov spaces of the
    labels, by Lanczos iteration: one of dimension k is exact for k steps of descent.
    """
    kernel, size = trial.train, len(trial.train)
    if size <= DENSE or trial.y.shape[1] > 1 or not trial.y.any():
        yield np.linalg.eigh(kernel.astype(float))
        return
    basis = np.empty((size, size))  # untouched rows take no memory
    diagonal, off_diagonal = list[float](), list[float]()
    basis[0], due = trial.y[:, 0] / np.linalg.norm(trial.y), 48
    for count in range(1, size + 1):
        known = basis[:count]
        new = (kernel @ known[-1].astype(kernel.dtype)).astype(float)
        diagonal.append(new @ known[-1])
        for part in known[-2:], known:  # the second pass removes what rounding has left
            new -= (part @ new) @ part
        length = float(np.linalg.norm(new))
        is_last = count == size or length <= 1e-10 * max(diagonal)
        if is_last or count == due:
            values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal, -1))
            yield values, known.T @ vectors
            due *= 2
        if is_last:
            return
        off_diagonal.append(length)
        basis[count] = new / length


def after_steps(trial: Trial, steps: np.ndarray, rate: Rate, momentum: float) -> Fit | None:
    """The fit of full-batch descent on half the sum of squares. None if it diverges.

    A mode of the kernel with the eigenvalue μ has the share q_t(μ) of its residual left, so
    a = Σ (1 - q_t(μ)) / μ · v vᵀ y over the modes v.
    """
    fit, count = None, len(trial.task.x)
    first_loss = np.sum(trial.y**2) / count
    for values, vectors in _ritz_modes(trial):
        dynamics = Dynamics(steps, rate(trial, values[-1]), momentum)
        if values[-1] >= dynamics.limit:
            return None
        values = np.maximum(values, 1e-14 * values[-1] + 1e-300)
        residual, parts = dynamics.residual(values).real, vectors.T @ trial.y
        by_mode = ((1 - residual) / values)[:, :, None] * parts
        coefficients = np.tensordot(by_mode, vectors, (1, 1)).swapaxes(1, 2)
        predictions = np.tensordot(coefficients.astype(trial.test.dtype), trial.test, (1, 1))
        train_loss = residual**2 @ (parts**2).sum(axis=1) / count
        before = fit
        fit = Fit(*_scored(trial, predictions.swapaxes(1, 2)), train_loss, coefficients)
        if (
            before
            and np.allclose(before.test_error, fit.test_error, 0.02, RESOLUTION * first_loss)
            and np.allclose(before.train_loss, fit.train_loss, 0.1, LOSS_FLOOR * first_loss)
        ):
            break  # more modes would change nothing
    return fit
