"""The configs of a whole run: of a sweep, and of a learning curve.

A run is split into cells, each computed and stored by itself: one width and seed of a sweep, or one
width, number of examples and trial of a curve. A config's keys are its fields, and those of its
`SECTIONS`, as in `training.steps`. `key(default, check)` declares a field with its validator.
"""

import math
import os
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from typing import Any, ClassVar, Self

from ntklab._util import checks, references
from ntklab._util.checks import Refusal, key
from ntklab.config.data import Data
from ntklab.config.descriptions.architecture import Architecture, check_model
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.manifest import config_record, kind_name, manifest_of
from ntklab.config.model import MODEL_KEYS, model_with_keys
from ntklab.config.placement import Placement, Slurm
from ntklab.config.toml import flatten, nested, read_toml
from ntklab.config.training import Training

SECTIONS: dict[str, Any] = {"model": MLP, "data": Data, "training": Training, "slurm": Slurm}
OPEN_TABLES = ("model.options.", "slurm.options.", "grid.")  # the user names the keys in these
MOST_REPEATS, MOST_CELLS, WIDEST = 10_000, 100_000, 10**9
check_width = partial(checks.whole, most=WIDEST)
_check_samples = partial(checks.whole, most=10**7)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Placement):
    """What a sweep and a learning curve have in common.

    A section may be given as a dict, which changes only those keys of its default.

    Attributes:
        name: The title of the plots and the report. Omitted: what was trained.
        base_seed: Seeds the data, the weights and the batches.
    """

    command: ClassVar[str]
    """The command that runs it."""
    kinds: ClassVar[tuple[str, ...]]
    """The kinds of result that have a config of this class."""
    growable: ClassVar[tuple[str, ...]]
    """The keys that may differ when a run is resumed, because they only add cells."""
    can_train_further: ClassVar[bool] = False
    """Whether a stored run can go on for more steps."""
    grid = dict[str, Any]()  # noqa: RUF012
    """Empty, unless a subclass makes it a key, as a sweep does."""

    name: str | None = key(None, checks.text)
    base_seed: int = key(0, checks.seed)
    model: Architecture = field(default_factory=MLP)
    data: Data = field(default_factory=Data)
    training: Training = field(default_factory=Training)

    def __post_init__(self) -> None:
        checks.check_keys(self)
        defaults: dict[str, Any] = {each.name: each.default_factory for each in fields(self)}
        for name, section_class in SECTIONS.items():
            section = getattr(self, name)
            if isinstance(section, dict):
                self.check_key_names({name: section})
                object.__setattr__(self, name, _changed(defaults[name](), section))
            elif name == "model":
                check_model(name, section)
            else:
                checks.instance(name, section, section_class)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a config file. Keys that it leaves out keep their defaults."""
        return cls().with_values(read_toml(path))

    @classmethod
    def from_run(cls, run: Any) -> Self:
        """The config of a stored run, given as its folder or its dataset. No code is imported."""
        manifest, folder = manifest_of(run)
        if kind_name(manifest) not in cls.kinds:
            raise Refusal(f"this run is a {manifest['kind']}, and has no {cls.__name__}")
        return cls().with_values(config_record(manifest, folder))

    @classmethod
    def key_names(cls) -> list[str]:
        """Every key, with those of the sections dotted."""
        names = [each.name for each in fields(cls) if each.name not in SECTIONS]
        for section, section_class in SECTIONS.items():
            inner = MODEL_KEYS if section == "model" else [f.name for f in fields(section_class)]
            names += [f"{section}.{name}" for name in inner]
        return names

    @classmethod
    def check_key_names(cls, values: dict[str, Any]) -> None:
        """Refuse nested `values` that hold a key which this config does not have."""
        known = cls.key_names()
        for name, value in values.items():
            if name in (*SECTIONS, "grid") and not isinstance(value, dict):
                raise Refusal(f"{name} must be a table, written [{name}], not {value!r}")
            if name == "grid" and name not in known:
                raise Refusal("a grid belongs to sweeps; run one learning curve for each value")
        for name in flatten(values):
            if name not in (*known, *SECTIONS) and not name.startswith(OPEN_TABLES):
                raise Refusal(f"unknown config key {name}; {checks.did_you_mean(name, known)}")

    def with_values(self, values: dict[str, Any]) -> Self:
        """A copy with the nested `values` put in. A section keeps the keys that they leave out."""
        self.check_key_names(values)
        sections = {n: _changed(getattr(self, n), v) for n, v in values.items() if n in SECTIONS}
        return replace(self, **values | sections)

    def loaded(self, loader: references.Loader) -> Self:
        """A copy in which the user's code is loaded, and not only named."""
        return replace(self, model=self.model.loaded(loader), training=self.training.loaded(loader))

    def record(self) -> dict[str, Any]:
        """The keys that decide the results, nested as in a config file. Code stands by its name."""
        left_out = ["name", *(each.name for each in fields(Placement))]
        record = {name: value for name, value in vars(self).items() if name not in left_out}
        training = self.training.record()
        # Write out the optimizer's default decay, unless a ridge or another optimizer replaces it.
        is_replaced = record.get("ridge") or "training.optimizer" in self.grid
        if self.training.decoupled_decay and not is_replaced:
            training["weight_decay"] = self.training.decay
        sections = {"model": self.model.record(), "data": asdict(self.data), "training": training}
        return record | sections


