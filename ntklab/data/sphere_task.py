"""The sphere as a population: uniform inputs, and a target with a set power in each degree.

The power of degree k is the mean square of the target's part in the spherical harmonics of that
degree. A `Population` is a source of training and test sets: for a sweep, which varies the width
at one size of task, or for a learning curve, which varies the number of training examples.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from ntklab._util.notes import warning
from ntklab.data.population import SAMPLE, TARGET, CurveFacts, DrawnTask, Population
from ntklab.data.task import Task, TaskSizes, hash_arrays, random_stream
from ntklab.theory import sphere

POLES = 64  # the number of random directions u_j in a `SphereTarget`
CURVE_TEST = 2000  # the default number of test points in a learning curve


class SphereTarget:
    """A random target on the sphere: f(x) = Σ_k Σ_j c_kj P_k(u_j · x/|x|).

    The poles u_j are random unit vectors, and form the rows of U. The coefficients c are random.
    P_k is the Gegenbauer polynomial of degree k, and N(d, k) is the number of spherical harmonics
    of that degree in d = `dim` dimensions.

    The mean square of degree k is c_kᵀ P_k(U Uᵀ) c_k / N(d, k), and c_k is scaled to make it
    `powers[k]`. With many poles, the values are close to Gaussian at any degree.
    """

    def __init__(self, rng: np.random.Generator, dim: int, powers: Sequence[float]) -> None:
        self.dim, self.powers, self.max_degree = dim, tuple(powers), len(powers) - 1
        self.poles = sphere.sample_directions(rng, POLES, dim)
        c = rng.standard_normal((len(powers), POLES))
        overlap = sphere.gegenbauer(dim, self.max_degree, self.poles @ self.poles.T)
        root_count = np.exp(sphere.log_degeneracy(dim, self.max_degree) / 2)
        factor = root_count * np.sqrt(self.powers / np.einsum("ki,kij,kj->k", c, overlap, c))
        self.coefficients = c * factor[:, None]

    def __call__(self, x: Float[np.ndarray, "P dim"]) -> Float[np.ndarray, " P"]:
        cosines = (x / np.linalg.norm(x, axis=1, keepdims=True)) @ self.poles.T
        polynomials = sphere.each_gegenbauer(self.dim, self.max_degree, cosines)
        return np.sum([p @ c for p, c in zip(polynomials, self.coefficients, strict=True)], axis=0)

    def task(self, rng: np.random.Generator, train: int, test: int, noise_var: float = 0.0) -> Task:
        """Draw inputs of length sqrt(dim). Only the training labels get noise."""
        x, x_test = (
            self.dim**0.5 * sphere.sample_directions(rng, count, self.dim)
            for count in (train, test)
        )
        y = self(x) + noise_var**0.5 * rng.standard_normal(train)
        return Task(x, y, x_test, self(x_test))


@dataclass(frozen=True)
class Sphere(Population):
    """Uniform points on a sphere, and one random target."""

    is_sphere = True

    @cached_property
    def target(self) -> SphereTarget:
        return SphereTarget(random_stream(self.base_seed, TARGET), self.data.dim, self.data.powers)

    @property
    def _description(self) -> str:
        data = self.data
        powers = " and ".join(f"{v:g} in degree {k}" for k, v in enumerate(data.powers) if v)
        return (
            f"A sphere in {data.dim} dimensions. The target has power {powers}, and the label "
            f"noise has variance {data.noise_var:g}."
        )

    def draw(self, train: int, test: int, *coordinates: int) -> DrawnTask:
        """A training and a test set. The `coordinates` are integers that pick a random stream."""
        rng = random_stream(self.base_seed, SAMPLE, *coordinates)
        return DrawnTask(self.target.task(rng, train, test, self.data.noise_var))

    def pool(self, size: int, *coordinates: int) -> DrawnTask:
        """Points without label noise, on which a prediction measures the kernel and target."""
        rng = random_stream(self.base_seed, *coordinates or [SAMPLE])
        return DrawnTask(self.target.task(rng, size, 1))

    def sweep_sizes(self) -> TaskSizes:
        return TaskSizes(self.data.train or 16, self.data.test or 128, self.data.dim)

    def sweep_task(self, seed: int = 0) -> Task:
        sizes = self.sweep_sizes()
        text = f"{self._description}{sizes.words()}, drawn at random.{self._resampling_words}"
        draw = self.draw(sizes.train, sizes.test, *self._coordinates_of(seed))
        return replace(draw.task, description=text)

    def curve_sizes(self, samples: int) -> TaskSizes:
        return TaskSizes(samples, self.data.test or CURVE_TEST, self.data.dim)

    def curve_facts(self) -> CurveFacts:
        wording = "data.train plays no part in a curve on the sphere; samples sets the sizes."
        notes = [warning("unused_key", wording)] if self.data.train else []
        return CurveFacts(f"{self._description} Each trial draws new examples.", 1.0, notes)

    def fingerprint(self, sweep_task: Task | None = None) -> str:
        """A hash of a sweep's points, or else of the target's poles.

        They are rounded first, because their last bit can depend on the machine.
        """
        points = self.target.poles if sweep_task is None else sweep_task.points
        return hash_arrays(points.astype(np.float32))
