"""Draw one figure of the lecture from Python."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from ntklab._util import checks
from ntklab.lecture.catalogue import FIGURES, STANDARD
from ntklab.plots.layout import Ax


def draw_figure(name: str, ax: Ax = None, quick: bool = False, **settings: Any) -> Figure:
    """Draw a figure of the lecture, with any of its settings changed, and return it.

    The standard figure is drawn at once, from numbers that come with ntklab. Any other is computed.
    It follows rcParams, so use `with ntklab.plots.styled("slides")` for ntklab's look. No file is
    written; `make_figures` stores figures with their numbers.

    Args:
        name: The figure. `ntklab figures --list` names them, with their settings.
        ax: Axes of your own to draw in: as many as the figure has panels. Nothing else in your
            figure is touched, so there is no footnote, and no title over several panels.
        quick: Compute a rough version.
        settings: Such as `dim=5` or `depths=(2, 4)`.

    >>> draw_figure("spectrum_by_depth", dim=5, depths=(2, 4)).get_suptitle()
    "Depth flattens the NTK's spectrum (ReLU, d = 5)"
    """
    kind = FIGURES[checks.choice("the figure", name, FIGURES)]
    figure = kind.of(name, checks.flag("quick", quick), settings)
    panels = None if ax is None else figure.given_panels(ax)
    if quick or figure.changes:
        table = pd.concat([part for part, _ in figure.parts()], ignore_index=True)
    else:
        table = pd.read_csv(STANDARD / f"{name}.csv")
    return figure.picture_in(table, panels) if panels else figure.picture(table)
