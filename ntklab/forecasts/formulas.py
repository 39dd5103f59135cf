"""Which formula describes a learner: one from a spectrum on the sphere, or from a Gram matrix."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ntklab import sphere
from ntklab.data import labels
from ntklab.data.options import Data
from ntklab.data.task import Task
from ntklab.forecasts.learner import KernelLearner, initial_scale
from ntklab.kernels.analytic import Limit
from ntklab.kernels.spectrum import kernel_by_cosine, sphere_spectrum
from ntklab.model.custom import AnyModel
from ntklab.model.mlp import MLP
from ntklab.theory.curves import LOW_DIM
from ntklab.theory.pool import Pool
from ntklab.theory.spectrum import Spectrum
from ntklab.training.options import Training

MOST_POOLED = 2000


def is_plain_mlp(model: AnyModel, training: Training) -> bool:
    """Whether it is an MLP in which every layer trains."""
    return isinstance(model, MLP) and training.trainable is None


def has_spectrum(
    model: AnyModel, training: Training, data: Data, is_infinite: bool = False
) -> bool:
    """Whether the theory needs no measured kernel: at infinite width, or for one hidden layer."""
    if not (is_plain_mlp(model, training) and data.source == "sphere" and data.dim > LOW_DIM):
        return False
    return is_infinite or (model.record()["depth"] == 1 and training.center)


@lru_cache(maxsize=16)
def spectrum_at(net: MLP, dim: int, degrees: int, width: int) -> Spectrum:
    """The spectrum of one hidden layer of so many units."""
    return sphere_spectrum(net, dim, max(degrees, 40), finite_width=width)


def limit_spectra(
    model: AnyModel, training: Training, data: Data, limit: Limit
) -> tuple[Spectrum, Spectrum | None]:
    """On the sphere: the spectra of the analytic NTK and, unless it vanishes, of the initial
    function."""
    dim, degrees = data.dim, max(100, len(data.powers) + 1)

    def spectrum(kind: str) -> Spectrum:
        if is_plain_mlp(model, training):
            return sphere_spectrum(model, dim, degrees, kind=kind)  # type: ignore[arg-type]
        return sphere_spectrum(kernel_by_cosine(limit, dim, dim**0.5, kind), dim, degrees)

    if not (scale := initial_scale(model, training)):
        return spectrum("ntk"), None
    nngp = spectrum("nngp")
    log_values = nngp.log_eigenvalues + 2 * np.log(scale)
    return spectrum("ntk"), replace(nngp, log_eigenvalues=log_values, tail=nngp.tail * scale**2)


def gaussian_range(dim: int) -> float:
    """Up to how many examples a spectrum's formula may be trusted where it cannot be simulated.

    It takes the harmonics for Gaussian features, which those of degree k are only if k is well
    below the dimension d. This is the number of harmonics up to degree d / 3.
    """
    counts = sphere.log_degeneracy(dim, min(dim // 3, 100))
    return float(np.exp(min(np.logaddexp.reduce(counts), 40)))


def pool_on(learner: KernelLearner, points: Task) -> Pool:
    """The learner's kernel on the training set of `points`, with the population's label noise.

    A finite network's is the initial kernel of a sweep's seed 0, averaged over the outputs.
    """
    data, size, initial = learner.population.data, len(points.x), None
    if learner.is_infinite:
        gram, first = learner.analytic(points.x, size), np.zeros(points.y.shape)
        if scale := initial_scale(learner.setup.model, learner.setup.training):
            initial = scale**2 * learner.analytic(points.x, size, "nngp")
    else:
        kernel, first = learner.measured(
            learner.first_start, points.x, size, full=False, exact=True
        )
        gram = kernel[:, 0, :, 0]
    mean, noise = labels.noise_moments(points.y, data.noise_var, data.flip)
    return Pool.of(gram, mean - first, noise, points.y - first, initial)
