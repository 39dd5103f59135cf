"""The kernel learner's errors on one training set, after any number of steps or at convergence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab.forecasts.learner import Trial
from ntklab.kernels.regression import regress
from ntklab.model.losses import SQUARED, Loss
from ntklab.theory.descent import RESOLUTION
from ntklab.theory.dynamics import Dynamics
from ntklab.theory.kernel_descent import NOISY_RISE, descend_on

LOSS_FLOOR = 1e-5  # training losses are compared only to within this share of the loss at step 0
MOST_ROWS_FOR_EIGH = 400  # a larger kernel is cheaper to treat by Lanczos iteration
FIRST_KRYLOV_SIZE = 48  # the first Krylov space that is tried; each further one is twice as large


class Fit(NamedTuple):
    """The errors of one fit, at each of t steps.

    There are P training and T test points. A finite network's kernel couples its outputs, so it has
    K = outputs rows for each point, and the labels are one column. At infinite width K = 1, and
    there is a column for each output. `Trial.train` and `Trial.test` are those kernel matrices.
    """

    test_error: Float[np.ndarray, " t"]
    test_variance: Float[np.ndarray, " t"]
    """The variance of that test error, which comes from the choice of the test points."""
    test_accuracy: Float[np.ndarray, " t"]
    """The share of test points whose largest output is their class; NaN without classes."""
    train_loss: Float[np.ndarray, " t"]
    coefficients: Float[np.ndarray, "t P*K columns"]
    """The coefficients a of the predictor f(x) = k(x)ᵀ a."""


def _times(kernel: np.ndarray, a: Float[np.ndarray, "t P*K columns"]) -> np.ndarray:
    """The kernel times the coefficients of each step, as one product of matrices."""
    return np.tensordot(a.astype(kernel.dtype), kernel, (1, 1)).swapaxes(1, 2)


def _losses(
    y: Float[np.ndarray, "N C"], less_first: np.ndarray, change: np.ndarray, loss: Loss
) -> tuple[Float[np.ndarray, "t N"], Float[np.ndarray, "t N C"]]:
    """The loss and the outputs f at each point, after each of t steps.

    `y` holds the labels, `less_first` the labels less the initial function f₀, and `change` f - f₀.
    """
    f = y - less_first.reshape(y.shape) + change.reshape(-1, *y.shape)
    losses = loss.per_example(f.reshape(-1, y.shape[1]), np.tile(y, (len(f), 1)))
    return losses.reshape(len(f), -1), f


def _scored(
    trial: Trial, predictions: Float[np.ndarray, "t T*K columns"], loss: Loss = SQUARED
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A `Fit`'s test error, its variance and its accuracy, for each of these changes f - f₀."""
    y = trial.task.y_test
    losses, f = _losses(y, trial.y_test, predictions, loss)
    accuracy = (f.argmax(axis=2) == y.argmax(axis=1)).mean(axis=1)
    accuracy = accuracy if trial.task.classes else np.nan * accuracy
    return losses.mean(axis=1), losses.var(axis=1) / len(y), accuracy


def at_the_end(trial: Trial, ridge: float) -> Fit:
    """The fit of kernel regression with this ridge. Its loss and its coefficients are NaN."""
    prediction = regress(trial.train, trial.y, trial.test, ridge).prediction
    unknown = np.full((1, *trial.y.shape), np.nan)
    return Fit(*_scored(trial, prediction[None]), np.full(1, np.nan), unknown)


