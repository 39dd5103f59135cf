"""The commands and their flags. Importing this is quick: it loads neither JAX nor matplotlib."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional

from ntklab.experiments.config import CurveConfig, SweepConfig, with_values

Format = Literal["png", "pdf", "svg"]
INLINE = tyro.conf.arg(name="")


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    out: str | None = None
    """The run folder. If it holds a run with this config, only the missing cells are computed."""
    config: Path | None = None
    """A TOML file. Every key is also a flag, and flags override the file."""
    dry_run: bool = False
    """List the cells and their memory, and compute nothing."""


@dataclass(frozen=True, kw_only=True)
class Sweep(RunFlags):
    """Train networks across widths, beside their linearization and the infinite-width NTK."""

    settings: SweepConfig = field(default_factory=SweepConfig)


@dataclass(frozen=True, kw_only=True)
class Curve(RunFlags):
    """Measure the generalization error against the spectral theory."""

    target_error: float | None = None
    """Also say how many examples the theory needs to reach this error."""
    settings: CurveConfig = field(default_factory=CurveConfig)


@dataclass(frozen=True)
class Verify:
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
class Plot:
    """Draw a stored run's plots again."""

    folder: Positional[Path]
    """A stored sweep or learning curve."""
    format: Format = "png"
    """Of the files."""


@dataclass(frozen=True)
class Figures:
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
    list: bool = False
    """Name the figures."""


@dataclass(frozen=True)
class Check:
    """Check that this machine's accelerator agrees with its CPU on a small sweep."""

    device: Literal["auto", "gpu", "tpu"] = "auto"
    """With gpu or tpu, it is an error if there is none."""


COMMANDS: dict[str, Any] = {
    command.__name__.lower(): command for command in (Sweep, Verify, Curve, Figures, Plot, Check)
}


def _unchecked(config: Any) -> Any:
    """A copy of a nested config, in subclasses that check nothing and have no `outputs` flag.

    Flags are checked only once they are laid over the file, and with the Python API's messages.
    """
    values = {key.name: getattr(config, key.name) for key in fields(config)}
    sections = {name: _unchecked(value) for name, value in values.items() if is_dataclass(value)}
    retyped: list[Any] = [
        (name, Annotated[type(value), INLINE] if name == "settings" else type(value), value)
        for name, value in sections.items()
    ]
    retyped += [("outputs", tyro.conf.Suppress[int], field(default=1))] * ("outputs" in values)
    subclass = make_dataclass(
        type(config).__name__,
        retyped,
        bases=(type(config),),
        namespace={"__post_init__": lambda self: None, "__doc__": config.__doc__},
        frozen=True,
        kw_only=True,
    )
    return subclass(**values | sections)


def parse(name: str, arguments: list[str]) -> Any:
    """The command's flags, laid over its config file if it has one."""
    kind, prog = COMMANDS[name], f"ntklab {name}"
    if not issubclass(kind, RunFlags):
        return tyro.cli(kind, args=arguments, prog=prog)

    def over(settings: Any) -> Any:
        default = _unchecked(kind(settings=settings))
        return tyro.cli(type(default), args=arguments, default=default, prog=prog)

    settings = kind().settings
    flags = over(settings)
    if flags.config is not None:
        flags = over(settings.from_toml(flags.config))
    values = asdict(flags.settings)
    del values["model"]["outputs"]
    return kind(**vars(flags) | {"settings": with_values(settings, values)})
