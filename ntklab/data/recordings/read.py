"""Read a recording: a population's responses in each trial, or their kernel; and any target.

The population is one of neurons. A trial is one showing of a stimulus, and a stimulus may be shown
in several trials, its repeats. The target is what a readout of the responses should predict.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab._util.checks import Refusal, listed
from ntklab.config import Data
from ntklab.config.data import ARRAY_SUFFIXES, is_file
from ntklab.data import labels, repeats
from ntklab.data.examples import FEWEST_ROWS, RawRows
from ntklab.data.formats.array_files import opened_arrays
from ntklab.data.formats.npz import stimulus_in
from ntklab.data.recordings.tables import read_responses
from ntklab.data.recordings.trials import Trials
from ntklab.data.sources import check_keys_apply


class Recording(NamedTuple):
    """The trials of a file, any target of each, and what was read, in words."""

    trials: Trials
    y: Float[np.ndarray, "trial C"] | None
    description: str
    notes: list[str]


def _arrays(
    path: Path, data: Data, has_target: bool, neurons: tuple[str, ...]
) -> tuple[RawRows, bool]:
    """The arrays of a file, and whether their `x` is a kernel's matrix and not responses."""
    with opened_arrays(path) as file:
        names = {name.lower(): name for name in sorted(file)}
        found = neurons or [names[name] for name in ("gram", "x") if name in names]
        target = data.target_column or (names.get("y") if has_target else None)
        if len(found) != 1 or not {*found, target or found[0]} <= set(file):
            raise Refusal(
                f"{path} must hold either gram, a kernel's matrix, or x, the responses; and may "
                f"hold a target y. It has {listed(file)}. Name other arrays with --neurons and "
                "data.target_column"
            )
        x, stimulus = file[found[0]], stimulus_in(file, path, data.stimulus)
        y = file[target] if target else None
        others = listed(name for name in file if name not in (*found, target, data.stimulus))
    if y is not None and x.ndim in (2, 3) and y.shape[:1] != x.shape[-2:-1]:
        turned = "; save x.T" if y.shape[:1] == x.shape[1:] and x.shape[0] != x.shape[1] else ""
        form = "a row for each stimulus" if x.ndim == 3 else "a row for each trial"
        raise Refusal(
            f"{path}: {found[0]} has shape {x.shape} and {target} has shape {y.shape}, but the "
            f"responses must be (trials, neurons) or (repeats, stimuli, neurons), and the target "
            f"needs {form}{turned}"
        )
    text = f" Left out, the other arrays: {others}." if others else ""
    rows = RawRows(x, y, str(path), target=target or "", left_out=text, stimulus=stimulus)
    return rows, found[0].lower() == "gram"


def _check_no_repeats(trials: Trials, y: np.ndarray | None) -> None:
    """Refuse rows that look like repeated trials, although the user has named no stimuli.

    Either the rows form tight clusters, or the target takes 8 or more values, twice each on
    average or more, and at least half of the rows share their value with their nearest neighbour.
    """
    x = trials.x if trials.is_gram else trials.x.astype(float, copy=False)
    is_square = x.shape[0] == x.shape[1]
    if not np.isfinite(x).all() or (trials.is_gram and not is_square):
        return  # that is refused later
    distances = (repeats.distances_in_kernel if trials.is_gram else repeats.distances_of_rows)(x)
    clusters = repeats.clusters_in(distances, len(x), y)
    values = 0 if y is None or y.shape[1] > 1 else len(np.unique(y))
    if clusters.are_repeats or (8 <= values <= len(x) / 2 and clusters.same_label >= 0.5):
        raise Refusal(
            f"the rows of {trials.source} look like repeated trials of fewer stimuli, so a readout "
            "would be tested on stimuli that it was trained on. Name the column or the array of "
            "the stimuli with --stimulus, or save x as (repeats, stimuli, neurons). If each row is "
            f"a stimulus of its own, add --stimulus {repeats.EACH_ROW}"
        )


def _in_words(trials: Trials) -> str:
    counts = trials.counts
    if trials.is_gram:
        text = f"a kernel on {len(counts):,} stimuli"
    else:
        text = f"{len(counts):,} stimuli by {trials.x.shape[1]:,} neurons"
        text += f" ({listed(trials.neurons, 3)})" if trials.neurons else ""
    if trials.has_repeats:
        each = " to ".join(map(str, sorted({counts.min(), counts.max()})))
        text += f", in {each} trials each"
    return text + (f", with {trials.missing:,} responses missing" if trials.missing else "")


def read_recording(data: Data, has_target: bool = True, neurons: tuple[str, ...] = ()) -> Recording:
    """The trials in the file `data.source`, and its target if there is one and it is wanted.

    `neurons` are patterns for a table's columns, or the name of an array. Responses and targets are
    used as they are: nothing is centred, scaled or dropped as constant.
    """
    path = Path(data.source).expanduser()
    has_arrays = path.suffix.lower() in (*ARRAY_SUFFIXES, ".npy")
    if not (has_arrays or is_file(data.source)):
        raise Refusal(
            f"{path} must be an NPZ, NPY or MAT file, or a table (CSV, Excel or Parquet); save "
            "arrays with numpy.savez(path, x=responses, y=target), or with gram= in place of x="
        )
    if not path.is_file():
        raise Refusal(f"there is no file {path}")
    if data.target_column and not has_target:
        raise Refusal("data.target_column names a target, and --no-target denies it; choose one")
    if has_arrays:
        check_keys_apply(replace(data, source=str(path.with_suffix(".npz")), target_column=None))
        rows, is_gram = _arrays(path, data, has_target, neurons)
    else:
        check_keys_apply(data)
        rows, is_gram = read_responses(path, data, has_target, neurons), False
    more = {"neurons": tuple(rows.names), "is_gram": is_gram}
    trials, row_of = Trials.of(rows.x, rows.stimulus, rows.source, **more)
    if (count := len(trials.counts)) < FEWEST_ROWS:
        raise Refusal(f"{path} has {count} stimuli, and at least {FEWEST_ROWS} are needed")
    text, y, notes = f"Read {rows.source}: {_in_words(trials)}", None, list[str]()
    if rows.y is not None:
        what = f"the target {rows.target!r} in {rows.source}"
        y, _, kind, notes = labels.encode(rows.y, what, data.classes or rows.as_classes, rows.where)
        y, text = y[row_of], f"{text}, target {rows.target!r}, task {kind}"
    if not (data.stimulus or trials.has_repeats):
        _check_no_repeats(trials, y)
    if not is_gram and (x := trials.x).shape == x.T.shape and np.allclose(x, x.T):
        notes.append(
            "These responses are square and symmetric. If they are a kernel's matrix, save them "
            "with numpy.savez(path, gram=...) instead."
        )
    return Recording(trials, y, f"{text}{', no target' * (y is None)}.{rows.left_out}", notes)
