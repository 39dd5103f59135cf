"""Arrays that are used as they are, such as tokens, as a finite set of examples.

This is the path for `data.as_is`: nothing is flattened, standardized or made one-hot. `RawRows` are
the arrays as read, and `Examples` the checked result. In both, the last `own_test` rows are the
user's test set. A `Form` records the types and shapes of one example.
"""

from typing import Any

import numpy as np

from ntklab._util.checks import Refusal
from ntklab.config import Data
from ntklab.data import trees
from ntklab.data.examples import Examples, RawRows, check_enough, without_test_rows
from ntklab.data.task import Form, check_same_form, checked_pair


def joined_as_is(source: str, train: tuple[Any, Any], test: Any = None) -> RawRows:
    """Arrays or trees (x, y), and those of a test set if there is one, as one set of rows."""
    train = checked_pair(train[0], train[1], f" in {source}")
    if test is None:
        return RawRows(*train, source)
    check_same_form(source, train, test := checked_pair(test[0], test[1], f"_test in {source}"))
    x, y = trees.concatenated(train, test)
    return RawRows(x, y, source, own_test=len(test[1]))


def _class_names(y: np.ndarray, source: str) -> tuple[str, ...]:
    if y.dtype.kind != "i" or y.min() < -1:
        raise Refusal(
            f"with data.as_is and data.classes, y in {source} must hold class numbers: whole "
            "numbers from 0, or -1 for a position that is ignored"
        )
    return tuple(map(str, range(y.max() + 1)))


def examples_as_is(rows: RawRows, data: Data) -> Examples:
    """These rows, neither flattened nor encoded."""
    source = rows.source
    check_enough(rows)
    rows = without_test_rows(rows)
    classes = _class_names(rows.y, source) if data.classes else ()
    form = Form.of(rows.x, rows.y, len(classes))
    text = f"Read {source} as it is: {len(rows.y) - rows.own_test} rows"
    text += f" and {rows.own_test} test rows" if rows.own_test else ""
    text += f", inputs {form.inputs}, labels {trees.words(rows.y)}"
    text += " from {} to {}".format(*form.label_range) if form.label_range else ""
    text += f".{rows.left_out}"
    return Examples(rows.x, rows.y, classes, text, None, rows.own_test, tuple(rows.notes), form)
