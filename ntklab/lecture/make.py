"""Compute the figures' numbers, store them, and draw from what was stored."""

import io
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.config.runs import MOST_REPEATS, check_width
from ntklab.lecture.beyond import GRIDS
from ntklab.lecture.catalogue import FIGURES, Entry
from ntklab.lecture.ledger import Ledger
from ntklab.lecture.tools import FigureOptions
from ntklab.plots.save import FORMATS, save_figure
from ntklab.plots.style import RED, Style, styled
from ntklab.runs.executors import sharing_blas
from ntklab.runs.progress import Progress, Unfinished


def _laid_out_alike(frames: Iterable[Figure]) -> Iterator[Figure]:
    """Yield the frames, each with the layout of the first, so the animation does not jitter."""
    yield (first := next(frames := iter(frames)))
    for figure in frames:
        figure.set_layout_engine(None)
        for axes, model in zip(figure.axes, first.axes, strict=True):
            axes.set_position(model.get_position(original=True))
        for text, like in zip(figure.texts, first.texts, strict=True):
            text.set_position(like.get_position())
        yield figure


def _save_gif(frames: Iterable[Figure], path: Path) -> None:
    images = []
    for figure in _laid_out_alike(frames):
        buffer = io.BytesIO()
        dpi = 1000 / figure.get_figwidth()
        figure.savefig(buffer, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
        images.append(Image.open(buffer).convert("RGB"))
    # One palette that spans all the colours, or a colour bar would have bands that flicker.
    palette = images[-1].quantize(method=Image.Quantize.MAXCOVERAGE)
    images = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]
    durations = [800, *[350] * (len(images) - 2), 2000]
    options = {"save_all": True, "append_images": images[1:], "duration": durations, "loop": 0}
    images[0].save(path, **options)  # type: ignore[arg-type]


def _compute(
    entry: Entry, options: FigureOptions, progress: Progress, stop: threading.Event
) -> pd.DataFrame:
    """Compute a figure's table. A slow figure yields parts, and `stop` is checked after each."""
    parts, tables = entry.compute(options), []
    for table, share in [(parts, 1.0)] if isinstance(parts, pd.DataFrame) else parts:
        if stop.is_set():
            raise CancelledError
        tables.append(table)
        progress.advance(0, share * entry.seconds)
    return pd.concat(tables)


@contextmanager
def _ahead() -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """Yield a pool of two threads that compute while this one draws, and an event to stop them."""
    pool, stop = ThreadPoolExecutor(2), threading.Event()
    with sharing_blas():
        try:
            yield pool, stop
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _pictures(name: str, ledger: Ledger, formats: Sequence[str], is_new: bool) -> list[Path]:
    """The picture files to draw. If the table `is_new`, formats drawn earlier are redrawn too."""
    drawn = [f for f in FORMATS if is_new and f"{name}.{f}" in ledger.files(name)]
    suffixes = [*formats, *(f for f in drawn if (ledger.folder / f"{name}.{f}").exists())]
    suffixes += ["gif"] if FIGURES[name].frames else []
    return [ledger.folder / f"{name}.{suffix}" for suffix in dict.fromkeys(suffixes)]


def _check_nothing_is_lost(ledger: Ledger, name: str, pictures: list[Path], is_rough: bool) -> None:
    """Refuse to replace a user's picture, or a full figure with one that `is_rough`."""
    table = ledger.folder / f"{name}.csv"
    ledger.check_are_ours(name, pictures)
    if is_rough and not ledger.is_rough(name) and any(path.exists() for path in (table, *pictures)):
        raise Refusal(
            f"{ledger.folder} holds the full version of {name}, which a rough one would replace; "
            "nothing was changed. Leave out --quick, choose another --out, or add --overwrite"
        )


def _draw(name: str, ledger: Ledger, paths: Sequence[Path]) -> None:
    """Draw a figure from its stored table, into each of these files."""

    def marked(figure: Figure) -> Figure:
        if ledger.is_rough(name):
            figure.text(
                0.995, 0.005, "Rough version", ha="right", va="bottom", size="x-small", c=RED
            )
        return figure

    entry, out, write = FIGURES[name], ledger.folder, partial(ledger.write, name)
    table = pd.read_csv(out / f"{name}.csv")
    figure = marked(entry.draw(table))
    for path in paths:
        if entry.frames and path.suffix == ".gif":
            write(path, partial(_save_gif, map(marked, entry.frames(table))))
        else:
            save_figure(figure, path, write)
    if (grid := GRIDS / f"{name}.toml").exists() and not (out / grid.name).exists():
        shutil.copy(grid, out)


