"""Messages, tables and progress. Results go to standard output, and the rest to standard error."""

import sys
import time
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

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


def show(table: "Table") -> None:
    """Print a table whole, however narrow the terminal."""
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(table.header):
        drawn.add_column(heading, justify="right" if index else "left", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*row)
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


class TerminalProgress(Progress):
    """A bar with the time remaining; in a log, a line now and then."""

    def __init__(self, unit: str = "cells", messages: Any = None) -> None:
        self.unit, self.messages = unit, messages

    def say(self, message: str) -> None:
        say(message, self.messages)

    def begin(self, cells: int, work: float) -> None:
        self.cells, self.work, self.cells_done, self.work_done = cells, work, 0, 0.0
        self.begun = time.monotonic()
        self.shown = -float("inf")

    def advance(self, cells: int, work: float) -> None:
        self.cells_done += cells
        self.work_done += work
        elapsed, live = time.monotonic() - self.begun, sys.stderr.isatty()
        finished, share = self.cells_done == self.cells, min(self.work_done / self.work, 1)
        pause = 0.2 if live else max(5, elapsed / 10)
        if not finished and (elapsed < self.shown + pause or not (live or cells or elapsed > 30)):
            return
        self.shown = elapsed
        line = f"{self.cells_done}/{self.cells} {self.unit}, {clock(elapsed)} elapsed"
        if share and not finished:
            line += f", about {clock(elapsed * (1 - share) / share)} remaining"
        if live:
            line = f"\r\x1b[K[{'#' * round(24 * share):-<24}] {line}"
        print(line, end="" if live and not finished else "\n", file=sys.stderr, flush=True)
