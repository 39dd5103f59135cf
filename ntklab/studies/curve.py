"""A learning curve: test error against training-set size, for networks and kernel regression.

A cell, the unit that is computed and stored, is one width trained on one random training set (a
trial). Width ∞ is kernel regression with the network's `limit`, its analytic infinite-width kernel.
A `Plan` is one network's model, width, training settings and data sizes; a `Setup` adds the data.
A forecaster predicts the test error of the linearized network, without training a network.
`samples` is a number of training examples.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, product
from typing import Any

import numpy as np

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab._util.notes import note, warning
from ntklab.autodiff import inputs
from ntklab.config import CurveConfig
from ntklab.config.variables import NamedArrays
from ntklab.data.population import INITIAL_FUNCTION, DrawnTask
from ntklab.data.sources import GivenData, population_of
from ntklab.data.task import accuracy, random_stream, squared_error
from ntklab.execution import memory
from ntklab.execution.devices import Hardware
from ntklab.execution.group import Group
from ntklab.kernels.regression import ILL_CONDITIONED, regress
from ntklab.prediction.twin.curve_theory import last_measured_degree, theory_at_infinite_width
from ntklab.prediction.twin.learner import gaussian_function, initial_scale
from ntklab.prediction.twin.registry import forecaster_for, why_no_forecast
from ntklab.store.code_record import CodeRecord
from ntklab.store.folder import Cell, CellAxes
from ntklab.store.resume import RunInputs
from ntklab.studies.study import Common, Study, data_form
from ntklab.theory import sphere
from ntklab.training.converge import ConvergedFit, train_to_convergence
from ntklab.training.plan import Plan
from ntklab.training.routine import StateSaver
from ntklab.training.setup import Setup
from ntklab.training.setup_notes import setup_notes

GROUP_WORK = 2e10  # the most operations in a group of several cells; small cells share a worker


def _check_suits_a_curve(config: CurveConfig) -> None:
    training = config.training
    if not config.model.scaling.unit_weights:
        raise Refusal(
            "a learning curve needs one kernel for all widths, and the standard parameterization "
            "has none; set model.parameterization to ntk or mup"
        )
    if not training.loss_function.is_squared_error:
        raise Refusal(
            "a learning curve needs squared error, which the theory describes; study "
            f"training.loss {references.short_name(training.loss)} with a sweep over a grid of "
            "data.train"
        )
    if training.weight_decay not in (None, 0, training.decoupled_decay):
        raise Refusal(
            "a learning curve needs regression's penalty; use ridge, not training.weight_decay"
        )
    if not training.compare:
        raise Refusal(
            "a learning curve compares networks with their kernel; training.compare = false "
            "belongs to sweeps, which can have a grid over data.train"
        )
    if training.probes:
        raise Refusal(
            "a learning curve needs only the end of training; training.probes belongs to sweeps"
        )


def _check_is_plain(plan: Plan) -> None:
    """Refuse what kernel regression, to which a learning curve compares, does not describe."""
    instead = "use a sweep over a grid of data.train"
    if plan.sizes.form:
        raise Refusal(f"a learning curve does not take examples as they are (as_is); {instead}")
    if plan.network.is_pretrained:
        raise Refusal(f"a learning curve needs a width, which a Pretrained lacks; {instead}")
    if plan.network.has_modes:
        raise Refusal(
            "a learning curve needs training that converges under one kernel, and this model has "
            f"batch statistics or dropout; {instead}"
        )


class Curve(Study):
    """A learning curve's config, with its data and its code.

    Attributes:
        population: What the trials draw their examples from.
        facts: A description of those examples, notes on them, and the `unit` of the target in
            which all errors are stored.
        notes: What the user should know about the data and the training.
        why_no_limit: Why there are no cells of kernel regression, if there are none.
        costs: A cell's estimated (operations, peak bytes), by (width, number of examples).
    """

    kind = "curve"
    preamble = "Checking the theory against a simulation of kernel regression."

    def __init__(self, config: CurveConfig, given: GivenData | None, hardware: Hardware) -> None:
        _check_suits_a_curve(config)
        self.loader = references.Loader()
        self.config = config = config.loaded(self.loader)
        self.hardware, most_samples = hardware, config.samples[-1]
        all_data = population_of(config.data, config.base_seed, given, CurveConfig().data.dim)
        self.population = all_data.for_curve(most_samples)
        _check_is_plain(self._plan(most_samples, math.inf))
        for width in (math.inf, *reversed(config.widths)):
            plan = self._plan(most_samples, width)
            memory.check_fits(plan, self._peak_of(width), all_data.is_sphere, hardware, "samples")

        self.facts, setup = self.population.curve_facts(), self._any_setup(config.samples[0])
        self.description, self.notes = self.facts.description, list(self.facts.notes)
        if config.widths:
            setup.check(config.widths[-1])
            self.notes += setup_notes(setup)
        else:
            setup.check_images()
        widths = config.widths or [setup.width]
        self.inputs = RunInputs(  # by a grid's setting; a curve has no grid, so the key is ""
            data_hashes={"": all_data.fingerprint()},
            data_forms={"": data_form(setup.task)},
            code=CodeRecord.of(("", replace(setup, width=width)) for width in widths),
        )
        self.why_no_limit = setup.why_no_common_limit()
        if self.why_no_limit and not config.widths:
            raise Refusal(f"with no widths only kernel regression runs, but {self.why_no_limit}")
        cells = product(self.axes()["width"], config.samples)
        self.costs = {(width, samples): self._cost(samples, width) for width, samples in cells}
        self.forecasters: dict[float, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Workers compute the kernels again, rather than each get a copy through the disk."""
        return vars(self) | {"forecasters": {}}

    def _plan(self, samples: int, width: float) -> Plan:
        """The plan of a cell. Kernel regression, at width ∞, takes the model at a small width."""
        config = self.config
        return Plan(
            config.model,
            config.training,
            min(config.widths, default=64) if math.isinf(width) else int(width),
            self.population.curve_sizes(samples),
            ridge=config.ridge,
            is_tested=False,
            runs_to_convergence=True,
            devices=config.devices_per_cell,
        )

    def _any_setup(self, samples: int) -> Setup:
        """The setup of the first trial, for uses in which the examples do not matter."""
        return Setup.from_plan(self._plan(samples, math.inf), self.draw(samples, 0).task)

    @staticmethod
    def _peak_of(width: float) -> Callable[[Plan, bool], memory.Peak]:
        return memory.regression_peak if math.isinf(width) else memory.curve_peak

    def _cost(self, samples: int, width: float) -> tuple[float, float]:
        """Estimate one cell's (operations, peak bytes). Width ∞ is kernel regression."""
        plan = self._plan(samples, width)
        peak = self._peak_of(width)(plan, self.population.is_sphere)
        # Rough counts: an overhead, a solve, and the kernel's entries; then a network's steps.
        work = 1e9 + samples**3 / 3 + 1e4 * samples * (samples + plan.sizes.test)
        if math.isinf(width):
            return work, peak.host
        steps = min(plan.training.steps, 50 + 2 * samples)
        work += 2e10 + 10 * steps * plan.network.layout.step_flops(samples)
        return work, peak.on(self.hardware)

    def draw(self, samples: int, trial: int) -> DrawnTask:
        """The examples of a trial. Every width gets the same ones."""
        tests = self.population.curve_sizes(samples).test
        coordinates = samples, trial  # these select the random stream
        return self.population.draw(samples, tests, *coordinates)

    def axes(self) -> CellAxes:
        config = self.config
        widths = [*config.widths] if self.why_no_limit else [*config.widths, math.inf]
        trials = range(config.trials)
        return {"width": widths, "samples": list(config.samples), "trial": list(trials)}

    def groups(self, cells: list[Cell]) -> list[Group]:
        groups = []
        for (width, samples), row in groupby(cells, lambda cell: (cell["width"], cell["samples"])):
            trials, (work, peak_bytes) = list(row), self.costs[width, samples]
            together = max(int(GROUP_WORK // work), 1)
            for first in range(0, len(trials), together):
                part = trials[first : first + together]
                groups.append(Group(part, len(part) * work, peak_bytes, on_host=math.isinf(width)))
        return groups

    def common(self) -> Common:
        config, notes = self.config, list(self.notes)
        if self.why_no_limit:
            blank = np.full(len(config.samples), np.nan)
            arrays: NamedArrays = {"theory_error": (("samples",), blank)}
            wording = "There is no kernel regression or theory at infinite width: {reason}."
            notes.append(note("no_limit", wording, reason=self.why_no_limit))
        else:
            plan = self._plan(1, math.inf)
            arrays, doubts = theory_at_infinite_width(config, plan, self.population)
            notes = doubts + notes
        if config.widths and config.model.scaling.learns_features:
            wording = "muP networks are not lazy, so the theory does not describe them."
            notes.append(warning("not_lazy", wording))
        elif config.widths and (reason := why_no_forecast(self._plan(1, config.widths[0]))):
            wording = "There is no theory at the networks' own widths: {reason}."
            notes.append(note("no_theory", wording, reason=reason))
        if not self.population.is_sphere:
            arrays["input_dim"] = (), np.array(self.population.curve_sizes(1).dim)
        return Common(arrays, notes)

    def _theory_at(self, width: int, samples: int) -> dict[str, Any]:
        """The predicted test error at convergence for this width, and whether it is simulated."""
        if (forecaster := self.forecasters.get(width)) is None:
            forecaster = forecaster_for(plan := self._plan(1, width))(plan, self.population)
            self.forecasters = {width: forecaster}  # one Gram matrix: cells come width by width
        forecast = forecaster.predict(samples, np.array([math.inf]))
        error, is_simulated = forecast.test_error.item(), forecast.routes.item() == "kernel"
        return {"width_theory_error": error, "width_theory_simulated": is_simulated}

    def _regress(self, setup: Setup, trial: int) -> tuple[ConvergedFit, bool]:
        """Kernel regression, f₀ + kᵀ(K + ridge)⁻¹(y - f₀), with f₀ drawn from the NNGP.

        K is the analytic NTK of the training inputs, k that between them and a new input, and y
        the labels. f₀ is zero for centred networks and under muP.

        Returns:
            The fit, in the form of a finished training; and whether K was ill-conditioned.
        """
        task, samples, limit = setup.task, setup.examples, setup.network.limit
        assert limit is not None
        points = setup.shaped(task.points)
        rows = limit.matrix(points, inputs.first(points, samples))
        f0 = np.zeros((len(rows), setup.sizes.outputs))
        if scale := initial_scale(setup):
            rng = random_stream(self.config.base_seed, INITIAL_FUNCTION, samples, trial)
            f0 = scale * gaussian_function(limit.matrix(points, kind="nngp"), f0.shape[1], rng)
        fit = regress(rows[:samples], task.y - f0[:samples], rows, setup.ridge)
        f = f0 + fit.prediction
        as_trained = ConvergedFit(
            prediction=f[samples:],
            train_loss=squared_error(f[:samples], task.y),
            steps=0,
            converged=True,
            diverged=False,
        )
        return as_trained, fit.condition > ILL_CONDITIONED

    def _cell(self, width: float, samples: int, trial: int, saver: StateSaver) -> NamedArrays:
        """Train or regress on one trial's examples, and return the variables to store."""
        # `unit` is what this trial's labels were divided by, to standardize them.
        config, (task, unit) = self.config, self.draw(samples, trial)
        setup, values = Setup.from_plan(self._plan(samples, width), task), dict[str, Any]()
        if math.isinf(width):
            end, is_ill_conditioned = self._regress(setup, trial)
        else:
            seed, is_ill_conditioned = (config.base_seed, setup.width, samples, trial), False
            end = train_to_convergence(setup, seed, config.tolerance, saver)
            changes = np.where(end.diverged, np.nan, [end.kernel_drift, end.linearization_error])
            values["kernel_drift"], values["linearization_error"] = changes
            if trial == 0 and not why_no_forecast(setup):
                values |= self._theory_at(setup.width, samples)
        f = np.where(end.diverged, np.nan, end.prediction)
        to_common_unit = (unit / self.facts.unit) ** 2
        values |= {
            "test_error": to_common_unit * squared_error(f, task.y_test),
            "train_loss": np.nan if end.diverged else to_common_unit * end.train_loss,
            "steps_taken": end.steps,
            "converged": end.converged and not end.diverged,
            "diverged": end.diverged,
            "ill_conditioned": is_ill_conditioned,
        }
        if task.classes:
            values["test_accuracy"] = np.nan if end.diverged else accuracy(f, task.y_test)
        arrays: NamedArrays = {name: ((), np.array(value)) for name, value in values.items()}
        if self.population.is_sphere:
            last_degree = last_measured_degree(config)
            power = sphere.power_by_degree(task.x_test, (f - task.y_test)[:, 0], last_degree)
            arrays["error_in_degree"] = ("degree",), power
            arrays["degree"] = ("degree",), np.arange(last_degree + 1)
        return arrays

    def compute(self, cells: list[Cell], saver: StateSaver) -> list[NamedArrays]:
        self.loader.check_unchanged()
        results = [self._cell(c["width"], int(c["samples"]), int(c["trial"]), saver) for c in cells]
        if math.isinf(cells[0]["width"]):
            saver.advance(1.0)  # regression has reported no progress on its way
        return results
