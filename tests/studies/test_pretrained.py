"""Fine-tuning a pretrained model: in `train`, in sweeps, and predicted."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_results, jacobian, normal, words_in

import ntklab

WIDTH = 96
BASE = {"first": normal(4, WIDTH) / 2, "readout": normal(WIDTH, 2, seed=1)}
X = normal(60, 4, seed=2)
FILE = """
import jax.numpy as jnp, numpy as np, ntklab

def build(width, outputs, rank=2):
    base = np.load(__file__.replace(".py", ".npz"))
    a = np.random.default_rng(0).standard_normal((4, rank))
    params = dict(base) | {"lora": {"a": a, "b": np.zeros((rank, base["first"].shape[1]))}}

    def f(p, x):
        return jnp.tanh(x @ (p["first"] + p["lora"]["a"] @ p["lora"]["b"])) @ p["readout"] / 10

    return ntklab.Pretrained(f, params)
"""


def f(p, x):
    return jnp.tanh(x @ p["first"]) @ p["readout"] / 10


Y = np.tanh(X @ BASE["first"]) @ BASE["readout"] / 10 + 0.3 * X[:, :2]
TASK, MODEL = ntklab.Task(X[:20], Y[:20], X[20:], Y[20:]), ntklab.Pretrained(f, BASE)


def written_out(rate, steps, scale=1):
    first = f(BASE, X)

    def model(p):
        return first + scale * (f(p, X) - first)

    step = jax.jit(jax.grad(lambda p: ((model(p) - Y)[:20] ** 2).sum() / 2))
    params = BASE
    for _ in range(steps):
        params = jax.tree.map(lambda w, g: w - rate / scale**2 * g, params, step(params))
    return params, np.asarray(model(params))


@pytest.mark.parametrize("scale", [1, pytest.param(5, marks=pytest.mark.slow)])
def test_training_keeps_the_function_and_equals_a_written_out_loop(x64, scale):
    training = ntklab.Training(8, None, 0.02, output_scale=scale, checkpoints=1, dtype="float64")
    trained, (params, values) = (
        ntklab.train(MODEL, TASK, training=training),
        written_out(0.02, 8, scale),
    )
    history, norm = trained.history, np.linalg.norm
    assert history.test_error[0].item() == pytest.approx(
        float(np.sum((f(BASE, X) - Y)[20:] ** 2)) / 40, 1e-12
    )
    np.testing.assert_allclose(trained.predict(X), values, atol=1e-12)
    assert ntklab.verify(history).verdict == "lazy"
    delta = np.concatenate([(params[k] - BASE[k]).ravel() for k in BASE])
    change = f(params, X[:20]) - f(BASE, X[:20])
    missed = change - jacobian(lambda p: f(p, X[:20]), BASE) @ delta
    assert history.linearization_error[-1].item() == pytest.approx(
        norm(missed) / norm(change), 1e-8
    )


def test_only_a_pretrained_model_needs_no_width_and_it_keeps_its_own_weights():
    with pytest.raises(ntklab.Refusal, match="train needs a width"):
        ntklab.train(ntklab.MLP(), TASK)
    model = ntklab.Pretrained(f, params := jax.tree.map(np.copy, BASE))
    params["first"] *= 0
    assert model.source.params["first"].any()


@pytest.fixture
def source(tmp_path):
    np.savez(tmp_path / "lora.npz", **BASE)
    (tmp_path / "lora.py").write_text(FILE)
    return f"{tmp_path / 'lora.py'}:build"


@pytest.mark.usefixtures("undrawn")
def test_lora_has_absolute_changes_and_a_verdict_by_sizes(source, compute, tmp_path, cli):
    training = ntklab.Training(20, 10, 0.002, checkpoints=1, trainable="lora")
    config = ntklab.SweepConfig(model=ntklab.Model(source), training=training, seeds=2)
    run = compute(config, folder := tmp_path / "run", (X, Y))
    assert "standardized" not in run.attrs["data"] and "width" not in run.dims
    end = run.isel(step=-1).sel(layer="lora/b")
    assert (end.layer_weight_change == end.layer_distance).all() and end.layer_distance.min() > 0
    code, out, _ = cli("verify", folder)
    assert code == 0 and "lazy up to step 20" in out and "width" not in out
    assert "lora/b" in (folder / "report.html").read_text("utf-8")

    assert_same_results(compute(replace(config, seeds=3), folder, (X, Y)).isel(seed=[0, 1]), run)
    np.savez(tmp_path / "lora.npz", **BASE | {"readout": 2 * BASE["readout"]})
    with pytest.raises(ntklab.Refusal, match="has changed"):
        compute(replace(config, seeds=4), folder, (X, Y))


@pytest.mark.slow
def test_a_grid_over_rates_and_parts_on_workers(tmp_path, cli):
    grid = {"training.learning_rate": [0.002, 0.1, 50.0], "training.trainable": ["readout", "*"]}
    task = ntklab.Task(X[:20], 8 * Y[:20], X[20:], 8 * Y[20:])
    model = ntklab.Pretrained(lambda p, x: jnp.tanh(x @ p["first"]) @ p["readout"] / 10, BASE)
    keys = {"model": model, "seeds": 1, "grid": grid, "training": {"steps": 5}}
    run = ntklab.sweep(ntklab.SweepConfig(**keys, workers=2), tmp_path / "a", data=task)
    assert_same_results(run, ntklab.sweep(ntklab.SweepConfig(**keys), tmp_path / "b", data=task))
    verdicts = {tuple(part.at.values()): part.verdict for part in ntklab.verify(run).slices}
    assert verdicts[0.002, '["*"]'] == verdicts[0.1, '["readout"]'] == "lazy"
    assert (verdicts[0.1, '["*"]'], verdicts[50.0, '["*"]']) == ("not lazy", "inconclusive")
    assert cli("verify", tmp_path / "a")[0] == 1 and (tmp_path / "a" / "report.html").exists()
    assert cli("plot", tmp_path / "a", tmp_path / "b")[0] == 0


@pytest.mark.slow
def test_a_larger_output_scale_makes_it_lazy(tmp_path):
    task = ntklab.Task(X[:20], 8 * Y[:20], X[20:], 8 * Y[20:])
    config = ntklab.SweepConfig(model=MODEL, seeds=1, scales=(1, 300), training={"steps": 50})
    verdict = ntklab.verify(ntklab.sweep(config, tmp_path, data=task))
    assert [part.verdict for part in verdict.slices] == ["not lazy", "lazy"]


def test_predict_gives_the_fine_tunings_error():
    training = ntklab.Training(30, None, 0.02, checkpoints=1)
    forecast = ntklab.predict(ntklab.SweepConfig(model=MODEL, training=training), 0.05, data=TASK)
    end, first = (forecast.sel(samples=20, step=step).squeeze() for step in (30, 0))
    real = np.sum((written_out(0.02, 30)[1] - Y)[20:] ** 2) / 40
    assert end.test_error.item() == pytest.approx(real, 1e-4) and real < first.test_error / 2
    assert end.linear_test_error.item() == pytest.approx(real, 0.03) and end.route == "trained"
    assert "width" not in forecast.attrs["answer"]
    assert "idth" not in words_in(ntklab.plots.prediction(forecast))


@pytest.mark.slow
def test_predict_gives_a_fine_tunings_error_whether_it_is_lazy_or_not():
    classes = (X[:, 0] * X[:, 1] > 0).astype(int)
    task = ntklab.Task({"x": X[:20]}, classes[:20], {"x": X[20:]}, classes[20:], as_is=True)
    model = ntklab.Pretrained(lambda p, x: f(p, x["x"]), BASE)
    training = ntklab.Training(200, 5, loss="cross_entropy", checkpoints=30)
    grid = {"training.learning_rate": [0.002, 0.2]}
    config = ntklab.SweepConfig(model=model, training=training, grid=grid)
    forecast = ntklab.predict(config, data=task).sel(samples=20).squeeze()
    slow, fast = (
        ntklab.train(model, task, training=replace(training, learning_rate=rate)).history
        for rate in (0.002, 0.2)
    )
    for history, own in (
        (slow, forecast.isel(learning_rate=0)),
        (fast, forecast.isel(learning_rate=1)),
    ):
        assert own.test_error[-1] == pytest.approx(history.test_error[-1].item(), 0.15)
        assert own.test_accuracy[-1] == pytest.approx(history.test_accuracy[-1].item(), abs=0.06)
    assert forecast.linear_test_error[0, -1] == pytest.approx(slow.test_error[-1].item(), 0.02)
    assert fast.linearization_error[-1] > 0.1


@pytest.mark.parametrize(
    ("call", "keys", "words"),
    [
        (ntklab.sweep, {"widths": (8, 16)}, "has no width"),
        (ntklab.sweep, {"training": {"trainable": "lora*"}}, "trainable names 'lora"),
        (ntklab.curve, {"samples": (4,)}, "a Pretrained lacks"),
    ],
)
def test_what_a_pretrained_model_cannot_do_is_refused(call, keys, words, tmp_path):
    config = ntklab.SweepConfig if call is ntklab.sweep else ntklab.CurveConfig
    with pytest.raises(ntklab.Refusal, match=words):
        call(config(model=MODEL, **keys), tmp_path, data=TASK)
