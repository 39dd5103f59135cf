"""The kernel learner on random training sets. It has a network's kernel, and trains no network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab.data.population import INITIAL_FUNCTION, Population
from ntklab.data.task import Task, random_stream
from ntklab.families.network import Params
from ntklab.kernels.analytic import Limit
from ntklab.training import measure
from ntklab.training.descent import cell_key, mesh_of
from ntklab.training.setup import Setup, numerics

MOST_EXAMPLES, MOST_ROWS = 2000, 6000  # of a simulated training set; and of its kernel, P · C
BLOCK = 128  # points. Kernels are computed in blocks of one size, which one program serves
WIDE = 2**25  # a network with so many parameters has nearly the same kernel from any seed


class Trial(NamedTuple):
    """One training set and one test set, as a linear problem.

    K is the number of outputs if the kernel couples them, as a finite network's does. It is 1 if
    they are independent, as at infinite width. So there are C / K columns of labels.
    """

    train: Float[np.ndarray, "P*K P*K"]
    """The kernel on the training set."""
    test: Float[np.ndarray, "T*K P*K"]
    """The kernel from the test set to the training set."""
    y: Float[np.ndarray, "P*K columns"]
    """The training labels, less the initial function."""
    y_test: Float[np.ndarray, "T*K columns"]
    """The test labels, less the initial function."""
    task: Task
    unit: float
    """What the labels were divided by."""


def initial_scale(model: Any, training: Any) -> float:
    """The factor on the NNGP's draw in an infinitely wide network's initial function."""
    vanishes = training.center or model.scaling.learns_features
    return 0.0 if vanishes else training.output_scale


def gaussian_function(
    covariance: Float[np.ndarray, "N N"], outputs: int, rng: np.random.Generator
) -> Float[np.ndarray, "N outputs"]:
    """One draw of a Gaussian process, for each output."""
    from scipy.linalg import lapack

    # Pivoted: the covariance can be singular, and a jitter would act as label noise.
    root, order, rank, _ = lapack.dpstrf(covariance, lower=True)
    values = np.zeros((len(covariance), outputs))
    values[order - 1] = np.tril(root)[:, :rank] @ rng.standard_normal((rank, outputs))
    return values


@dataclass(frozen=True, eq=False)
class KernelLearner:
    """A learner whose kernel stays what it was at the start: a network's linear twin, or its limit.

    Attributes:
        setup: The model, its width and its training. Its task gives only the shapes.
        population: What the training and test sets are drawn from.
        is_infinite: Whether the kernel is the analytic one, and not that of `setup.width`.
        known_start: The initial weights of seed 0, if they are at hand.
    """

    setup: Setup
    population: Population
    is_infinite: bool = False
    known_start: Params = None

    @property
    def coupled(self) -> int:
        """K: how many outputs the kernel couples."""
        return 1 if self.is_infinite else self.setup.task.y.shape[1]

    @property
    def most_examples(self) -> int:
        """The largest training set that can be simulated."""
        return int(min(MOST_EXAMPLES, MOST_ROWS // self.coupled, self.population.most_trained))

    @property
    def limit(self) -> Limit:
        limit = self.setup.network.limit()
        assert not isinstance(limit, str)
        return limit

    @cached_property
    def first_start(self) -> Params:
        """The initial weights of a sweep's seed 0."""
        return self._drawn_start(0) if self.known_start is None else self.known_start

    def _drawn_start(self, *seed: int) -> Params:
        setup, key = self.setup, cell_key(self.population.base_seed, self.setup.width, *seed)
        with numerics(setup.training):
            x = setup.points[: setup.head].astype(setup.training.dtype)
            return setup.network.start([key], x, mesh_of(setup.devices))

    def start(self, draw: int) -> Params:
        """The initial weights of a draw. They are none of a sweep's, unless the network is WIDE."""
        is_wide = self.setup.network.layout.count() > WIDE
        return self.first_start if is_wide else self._drawn_start(0, draw)

    def measured(
        self, start: Params, x: Float[np.ndarray, "N dim"], columns: int, full: bool
    ) -> tuple[Float[np.ndarray, "N K columns K"], Float[np.ndarray, "N C"]]:
        """A network's initial kernel from these points to the first of them; and the model's
        initial values, which are zero if it is centred."""
        setup = self.setup
        with numerics(setup.training):
            inputs = setup.inputs(x).astype(setup.training.dtype)
            kernel = measure.kernel_in_chunks(
                setup.network, start, None, inputs, columns, full, BLOCK
            )
            if setup.training.center:
                return kernel, np.zeros((len(x), setup.network.layout.outputs))
            first = measure.output_in_chunks(setup.network, start, None, inputs, BLOCK)
        return kernel, setup.scale * first

    def analytic(
        self, x: Float[np.ndarray, "N dim"], columns: int, kind: str = "ntk"
    ) -> Float[np.ndarray, "N columns"]:
        """The limit's kernel from these points to the first of them."""
        inputs = self.setup.inputs(x)
        inputs = np.resize(inputs, (max(len(x), BLOCK), *inputs.shape[1:]))  # which repeats rows
        others = inputs if columns == len(x) else inputs[: max(columns, BLOCK)]
        return self.limit.matrix(inputs, others, kind, BLOCK)[: len(x), :columns]

    def _sizes(self, samples: int) -> tuple[int, int]:
        """How many training sets a draw has, and how many test points.

        Small sets on the sphere share a network and a test set. Elsewhere each has its own scaling.
        """
        sets = max(BLOCK // samples, 1) if self.population.is_sphere else 1
        return sets, 2 * BLOCK if sets > 1 or self.coupled > 1 else 4 * BLOCK

    def trials(self, samples: int, draw: int) -> list[Trial]:
        """One or more independent training sets of this size. Each `draw` has a new network."""
        (sets, tests), coupled = self._sizes(samples), self.coupled
        task, unit = self.population.draw(sets * samples, tests, 0, samples, draw)
        points, size, outputs = task.points, len(task.x), task.y.shape[1]
        if self.is_infinite:
            kernel, first = self.analytic(points, size), np.zeros((len(points), outputs))
            if scale := initial_scale(self.setup.model, self.setup.training):
                rng = random_stream(self.population.base_seed, INITIAL_FUNCTION, 0, samples, draw)
                first = scale * gaussian_function(
                    self.analytic(points, len(points), "nngp"), outputs, rng
                )
        else:
            kernel, first = self.measured(self.start(draw), points, size, full=True)
        kernel = kernel.reshape(len(points) * coupled, size * coupled)
        labels = (np.r_[task.y, task.y_test] - first).reshape(len(kernel), -1)
        found, test = [], slice(size * coupled, None)
        for begin in range(0, size, samples):
            own = slice(begin * coupled, (begin + samples) * coupled)
            rows = slice(begin, begin + samples)
            part = task if sets == 1 else Task(task.x[rows], task.y[rows], task.x_test, task.y_test)
            found.append(
                Trial(kernel[own, own], kernel[test, own], labels[own], labels[test], part, unit)
            )
        return found

    def network_change(self, draw: int, task: Task, a: Float[np.ndarray, "P C"]) -> np.ndarray:
        """How the network of a draw changes on the test inputs, if it is given the weights of its
        linear twin f = K a. Those are w = w₀ + Jᵀ a / α."""
        setup, network, start = self.setup, self.setup.network, self.start(draw)
        x, x_test = (setup.inputs(v).astype(setup.training.dtype) for v in (task.x, task.x_test))
        with numerics(setup.training):
            change = measure.at_rest(network, start)
            values = -measure.output_in_chunks(network, start, change, x_test, BLOCK)
            for first in range(0, len(x), BLOCK):
                rows, part = x[first : first + BLOCK], a[first : first + BLOCK] / setup.scale
                part = np.pad(part, ((0, BLOCK - len(part)), (0, 0))).astype(x.dtype)
                change = measure.pulled_back(
                    network, start, change, np.resize(rows, (BLOCK, *x.shape[1:])), part
                )
            values += measure.output_in_chunks(network, start, change, x_test, BLOCK)
        return setup.scale * values

    def work(self, samples: int) -> float:
        """Roughly the operations in one draw, with its fits."""
        (sets, tests), network = self._sizes(samples), self.setup.network
        columns, rows = sets * samples, samples * self.coupled
        fitting = 2e8 + sets * (2e7 + 10 * min(rows, 200) * rows**2)
        if self.is_infinite:
            each = 150 * self.limit.numbers_per_entry(self.setup.points)
            return fitting + (columns + tests) * max(columns, BLOCK) * each
        each = sum(shape.pair_flops(True) for shape in network.factor_shapes(True))
        passes = (1 + self.coupled) * network.layout.flops * (2 * columns + tests)
        return fitting + 500 * network.layout.count() + passes + (columns + tests) * columns * each


Rate = Callable[[Trial, float], float]
"""The step for a trial, given the top eigenvalue of its own kernel."""
