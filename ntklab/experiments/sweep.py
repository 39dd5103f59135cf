"""A sweep over the width or the output scale, at each setting of a grid.

A cell is one network and its twins. Its random numbers depend only on (base_seed, width, seed).
"""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import jax
import numpy as np

from ntklab import references
from ntklab.checks import Refusal
from ntklab.data import sources
from ntklab.data.examples import Examples
from ntklab.data.options import Data
from ntklab.data.population import Population, population_of
from ntklab.data.task import Task
from ntklab.experiments import grid, memory, sweep_theory
from ntklab.experiments.code_record import CodeRecord
from ntklab.experiments.config import Config, RunConfig, SweepConfig
from ntklab.experiments.driver import Common
from ntklab.runs.devices import Hardware
from ntklab.runs.folder import Axes, Cell
from ntklab.runs.group import Group
from ntklab.training import advice
from ntklab.training.history import history
from ntklab.training.probes import probes_of
from ntklab.training.routine import Keeper, Outcome, train_seeds
from ntklab.training.setup import Setup, numerics
from ntklab.variables import Table

CELL_OVERHEAD = 2e10  # compiling and probing, as the operations that take as long
# Seeds train together while their joint step stays under so many operations. A smaller step than
# that cannot keep an accelerator busy.
JOINT_STEP_FLOPS = 2e10


def sizes_of(
    config: RunConfig, examples: Examples | None, train: int, test: int, width: int
) -> memory.Sizes:
    """The sizes of a cell on these examples, or on the sphere."""
    if examples is None:
        return memory.Sizes(config.data.dim, train, test, width, config.training.steps)
    (dim, outputs), image = (examples.x.shape[1], examples.y.shape[1]), examples.image
    return memory.Sizes(
        dim, train, test, width, config.training.steps, outputs, image and image.shape
    )


def hash_of(examples: Examples) -> str:
    """Of all the rows that were read, and of what decides how they are split: where the user's own
    test set begins, or how many rows are repeats."""
    split = (
        [examples.own_test] if examples.own_test else [0, examples.repeats] * bool(examples.repeats)
    )
    return sources.fingerprint(examples.x, examples.y, *map(np.array, split))


def form_of(task: Task) -> str:
    """What the same numbers are taken for."""
    labels = f"{len(task.classes)} classes" if task.classes else "a regression target"
    return labels + (f", and images of {task.image.shape}" if task.image else "")


def with_code(config: Config, loader: references.Loader) -> Config:
    """The config with the user's code loaded."""
    return replace(
        config, model=config.model.loaded(loader), training=config.training.loaded(loader)
    )


@dataclass
class Drawn:
    """The examples of one data section and base seed."""

    population: Population
    task: Task
    notes: list[str]
    hash: str
    limits: dict[Any, Any] = field(default_factory=dict)
    theories: dict[Any, Table] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """Workers compute the kernel again, rather than each get a copy through the disk."""
        return vars(self) | {"limits": {}}


@dataclass
class Plain:
    """The sweep at one setting of the grid."""

    config: SweepConfig
    drawn: Drawn
    sizes: memory.Sizes

    def setup(self, width: int, scale: float | None = None) -> Setup:
        config = self.config
        training = replace(config.training, output_scale=scale or config.training.output_scale)
        shared = {"devices": config.devices_per_cell, "limits": self.drawn.limits}
        return Setup(config.model, self.drawn.task, training, width, **shared)  # type: ignore[arg-type]

    @property
    def kind(self) -> Any:
        """Settings of one kind differ only in numbers that no check depends on."""
        own, config = self.config.training, self.config
        rates: dict[str, Any] = {
            key: getattr(own, key) and 1.0
            for key in ("learning_rate", "relative_rate", "weight_decay")
        }
        return config.model, id(self.drawn), replace(own, momentum=0, output_scale=1, **rates)


