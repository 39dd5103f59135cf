"""The spectra that the formulas for the test error need: exact on a sphere, or measured.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes.

The formulas, which are in `ntklab.theory`, predict the test error from the kernel's eigenvalues and
the labels' power in each eigenfunction. The *learner* trains under a fixed kernel: a network's
initial NTK, or `learner.limit`, the analytic one at infinite width. For inputs on a sphere the
spectrum can be exact. Otherwise it comes from a `Pool`: the Gram matrix and labels of a sample of
points. A *centred* network has its initial function subtracted.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ntklab.config import Data
from ntklab.data import labels
from ntklab.data.task import Task
from ntklab.kernels.spectrum import kernel_by_cosine, sphere_spectrum
from ntklab.prediction.twin.learner import KernelLearner, initial_scale
from ntklab.theory import sphere
from ntklab.theory.curves import LOW_DIM
from ntklab.theory.pool import Pool
from ntklab.theory.spectrum import Spectrum
from ntklab.training.plan import Plan


def _has_exact_spectrum(plan: Plan) -> bool:
    """Whether `sphere_spectrum` gives the kernel of the layers that train."""
    return plan.model.traits.has_spectrum and plan.training.trainable is None


def has_spectrum(plan: Plan, data: Data, is_infinite: bool = False) -> bool:
    """Whether the formula can use an exact spectrum on the sphere, and needs no measured kernel.

    That takes infinite width, or a centred network with one hidden layer.
    """
    if not (_has_exact_spectrum(plan) and data.source == "sphere" and data.dim > LOW_DIM):
        return False
    return is_infinite or (plan.model.traits.has_finite_width_spectrum and plan.training.center)


@lru_cache(maxsize=16)
def finite_width_spectrum(model: Any, dim: int, degrees: int, width: int) -> Spectrum:
    """The spectrum of one hidden layer of `width` units, up to degree `degrees` or beyond."""
    return sphere_spectrum(model, dim, max(degrees, 40), finite_width=width)


def spectra_of(learner: KernelLearner) -> tuple[Spectrum, Spectrum | None]:
    """A learner's spectra on the sphere: of its NTK, and of its initial function's covariance.

    The second is None if the initial function is 0. At finite width, `has_spectrum` must hold.
    """
    plan, data = learner.plan, learner.population.data
    if not learner.is_infinite:
        return finite_width_spectrum(plan.model, data.dim, len(data.powers), plan.width), None
    dim, degrees = data.dim, max(100, len(data.powers) + 1)

    def spectrum(kind: str) -> Spectrum:
        if _has_exact_spectrum(plan):
            return sphere_spectrum(plan.model, dim, degrees, kind=kind, width=plan.width)  # type: ignore[arg-type]
        return sphere_spectrum(kernel_by_cosine(learner.limit, dim, dim**0.5, kind), dim, degrees)

    if not (scale := initial_scale(plan)):
        return spectrum("ntk"), None
    nngp = spectrum("nngp")
    log_values = nngp.log_eigenvalues + 2 * np.log(scale)
    return spectrum("ntk"), replace(nngp, log_eigenvalues=log_values, tail=nngp.tail * scale**2)


def gaussian_range(dim: int) -> float:
    """Up to how many examples a spectrum's formula may be trusted where it cannot be simulated.

    The formula treats the harmonics as Gaussian features, which holds only for degrees well below
    the dimension d. So the result is the number of harmonics up to degree d / 3, or e⁴⁰ if less.
    """
    counts = sphere.log_degeneracy(dim, min(dim // 3, 100))
    return float(np.exp(min(np.logaddexp.reduce(counts), 40)))


def pool_on(learner: KernelLearner, points: Task) -> Pool:
    """The learner's kernel on the training set of `points`, with the population's label noise.

    A finite network's kernel is the initial one of a sweep's seed 0, averaged over the outputs.
    """
    data, size, initial = learner.population.data, len(points.x), None
    if learner.is_infinite:
        gram, first = learner.analytic(points.x, size), np.zeros(points.y.shape)
        if scale := initial_scale(learner.plan):
            initial = scale**2 * learner.analytic(points.x, size, "nngp")
    else:
        start = learner.first_start
        kernel, first = learner.measured(start, points.x, size, full=False, exact=True)
        gram = kernel[:, 0, :, 0]
    mean, noise = labels.noise_moments(points.y, data.noise_var, data.flip)
    return Pool.of(gram, mean - first, noise, points.y - first, initial)
