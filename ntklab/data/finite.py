"""A finite set of rows as a population: how its training and test sets are drawn and scaled.

`examples.pool` is a count: training sets are drawn from so many of the first rows. The last
`examples.own_test` rows, if any, are the user's own test set. `examples.groups` gives rows with
identical inputs the same number, and `examples.repeats` counts the rows that copy an earlier one.
`data` is the config's [data] section. With `data.as_is`, examples are neither flattened nor scaled,
and `examples.form` records their types and shapes; otherwise it is None.

A sweep trains networks of several widths on a task of one size; a learning curve varies the number
of training rows. `coordinates` are integers that pick a draw's random stream. A draw's `unit` is
the number by which its labels were divided, to standardize them.
"""

from dataclasses import dataclass, replace

import numpy as np

from ntklab._util.checks import Refusal
from ntklab._util.notes import warning
from ntklab.config import Data
from ntklab.data import labels, splitting, trees
from ntklab.data.examples import Examples
from ntklab.data.population import (
    MOST_POOLED,
    NOISE,
    SAMPLE,
    TEST_ORDER,
    CurveFacts,
    DrawnTask,
    Population,
)
from ntklab.data.readers import OPENML_IMAGES
from ntklab.data.readers import TASK as GIVEN_TASK  # the `data.source` of a `Task` from Python
from ntklab.data.task import Task, TaskSizes, hash_arrays, random_stream, root_mean_square

# A sweep's sizes, if the config gives none. A given `Task` or an own test set is used whole.
DEFAULT_TRAIN, DEFAULT_DIGITS_TRAIN, DEFAULT_TEST = 256, 64, 128
TRIED_SHARE = 0.75  # of the largest training set: the most that ntklab tries unasked


def scaling_of(data: Data) -> str:
    """How the features are standardized: `data.scaling`, or else the default for the source.

    It is "feature" (each by its own deviation), "shared" (all by one deviation) or "none".
    """
    defaults = dict.fromkeys(["digits", *OPENML_IMAGES], "shared") | {GIVEN_TASK: "none"}
    return "none" if data.as_is else data.scaling or defaults.get(data.source, "feature")


