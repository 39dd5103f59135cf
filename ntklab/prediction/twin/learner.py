"""The kernel learner on random training sets. It has a network's kernel, and trains no network.

A *draw* is one random network, or the limit at infinite width, with one random sample of points.
Draws are numbered from 0. Each is cut into one or more *trials*: a training set with its test set.

A `Setup` is one network's model, width and training settings, with its data. A `Plan` is the same
with only the data's sizes. The `Population` supplies random examples: points on a sphere, or rows
of a data set. The linear twin is a network's linearization, trained by itself.

In the shapes, N counts points and C outputs. K is C if the kernel couples the outputs, and else 1.
A trial is a `KernelProblem`: the kernel's training and test blocks, the labels, and the initial
function.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ntklab.autodiff import inputs, products
from ntklab.autodiff.function import Params
from ntklab.autodiff.kernel import in_chunks, tangent_kernel
from ntklab.data.population import INITIAL_FUNCTION, Population
from ntklab.data.task import random_stream
from ntklab.kernels.analytic import Limit
from ntklab.prediction.simulation import DrawScores, Experiment
from ntklab.prediction.twin import fits
from ntklab.prediction.twin.fits import KernelFit, KernelProblem
from ntklab.training.plan import COMPARED, MOST_SIMULATED, MOST_SIMULATED_ROWS, Plan
from ntklab.training.seeds import initial_weights
from ntklab.training.setup import Setup, numerics

# Kernels are computed on this many points at a time, so that one compiled program serves all sizes.
BLOCK = 128
MOST_KEPT = 24  # this many draws are cached, to be shared between training-set sizes
TEST_SETS = 3  # a draw's test points form up to this many sets, which its trials use in turn
WIDE = 2**25  # with more parameters than this, a network has nearly the same kernel from any seed
MOST_SETS = 12  # training sets in one draw
FEW_COLUMNS = 32  # an analytic kernel with fewer columns is padded to so many, and not to BLOCK


class DrawSizes(NamedTuple):
    """The numbers of training sets in a draw, of its training points in all, and of test points."""

    sets: int
    points: int
    tests: int


def initial_scale(plan: Plan) -> float:
    """At infinite width the initial function is this factor times a draw from the NNGP."""
    vanishes = plan.training.center or plan.model.scaling.learns_features
    return 0.0 if vanishes else plan.training.output_scale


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


def example_setup(plan: Plan, population: Population) -> Setup:
    """The plan on a few examples, at most COMPARED, where their number does not matter."""
    return Setup.from_plan(plan, population.draw(min(plan.examples, COMPARED), 1).task)


@dataclass(frozen=True, eq=False)
class KernelLearner:
    """A learner whose kernel stays what it was at the start: a network's linear twin, or its limit.

    Attributes:
        plan: The model, its width and its training.
        population: What the training and test sets are drawn from.
        is_infinite: Whether the kernel is the analytic one, and not that of `plan.width`.
        shared_points: On the sphere, training sets of up to this many examples are cut from the
            same draws, so that each draw's kernel is computed once.
        is_exact: Whether a network's kernel is summed in float64, as ridgeless regression needs.
    """

    plan: Plan
    population: Population
    is_infinite: bool = False
    shared_points: int = 0
    is_exact: bool = False
    _kept: dict[int, KernelProblem] = field(default_factory=dict, init=False)

    @cached_property
    def setup(self) -> Setup:
        """The plan on a few examples, which give the inputs' form and start the weights."""
        return example_setup(self.plan, self.population)

    @property
    def coupled(self) -> int:
        """K in the shapes of a `KernelProblem`: how many outputs the kernel couples."""
        return 1 if self.is_infinite else self.plan.outputs

    @property
    def most_examples(self) -> int:
        """The largest training set that can be simulated."""
        most = self.plan.reach * min(MOST_SIMULATED, MOST_SIMULATED_ROWS // self.coupled)
        return int(min(most, self.population.most_trained))

    @property
    def limit(self) -> Limit:
        """The analytic kernel at infinite width. The model must have one."""
        assert self.plan.network.limit is not None
        return self.plan.network.limit

    @cached_property
    def first_start(self) -> Params:
        """The initial weights of a sweep's seed 0."""
        return self._drawn_start(0)

    def _drawn_start(self, *seed: int) -> Params:
        with numerics(self.setup.training):
            coordinates = self.population.base_seed, self.setup.width, *seed
            return initial_weights(self.setup, [coordinates])

    def start(self, draw: int) -> Params:
        """The initial weights of a draw: new ones, or those of seed 0 if the network is WIDE."""
        is_wide = self.plan.network.layout.count() > WIDE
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
            # The NTK is built from "factors" of the gradients. Every result has a leading axis of
            # seeds, of which there is one here.
            tangent = tangent_kernel(network, start, None, full, BLOCK)
            tangent = replace(tangent, dtype=dtype)
            if count <= tangent.most_rows(count):  # one block, whose rows include the columns
                factors = tangent.factors_at(x)
                of_columns = jax.tree.map(lambda a: a[:, :columns], factors)
                kernel = np.asarray(tangent.between(factors, of_columns))[:, :, 0].swapaxes(1, 2)
            else:
                others = x if columns == count else inputs.first(x, columns)
                (kernel,) = tangent.matrix(x, others, 4 * BLOCK, dtype)
            if setup.training.center:
                return kernel, np.zeros((count, setup.sizes.outputs))
            outputs_at = partial(products.outputs, network, start, None)
            (initial_outputs,) = np.asarray(in_chunks(outputs_at, BLOCK, x))
        return kernel, setup.scale * initial_outputs.astype(float)

    def analytic(
        self, x: Float[np.ndarray, "N dim"], columns: int, kind: str = "ntk"
    ) -> Float[np.ndarray, "N columns"]:
        """The analytic "ntk" or "nngp" kernel, from all of x to its first `columns` points."""
        # Both sides are padded to a few sizes, so that two compiled programs serve all.
        rows = self.setup.shaped(np.pad(x, ((0, max(BLOCK - len(x), 0)), (0, 0))))
        padded_columns = FEW_COLUMNS if columns <= FEW_COLUMNS else max(columns, BLOCK)
        others = rows if columns == len(x) else inputs.first(rows, padded_columns)
        return self.limit.matrix(rows, others, kind, BLOCK)[: len(x), :columns]

    def sizes(self, samples: int, draw: int = 0) -> DrawSizes:
        """The sizes of a draw whose training sets have `samples` examples.

        On the sphere several training sets share a network and test points. Elsewhere each set
        scales the data in its own way, and so has its own kernel.
        """
        if not self.population.is_sphere:
            # Small sets differ far more from each other than test sets do, and fill one block.
            tests = BLOCK - samples if samples <= BLOCK // 2 else 2 * BLOCK
            return DrawSizes(sets=1, points=samples, tests=tests)
        points = max(samples, BLOCK, self.shared_points if draw < MOST_KEPT else 0)
        sets = min(points // samples, max(2 * BLOCK // samples, 1), MOST_SETS)
        return DrawSizes(sets, points, tests=min(2 * points, 6 * BLOCK))

    def _whole(self, size: int, tests: int, draw: int) -> KernelProblem:
        """Draw number `draw` as a single trial, with `size` training and `tests` test points."""
        task, unit = self.population.draw_in_turn(size, tests, draw)  # y was divided by `unit`
        points, outputs = task.points, task.y.shape[1]
        if self.is_infinite:
            kernel, initial_outputs = self.analytic(points, size), np.zeros((len(points), outputs))
            if scale := initial_scale(self.plan):
                rng = random_stream(self.population.base_seed, INITIAL_FUNCTION, 0, size, draw)
                covariance = self.analytic(points, len(points), "nngp")
                initial_outputs = scale * gaussian_function(covariance, outputs, rng)
        else:
            exact = self.is_exact and self.coupled == 1
            kernel, initial_outputs = self.measured(
                self.start(draw), points, size, full=True, exact=exact
            )
        train, test = np.split(kernel.reshape(-1, size * self.coupled), [size * self.coupled])
        return KernelProblem(
            train=train,
            test=test,
            y=task.y,
            y_test=task.y_test,
            first=initial_outputs,
            has_classes=self.setup.has_classes,
            x=task.x,
            unit=unit,
        )

    def trials(self, samples: int, draw: int) -> list[KernelProblem]:
        """One or more independent training sets of this size. Each `draw` has a new network."""
        sets, size, tests = self.sizes(samples, draw)
        if self.population.is_sphere and size == self.shared_points and draw < MOST_KEPT:
            whole = self._kept[draw] = self._kept.get(draw) or self._whole(size, tests, draw)
        else:
            whole = self._whole(size, tests, draw)
        if size == samples:
            return [whole]
        # Trial i takes the i-th `samples` of the training points, and the test sets in turn.
        tested = tests // min(sets, TEST_SETS)
        return [
            whole.part(i * samples + np.arange(samples), i % TEST_SETS * tested + np.arange(tested))
            for i in range(sets)
        ]

    @property
    def fewest_draws(self) -> int:
        """How many draws a mean needs at least. Real data can have rare outliers."""
        return 6 if self.population.is_sphere else 20

    def draws(
        self,
        samples: int,
        fit: Callable[[list[KernelProblem], int], list[KernelFit | None]],
        work: float = 0.0,
    ) -> Experiment:
        """The learner's results on training sets of `samples` examples.

        `fit` takes a draw's trials and its number, and gives None for a trial that diverges. `work`
        is the operations that it takes beyond those that the method `work` counts.
        """

        def compute(draw: int) -> DrawScores:
            tests = len((trials := self.trials(samples, draw))[0].y_test)
            tests_in_draw = tests * min(len(trials), TEST_SETS)
            return fits.drawn_of(fit(trials, draw), tests=(tests, tests_in_draw))

        return Experiment(compute, self.work(samples) + work)

    def work(self, samples: int) -> float:
        """Estimate the operations in one draw and its fits, for sets of `samples` examples.

        It is the fits' work, plus the kernel's entries; and for a network, its weights and its
        passes over the points. The constants are rough costs, in operations.
        """
        (sets, columns, tests), network = self.sizes(samples), self.plan.network
        rows = samples * self.coupled
        fitting = 2e8 + sets * (2e7 + 10 * min(rows, 200) * rows**2)
        if self.is_infinite:
            per_entry = 150 * self.limit.numbers_per_entry(self.setup.points)
            return fitting + (columns + tests) * max(columns, BLOCK) * per_entry
        per_entry = sum(shape.pair_flops(True) for shape in network.factor_shapes(True))
        passes = (1 + self.coupled) * network.layout.flops * (2 * columns + tests)
        of_weights = 500 * network.layout.count()
        return fitting + of_weights + passes + (columns + tests) * columns * per_entry
