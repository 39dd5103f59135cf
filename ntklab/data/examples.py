"""A finite set of examples, from any source: checked, flattened, and with encoded labels.

The pool is the set of rows from which training sets are drawn.

In neural recordings, several rows may be noisy *trials* of one *stimulus*. If `data.stimulus` names
each row's stimulus, its trials are averaged into one example.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ntklab._util import checks
from ntklab._util.checks import Refusal, listed
from ntklab.config import Data
from ntklab.config.data import is_file
from ntklab.data import labels, repeats, splitting, trees
from ntklab.data.task import Form, Image, check_is_no_tree

FEWEST_ROWS = 4
# The thresholds of `_check_no_repeats`.
SAME_LABEL_SHARE = 0.8  # of the rows, which have their nearest neighbour's label
FEWEST_CLUSTERS, CLUSTERS_PER_CLASS = 8, 1.5
FEWEST_REAL_LABELS = 20  # distinct values, each of which occurs twice or more on average


class RawRows(NamedTuple):
    """What a reader found, before it is checked, flattened or encoded.

    Attributes:
        x: The inputs, one for each row.
        y: Their labels, as numbers or as text.
        source: What messages call the source.
        own_test: How many of the last rows are the user's own test set.
        names: The name of each feature, if the source has names.
        target: The name of the labels.
        as_classes: Whether the source says that the labels are classes.
        keep_constant: Whether features that never vary are kept.
        left_out: Sentences for the description, on what the reader left out.
        notes: Doubts that the user should be warned of.
        where: For a table: a function from a label's index to its file, row and column in words.
        stimulus: What names each row's stimulus, if `data.stimulus` gives that.
    """

    x: Any
    y: Any
    source: str
    own_test: int = 0
    names: Sequence[str] = ()
    target: str = "y"
    as_classes: bool = False
    keep_constant: bool = False
    left_out: str = ""
    notes: Sequence[str] = ()
    where: Callable[[int], str] | None = None
    stimulus: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Examples:
    """All M rows of a source, before they are split or scaled. Classes are one-hot rows."""

    x: Float[np.ndarray, "M dim"] | trees.Tree
    y: Shaped[np.ndarray, "M ..."]
    classes: tuple[str, ...]
    """The names of the classes; empty for regression."""
    description: str
    image: Image | None = None
    """The shape of the examples as images, if they are images."""
    own_test: int = 0
    """How many of the last rows are the user's own test set."""
    notes: tuple[str, ...] = ()
    form: Form | None = None
    """The types and shapes of one example, if `data.as_is` leaves the arrays unflattened."""

    @property
    def pool(self) -> int:
        """How many of the first rows may be trained on: all but the user's own test set."""
        return len(self.y) - self.own_test

    @cached_property
    def groups(self) -> Int[np.ndarray, " pool"]:
        """For each row of the `pool`, a number that it shares with rows of identical features."""
        return splitting.groups_of(trees.take(self.x, slice(self.pool)))

    @property
    def repeats(self) -> int:
        """How many rows of the `pool` repeat the features of an earlier one."""
        return self.pool - 1 - int(self.groups.max())


def joined(source: str, train: tuple[Any, Any], test: tuple[Any, Any] | None = None) -> RawRows:
    """Arrays (x, y), and those of a test set if there is one, as one set of rows."""
    for x, _ in filter(None, [train, test]):
        check_is_no_tree(f"x in {source}", x, "set data.as_is")
    parts = [
        (checks.unmasked(f"x in {source}", x), checks.unmasked(f"y in {source}", y))
        for x, y in filter(None, [train, test])
    ]
    for x, y in parts:
        if x.ndim == 0 or y.ndim not in (1, 2) or len(y) != len(x):
            raise Refusal(
                f"{source}: x has shape {x.shape} and y has shape {y.shape}; they need the "
                "same number of rows, and y at most two dimensions unless data.as_is is set"
            )
    if test is None:
        return RawRows(*parts[0], source)
    for name, one, two in zip("xy", *parts, strict=True):
        # Both must be numbers, or both bytes, or both other text.
        kinds = {(array.dtype.kind in "USO", array.dtype.kind == "S") for array in (one, two)}
        if one.shape[1:] != two.shape[1:] or len(kinds) > 1 or not len(two):
            raise Refusal(
                f"{source}: {name} has shape {one.shape} and type {one.dtype} for training, but "
                f"{two.shape} and {two.dtype} for testing; save both the same way"
            )
    x, y = (np.concatenate(both) for both in zip(*parts, strict=True))
    return RawRows(x, y, source, own_test=len(parts[1][0]))


