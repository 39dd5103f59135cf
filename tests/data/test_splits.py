"""Training and test rows: drawn at random or the user's own, their scaling, and label noise."""

import numpy as np
import pytest
from data.samples import BARE, CLEAN, LABELS, X, table
from helpers import normal

import ntklab
from ntklab import Data, Task
from ntklab._util.checks import NTKLabWarning, Refusal
from ntklab.data.labels import noise_moments, with_noise
from ntklab.data.sources import population_of

X_TEST, TEST_LABELS = (50 + 9 * normal(5, 2, seed=1)).round(3), ["dog", "cat", "dog", "dog", "cat"]
TEST_ROWS = [[*x, label] for x, label in zip(X_TEST, TEST_LABELS, strict=True)]
KERAS = {"x_train": X, "y_train": LABELS, "x_test": X_TEST, "y_test": TEST_LABELS}


def test_the_split_is_shuffled_and_standardized_on_the_training_rows(save):
    path = save({"x": 5 + 3 * normal(200, 4), "y": np.repeat(["a", "b"], 100)})
    task = ntklab.load_task(Data(path, train=100, test=100))
    assert 0.35 < task.y[:, 0].mean() < 0.65 and len(np.unique(task.points, axis=0)) == 200
    np.testing.assert_allclose([task.x.mean(0), task.x.std(0) - 1], 0, atol=1e-12)
    assert abs(task.x_test.mean(0)).min() > 1e-4


def test_the_digits_are_those_of_scikit_learn():
    from sklearn.datasets import load_digits

    from ntklab.data.readers import _digits

    ours, theirs = _digits(Data("digits")), load_digits()
    np.testing.assert_array_equal(ours.x, theirs.images, strict=True)
    np.testing.assert_array_equal(ours.y, theirs.target, strict=True)


def test_digits_and_the_sphere():
    digits = ntklab.load_task(Data("digits"))
    assert digits.y.shape == (64, 10) and (digits.y.sum(1) == 1).all()
    assert digits.shaped(digits.x, as_images=True).shape == (64, 8, 8, 1)
    np.testing.assert_allclose([abs(digits.x.mean(0)).max(), digits.x.var()], [0, 1], atol=1e-12)
    clean, noisy = (ntklab.load_task(Data(train=4000, noise_var=v)) for v in (0, 0.25))
    np.testing.assert_allclose(np.sum(clean.points**2, axis=1), 8)
    assert np.var(noisy.y - clean.y) == pytest.approx(0.25, rel=0.1)
    np.testing.assert_array_equal(noisy.y_test, clean.y_test)


NETWORK_SCORES = {
    "tables": (CLEAN, table(TEST_ROWS, "a,b,kind")),
    "no headers": (BARE, table(TEST_ROWS)),
    "columns in another order": (CLEAN, table([row[::-1] for row in TEST_ROWS], "kind,b,a")),
    "two NPZ files": ({"x": X, "y": LABELS}, {"x": X_TEST, "y": TEST_LABELS}),
    "Keras": (KERAS, None),
}


@pytest.mark.parametrize("form", NETWORK_SCORES)
def test_an_own_test_set_is_kept_and_scaled_as_the_training_rows_are(save, form):
    train, test = NETWORK_SCORES[form]
    path = save(train)
    task = ntklab.load_task(Data(path, test_source=test and save(test, f"test{path.suffix}")))
    np.testing.assert_allclose(task.points, (np.r_[X, X_TEST] - X.mean(0)) / X.std(0))
    assert [task.classes[i] for i in np.r_[task.y, task.y_test].argmax(1)] == LABELS + TEST_LABELS
    assert "12 rows and 5 test rows" in task.description


@pytest.mark.parametrize("scaling", ["feature", "shared"])
def test_the_training_half_does_not_depend_on_the_test_rows(save, scaling):
    x, y, tasks = np.c_[X, np.ones(12)], normal(12, seed=2), []
    for last in 1, 7:
        test = {"x_test": np.c_[last * X_TEST, np.full(5, last)], "y_test": np.full(5, last)}
        tasks.append(ntklab.load_task(Data(save({"x": x, "y": y} | test), scaling=scaling)))
    np.testing.assert_array_equal(np.c_[tasks[0].x, tasks[0].y], np.c_[tasks[1].x, tasks[1].y])
    np.testing.assert_allclose(tasks[1].y_test, (7 - y.mean()) / y.std())


def test_fewer_rows_are_drawn_from_each_of_the_own_sets(save):
    task = ntklab.load_task(Data(save(KERAS), train=6, test=2, scaling="none"))
    assert task.x.shape == (6, 2) and np.isin(task.x, X).all()
    assert task.x_test.shape == (2, 2) and np.isin(task.x_test, X_TEST).all()
    with pytest.raises(Refusal, match=r"13 \+ 5, and the data has 12 \+ 5"):
        ntklab.load_task(Data(save(KERAS), train=13))


