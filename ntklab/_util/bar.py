"""A progress bar on standard error, with the time remaining."""

import math
import sys

from rich import progress
from rich.console import Console

CLEAR_LINE = "\r\x1b[K"


class Bar:
    """Shows how far some work has got. In a log it prints its line now and then.

    Args:
        unit: What is counted, in the plural.
        count: How many there are.
        work: The work that they take together, in any unit.
        patience: Work that ends within so many seconds shows nothing.
    """

    def __init__(self, unit: str, count: int, work: float, patience: float = 0.0) -> None:
        self.unit, self.count, self.patience = unit, count, patience
        self.console, self.done, self.shown_at = Console(stderr=True), 0, -math.inf
        bar = [progress.BarColumn(24)] if self.console.is_terminal else []
        elapsed, left = progress.TimeElapsedColumn(), progress.TimeRemainingColumn()
        times = elapsed, "elapsed,", left, "remaining"
        self.bar = progress.Progress(*bar, "{task.description}", *times, speed_estimate_period=3600)
        self.task = self.bar.add_task("", total=work)

    def advance(self, count: int = 1, work: float = 1) -> None:
        """Record that `count` more items are done, which took `work` out of the total work."""
        self.done += count
        is_last, is_live = self.done == self.count, self.console.is_terminal
        (task,) = self.bar.tasks
        words = f"{self.done}/{self.count} {self.unit},"
        self.bar.update(self.task, advance=task.total if is_last else work, description=words)
        elapsed = task.elapsed or 0
        is_due = elapsed > self.shown_at + (0.2 if is_live else max(5, elapsed / 10))
        if (is_last or is_due) and elapsed >= self.patience:
            self.shown_at = elapsed
            with self.console.capture() as line:
                self.console.print(self.bar)
            start, end = CLEAR_LINE if is_live else "", "" if is_live and not is_last else "\n"
            print(start + line.get().rstrip(), end=end, file=sys.stderr, flush=True)
