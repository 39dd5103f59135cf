"""`ntklab figures`: compute and draw the figures of a lecture on the NTK (`ntklab.lecture`).

Each entry of `FIGURES` is one figure, and its settings are the parameters that `--set` changes.
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import ntklab
from ntklab._util.checks import Refusal
from ntklab.cli.terminal import TerminalProgress, say
from ntklab.config.command import values_of


def _list_figures(names: Sequence[str]) -> None:
    """Name the figures, each with its settings; and explain the settings of those in `names`."""
    from ntklab.lecture.catalogue import FIGURES, chosen_figures

    for name in chosen_figures(names):
        figure = FIGURES[name]
        say(f"{name:22} {figure.summary()}")
        if names:
            say("\n".join(f"  {value}\n      {meaning}" for value, meaning in figure.help()))
        elif figure.help():
            say(
                textwrap.indent(textwrap.fill("  ".join(v for v, _ in figure.help()), 76), 25 * " ")
            )


def _settings(words: Sequence[str]) -> dict[str, Any]:
    """The settings that these KEY=VALUE words give."""
    settings = {}
    for word in words:
        key, _, text = word.partition("=")
        if not text or (key := key.strip().replace("-", "_")) in settings:
            raise Refusal(f"--set takes each key once, as KEY=VALUE or KEY=A,B,...; check {word!r}")
        values = values_of(text)
        settings[key] = values[0] if len(values) == 1 else values
    return settings


def figures(
    names: Sequence[str] = (),
    *,
    set: list[str] | None = None,
    out: str = "figures",
    quick: bool = False,
    format: tuple[str, ...] = ("png",),
    redraw: bool = False,
    overwrite: bool = False,
    list: bool = False,
    widths: tuple[int, ...] | None = None,
    seeds: int | None = None,
    style: str | None = None,
    dpi: int | None = None,
) -> int:
    """Make the figures of the lecture.

    Args:
        names: Which figures. Omitted: all of them.
        set: KEY=VALUE or KEY=A,B,... changes a setting of those figures; it can be repeated.
        out: Where the pictures and their numbers go.
        quick: Make rough versions.
        format: The formats of the pictures: any of png, pdf and svg.
        redraw: Compute nothing. Draw from the CSV files that are there, or else from the standard
            numbers that come with ntklab.
        overwrite: Replace files that are not ntklab's or were edited, and full figures with rough
            ones.
        list: Name the figures and their settings. With names, explain those figures' settings.
        widths: Use these in place of a figure's own, if it trains networks.
        seeds: Use so many in place of a figure's own number of seeds, trials or draws.
    """
    if list:
        _list_figures(names)
        return 0
    files: dict[str, Any] = {"formats": format, "overwrite": overwrite, "style": style, "dpi": dpi}
    sizes: dict[str, Any] = {"quick": quick, "widths": widths, "seeds": seeds}
    progress, settings = TerminalProgress("figures"), _settings(set or ())
    ntklab.make_figures(
        names, out, redraw=redraw, progress=progress, settings=settings, **files, **sizes
    )
    return 0
