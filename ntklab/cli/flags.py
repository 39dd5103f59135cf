"""The commands and their flags. Importing this is quick: it loads neither JAX nor matplotlib."""

import re
from dataclasses import dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional, Suppress, UseAppendAction, arg

from ntklab.checks import Refusal
from ntklab.experiments.command import value_of, values_of
from ntklab.experiments.config import (
    SECTIONS,
    CurveConfig,
    SweepConfig,
    keys_of,
    nested,
    read_toml,
    with_values,
)
from ntklab.experiments.paths import names_in

Format = Literal["png", "pdf", "svg"]


@dataclass(frozen=True, kw_only=True)
class Look:
    style: str | None = None
    """Of the plots: paper, slides, dark, or a .mplstyle file."""
    dpi: int | None = None
    """The resolution of PNG files."""


@dataclass(frozen=True, kw_only=True)
class RunFlags(Look):
    out: str | None = None
    """The run folder. A run there gives the defaults, and only new cells are computed."""
    config: Path | None = None
    """A TOML file. Every key is also a flag, and flags override the file."""


@dataclass(frozen=True, kw_only=True)
class Sweep(RunFlags):
    """Train networks across widths, beside their linearization and the infinite-width NTK."""

    dry_run: bool = False
    """List the cells and their memory, and compute nothing."""
    settings: SweepConfig = field(default_factory=SweepConfig)


@dataclass(frozen=True, kw_only=True)
class Curve(RunFlags):
    """Measure the generalization error against the spectral theory."""

    dry_run: bool = False
    """List the cells and their memory, and compute nothing."""
    target_error: float | None = None
    """Also say how many examples the theory needs to reach this error."""
    settings: CurveConfig = field(default_factory=CurveConfig)


@dataclass(frozen=True, kw_only=True)
class Predict(RunFlags):
    """Predict a sweep's errors from the theory, and train nothing."""

    out: str | None = None
    """Where the plot and its numbers go. Omitted: runs/predict."""
    target_error: float | None = None
    """Also say how many examples, how wide and how long this error takes."""
    overwrite: bool = False
    """Replace a prediction.csv or prediction.png that is not ntklab's own, or was edited."""
    settings: SweepConfig = field(default_factory=SweepConfig)


@dataclass(frozen=True)
class Verify(Look):
    """Judge whether a sweep's networks are lazy, and write its report."""

    folder: Positional[Path | None] = None
    """A stored sweep. Omitted: run the default sweep and its muP control."""
    json: bool = False
    """Print the verdict as JSON."""
    tolerance: float | None = None
    """Also give the width at which the gap to the limit falls to this."""
    out: Path = Path("runs/verify")
    """Without a folder: where the two runs go."""


@dataclass(frozen=True)
class Plot(Look):
    """Draw a stored run's plots again, or several runs on one plot."""

    folder: Positional[Path]
    """A stored sweep or learning curve."""
    others: Positional[tuple[Path, ...]] = ()
    """Runs to compare it with. That plot goes into the first folder."""
    format: Format = "png"
    """Of the files."""


@dataclass(frozen=True)
class Figures(Look):
    """Make the figures of the lecture."""

    names: Positional[tuple[str, ...]] = ()
    """Omitted: all of them."""
    out: Path = Path("figures")
    """Where the pictures and their numbers go."""
    quick: bool = False
    """Make rough versions."""
    format: tuple[Format, ...] = ("png",)
    """Of the pictures."""
    redraw: bool = False
    """Draw from the CSV files that are there, and compute nothing."""
    overwrite: bool = False
    """Replace files that are not ntklab's own or were edited, and full figures with rough ones."""
    list: bool = False
    """Name the figures."""
    widths: tuple[int, ...] | None = None
    """In place of a figure's own, if it trains networks."""
    seeds: int | None = None
    """In place of a figure's own number of seeds, trials or draws."""


@dataclass(frozen=True)
class Check:
    """Check that this machine's accelerator agrees with its CPU, and time it."""

    device: Literal["auto", "gpu", "tpu"] = "auto"
    """With gpu or tpu, it is an error if there is none."""


