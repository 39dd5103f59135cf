"""A fixed kernel's errors on one training set, after any number of steps or at convergence.

A *trial* is a `KernelProblem`: one training set with its test set. A *draw* is one random
repetition of a simulation, and holds one or more trials. `Dynamics` gives the descent's steps,
rate, momentum, decay, batch share and schedule.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ntklab.autodiff import jax_tools
from ntklab.config.descriptions.losses import SQUARED
from ntklab.kernels.regression import regress
from ntklab.prediction.simulation import DrawScores
from ntklab.theory.descent import RESOLUTION
from ntklab.theory.dynamics import Dynamics
from ntklab.training.history import ends_too_high
from ntklab.training.kernel_descent import descend_on
from ntklab.training.objective import Objective

LOSS_FLOOR = 1e-5  # training losses are compared only to within this share of the loss at step 0
MOST_ROWS_FOR_EIGH = 400  # on a CPU, a larger kernel is cheaper to treat by Lanczos iteration
FIRST_KRYLOV_SIZE = 48  # the first Krylov space that is tried; each further one is twice as large


class KernelProblem(NamedTuple):
    """P training points and T test points under a fixed kernel: a linear problem.

    K is the number of outputs C if the kernel couples them, as a finite network's does. It is 1 if
    they are independent, as at infinite width.
    """

    train: Float[np.ndarray, "P*K P*K"]
    """The kernel on the training set."""
    test: Float[np.ndarray, "T*K P*K"]
    """The kernel from the test set to the training set."""
    y: Float[np.ndarray, "P C"]
    y_test: Float[np.ndarray, "T C"]
    first: Float[np.ndarray, "P+T C"]
    """The initial function f₀ on the training points, and then on the test points."""
    has_classes: bool = False
    x: Any = None
    """The training inputs, if the learning rate is to be set by another kernel of theirs."""
    unit: float = 1.0
    """The scale by which the labels were divided, to standardize them."""

    @property
    def residual(self) -> Float[np.ndarray, "P*K C/K"]:
        """y - f₀ on the training set, with a row for each row of the kernel."""
        return (self.y - self.first[: len(self.y)]).reshape(len(self.train), -1)

    def part(self, train: Int[np.ndarray, " p"], test: Int[np.ndarray, " t"]) -> "KernelProblem":
        """The trial on those of its training points and test points that have these numbers."""
        coupled = np.arange(len(self.train) // len(self.y))
        columns, rows = (np.add.outer(len(coupled) * at, coupled).ravel() for at in (train, test))
        return self._replace(
            train=self.train[np.ix_(columns, columns)],
            test=self.test[np.ix_(rows, columns)],
            y=self.y[train],
            y_test=self.y_test[test],
            first=self.first[np.r_[train, len(self.y) + test]],
            x=None if self.x is None else self.x[train],
        )


class KernelFit(NamedTuple):
    """The scores of one trial, at each of t steps."""

    test_error: Float[np.ndarray, " t"]
    train_loss: Float[np.ndarray, " t"]
    test_accuracy: Float[np.ndarray, " t"]
    """The share of test points whose largest output is their class; NaN without classes."""
    test_variance: Float[np.ndarray, " t"]
    """The variance of the loss between the test points."""


def drawn_of(fits: Sequence[KernelFit | None], tests: tuple[int, int] | None = None) -> DrawScores:
    """The fits of one draw's trials, with None for each that diverged, as that draw's results.

    `tests` is as in `DrawScores`. Omitted: the test points are not random.
    """
    kept = [fit for fit in fits if fit is not None]
    scores, variance = np.array([fit[:3] for fit in kept]), np.array([fit[3] for fit in kept])
    return DrawScores(scores, len(fits) - len(kept), *((variance, tests) if tests else ()))  # type: ignore[arg-type]


def _losses(
    f: Float[np.ndarray, "t N C"], y: Float[np.ndarray, "N C"], objective: Objective
) -> Float[np.ndarray, "t N"]:
    losses = objective.per_example(f.reshape(-1, y.shape[1]), np.tile(y, (len(f), 1)))
    return np.asarray(losses, float).reshape(len(f), -1)


def _scored(
    trial: KernelProblem,
    f: Float[np.ndarray, "t T C"],
    train_loss: Float[np.ndarray, " t"],
    objective: Objective = Objective(SQUARED),  # noqa: B008
) -> KernelFit:
    """The fit whose values at the test points are f."""
    losses = _losses(f, trial.y_test, objective)
    accuracy = (f.argmax(axis=2) == trial.y_test.argmax(axis=1)).mean(axis=1)
    accuracy = accuracy if trial.has_classes else np.nan * accuracy
    return KernelFit(losses.mean(axis=1), train_loss, accuracy, losses.var(axis=1))


def _moved(
    trial: KernelProblem, change: Float[np.ndarray, "t T*K C/K"]
) -> Float[np.ndarray, "t T C"]:
    """f₀ + `change` at the test points."""
    return trial.first[len(trial.y) :] + change.reshape(-1, *trial.y_test.shape)


def at_the_end(trial: KernelProblem, ridge: float) -> KernelFit:
    """The fit of kernel regression with this ridge. Its training loss is NaN."""
    change = regress(trial.train, trial.residual, trial.test, ridge).prediction
    return _scored(trial, _moved(trial, change), np.full(1, np.nan))


def _ritz_modes(
    kernel: Float[np.ndarray, "rows rows"], y: Float[np.ndarray, "rows columns"]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield more and more accurate eigenvalues and eigenvectors of a kernel, for the labels y.

    A small kernel, or labels of several columns, give the exact ones at once, and so does a GPU.
    Otherwise they come from growing Krylov spaces of the labels, by Lanczos iteration. A space of
    dimension k is exact for k steps of descent.
    """
    size = len(kernel)
    if size > MOST_ROWS_FOR_EIGH and jax_tools.algebra_on_device():
        with jax_tools.float64():
            values, vectors = map(np.asarray, jnp.linalg.eigh(jnp.asarray(kernel, float)))
        yield values, vectors
        return
    if size <= MOST_ROWS_FOR_EIGH or y.shape[1] > 1 or not y.any():
        yield np.linalg.eigh(kernel.astype(float))
        return
    basis = np.empty((size, size))  # untouched rows take no memory
    diagonal, off_diagonal = list[float](), list[float]()
    basis[0], next_yield = y[:, 0] / np.linalg.norm(y), FIRST_KRYLOV_SIZE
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


