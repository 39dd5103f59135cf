"""`gram_spectrum`, `ntklab kernel`, and the plots of the theory's results."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import ntklab
from ntklab import plots
from ntklab.config import Data
from ntklab.data.recordings.read import read_recording

ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)
WAVE = np.cos(ANGLES) + 0.5 * np.sin(3 * ANGLES)


def ring(sharpness, neurons):
    preferred = np.linspace(0, 2 * np.pi, neurons, endpoint=False)
    return np.exp(sharpness * (np.cos(ANGLES[:, None] - preferred) - 1))


def kernel(x):
    return x @ x.T / x.shape[1]


def simulate(x, y, samples, ridge=0.0, noise_var=0.0, trials=1000):
    """The mean error of a linear readout on the stimuli left out, and its standard error."""
    rng, errors = np.random.default_rng(123), []
    penalty = (ridge * x.shape[1]) ** 0.5 * np.eye(x.shape[1])
    for _ in range(trials):
        train, test = np.split(rng.permutation(len(x)), [samples])
        noisy = y[train] + noise_var**0.5 * rng.standard_normal(samples)
        w = np.linalg.lstsq(np.r_[x[train], penalty], np.r_[noisy, 0 * penalty[0]], rcond=None)[0]
        errors.append(np.mean((x[test] @ w - y[test]) ** 2))
    return np.mean(errors), np.std(errors) / trials**0.5


@pytest.mark.parametrize("sharpness", [1, 30])
def test_a_rings_eigenvalues_are_its_fourier_powers(sharpness):
    x = ring(sharpness, 120)
    powers = abs(np.fft.fft(x[:, 0]) / 120) ** 2
    modes = ntklab.gram_spectrum(kernel(x), WAVE)
    np.testing.assert_allclose(modes.eigenvalues, np.sort(powers)[::-1], rtol=0, atol=1e-13)
    np.testing.assert_allclose(modes.cumulative_power[[0, 2, 4, 6]], [0, 0.8, 0.8, 1], atol=1e-8)


@given(st.integers(2, 12), st.integers(1, 15), st.integers(0, 99))
def test_the_modes_give_back_the_kernel_and_the_target(size, neurons, seed):
    x, y = np.split(np.random.default_rng(seed).standard_normal((size, neurons + 2)), [neurons], 1)
    modes = ntklab.gram_spectrum(kernel(x), y)
    functions = modes.eigenfunctions
    np.testing.assert_allclose(functions * modes.eigenvalues @ functions.T, kernel(x), atol=1e-10)
    np.testing.assert_allclose(functions.T @ functions / size, np.eye(size), atol=1e-10)
    assert modes.power.sum() == pytest.approx(np.sum(y**2) / size)
    assert modes.rank == min(size, neurons) and (np.diff(modes.eigenvalues) <= 0).all()
    assert ntklab.gram_spectrum(kernel(x).astype("f")).cumulative_power is None


@pytest.mark.parametrize(
    ("gram", "message"),
    [
        (np.ones((3, 2)), r"square.*x @ x.T"),
        ([[1, 0, 0], [0, 1, 0.5], [0, 0.4, 1]], r"\[1, 2\] is 0.5.*\(K \+ K.T\) / 2"),
        ([[1, 0], [0, -1]], r"semidefinite. Entry \[1, 1\] is -1"),
        ([[1, 0, 2], [0, 1, 0], [2, 0, 1]], r"Entry \[0, 2\] is 2.*not distances"),
        (1.9 * np.eye(3) - 0.9, r"eigenvalue -0.8.*Entry \["),
        ([[1, np.nan], [np.nan, 1]], r"nan at index \(0, 1\)"),
    ],
)
def test_a_matrix_that_is_no_kernel_is_refused(gram, message):
    with pytest.raises(ntklab.Refusal, match=message):
        ntklab.gram_spectrum(gram)


@pytest.mark.parametrize(
    ("x", "y", "error", "options", "within"),
    [
        (ring(2, 24), np.cos(ANGLES), 0.05, {}, range(1, 10)),
        (ring(2, 8), WAVE + 0.2 * np.cos(9 * ANGLES), 0.035, {}, range(9, 99)),
        pytest.param(
            *(ring(8, 10), WAVE, 0.05, {"noise_var": 0.1}, range(11, 99)), marks=pytest.mark.slow
        ),
        pytest.param(
            *(ring(30, 40), WAVE, 0.1, {"ridge": 0.01}, range(10, 40)), marks=pytest.mark.slow
        ),
    ],
)
def test_the_examples_that_are_named_reach_the_error(x, y, error, options, within):
    count = ntklab.gram_samples_needed(kernel(x), y, error, **options).samples
    assert count in within
    mean, standard_error = simulate(x, y, count, **options)
    assert mean - standard_error < error < simulate(x, y, int(0.8 * count), **options)[0]


def test_an_error_below_what_the_code_can_express_is_never_reached():
    needed = ntklab.gram_samples_needed(kernel(ring(2, 4))[::4, ::4], WAVE[::4], 0.01)
    assert needed.samples is None and "No number of examples up to 27" in needed.statement


@pytest.mark.filterwarnings("ignore:The Gram matrix has rank")
def test_an_error_that_rounding_decides_is_marked():
    curve = ntklab.gram_learning_curve(kernel(ring(1, 120)), WAVE, [20], noise_var=0.1)
    assert "rounding decide" in curve.notes[-1]


def test_copies_of_a_stimulus_are_not_tested_on():
    y = np.repeat(np.random.default_rng(0).standard_normal(10), 3)
    with pytest.warns(ntklab.NTKLabWarning):
        curve = ntklab.gram_learning_curve(np.kron(np.eye(10), np.ones((3, 3))), y, [4, 14])
    np.testing.assert_allclose(curve.measured, np.mean(y**2), rtol=0.05)


X, Y = np.c_[ring(3, 5), np.zeros(120)][::5] + 0.0, WAVE[::5]  # the last neuron is silent
FRAME = pd.DataFrame(X).add_prefix("neuron_")


def test_the_command_gives_tables_plots_and_the_examples(cli, tmp_path):
    np.savez(tmp_path / "x.npz", x=X, y=Y)
    np.savez(tmp_path / "gram.npz", gram=kernel(X))
    out = tmp_path / "out"
    code, output, errors = cli("kernel", tmp_path / "x.npz", "--target-error", 0.3, "--out", out)
    needed = ntklab.gram_samples_needed(kernel(X), Y, 0.3)
    assert code == 0 and "24 stimuli by 6 neurons" in output and "3/3 stages" in errors
    assert re.search(rf"0.3 with {needed.samples} examples", output)
    modes, curve = (pd.read_csv(out / f"{name}.csv") for name in ("spectrum", "learning_curve"))
    np.testing.assert_allclose(modes.eigenvalue[:6], np.linalg.svd(X)[1] ** 2 / 144, atol=1e-14)
    assert curve.simulation.iloc[0] == pytest.approx(simulate(X, Y, 1)[0], rel=0.05)
    assert (out / "learning_curve.png").exists()

    assert cli("kernel", tmp_path / "gram.npz", "--out", out)[0] == 0
    assert {path.name for path in out.glob("[!.]*")} == {"spectrum.csv", "spectrum.png"}
    (out / "spectrum.csv").write_text("mine")
    assert cli("kernel", tmp_path / "gram.npz", "--out", out)[0] == 2
    code, _, errors = cli("kernel", tmp_path / "gram.npz", "--target-error", 1, "--out", tmp_path)
    assert code == 2 and "needs a target" in errors


@pytest.mark.parametrize(
    ("frame", "saving", "keys", "has_target"),
    [
        (FRAME.assign(y=Y), {}, {}, True),
        (FRAME.assign(reward=Y), {"index": False, "sep": "\t"}, {}, True),
        (pd.concat([pd.Series(Y, name="target"), FRAME], axis=1), {}, {}, True),
        (FRAME.assign(y=Y), {"sep": ";", "decimal": ","}, {"decimal": ","}, True),
        (FRAME.assign(y=Y), {"index": False, "header": False}, {"target_column": 7}, True),
        (FRAME.assign(angle=ANGLES[::5], y=Y), {}, {"drop": "angle"}, True),
        (FRAME, {}, {}, False),
    ],
)
def test_a_table_gives_what_its_arrays_do(tmp_path, frame, saving, keys, has_target):
    frame.to_csv(tmp_path / "r.csv", **saving)
    trials, y, *_ = read_recording(Data(tmp_path / "r.csv", **keys))
    np.testing.assert_allclose(trials.kernel_of_means(), kernel(X), rtol=1e-12)
    assert y is None if not has_target else np.allclose(y[:, 0], Y)


@pytest.mark.parametrize(
    ("frame", "saving", "message"),
    [
        (FRAME.mask(FRAME.iloc[3, 2] == FRAME), {}, "row 5, column 'neuron_2'.*missing.*fill it"),
        (FRAME.assign(neuron_3=np.nan), {}, "all of column 'neuron_3' is missing"),
        (FRAME, {"index": False, "header": False}, "neuron or the target.*--no-target"),
        (FRAME.assign(angle=ANGLES[::5], y=Y), {}, r"no one pattern.*--neurons 'neuron_\*'"),
        (FRAME.assign(angle=ANGLES[::5], reward=Y), {}, "no one pattern fits .*angle, reward"),
        (FRAME.T.add_prefix("s").rename_axis("neuron"), {}, "a row for each neuron.*transpose"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, frame, saving, message):
    frame.to_csv(tmp_path / "r.csv", **saving)
    with pytest.raises(ntklab.Refusal, match=message):
        read_recording(Data(tmp_path / "r.csv"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(X[3, 2] == X, np.nan, X)}, r"nan at \[3, 2\].*Fill them in"),
        ({"x": X.T, "y": Y}, "save x.T"),
        ({"x": X[:, :, None]}, "average over"),
        ({"responses": X}, "either gram.*It has responses"),
        ({"x": X, "gram": kernel(X)}, "either gram"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "r.npz", **arrays)
    with pytest.raises(ntklab.Refusal, match=message):
        read_recording(Data(tmp_path / "r.npz")).trials.kernel_of_means()


def test_spike_counts_do_not_overflow(tmp_path):
    np.savez(tmp_path / "r.npz", x=(counts := (250 * X).astype(np.uint8)))
    trials = read_recording(Data(tmp_path / "r.npz")).trials
    np.testing.assert_allclose(trials.kernel_of_means(), kernel(1.0 * counts))


def test_the_plots_take_the_theorys_results():
    spectrum = ntklab.sphere_spectrum(ntklab.MLP(depth=2), 10, 12)
    by_size = ntklab.learning_curve(spectrum, [0, 1], [10, 100])
    by_step = ntklab.training_curve(spectrum, [0, 1], 20, [1, 10], 0.01)
    modes = ntklab.gram_spectrum(np.diag([3.0, 2, 1]), [1, 1, 1])
    for draw, result, lines in [
        (plots.spectrum, spectrum, [spectrum.eigenvalues]),
        (plots.spectrum, modes, [modes.eigenvalues, modes.cumulative_power]),
        (plots.learning_curve, by_size, [by_size.error]),
        (plots.loss, by_step, [by_step.train_loss, by_step.error]),
    ]:
        axes = (figure := Figure()).subplots(1, len(lines), squeeze=False)[0]
        assert draw(result, ax=axes, label="mine") is figure
        for each, values in zip(axes, lines, strict=True):
            np.testing.assert_allclose(each.lines[0].get_ydata(), values)
    (line,) = (
        each for each in plots.error_by_degree(by_size).axes[0].lines if "1" in each.get_label()
    )
    np.testing.assert_allclose(line.get_ydata(), by_size.error_in_degree[:, 1])
    with pytest.raises(ntklab.Refusal, match="not a Spectrum"):
        plots.learning_curve(spectrum)
