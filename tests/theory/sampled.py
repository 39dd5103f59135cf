"""Kernels on random points of a sphere, and SGD under them, written without ntklab's own."""

import numpy as np

import ntklab
from ntklab.config.descriptions.activations import ACTIVATIONS

POWER = [0.2, 0.4, 0.4]


def kernels_on_sphere(net, dim, size, width, count, test=300):
    """Yield kernels from all points to the first `size`, each with the labels of all points."""
    rng, phi = np.random.default_rng(0), ACTIVATIONS[net.activation]
    for _ in range(count):
        x = rng.standard_normal((size + test, dim))
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        harmonics = [
            np.ones(len(x)),
            dim**0.5 * x[:, 0],
            (dim * (dim + 2)) ** 0.5 * x[:, 1] * x[:, 2],
        ]
        if width is None:
            kernel = ntklab.analytic_ntk(net, dim**0.5 * x, dim**0.5 * x[:size])
        else:
            z = net.w_std * x @ rng.standard_normal((dim, width)) + net.b_std * rng.standard_normal(
                width
            )
            h, back = phi.function(z), phi.slope(z) * rng.standard_normal(width)
            inputs = net.w_std**2 * x @ x[:size].T + net.b_std**2
            kernel = (
                net.w_std**2 / width * (h @ h[:size].T + back @ back[:size].T * inputs)
                + net.b_std**2
            )
        yield np.asarray(kernel), (np.sqrt(POWER) @ harmonics)[:, None]


def sgd(draws, steps, rate, momentum, noise, batch, factors, decay, repeats=1):
    """The test residuals at the end, and the (test error, training loss) by step and by run.

    Each of the `draws`, a kernel with its labels, is run so many times, with new noise and orders.
    """
    rng, errors, ends = np.random.default_rng(1), [], []
    for kernel, clean in draws:
        size, each = kernel.shape[1], np.arange(repeats)[:, None]
        y = clean[:size] + noise**0.5 * rng.standard_normal((repeats, *clean[:size].shape))
        orders = np.tile(np.arange(size), (repeats, max(steps) * batch // size + 1, 1))
        stream = rng.permuted(orders, axis=2).reshape(repeats, -1)
        a, velocity, rows_of_errors = 0 * y, 0 * y, []
        for step in range(max(steps)):
            rows = stream[:, step * batch : (step + 1) * batch]
            velocity = momentum * velocity - decay * a
            np.add.at(velocity, (each, rows), y[each, rows] - kernel[rows] @ a)
            a = a + rate * factors[step] * velocity
            if step + 1 in steps:
                residuals = kernel[size:] @ a - clean[size:], kernel[:size] @ a - y
                rows_of_errors.append([np.mean(np.sum(r**2, axis=2)) for r in residuals])
        errors.append(rows_of_errors)
        ends.append(residuals[0])
    return np.array(ends), np.transpose(errors)