def test_both_files_share_their_categories_and_classes(read, save):
    train = table([["long", 0.5, "cat"], ["short", 1.5, "dog"]] * 3, "coat,age,kind")
    test = save(table([["short", 2.5, "dog"], ["wiry", 2.5, "fox"]], "coat,age,kind"), "test.csv")
    examples = read(train, test_source=test, categorical=["coat"])
    np.testing.assert_array_equal(examples.x[-3:], [[0, 1, 1.5], [0, 1, 2.5], [0, 0, 2.5]])
    assert examples.classes == ("cat", "dog", "fox") and "row of: fox" in examples.notes[0]


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (CLEAN, table(TEST_ROWS, "a,c,kind"), "has the columns a, c, kind"),
        (BARE, table([0.5, *row] for row in TEST_ROWS), "has the columns 1, 2, 3, 4"),
        (CLEAN, table(TEST_ROWS, "a,b,kind").replace("dog", "dog."), r"test\.csv, row 2.*one way"),
        ({"x": X, "y": LABELS}, {"x": X[:, :1], "y": LABELS}, "save both the same way"),
        ({"x": X, "y": LABELS}, {"x": X, "y": np.arange(12)}, "save both the same way"),
        ({"x": X, "y": LABELS}, {"x": X, "y": ["é".encode()] * 12}, "save both the same way"),
        (KERAS, {"x": X, "y": LABELS}, "two test sets"),
    ],
    ids=["names", "width", "spelling", "shape", "numbers", "bytes", "two"],
)
def test_a_test_set_that_does_not_match_is_refused(read, save, train, test, message):
    with pytest.raises(Refusal, match=message):
        read(train, test_source=save(test, "test.csv" if isinstance(test, str) else "test.npz"))


def test_a_task_is_used_exactly_as_given():
    given = Task(5 + normal(300, 2, 2), normal(300), normal(200, 2, 2, seed=1), normal(200))
    population = population_of(Data(), 3, given)
    task = population.sweep_task()
    for name in ("x", "y", "x_test", "y_test", "image"):
        np.testing.assert_equal(getattr(task, name), getattr(given, name))
    assert not population.notes


def test_training_rows_that_are_in_ones_own_test_set_are_left_out(save):
    path = save(KERAS | {"x_test": np.r_[X_TEST[:3], X[:2]]})
    with pytest.warns(NTKLabWarning, match="2 training rows .* are also test rows"):
        task = ntklab.load_task(Data(path, scaling="none"))
    np.testing.assert_array_equal(task.x, X[2:])


def clean_and_noisy(save, y, **noise):
    path = save({"x": normal(len(y), 2), "y": y})
    clean, noisy, again = (
        ntklab.load_task(Data(path, train=4000, **keys)) for keys in ({}, noise, noise)
    )
    np.testing.assert_array_equal(noisy.points, clean.points)
    np.testing.assert_array_equal(noisy.y_test, clean.y_test)
    np.testing.assert_array_equal(noisy.y, again.y)
    return clean, noisy


def test_noise_is_added_to_the_standardized_training_labels_alone(save):
    clean, noisy = clean_and_noisy(save, 30 * normal(4200, seed=1), noise_var=0.25)
    assert np.var(noisy.y - clean.y) == pytest.approx(0.25, rel=0.1)
    assert "noise of variance 0.25" in noisy.description


def test_a_flip_moves_training_labels_evenly_to_the_other_classes(save):
    clean, noisy = clean_and_noisy(save, ["a", "b", "c"] * 1400, flip=0.2)
    moves = clean.y.T @ noisy.y / clean.y.sum(0)[:, None]
    np.testing.assert_allclose(moves, 0.1 + 0.7 * np.eye(3), atol=0.035)
    assert np.isin(noisy.y, (0, 1)).all() and "chance 0.2" in noisy.description


@pytest.mark.parametrize(("noise_var", "flip"), [(0.3, 0), (0, 0.3)])
def test_the_moments_of_the_noise_are_those_of_its_draws(noise_var, flip):
    y = np.tile([0.0, 1, 0, 0], (40000, 1))
    draws = with_noise(y, np.random.default_rng(0), noise_var, flip)
    mean, variance = noise_moments(y, noise_var, flip)
    np.testing.assert_allclose(draws.mean(0), mean[0], atol=0.01)
    assert draws.var(0).sum() == pytest.approx(variance, rel=0.02)


def test_a_flip_needs_classes_and_no_other_noise(read):
    with pytest.raises(Refusal, match=r"data\.flip needs classes"):
        read({"x": X, "y": X[:, 0]}, flip=0.1)
    with pytest.raises(Refusal, match="choose one"):
        Data("digits", flip=0.1, noise_var=0.1)