def _ritz_modes(trial: Trial) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield more and more accurate eigenvalues and eigenvectors of the training kernel.

    A small kernel, or labels of several columns, give the exact ones at once. Otherwise they come
    from growing Krylov spaces of the labels, by Lanczos iteration. A space of dimension k is exact
    for k steps of descent.
    """
    kernel, size = trial.train, len(trial.train)
    if size <= MOST_ROWS_FOR_EIGH or trial.y.shape[1] > 1 or not trial.y.any():
        yield np.linalg.eigh(kernel.astype(float))
        return
    basis = np.empty((size, size))  # untouched rows take no memory
    diagonal, off_diagonal = list[float](), list[float]()
    basis[0], next_yield = trial.y[:, 0] / np.linalg.norm(trial.y), FIRST_KRYLOV_SIZE
    for count in range(1, size + 1):
        known = basis[:count]
        new = (kernel @ known[-1].astype(kernel.dtype)).astype(float)
        diagonal.append(new @ known[-1])
        for part in known[-2:], known:  # the second pass removes what rounding has left
            new -= (part @ new) @ part
        length = float(np.linalg.norm(new))
        is_last = count == size or length <= 1e-10 * max(diagonal)
        if is_last or count == next_yield:
            values, vectors = np.linalg.eigh(np.diag(diagonal) + np.diag(off_diagonal, -1))
            yield values, known.T @ vectors
            next_yield *= 2
        if is_last:
            return
        off_diagonal.append(length)
        basis[count] = new / length


def _agree(one: Fit, other: Fit, first_loss: float) -> bool:
    """Whether two fits have nearly the same errors. `first_loss` is the loss at step 0."""
    in_test = np.allclose(one.test_error, other.test_error, rtol=0.02, atol=RESOLUTION * first_loss)
    in_loss = np.allclose(one.train_loss, other.train_loss, rtol=0.1, atol=LOSS_FLOOR * first_loss)
    return in_test and in_loss


def after_steps(trial: Trial, dynamics: Dynamics) -> Fit | None:
    """The fit of a descent that `has_closed_form`, on squared error. None if it diverges.

    After t steps, the residual along an eigenvector v with the eigenvalue μ has been multiplied by
    q_t(μ), which is (1 - η μ)^t without momentum. So a = Σ_v (1 - q_t(μ)) / μ · v vᵀ y.
    """
    fit, count = None, len(trial.task.x)
    first_loss = np.sum(trial.y**2) / count
    for values, vectors in _ritz_modes(trial):
        if values[-1] >= dynamics.limit:
            return None
        values = np.maximum(values, 1e-14 * values[-1] + 1e-300)
        residual, parts = dynamics.residual(values).real, vectors.T @ trial.y
        residual[dynamics.steps == 0] = 1  # exactly, or rounding would choose the classes
        by_mode = ((1 - residual) / values)[:, :, None] * parts
        coefficients = np.tensordot(by_mode, vectors, (1, 1)).swapaxes(1, 2)
        train_loss = residual**2 @ (parts**2).sum(axis=1) / count
        before = fit
        fit = Fit(*_scored(trial, _times(trial.test, coefficients)), train_loss, coefficients)
        if before and _agree(before, fit, first_loss):
            break  # more modes would change nothing
    return fit


@np.errstate(all="ignore")  # a trial can diverge
def step_by_step(
    trials: list[Trial],
    dynamics: Dynamics,
    rates: Float[np.ndarray, " trial"],
    loss: Loss,
    rng: np.random.Generator,
) -> list[Fit | None]:
    """The fits of any descent on any `loss` that has a slope; None for each that diverges.

    `rates` holds each trial's step η, and `rng` draws the orders of the examples.
    """
    assert loss.slope
    y = np.array([trial.task.y for trial in trials])
    first = y - np.reshape([trial.y for trial in trials], y.shape)
    kernels = np.array([t.train for t in trials]) if trials[1:] else trials[0].train[None]
    every = descend_on(kernels, y, dynamics, rng, loss.slope, first, rates)

    def fit_of(index: int, trial: Trial) -> Fit | None:
        a = every[:, index].reshape(-1, *trial.y.shape)
        train_loss = _losses(y[index], trial.y, _times(trial.train, a), loss)[0].mean(axis=1)
        first_loss = loss.per_example(first[index], y[index]).mean()
        if not train_loss[dynamics.steps.argmax()] <= NOISY_RISE * first_loss:
            return None
        return Fit(*_scored(trial, _times(trial.test, a), loss), train_loss, a)

    return [fit_of(index, trial) for index, trial in enumerate(trials)]
