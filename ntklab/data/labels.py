"""From labels as they come, numbers or text, to a matrix of targets."""

import re
import unicodedata
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab._util import checks
from ntklab._util.checks import Refusal

# Patterns for the words that surely mark a missing value, and for those that may. MISSING
# begins with the empty word, and ends with MySQL's \N, punctuation, and Excel's error codes.
MISSING = r"|n\.?/?a\.?|#n/?[avd]|<na>|nan|null|\\n|\?|-+|\.|#[a-z/0]+[!?]"
PERHAPS_MISSING = r"none|nil|missing|unknown|undefined|\(blank\)"


class Targets(NamedTuple):
    """Encoded labels, with the names of their classes and any doubts about them."""

    y: Float[np.ndarray, "M outputs"]
    classes: tuple[str, ...]
    kind: str
    """The task, in words."""
    notes: list[str]


def marks_of_missing(words: Collection[str], pattern: str = MISSING) -> list[str]:
    """Those of these words that stand for a missing value.

    If "+" is among them, "-" is a class.
    """
    is_mark, signs = re.compile(pattern, re.IGNORECASE).fullmatch, "+" in words
    return [word for word in words if is_mark(word) and not (signs and word == "-")]


def normalized(y: np.ndarray, name_of_y: str) -> np.ndarray:
    """Text labels with one kind of space and of accent, so that look-alikes are equal."""
    distinct, index = np.unique(y, return_inverse=True)
    try:
        words = [w.decode() if isinstance(w, bytes) else w for w in distinct.tolist()]
    except UnicodeDecodeError:
        raise Refusal(f"{name_of_y} holds bytes that are not UTF-8; decode them first") from None
    return np.array([" ".join(unicodedata.normalize("NFC", w).split()) for w in words])[index]


def _check_spellings(
    labels: np.ndarray, name_of_y: str, cell_of: Callable[[int], str] | None
) -> list[str]:
    """Look for classes that are misspelt or that mark missing labels, and return the doubts.

    Labels that differ only in capitals or punctuation are refused in a table, where they are likely
    to be typing errors. In an array they get a note. Arguments as for `encode`.
    """
    notes, spellings = [], dict[str, str]()
    distinct, firsts = np.unique(labels, return_index=True)
    missing, doubtful = (marks_of_missing(distinct.tolist(), p) for p in (MISSING, PERHAPS_MISSING))
    for first in np.sort(firsts):
        label = str(labels[first])
        plain = unicodedata.normalize("NFKC", label).casefold().strip(".,;:\"' ") or label
        if (earlier := spellings.setdefault(plain, label)) != label:
            problem = (
                f"{label!r} differs from the label {earlier!r} only in capitals, punctuation or "
                "the width of its letters"
            )
            if cell_of:
                raise Refusal(f"{cell_of(first)}: {problem}; spell each class one way")
            notes.append(f"In {name_of_y}, {problem}. They are two classes.")
        elif label in missing:
            raise Refusal(
                f"{name_of_y} holds {label!r} at index {first}, which marks a missing value; "
                "remove "
                "those rows, or rename the class"
            )
        elif label in doubtful:
            notes.append(
                f"In {name_of_y}, {label!r} is taken as a class (rows: {np.sum(labels == label)}). "
                "If it means that the label is missing, remove those rows."
            )
    return notes


def encode(
    y: np.ndarray, name_of_y: str, as_classes: bool, cell_of: Callable[[int], str] | None = None
) -> Targets:
    """Turn labels into a matrix of targets. Classes become one-hot rows.

    Args:
        y: The labels, as numbers or as text.
        name_of_y: What messages call the labels.
        as_classes: Whether numbers are classes too. Text and truth values always are.
        cell_of: For a table: a function from a label's index to its file, row and column in words.
            For arrays it is None.
    """
    if y.dtype == object:  # as pandas hands over a column of text
        not_text = [i for i, each in enumerate(y.ravel()) if not isinstance(each, str | bytes)]
        if not_text:
            raise Refusal(
                f"{name_of_y} holds {y.ravel()[not_text[0]]!r} at index {not_text[0]}; the labels "
                "must "
                "be all text, or an array of numbers"
            )
        y = np.array(y.tolist())
    is_text = y.dtype.kind in "US"
    values = (
        normalized(y, name_of_y).reshape(len(y), -1)
        if is_text
        else checks.labels(name_of_y, y, len(y))
    )
    if (values == values[0]).all():
        raise Refusal(
            f"{name_of_y} is the same in every row, so there is nothing to learn"
            + ("; check data.target_column" if cell_of else "")
        )
    if not (as_classes or is_text or y.dtype == bool):
        count = len(np.unique(values))
        may_be_classes = values.shape[1] == 1 and count <= 100 and (values % 1 == 0).all()
        advice = f" (if its {count} whole values are classes, set data.classes)"
        hint = advice if may_be_classes else ""
        return Targets(values, (), f"regression{hint}", [])
    if values.shape[1] > 1:
        if is_text or not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
            raise Refusal(f"{name_of_y} must be one column of classes, or one-hot rows")
        # A column that no row uses stays, so that the outputs keep their places.
        distinct, index = np.arange(values.shape[1]), values.argmax(axis=1)
    else:
        distinct, index = np.unique(values[:, 0], return_inverse=True)
    if np.count_nonzero(counts := np.bincount(index, minlength=len(distinct))) > max(
        len(y) // 2, 2
    ):
        raise Refusal(
            f"{name_of_y} has {len(distinct)} different values in {len(y)} rows "
            f"({checks.listed(distinct, 3)}), too many for classes; check data.target_column and "
            "data.classes"
        )
    classes = tuple(str(label) if is_text else f"{label:.15g}" for label in distinct)
    sizes = checks.listed(f"{name}: {count}" for name, count in zip(classes, counts, strict=True))
    one_hot = np.zeros((len(y), len(classes)))
    one_hot[np.arange(len(y)), index] = 1
    notes = _check_spellings(values[:, 0], name_of_y, cell_of) if is_text else []
    return Targets(one_hot, classes, f"classification into {len(classes)} classes ({sizes})", notes)


def with_noise(
    y: Float[np.ndarray, "P C"], rng: np.random.Generator, noise_var: float, flip: float
) -> Float[np.ndarray, "P C"]:
    """The labels with one of two kinds of noise. `Data` refuses to have both.

    Either each entry gets Gaussian noise of variance `noise_var`; or, with the chance `flip`, an
    example's class is replaced by another, which is chosen uniformly.
    """
    if not flip:
        return y + noise_var**0.5 * rng.standard_normal(y.shape) if noise_var else y
    classes = y.shape[1]
    shift = rng.integers(1, classes, len(y)) * (rng.random(len(y)) < flip)
    return np.eye(classes)[(y.argmax(axis=1) + shift) % classes]


def noise_moments(
    y: Float[np.ndarray, "P C"], noise_var: float, flip: float
) -> tuple[Float[np.ndarray, "P C"], float]:
    """The mean of the labels that `with_noise` gives, and their variance summed over outputs."""
    if not flip:
        return y, noise_var * y.shape[1]
    mean = (1 - flip) * y + flip * (1 - y) / (y.shape[1] - 1)
    return mean, float(1 - mean[0] @ mean[0])  # a one-hot row has |y|² = 1, and all rows vary alike
