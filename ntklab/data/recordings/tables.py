"""Read a table of responses: which columns are neurons, which is the target, and the stimulus.

The table is a recording of neurons, with a row for each trial: one showing of a stimulus. The
target is what a readout of the responses should predict. --neurons is the command-line option that
picks the neurons' columns by glob patterns; without it they are guessed from the columns' names.
"""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pandas as pd

from ntklab._util.checks import Refusal, listed
from ntklab.config import Data
from ntklab.data.examples import RawRows
from ntklab.data.formats.tables.cells import holds_text
from ntklab.data.formats.tables.columns import (
    IDENTIFIER,
    TARGET_NAME,
    UNNAMED,
    Sheet,
    rows_of,
    stimulus_column,
)
from ntklab.data.formats.tables.sheets import read_sheet
from ntklab.data.labels import marks_of_missing

# Patterns for the names of a column of neurons' IDs, of one of stimuli, and of other descriptions.
ID = r"(?:[ _.-]?(?:id|name|index|number))?"
NEURON = rf"(?i:(?:neuron|unit|cell|roi|channel|voxel|cluster)s?{ID})"
STIMULUS = rf"(?i:(?:stim(?:ulus)?|image|img|cond(?:ition)?|angle|ori(?:entation)?){ID})"
TRIAL = rf"(?i:(?:trial|repeat|rep|repetition|block|session|time){ID})"
CHOOSE = "set data.target_column to the target's column, or add --no-target if all are neurons"


def _pattern(name: str) -> str:
    """A name with * for each number in it, which neuron_7 and neuron_12 share."""
    return re.sub(r"\d+", "*", name)


def _are_alike(names: list[str]) -> bool:
    """Whether these names are all the same once their digits are removed."""
    return len({re.sub(r"\d+", "", name) for name in names}) == 1


def _check_is_wide(source: str, frame: pd.DataFrame, data: Data) -> None:
    """Refuse a table that has a row for each neuron, or for each neuron in each trial."""
    for name in (name for name in frame if re.fullmatch(NEURON, name) and name not in data.drop):
        if not frame[name].duplicated().any():
            raise Refusal(
                f"{source} seems to have a row for each neuron, by its column {name!r}; transpose "
                "it, so that each row is a trial"
            )
        others = [other for other in frame if other != name and not re.fullmatch(UNNAMED, other)]
        values = max(others[::-1], key=lambda other: frame[other].nunique())
        index = [other for other in others if other != values]
        raise Refusal(
            f"{source} is a long table, with a row for each {name} in each trial. Give each neuron "
            f"a column, as with pandas: table.pivot(index={index}, columns={name!r}, "
            f"values={values!r}).add_prefix('neuron_').reset_index()"
        )


def _target_among(sheet: Sheet, names: list[str], others: list[str] | None) -> str | None:
    """The one column with a name like "label" or "target", or else the last if it is no neuron.

    `others` are the columns that --neurons does not match; None if that option is not given.
    """
    named = [name for name in names if re.fullmatch(TARGET_NAME, name, re.IGNORECASE)]
    if len(named) == 1:
        return named[0]
    if others is None and all(map(str.isdecimal, names)):  # no header, or it only numbers them
        raise Refusal(
            f"{sheet.source} does not name its columns, so the last one, {names[-1]}, may be a "
            f"neuron or the target; {CHOOSE}"
        )
    is_apart = _are_alike(names[:-1]) and not _are_alike(names) and len(names) > 2
    is_apart = is_apart if others is None else others == names[-1:]
    return names[-1] if is_apart and not re.fullmatch(f"{STIMULUS}|{TRIAL}", names[-1]) else None


