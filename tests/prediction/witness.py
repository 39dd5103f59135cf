"""The kernel learner, simulated without any of ntklab's splitting, scaling or fitting."""

from dataclasses import dataclass, replace

import jax
import numpy as np

import ntklab
from ntklab import MLP, Data

SHALLOW = MLP(depth=1)


@dataclass(frozen=True)
class Problem:
    """A task: the sphere of `data`, or these `arrays` (x, y) or (x, y, x_test, y_test)."""

    data: Data
    arrays: tuple = ()
    net: MLP = SHALLOW
    width: int = 128
    samples: int = 40

    def saved(self, folder):
        """Its `Data`, for a file in this folder."""
        if not self.arrays:
            return self.data
        names = ["x_train", "y_train", "x_test", "y_test"] if self.arrays[2:] else ["x", "y"]
        np.savez(folder / "task.npz", **dict(zip(names, self.arrays, strict=True)))
        return replace(self.data, source=folder / "task.npz")

    def draw(self, samples, seed):
        """x, y, x_test, y_test, and what y was divided by."""
        if not self.arrays:  # the mean error is the same for every target of these powers
            task = ntklab.load_task(replace(self.data, train=samples, test=200), 1000 + seed)
            return task.x, task.y, task.x_test, task.y_test, 1.0
        rng, (x, y) = np.random.default_rng([7, seed]), self.arrays[:2]
        _, group = np.unique(x, axis=0, return_inverse=True)
        order = np.argsort(rng.random(len(x))[group], kind="stable")
        train, rest = order[:samples], ~np.isin(group, group[order[:samples]])
        x_test, y_test = self.arrays[2:] or (x[rest], y[rest])
        test = rng.choice(len(x_test), 200)
        x, y, x_test, y_test = x[train], y[train], x_test[test], y_test[test]
        deviation = np.sqrt(x.var(0).mean()) if self.data.scaling == "shared" else x.std(0)
        x, x_test = ((v - x.mean(0)) / np.where(deviation, deviation, np.inf) for v in (x, x_test))
        if self.data.classes:
            one_hot = np.eye(self.arrays[1].max() + 1)
            return x, one_hot[y], x_test, one_hot[y_test], 1.0
        labels, tested = ((v[:, None] - y.mean()) / y.std() for v in (y, y_test))
        return x, labels, x_test, tested, y.std()


def mean_of(errors):
    return np.mean(errors), np.std(errors, ddof=1) / len(errors) ** 0.5


def after_descent(problem, width, steps, trials):
    """The mean test error after so many steps at the default rate, and its standard error."""
    errors = []
    for seed in range(trials):
        x, y, x_test, y_test, _ = problem.draw(problem.samples, seed)
        kernel = ntklab.analytic_ntk(problem.net, np.r_[x, x_test], x)
        rate = 0.5 / np.linalg.eigvalsh(kernel[: len(x)])[-1]
        if np.isfinite(width):
            net = replace(problem.net, outputs=y.shape[1])
            params = ntklab.init(net, jax.random.key(seed), x.shape[1], width)
            kernel = ntklab.empirical_ntk(net, params, np.r_[x, x_test], x, full=True)
            kernel, y = kernel.transpose(0, 2, 1, 3).reshape(-1, y.size), y.reshape(-1, 1)
        a = np.zeros(y.shape)
        for _ in range(steps):
            a += rate * (y - kernel[: len(y)] @ a)
        errors.append(np.sum(((kernel[len(y) :] @ a).ravel() - y_test.ravel()) ** 2) / len(y_test))
    return mean_of(errors)


def after_regression(problem, samples, trials):
    """The same for ridgeless regression with the analytic kernel, in units of all the labels."""
    errors, has_unit = [], problem.arrays and not problem.data.classes
    for seed in range(trials):
        x, y, x_test, y_test, unit = problem.draw(samples, seed)
        kernel = ntklab.analytic_ntk(problem.net, np.r_[x, x_test], x)
        f = kernel[samples:] @ np.linalg.lstsq(kernel[:samples], y, rcond=1e-13)[0]
        factor = (unit / problem.arrays[1].std()) ** 2 if has_unit else 1
        errors.append(factor * np.sum((f - y_test) ** 2) / len(f))
    return mean_of(errors)
