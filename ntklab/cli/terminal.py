"""Messages, tables and progress. Results go to standard output, and the rest to standard error."""

import math
import sys
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table as RichTable

from ntklab.runs.progress import Progress

if TYPE_CHECKING:
    from ntklab.report.tables import Table

# Control characters in a user's text must not reach the terminal as commands.
INERT = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}
CLEAR_LINE = "\r\x1b[K"


def say(text: str, file: Any = None) -> None:
    """Print text as it is, on a line clear of the progress bar."""
    file = file or sys.stdout
    print((CLEAR_LINE if file.isatty() else "") + text.translate(INERT), file=file, flush=True)


def show_warning(message: object, *details: Any, **more: Any) -> None:
    """Show a warning without its source line. It can stand in for `warnings.showwarning`."""
    say(f"Warning: {message}", sys.stderr)


def show(*tables: "Table") -> None:
    """Print tables whole, however narrow the terminal."""
    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, heading in enumerate(table.header):
            drawn.add_column(heading.translate(INERT), justify="right" if index else "left")
        for row in table.rows:
            drawn.add_row(*(text.translate(INERT) for text in row))
        say(f"\n{table.title}")
        Console(markup=False, highlight=False, emoji=False, width=10_000).print(drawn)


class TerminalProgress(Progress):
    """Shows a bar with the time remaining. In a log it prints that line now and then.

    Args:
        unit: What is counted, in the plural.
        messages: The file for what the run says; by default standard output.
    """

    def __init__(self, unit: str = "cells", messages: Any = None) -> None:
        self.unit, self.messages, self.console = unit, messages, Console(stderr=True)

    def say(self, message: str) -> None:
        say(message, self.messages)

    def begin(self, cells: int, work: float) -> None:
        self.cells, self.done, self.shown_at = cells, 0, -math.inf
        bar = [progress.BarColumn(24)] if self.console.is_terminal else []
        elapsed, left = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
        times = elapsed, "elapsed,", left, "remaining"
        self.bar = progress.Progress(*bar, "{task.description}", *times, speed_estimate_period=3600)
        self.task = self.bar.add_task("", total=work)

    def advance(self, cells: int, work: float) -> None:
        self.done += cells
        is_last = self.done == self.cells
        is_live = self.console.is_terminal
        (task,) = self.bar.tasks
        count = f"{self.done}/{self.cells} {self.unit},"
        self.bar.update(self.task, advance=task.total if is_last else work, description=count)
        elapsed = task.elapsed or 0
        if is_last or elapsed > self.shown_at + (0.2 if is_live else max(5, elapsed / 10)):
            self.shown_at = elapsed
            with self.console.capture() as line:
                self.console.print(self.bar)
            start, end = CLEAR_LINE if is_live else "", "" if is_live and not is_last else "\n"
            print(start + line.get().rstrip(), end=end, file=sys.stderr, flush=True)
