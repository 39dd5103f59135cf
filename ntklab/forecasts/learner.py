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
from ntklab.training.probes import drift_on
from ntklab.training.setup import Setup, numerics

MOST_EXAMPLES, MOST_ROWS = 2000, 6000  # of a simulated training set; and of its kernel, P · C
BLOCK = 128  # points. Kernels are computed in blocks of one size, which one program serves
MOST_KEPT = 24  # draws that are shared between sizes
TEST_SETS = 3  # the training sets of one draw take turns with so many parts of its test points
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
        shared_points: On the sphere, all sizes up to this one are cut from the same draws, so that
            each draw's kernel is computed once.
        is_exact: Whether a network's kernel is summed in float64, as ridgeless regression needs.
    """

    setup: Setup
    population: Population
    is_infinite: bool = False
    known_start: Params = None
    shared_points: int = 0
    is_exact: bool = False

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
        self, start: Params, x: Float[np.ndarray, "N dim"], columns: int, full: bool, exact: bool
    ) -> tuple[Float[np.ndarray, "N K columns K"], Float[np.ndarray, "N C"]]:
        """A network's initial kernel from these points to the first of them; and the model's
        initial values, which are zero if it is centred."""
        setup = self.setup
        with numerics(setup.training):
            inputs = setup.inputs(x).astype(setup.training.dtype)
            kernel = measure.kernel_in_chunks(
                setup.network, start, None, inputs, columns, full, exact, BLOCK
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
        inputs = np.r_[inputs, np.zeros((max(BLOCK - len(x), 0), *inputs.shape[1:]))]
        # Blocks of two shapes, so that two programs serve all sizes.
        others = (
            inputs if columns == len(x) else inputs[: max(columns, 32 if columns <= 32 else BLOCK)]
        )
        return self.limit.matrix(inputs, others, kind, BLOCK)[: len(x), :columns]

    def _sizes(self, samples: int, draw: int = 0) -> tuple[int, int, int]:
        """A draw's training sets, its training points in all, and its test points.

        On the sphere several sets share a network and a test set. Elsewhere each set has its own
        scaling, and so its own kernel.
        """
        if not self.population.is_sphere:
            # Small sets differ far more from each other than test sets do, and fill one block.
            return 1, samples, BLOCK - samples if samples <= BLOCK // 2 else 2 * BLOCK
        points = max(samples, BLOCK, self.shared_points if draw < MOST_KEPT else 0)
        sets = min(points // samples, max(2 * BLOCK // samples, 1), 12)
        return sets, points, min(2 * points, 6 * BLOCK)

    def _whole(self, size: int, tests: int, draw: int) -> Trial:
        """A draw with all its training points as one set."""
        task, unit = self.population.draw_in_turn(size, tests, draw)
        points, outputs = task.points, task.y.shape[1]
        if self.is_infinite:
            kernel, first = self.analytic(points, size), np.zeros((len(points), outputs))
            if scale := initial_scale(self.setup.model, self.setup.training):
                rng = random_stream(self.population.base_seed, INITIAL_FUNCTION, 0, size, draw)
                covariance = self.analytic(points, len(points), "nngp")
                first = scale * gaussian_function(covariance, outputs, rng)
        else:
            exact = self.is_exact and self.coupled == 1
            kernel, first = self.measured(self.start(draw), points, size, True, exact)
        rows = size * self.coupled
        kernel = kernel.reshape(-1, rows)
        labels = (np.r_[task.y, task.y_test] - first).reshape(len(kernel), -1)
        return Trial(kernel[:rows], kernel[rows:], labels[:rows], labels[rows:], task, unit)

    @cached_property
    def _shared(self) -> dict[int, Trial]:
        """The first draws of `shared_points`."""
        return {}

    def forget(self) -> None:
        """Free the draws that are kept."""
        self._shared.clear()

    def trials(self, samples: int, draw: int) -> list[Trial]:
        """One or more independent training sets of this size. Each `draw` has a new network."""
        sets, size, tests = self._sizes(samples, draw)
        if self.population.is_sphere and size == self.shared_points and draw < MOST_KEPT:
            whole = self._shared[draw] = self._shared.get(draw) or self._whole(size, tests, draw)
        else:
            whole = self._whole(size, tests, draw)
        if size == samples:
            return [whole]
        tested = tests // min(sets, TEST_SETS)

        def part(index: int) -> Trial:
            task, own = whole.task, slice(index * samples, (index + 1) * samples)
            test = slice(first := index % TEST_SETS * tested, first + tested)
            task = Task(task.x[own], task.y[own], task.x_test[test], task.y_test[test])
            kernels = whole.train[own, own], whole.test[test, own]
            return Trial(*kernels, whole.y[own], whole.y_test[test], task, whole.unit)

        return [part(index) for index in range(sets)]

    def drift_at(self, draw: int, task: Task, a: Float[np.ndarray, "P C"]) -> float:
        """‖K - K₀‖ / ‖K₀‖, if a draw's network is given the weights of its linear twin f = K₀ a.

        Those are w = w₀ + Jᵀ a / α.
        """
        setup, dtype, start = self.setup, self.setup.training.dtype, self.start(draw)
        x = setup.inputs(task.x).astype(dtype)
        with numerics(setup.training):
            end = measure.moved_along(setup.network, start, x, (a / setup.scale).astype(dtype))
            return drift_on(setup.network, start, end, None, x, BLOCK)

    def work(self, samples: int) -> float:
        """Roughly the operations in one draw, with its fits."""
        (sets, columns, tests), network = self._sizes(samples), self.setup.network
        rows = samples * self.coupled
        fitting = 2e8 + sets * (2e7 + 10 * min(rows, 200) * rows**2)
        if self.is_infinite:
            each = 150 * self.limit.numbers_per_entry(self.setup.points)
            return fitting + (columns + tests) * max(columns, BLOCK) * each
        each = sum(shape.pair_flops(True) for shape in network.factor_shapes(True))
        passes = (1 + self.coupled) * network.layout.flops * (2 * columns + tests)
        return fitting + 500 * network.layout.count() + passes + (columns + tests) * columns * each


Rate = Callable[[Trial, float], float]
"""The step for a trial, given the top eigenvalue of its own kernel."""
