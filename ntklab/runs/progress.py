"""How a run tells its caller what it is doing."""

from ntklab import checks
from ntklab.notes import Note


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