def in_test_set(x: trees.Tree, own_test: int) -> Bool[np.ndarray, " M"]:
    """Which of the training rows have the features of one of the last `own_test` rows."""
    pool = len(groups := splitting.groups_of(x)) - own_test
    return np.isin(groups, groups[pool:]) & (np.arange(len(groups)) < pool)


def check_enough(rows: RawRows) -> None:
    """Refuse a source that has too few rows to train on."""
    if (count := len(rows.y) - rows.own_test) < FEWEST_ROWS:
        raise Refusal(
            f"{rows.source} has too few rows: {count}, and at least {FEWEST_ROWS} are needed"
        )


def without_test_rows(rows: RawRows) -> RawRows:
    """Leave out the training rows that are in the user's own test set too."""
    if not rows.own_test or not (leaked := in_test_set(rows.x, rows.own_test)).any():
        return rows
    kept, count = np.flatnonzero(~leaked), int(leaked.sum())
    if len(kept) - rows.own_test < FEWEST_ROWS:
        raise Refusal(
            f"{count} of the {len(leaked) - rows.own_test} training rows of {rows.source} are also "
            "test rows, which leaves too few to train on; give a test set of other examples"
        )
    note = f"{count} training rows of {rows.source} are also test rows, so they are left out."
    return rows._replace(
        x=trees.take(rows.x, kept),
        y=rows.y[kept],
        left_out=f"{rows.left_out} Left out because they are test rows too: {count} rows.",
        notes=(*rows.notes, note),
        where=rows.where and (lambda index: rows.where(kept[index])),  # type: ignore[misc]
    )


def _image_of(rows: RawRows, data: Data) -> Image | None:
    """The shape of the examples as images, by `data.image_shape` or else by their own shape."""
    natural, declared = Image.of(rows.x.shape[1:]), Image.of(data.image_shape)
    if declared is None:
        return natural
    if math.prod(declared.shape) != rows.x[0].size:
        raise Refusal(
            f"data.image_shape has {math.prod(declared.shape)} pixels, but each example of "
            f"{rows.source} has {rows.x[0].size} features"
        )
    if natural and [n for n in natural.shape if n > 1] != [n for n in declared.shape if n > 1]:
        raise Refusal(
            f"data.image_shape is {data.image_shape}, but the examples of {rows.source} have the "
            f"shape {rows.x.shape[1:]}, and reshaping would scramble them; if their channels come "
            "first, save np.moveaxis(x, 1, -1)"
        )
    return declared._replace(is_declared=True)


def _averaged(rows: RawRows, as_classes: bool) -> RawRows:
    """One row for each stimulus, with the mean of its trials. They must have one class."""
    stimulus, names = repeats.numbered(rows.stimulus, "data.stimulus")
    if rows.own_test or len(stimulus) != len(rows.y):
        raise Refusal(
            f"data.stimulus needs one value for each of the {len(rows.y)} rows of {rows.source}, "
            "and no test set of your own"
        )
    y = rows.y[np.unique(stimulus, return_index=True)[1]]
    if (differs := (y[stimulus] != rows.y).reshape(len(stimulus), -1).any(axis=1)).any():
        if as_classes or rows.y.dtype.kind not in "iuf":
            name = names[stimulus[differs.argmax()]]
            raise Refusal(f"the trials of stimulus {name} have different classes; give each one")
        y = repeats.means_by_stimulus(checks.labels("y", rows.y, len(stimulus)), stimulus)
    text = f" Each row is the mean of a stimulus's trials, of which there were {len(stimulus)}."
    x = repeats.means_by_stimulus(rows.x, stimulus)
    return rows._replace(x=x, y=y, left_out=text + rows.left_out, where=None)


