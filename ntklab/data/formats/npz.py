"""Read the examples in NPZ and MAT files.

A file holds arrays x and y, and perhaps a test set. In recordings of neurons, a further array may
name the stimulus of each row, so that repeated trials can be averaged.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.config import Data
from ntklab.data.as_is import joined_as_is
from ntklab.data.examples import RawRows, joined
from ntklab.data.formats.array_files import opened_arrays
from ntklab.data.repeats import EACH_ROW

PART = r"[./]"  # the arrays x.tokens and x.mask, or x/tokens and x/mask, are the parts of a dict x


def _arrays_in(path: Path) -> tuple[list[tuple[Any, Any]], list[str]]:
    """The arrays in an NPZ or MAT file.

    Returns:
        One pair (x, y), or a pair for training and a pair for testing; and the names of the other
        arrays in the file.
    """
    with opened_arrays(path) as file:
        names: dict[str, dict[str, str]] = {}  # by x, y_test and so on, and then by part
        for name in sorted(file):  # x rather than X
            whole, *part = re.split(PART, name, maxsplit=1)
            names.setdefault(whole.lower(), {})["".join(part)] = name
        names = {whole: {"": own[""]} if "" in own else own for whole, own in names.items()}
        endings = [end for end in ("", "_train", "_test") if {f"x{end}", f"y{end}"} <= set(names)]
        lacks_half = any((f"x_{p}" in names) != (f"y_{p}" in names) for p in ("train", "test"))
        if not endings or (lacks_half and "" not in endings):
            raise Refusal(
                f"{path} must hold arrays named x and y, or x_train, y_train, x_test and y_test, "
                f"but has {checks.listed(file)}. Name the parts of an input x.NAME"
            )
        endings = [""] if endings[0] == "" and endings != ["", "_test"] else endings
        used = [name for end in endings for each in "xy" for name in names[each + end].values()]

        def read(whole: str) -> Any:
            parts = {part: file[name] for part, name in names[whole].items()}
            return parts.get("", parts)

        pairs = [(read(f"x{end}"), read(f"y{end}")) for end in endings]
        return pairs, [name for name in file if name not in used]


def read_npz(paths: Sequence[Path], data: Data) -> RawRows:
    """The rows of a file, and of the file of test rows if one follows it."""
    contents = [_arrays_in(path) for path in paths]
    parts = [pair for pairs, _ in contents for pair in pairs]
    if len(parts) > 2:
        raise Refusal(
            f"{checks.listed(paths)}: there are two test sets, one of them by data.test_source; "
            "keep one"
        )
    unused = dict.fromkeys(name for _, names in contents for name in names)
    others = checks.listed(name for name in unused if name != data.stimulus)
    text = f" Left out, the other arrays: {others}." if others else ""
    rows = (joined_as_is if data.as_is else joined)(str(paths[0]), *parts)
    with opened_arrays(paths[0]) as file:
        return rows._replace(left_out=text, stimulus=stimulus_in(file, paths[0], data.stimulus))


def stimulus_in(file: Mapping[str, Any], path: Path, name: str | None) -> np.ndarray | None:
    """The array that `data.stimulus` names, if any. EACH_ROW is the word for "no repeats"."""
    if name and name not in (*file, EACH_ROW):
        raise Refusal(f"{path} has no array {name!r} for the stimuli, but {checks.listed(file)}")
    return np.squeeze(file[name]) if name and name in file else None
