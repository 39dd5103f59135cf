"""A sweep over the width or the output scale, at each setting of a grid.

The grid maps config keys to lists of values, and a setting is one combination of those values. The
output scale is α in the model α (f(w) - f(w₀)).

A cell, the unit that is computed and stored, is one network and its twins: the linear models that
train beside it, such as its linearization at w₀. Its random numbers depend only on (base_seed,
width, seed). The theory's forecast is the test error that is predicted for that linearization.

A `Plan` is one network's model, width, training settings and data sizes; a `Setup` adds the data.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab._util.notes import Note, Setting, note, places_words, setting_words
from ntklab.autodiff.blocks import even_block
from ntklab.config import Data, SweepConfig, Training, grid
from ntklab.config.variables import NamedArrays
from ntklab.data.population import Population
from ntklab.data.sources import GivenData, for_fine_tuning, population_of
from ntklab.data.task import Task
from ntklab.execution import memory
from ntklab.execution.devices import Hardware
from ntklab.execution.group import Group
from ntklab.prediction.twin.sweep_theory import SweepTheory
from ntklab.store.code_record import CodeRecord
from ntklab.store.folder import Cell, CellAxes
from ntklab.store.resume import RunInputs
from ntklab.studies.study import Common, Study, data_form
from ntklab.training.history import history
from ntklab.training.plan import Plan
from ntklab.training.probes import probes_of
from ntklab.training.routine import SavedState, StateSaver, train_seeds
from ntklab.training.setup import Setup
from ntklab.training.setup_notes import setup_notes

CELL_OVERHEAD = 2e10  # compiling and probing a cell take as long as so many operations
# On an accelerator, seeds train together while their joint step stays under so many operations. A
# smaller step than that cannot keep it busy.
JOINT_STEP_FLOPS = 2e10
MOST_TOGETHER = 64  # the most seeds that train together


@dataclass
class SweepData:
    """The task of one [data] section and base seed, which several settings of a grid may share.

    Attributes:
        population: What the task was drawn from.
        task: The examples that the cells train and test on; under `data.resample`, those of seed 0.
        theory: Predicts the cells' errors.
        limits: A cache of the infinite-width kernel on the task, which the cells' setups share.
    """

    population: Population
    task: Task
    theory: SweepTheory
    limits: dict[Any, Any] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Workers compute the kernel again, rather than each get a copy through the disk."""
        return vars(self) | {"limits": {}}


class PlainSweep(NamedTuple):
    """The sweep at one setting of the grid."""

    config: SweepConfig
    data: SweepData

    def setup(self, width: int, scale: float | None = None, seed: int = 0) -> Setup:
        """The setup of the cell of this width and seed, and output scale if scales are swept."""
        config, data = self
        training = replace(config.training, output_scale=scale or config.training.output_scale)
        task, limits = data.task, data.limits
        if config.data.resample and seed:
            task, limits = data.population.sweep_task(seed), {}
        devices = config.devices_per_cell
        return Setup.of(config.model, task, training, width, devices=devices, limits=limits)

    def what_checks_see(self) -> Any:
        """A key that is equal only for settings that pass or fail `Setup.check` alike."""
        # Of these three, the key keeps only whether each is set, and not its value.
        training, rates = self.config.training, ("learning_rate", "relative_rate", "weight_decay")
        are_set: dict[str, Any] = {key: getattr(training, key) and 1.0 for key in rates}
        training = replace(training, momentum=0, output_scale=1, **are_set)
        return self.config.model, id(self.data), training


