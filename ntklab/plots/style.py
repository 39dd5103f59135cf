"""How all ntklab's plots look: theory as lines, experiment as points with error bars.

Sizes and colours follow rcParams. Nothing needs a display or LaTeX, or changes a global setting.
"""

import os
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.analysis.datasets import moments

Style = str | os.PathLike[str] | None
STYLES, FOLDER = ("paper", "slides", "dark"), Path(__file__).with_name("styles")
# Places in matplotlib's colour cycle, named for the colours that base.mplstyle puts there.
COLOURS = BLUE, ORANGE, GREEN, RED, PINK, SKY, _ = tuple(f"C{index}" for index in range(7))
GREY = "#888888"  # which shows on white and on black
MARKERS = "osD^vPX<>h"
# The ticks within each decade, for an axis that spans up to so many decades.
MARKS_IN_A_DECADE = {0.9: (1, 2, 3, 5, 7), 1.5: (1, 2, 5), 2.6: (1, 3), np.inf: (1,)}
LETTERS_PER_INCH = 118  # roughly, in type of one point
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def _read(path: Path) -> dict[Any, Any]:
    return dict(mpl.rc_params_from_file(path, use_default_template=False))


def style_settings(style: Style = None, dpi: float | None = None) -> dict[Any, Any]:
    """The rcParams of a style. base.mplstyle fills in only those that the user has not changed."""
    base = _read(FOLDER / "base.mplstyle")
    chosen = {key: v for key, v in base.items() if mpl.rcParams[key] == mpl.rcParamsDefault[key]}
    if style is not None:
        path = FOLDER / f"{style}.mplstyle" if style in STYLES else Path(style).expanduser()
        if not path.is_file():
            raise Refusal(
                f"style must be one of {', '.join(STYLES)}, or a .mplstyle file, "
                f"not {os.fspath(style)!r}"
            )
        chosen |= _read(path)
    if dpi is not None:
        chosen["savefig.dpi"] = checks.whole("dpi", dpi, 10, 1200)
    return chosen


@contextmanager
def styled(style: Style = None, dpi: float | None = None) -> Iterator[None]:
    """Apply ntklab's look within the block. `style` is paper, slides, dark or a .mplstyle file."""
    with mpl.rc_context(style_settings(style, dpi)):
        yield


def text_colour() -> Any:
    """The colour of text: black, unless the background is dark."""
    return mpl.rcParams["text.color"]


def wrapped(text: str, inches: float, size: float = 1.0) -> str:
    """Break text into lines of at most so many `inches`, in type of `size` times the usual."""
    letters = max(int(LETTERS_PER_INCH * inches / (size * mpl.rcParams["font.size"])), 10)
    unbroken = "\N{NO-BREAK SPACE}=\N{NO-BREAK SPACE}"
    return textwrap.fill(text.replace(" = ", unbroken), letters).replace(unbroken, " = ")


def new_figure(
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (12, 6),
    title: str = "",
    **grid: Any,
) -> tuple[Figure, list[Axes]]:
    """A figure with constrained layout, and its axes row by row.

    `size` is in inches, for type of 16 to 19 points. For other type it is scaled to match.
    """
    font_size, users_size = mpl.rcParams["font.size"], mpl.rcParams["figure.figsize"]
    width, height = np.multiply(size, min(font_size / 16, max(font_size / 19, 1)))
    if users_size != mpl.rcParamsDefault["figure.figsize"]:
        width, height = users_size
    figure = Figure((width, height), layout="constrained")
    if title:
        figure.suptitle(wrapped(title, width, 1.2), parse_math=False)
    return figure, list(figure.subplots(rows, columns, squeeze=False, **grid).flat)


def labels_of(names: Sequence[str], most: int) -> list[str]:
    """A user's names as labels: cut to their last `most` letters, if that keeps them apart.

    A legend would leave out one that begins with an underscore, so that gets a space before it.
    """
    short = [name[-most:] for name in names]
    chosen = short if len(set(short)) == len(set(names)) else names
    return [f" {name}" if name.startswith("_") else name for name in chosen]


def footnote(figure: Figure, text: str) -> None:
    """Put a small note below the figure, such as what the points and the bars are."""
    figure.supxlabel(wrapped(text, figure.get_figwidth(), 0.83), fontsize="small", alpha=0.75)


