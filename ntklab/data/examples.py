"""A finite set of examples, from any source, and its split into a task."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab import checks
from ntklab.data.task import Task

FEWEST_ROWS = 4


@dataclass(frozen=True, eq=False)
class Examples:
    """All the rows of a source, as they were read."""

    x: Float[np.ndarray, "M dim"]
    y: Float[np.ndarray, "M outputs"]
    classes: tuple[str, ...]
    description: str

    @property
    def columns(self) -> tuple[int, int]:
        """The numbers of features and of outputs."""
        return self.x.shape[1], self.y.shape[1]


def listed(names: Any, most: int = 12) -> str:
    """Names joined by commas, cut short if there are many."""
    names = [str(name) for name in names]
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def from_arrays(
    x: Any,
    y: Any,
    source: str,
    as_classes: bool = False,
    keep_constant: bool = False,
    names: list[str] | None = None,
    target: str = "y",
) -> Examples:
    """Flatten each example, leave out constant features, and turn classes into one-hot labels."""
    features, y = checks.finite_array(f"x in {source}", x), checks.unmasked(f"y in {source}", y)
    if features.ndim == 0 or y.ndim not in (1, 2) or len(y) != len(features):
        raise ValueError(
            f"{source}: x has shape {features.shape} and y has shape {y.shape}; they need the "
            "same number of rows, and y at most two dimensions"
        )
    rows = len(features)
    if rows < FEWEST_ROWS:
        raise ValueError(
            f"{source} has too few rows: {rows}, and at least {FEWEST_ROWS} are needed"
        )
    features = features.reshape(rows, -1)
    constant = (features == features[0]).all(axis=0)
    if constant.all():
        raise ValueError(f"{source} has no feature that varies from row to row")
    used = ~constant | keep_constant
    said = f"Read {source}: {rows} rows, {used.sum()} features"
    said += f" ({listed(np.array(names)[used])})" if names else ""
    targets, classes, kind = _encode(y, f"the target {target!r} in {source}", as_classes)
    said += f", target {target!r}, task {kind}."
    if not used.all():
        which = listed(np.array(names)[constant]) if names else f"{constant.sum()} features"
        said += f" Left out because constant: {which}."
    return Examples(features[:, used], targets, classes, said)


def _encode(y: np.ndarray, what: str, as_classes: bool) -> tuple[np.ndarray, tuple[str, ...], str]:
    """The labels as a matrix, the names of the classes if any, and the task in words."""
    if y.dtype == object:  # as pandas hands over a column of text
        if strays := [i for i, label in enumerate(y.ravel()) if not isinstance(label, str)]:
            raise ValueError(
                f"{what} holds {y.ravel()[strays[0]]!r} at index {strays[0]}; the labels must be "
                "all text, or an array of numbers"
            )
        y = y.astype(str)
    is_text = y.dtype.kind in "US"
    values = y.astype(str).reshape(len(y), -1) if is_text else checks.labels(what, y, len(y))
    if (values == values[0]).all():
        raise ValueError(f"{what} is the same in every row, so there is nothing to learn")
    if not (as_classes or is_text or y.dtype == bool):
        distinct = len(np.unique(values))
        if values.shape[1] == 1 and distinct <= 100 and (values % 1 == 0).all():
            hint = f"if its {distinct} whole values are classes, set data.classes"
            return values, (), f"regression ({hint})"
        return values, (), "regression"
    if values.shape[1] > 1:
        if is_text or not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise ValueError(f"{what} must be one column of classes, or one-hot rows")
        values = values.argmax(axis=1)[:, None]
    found, index = np.unique(values[:, 0], return_inverse=True)
    if len(found) > max(len(y) // 2, 2):
        raise ValueError(
            f"{what} has {len(found)} different values in {len(y)} rows ({listed(found, 3)}), "
            "too many for classes; check data.target_column and data.classes"
        )
    classes = tuple(str(label) if is_text else f"{label:.15g}" for label in found)
    kind = f"classification into {len(classes)} classes ({listed(classes)})"
    return np.eye(len(classes))[index], classes, kind


def split(
    examples: Examples, rng: np.random.Generator, train: int, test: int | None, scaling: str
) -> Task:
    """Shuffle, take the rows, and standardize with the statistics of the training rows alone.

    A regression target is standardized too. A feature that does not vary among the training rows
    is set to zero, since they say nothing about its scale or its effect. With `test` None, the
    training rows serve as the test rows too.
    """
    rows, test_rows, test = len(examples.x), slice(train if test else 0, None), test or 0
    if train + test > rows:
        raise ValueError(
            f"there are too few rows: data.train and data.test ask for {train} + {test}, and the "
            f"data has {rows}; lower them"
        )
    chosen = rng.permutation(rows)[: train + test]
    x, y, said = examples.x[chosen], examples.y[chosen], examples.description
    if scaling != "none":
        typical = np.sqrt(np.mean(x[:train] ** 2))
        x, _ = _standardize(x, train, shared=scaling == "shared")
        how = "by one shared factor" if scaling == "shared" else "one by one"
        said += f" The inputs' scale was {typical:.3g}; the features are standardized {how}."
        if not examples.classes:
            y, deviation = _standardize(y, train, shared=True)
            said += f" The target is centred and divided by {deviation.item():.6g}."
    return Task(x[:train], y[:train], x[test_rows], y[test_rows], examples.classes, said)


def _standardize(
    values: Float[np.ndarray, "M n"], train: int, shared: bool
) -> tuple[Float[np.ndarray, "M n"], Float[np.ndarray, " #n"]]:
    known = values[:train]
    varies = (known != known[0]).any(axis=0)
    if not varies.any():
        raise ValueError(
            f"the {train} training rows do not vary, so they cannot be standardized; raise "
            "data.train, or set data.scaling to none"
        )
    variance = known.var(axis=0)
    deviation = np.sqrt(variance.mean(keepdims=True) if shared else np.where(varies, variance, 1))
    return (values - known.mean(axis=0)) / deviation * (varies | shared), deviation
