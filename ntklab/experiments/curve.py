"""A learning curve. A cell is one learner on one training set; width ∞ is kernel regression."""

import math
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import numpy as np

from ntklab import references, sphere
from ntklab.checks import Refusal
from ntklab.data import sources
from ntklab.data.examples import Examples
from ntklab.data.population import INITIAL_FUNCTION, Draw, Finite, Population, Sphere
from ntklab.data.task import Task, accuracy, random_stream, squared_error
from ntklab.experiments import curve_theory, memory
from ntklab.experiments.code_record import CodeRecord
from ntklab.experiments.config import CurveConfig
from ntklab.experiments.curve_theory import CurveTheory
from ntklab.experiments.driver import Common
from ntklab.experiments.sweep import form_of, hash_of, sizes_of, with_code
from ntklab.forecasts import regression
from ntklab.forecasts.formulas import MOST_POOLED
from ntklab.forecasts.learner import KernelLearner, gaussian_function, initial_scale
from ntklab.kernels.regression import ILL_CONDITIONED, regress
from ntklab.runs.devices import Hardware
from ntklab.runs.folder import Axes, Cell
from ntklab.runs.group import Group
from ntklab.training import advice
from ntklab.training.converge import Ending, train_to_convergence
from ntklab.training.routine import Keeper
from ntklab.training.setup import Setup
from ntklab.variables import Table

SPHERE_TEST = 2000
GROUP_WORK = 2e10  # kernel-only cells are grouped up to this, so that each task has enough to do


def _check_is_a_curve(config: CurveConfig) -> None:
    own = config.training
    refused = {
        "one kernel for all widths, and the standard parameterization has none; set "
        "model.parameterization to ntk or mup": not config.model.scaling.unit_weights,
        f"squared error, which the theory describes; study training.loss {own.loss} with a sweep "
        "over a grid of data.train": own.loss != "squared",
        "regression's penalty; use ridge, not training.weight_decay": own.weight_decay
        not in (None, 0, own.own_decay),
        "only the end of training; training.probes belongs to sweeps": own.probes,
    }
    for reason in (reason for reason, holds in refused.items() if holds):
        raise Refusal(f"a learning curve needs {reason}")


