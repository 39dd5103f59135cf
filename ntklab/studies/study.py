"""What `studies.driver` needs of each kind of run.

A cell is the unit of a run that is computed and stored by itself, such as one width and seed.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ntklab._util import references
from ntklab._util.notes import Note
from ntklab.config.variables import NamedArrays
from ntklab.data import trees
from ntklab.data.task import Task
from ntklab.execution.group import Group
from ntklab.store.folder import Cell, CellAxes
from ntklab.store.resume import RunInputs
from ntklab.training.routine import StateSaver


class Common(NamedTuple):
    """The part of a run's results that belongs to no one cell, such as a curve's theory."""

    arrays: NamedArrays
    notes: list[Note]


class Study(ABC):
    """Base class for a config with its data and its code loaded.

    The constructor refuses a config that is wrong or does not fit in memory, before anything is
    written. A study is pickled for the workers, which call `compute`.

    Attributes:
        kind: What the run stores as its kind. `config.kinds.kind_of` reads that.
        description: What the data is, and what was done to it.
        inputs: The hashes of the data and of the user's code.
        loader: What loaded that code.
        preamble: What to tell the user before `common`, if that takes a while.
    """

    kind: str
    description: str
    inputs: RunInputs
    loader: references.Loader
    preamble = ""

    @abstractmethod
    def axes(self) -> CellAxes:
        """The coordinates of the cells along each axis."""

    @abstractmethod
    def groups(self, cells: list[Cell]) -> list[Group]:
        """These cells, in the groups in which they are computed."""

    @abstractmethod
    def common(self) -> Common:
        """Compute the variables and notes that belong to the whole run, and not to one cell."""

    @abstractmethod
    def compute(self, cells: list[Cell], saver: StateSaver) -> list[NamedArrays]:
        """The variables of each cell of one group."""


def data_form(task: Task) -> str:
    """Say whether a task's labels are classes or a regression target, and any image shape.

    A run is resumed only if this text is unchanged, even when the numbers are the same.
    `task.form` is set only for examples that keep their own types and shapes, such as tokens.
    """
    if task.form:
        classes = ", as classes" if task.classes else ""
        return f"inputs {task.form.inputs} and labels {trees.words(task.y)}{classes}"
    labels = f"{len(task.classes)} classes" if task.classes else "a regression target"
    return labels + (f", and images of {task.image.shape}" if task.image else "")
