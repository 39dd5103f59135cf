"""From the [data] section of a config, or from arrays, to a population of examples.

A `Population` is what training and test sets are drawn from: a `Sphere` of synthetic points, or a
`Finite` set of rows. A sweep trains networks of several widths and seeds on one such draw, a
`Task`. With `data.as_is`, inputs keep their types and shapes, and `examples.form` is set.
"""

from dataclasses import fields, replace
from typing import Any

import numpy as np

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import warning
from ntklab.config import Data, SweepConfig
from ntklab.config.data import is_file
from ntklab.data import readers
from ntklab.data.as_is import examples_as_is, joined_as_is
from ntklab.data.examples import Examples, from_rows, in_test_set, joined
from ntklab.data.finite import Finite
from ntklab.data.population import Population
from ntklab.data.sphere_task import Sphere
from ntklab.data.task import Task

GivenData = tuple[Any, Any] | Task
"""Data that is passed in from Python: arrays (x, y), or a task with its own test set."""


def with_given(data: Data, given: GivenData | None) -> Data:
    """`data`, with the source that a run records for data from Python, if any is `given`."""
    if given is None:
        return data
    if not isinstance(given, Task) and not (isinstance(given, tuple | list) and len(given) == 2):
        raise Refusal("data must be a pair of arrays, (x, y), or a ntklab.Task")
    return replace(data, source=readers.TASK if isinstance(given, Task) else readers.ARRAYS)


def _of_task(task: Task) -> Examples:
    """A task's rows, exactly as they are given, even if it tests on some of its training rows."""
    x, y, tests = task.points, np.concatenate([task.y, task.y_test]), len(task.y_test)
    notes: tuple[str, ...] = ()
    if count := in_test_set(x, tests).sum():
        notes = (
            f"{count} training rows of this task are also test rows, so its test error is in part "
            "a training error.",
        )
    description = task.description or "A task from Python."
    return Examples(x, y, task.classes, description, task.image, tests, notes, task.form)


def _with_base_names(examples: Examples, data: Data) -> Examples:
    """Cut the folders from the paths in the description and the notes, which reports show."""
    texts = [examples.description, *examples.notes]
    for path in sorted(readers.files_of(data), key=lambda path: -len(str(path))):
        texts = [text.replace(str(path), path.name) for text in texts]
    return replace(examples, description=texts[0], notes=tuple(texts[1:]))


def read_examples(data: Data, given: GivenData | None = None) -> Examples:
    """All rows of a finite source, or of the data that is `given` in its place."""
    join, examples_from = (joined_as_is, examples_as_is) if data.as_is else (joined, from_rows)
    if isinstance(given, Task):
        examples = _of_task(given)
    elif given is not None:
        examples = examples_from(join("the arrays", given), data)
    else:
        rows = readers.source_of(data.source).read(data)
        examples = _with_base_names(examples_from(rows, data), data)
    if examples.form and (data.flip or data.noise_var):
        raise Refusal("with as_is, ntklab adds no noise to the labels; add it to them yourself")
    if data.flip and not examples.classes:
        raise Refusal("data.flip needs classes; for a regression target, use data.noise_var")
    if examples.repeats and not examples.own_test:
        repeats = examples.repeats
        text = f" {repeats} rows repeat another's inputs, and stay on its side of a split."
        examples = replace(examples, description=examples.description + text)
    return examples


def check_keys_apply(data: Data) -> None:
    """Refuse a key that is set, although its source has no use for it."""
    for key in fields(Data):
        is_set = getattr(data, key.name) != key.default
        if is_set and key.name not in (*readers.keys_of(data.source), "dim"):
            raise Refusal(
                f"data.{key.name} does not apply to this source ({data.source}); remove it"
            )


def population_of(
    data: Data, base_seed: int, given: GivenData | None = None, default_dim: int = Data.dim
) -> Population:
    """Open the source that `data` names, or the data that is `given` in its place.

    `default_dim` is the `data.dim` of a config that does not set it. Only the sphere uses
    `data.dim`. Other sources ignore it, with a warning if it is not at its default.
    """
    data = with_given(data, given)
    check_keys_apply(data)
    if data.source == "sphere":
        return Sphere(data, base_seed)
    examples = read_examples(data, given)
    notes = [warning("data", "{doubt}", doubt=doubt) for doubt in examples.notes]
    if data.dim not in (Data.dim, default_dim):
        wording = "data.dim is ignored: it belongs to the sphere, and these data have their own."
        notes.append(warning("unused_key", wording))
    return Finite(data, base_seed, examples, notes=tuple(notes))


def for_fine_tuning(config: SweepConfig, population: Population) -> tuple[SweepConfig, Population]:
    """Adapt a sweep to a pretrained model: keep one width, and leave the user's data unscaled.

    Such a model expects inputs and targets in their original units. So the user's own data are
    standardized only if `data.scaling` asks for that.
    """
    if len(config.widths) > 1 and config.widths != config.model.traits.default_widths:
        raise Refusal("a pretrained model has no width; leave out widths, and use a grid")
    data = population.data
    if data.scaling is None and (data.source == readers.ARRAYS or is_file(data.source)):
        population = replace(population, data=replace(data, scaling="none"))
    return replace(config, widths=config.widths[:1]), population


def load_task(data: Data, base_seed: int = 0, seed: int = 0) -> Task:
    """The task that a sweep with this `data` and `base_seed` trains on.

    With `data.resample` each `seed` of the sweep has its own task. Otherwise all have the same.

    >>> load_task(Data("digits")).y.shape
    (64, 10)
    """
    data, base_seed = checks.instance("data", data, Data), checks.seed("base_seed", base_seed)
    population = population_of(data, base_seed)
    task = population.sweep_task(checks.seed("seed", seed))
    for each in population.notes:
        checks.warn(each.text)
    return task
