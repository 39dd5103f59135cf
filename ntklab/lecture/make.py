"""Compute the figures' numbers, store them, and draw from what was stored."""

import io
import json
import os
import shutil
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from ntklab import checks
from ntklab.checks import Refusal
from ntklab.experiments.config import MOST_REPEATS, WIDEST
from ntklab.lecture.beyond import GRIDS
from ntklab.lecture.catalogue import FIGURES, LectureFigure
from ntklab.lecture.tools import Options
from ntklab.plots.save import FORMATS, save_figure
from ntklab.plots.style import RED, Style, styled
from ntklab.runs.executors import sharing_blas
from ntklab.runs.files import UNREADABLE, write_atomically
from ntklab.runs.progress import Progress, Unfinished


class Ledger:
    """Which options the tables in a folder were computed with."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "figures.json"
        self.lock = threading.Lock()
        self.made: dict[str, dict[str, Any]] = {}
        with suppress(*UNREADABLE):
            self.made = json.loads(self.path.read_text())

    def holds(self, name: str, options: dict[str, Any]) -> bool:
        return self.made.get(name) == options and (self.folder / f"{name}.csv").exists()

    def store(self, name: str, table: pd.DataFrame, options: dict[str, Any]) -> None:
        write = partial(table.to_csv, index=False, float_format="%.8g")
        write_atomically(self.folder / f"{name}.csv", write)
        with self.lock:
            self.made[name] = options
            lines = ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in sorted(self.made.items()))
            write_atomically(self.path, lambda file: file.write_text(f"{{\n{lines}\n}}\n"))


def _laid_out_alike(frames: Iterable[Figure]) -> Iterator[Figure]:
    """Each frame takes the layout that the first got when it was drawn. So nothing jitters."""
    yield (first := next(frames := iter(frames)))
    for figure in frames:
        figure.set_layout_engine(None)
        for axes, model in zip(figure.axes, first.axes, strict=True):
            axes.set_position(model.get_position(original=True))
        for text, like in zip(figure.texts, first.texts, strict=True):
            text.set_position(like.get_position())
        yield figure


def _save_gif(frames: Iterable[Figure], path: Path) -> Path:
    images = []
    for figure in _laid_out_alike(frames):
        buffer = io.BytesIO()
        figure.savefig(
            buffer, format="png", dpi=1000 / figure.get_figwidth(), pil_kwargs={"compress_level": 0}
        )
        images.append(Image.open(buffer).convert("RGB"))
    # One palette that spans all the colours, or a colour bar would have bands that flicker.
    palette = images[-1].quantize(method=Image.Quantize.MAXCOVERAGE)
    images = [image.quantize(palette=palette, dither=Image.Dither.NONE) for image in images]
    durations = [800, *[350] * (len(images) - 2), 2000]
    options = {"save_all": True, "append_images": images[1:], "duration": durations, "loop": 0}
    write_atomically(path, lambda file: images[0].save(file, **options))  # type: ignore[arg-type]
    return path


def _compute(
    entry: LectureFigure, options: Options, progress: Progress, stop: threading.Event
) -> pd.DataFrame:
    parts, tables = entry.compute(options), []
    for table, share in [(parts, 1.0)] if isinstance(parts, pd.DataFrame) else parts:
        if stop.is_set():
            raise CancelledError
        tables.append(table)
        progress.advance(0, share * entry.seconds)
    return pd.concat(tables)


@contextmanager
def _ahead() -> Iterator[tuple[ThreadPoolExecutor, threading.Event]]:
    """Two threads that compute while this one draws, and the event that stops them."""
    pool, stop = ThreadPoolExecutor(2), threading.Event()
    with warnings.catch_warnings(), sharing_blas():
        warnings.filterwarnings("ignore", "adam is not linear")  # no figure needs its limit twin
        warnings.filterwarnings("ignore", "Below .* samples")  # the gallery says so
        try:
            yield pool, stop
        finally:
            stop.set()
            pool.shutdown(wait=False, cancel_futures=True)


def _draw(name: str, out: Path, formats: Sequence[str], is_rough: bool) -> list[Path]:
    def marked(figure: Figure) -> Figure:
        if is_rough:
            figure.text(
                0.995, 0.005, "Rough version", ha="right", va="bottom", size="x-small", color=RED
            )
        return figure

    entry, table = FIGURES[name], pd.read_csv(out / f"{name}.csv")
    figure = marked(entry.draw(table))
    paths = [save_figure(figure, out / f"{name}.{suffix}") for suffix in formats]
    if entry.frames:
        paths.append(_save_gif(map(marked, entry.frames(table)), out / f"{name}.gif"))
    if (grid := GRIDS / f"{name}.toml").exists() and not (out / grid.name).exists():
        shutil.copy(grid, out)
    return paths


def make_figures(
    names: Sequence[str] = (),
    out: str | os.PathLike[str] = "figures",
    *,
    quick: bool = False,
    formats: Sequence[str] = ("png",),
    redraw: bool = False,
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
        progress: Told of each figure as it is done.
        widths: In place of a figure's own. One that shows a single width takes the largest.
        seeds: In place of a figure's own number of seeds, trials or draws.
        style: paper, slides, dark, or a .mplstyle file.
        dpi: The resolution of PNG files.
    """
    names = checks.each(partial(checks.choice, options=list(FIGURES)), least=0)(
        "the figures", names
    )
    formats = checks.each(partial(checks.choice, options=FORMATS))("formats", formats)
    options = Options(
        checks.flag("quick", quick),
        checks.optional(checks.axis(partial(checks.whole, most=WIDEST)))("widths", widths),
        checks.optional(partial(checks.whole, most=MOST_REPEATS))("seeds", seeds),
    )
    if redraw and (widths or seeds):
        raise Refusal("redraw computes nothing, so it cannot change the widths or the seeds")
    chosen, folder = [name for name in FIGURES if name in names or not names], Path(out)
    if redraw and (lacking := [name for name in chosen if not (folder / f"{name}.csv").exists()]):
        raise Refusal(f"there is no {folder / lacking[0]}.csv to redraw from; compute it first")
    with styled(style, dpi):
        folder.mkdir(parents=True, exist_ok=True)
        ledger, asked = Ledger(folder), json.loads(json.dumps(asdict(options)))
        stale = [name for name in chosen if not (redraw or ledger.holds(name, asked))]
        progress, made, failures = progress or Progress(), [], []
        progress.begin(len(chosen), len(chosen) + sum(FIGURES[name].seconds for name in stale))

        def compute(name: str) -> None:
            ledger.store(name, _compute(FIGURES[name], options, progress, stop), asked)

        with _ahead() as (pool, stop):
            longest = sorted(stale, key=lambda name: FIGURES[name].seconds)[-1:]
            computed = {name: pool.submit(compute, name) for name in dict.fromkeys(longest + stale)}
            for name in chosen:
                progress.say(
                    f"Making {folder / name}" + " from its stored numbers" * (name not in stale)
                )
                try:
                    if name in stale:
                        computed[name].result()
                    made += _draw(
                        name, folder, formats, ledger.made.get(name, {}).get("quick", False)
                    )
                except Exception as error:
                    failures.append(f"{name} ({type(error).__name__}: {error})")
                progress.advance(1, 1)
    if failures:
        raise Unfinished(f"these figures failed, and the others were made: {'; '.join(failures)}")
    return made