def _check_no_repeats(x: np.ndarray, y: np.ndarray, source: str) -> None:
    """Refuse rows that look like noisy trials of the same stimuli, which a split would leak.

    Most rows must share their nearest neighbour's label. Besides, either the rows form more tight
    clusters than the classes would explain, or the labels are many real numbers that recur.
    """
    clusters = repeats.clusters_in(repeats.distances_of_rows(x), len(x), y)
    are_whole, label_count = (y % 1 == 0).all(), len(np.unique(y, axis=0))
    cluster_count = len(x) / clusters.size
    too_many = max(FEWEST_CLUSTERS, CLUSTERS_PER_CLASS * label_count * are_whole)
    are_stimuli = clusters.are_repeats and cluster_count >= too_many
    real_labels_recur = not are_whole and FEWEST_REAL_LABELS <= label_count <= len(x) / 2
    if clusters.same_label > SAME_LABEL_SHARE and (are_stimuli or real_labels_recur):
        raise Refusal(
            f"the rows of {source} look like several noisy trials of each stimulus, so a random "
            "split would test on stimuli that were trained on. Set data.stimulus to "
            "the column or the array that names them, or average them yourself. "
            f"If each row is an example of its own, set data.stimulus to {repeats.EACH_ROW}"
        )


def from_rows(rows: RawRows, data: Data) -> Examples:
    """Flatten each example, leave out constant features, and turn classes into one-hot labels."""
    source = rows.source
    rows = rows._replace(x=checks.finite_array(f"x in {source}", rows.x))
    if rows.stimulus is not None:
        rows = _averaged(rows, data.classes or rows.as_classes)
    check_enough(rows)
    rows, image = without_test_rows(rows), _image_of(rows, data)
    features, pool = rows.x.reshape(len(rows.x), -1), len(rows.x) - rows.own_test
    constant = (features[:pool] == features[0]).all(axis=0)  # judged by the training rows alone
    if constant.all():
        raise Refusal(f"{source} has no feature that varies from row to row")
    used, names = ~constant | rows.keep_constant | (data.scaling == "none"), np.array(rows.names)
    name_of_y = f"the target {rows.target!r} in {source}"
    as_classes = data.classes or rows.as_classes
    targets = labels.encode(rows.y, name_of_y, as_classes, rows.where)
    if not (data.stimulus or rows.own_test) and (is_file(data.source) or data.source == "arrays"):
        _check_no_repeats(features, targets.y, source)
    text = f"Read {source}: {pool} rows"
    text += f" and {rows.own_test} test rows" if rows.own_test else ""
    text += f", {used.sum()} input dimensions" + (f" ({listed(names[used])})" if len(names) else "")
    text += f", target {rows.target!r}, task {targets.kind}.{rows.left_out}"
    if not used.all():
        which = listed(names[constant]) if len(names) else f"{constant.sum()} input dimensions"
        text += f" Left out because constant: {which}."
        features, image = features[:, used], image and image._replace(kept=used)
    notes = (*rows.notes, *targets.notes)
    is_unseen = targets.y[pool:].any(axis=0) & ~targets.y[:pool].any(axis=0)
    if targets.classes and is_unseen.any():
        unseen = listed(np.array(targets.classes)[is_unseen])
        notes += (f"The test set has classes that {source} has no training row of: {unseen}.",)
    return Examples(features, targets.y, targets.classes, text, image, rows.own_test, notes)
