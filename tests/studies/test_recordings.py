"""Recordings as they are recorded: repeated trials, missing values, and other columns."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import ntklab
from ntklab.config import Data
from ntklab.data import repeats
from ntklab.data.recordings.read import read_recording

STIMULI, REPEATS, NEURONS = 30, 8, 60
RNG = np.random.default_rng(0)
SIGNAL, LABELS = RNG.standard_normal((STIMULI, NEURONS)), RNG.standard_normal(STIMULI)
X = SIGNAL + 0.4 * RNG.standard_normal((REPEATS, STIMULI, NEURONS))
ROWS, STIMULUS = X.reshape(-1, NEURONS), np.tile(np.arange(STIMULI), REPEATS)
NEURON_COLUMNS = pd.DataFrame(ROWS).add_prefix("neuron_")
TABLE = NEURON_COLUMNS.assign(stimulus=STIMULUS, y=LABELS[STIMULUS])
MEANS = X.mean(axis=0) @ X.mean(axis=0).T / NEURONS
SHUFFLED = RNG.permutation(len(ROWS))
slow = pytest.mark.slow


def saved(folder, name, contents):
    path = folder / name
    if isinstance(contents, pd.DataFrame):
        writers = {
            ".csv": contents.to_csv,
            ".parquet": contents.to_parquet,
            ".xlsx": contents.to_excel,
        }
        writers[path.suffix](path, index=False)
    elif path.suffix == ".npy":
        np.save(path, contents)
    else:
        savemat(path, contents) if path.suffix == ".mat" else np.savez(path, **contents)
    return path


NAMES = np.array([f"image {number:02}" for number in STIMULUS])
LAYOUTS = {
    "table": ("r.csv", TABLE, "stimulus"),
    "shuffled, with names": ("r.csv", TABLE.assign(stimulus=NAMES).iloc[SHUFFLED], "stimulus"),
    "two kinds of space": (
        "r.csv",
        TABLE.assign(stimulus=[NAMES[0].replace(" ", "\xa0"), *NAMES[1:]]),
        "stimulus",
    ),
    "parquet": ("r.parquet", TABLE.astype({"stimulus": "category"}), "stimulus"),
    "excel": ("r.xlsx", TABLE.sort_values("stimulus"), "stimulus"),
    "repeats": ("r.npz", {"x": X, "y": LABELS}, None),
    "rows": ("r.npz", {"x": ROWS, "y": LABELS[STIMULUS], "s": STIMULUS}, "s"),
    "gram": ("r.npz", {"gram": ROWS @ ROWS.T / NEURONS, "y": LABELS[STIMULUS], "s": NAMES}, "s"),
    "matlab": ("r.mat", {"x": X, "y": LABELS[None]}, None),
    "matlab's cells": ("r.mat", {"X": ROWS, "y": LABELS[STIMULUS], "s": NAMES.astype(object)}, "s"),
    "npy": ("r.npy", X, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_kernel(tmp_path, layout):
    name, contents, stimulus = LAYOUTS[layout]
    trials, y, description, _ = read_recording(
        Data(saved(tmp_path, name, contents), stimulus=stimulus)
    )
    np.testing.assert_allclose(trials.kernel_of_means(), MEANS, atol=1e-12)
    assert "30 stimuli" in description and "in 8 trials each" in description
    assert y is None if layout == "npy" else np.allclose(y[:, 0], LABELS[trials.stimulus])


@pytest.mark.parametrize(
    ("layout", "readout"),
    [
        ("table", "trials"),
        *(pytest.param(each, "means", marks=slow) for each in list(LAYOUTS)[:-1]),
    ],
)
def test_random_labels_are_not_learned(cli, tmp_path, layout, readout):
    name, contents, stimulus = LAYOUTS[layout]
    flags = [
        "--readout",
        readout,
        "--target-error",
        0.5 * np.mean(LABELS**2),
        "--out",
        tmp_path / "out",
    ]
    flags += ["--stimulus", stimulus] if stimulus else []
    code, output, errors = cli("kernel", saved(tmp_path, name, contents), *flags)
    assert code == 0 and "No number of examples up to 27" in output, errors
    assert f"The readout sees {'the mean' if readout == 'means' else 'single trials'}" in output
    curve, modes = (pd.read_csv(tmp_path / f"out/{n}.csv") for n in ("learning_curve", "spectrum"))
    assert curve.simulation.min() > 0.8 * np.mean(LABELS**2)
    assert modes.signal_eigenvalue.sum() == pytest.approx(np.mean(SIGNAL**2), 0.03)


UNEQUAL = RNG.random(len(ROWS)) < 0.5
UNNAMED = {
    "table": ("r.csv", TABLE.drop(columns="stimulus")),
    "unequal": ("r.csv", TABLE.drop(columns="stimulus")[UNEQUAL]),
    "two repeats": ("r.npz", {"x": ROWS[:60], "y": LABELS[STIMULUS[:60]]}),
    "signs": ("r.npz", {"x": ROWS[SHUFFLED], "y": np.sign(LABELS[STIMULUS[SHUFFLED]])}),
    "very noisy": ("r.npz", {"x": ROWS + RNG.standard_normal(ROWS.shape), "y": LABELS[STIMULUS]}),
    "gram": ("r.npz", {"gram": ROWS @ ROWS.T, "y": LABELS[STIMULUS] > 0}),
}


@pytest.mark.parametrize("layout", UNNAMED)
def test_repeats_that_are_not_named_are_refused(tmp_path, layout):
    path = saved(tmp_path, *UNNAMED[layout])
    with pytest.raises(ntklab.Refusal, match=r"look like repeated trials.*--stimulus row"):
        read_recording(Data(path))
    assert not read_recording(Data(path, stimulus="row")).trials.has_repeats
    if layout != "gram":
        with pytest.raises(ntklab.Refusal, match=r"noisy trials of each stimulus.*data\.stimulus"):
            ntklab.load_task(Data(path))


@pytest.mark.parametrize("command", ["sweep", "curve", "predict"])
def test_other_commands_refuse_such_rows(cli, tmp_path, command):
    path = saved(tmp_path, "r.csv", TABLE)
    flags = "--data.source", path, "--data.drop", "stimulus", "--out", tmp_path / "out"
    code, _, errors = cli(command, *flags)
    assert code == 2 and "noisy trials of each stimulus" in errors


@pytest.mark.parametrize("layout", ["table", "rows", "matlab's cells"])
def test_other_commands_take_the_mean_of_each_stimulus(tmp_path, layout):
    name, contents, stimulus = LAYOUTS[layout]
    task = ntklab.load_task(
        Data(saved(tmp_path, name, contents), stimulus=stimulus, scaling="none")
    )
    found = np.r_[task.x, task.x_test]
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(X.mean(axis=0), axis=0), atol=1e-12)


@pytest.mark.parametrize("dim", [1, 2, 3, 5, 20, 300])
@pytest.mark.parametrize("count", [24, 60, 500])
def test_rows_without_repeats_are_not_taken_for_them(dim, count):
    for seed in range(10):
        rng = np.random.default_rng([dim, count, seed])
        x = rng.standard_normal((count, dim)) * np.arange(1, dim + 1) ** -rng.uniform(0, 1)
        assert not repeats.clusters_in(repeats.distances_of_rows(x), count, None).are_repeats


def test_classes_that_are_tight_clusters_are_an_ordinary_task(tmp_path):
    path = saved(tmp_path, "r.npz", {"x": ROWS, "y": STIMULUS})
    assert ntklab.load_task(Data(path, classes=True)).y.shape[1] == STIMULI


def test_single_trials_are_those_of_a_readout_by_hand():
    x = X[:, :, :6]
    rows, y = x.reshape(-1, 6), SIGNAL[:, :6].sum(axis=1)
    with pytest.warns(ntklab.NTKLabWarning, match="has rank 6"):
        curve = ntklab.gram_learning_curve(
            rows @ rows.T / 6, y[STIMULUS], [2, 20], 0.1, stimulus=NAMES
        )
    rng = np.random.default_rng(1)
    for count, measured in zip((2, 20), curve.measured, strict=True):
        errors = []
        for _ in range(2000):
            seen = x[rng.integers(0, REPEATS, STIMULI), np.arange(STIMULI)]
            train, test = np.split(rng.permutation(STIMULI), [count])
            w = np.linalg.solve(
                seen[train].T @ seen[train] + 0.6 * np.eye(6), seen[train].T @ y[train]
            )
            errors.append(np.mean((seen[test] @ w - y[test]) ** 2))
        assert measured == pytest.approx(np.mean(errors), 0.05)


@pytest.mark.parametrize("mark", [np.nan, "NA"])
def test_a_stimulus_mean_is_over_the_trials_that_it_has(tmp_path, mark):
    is_missing = np.random.default_rng(1).random(X.shape) < 0.1
    is_missing[3:, :10] = True  # ten stimuli have fewer trials
    is_missing[0] = False
    means = np.nanmean(x := np.where(is_missing, np.nan, X), axis=0)
    table = TABLE.astype(object)
    table.iloc[:, :NEURONS] = np.where(is_missing.reshape(ROWS.shape), mark, ROWS.astype(object))
    files = [
        Data(saved(tmp_path, "r.npz", {"x": x, "y": LABELS})),
        Data(saved(tmp_path, "r.csv", table), stimulus="stimulus"),
    ]
    for trials, _, description, _ in map(read_recording, files):
        np.testing.assert_allclose(trials.kernel_of_means(), means @ means.T / NEURONS, atol=1e-12)
        assert "in 3 to 8 trials each, with" in description
        assert np.trace(trials.kernels_of_halves()[2]) == pytest.approx(
            np.sum(SIGNAL**2) / 60, 0.04
        )
    x[:, 4, 7] = np.nan
    with pytest.raises(ntklab.Refusal, match="neuron 7 has no finite response to stimulus 4"):
        ntklab.signal_spectrum(x)


NOISE = pd.DataFrame(RNG.standard_normal((40, 20))).add_prefix("neuron_")
A, B = RNG.standard_normal((2, 40))
WORMS = pd.DataFrame(NOISE.values[:, :4], columns=["AVAL", "AVAR", "RIML", "RIMR"])
LONG = TABLE.drop(columns="y").assign(trial=np.repeat(range(REPEATS), STIMULI))
LONG = LONG.rename(columns={"stimulus": "orientation"}).melt(
    ["orientation", "trial"], var_name="neuron", value_name="response"
)


@pytest.mark.parametrize(
    ("table", "neurons", "count"),
    [
        (NOISE.assign(stim1=A, stim2=B, target=A + B), ("neuron_*",), 20),
        (NOISE.assign(y1=A, y2=B), ("neuron_*",), 20),
        (NOISE.assign(time=A), ("neuron_*",), 20),
        (WORMS.assign(time=A, target=B), ("AV*", "RIM*"), 4),
        (WORMS.assign(target=B), ("*",), 4),
    ],
)
def test_columns_are_neurons_by_one_pattern_or_by_the_users_word(tmp_path, table, neurons, count):
    data = Data(saved(tmp_path, "r.csv", table))
    with pytest.raises(ntklab.Refusal, match=r"no one pattern fits.*--neurons"):
        read_recording(data)
    trials, y, description, _ = read_recording(data, neurons=neurons)
    np.testing.assert_array_equal(trials.x, NOISE.values[:, :count])
    assert (y is not None) == ("target" in table)
    assert ("not neurons" in description) == (neurons != ("*",))


def test_a_long_table_is_refused_with_the_line_that_reshapes_it(tmp_path):
    with pytest.raises(ntklab.Refusal, match="a long table") as refusal:
        read_recording(Data(saved(tmp_path, "long.csv", LONG)))
    wide = eval(str(refusal.value).partition("pandas: ")[2], {"table": LONG})
    data = Data(saved(tmp_path, "wide.csv", wide), stimulus="orientation")
    trials = read_recording(data, neurons=("neuron_*",)).trials
    np.testing.assert_allclose(trials.kernel_of_means(), MEANS, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "contents", "keys", "words"),
    [
        ("r.csv", TABLE, {}, "Name the stimuli with --stimulus stimulus"),
        ("r.csv", TABLE, {"drop": "stimulus"}, "add --stimulus stimulus"),
        ("r.csv", TABLE, {"stimulus": "stim"}, "no column 'stim' of stimuli"),
        (
            "r.csv",
            TABLE.assign(stimulus=[None, *NAMES[1:]]),
            {"stimulus": "stimulus"},
            "row 2.*missing",
        ),
        ("r.npz", {"x": X.swapaxes(0, 1)}, {}, "varies least along its axis 1"),
        ("r.mat", {"x": X.T, "y": LABELS}, {}, "varies least along its axis 2"),
        ("r.mat", {"x": X.swapaxes(0, 1), "y": LABELS}, {}, r"\(repeats, stimuli, neurons\)"),
        ("r.mat", {"resp": X}, {}, "It has resp. Name other arrays with --neurons"),
        ("r.npy", np.array([{"x": X}]), {}, "pickled"),
        ("r.npz", {"gram": X[0] @ X[1].T}, {}, "not symmetric.*give the repeats themselves"),
        (
            "r.npz",
            {"gram": (cross := X[0, :, :9] @ X[1, :, :9].T) + cross.T},
            {},
            "semidefinite.*give the repeats themselves",
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(cli, tmp_path, name, contents, keys, words):
    flags = [f"--{'data.' * (key == 'drop')}{key}={value}" for key, value in keys.items()]
    code, _, errors = cli(
        "kernel", saved(tmp_path, name, contents), *flags, "--out", tmp_path / "o"
    )
    assert code == 2 and re.search(words, errors), errors


@pytest.mark.parametrize(
    ("name", "start", "words"),
    [
        ("r.mat", b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM", "format 7.3.*-v7"),
        ("r.mat", b"1,2\n3,4\n", "cannot be read as a MAT file"),
        ("r.npy", b"1,2\n3,4\n", "not an NPY file"),
    ],
)
def test_a_file_of_another_format_is_named(tmp_path, name, start, words):
    (tmp_path / name).write_bytes(start)
    with pytest.raises(ntklab.Refusal, match=words):
        read_recording(Data(tmp_path / name))


def test_parquets_categories_are_categories_and_classes(tmp_path):
    codes = pd.Categorical(np.arange(40) % 3 + 1)
    table = pd.DataFrame({"a": A, "group": codes, "y": codes[::-1]})
    task = ntklab.load_task(Data(saved(tmp_path, "t.parquet", table)))
    assert task.classes == ("1", "2", "3") and task.x.shape[1] == 4


def test_a_one_hot_column_that_no_row_uses_stays(tmp_path):
    y = np.eye(4)[[0, 2, 3, 3] * 10]
    task = ntklab.load_task(
        Data(saved(tmp_path, "t.npz", {"x": NOISE.values, "y": y}), classes=True)
    )
    assert task.y.shape[1] == 4 and not task.y[:, 1].any() and task.y[:, 3].any()


def population(rng, stimuli, neurons, is_sampled):
    """Trials whose signal has a known exponent: in the population, or in just these stimuli."""
    exponent, repeats, share = rng.uniform(0.7, 1.5), rng.integers(2, 9), rng.uniform(0.1, 0.5)
    rank = neurons if is_sampled else min(stimuli, neurons)
    modes = rng.standard_normal((stimuli, rank))
    modes = modes if is_sampled else np.linalg.qr(modes)[0] * stimuli**0.5
    axes = np.linalg.qr(rng.standard_normal((neurons, rank)))[0]
    signal = (modes * np.arange(1, rank + 1) ** (-exponent / 2)) @ axes.T
    noise = rng.standard_normal((repeats, stimuli, neurons)) * rng.uniform(0.5, 1.5, neurons)
    noise *= (np.mean(signal**2) / np.mean(noise**2) * share / (1 - share)) ** 0.5
    return exponent, signal + noise + rng.integers(2) * rng.exponential(1, neurons)


@pytest.mark.parametrize(
    ("stimuli", "neurons", "count"),
    [
        (300, 150, 10),
        *(pytest.param(*sizes, 60, marks=slow) for sizes in [(250, 250), (400, 800), (600, 200)]),
    ],
)
def test_the_signals_exponent_is_found_and_its_interval_covers_it(stimuli, neurons, count):
    errors, covers = [], []
    for seed in range(count):
        exponent, x = population(np.random.default_rng([stimuli, seed]), stimuli, neurons, seed % 2)
        if (signal := ntklab.signal_spectrum(x)).exponent is not None:
            errors.append(abs(signal.exponent - exponent))
            covers.append(signal.interval[0] <= exponent <= signal.interval[1])
    print(f"told {len(errors)} of {count}, covered {sum(covers)}, largest error {max(errors):.3f}")
    assert len(errors) >= 0.8 * count and max(errors) <= 0.1 and np.mean(covers) >= 0.9


def test_a_spectrum_that_bends_gets_no_exponent():
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((300, 100)) * np.exp(-np.arange(100) / 8)
    found = ntklab.signal_spectrum(signal + 0.02 * rng.standard_normal((2, 300, 100)))
    assert found.exponent is None and "follow no power law" in found.statement


def test_the_trusted_modes_are_the_signals_and_noise_alone_has_none():
    rng = np.random.default_rng(0)
    signal = rng.standard_normal((300, 200)) * np.arange(1, 201) ** -0.5
    noise = signal.std() * rng.standard_normal((2, 300, 200))
    found = ntklab.signal_spectrum(signal + noise)
    true = np.linalg.svd(signal, compute_uv=False) ** 2 / signal.size
    assert 10 < found.trusted < 60
    np.testing.assert_allclose(found.eigenvalues[: found.trusted], true[: found.trusted], 0.25)
    alone = ntklab.signal_spectrum(noise)
    assert (alone.trusted, alone.exponent) == (0, None) and "cannot be told" in alone.statement
    with pytest.raises(ntklab.Refusal, match="needs repeats"):
        ntklab.signal_spectrum(signal)
