"""The configs of a sweep and of a learning curve, and their form as nested tables."""

import difflib
import json
import math
import os
import tomllib
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from ntklab import checks, references
from ntklab.checks import Refusal
from ntklab.data.options import Data
from ntklab.experiments import paths
from ntklab.model.custom import SHAPE_KEYS, AnyModel, Model, with_keys
from ntklab.model.mlp import MLP
from ntklab.runs.options import Placement, Slurm
from ntklab.training.options import Training

PLACEMENT_KEYS = tuple(key.name for key in fields(Placement))
SECTIONS: dict[str, Any] = {
    "model": (MLP, Model),
    "data": (Data,),
    "training": (Training,),
    "slurm": (Slurm,),
}
OPEN_TABLES = ("model.options", "slurm.options", "grid")  # whose keys are the user's own
MOST_REPEATS, MOST_CELLS, WIDEST = 10_000, 100_000, 10**9
_repeats, _width = partial(checks.whole, most=MOST_REPEATS), partial(checks.whole, most=WIDEST)


@dataclass(frozen=True, kw_only=True)
class RunConfig(Placement):
    """What a sweep and a learning curve have in common.

    A section may be given as a dict, which changes only those keys of its default.
    """

    command: ClassVar[str]
    growable: ClassVar[tuple[str, ...]]
    """The keys that may differ when a run is resumed: they only add cells."""

    name: str | None = None
    """The title of the plots and the report. Omitted: what was trained."""
    base_seed: int = 0
    """Seeds the data, the weights and the batches."""
    model: AnyModel = field(default_factory=MLP)
    data: Data = field(default_factory=Data)
    training: Training = field(default_factory=Training)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_fields(self, "", name=checks.optional(checks.text), base_seed=checks.seed)
        for key in (key for key in fields(self) if key.name in SECTIONS):
            if isinstance(section := getattr(self, key.name), dict):
                _check_keys(type(self), {key.name: section})
                section = _changed(key.default_factory(), section)  # type: ignore[misc, operator]
            object.__setattr__(
                self, key.name, checks.instance(key.name, section, *SECTIONS[key.name])
            )

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a config file. Keys that it leaves out keep their defaults."""
        return with_values(cls(), read_toml(path))

    @classmethod
    def from_run(cls, run: Any) -> Self:
        """The config of a stored run, given as its folder or its dataset. No code is imported."""
        from ntklab.runs.folder import RunFolder

        if hasattr(run, "attrs"):
            stored = {**run.attrs, "config": json.loads(run.attrs["config"])}
            folder = Path(run.encoding["source"]).parent if "source" in run.encoding else None
        else:
            stored, folder = RunFolder(run).read_manifest(), RunFolder(run).path
        if (stored["kind"] == "curve") != (cls.command == "curve"):
            raise Refusal(f"this run is a {stored['kind']}, and has no {cls.__name__}")
        return with_values(cls(), paths.config_in(stored, folder))


Config = TypeVar("Config", bound=RunConfig)


def _check_cells(*counts: int) -> None:
    if math.prod(counts) > MOST_CELLS:
        raise Refusal(
            f"this run has {math.prod(counts):,} cells ({' × '.join(map(str, counts))}), and "
            f"ntklab's limit is {MOST_CELLS:,}; use fewer values, or several runs"
        )


@dataclass(frozen=True, kw_only=True)
class SweepConfig(RunConfig):
    """Networks of several widths, or of several output scales, each from several seeds.

    >>> SweepConfig(grid={"model.depth": [1, 2]}, training={"steps": 50}).training.steps
    50
    """

    command = "sweep"
    growable = ("widths", "scales", "seeds", "grid")

    widths: tuple[int, ...] = None  # type: ignore[assignment]
    """The widths of the hidden layers. Omitted: 32 to 1024, or fewer for convnet and resnet."""
    seeds: int = 8
    """Networks at each width."""
    scales: tuple[float, ...] = ()
    """Sweep these output scales instead, at a single width."""
    grid: dict[str, Any] = field(default_factory=dict, hash=False)
    """Further axes: for any key of model, data or training, or base_seed, a list of its values."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.widths is None:
            object.__setattr__(self, "widths", self.model.default_widths)
        scales = checks.axis(checks.positive, least=0)
        checks.check_fields(
            self, "", widths=checks.axis(_width), seeds=_repeats, scales=scales, grid=_grid
        )
        _check_cells(*map(len, self.grid.values()), len(self.scales or self.widths), self.seeds)
        _check_keys(SweepConfig, nested(dict.fromkeys(self.grid)))


def _grid(name: str, value: Any) -> dict[str, list]:
    grid = {}
    for key, values in flatten(checks.table(name, value)).items():
        if key != "base_seed" and not key.startswith(("model.", "data.", "training.")):
            known = [k for k in keys_of(SweepConfig) if k.endswith(f".{key}") and "slurm" not in k]
            hint = (
                f"did you mean {known[0]}?"
                if known
                else "widths, scales and seeds are axes already"
            )
            raise Refusal(f"a grid takes the keys of model, data and training, not {key}; {hint}")
        grid[key] = list(checks.each(lambda _, one: one)(f"grid.{key}", values))
    return grid