def say_why_empty(axes: Axes, why: str) -> None:
    """Write the reason `why` across an empty panel, and remove its ticks."""
    axes.text(0.5, 0.5, textwrap.fill(why, 26), ha="center", va="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])


def legend(figure: Figure, columns: int = 0, title: str | None = None) -> None:
    """One legend for all axes, clear of the data: on the right, or below if `columns` is set."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        for handle, label in zip(handles, labels, strict=True):
            entries.setdefault(label, handle)
    # Keys that stand for no data of their own, such as "Linear twins", come last.
    keys = [k for k, h in entries.items() if isinstance(h, Line2D) and not np.size(h.get_xydata())]
    entries = {label: entries[label] for label in sorted(entries, key=keys.__contains__)}
    place: Any = "outside lower center" if columns else "outside right center"
    if entries:
        lines = sum(1 + label.count("\n") for label in entries)
        # How many lines of the usual type fit in the figure's height, at 72 points to the inch and
        # 1.3 times the type's size to the line, with 7 lines to spare.
        room = 72 * figure.get_figheight() / mpl.rcParams["font.size"] / 1.3 - 7
        # A long legend gets smaller type, down to this share of the usual, and then more columns.
        smallest = 0.55
        size = mpl.rcParams["font.size"] * np.clip(1 if columns else room / lines, smallest, 0.9)
        count = columns or int(np.ceil(smallest * lines / room))
        options = {"ncols": count, "fontsize": size, "title": title, "title_fontsize": "small"}
        figure.legend(list(entries.values()), list(entries), loc=place, **options)


def ordered_colours(count: int) -> list[Any]:
    """Colours for widths and other ordered things: the last stands out most from the background."""
    is_dark = sum(colors.to_rgb(text_colour())) > 1.5
    shades = np.linspace(1, 0.35, count) if is_dark else np.linspace(0, 0.85, count)
    return list(mpl.colormaps["viridis"](shades)[::-1])


def series(index: int) -> dict[str, Any]:
    """The colour and the marker of the index-th of several unordered things, for `points`."""
    return {"color": f"C{index}", "marker": MARKERS[index % len(MARKERS)]}


def line(axes: Axes, *data: Any, thickness: float = 0.6, **keywords: Any) -> None:
    """Call `axes.plot`, with a line that is `thickness` times as wide as usual."""
    axes.plot(*data, linewidth=thickness * mpl.rcParams["lines.linewidth"], **keywords)


def points(
    axes: Axes,
    x: Any,
    y: Any,
    error: Any = None,
    *,
    size: Any = 1,
    joined: Any = "none",
    **keywords: Any,
) -> None:
    """Draw measurements.

    Args:
        axes: Where to draw.
        x: Their positions.
        y: Their values.
        error: The length of their error bars, or two rows of lengths for below and above.
        size: How many times as large as usual the markers are.
        joined: The style of a thin line between them, such as ":".
        keywords: Further keywords for `axes.plot`.
    """
    markers = {"marker": "o", "markersize": size * mpl.rcParams["lines.markersize"], "zorder": 3}
    line(axes, x, y, thickness=0.4, linestyle=joined, **markers | keywords)
    if error is not None and np.nansum(error) > 0:
        below, above = np.broadcast_to(error, (2, np.size(y)))
        # All the bars are one line, which a NaN breaks after each.
        gap, x, y = np.full(np.size(y), np.nan), np.asarray(x, float), np.asarray(y, float)
        bars = np.c_[x, x, gap].ravel(), np.c_[y - below, y + above, gap].ravel()
        line(axes, *bars, color=axes.lines[-1].get_color(), zorder=2.5)


def geometric_mean(values: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """The geometric mean over seeds, and error bars of one standard deviation of the logarithm.

    The bars' lengths are stacked as (below, above). Values that are not positive are left out.
    """
    logs = np.log(np.where(values.values > 0, values.values, np.nan))
    mean, deviation = moments(logs, values.dims.index("seed"))
    centre, factor = np.exp(mean), np.exp(np.nan_to_num(deviation))
    return centre, np.stack([centre - centre / factor, centre * factor - centre])


def _label(value: float, plain: bool) -> str:
    """A tick's label: a `plain` number such as 0.02, or else one such as 2×10⁻⁵."""
    if plain:
        return f"{value:g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    power = "10" + str(int(exponent)).translate(SUPERSCRIPTS)
    return power if mantissa == "1.0" else f"{float(mantissa):g}×{power}"


def log_scale(axes: Axes, which: str, ticks: Sequence[float] | None = None) -> None:
    """Make the "x" or "y" axis logarithmic, with few and plain labels. Call it after plotting."""
    axis = getattr(axes, f"{which}axis")
    if not 0 < axis.get_data_interval()[1] < np.inf:  # nothing to show, as when all seeds diverged
        return
    axes.set(**{f"{which}scale": "log"})
    low, high = getattr(axes, f"get_{which}lim")()
    if high < 3 * low:  # so that a flat line looks flat
        low, high = np.sqrt(low * high / 3), np.sqrt(low * high * 3)
        axes.set(**{f"{which}lim": (low, high)})
    decades, plain = np.log10(high / low), low > 3e-4 and high < 3e4
    if ticks is not None:
        axis.set_major_locator(ticker.FixedLocator(ticks, nbins=6))
    else:
        subs = next(marks for most, marks in MARKS_IN_A_DECADE.items() if decades < most)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=7))
    axis.set_major_formatter(lambda value, _: _label(value, plain or ticks is not None))
    axis.set_minor_locator(ticker.NullLocator())


def log_log(axes: Axes, **labels: Any) -> None:
    """Pass `labels` to `axes.set`, and make both axes logarithmic. Call it after plotting."""
    axes.set(**labels)
    log_scale(axes, "x")
    log_scale(axes, "y")
