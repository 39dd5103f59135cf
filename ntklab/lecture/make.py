"""Compute the figures' numbers, store them, and draw from what was stored.

A figure's numbers are a table, stored as NAME.csv beside its pictures. The "standard" tables, for
the default settings, come with ntklab. A "rough" figure is a cheaper version, made with `quick`.
The `FigureRecord` is the folder's figures.json, which says how each table was made. The `ledger`
lists the files that ntklab wrote, with their hashes; any other or edited file is the user's.
"""

import io
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.analysis.exports import PLOT_FORMATS
from ntklab.config.runs import MOST_REPEATS, check_width
from ntklab.execution.executors import sharing_blas
from ntklab.execution.progress import Progress, Unfinished
from ntklab.lecture.beyond import GRIDS
from ntklab.lecture.catalogue import FIGURES, STANDARD, chosen_figures
from ntklab.lecture.figure import LectureFigure, settings_words
from ntklab.lecture.record import FigureRecord
from ntklab.plots.save import save_figure
from ntklab.plots.style import Style, styled
from ntklab.store import ledger
from ntklab.store.csv_files import read_table, write_table
from ntklab.store.outputs import replacing


def _laid_out_alike(frames: Iterable[Figure]) -> Iterator[Figure]:
    """Yield the frames, each with the layout of the first, so the animation does not jitter."""
    remaining = iter(frames)
    first = next(remaining)
    yield first
    for figure in remaining:
        figure.set_layout_engine(None)
        for axes, first_axes in zip(figure.axes, first.axes, strict=True):
            axes.set_position(first_axes.get_position(original=True))
        for text, first_text in zip(figure.texts, first.texts, strict=True):
            text.set_position(first_text.get_position())
        yield figure


def _save_gif(frames: Iterable[Figure], path: Path) -> None:
    images = []
    for figure in _laid_out_alike(frames):
        buffer = io.BytesIO()
        dpi = 1000 / figure.get_figwidth()  # so a frame is 1000 pixels wide
        figure.savefig(buffer, format="png", dpi=dpi, pil_kwargs={"compress_level": 0})
        images.append(Image.open(buffer).convert("RGB"))
    # One palette that spans all the colours, or a colour bar would have bands that flicker.
    palette = images[-1].quantize(method=Image.Quantize.MAXCOVERAGE)
    images = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]
    durations = [800, *[350] * (len(images) - 2), 2000]  # of each frame, in milliseconds
    options = {"save_all": True, "append_images": images[1:], "duration": durations, "loop": 0}
    images[0].save(path, **options)  # type: ignore[arg-type]


def _compute(figure: LectureFigure, progress: Progress, stop: threading.Event) -> pd.DataFrame:
    """Compute a figure's table. A slow figure yields parts, and `stop` is checked after each."""
    tables = []
    for table, share in figure.parts():
        if stop.is_set():
            raise CancelledError
        tables.append(table)
        progress.advance(0, share * figure.seconds)
    return figure.with_changes(pd.concat(tables))


@contextmanager
def _background_pool() -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """Yield a pool of two threads that compute while this one draws, and an event to stop them."""
    pool, stop = ThreadPoolExecutor(2), threading.Event()
    with sharing_blas():
        try:
            yield pool, stop
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _pictures(name: str, folder: Path, formats: Sequence[str], is_new: bool) -> list[Path]:
    """The picture files to draw. If the table `is_new`, formats drawn earlier are redrawn too."""
    earlier = [path for f in PLOT_FORMATS if is_new and (path := folder / f"{name}.{f}").exists()]
    suffixes = [*formats, *(path.suffix[1:] for path in filter(ledger.is_listed, earlier))]
    suffixes += ["gif"] if FIGURES[name].is_animated else []
    return [folder / f"{name}.{suffix}" for suffix in dict.fromkeys(suffixes)]


def _check_nothing_is_lost(
    record: FigureRecord, name: str, pictures: list[Path], is_rough: bool
) -> None:
    """Refuse to replace a user's picture, or a full figure with one that `is_rough`."""
    table = record.folder / f"{name}.csv"
    ledger.refuse_users_files(pictures)
    if is_rough and not record.is_rough(name) and any(path.exists() for path in (table, *pictures)):
        raise Refusal(
            f"{record.folder} holds the full version of {name}, which a rough one would replace; "
            "nothing was changed. Leave out --quick, choose another --out, or add --overwrite"
        )


def _store(
    name: str,
    record: FigureRecord,
    pictures: Sequence[Path],
    numbers: tuple[pd.DataFrame | None, dict[str, Any]] | None,
) -> None:
    """Draw a figure from its CSV file, and replace its files together.

    `numbers` are a new table and how it was made; the table None stands for the standard one.
    Without them the figure is drawn from the file that its folder has. The files are written into
    `new.path`, and take their places when the block ends.
    """
    file, (table, options) = record.folder / f"{name}.csv", numbers or (None, {})
    with replacing(record.folder, overwrite=True) as new:  # the user's files were refused before
        if numbers:
            file = new.path / file.name
            if table is None:
                shutil.copyfile(STANDARD / file.name, file)
            else:
                write_table(table, file, digits=8)
        table = read_table(file)
        figure = FIGURES[name].of_table(name, options.get("quick", record.is_rough(name)), table)
        picture = figure.picture(table)
        for path in (new.path / path.name for path in pictures):
            if path.suffix == ".gif":
                _save_gif(figure.frames(table), path)
            else:
                save_figure(picture, path)
        entries = record.with_figure(name, list(new.path.iterdir()), options)
        text = json.dumps(entries, indent=2, sort_keys=True) + "\n"
        (new.path / ledger.FIGURES).write_text(text, "utf-8")
        grid = GRIDS / f"{name}.toml"  # the sweep's config, for the few figures that have one
        if grid.exists() and not (figure.changes or (record.folder / grid.name).exists()):
            shutil.copy(grid, new.path)
    record.entries = entries


