"""Nothing about a test row reaches training."""

import numpy as np
import pandas as pd
import pytest
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer, load_diabetes

import ntklab
from ntklab import CurveConfig, Data
from ntklab.data.sources import population_of

pytestmark = pytest.mark.usefixtures("undrawn")


def regression(compute, data, samples, trials=20, **keys):
    config = CurveConfig(samples=samples, trials=trials, widths=(), data=keys)
    return compute(config, data=data).sel(width=np.inf)


def test_each_trial_is_scaled_on_its_own_training_rows(compute):
    """Scaled on all rows, the errors were 0.269 and 0.238."""
    run = regression(compute, load_breast_cancer(return_X_y=True), (20, 40), 100, classes=True)
    np.testing.assert_allclose(run.test_error.mean("trial"), [0.345, 0.277], rtol=0.08)
    np.testing.assert_allclose(run.theory_error, [0.345, 0.277], rtol=0.12)


@pytest.mark.slow
def test_a_table_with_every_row_twice_is_no_easier(compute):
    x, y = load_diabetes(return_X_y=True)
    run = regression(compute, (np.tile(x, (2, 1)), np.tile(y, 2)), (320,))
    assert run.test_error.mean().item() == pytest.approx(0.65, rel=0.1)
    assert run.theory_error.item() == pytest.approx(0.65, rel=0.15)


@pytest.mark.slow
def test_noise_cannot_be_learned_from_repeated_rows(compute):
    run = regression(
        compute, (np.tile(normal(40, 5), (4, 1)), np.tile(normal(40, seed=1), 4)), (100,)
    )
    assert run.test_error.mean() > 1 and run.theory_error > 1


@given(st.lists(st.integers(0, 30), min_size=40, max_size=80), st.integers(0, 99))
def test_identical_rows_stay_on_one_side_of_a_sweeps_split(tmp_path_factory, rows, seed):
    rows, path = np.r_[rows, 31:60], tmp_path_factory.mktemp("rows") / "d.npz"
    np.savez(path, x=normal(60, 2)[rows], y=normal(len(rows)))
    task = ntklab.load_task(Data(path, train=20, test=5), seed)
    assert len(task.x) == 20 and not set(task.x[:, 0]) & set(task.x_test[:, 0])


def test_the_training_set_does_not_depend_on_the_test_rows(save):
    train = {"x_train": normal(30, 3), "y_train": normal(30, seed=1)}
    one, other = (
        ntklab.load_task(
            Data(save(train | {"x_test": s * normal(9, 3, seed=2), "y_test": s * normal(9)}))
        )
        for s in (1, 100)
    )
    np.testing.assert_array_equal(np.c_[one.x, one.y], np.c_[other.x, other.y])


@pytest.mark.slow
def test_an_error_is_not_reached_by_training_on_a_shifted_test_set(cli, save, tmp_path):
    x, x_test = normal(300, 4), normal(300, 4, seed=1) + 1.5
    y, y_test = (np.sum(part**2, axis=1) for part in (x, x_test))
    path = save({"x_train": x, "y_train": y, "x_test": x_test, "y_test": y_test})
    flags = "--widths", "--samples", 20, 200, "--trials", 20, "--target-error", 1
    code, output, _ = cli("curve", "--data.source", path, *flags, "--out", tmp_path / "run")
    run = ntklab.open_run(tmp_path / "run").sel(width=np.inf)
    assert code == 0 and "No number of examples up to 300 reaches an error of 1" in output
    assert run.test_error.min() > 1
    np.testing.assert_allclose(run.theory_error, run.test_error.mean("trial"), rtol=0.2)


def test_a_column_of_sample_numbers_must_be_dropped_or_kept_by_name(read):
    columns = {"sample": range(1, 301), "a": normal(300), "label": np.repeat(["x", "y"], 150)}
    text = pd.DataFrame(columns).to_csv(index=False)
    with pytest.raises(ntklab.Refusal, match=r"'sample' looks like.*data\.drop.*data\.keep"):
        read(text)
    assert read(text, drop="sample").x.shape == (300, 1)
    assert read(text, keep="sample").x.shape == (300, 2)


def test_a_first_column_named_class_may_be_the_target(read):
    text = pd.DataFrame({"class": [0, 1] * 6, "a": normal(12), "b": normal(12, seed=1)})
    with pytest.raises(ntklab.Refusal, match="'class' looks like the target"):
        read(text.to_csv(index=False))
    assert read(text.to_csv(index=False), target_column="class").y.sum() == 6


def test_a_first_column_that_counts_may_be_time(read):
    time = np.arange(40)
    text = pd.DataFrame([time, normal(40), np.sin(time / 9)]).T.to_csv(index=False, header=False)
    with pytest.raises(ntklab.Refusal, match="such as a time"):
        read(text)
    np.testing.assert_array_equal(read(text, keep="1").x[:, 0], time)


def test_a_row_of_totals_that_is_named_in_the_id_column_is_refused(read):
    frame = pd.DataFrame(normal(30, 3) + 3, columns=list("abc")).rename_axis("id")
    frame.loc["Total"] = frame.sum()
    with pytest.raises(ntklab.Refusal, match="row 32 looks like a row of totals"):
        read(frame.to_csv())
    assert len(read(frame.to_csv(), skip_rows=[32]).x) == 30


def test_classes_that_are_equal_as_numbers_stay_apart(read):
    rows = "".join(
        f"{a},{label}\n" for a, label in zip(normal(12), ["1.1", "1.10"] * 6, strict=True)
    )
    assert read("a,section\n" + rows, classes=True).classes == ("1.1", "1.10")


def test_images_with_their_channels_first_are_refused_for_a_convnet(compute, save):
    path = save({"x": normal(40, 3, 8, 8), "y": normal(40)})
    config = ntklab.SweepConfig(widths=(2,), seeds=1, model={"source": "convnet"}, data=Data(path))
    with pytest.raises(ntklab.Refusal, match=r"channels-first.*np\.moveaxis\(x, 1, -1\)"):
        compute(config)


@pytest.mark.parametrize("own_test", [False, True])
def test_a_simulation_tests_each_row_in_turn_and_never_a_training_row(save, own_test):
    arrays = {"x": np.arange(100.0)[:, None], "y": np.arange(100.0)}
    arrays |= {"x_test": 100 + arrays["x"], "y_test": arrays["y"]} if own_test else {}
    data = Data(save(arrays), scaling="none")
    population = population_of(data, 0)
    tasks = [population.draw_in_turn(2, 25, turn).task for turn in range(40)]
    assert not any(np.isin(task.x_test, task.x).any() for task in tasks)
    rows, counts = np.unique([task.x_test for task in tasks], return_counts=True)
    assert len(rows) == 100 and rows[0] == 100 * own_test
    assert np.std(counts) < 1.5  # of random test sets, 2.7