class Sweep(Study):
    """A sweep's config, with the data and the code of each setting of its grid.

    Attributes:
        is_fine_tuning: Whether the model is pretrained.
        grid: The grid's axes.
        data: Each task, keyed by the text of the grid coordinates that affect the data.
        plains: The sweep at each single setting of the grid, by the setting's coordinates.
        costs: A cell's operations, and the peak bytes of 1, 2, … seeds that train together; by
            those coordinates followed by the width.
    """

    def __init__(self, config: SweepConfig, given: GivenData | None, hardware: Hardware) -> None:
        self.config, self.hardware, self.grid = config, hardware, grid.axes_of(config)
        grid.check_axes(config, has_given_data=given is not None)
        self.loader, self.is_fine_tuning = references.Loader(), False
        self.plains: dict[tuple, PlainSweep] = {}
        self.costs: dict[tuple, tuple[float, list[float]]] = {}
        self.data: dict[str, SweepData] = {}
        self.inputs = RunInputs(data_hashes={}, data_forms={}, code=CodeRecord())
        checked, setups, populations = set(), [], dict[Data, Population]()
        configs = [(setting, each.loaded(self.loader)) for setting, each in grid.settings(config)]
        for setting, its_config in configs:
            with grid.refusals_at(setting):
                data = its_config.data
                if data not in populations:  # `_add` puts in each setting's own base seed
                    populations[data] = population_of(data, 0, given)
                plain = self._add(setting, its_config, populations[data])
                by_width = list(map(plain.setup, plain.config.widths))
                if plain.what_checks_see() not in checked:
                    checked.add(plain.what_checks_see())
                    by_width[0].check(by_width[-1].width)
                for setup in by_width:
                    self._check_fits(setup, plain.data.population)  # an odd width can need more
                    self.costs[*setting.values(), setup.width] = self._cost(setup, plain)
                    setups.append((setting_words(setting), setup))
        self.inputs = self.inputs._replace(code=CodeRecord.of(setups))
        where, first_data = next(iter(self.data.items()))
        self.description = first_data.task.description
        if len(self.data) > 1:
            self.description += f" That is at {where}; the grid varies it."

    @property
    def axis(self) -> str:
        """What is swept: "width" or "scale". A fine-tuning has no width, and often one scale."""
        return "scale" if self.config.scales or self.is_fine_tuning else "width"

    @property
    def kind(self) -> str:  # type: ignore[override]
        return "fine-tuning" if self.is_fine_tuning else f"{self.axis} sweep"

    def _check_fits(self, plan: Plan, population: Population) -> None:
        peak_of = partial(memory.sweep_peak, cells=math.prod(map(len, self.axes().values())))
        memory.check_fits(plan, peak_of, population.is_sphere, self.hardware, "data.train")

    def _add(self, setting: Setting, config: SweepConfig, population: Population) -> PlainSweep:
        """Add one setting, if it fits in memory. Settings with the same data share a task."""
        population = replace(population, base_seed=config.base_seed)
        sizes = population.sweep_sizes()
        config.training.check_batch(sizes.train)
        devices = config.devices_per_cell
        widest = Plan(config.model, config.training, config.widths[-1], sizes, devices=devices)
        network = widest.network
        if self.plains and network.is_pretrained != self.is_fine_tuning:
            raise Refusal("some of these models are pretrained, and some not; make two runs")
        if network.is_pretrained:
            self.is_fine_tuning = True
            if "training.output_scale" in self.config.grid:
                raise Refusal(
                    "a pretrained model's output scales go in scales, and not in the grid"
                )
            config, population = for_fine_tuning(config, population)
        self._check_fits(widest, population)  # before the examples are drawn

        of_data = [n for n in setting if not self.grid[n].key.startswith(("model.", "training."))]
        where = setting_words({name: setting[name] for name in of_data})
        if where not in self.data:
            task = population.sweep_task()
            self.data[where] = SweepData(population, task, SweepTheory(population))
            self.inputs.data_hashes[where] = population.fingerprint(task)
            self.inputs.data_forms[where] = data_form(task)
        self.plains[tuple(setting.values())] = plain = PlainSweep(config, self.data[where])
        return plain

    def _cost(self, plan: Plan, plain: PlainSweep) -> tuple[float, list[float]]:
        """Estimate a cell's operations, and the peak bytes of 1, 2, … seeds that train together.

        The length of that list is the most seeds that may train together.
        """
        hardware, is_sphere = self.hardware, plain.data.population.is_sphere
        flops = plan.network.layout.step_flops(plan.batch)
        can_join = hardware.accelerated and not plain.config.data.resample  # they share one task
        together = int(JOINT_STEP_FLOPS // (flops + 1)) if can_join else 1
        counts = range(1, max(min(together, self.config.seeds, MOST_TOGETHER), 1) + 1)
        alone, *more = (memory.sweep_peak(plan, is_sphere, seeds) for seeds in counts)
        # Seeds share a device only within half its memory, or 4 GB if that is not known in advance.
        room = replace(hardware, memory=hardware.memory / 2 if hardware.memory < math.inf else 4e9)
        peaks = [alone, *(peak for peak in more if peak.fits(room))]
        return CELL_OVERHEAD + flops * plan.training.steps, [peak.on(hardware) for peak in peaks]

    def _has_theory(self, plan: Plan) -> bool:
        """Whether the theory's forecast is wanted. A fine-tuning's would repeat its linear twin."""
        return plan.is_compared and not self.is_fine_tuning

    def _place(self, cell: Cell) -> tuple[tuple, int]:
        """A cell's coordinates in the grid, and its width."""
        width = int(cell.get("width", self.config.widths[0]))
        return tuple(cell[name] for name in self.grid), width

    def axes(self) -> CellAxes:
        config, seeds = self.config, range(self.config.seeds)
        sizes = config.scales or [config.training.output_scale]
        sizes = config.widths if self.axis == "width" else sizes
        of_grid = {name: list(axis.values) for name, axis in self.grid.items()}
        return of_grid | {self.axis: list(sizes), "seed": list(seeds)}

    def _with_settings(self, each: Note, settings: list[Setting]) -> Note:
        """A note that holds at these settings, with them in its text unless they are all."""
        if len(settings) == len(self.plains):
            return each
        return replace(each, text=f"At {places_words(settings, self.axes())}: {each.text}")

    def common(self) -> Common:
        """The run's notes, and for each setting the sizes of its data and any bottlenecks.

        `behind_bottlenecks` names the layers at or after a fixed-size one between wide ones.
        """
        settings_by_note, sizes, behind = defaultdict[Note, list[Setting]](list), [], []
        for coordinates, plain in self.plains.items():
            config, population = plain.config, plain.data.population
            setup = plain.setup(config.widths[-1], max(config.scales, default=None))
            notes = [*population.notes, *setup_notes(setup)]
            if self._has_theory(setup) and (reason := plain.data.theory.why_none(setup)):
                notes.append(note("no_theory", "There is no theory line: {reason}.", reason=reason))
            for each in dict.fromkeys(notes):
                settings_by_note[each].append(dict(zip(self.grid, coordinates, strict=True)))
            behind.append("\n".join(setup.network.evaluation.behind_bottlenecks))
            sizes.append((setup.sizes.dim, setup.outputs, setup.examples))
        notes = [self._with_settings(each, settings) for each, settings in settings_by_note.items()]
        shape = [len(axis.values) for axis in self.grid.values()]
        arrays = [*zip(("input_dim", "outputs", "examples"), np.transpose(sizes), strict=True)]
        arrays += [("behind_bottlenecks", np.array(behind))] if any(behind) else []
        return Common({name: (tuple(self.grid), a.reshape(shape)) for name, a in arrays}, notes)

    def groups(self, cells: list[Cell]) -> list[Group]:
        groups = []
        # The cells of a row differ only in their seed.
        for ((setting, width), _), row in groupby(cells, lambda c: (self._place(c), c[self.axis])):
            seeds, (work, peak_bytes) = list(row), self.costs[*setting, width]
            together = even_block(len(seeds), most=len(peak_bytes))
            for first in range(0, len(seeds), together):
                group = seeds[first : first + together]
                groups.append(Group(group, len(group) * work, peak_bytes[len(group) - 1]))
        return groups

    def compute(self, cells: list[Cell], saver: StateSaver) -> list[NamedArrays]:
        self.loader.check_unchanged()
        setting, width = self._place(cells[0])
        config, data = plain = self.plains[setting]
        setup = plain.setup(width, cells[0].get("scale"), int(cells[0]["seed"]))
        if saver.saved and not _is_on_the_way(saver.saved[0], setup.training):
            saver.saved = ()  # so training begins again at step 0
        seeds = [(config.base_seed, width, int(cell["seed"])) for cell in cells]
        outcome = train_seeds(setup, seeds, probes_of(setup.training.probes, self.grid), saver)
        results = [history(setup, record) for record in outcome.records]
        if cells[0]["seed"] == 0 and self._has_theory(setup) and not data.theory.why_none(setup):
            rate = outcome.records[0].constants["learning_rate"]
            del outcome  # to make room for the theory's networks
            results[0] |= data.theory.forecast(setup, float(rate))
        return results


def _is_on_the_way(state: SavedState, training: Training) -> bool:
    """Whether a saved state has just this training's checkpoints so far.

    A state that is left from an abandoned extension to more steps may have other checkpoints.
    """
    due, step = training.checkpoint_steps(), state["step"]
    return bool(step <= due[-1] and np.array_equal(state["steps"], due[due <= step]))