@dataclass(frozen=True, kw_only=True)
class CurveConfig(RunConfig):
    """The error against the number of examples: theory, kernel regression and networks.

    Its sections have defaults of their own, which a dict keeps and a `Training` replaces:

    >>> CurveConfig(training={"steps": 500}).training.momentum
    0.95
    """

    command = "curve"
    growable = ("samples", "widths", "trials")

    samples: tuple[int, ...] = (10, 20, 40, 80, 160, 320)
    """The sizes of the training set."""
    trials: int = 10
    """Training sets of each size."""
    widths: tuple[int, ...] = (1024,)
    """The widths of the trained networks. With none, only kernel regression is run."""
    ridge: float = 0.0
    """Absolute. Networks get the matching penalty on the distance from their initial weights."""
    tolerance: float = 1e-6
    """A network has converged when its training loss is this share of its first."""
    model: AnyModel = field(default_factory=lambda: MLP(depth=1))
    data: Data = field(default_factory=lambda: Data(dim=10))
    training: Training = field(default_factory=lambda: Training(steps=10_000, momentum=0.95))

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.check_fields(
            self,
            "",
            samples=checks.axis(partial(checks.whole, most=10**7)),
            trials=_repeats,
            widths=checks.axis(_width, least=0),
            ridge=checks.non_negative,
            tolerance=checks.positive,
        )
        _check_cells(len(self.widths) + 1, len(self.samples), self.trials)


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The nested tables of a config file."""
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise Refusal(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{path} is not valid TOML: {error}") from None


def flatten(values: dict[str, Any]) -> dict[str, Any]:
    """{"model": {"depth": 2}} as {"model.depth": 2}, with lists for tuples, as JSON has them."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict) and value:
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat[key] = list(value) if isinstance(value, tuple) else value
    return flat


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `flatten`."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        place = values
        for table in tables:
            if not isinstance(place := place.setdefault(table, {}), dict):
                raise Refusal(f"{key} is a part of another key that is set; keep one")
        place[name] = value
    return values


def keys_of(kind: type[RunConfig]) -> list[str]:
    """Every key of such a config."""
    inner = {name: [key.name for key in fields(kinds[0])] for name, kinds in SECTIONS.items()}
    inner["model"] = ["source", *SHAPE_KEYS, "options"]
    own = [key.name for key in fields(kind) if key.name not in SECTIONS]
    return own + [f"{section}.{key}" for section, keys in inner.items() for key in keys]


def _check_keys(kind: type[RunConfig], values: dict[str, Any]) -> None:
    known = keys_of(kind)
    for key, value in values.items():
        if key in (*SECTIONS, "grid") and not isinstance(value, dict):
            raise Refusal(f"{key} must be a table, written [{key}], not {value!r}")
        if key == "grid" and key not in known:
            raise Refusal("a grid belongs to sweeps; run one learning curve for each value")
    for key in flatten(values):
        if key not in (*known, *SECTIONS) and not key.startswith(
            tuple(f"{t}." for t in OPEN_TABLES)
        ):
            same_name = [k for k in known if k.rpartition(".")[2] == key.rpartition(".")[2]]
            close = same_name or difflib.get_close_matches(key, known, 1, cutoff=0.7)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise Refusal(f"unknown config key {key}; {hint}")


def _changed(section: Any, values: dict[str, Any]) -> Any:
    if isinstance(section, MLP | Model):
        return with_keys(section, values)
    if isinstance(values.get("options"), dict):
        values = values | {"options": section.options | values["options"]}
    return replace(section, **values)


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """`config` with the nested `values` put in. An unknown key is refused."""
    _check_keys(type(config), values)
    merged = {k: _changed(getattr(config, k), v) if k in SECTIONS else v for k, v in values.items()}
    if isinstance(config, SweepConfig):
        if "grid" in values:
            merged["grid"] = config.grid | flatten(values["grid"])
        if "model" in values and config.widths == config.model.default_widths:
            merged = {"widths": None} | merged
    return replace(config, **merged)


def to_record(config: RunConfig) -> dict[str, Any]:
    """The keys that decide the results, nested as in a config file. Code stands by its name."""
    record = {k: v for k, v in vars(config).items() if k not in (*PLACEMENT_KEYS, "name")}
    own = config.training
    training = vars(own) | {
        key: references.name_of(getattr(own, key)) for key in ("optimizer", "schedule")
    }
    training["probes"] = list(map(references.name_of, own.probes))
    if (
        own.own_decay
        and not record.get("ridge")
        and "training.optimizer" not in record.get("grid", ())
    ):
        training["weight_decay"] = own.decay
    return record | {
        "model": config.model.record(),
        "data": dict(vars(config.data)),
        "training": training,
    }
