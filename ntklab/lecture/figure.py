"""A figure of the lecture: its settings, a table of numbers, and a picture of that table.

Each setting is a dataclass field, which the command `ntklab figures` changes with `--set`. With
`quick`, a figure is a "rough version": it is computed faster, at smaller sizes, and is so marked.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab._util.checks import Check, Refusal
from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.config.runs import MOST_REPEATS, check_width
from ntklab.plots import style
from ntklab.plots.layout import Ax, figure_of

Parts = Iterator[tuple[pd.DataFrame, float]]
"""A slow figure's table, piece by piece, each with its share of the time."""
SETTINGS = "settings"  # a changed figure's table has this column, with the changes as JSON
ROUGH = {"s": "Rough version", "ha": "right", "va": "bottom", "size": "x-small", "c": style.RED}


def setting(default: Any, check: Check, meaning: str, rough: Any = None) -> Any:
    """Declare a figure's setting. `rough` is its default in a rough version, if that differs."""
    check = checks.optional(check) if default is None else check
    return field(default=default, metadata={"check": check, "meaning": meaning, "rough": rough})


def whole(least: int, most: int) -> Check:
    """Make a check for a whole number in this range."""
    return partial(checks.whole, least=least, most=most)


def number(least: float, most: float) -> Check:
    """Make a check for a number in this range, whose `least` is not negative."""

    def check(name: str, value: Any) -> float:
        if not least <= checks.non_negative(name, value) <= most:
            raise Refusal(f"{name} must be from {least:g} to {most:g}, not {value!r}")
        return float(value)

    return check


def several(check: Check, least: int = 1, most: int = 8) -> Check:
    """Make a check for a list, of which a figure shows from `least` to `most` values."""

    def check_several(name: str, values: Any) -> tuple:
        values = checks.axis(check)(name, values if isinstance(values, Iterable) else [values])
        if not least <= len(values) <= most:
            count = least if least == most else f"from {least} to {most}"
            raise Refusal(f"{name} must hold {count} different values, not {len(values)}")
        return values

    return check_several


# The settings that many figures have. Each takes the default, and any `rough` one.
widths_setting = partial(setting, check=several(check_width, most=20), meaning="The widths m.")
width_setting = partial(setting, check=check_width, meaning="The width m.")
seeds_setting = partial(
    setting, check=whole(1, MOST_REPEATS), meaning="The number of seeds, trials or draws."
)
steps_setting = partial(setting, check=whole(2, 10**6), meaning="The number of training steps.")
dim_setting = partial(setting, check=whole(2, 1000), meaning="The dimension d of the inputs.")
depth_setting = partial(setting, check=whole(1, 20), meaning="The number of hidden layers.")
activation_setting = partial(
    setting, check=partial(checks.choice, options=ACTIVATIONS), meaning="The nonlinearity."
)


def _as_typed(value: Any) -> str:
    """A setting's value as `--set` takes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(_as_typed, value))
    return "null" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)


def settings_words(settings: Mapping[str, Any]) -> list[str]:
    """Each setting as `--set` takes it, such as `depths=2,4`."""
    return [f"{key}={_as_typed(value)}" for key, value in settings.items()]


class PanelGrid(NamedTuple):
    """A figure's panels, its size in inches, and how many columns a legend below it has."""

    rows: int = 1
    columns: int = 1
    size: tuple[float, float] = (12, 6)
    sharey: bool = False
    legend_columns: int = 0
    """With 0, the legend is on the right."""


class Caption(NamedTuple):
    """The words around a figure's panels. A title states a finding only if the table shows it."""

    title: str = ""
    note: str = ""
    legend_title: str | None = None


