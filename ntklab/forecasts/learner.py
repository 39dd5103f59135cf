"""The kernel learner on random training sets. It has a network's kernel, and trains no network.

A *draw* is one random network, or the limit at infinite width, with one random sample of points.
Draws are numbered from 0. Each is cut into one or more *trials*: a training set with its test set.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ntklab.data.population import INITIAL_FUNCTION, Population
from ntklab.data.task import Task, random_stream
from ntklab.families.network import Params
from ntklab.kernels import inputs
from ntklab.kernels.analytic import Limit
from ntklab.kernels.blocks import WORKING_NUMBERS
from ntklab.training import measure, products
from ntklab.training.plan import Plan
from ntklab.training.seeds import initial_weights
from ntklab.training.setup import Setup, numerics

MOST_SIMULATED = 2000  # the most examples in a simulated training set
MOST_ROWS = 6000  # the most rows, P · C, in its kernel
# Kernels are computed on this many points at a time, so that one compiled program serves all sizes.
BLOCK = 128
MOST_KEPT = 24  # this many draws are cached, to be shared between training-set sizes
TEST_SETS = 3  # a draw's test points form up to this many sets, which its trials use in turn
WIDE = 2**25  # with more parameters than this, a network has nearly the same kernel from any seed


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
    """The scale by which the labels were divided, to standardize them; 1 if they were not."""


class DrawSizes(NamedTuple):
    """The numbers of training sets in a draw, of its training points in all, and of test points."""

    sets: int
    points: int
    tests: int


def initial_scale(plan: Plan) -> float:
    """At infinite width the initial function is this factor times a draw from the NNGP."""
    vanishes = plan.training.center or plan.model.scaling.learns_features
    return 0.0 if vanishes else plan.training.output_scale


def simulation_numbers(plan: Plan) -> int:
    """How many numbers a simulation of this plan holds: its kernel, and the blocks that make it.

    It is 0 for a plan that is too large to simulate, or whose optimizer is not sgd.
    """
    rows = plan.examples * plan.sizes.outputs
    if rows > MOST_ROWS or plan.examples > MOST_SIMULATED or not plan.training.is_sgd:
        return 0
    entries = rows * (rows + 512 * plan.sizes.outputs)
    return entries + 2 * min(entries, WORKING_NUMBERS)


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
        known_start: The initial weights of seed 0, if they have been drawn already.
        shared_points: On the sphere, training sets of up to this many examples are cut from the
            same draws, so that each draw's kernel is computed once.
        is_exact: Whether a network's kernel is summed in float64, as ridgeless regression needs.
    """

    setup: Setup
    population: Population
    is_infinite: bool = False
    known_start: Params = None
    shared_points: int = 0
    is_exact: bool = False
    _kept: dict[int, Trial] = field(default_factory=dict, init=False)

    @property
    def coupled(self) -> int:
        """K in the shapes of a `Trial`: how many outputs the kernel couples."""
        return 1 if self.is_infinite else self.setup.outputs

    @property
    def most_examples(self) -> int:
        """The largest training set that can be simulated."""
        return int(min(MOST_SIMULATED, MOST_ROWS // self.coupled, self.population.most_trained))

    @property
    def limit(self) -> Limit:
        """The analytic kernel at infinite width. The model must have one."""
        assert self.setup.network.limit is not None
        return self.setup.network.limit

    @cached_property
    def first_start(self) -> Params:
        """The initial weights of a sweep's seed 0."""
        return self._drawn_start(0) if self.known_start is None else self.known_start

    def _drawn_start(self, *seed: int) -> Params:
        with numerics(self.setup.training):
            coordinates = self.population.base_seed, self.setup.width, *seed
            return initial_weights(self.setup, [coordinates])

    def start(self, draw: int) -> Params:
        """The initial weights of a draw: new ones, or those of seed 0 if the network is WIDE."""
        is_wide = self.setup.network.layout.count() > WIDE
        return self.first_start if is_wide else self._drawn_start(0, draw)

    def measured(
        self, start: Params, x: Float[np.ndarray, "N dim"], columns: int, full: bool, exact: bool
    ) -> tuple[Float[np.ndarray, "N K columns K"], Float[np.ndarray, "N C"]]:
        """The initial kernel and the initial function of the network with the weights `start`.

        The kernel goes from all of x to its first `columns` points. It has every pair of outputs if
        `full`, and is summed in float64 if `exact`. The function is zero if the model is centred.
        """
        setup, network, count = self.setup, self.setup.network, len(x)
        x, dtype = setup.network_inputs(x), np.float64 if exact else setup.training.dtype
        with numerics(setup.training):
            tangent = measure.tangent_kernel(network, start, None, full, BLOCK)
            tangent = replace(tangent, dtype=dtype)
            if count <= tangent.most_rows:  # one block, whose rows hold the columns' factors too
                factors = tangent.factors_at(x)
                of_columns = jax.tree.map(lambda a: a[:, :columns], factors)
                (kernel,) = tangent.between(factors, of_columns)
            else:
                others = x if columns == count else inputs.first(x, columns)
                (kernel,) = tangent.matrix(x, others, 4 * BLOCK, dtype)
            if setup.training.center:
                return kernel, np.zeros((count, setup.sizes.outputs))
            (first,) = measure.in_chunks(partial(measure.outputs, network, start, None), BLOCK, x)
        return kernel, setup.scale * first.astype(float)

    def analytic(
        self, x: Float[np.ndarray, "N dim"], columns: int, kind: str = "ntk"
    ) -> Float[np.ndarray, "N columns"]:
        """The analytic "ntk" or "nngp" kernel, from all of x to its first `columns` points."""
        # Both sides are padded to a few sizes, so that two compiled programs serve all.
        rows = self.setup.shaped(np.pad(x, ((0, max(BLOCK - len(x), 0)), (0, 0))))
        padded_columns = 32 if columns <= 32 else max(columns, BLOCK)
        others = rows if columns == len(x) else inputs.first(rows, padded_columns)
        return self.limit.matrix(rows, others, kind, BLOCK)[: len(x), :columns]

    def sizes(self, samples: int, draw: int = 0) -> DrawSizes:
        """The sizes of a draw whose training sets have `samples` examples.

        On the sphere several training sets share a network and test points. Elsewhere each set
        scales the data in its own way, and so has its own kernel.
        """
        if not self.population.is_sphere:
            # Small sets differ far more from each other than test sets do, and fill one block.
            return DrawSizes(1, samples, BLOCK - samples if samples <= BLOCK // 2 else 2 * BLOCK)
        points = max(samples, BLOCK, self.shared_points if draw < MOST_KEPT else 0)
        sets = min(points // samples, max(2 * BLOCK // samples, 1), 12)
        return DrawSizes(sets, points, min(2 * points, 6 * BLOCK))

    def _whole(self, size: int, tests: int, draw: int) -> Trial:
        """Draw number `draw` as a single trial, with `size` training and `tests` test points."""
        task, unit = self.population.draw_in_turn(size, tests, draw)
        points, outputs = task.points, task.y.shape[1]
        if self.is_infinite:
            kernel, first = self.analytic(points, size), np.zeros((len(points), outputs))
            if scale := initial_scale(self.setup):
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

    def trials(self, samples: int, draw: int) -> list[Trial]:
        """One or more independent training sets of this size. Each `draw` has a new network."""
        sets, size, tests = self.sizes(samples, draw)
        if self.population.is_sphere and size == self.shared_points and draw < MOST_KEPT:
            whole = self._kept[draw] = self._kept.get(draw) or self._whole(size, tests, draw)
        else:
            whole = self._whole(size, tests, draw)
        if size == samples:
            return [whole]
        tested = tests // min(sets, TEST_SETS)

        def part(index: int) -> Trial:
            task, train = whole.task, slice(index * samples, (index + 1) * samples)
            test = slice(first := index % TEST_SETS * tested, first + tested)
            task = Task(task.x[train], task.y[train], task.x_test[test], task.y_test[test])
            kernels = whole.train[train, train], whole.test[test, train]
            return Trial(*kernels, whole.y[train], whole.y_test[test], task, whole.unit)

        return [part(index) for index in range(sets)]

    def drift_at(self, draw: int, task: Task, a: Float[np.ndarray, "P C"]) -> float:
        """‖K - K₀‖ / ‖K₀‖, if a draw's network is given the weights of its linear twin f = K₀ a.

        Those weights are w = w₀ + Jᵀ a / α, with J the Jacobian on the task's training inputs at
        the initial weights w₀. K₀ is the kernel at w₀, and K the kernel at w.
        """
        setup, dtype, start = self.setup, self.setup.training.dtype, self.start(draw)
        x = setup.network_inputs(task.x)
        with numerics(setup.training):
            end = products.moved_along(setup.network, start, x, (a / setup.scale).astype(dtype))
            return measure.kernel_drift(setup.network, start, end, None, x, BLOCK)

    def work(self, samples: int) -> float:
        """Estimate the operations in one draw and its fits, for sets of `samples` examples."""
        (sets, columns, tests), network = self.sizes(samples), self.setup.network
        rows = samples * self.coupled
        fitting = 2e8 + sets * (2e7 + 10 * min(rows, 200) * rows**2)
        if self.is_infinite:
            each = 150 * self.limit.numbers_per_entry(self.setup.points)
            return fitting + (columns + tests) * max(columns, BLOCK) * each
        each = sum(shape.pair_flops(True) for shape in network.factor_shapes(True))
        passes = (1 + self.coupled) * network.layout.flops * (2 * columns + tests)
        return fitting + 500 * network.layout.count() + passes + (columns + tests) * columns * each