COMMANDS: dict[str, Any] = {
    command.__name__.lower(): command
    for command in (Sweep, Verify, Curve, Predict, Figures, Plot, Check)
}
SOURCE = (
    "mlp, convnet, resnet, or your own as file.py:build. Its keywords are --model.options.NAME."
)
GRID = "KEY=VALUE,VALUE,... adds an axis; it can be repeated."
# The flags whose type on the command line is not the key's own, with their defaults there.
RETYPED: dict[str, dict[str, tuple[Any, Any]]] = {
    "MLP": {"outputs": (Suppress[int], 1), "source": (Annotated[str, arg(help=SOURCE)], "mlp")},
    "Slurm": {"options": (Annotated[Any, Suppress], None)},
    "SweepConfig": {"grid": (Annotated[tuple[str, ...], UseAppendAction, arg(help=GRID)], ())},
    "Training": {
        "optimizer": (str, "sgd"),
        "schedule": (str, "constant"),
        "checkpoints": (tuple[int, ...], (12,)),
        "trainable": (tuple[str, ...] | None, None),
        "probes": (tuple[str, ...], ()),
    },
}


def _unchecked(config: Any) -> Any:
    """A copy of a nested config, in subclasses that check nothing and hold only what flags can.

    Flags are checked only once they are laid over the file, and with the Python API's messages.
    """
    values = {key.name: getattr(config, key.name) for key in fields(config)}
    retyped = dict(RETYPED.get(type(config).__name__, {}))
    for name in (name for name in values if name in (*SECTIONS, "settings")):
        kind = type(section := _unchecked(values[name]))
        retyped[name] = Annotated[kind, arg(name="")] if name == "settings" else kind, section
    subclass = make_dataclass(
        type(config).__name__,
        [(name, kind, field(default=value)) for name, (kind, value) in retyped.items()],
        bases=(type(config),),
        namespace={"__post_init__": lambda self: None, "__doc__": config.__doc__},
        frozen=True,
        eq=False,
        kw_only=True,
    )
    return subclass(**{name: value for name, value in values.items() if name not in retyped})


def _open_options(arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags whose names are the user's own, and the other arguments."""
    options, rest, words = {}, [], iter(arguments)
    for word in words:
        if found := re.fullmatch(r"--((?:model|slurm)\.options\.[^=]+)(?:=(.*))?", word, re.DOTALL):
            if (text := next(words, None) if found[2] is None else found[2]) is None:
                raise Refusal(f"{word} needs a value")
            options[found[1].replace("-", "_")] = value_of(text)
        else:
            rest.append(word)
    return options, rest


def _given(settings: Any, arguments: list[str], keys: list[str]) -> dict[str, Any]:
    """The keys that the command line names, and their values."""
    named = {
        re.sub(r"(^|\.)no_", r"\1", word[2:].partition("=")[0].replace("-", "_"))
        for word in arguments
        if word.startswith("--")
    }
    values = {}
    for key in (key for key in keys if key in named):
        section, _, name = key.rpartition(".")
        values[key] = getattr(getattr(settings, section) if section else settings, name)
    if len(values.get("training.checkpoints", ())) == 1:
        (values["training.checkpoints"],) = values["training.checkpoints"]
    axes = [axis.partition("=") for axis in values.pop("grid", ())]
    for key, _, text in axes:
        if not text or [other for other, *_ in axes].count(key) > 1:
            raise Refusal(f"--grid takes each key once, as KEY=VALUE,VALUE,...; check {key!r}")
        values.setdefault("grid", {})[key.replace("-", "_")] = values_of(text)
    return values


def _stored(out: str | None, default: Any) -> Any:
    """The config of the run in this folder, if it is of the same kind and has anything to keep."""
    if out is None or not Path(out, "run.json").expanduser().is_file():
        return default
    from ntklab.runs.folder import RunFolder

    manifest = (folder := RunFolder(out)).read_manifest()
    is_same = (manifest["kind"] == "curve") == (default.command == "curve")
    return default.from_run(out) if is_same and folder.begun(manifest) else default


def parse(name: str, arguments: list[str]) -> Any:
    """The command's flags, laid over its config file, or else over the run in its folder."""
    kind, prog = COMMANDS[name], f"ntklab {name}"
    if not issubclass(kind, RunFlags):
        return tyro.cli(kind, args=arguments, prog=prog)
    (options, arguments), command = _open_options(arguments), kind()
    default = _unchecked(command)
    flags = tyro.cli(type(default), args=arguments, default=default, prog=prog)
    settings = command.settings
    base = (
        with_values(settings, read_toml(flags.config))
        if flags.config
        else _stored(flags.out, settings)
    )
    values = _given(flags.settings, arguments, keys_of(type(settings))) | options
    settings = with_values(base, nested(values))
    if not flags.config and base != command.settings:
        from ntklab.experiments.resume import check_code_is_named

        check_code_is_named(settings, names_in(values), flags.out)
    return replace(command, **vars(flags) | {"settings": settings})