def make_figures(
    names: Sequence[str] = (),
    out: str | os.PathLike[str] = "figures",
    *,
    quick: bool = False,
    formats: Sequence[str] = ("png",),
    redraw: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    widths: Sequence[int] | None = None,
    seeds: int | None = None,
    style: Style = None,
    dpi: float | None = None,
) -> list[Path]:
    """Make the lecture's figures, each beside a CSV file of its numbers, and return the pictures.

    Numbers that `out` already holds for the same `quick`, `widths` and `seeds` are used again. If a
    figure fails, the others are still made, and a RuntimeError then names it.

    Args:
        names: Which figures; by default all.
        out: The folder for them.
        quick: Make rough versions.
        formats: Any of png, pdf and svg.
        redraw: Draw from the CSV files in `out`, and compute nothing.
        overwrite: Replace files that ntklab did not write or that were edited, and full figures
            with rough ones. With `redraw`, draw an edited CSV file as it is.
        progress: Told of each figure as it is done.
        widths: Replace each figure's default widths. A figure of one width takes the largest.
        seeds: Replaces each figure's default number of seeds, trials or draws.
        style: paper, slides, dark, or a .mplstyle file.
        dpi: The resolution of PNG files.
    """
    names = checks.each(partial(checks.choice, options=FIGURES), least=0)("the figures", names)
    formats = checks.each(partial(checks.choice, options=FORMATS))("formats", formats)
    options = FigureOptions(
        checks.flag("quick", quick),
        checks.optional(checks.axis(check_width))("widths", widths),
        checks.optional(partial(checks.whole, most=MOST_REPEATS))("seeds", seeds),
    )
    if redraw and (widths or seeds):
        raise Refusal("redraw computes nothing, so it cannot change the widths or the seeds")
    chosen, folder = [name for name in FIGURES if name in names or not names], Path(out)
    if redraw and (lacking := [name for name in chosen if not (folder / f"{name}.csv").exists()]):
        raise Refusal(f"there is no {folder / lacking[0]}.csv to redraw from; compute it first")
    ledger, asked = Ledger(folder, overwrite), json.loads(json.dumps(asdict(options)))
    stale = [name for name in chosen if not (redraw or ledger.holds(name, asked))]
    pictures = {name: _pictures(name, ledger, formats, name in stale) for name in chosen}
    for name in () if checks.flag("overwrite", overwrite) else chosen:
        table = folder / f"{name}.csv"
        if not redraw or table.name in ledger.files(name):  # redraw accepts an unlisted CSV
            ledger.check_are_ours(name, [table])
        _check_nothing_is_lost(ledger, name, pictures[name], quick and name in stale)
    with styled(style, dpi):
        folder.mkdir(parents=True, exist_ok=True)
        progress, failures = progress or Progress(), dict[str, Exception]()
        progress.begin(len(chosen), len(chosen) + sum(FIGURES[name].seconds for name in stale))

        def compute(name: str) -> None:
            table = _compute(FIGURES[name], options, progress, stop)
            fill = partial(table.to_csv, index=False, float_format="%.8g")
            ledger.write(name, folder / f"{name}.csv", fill, **asked)

        with _ahead() as (pool, stop):
            longest = sorted(stale, key=lambda name: FIGURES[name].seconds)[-1:]
            computed = {name: pool.submit(compute, name) for name in dict.fromkeys(longest + stale)}
            for name in chosen:
                source = "" if name in stale else " from its stored numbers"
                progress.say(f"Making {folder / name}{source}")
                try:
                    if name in stale:
                        computed[name].result()
                    _draw(name, ledger, pictures[name])
                except Exception as error:
                    failures[name] = error
                progress.advance(1, 1)
    if failures:
        named = "; ".join(f"{name} ({type(e).__name__}: {e})" for name, e in failures.items())
        errors = list(failures.values())
        raise Unfinished(f"these figures failed, and the others were made: {named}") from (
            ExceptionGroup("the figures' errors", errors) if errors[1:] else errors[0]
        )
    return [path for name in chosen for path in pictures[name]]