def _check_are_neurons(source: str, frame: pd.DataFrame, names: list[str]) -> None:
    """Refuse columns that no one pattern fits, or that seem to be stimuli."""
    if not _are_alike(names):
        patterns = list(dict.fromkeys(map(_pattern, names)))
        example = max(patterns, key=[*map(_pattern, names)].count)
        stimuli = [n for n in names if re.fullmatch(STIMULUS, n) and frame[n].duplicated().any()]
        raise Refusal(
            f"{source}: no one pattern fits all of the columns {listed(patterns, 6)}, so some may "
            f"describe the trial. Name the neurons, as with --neurons '{example}'; the others are "
            "then left out"
            + (f". Name the stimuli with --stimulus {stimuli[0]}" if stimuli else "")
        )
    if re.fullmatch(rf"(?:{STIMULUS}|(?i:trial))[ _.-]?\d+", names[0]):
        raise Refusal(
            f"{source} seems to have a row for each neuron, by its columns {listed(names, 3)}; "
            "transpose it, so that each row is a trial. If they are neurons, add --neurons '*'"
        )


def _check_stimulus_is_named(source: str, frame: pd.DataFrame, data: Data) -> None:
    """Refuse a table that has a column of stimuli with repeats, which the user has not named."""
    for name in () if data.stimulus else frame:
        if re.fullmatch(STIMULUS, name) and frame[name].dropna().duplicated().any():
            raise Refusal(
                f"{source}: the column {name!r} has the same value in several rows. If those are "
                f"trials of one stimulus, add --stimulus {name}; if they are not, --stimulus row"
            )


def _without_missing(sheet: Sheet, neurons: list[str]) -> tuple[Sheet, np.ndarray]:
    """The sheet with 0 for each response that is missing, and where those are."""
    numbers = {name: number for number, name in sheet.names.items()}
    cells, missing = sheet.cells.copy(), []
    for number in (numbers[name] if numbers else int(name) for name in neurons):
        is_missing = (column := cells[number]).isna()
        if is_text := holds_text(column):
            is_missing |= column.isin(marks_of_missing(column.dropna().unique()))
        if is_missing.any():
            cells[number] = column.mask(is_missing, "0" if is_text else 0)
        missing.append(is_missing.to_numpy())
    return sheet._replace(cells=cells), np.transpose(missing)


def read_responses(path: Path, data: Data, has_target: bool, patterns: tuple[str, ...]) -> RawRows:
    """The responses in a table, with a row for each trial. Without a target, `y` is None.

    `patterns` are those of --neurons. A response may be missing, and is then NaN, if the stimuli
    are named.
    """
    frame, source = (sheet := read_sheet(path, data)).named(), sheet.source
    _check_is_wide(source, frame, data)
    stimulus = stimulus_column(sheet, data)
    names = [
        name
        for name in map(str, frame)
        if name not in (*data.drop, data.stimulus)
        and (name in data.keep or not re.fullmatch(f"{IDENTIFIER}|{UNNAMED}", name))
    ]
    if len(names) < 2:
        raise Refusal(f"{source} has too few columns of responses; check data.drop")
    for pattern in (p for p in patterns if not any(fnmatchcase(name, p) for name in names)):
        raise Refusal(f"{source} has no column like {pattern!r}; it has {listed(names, 30)}")
    others = [name for name in names if not any(fnmatchcase(name, p) for p in patterns)]
    target = data.target_column
    if has_target and not target:
        target = _target_among(sheet, names, others if patterns else None)
    neurons = [name for name in names if name != target and not (patterns and name in others)]
    if not patterns:
        _check_are_neurons(source, frame, neurons)
    _check_stimulus_is_named(source, frame, data)
    if empty := [name for name in neurons if not frame[name].count()]:
        raise Refusal(
            f"{source}: all of column {empty[0]!r} is missing; fill it in, or list it in data.drop"
        )
    missing = None
    if stimulus is not None:
        sheet, missing = _without_missing(sheet, neurons)
    unnamed = (name for name in frame if re.fullmatch(UNNAMED, name))
    unused = set(frame) - {*neurons, target, data.stimulus, *unnamed} | set(data.drop)
    data = replace(data, target_column=target, drop=tuple(sorted(unused)), keep=tuple(neurons))
    sheet = sheet._replace(categories=tuple(name for name in sheet.categories if name == target))
    rows = rows_of([sheet], data, has_target=bool(target))
    text = rows.left_out.replace("Left out by data.drop", "Left out, as they are not neurons")
    x = rows.x if missing is None else np.where(missing, np.nan, rows.x)
    return rows._replace(x=x, y=rows.y if target else None, left_out=text)