class Sweep:
    """A sweep's config, with its data."""

    preamble = ""

    def __init__(
        self, config: SweepConfig, given: sources.Given | None, hardware: Hardware
    ) -> None:
        if config.scales and len(config.widths) > 1:
            raise Refusal("scales are swept at a single width; give widths one value, such as 128")
        if config.scales and (
            config.training.output_scale != 1 or "training.output_scale" in config.grid
        ):
            raise Refusal("scales replaces training.output_scale; remove one of them")
        if given is not None and "data.source" in config.grid:
            raise Refusal("the data are passed from Python, so a grid cannot vary data.source")
        self.config, self.hardware = config, hardware
        self.axis = "scale" if config.scales else "width"
        self.kind, self.grid = f"{self.axis} sweep", grid.axes_of(config)
        grid.check_names(config)
        self.loader = references.Loader()
        configs = [(at, with_code(each, self.loader)) for at, each in grid.settings(config)]
        self.plains: dict[tuple, Plain] = {}
        self.data_hashes: dict[str, str] = {}
        self.data_forms: dict[str, str] = {}
        self.costs: dict[tuple, tuple[float, list[float]]] = {}
        read: dict[Data, Examples | None] = {}
        drawn: dict[tuple[Data, int], Drawn] = {}
        checked = set()
        for setting, each in configs:
            try:
                if each.data not in read:
                    read[each.data] = sources.read_examples(each.data, given)
                examples, key = read[each.data], (each.data, each.base_seed)
                sizes = sizes_of(
                    each, examples, *sources.sizes(each.data, examples), max(each.widths)
                )
                each.training.batch(sizes.train)
                need = partial(
                    memory.sweep_need, each, cells=math.prod(map(len, self.axes().values()))
                )
                memory.check_fits(each, need, sizes, hardware, "data.train")
                drawn[key] = drawn.get(key) or self._draw(each, examples)
                plain = self.plains[tuple(setting.values())] = Plain(each, drawn[key], sizes)
                if plain.kind not in checked:
                    checked.add(plain.kind)
                    plain.setup(each.widths[0]).check(each.widths[-1] if each.widths[1:] else None)
                for width in each.widths:
                    self.costs[*setting.values(), width] = self._cost(plain, width)
            except Refusal as error:
                if not setting:
                    raise
                raise Refusal(f"in the grid, at {grid.words(setting)}: {error}") from None
            on_data = {
                n: v
                for n, v in setting.items()
                if not self.grid[n].key.startswith(("model.", "training."))
            }
            self.data_hashes[grid.words(on_data)] = plain.drawn.hash
            self.data_forms[grid.words(on_data)] = form_of(plain.drawn.task)
        self.code = CodeRecord.of(
            (grid.words(setting), plain.setup(width))
            for (setting, _), plain in zip(configs, self.plains.values(), strict=True)
            for width in config.widths
        )
        self.description = next(iter(drawn.values())).task.description
        if len(drawn) > 1:
            self.description += f" That is at {next(iter(self.data_hashes))}; the grid varies it."

    @staticmethod
    def _draw(config: SweepConfig, examples: Examples | None) -> Drawn:
        population = population_of(config.data, examples, config.base_seed)
        task = population.sweep_task()
        if examples is None:
            # Rounded first, because the points' last bit can depend on the machine.
            return Drawn(population, task, [], sources.fingerprint(task.points.astype(np.float32)))
        return Drawn(population, task, list(examples.notes), hash_of(examples))

    def _cost(self, plain: Plain, width: int) -> tuple[float, list[float]]:
        """One cell's work, and the memory of 1, 2, ... seeds, for as many as may train together."""
        config, hardware, sizes = plain.config, self.hardware, replace(plain.sizes, width=width)
        flops = sizes.network(config).layout.step_flops(config.training.batch(sizes.train))
        most = int(JOINT_STEP_FLOPS // (flops + 1)) if hardware.accelerated else 1
        needs = [
            memory.sweep_need(config, sizes, n + 1)
            for n in range(max(1, min(most, config.seeds, 64)))
        ]
        # Where the device's memory is not known in advance, count on little.
        room = replace(
            hardware, memory=hardware.memory / 2 if math.isfinite(hardware.memory) else 4e9
        )
        fitting = [need.on(hardware) for need in needs if need is needs[0] or need.fits(room)]
        return CELL_OVERHEAD + flops * config.training.steps, fitting

    def _place(self, cell: Cell) -> tuple[tuple, int]:
        return tuple(cell[name] for name in self.grid), int(
            cell.get("width", self.config.widths[0])
        )

    def axes(self) -> Axes:
        config, own = self.config, {name: list(axis.values) for name, axis in self.grid.items()}
        return own | {
            self.axis: list(config.scales or config.widths),
            "seed": list(range(config.seeds)),
        }

    def common(self) -> Common:
        cautions, left_out, columns = [], [], []
        for plain in self.plains.values():
            setup = plain.setup(plain.config.widths[-1], max(plain.config.scales, default=None))
            cautions += plain.drawn.notes + advice.cautions(setup)
            left_out += advice.left_out(setup) + sweep_theory.left_out(
                setup, plain.drawn.population
            )
            columns.append((plain.sizes.dim, plain.sizes.outputs, plain.sizes.train))
        shape = [len(axis.values) for axis in self.grid.values()]
        arrays = np.transpose(columns).reshape(3, *shape)
        table = {
            name: (tuple(self.grid), a)
            for name, a in zip(("input_dim", "outputs", "examples"), arrays, strict=True)
        }
        counts = Counter(left_out).items()
        said = [
            note + " (At some of the grid's settings.)" * (n < len(self.plains))
            for note, n in counts
        ]
        return Common(table, list(dict.fromkeys(cautions)), said)

    def groups(self, cells: list[Cell]) -> list[Group]:
        groups = []
        for ((setting, width), _), row in groupby(cells, lambda c: (self._place(c), c[self.axis])):
            seeds, (work, memories) = list(row), self.costs[*setting, width]
            together = math.ceil(len(seeds) / math.ceil(len(seeds) / len(memories)))  # even groups
            for first in range(0, len(seeds), together):
                group = seeds[first : first + together]
                groups.append(Group(group, len(group) * work, memories[len(group) - 1]))
        return groups

    def compute(self, cells: list[Cell], keeper: Keeper) -> list[Table]:
        self.loader.check_unchanged()
        setting, width = self._place(cells[0])
        plain = self.plains[setting]
        config, setup = plain.config, plain.setup(width, cells[0].get("scale"))
        seeds = [(config.base_seed, width, int(cell["seed"])) for cell in cells]
        due = config.training.checkpoint_steps()
        for state in keeper.saved[:1]:  # it may be from a longer run that was undone
            if state["step"] > due[-1] or not np.array_equal(
                state["steps"], due[due <= state["step"]]
            ):
                keeper.saved = ()
        outcome = train_seeds(setup, seeds, probes_of(config.training.probes, self.grid), keeper)
        outcome.descent.end()  # before the theory measures at w₀
        tables = [history(setup, record) for record in outcome.records]
        if cells[0]["seed"] == 0 and not sweep_theory.left_out(setup, plain.drawn.population):
            tables[0] |= self._theory(plain.drawn, outcome)
        return tables

    @staticmethod
    def _theory(drawn: Drawn, outcome: Outcome) -> Table:
        descent, setup = outcome.descent, outcome.descent.setup
        training = setup.training
        # A centred network's theory is the same at any α.
        key = (
            setup.model,
            setup.width,
            replace(training, output_scale=1) if training.center else training,
        )
        if key not in drawn.theories:
            start = descent.start
            if len(descent.seeds) > 1:
                with numerics(training):
                    start = jax.tree.map(lambda leaf: leaf[:1], start)
            step, steps = float(descent.step_sizes[0]), outcome.records[0].steps
            drawn.theories[key] = sweep_theory.of_cell(setup, drawn.population, start, step, steps)
        return drawn.theories[key]
