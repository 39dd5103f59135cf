"""Messages, tables and progress. Results go to standard output, and the rest to standard error."""

import bisect
import sys
import time
from typing import TYPE_CHECKING, Any

from ntklab.runs.progress import Progress

if TYPE_CHECKING:
    from ntklab.report.tables import Table

# Control characters in a user's text must not reach the terminal as commands.
INERT = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}


def say(text: str, file: Any = None) -> None:
    """Print text as it is, on a line clear of the progress bar."""
    file = file or sys.stdout
    clear = "\r\x1b[K" if file.isatty() else ""
    print(clear + text.translate(INERT), file=file, flush=True)


def warn(message: object, *details: Any, **more: Any) -> None:
    """Show a warning without its source line. It can stand in for `warnings.showwarning`."""
    say(f"Warning: {message}", sys.stderr)


def show(*tables: "Table") -> None:
    """Print tables whole, however narrow the terminal."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable

    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(table.header):
            drawn.add_column(
                heading.translate(INERT), justify="right" if index else "left", no_wrap=True
            )
        for row in table.rows:
            drawn.add_row(*(text.translate(INERT) for text in row))
        say(f"\n{table.title}")
        Console(markup=False, highlight=False, emoji=False, width=10_000).print(drawn)


def clock(seconds: float) -> str:
    """Such as `2:05`, or `1:02:05`."""
    minutes, second = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}:{minutes % 60:02}:{second:02}"
        if minutes >= 60
        else f"{minutes}:{second:02}"
    )


def time_left(marks: list[tuple[float, float]]) -> float | None:
    """From the times at which shares of the work were done; None until it can be believed.

    The first moments go on compiling, so the rate is taken from the later half of the time. It is
    believed once the two quarters of that half agree, and a twentieth of the work is done in them.
    """
    (now, share), begun = marks[-1], marks[0][0]
    times = [begun + part * (now - begun) for part in (0.5, 0.75)]
    (t0, s0), (t1, s1) = (marks[max(bisect.bisect(marks, (t, 2)) - 1, 0)] for t in times)
    if not t0 < t1 < now or (share - s0 < 0.05 and now - begun < 120):
        return None
    early, late = (s1 - s0) / (t1 - t0), (share - s1) / (now - t1)
    return (1 - share) * (now - t0) / (share - s0) if 0 < 0.7 * late < early < late / 0.7 else None


class TerminalProgress(Progress):
    """A bar with the time remaining; in a log, a line now and then."""

    def __init__(self, unit: str = "cells", messages: Any = None) -> None:
        self.unit, self.messages = unit, messages

    def say(self, message: str) -> None:
        say(message, self.messages)

    def begin(self, cells: int, work: float) -> None:
        self.cells, self.work, self.cells_done, self.work_done = cells, work, 0, 0.0
        self.begun = time.monotonic()
        self.shown, self.marks = -float("inf"), [(0.0, 0.0)]

    def advance(self, cells: int, work: float) -> None:
        self.cells_done += cells
        self.work_done += work
        elapsed, live = time.monotonic() - self.begun, sys.stderr.isatty()
        finished, share = self.cells_done == self.cells, min(self.work_done / self.work, 1)
        if elapsed > 1.01 * self.marks[-1][0]:
            self.marks.append((elapsed, share))
        pause = 0.2 if live else max(5, elapsed / 10)
        if not finished and (elapsed < self.shown + pause or not (live or cells or elapsed > 30)):
            return
        self.shown = elapsed
        line = f"{self.cells_done}/{self.cells} {self.unit}, {clock(elapsed)} elapsed"
        if not finished:
            left = time_left(self.marks)
            line += (
                ", time remaining not known" if left is None else f", about {clock(left)} remaining"
            )
        if live:
            line = f"\r\x1b[K[{'#' * round(24 * share):-<24}] {line}"
        print(line, end="" if live and not finished else "\n", file=sys.stderr, flush=True)