@dataclass(frozen=True, kw_only=True)
class LectureFigure:
    """Base class of the figures. The first line of a figure's docstring is its summary.

    A figure declares each `setting` as a field, and has the methods `compute` and `draw`.
    """

    quick: bool = False
    seconds: ClassVar[float] = 2
    """Roughly how long `compute` takes, to estimate the time remaining."""
    is_animated: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.check_keys(self)

    def compute(self) -> pd.DataFrame | Parts:
        """The table of numbers."""
        raise NotImplementedError

    def draw(self, table: pd.DataFrame, panels: list[Axes]) -> Caption:
        """Draw the table on the panels of `layout`, and touch nothing else."""
        raise NotImplementedError

    def frames(self, table: pd.DataFrame) -> Iterator[Figure]:
        """The frames of a figure that `is_animated`, which `draw` gets a `step` for."""
        return (self.picture(table, step=step) for step in table.step.dropna().unique())

    @property
    def layout(self) -> PanelGrid:
        return PanelGrid()

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").partition("\n")[0].removesuffix(".")

    @classmethod
    def defaults(cls, quick: bool = False) -> dict[str, Any]:
        """Each setting's default, in the full version or in the rough one."""
        declared = (key for key in fields(cls) if key.metadata)
        return {key.name: (quick and key.metadata["rough"]) or key.default for key in declared}

    @classmethod
    def help(cls) -> list[tuple[str, str]]:
        """Each setting with its default, as `--set` takes it; and its meaning."""
        meanings = [key.metadata["meaning"] for key in fields(cls) if key.metadata]
        return list(zip(settings_words(cls.defaults()), meanings, strict=True))

    @property
    def changes(self) -> dict[str, Any]:
        """The settings that are not at their defaults, as JSON would give them back."""
        values = {key: getattr(self, key) for key in self.defaults()}
        changed = {k: v for k, v in values.items() if v != self.defaults(self.quick)[k]}
        return checks.table(SETTINGS, changed)

    @classmethod
    def of(cls, name: str, quick: bool, settings: Mapping[str, Any]) -> Self:
        """The figure with these `settings`. Messages call it `name`."""
        known = " ".join(settings_words(cls.defaults()))
        has = f"Its settings, at their defaults, are: {known}" if known else "It has none"
        if unknown := [key for key in settings if key not in cls.defaults()]:
            raise Refusal(f"the figure {name} has no setting {unknown[0]!r}. {has}")
        try:
            return cls(quick=quick, **cls.defaults(quick) | dict(settings))
        except Refusal as error:
            raise Refusal(f"in the figure {name}, {error}. {has}") from None

    def parts(self) -> Parts:
        """The table in pieces, whether the figure is slow or not."""
        parts = self.compute()
        yield from [(parts, 1.0)] if isinstance(parts, pd.DataFrame) else parts

    def with_changes(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table as it is stored: any changed settings are in its first row."""
        if not self.changes:
            return table
        return table.assign(**{SETTINGS: [json.dumps(self.changes), *[None] * (len(table) - 1)]})

    @classmethod
    def of_table(cls, name: str, quick: bool, table: pd.DataFrame) -> Self:
        """The figure whose stored table this is."""
        changes = table[SETTINGS].dropna() if SETTINGS in table else ()
        return cls.of(name, quick, json.loads(next(iter(changes), "{}")))

    def given_panels(self, ax: Ax) -> list[Axes]:
        """A user's axes as a list, if there is one for each panel."""
        given, (rows, columns, *_) = list(np.ravel(np.array(ax, object))), self.layout
        if not all(isinstance(each, Axes) for each in given):
            raise Refusal(f"ax must be matplotlib axes, or a list or an array of them, not {ax!r}")
        if len(given) != rows * columns:
            raise Refusal(
                f"this figure has {rows * columns} panel{'s' * (rows * columns > 1)}, and ax holds "
                f"{len(given)} axes; pass those of plt.subplots({rows}, {columns})"
            )
        return given

    def picture(self, table: pd.DataFrame, **frame: Any) -> Figure:
        """Draw the table as a new figure. `frame` goes to `draw`."""
        rows, columns, size, sharey, legend_columns = self.layout
        figure, panels = style.new_figure(rows, columns, size, sharey=sharey)
        title, note, legend_title = self.draw(table, panels, **frame)
        if title:
            figure.suptitle(style.wrapped(title, figure.get_figwidth(), 1.2))
        style.legend(figure, legend_columns, legend_title)
        if note:
            style.footnote(figure, note)
        if self.quick:
            figure.text(0.995, 0.005, **ROUGH)  # type: ignore[arg-type]
        return figure

    def picture_in(self, table: pd.DataFrame, panels: list[Axes]) -> Figure:
        """Draw the table in a user's axes, with each key of the legend in its first panel."""
        title, _, legend_title = self.draw(table, panels)
        if len(panels) == 1 and title:
            panels[0].set_title(style.wrapped(title, panels[0].bbox.width / figure_of(panels).dpi))
        shown = set[str]()
        for axes in panels:
            handles, labels = axes.get_legend_handles_labels()
            keys = {k: h for k, h in zip(labels, handles, strict=True) if k not in shown}
            if keys:
                heading = None if self.layout.legend_columns else legend_title
                axes.legend(keys.values(), keys, fontsize="small", title=heading)
            shown.update(labels)
        if self.quick:
            panels[-1].text(0.99, 0.01, transform=panels[-1].transAxes, **ROUGH)  # type: ignore[arg-type]
        return figure_of(panels)
