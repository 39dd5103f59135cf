"""Messages, tables and progress. Results go to standard output, and the rest to standard error."""

import json
import sys
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from ntklab._util.bar import CLEAR_LINE, Bar
from ntklab.execution.progress import Progress

if TYPE_CHECKING:
    from ntklab.report.tables import Table

# Control characters in a user's text must not reach the terminal as commands.
INERT = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}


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
        unit: What is counted, in the plural. Cells are a run's parts, such as one width and seed.
        messages: The file for what the run says; by default standard output.
    """

    def __init__(self, unit: str = "cells", messages: Any = None) -> None:
        self.unit, self.messages = unit, messages

    def say(self, message: str) -> None:
        say(message, self.messages)

    def begin(self, cells: int, work: float) -> None:
        self.bar = Bar(self.unit, cells, work)

    def advance(self, cells: int, work: float) -> None:
        self.bar.advance(cells, work)


def say_theory_notes(numbers: Any) -> None:
    """Print the notes in the dataset of a prediction or an extrapolation."""
    for text in json.loads(numbers.attrs["theory_notes"]):
        say(f"Note: {text}")