def _agree(one: KernelFit, other: KernelFit, first_loss: float) -> bool:
    """Whether two fits have nearly the same errors. `first_loss` is the loss at step 0."""
    in_test = np.allclose(one.test_error, other.test_error, rtol=0.02, atol=RESOLUTION * first_loss)
    in_loss = np.allclose(one.train_loss, other.train_loss, rtol=0.1, atol=LOSS_FLOOR * first_loss)
    return in_test and in_loss


def _in_closed_form(trial: KernelProblem, dynamics: Dynamics) -> KernelFit | None:
    """The fit of a descent that `has_closed_form`, on squared error. None if it diverges.

    After t steps, the residual along an eigenvector v with the eigenvalue μ has been multiplied by
    q_t(μ), which is (1 - η μ)^t without momentum. So the predictor is f₀(x) + k(x)ᵀ a, with
    a = Σ_v (1 - q_t(μ)) / μ · v vᵀ (y - f₀).
    """
    fit, count, y = None, len(trial.y), trial.residual
    for values, vectors in _ritz_modes(trial.train, y):
        if values[-1] >= dynamics.limit:
            return None
        values = np.maximum(values, 1e-14 * values[-1] + 1e-300)
        left, parts = dynamics.residual(values).real, vectors.T @ y
        left[dynamics.steps == 0] = 1  # exactly, or rounding would choose the classes
        a = np.tensordot(((1 - left) / values)[:, :, None] * parts, vectors, (1, 1))
        change = np.tensordot(a.astype(trial.test.dtype), trial.test, (2, 1)).swapaxes(1, 2)
        before, train_loss = fit, left**2 @ (parts**2).sum(axis=1) / count
        fit = _scored(trial, _moved(trial, change), train_loss)
        if before and _agree(before, fit, np.sum(y**2) / count):
            break  # more modes would change nothing
    return fit


@np.errstate(all="ignore")  # a trial can diverge
def after_descent(
    trials: Sequence[KernelProblem],
    objective: Objective,
    dynamics: Dynamics,
    rates: Sequence[float],
    seeds: Sequence[Sequence[int]],
) -> list[KernelFit | None]:
    """The fits of some trials of one size, after each of `dynamics.steps`. None marks divergence.

    Each trial has its own learning rate η in `rates`, and its own batches from `seeds`.
    """
    if dynamics.has_closed_form and objective.loss.is_squared_error:
        return list(map(_in_closed_form, trials, (dynamics._replace(rate=r) for r in rates)))
    count, y = len(trials[0].y), np.array([trial.y for trial in trials])
    coupled, first = len(trials[0].train) // count, np.array([trial.first for trial in trials])
    kernels = np.array([np.concatenate([trial.train, trial.test]) for trial in trials], float)
    kernels = kernels.reshape(len(trials), -1, coupled, count, coupled)
    values = descend_on(kernels, first, y, objective, dynamics, rates, seeds)

    def fit_of(trial: KernelProblem, f: Float[np.ndarray, "t N C"]) -> KernelFit | None:
        losses = _losses(f[:, :count], trial.y, objective).mean(axis=1)
        first_loss = objective.mean(trial.first[:count], trial.y)
        if ends_too_high(np.r_[first_loss, losses[np.argsort(dynamics.steps)]], is_steady=False):
            return None
        return _scored(trial, f[:, count:], losses, objective)

    return list(map(fit_of, trials, values.swapaxes(0, 1)))