def _changed(section: Any, values: dict[str, Any]) -> Any:
    """A section of a config, with these keys changed."""
    if isinstance(section, Architecture):
        return model_with_keys(section, values)
    if isinstance(values.get("options"), dict):
        values = values | {"options": section.options | values["options"]}
    return replace(section, **values)


def _check_cell_count(*counts: int) -> None:
    if math.prod(counts) > MOST_CELLS:
        raise Refusal(
            f"this run has {math.prod(counts):,} cells ({' × '.join(map(str, counts))}), and "
            f"ntklab's limit is {MOST_CELLS:,}; use fewer values, or several runs"
        )


def _check_grid(name: str, value: Any) -> dict[str, list]:
    """Return a grid as a list of values for each dotted key. `config.grid` checks those values."""
    grid = {}
    for axis, values in flatten(checks.table(name, value)).items():
        if axis != "base_seed" and not axis.startswith(("model.", "data.", "training.")):
            known = [k for k in RunConfig.key_names() if not k.startswith("slurm.")]
            close = [f"did you mean {k}?" for k in known if k.endswith(f".{axis}")]
            hint = close[0] if close else "widths, scales and seeds are axes already"
            raise Refusal(f"a grid takes the keys of model, data and training, not {axis}; {hint}")
        grid[axis] = list(checks.each(lambda _, entry: entry)(f"grid.{axis}", values))
    return grid


@dataclass(frozen=True, kw_only=True)
class SweepConfig(RunConfig):
    """Networks of several widths, or of several output scales, each from several seeds.

    Attributes:
        widths: The widths of the hidden layers. Omitted: 32 to 1024, or fewer for convnet and
            resnet.
        seeds: Networks at each width.
        scales: Sweep these output scales instead, at a single width.
        grid: Further axes: for any key of model, data or training, or base_seed, a list of its
            values.

    >>> SweepConfig(grid={"model.depth": [1, 2]}, training={"steps": 50}).training.steps
    50
    """

    command, kinds = "sweep", ("sweep", "fine-tuning", "prediction", "extrapolation")
    growable = ("widths", "scales", "seeds", "grid")
    can_train_further = True

    widths: tuple[int, ...] = key(None, checks.axis(check_width))
    seeds: int = key(8, checks.whole, most=MOST_REPEATS)
    scales: tuple[float, ...] = key((), checks.axis(checks.positive, least=0))
    grid: dict[str, Any] = key(dict, _check_grid)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.widths is None:
            object.__setattr__(self, "widths", self.model.traits.default_widths)
        sizes = self.scales or self.widths
        _check_cell_count(*map(len, self.grid.values()), len(sizes), self.seeds)
        self.check_key_names(nested(dict.fromkeys(self.grid)))

    def with_values(self, values: dict[str, Any]) -> Self:
        """As for any config. A grid keeps its other axes, and default widths follow the model."""
        if isinstance(values.get("grid"), dict):
            values = values | {"grid": self.grid | flatten(values["grid"])}
        if "model" in values and self.widths == self.model.traits.default_widths:
            values = {"widths": None} | values
        return super().with_values(values)


@dataclass(frozen=True, kw_only=True)
class CurveConfig(RunConfig):
    """The error against the number of examples: theory, kernel regression and networks.

    Attributes:
        samples: The sizes of the training set.
        trials: Training sets of each size.
        widths: The widths of the trained networks. With none, only kernel regression is run.
        ridge: The absolute ridge. Networks get the matching penalty on the distance from their
            initial weights.
        tolerance: A network has converged when its training loss is this share of its first.

    Its sections have defaults of their own, which a dict keeps and a `Training` replaces:

    >>> CurveConfig(training={"steps": 500}).training.momentum
    0.9
    """

    command, kinds = "curve", ("curve",)
    growable = ("samples", "widths", "trials")

    samples: tuple[int, ...] = key((10, 20, 40, 80, 160, 320), checks.axis(_check_samples))
    trials: int = key(10, checks.whole, most=MOST_REPEATS)
    widths: tuple[int, ...] = key((1024,), checks.axis(check_width, least=0))
    ridge: float = key(0.0, checks.non_negative)
    tolerance: float = key(1e-6, checks.positive)
    model: Architecture = field(default_factory=lambda: MLP(depth=1))
    data: Data = field(default_factory=lambda: Data(dim=10))
    # Momentum converges far sooner. Without a warm-up, its first swings throw a narrow or a deep
    # network out of the lazy regime, and can double its error.
    training: Training = field(
        default_factory=lambda: Training(steps=20_000, momentum=0.9, schedule="warmup")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_cell_count(len(self.widths) + 1, len(self.samples), self.trials)