def _figure_asked_for(
    name: str, quick: bool, widths: Sequence[int] | None, seeds: int | None, settings: Mapping
) -> LectureFigure:
    """A figure with these `settings`, and with the `widths` and `seeds` if it has such settings."""
    sizes = {"widths": widths, "width": widths and max(widths), "seeds": seeds}
    sizes = {
        key: value for key, value in sizes.items() if value and key in FIGURES[name].defaults()
    }
    if twice := set(sizes) & set(settings):
        raise Refusal(f"{min(twice)} is given twice, once as a setting; leave one out")
    return FIGURES[name].of(name, quick, sizes | dict(settings))


def _options(figure: LectureFigure) -> dict[str, Any]:
    """What the record holds of how a figure's numbers were made."""
    return {"quick": figure.quick, "settings": figure.changes}


def _raise_failures(failures: dict[str, Exception]) -> None:
    """Raise the errors of the figures that failed, as one."""
    errors = list(failures.values())
    if all(isinstance(error, Refusal) for error in errors):
        raise Refusal(
            "; ".join(f"{name} was not made: {error}" for name, error in failures.items())
        )
    named = "; ".join(f"{name} ({type(e).__name__}: {e})" for name, e in failures.items())
    raise Unfinished(f"these figures failed, and the others were made: {named}") from (
        ExceptionGroup("the figures' errors", errors) if errors[1:] else errors[0]
    )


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
    settings: Mapping[str, Any] | None = None,
    style: Style = None,
    dpi: float | None = None,
) -> list[Path]:
    """Make the lecture's figures, each beside a CSV file of its numbers, and return the pictures.

    Numbers that `out` already holds for the same settings and roughness are used again. If a figure
    fails, the others are still made, and `Unfinished` then names it.

    Args:
        names: Which figures; by default all.
        out: The folder for them.
        quick: Make rough versions.
        formats: Any of png, pdf and svg.
        redraw: Compute nothing. Draw from the CSV files in `out`, or else from the standard numbers
            that come with ntklab.
        overwrite: Replace files that ntklab did not write or that were edited, and full figures
            with rough ones. With `redraw`, draw an edited CSV file as it is.
        progress: Told of each figure as it is done.
        widths: Replace each figure's default widths. A figure of one width takes the largest.
        seeds: Replaces each figure's default number of seeds, trials or draws.
        settings: Changes to the settings of the figures in `names`, such as `{"dim": 5}`. They are
            stored with the numbers. `ntklab figures --list` shows those that there are.
        style: paper, slides, dark, or a .mplstyle file.
        dpi: The resolution of PNG files.
    """
    chosen, folder, settings = chosen_figures(names), Path(out), settings or {}
    formats = checks.each(partial(checks.choice, options=PLOT_FORMATS))("formats", formats)
    widths = checks.optional(checks.axis(check_width))("widths", widths)
    seeds = checks.optional(partial(checks.whole, most=MOST_REPEATS))("seeds", seeds)
    if redraw and (widths or seeds or settings):
        raise Refusal("redraw computes nothing, so it cannot change widths, seeds or settings")
    if settings and not names:
        raise Refusal("each figure has settings of its own, so name the figures to change")
    quick = checks.flag("quick", quick) and not redraw
    asked = {name: _figure_asked_for(name, quick, widths, seeds, settings) for name in chosen}
    record = FigureRecord(folder, overwrite)
    # A figure is stale if the folder lacks the numbers that are wanted for it.
    if redraw:
        stale = [name for name in chosen if not (folder / f"{name}.csv").exists()]
    else:
        stale = [name for name in chosen if not record.holds(name, _options(asked[name]))]
    pictures = {name: _pictures(name, folder, formats, name in stale) for name in chosen}
    for name in () if checks.flag("overwrite", overwrite) else chosen:
        table = folder / f"{name}.csv"
        if not redraw or ledger.is_listed(table):  # redraw accepts an unlisted CSV
            ledger.refuse_users_files([table])
        _check_nothing_is_lost(record, name, pictures[name], quick and name in stale)
    with styled(style, dpi):
        folder.mkdir(parents=True, exist_ok=True)
        progress, failures = progress or Progress(), dict[str, Exception]()
        work = 0 if redraw else sum(FIGURES[name].seconds for name in stale)
        # Progress counts (figures made, seconds of work). Drawing a figure counts as one second.
        progress.begin(len(chosen), len(chosen) + work)

        def compute(name: str) -> tuple[pd.DataFrame | None, dict[str, Any]]:
            table = None if redraw else _compute(asked[name], progress, stop)
            return table, _options(asked[name])

        def origin(name: str) -> str:
            """Where a figure's numbers come from, and any changed settings, to end a sentence."""
            if name in stale:
                source = " from the standard numbers" if redraw else ""
                changes = asked[name].changes
            else:
                source, changes = " from its stored numbers", record.settings(name)
            return source + (f", with {' '.join(settings_words(changes))}" if changes else "")

        with _background_pool() as (pool, stop):
            # The slowest figure starts first, and the others follow in their order.
            slowest = sorted(stale, key=lambda name: FIGURES[name].seconds)[-1:]
            computed = {name: pool.submit(compute, name) for name in dict.fromkeys(slowest + stale)}
            for name in chosen:
                progress.say(f"Making {folder / name}{origin(name)}")
                try:
                    numbers = computed[name].result() if name in stale else None
                    _store(name, record, pictures[name], numbers)
                except Exception as error:
                    failures[name] = error
                progress.advance(1, 1)
    if failures:
        _raise_failures(failures)
    return [path for name in chosen for path in pictures[name]]
