"""On every kind of task, an answer is within 15% of an independent simulation, or there is none.

`pytest -s -m "" tests/prediction/test_many_tasks.py` prints each answer beside its simulation.
"""

import numpy as np
import pytest
from helpers import normal
from prediction.witness import Problem, after_descent, after_regression
from sklearn import datasets

import ntklab
from ntklab import MLP, CurveConfig, Data, SweepConfig, Training
from ntklab.prediction.sample_size import examples_needed

pytestmark = [pytest.mark.usefixtures("undrawn"), pytest.mark.filterwarnings("ignore:Below ")]
STEPS, FILE = 200, Data("task.npz")
CLASSES = Data("task.npz", classes=True)


def smooth(x):
    return x, np.tanh(x[:, 0]) + np.sin(x[:, 1]) + 0.3 * x[:, 2]


def repeated(arrays, counts):
    return tuple(np.repeat(part, counts, axis=0) for part in arrays)


def problems():
    x, diabetes = normal(600, 6), datasets.load_diabetes(return_X_y=True)
    digits, shared = (
        datasets.load_digits(return_X_y=True),
        Data("task.npz", classes=True, scaling="shared"),
    )
    rng = np.random.default_rng(0)
    return {
        **{f"sphere {dim}": Problem(Data(dim=dim)) for dim in (2, 3, 4, 6, 10, 30)},
        "noisy sphere": Problem(Data(dim=5, noise_var=0.2)),
        "deep erf": Problem(Data(dim=3, powers=(0, 0.5, 0, 0.5)), net=MLP(3, "erf")),
        "few examples": Problem(Data(dim=8), samples=5),
        "narrow": Problem(Data(dim=10), width=8),
        "narrow and deep": Problem(Data(dim=6), net=MLP(2), width=12),
        "log-normal": Problem(FILE, smooth(np.exp(normal(600, 8)))),
        "exponential": Problem(FILE, smooth(rng.exponential(size=(600, 4)))),
        "student": Problem(FILE, smooth(rng.standard_t(3, (600, 4)))),
        "cauchy": Problem(FILE, smooth(rng.standard_cauchy((600, 4)))),
        "diabetes": Problem(FILE, diabetes),
        "every row twice": Problem(FILE, repeated(diabetes, 2)),
        "some rows often": Problem(FILE, repeated(smooth(x[:200]), rng.geometric(0.35, 200))),
        "few values": Problem(FILE, smooth(rng.integers(0, 4, (600, 4)) * 1.0)),
        "shifted": Problem(FILE, (*smooth(x[:300]), *smooth(x[300:] + 1.5))),
        "stretched": Problem(FILE, (*smooth(x[:300]), *smooth(2 * x[300:]))),
        "breast cancer": Problem(CLASSES, datasets.load_breast_cancer(return_X_y=True)),
        "wine": Problem(CLASSES, datasets.load_wine(return_X_y=True), width=16),
        "digits": Problem(shared, digits, MLP(2), 64, 60),
    }


PROBLEMS, QUICK = problems(), ("shifted",)
CASES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in PROBLEMS]


def check(what, answer, simulated):
    mean, error = simulated
    print(f"\n{what}: {'none' if np.isnan(answer) else f'{answer:.4g}'}; {mean:.4g} ± {error:.2g}")
    assert np.isnan(answer) or abs(answer - mean) <= 0.15 * mean + 2 * error, what


@pytest.mark.parametrize("name", CASES)
def test_a_sweeps_line(compute, tmp_path, name):
    problem = PROBLEMS[name]
    config = sweep_of(problem, tmp_path)
    line = compute(config).theory_test_error.isel(step=-1).item()
    check(f"{name}, line", line, after_descent(problem, problem.width, STEPS, 100))


def sweep_of(problem, folder):
    data = vars(problem.saved(folder)) | {"train": problem.samples, "test": 20}
    training = Training(steps=STEPS, checkpoints=2, output_scale=100.0, dtype="float64")
    return SweepConfig(
        widths=(problem.width,), seeds=1, model=problem.net, data=Data(**data), training=training
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_predict(tmp_path, name):
    problem = PROBLEMS[name]
    try:
        forecast = ntklab.predict(sweep_of(problem, tmp_path))
        errors = forecast.linear_test_error.sel(samples=problem.samples, step=STEPS).values
    except ntklab.Refusal as refusal:
        assert "cannot predict" in str(refusal)
        errors = np.nan, np.nan
    for width, error in zip((problem.width, np.inf), errors, strict=True):
        check(f"{name}, predict at {width}", error, after_descent(problem, width, STEPS, 100))


@pytest.mark.filterwarnings("ignore:.*outside its range")  # said of the formula that a curve draws
@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_examples_needed(compute, tmp_path, name):
    """The target is the error that the task's own size has."""
    problem = PROBLEMS[name]
    data, (target, _) = problem.saved(tmp_path), after_regression(problem, problem.samples, 50)
    run = compute(CurveConfig(samples=(20,), trials=1, widths=(), model=problem.net, data=data))
    needed = examples_needed(run, target).samples
    simulated = after_regression(problem, needed or problem.samples, 200)
    if needed and needed <= 2:  # an error that so few examples have needs no more
        assert simulated[0] <= 1.15 * target + 2 * simulated[1]
    else:
        check(f"{name}, error of {needed} examples", target if needed else np.nan, simulated)