@dataclass(frozen=True)
class Finite(Population):
    """The rows of a file, a data set or some arrays.

    Each draw is standardized by its own training rows. Identical rows are never split between its
    training and its test set. If the user has a test set of their own, every draw trains on their
    training rows and tests on their test rows.
    """

    examples: Examples

    @property
    def most_trained(self) -> int:
        """The most training rows that a draw can have, and still be sure of a row to test on."""
        examples = self.examples
        return examples.pool if examples.own_test else splitting.most_to_train_on(examples.groups)

    def most_tested(self, train: int) -> int:
        """How many test rows every draw of `train` training rows is sure to have.

        Without an own test set, `most_trained` rows leave one, and each row fewer leaves one more.
        """
        return self.examples.own_test or self.most_trained - train + 1

    @property
    def most_to_try(self) -> float:
        """The largest training set that ntklab chooses by itself, as in a search over sizes."""
        if self.examples.own_test:
            return self.most_trained
        return max(TRIED_SHARE * self.most_trained, 1)  # the other rows are left to test on

    def _rows(self, train: int, test: int, *coordinates: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices of `train` random rows to train on, and of up to `test` to test on."""
        examples, rng = self.examples, random_stream(self.base_seed, SAMPLE, *coordinates)
        if not examples.own_test:
            chosen, rest = splitting.divide(examples.groups, rng, train)
            return chosen, rest[:test]
        chosen = rng.permutation(examples.pool)[:train]
        return chosen, examples.pool + np.sort(rng.permutation(examples.own_test)[:test])

    def _scaled(self, train: np.ndarray, test: np.ndarray) -> DrawnTask:
        """The rows with these indices, standardized by the training rows."""
        examples, scaling, unit = self.examples, scaling_of(self.data), 1.0
        (x, y), (x_test, y_test) = (
            trees.take((examples.x, examples.y), at) for at in (train, test)
        )
        if scaling != "none":
            scale = splitting.Standardization.of(x, shared=scaling == "shared")
            x, x_test = scale(x), scale(x_test)
            if not examples.classes:
                scale = splitting.Standardization.of(y, shared=True)
                y, y_test, unit = scale(y), scale(y_test), scale.deviation.item()
        classes, image, form = examples.classes, examples.image, examples.form
        task = Task(x, y, x_test, y_test, classes, image=image, as_is=bool(form), form=form)
        return DrawnTask(task, unit)

    def _noisy(self, draw: DrawnTask, *coordinates: int) -> DrawnTask:
        """The draw, with `data.noise_var` or `data.flip` applied to its training labels."""
        if not (self.data.noise_var or self.data.flip):
            return draw
        rng = random_stream(self.base_seed, NOISE, *coordinates)
        y = labels.with_noise(draw.task.y, rng, self.data.noise_var, self.data.flip)
        return draw._replace(task=replace(draw.task, y=y))

    def draw(self, train: int, test: int, *coordinates: int) -> DrawnTask:
        """`train` random rows with any label noise, and up to `test` others without it."""
        return self._noisy(self._scaled(*self._rows(train, test, *coordinates)), *coordinates)

    def draw_in_turn(self, train: int, test: int, turn: int) -> DrawnTask:
        """Draw number `turn` of a series in which every row is tested about equally often.

        A few outlying rows can carry much of the error, and random test sets would often miss them.
        So the rows have one fixed cyclic order, and each turn tests the next `test` rows in it that
        are neither among its training rows nor copies of them.
        """
        # The leading 0 keeps these streams apart from a learning curve's, which are (size, trial).
        coordinates, testable = (0, train, turn), self.examples.own_test or self.examples.pool
        chosen, others = self._rows(train, testable, *coordinates)
        place_in_cycle = random_stream(self.base_seed, TEST_ORDER).permutation(testable)
        first_row = self.examples.pool if self.examples.own_test else 0
        places_ahead = (place_in_cycle[others - first_row] - turn * test) % testable
        tested = others[np.argsort(places_ahead)[:test]]
        return self._noisy(self._scaled(chosen, tested), *coordinates)

    def pool(self, size: int, *coordinates: int) -> DrawnTask:
        """A sample that stands in for the whole population, when a prediction measures a kernel.

        Its training set is up to `size` random rows without label noise. Its test set is a dummy.
        """
        rng = random_stream(self.base_seed, *coordinates or [SAMPLE])
        rows = splitting.shuffled(self.examples.groups, rng)[:size]
        return self._scaled(rows, rows[:1])

    def _check_sizes(self, train: int, test: int) -> None:
        pool, own = self.examples.pool, self.examples.own_test
        if train > pool or test > (own or pool - train):
            raise Refusal(
                f"there are too few rows: data.train and data.test ask for {train} + {test}, and "
                f"the data has {f'{pool} + {own}' if own else pool}; lower them"
            )

    def _task_sizes(self, train: int, test: int) -> TaskSizes:
        examples, image = self.examples, self.examples.image
        dim, outputs = trees.size_of_example(examples.x), examples.y[0].size
        return TaskSizes(train, test, dim, outputs, image and image.shape, examples.form)

    def sweep_sizes(self) -> TaskSizes:
        """The sizes of `sweep_task`: `data.train` and `data.test`, or defaults that fit."""
        data, examples, rows = self.data, self.examples, self.examples.pool
        usual = {"digits": DEFAULT_DIGITS_TRAIN, GIVEN_TASK: rows}.get(data.source, DEFAULT_TRAIN)
        if examples.own_test:
            return self._task_sizes(data.train or min(usual, rows), data.test or examples.own_test)
        spare = rows - data.train if data.train else rows // 5
        test = data.test or min(DEFAULT_TEST, max(spare, 1))
        train = data.train or max(min(usual, rows - test, self.most_trained), 1)
        return self._task_sizes(train, test)

    def sweep_task(self, seed: int = 0) -> Task:
        """The training and test set of a sweep's networks, with a description of how it was made.

        All seeds get the same one, unless `data.resample` is set.
        """
        examples, (train, test, *_) = self.examples, self.sweep_sizes()
        self._check_sizes(train, test)
        if train > self.most_trained:
            raise Refusal(
                f"identical rows stay on one side of a split, so data.train = {train} could leave "
                f"none to test on; lower it to {self.most_trained}"
            )
        is_fixed = train == examples.pool and not (self.data.noise_var or self.data.flip)
        if self.data.resample and is_fixed:
            raise Refusal(
                f"data.resample has nothing to draw from, since all {train} training rows are in "
                "use; lower data.train"
            )
        rows, test_rows = self._rows(train, test, *(coordinates := self._coordinates_of(seed)))
        rows = np.sort(rows) if examples.own_test else rows  # the user's own sets keep their order
        draw, text = self._scaled(rows, test_rows), examples.description
        if scaling_of(self.data) != "none":
            if not (draw.task.x.any() and draw.task.y.any()):
                raise Refusal(
                    f"the {train} training rows do not vary, so they cannot be standardized; "
                    "raise data.train, or set data.scaling to none"
                )
            text += f" The inputs' root mean square was {root_mean_square(examples.x[rows]):.3g};"
            text += f" their dimensions are standardized {self._scaling_words}."
            if not examples.classes:
                pooled = splitting.Standardization.of(examples.y[: examples.pool], shared=True)
                text += (
                    " The target is centred and divided by its deviation on the training rows: "
                    f"{draw.unit:.6g} in one draw, and {pooled.deviation.item():.6g} over all rows."
                )
        if (sizes := draw.task.sizes.words()) not in text:  # a task from Python may have said it
            how = "from your own two sets" if examples.own_test else "drawn at random"
            text += f"{sizes}, {'as given' if self.data.source == GIVEN_TASK else how}."
        text += self._resampling_words + self._noise_words
        return replace(self._noisy(draw, *coordinates).task, description=text)

    def for_curve(self, most_samples: int) -> "Finite":
        """The random subset of the rows, and of any own test rows, that a curve's trials share."""
        data, examples = self.data, self.examples
        rows = min(examples.pool, MOST_POOLED)
        if data.train:
            rows = data.train + (0 if examples.own_test else data.test or 0)
        if most_samples > (rows if examples.own_test else rows - 1):
            raise Refusal(
                f"samples goes up to {most_samples}, which leaves too few rows to test on: {rows} "
                f"of the data's {examples.pool} are in use. Keep samples below {rows}"
                + (", or raise data.train" if rows < examples.pool else "")
            )
        own_test = examples.own_test and (data.test or min(examples.own_test, MOST_POOLED))
        self._check_sizes(rows, own_test)
        chosen, test = self._rows(rows, own_test)
        kept = np.r_[np.sort(chosen) if own_test else chosen, test]
        x, y = trees.take((examples.x, examples.y), kept)
        examples = replace(examples, x=x, y=y, own_test=own_test)
        part = replace(self, examples=examples)
        if most_samples > part.most_trained:
            raise Refusal(
                f"samples goes up to {most_samples}, and identical rows stay on one side of a "
                f"split, which could leave none to test on; keep samples up to {part.most_trained}"
            )
        return part

    def curve_sizes(self, samples: int) -> TaskSizes:
        """The sizes of a learning curve's trial that trains on `samples` rows."""
        return self._task_sizes(samples, self.examples.own_test or self.examples.pool - samples)

    def curve_facts(self) -> CurveFacts:
        """What a learning curve reports on its data: a description, a `unit` and notes."""
        examples, unit, notes = self.examples, self.pool(MOST_POOLED).unit, list(self.notes)
        tested = f"{examples.own_test} of your own test rows" if examples.own_test else "the rest"
        text = examples.description
        text += f" Each trial trains on some of {examples.pool} rows, and tests on {tested}."
        if scaling_of(self.data) != "none":
            text += (
                f" It standardizes the input dimensions {self._scaling_words}, on its own "
                "training rows."
            )
            if not examples.classes:
                text += " It does the same to the target."
                text += f" All errors are of the target divided by {unit:.6g}."
        if self.data.test and not (self.data.train or examples.own_test):
            wording = "data.test plays no part without data.train; all other rows are tested on."
            notes.append(warning("unused_key", wording))
        return CurveFacts(text + self._noise_words, unit, notes)

    def fingerprint(self, sweep_task: Task | None = None) -> str:
        """A hash of all rows, and of what decides how they are split. `sweep_task` is not used.

        A stored run recognizes its data by it.
        """
        examples, split = self.examples, []
        if examples.own_test:
            split = [examples.own_test]
        elif examples.repeats:
            split = [0, examples.repeats]  # no own test rows, and so many copies
        return hash_arrays(*trees.leaves(examples.x), examples.y, *map(np.array, split))

    @property
    def _scaling_words(self) -> str:
        return "by one shared factor" if scaling_of(self.data) == "shared" else "one by one"

    @property
    def _noise_words(self) -> str:
        """A sentence on the label noise, if there is any."""
        flip, variance = self.data.flip, self.data.noise_var
        if flip:
            return f" Each training label is changed to another class with the chance {flip:g}."
        return f" The training labels get noise of variance {variance:g}." if variance else ""
