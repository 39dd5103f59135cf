"""How a run tells its caller what it is doing.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
"""

from ntklab._util import checks
from ntklab._util.notes import Note

GO_ON = "What was finished is kept: run the same command again to go on."


class Unfinished(RuntimeError):
    """Some cells could not be computed. Those that were are stored."""


class Terminated(SystemExit):
    """A signal asked the process to end. The cells in progress are stored as far as they got."""


class Progress:
    """Base class for following a run. By default it shows nothing but the warnings."""

    def say(self, message: str) -> None:
        """Called with something that the user should read."""

    def note(self, note: Note) -> None:
        """Called with each note on the run, before its cells are computed."""
        if note.is_warning:
            checks.warn(note.text)
        else:
            self.say(f"Note: {note}")

    def begin(self, cells: int, work: float) -> None:
        """Called before computing, with the number of `cells` and their estimated total `work`."""

    def advance(self, cells: int, work: float) -> None:
        """Called with the `cells` and the `work` (in the unit of `begin`) that were just done."""


class ProgressByParts:
    """Reports work to a `Progress` in consecutive parts, each of which may exceed its estimate."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.waiting: list[float] = []  # the expected work of the parts to come, the next one last
        self.left: list[float] = []  # the present part's unreported work; empty if none is begun
        self.said: set[str] = set()

    def say(self, message: str) -> None:
        """Pass a message on, unless an earlier part has said the same."""
        if message not in self.said:
            self.said.add(message)
            self.progress.say(message)

    def begin(self, expected: list[float]) -> None:
        """Announce the parts, with the work that each is `expected` to take."""
        self.waiting = expected[::-1]
        self.progress.begin(len(expected), sum(expected))

    def advance(self, work: float) -> None:
        """Report work in the present part: at most a quarter of what is left, so some remains."""
        work = min(work, self.left[0] / 4)
        self.left[0] -= work
        self.progress.advance(0, work)  # each part counts as a cell, and none is finished

    def next_part(self) -> None:
        """End any present part, and begin any next one."""
        if self.left:
            self.progress.advance(1, self.left.pop())
        if self.waiting:
            self.left.append(self.waiting.pop())