class Curve:
    """A learning curve's config, with its data."""

    kind = "curve"
    preamble = "Checking the theory against a simulation of kernel regression."

    def __init__(
        self, config: CurveConfig, given: sources.Given | None, hardware: Hardware
    ) -> None:
        _check_is_a_curve(config)
        self.loader = references.Loader()
        self.config = config = with_code(config, self.loader)
        self.hardware, data = hardware, config.data
        examples = sources.read_examples(data, given)
        self.rows, self.own_test = (0, 0) if examples is None else self._in_use(examples)
        self.blank = sizes_of(config, examples, 0, 0, 0)
        need = partial(memory.curve_need, config)
        for width in (0, *config.widths[-1:]):
            memory.check_fits(
                config, need, self._sizes(config.samples[-1], width), hardware, "samples"
            )

        self.population: Population
        if examples is None:
            self.population, self.notes, self.unit = Sphere(data, config.base_seed), [], 1.0
            self.description = f"{self.draw(1, 0).task.description} Each trial draws new examples."
            poles = self.population.target.poles
            self.data_hashes = {"": sources.fingerprint(poles.astype(np.float32))}
        else:
            rows = Finite(data, config.base_seed, examples).restricted(self.rows, self.own_test)
            self.population, self.notes = rows, list(examples.notes)
            self.unit, self.data_hashes = rows.pool(MOST_POOLED).unit, {"": hash_of(examples)}
            self.description = self._described(rows)

        first = self._setup(self.draw(config.samples[0], 0).task, min(config.widths, default=64))
        self.data_forms = {"": form_of(first.task)}
        if config.widths:
            first.check(config.widths[-1] if config.widths[1:] else None)
            self.notes += advice.cautions(first)
        else:
            first.check_images()
        widths = config.widths or [first.width]
        self.code = CodeRecord.of(("", replace(first, width=width)) for width in widths)
        self.no_limit = curve_theory.missing_limit(first)
        if self.no_limit and not config.widths:
            raise Refusal(f"with no widths only kernel regression runs, but {self.no_limit}")
        self.costs = {
            (w, p): self._cost(p, w) for w in self.axes()["width"] for p in config.samples
        }

    def _in_use(self, examples: Examples) -> tuple[int, int]:
        """How many rows the trials draw from, and how many of the user's own test rows they use."""
        data, most, own = self.config.data, max(self.config.samples), examples.own_test
        size = (
            data.train + (0 if own else data.test or 0)
            if data.train
            else min(examples.pool, MOST_POOLED)
        )
        if most >= size + bool(own):
            raise Refusal(
                f"samples goes up to {most}, which leaves too few rows to test on: {size} of the "
                f"data's {examples.pool} are in use. Keep samples below {size}"
                + (", or raise data.train" if size < examples.pool else "")
            )
        return size, own and (data.test or min(own, MOST_POOLED))

    def _described(self, rows: Finite) -> str:
        examples, most = rows.examples, self.config.samples[-1]
        if most > rows.most_trained:
            raise Refusal(
                f"samples goes up to {most}, and identical rows stay on one side of a split, which "
                f"could leave none to test on; keep samples up to {rows.most_trained}"
            )
        tested = f"{self.own_test} of your own test rows" if self.own_test else "the rest"
        said = examples.description
        said += f" Each trial trains on some of {self.rows} rows, and tests on {tested}."
        if sources.scaling(rows.data) != "none":
            said += f" It standardizes the features {rows.how_scaled}, on its own training rows."
            if not examples.classes:
                said += " It does the same to the target."
                said += f" All errors are of the target divided by {self.unit:.6g}."
        return said + rows.noise_words()

    def _sizes(self, samples: int, width: float) -> memory.Sizes:
        test = (
            self.own_test or self.rows - samples
            if self.rows
            else self.config.data.test or SPHERE_TEST
        )
        return replace(
            self.blank, train=samples, test=test, width=0 if math.isinf(width) else int(width)
        )

    def _cost(self, samples: int, width: float) -> tuple[float, float]:
        sizes, config = self._sizes(samples, width), self.config
        work = 1e9 + samples**3 / 3 + 1e4 * samples * (samples + sizes.test)
        if sizes.width:
            steps = min(config.training.steps, 50 + 2 * samples)
            work += 2e10 + 10 * steps * sizes.network(config).layout.step_flops(samples)
        need = memory.curve_need(config, sizes)
        return work, need.on(self.hardware) if sizes.width else need.host

    def _setup(self, task: Task, width: int) -> Setup:
        config = self.config
        return Setup(
            config.model, task, config.training, width, config.ridge, False, config.devices_per_cell
        )

    def axes(self) -> Axes:
        config, limit = self.config, [] if self.no_limit else [math.inf]
        return {
            "width": [*config.widths, *limit],
            "samples": list(config.samples),
            "trial": list(range(config.trials)),
        }

    def groups(self, cells: list[Cell]) -> list[Group]:
        groups = []
        for (width, samples), row in groupby(cells, lambda cell: (cell["width"], cell["samples"])):
            trials, (work, size) = list(row), self.costs[width, samples]
            together = max(int(GROUP_WORK // work), 1)
            for first in range(0, len(trials), together):
                part = trials[first : first + together]
                groups.append(Group(part, len(part) * work, size, on_host=math.isinf(width)))
        return groups

    def common(self) -> Common:
        config, notes, left_out = self.config, list(self.notes), []
        is_sphere = self.population.is_sphere
        if self.no_limit:
            theory: Table = {"theory_error": (("samples",), np.full(len(config.samples), np.nan))}
            left_out.append(
                f"There is no kernel regression or theory at infinite width: {self.no_limit}."
            )
        elif is_sphere:
            theory, found = self._theory(math.inf).on_sphere()
            notes = found + notes
        else:
            theory = self._theory(math.inf).on_rows()
        self._theories.clear()
        if config.widths and config.model.scaling.learns_features:
            notes.append("muP networks are not lazy, so the theory does not describe them.")
        elif config.widths and (reason := curve_theory.width_obstacle(config)):
            left_out.append(f"There is no theory at the networks' own widths: {reason}.")
        if is_sphere and config.data.train:
            notes.append(
                "data.train plays no part in a curve on the sphere; samples sets the sizes."
            )
        if not is_sphere and config.data.test and not (config.data.train or self.own_test):
            notes.append(
                "data.test plays no part without data.train; all other rows are tested on."
            )
        if not is_sphere:
            theory["input_dim"] = (), np.array(self.blank.dim)
        return Common(theory, notes, left_out)

    @cached_property
    def _any(self) -> Setup:
        """A setup for the shapes and the model, whatever its examples are."""
        return self._setup(self.draw(1, 0).task, min(self.config.widths, default=64))

    @cached_property
    def _theories(self) -> dict[float, CurveTheory]:
        return {}

    def _theory(self, width: float) -> CurveTheory:
        """The last one is kept, with its Gram matrix, since cells come width by width."""
        if (found := self._theories.get(width)) is None:
            setup = self._any if math.isinf(width) else replace(self._any, width=int(width))
            is_infinite = math.isinf(width)
            shared = regression.REACH * is_infinite
            learner = KernelLearner(
                setup, self.population, is_infinite, None, shared, is_exact=True
            )
            found = CurveTheory(self.config, learner)
            self._theories.clear()
            self._theories[width] = found
        return found

    def __getstate__(self) -> dict[str, Any]:
        """Workers recompute the kernels, rather than each get a copy through the disk."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def draw(self, samples: int, trial: int) -> Draw:
        """The examples of a trial. Every width gets the same ones."""
        return self.population.draw(samples, self._sizes(samples, 0).test, samples, trial)

    def _regress(self, task: Task, trial: int) -> tuple[Ending, bool]:
        """f₀ + kᵀ(K + ridge)⁻¹(y - f₀), with f₀ drawn from the NNGP; and whether K was unsound."""
        config, samples, limit = self.config, len(task.x), self._any.network.limit()
        assert not isinstance(limit, str)
        points = self._any.inputs(task.points)
        rows, f0 = limit.matrix(points, points[:samples]), np.zeros((len(points), task.y.shape[1]))
        if scale := initial_scale(config.model, config.training):
            rng = random_stream(config.base_seed, INITIAL_FUNCTION, samples, trial)
            f0 = scale * gaussian_function(limit.matrix(points, kind="nngp"), f0.shape[1], rng)
        fit = regress(rows[:samples], task.y - f0[:samples], rows, config.ridge)
        f = f0 + fit.prediction
        ending = Ending(f[samples:], squared_error(f[:samples], task.y), 0, True, False)
        return ending, fit.condition > ILL_CONDITIONED

    def _cell(self, cell: Cell, keeper: Keeper) -> Table:
        config, width = self.config, cell["width"]
        samples, trial = int(cell["samples"]), int(cell["trial"])
        (task, unit), ill_conditioned, found = self.draw(samples, trial), False, dict[str, Any]()
        if math.isinf(width):
            end, ill_conditioned = self._regress(task, trial)
        else:
            seed = (config.base_seed, int(width), samples, trial)
            end = train_to_convergence(
                self._setup(task, int(width)), seed, config.tolerance, keeper
            )
            found["kernel_drift"] = np.nan if end.diverged else end.kernel_drift
            if trial == 0 and not curve_theory.width_obstacle(config):
                found |= self._theory(width).at_finite_width(samples)
        f, factor = np.where(end.diverged, np.nan, end.prediction), (unit / self.unit) ** 2
        found |= {
            "test_error": factor * squared_error(f, task.y_test),
            "train_loss": np.nan if end.diverged else factor * end.train_loss,
            "steps_taken": end.steps,
            "converged": end.converged and not end.diverged,
            "diverged": end.diverged,
            "ill_conditioned": ill_conditioned,
        }
        if task.classes:
            found["test_accuracy"] = np.nan if end.diverged else accuracy(f, task.y_test)
        table: Table = {name: ((), np.array(value)) for name, value in found.items()}
        if self.population.is_sphere:
            top = curve_theory.measured_degree(config)
            power = sphere.power_by_degree(task.x_test, (f - task.y_test)[:, 0], top)
            table |= {
                "error_in_degree": (("degree",), power),
                "degree": (("degree",), np.arange(top + 1)),
            }
        return table

    def compute(self, cells: list[Cell], keeper: Keeper) -> list[Table]:
        self.loader.check_unchanged()
        tables = [self._cell(cell, keeper) for cell in cells]
        if math.isinf(cells[0]["width"]):
            keeper.advance(1.0)
        return tables
