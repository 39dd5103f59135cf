"""The one style of all ntklab's plots: theory as lines, experiment as points with error bars.

It needs no display and no LaTeX, and it changes no global setting.
"""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import matplotlib.style
import numpy as np
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ntklab.experiments.summary import mean_and_spread

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PINK, SKY = (
    "#0072B2",
    "#E69F00",
    "#009E73",
    "#D55E00",
    "#CC79A7",
    "#56B4E9",
)
BLACK, GREY = "#000000", "#777777"
COLOURS = (BLUE, ORANGE, GREEN, RED, PINK, SKY, GREY)
MARKERS = "osD^vPX"
MARKS_IN_A_DECADE = {0.9: (1, 2, 3, 5, 7), 1.5: (1, 2, 5), 2.6: (1, 3), np.inf: (1,)}  # by span
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

SETTINGS: dict[Any, Any] = {
    "font.size": 16,
    "axes.titlesize": 17,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 1.2,
    "figure.titlesize": 18,
    "legend.frameon": False,
    "legend.fontsize": 15,
    "legend.title_fontsize": 13,
    "lines.linewidth": 2.5,
    "lines.markersize": 7,
    "savefig.dpi": 110,
    "text.parse_math": False,  # so that a user's "$a_$" stays text
    "pdf.fonttype": 42,
    "svg.hashsalt": "ntklab",
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save figures inside this."""
    with matplotlib.style.context(["default", SETTINGS]):
        yield


def new_figure(
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (12, 6),
    title: str = "",
    **grid: Any,
) -> tuple[Figure, list[Axes]]:
    """A figure, and its axes row by row."""
    figure = Figure(size, layout="constrained")
    if title:
        figure.suptitle(textwrap.fill(title, int(6 * size[0])))
    return figure, list(figure.subplots(rows, columns, squeeze=False, **grid).flat)


def footnote(figure: Figure, text: str) -> None:
    """Say what the points and the bars are."""
    figure.supxlabel(text, fontsize=13, color="#555555")


def legend(figure: Figure, columns: int = 0, title: str | None = None) -> None:
    """One legend for all axes, clear of the data: on the right, or below in so many columns."""
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= {
            label: h for h, label in zip(handles, labels, strict=True) if label not in entries
        }
    place: Any = "outside lower center" if columns else "outside right center"
    if entries:
        figure.legend(
            list(entries.values()), list(entries), loc=place, ncols=columns or 1, title=title
        )


def ordered_colours(count: int) -> list[Any]:
    """From light to dark, for widths and other ordered things."""
    return list(mpl.colormaps["viridis"](np.linspace(0, 0.85, count))[::-1])


def series(index: int) -> dict[str, Any]:
    """The colour and the marker of the index-th of several unordered things."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def points(axes: Axes, x: Any, y: Any, error: Any = None, **style: Any) -> None:
    """Measurements, with error bars if there are any."""
    defaults: dict[str, Any] = {"marker": "o", "linestyle": "none", "elinewidth": 1.5, "zorder": 3}
    axes.errorbar(x, y, error, **defaults | style)


def typical(values: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """The geometric mean over seeds, and error bars of one standard deviation of the logarithm."""
    mean, deviation, _ = mean_and_spread(np.log(values.where(values > 0)), "seed")  # type: ignore[arg-type]
    centre, factor = np.exp(mean.values), np.exp(deviation.fillna(0).values)
    return centre, np.stack([centre - centre / factor, centre * factor - centre])


def _label(value: float, plain: bool) -> str:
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
