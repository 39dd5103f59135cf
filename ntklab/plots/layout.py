"""Figures with their titles, legends and notes in place."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from ntklab.plots import style

Ax = Axes | Sequence[Axes] | None


def _size(key: str) -> float:
    """Of a kind of type, in points."""
    return FontProperties(size=mpl.rcParams[key]).get_size_in_points()  # type: ignore[index]


def _by_rule(figure: Figure, rows: int, columns: int) -> None:
    """Leave margins from the sizes of the type. Measuring every label would double the time."""
    (width, height), em = 72 * figure.get_size_inches(), _size("font.size")

    def lines(text: str) -> float:
        return 1.25 * len(text.splitlines())

    left = 3.9 * _size("ytick.labelsize") + 2 * _size("axes.labelsize")
    below = 1.9 * _size("xtick.labelsize") + 1.6 * _size("axes.labelsize")
    above = 0.7 * em + max(lines(a.get_title()) for a in figure.axes) * _size("axes.titlesize")
    top = above + lines(figure.get_suptitle()) * _size("figure.titlesize") + 0.03 * height
    bottom = below + lines(figure.get_supxlabel()) * 0.84 * em + 0.015 * height
    right = 1.5 * em + sum(
        72 / figure.dpi * key.get_window_extent().width for key in figure.legends
    )
    across = (width - right) / columns - left
    down = (height - top - bottom - (rows - 1) * (above + below)) / rows
    if min(across, down) < 4 * em:  # as in a figure that the user has made small
        return
    figure.set_layout_engine(
        None if not mpl.rcParams["figure.constrained_layout.use"] else "constrained"
    )
    edges = left / width, bottom / height, 1 - right / width, 1 - top / height
    if figure.get_layout_engine() is None:
        figure.subplots_adjust(*edges, wspace=left / across, hspace=(above + below) / down)


@contextmanager
def panels(
    ax: Ax, count: int, title: str, note: str = "", is_plain: bool = True, **grid: Any
) -> Iterator[list[Axes]]:
    """The caller's axes, each with its legend; or a new figure's, with a title, legend and note.

    A figure `is_plain` if it has no colour bar, and only numbers on its axes.
    """
    if ax is not None:
        given = list(np.ravel(np.array(ax, object)))[:count]
        theirs = {text.get_text() for text in _texts(figure_of(given))}
        theirs.update(label for axes in given for label in axes.get_legend_handles_labels()[1])
        yield given
        for axes in (axes for axes in given if axes.get_legend_handles_labels()[0]):
            axes.legend(fontsize="small")
        _keep_as_text(figure_of(given), theirs)
        return
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    size = (max(12.0, 3.8 + 5.1 * columns), 2.2 + 4.6 * rows)
    figure, made = style.new_figure(rows, columns, size, title, **grid)
    for spare in made[count:]:
        spare.remove()
    yield made[:count]
    style.legend(figure)
    if note:
        style.footnote(figure, note)
    _keep_as_text(figure)
    if is_plain:
        _by_rule(figure, rows, columns)


def _texts(figure: Figure) -> Iterator[Text]:
    """Its titles, labels, legends and notes."""
    yield from figure.texts
    for axes in figure.axes:
        yield from (axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts)
    for legend in filter(None, [*figure.legends, *(axes.get_legend() for axes in figure.axes)]):
        yield from legend.get_texts()


def _keep_as_text(figure: Figure, theirs: Collection[str] = ()) -> None:
    """Show a dollar sign that came from a run's data as it is. ntklab's own words have none.

    `theirs` are the texts that the caller had put there, which may well be math.
    """
    for text in _texts(figure):
        if "$" in text.get_text() and text.get_text() not in theirs:
            text.set_parse_math(False)


def figure_of(axes: Sequence[Axes]) -> Figure:
    """The whole figure that these are in."""
    return axes[0].get_figure(root=True)  # type: ignore[return-value]
