from dataclasses import replace

import numpy as np
import pytest
from helpers import notes_on

import ntklab
from ntklab import CurveConfig, Data, Training
from ntklab.analysis.datasets import mean_and_error
from ntklab.prediction.sample_size import examples_needed


@pytest.mark.parametrize(
    "options",
    [
        {"data": Data(dim=10, powers=(0, 0, 1), test=500)},
        {"data": Data(dim=20, noise_var=0.2, test=500), "ridge": 0.5},
        pytest.param(
            {"data": Data(dim=10, test=400), "training": Training(center=False, output_scale=2.0)},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_kernel_regression_follows_the_theory_in_total_and_by_degree(compute, options):
    """To 10% beyond the noise of the trials. theory/test_simulation.py measures without noise."""
    run = compute(CurveConfig(samples=(30, 100), trials=150, widths=(), **options)).sel(
        width=np.inf
    )
    np.testing.assert_allclose(run.test_error.mean("trial"), run.theory_error, rtol=0.1)
    (mean, error), theory = mean_and_error(run.error_in_degree), run.theory_error_in_degree
    large = theory >= 0.05 * run.theory_error
    assert large.sum() >= 4 and (abs(mean - theory) < 0.1 * theory + 3 * error).values[large].all()


@pytest.mark.parametrize("ridge", [0.0, 2.0])
@pytest.mark.slow
def test_wide_networks_end_at_kernel_regression(compute, ridge):
    run = compute(CurveConfig(samples=(40,), trials=3, widths=(10_000,), ridge=ridge))
    np.testing.assert_allclose(run.test_error[0], run.test_error[1], rtol=0.05)
    assert run.converged.all()


def test_unconverged_and_narrow_networks_are_reported(compute):
    config = CurveConfig(samples=(200,), trials=3, widths=(32,), training=Training(steps=100))
    said = " ".join(notes_on(compute(config)))
    assert "Width 32 had not converged in 3 trials" in said
    assert "Width 32 departs from kernel regression" in said


@pytest.mark.slow
def test_on_digits_it_resumes_and_answers_how_many(compute, tmp_path):
    data, out = Data("digits", train=600), tmp_path / "digits"
    compute(CurveConfig(samples=(40,), trials=5, widths=(), data=data), out)
    run = compute(CurveConfig(samples=(100, 400), trials=20, widths=(), data=data), out)
    assert run.samples.values.tolist() == [40, 100, 400]
    np.testing.assert_allclose(run.test_error.mean("trial")[0], run.theory_error, rtol=0.12)
    measured = run.test_error.sel(samples=100).mean().item()
    assert examples_needed(run, measured).samples == pytest.approx(100, rel=0.15)
    assert examples_needed(run, 1e-4).samples is None


@pytest.mark.slow
def test_minibatches_keep_the_ridge_and_narrow_relu_networks_settle(compute):
    config = CurveConfig(samples=(32,), trials=1, widths=(64,), ridge=1.0)
    whole = compute(config)
    noisy = compute(
        replace(config, training=Training(steps=10_000, batch_size=4, learning_rate=0.005))
    )
    assert whole.converged.all() and whole.steps_taken.max() < 10_000
    np.testing.assert_allclose(noisy.train_loss, whole.train_loss, rtol=0.2)
    assert compute(replace(config, ridge=1000.0)).converged.all()


@pytest.mark.slow
def test_a_smooth_initial_function_brings_no_noise_with_it(compute):
    options = {
        "model": ntklab.MLP(1, "gelu"),
        "data": Data(dim=3, test=200),
        "training": Training(center=False),
    }
    with pytest.warns(ntklab.NTKLabWarning, match="outside its range"):
        assert (
            compute(CurveConfig(samples=(320,), trials=1, widths=(), **options)).test_error < 1e-5
        )


@pytest.mark.parametrize("runs", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_five_trials_raise_no_false_alarm(compute, runs):
    config = CurveConfig(
        samples=(10, 30, 100, 300), trials=5, widths=(), ridge=0.5, data={"noise_var": 0.1}
    )
    alarms = sum(
        "departs" in " ".join(notes_on(compute(replace(config, base_seed=s)))) for s in range(runs)
    )
    print(f"{alarms} alarms in {runs} runs")
    assert alarms <= runs // 20


@pytest.mark.slow
def test_on_skewed_columns_the_theory_is_a_simulation(compute):
    x = np.random.default_rng(0).lognormal(size=(1200, 6))
    config = CurveConfig(samples=(20,), trials=200, widths=())
    run = compute(config, data=(x, x[:, 0] + x[:, 1] * x[:, 2]))
    assert "the theory is a simulation" in " ".join(notes_on(run))
    assert run.theory_error.item() == pytest.approx(run.test_error.mean().item(), rel=0.15)


@pytest.mark.parametrize(
    "noise", [{"flip": 0.3}, pytest.param({"noise_var": 0.1}, marks=pytest.mark.slow)]
)
def test_label_noise_on_digits_follows_the_theory(compute, noise):
    run = compute(
        CurveConfig(
            samples=(100,), trials=30, widths=(), ridge=0.3, data=Data("digits", train=600, **noise)
        )
    )
    assert run.theory_error.item() > 0.4  # it is 0.3 without noise
    assert run.test_error.mean().item() == pytest.approx(run.theory_error.item(), rel=0.05)
    assert examples_needed(run, run.test_error.mean().item()).samples == pytest.approx(100, rel=0.3)


def test_a_tasks_own_test_set_is_what_is_tested_on(compute):
    task = ntklab.load_task(Data(dim=10, train=120, test=40))
    run = compute(CurveConfig(samples=(120,), trials=1, widths=()), data=task)
    rows = ntklab.analytic_ntk(ntklab.MLP(depth=1), task.points, task.x)
    fit = ntklab.kernel_regression(rows[:120], task.y, rows[120:]).prediction
    assert run.test_error.item() == pytest.approx(np.mean((fit - task.y_test) ** 2))


@pytest.mark.parametrize(
    ("training", "cause"),
    [
        ({"loss": "cross_entropy"}, "squared error"),
        ({"weight_decay": 0.1}, "use ridge"),
        ({"probes": ["sharpness"]}, "probes"),
    ],
)
def test_what_a_curve_cannot_do_is_refused_by_name(compute, training, cause):
    with pytest.raises(ntklab.Refusal, match=cause):
        compute(CurveConfig(training=training))
