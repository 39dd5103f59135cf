"""A watch in a written-out loop. Its numbers are held against Jacobians."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from helpers import jacobian, normal, words_in
from jax.flatten_util import ravel_pytree

import ntklab

START = {"first": normal(3, 16), "bias": np.zeros(16), "readout": normal(16, 2, seed=1) / 4}
X, CLASSES = normal(9, 3, seed=2), np.arange(9) % 2
SINGLE = jax.tree.map(np.float32, START)


def f(p, x):
    return jnp.tanh(x @ p["first"] + p["bias"][None]) @ p["readout"]


def normalized(p, x):
    h = x @ p["first"]
    return jnp.tanh(h - h.mean(axis=0, keepdims=True) + p["bias"][None]) @ p["readout"]


def moved(size, start=START):
    return {k: (w + size * normal(*w.shape, seed=5)).astype(w.dtype) for k, w in start.items()}


def flat(params):
    return np.asarray(ravel_pytree(params)[0])


@pytest.fixture(scope="module")
def watched():
    """Lazy at steps 10 and 20, and not at 30 and 40."""
    watch = ntklab.Watch(f, SINGLE, X, CLASSES, "cross_entropy", name="<b>$a$")
    for step, size in enumerate([1e-3, 1e-2, 0.4, 1.0], start=1):
        watch(moved(size, SINGLE), step=10 * step)
    return watch


@pytest.mark.parametrize("function", [f, pytest.param(normalized, marks=pytest.mark.slow)])
def test_each_number_equals_its_definition(x64, function):
    def top(snapshot):
        return {"trace": snapshot.kernel.trace(), "ends": snapshot.predict(snapshot.task.x)[0]}

    probes = "sharpness", "spectrum", "alignment", "predictions", "weights", top
    watch, now = ntklab.Watch(function, START, X, CLASSES, "cross_entropy", probes), moved(0.2)
    row, y, norm = watch(now, step=7), np.eye(2)[CLASSES], np.linalg.norm
    j0, j = (jacobian(lambda p: function(p, X), p) for p in (START, now))
    k0, k = (np.einsum("pin,qin->pq", each, each) / 2 for each in (j0, j))
    delta, change = flat(now) - flat(START), function(now, X) - function(START, X)
    centre = np.eye(9) - 1 / 9

    def cost(w):
        return -(y * jax.nn.log_softmax(function(ravel_pytree(START)[1](w), X))).sum()

    def cosine(a, b):
        return (a * b).sum() / norm(a) / norm(b)

    expected = {
        "weight_change": norm(delta) / norm(flat(START)),
        "weight_distance": norm(delta),
        "kernel_drift": norm(k - k0) / norm(k0),
        "linearization_error": norm(change - j0 @ delta) / norm(change),
        "output_change": norm(change) / 3,
        "train_loss": cost(flat(now)) / 9,
        "train_accuracy": np.mean(np.asarray(function(now, X)).argmax(axis=1) == CLASSES),
        "alignment": cosine(k, y @ y.T),
        "centred_alignment": cosine(centre @ k @ centre, centre @ y @ y.T @ centre),
        "trace": k.trace(),
        "diverged": 0,
        **{f"ends_{i + 1}": value for i, value in enumerate(function(now, X)[0])},
        **{f"kernel_eigenvalue_{i + 1}": v for i, v in enumerate(np.linalg.eigvalsh(k)[::-1])},
    }
    assert all(type(value) is float for value in row.values())
    hessian = jax.jit(jax.hessian(cost))(flat(now))
    assert row.pop("sharpness") == pytest.approx(np.linalg.eigvalsh(hessian)[-1], 1e-4)
    assert row == pytest.approx({name: float(v) for name, v in expected.items()}, 1e-10)
    history = watch.history.sel(step=7)
    np.testing.assert_allclose(history.weights, flat(now))
    np.testing.assert_allclose(history.prediction, function(now, X))
    by_layer = history.layer_weight_change.to_series().to_dict()
    assert by_layer["bias"] == pytest.approx(norm(now["bias"]))  # it starts at zero
    assert by_layer["first"] == pytest.approx(
        norm(now["first"] - START["first"]) / norm(START["first"])
    )


def test_a_small_move_is_lazy_and_the_verdict_says_when_that_ends(watched):
    early, verdict = (
        ntklab.verify(watched.history.sel(step=[10, 20])),
        ntklab.verify(watched.history),
    )
    assert (early.verdict, early.not_lazy_from) == ("lazy", None)
    assert (verdict.verdict, verdict.not_lazy_from) == ("not lazy", 30)
    assert "from step 30 on" in verdict.reasons[0] and "up to step 20" in verdict.reasons[0]
    assert ntklab.verify(watched.history, tolerance=50).verdict == "lazy"
    assert ntklab.verify(watched.history, tolerance=1e-5).not_lazy_from == 10


def test_rounding_does_not_decide_a_tiny_move(x64):
    def centred(p, x):  # its outputs at the start are zero, and say nothing of their rounding
        return f(p, x) - f(SINGLE, x)

    watch, now = ntklab.Watch(centred, SINGLE, X), moved(3e-7, SINGLE)
    assert 0 < watch(now)["linearization_error"] < 1e-5
    assert watch(SINGLE)["linearization_error"] == 0
    assert ntklab.verify(watch.history.sel(step=[2])).verdict == "inconclusive"


@pytest.mark.slow
def test_half_precision_hides_no_real_change():
    def half(p, x):
        return (f(p, x) + p["count"] / 20).astype(jnp.bfloat16)

    start = SINGLE | {"count": np.array(0), "mask": np.float32([0, -np.inf])}
    watch = ntklab.Watch(half, start, X, np.zeros(9, int), "cross_entropy")
    assert watch(start | moved(1e-3, SINGLE))["linearization_error"] < 0.05
    assert watch(start | moved(1e-3, SINGLE) | {"count": np.array(2)})["linearization_error"] > 0.9
    with pytest.raises(ntklab.Refusal, match="bias is bfloat16, and was float32"):
        watch(start | {"bias": jnp.zeros(16, jnp.bfloat16)})


def test_donated_and_changed_weights_do_no_harm():
    given, on_device = jax.tree.map(np.copy, SINGLE), jax.tree.map(jnp.array, SINGLE)
    watches = [ntklab.Watch(f, params, X) for params in (given, on_device)]
    given["first"] += 1
    jax.tree.map(lambda array: array.delete(), on_device)
    assert [watch(SINGLE)["weight_change"] for watch in watches] == [0, 0]


@pytest.mark.parametrize("calls", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_memory_is_flat_and_nothing_is_compiled_after_the_first_call(calls, caplog):
    watch, now = (
        ntklab.Watch(f, SINGLE, X, CLASSES, "cross_entropy", ["alignment"]),
        moved(0.1, SINGLE),
    )
    kinds = [now, jax.device_put(now), jax.device_put(now, jax.devices()[0]), moved(0.1)]
    watch(now)
    arrays = len(jax.live_arrays())
    tracemalloc.start()
    with jax.log_compiles():
        for call in range(calls):
            watch(kinds[call % 4], step=np.int32(call))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "ompil" not in caplog.text and len(jax.live_arrays()) <= arrays
    assert grown < 1e5 + 2e3 * calls  # the history's own numbers


def test_nan_weights_are_divergence_and_do_not_stop_the_loop(tmp_path):
    watch = ntklab.Watch(f, SINGLE, X, probes=[lambda snapshot: int(snapshot.kernel[0, 0])])
    first, row = watch(moved(1e-3, SINGLE), 1), watch(moved(np.nan, SINGLE), 2)
    assert row.pop("diverged") == 1 and np.isnan(list(row.values())).all()
    assert set(row) == set(first) - {"diverged"}
    verdict = ntklab.verify(watch.history)
    assert verdict.verdict == "inconclusive" and "diverged: at step 2" in verdict.reasons[0]
    json.dumps(verdict.to_dict(), allow_nan=False)


def test_the_saved_run_is_read_by_verify_the_plots_and_the_report(watched, tmp_path, cli):
    folder = watched.save(tmp_path / "run")
    xr.testing.assert_identical(ntklab.open_run(folder), watched.history)
    assert {"laziness.png", "layers.png", "summary.csv"} < {path.name for path in folder.iterdir()}
    code, out, _ = cli("verify", folder, "--json")
    assert code == 1 and json.loads(out)["not_lazy_from"] == 30
    page = (folder / "report.html").read_text("utf-8")
    assert "Verdict: not lazy" in page and "<b>$" not in page and "data:image/png" in page
    assert "Not lazy from step 30" in words_in(ntklab.plots.laziness(folder))
    assert "holds a watch" in cli("sweep", "--out", folder)[2]


@pytest.mark.usefixtures("undrawn")
def test_saving_loses_nothing(watched, tmp_path, cli):
    watch = ntklab.Watch(f, SINGLE, X)
    watched.save(tmp_path)
    assert cli("verify", tmp_path, "--tolerance", 50)[0] == 0
    watch(moved(1e-3, SINGLE), 5)
    with pytest.warns(ntklab.NTKLabWarning, match="held another watch"):
        watch.save(tmp_path)
    watch(moved(2e-3, SINGLE), 3)
    assert ntklab.open_run(watch.save(tmp_path)).step.values.tolist() == [3, 5]
    assert ntklab.open_run(tmp_path / "kept" / "watch-1").sizes["step"] == 4
    with pytest.raises(ntklab.Refusal, match="not empty"):
        watch.save(tmp_path / "kept")


@pytest.mark.parametrize(
    ("params", "words"),
    [
        (SINGLE | {"extra": np.ones(2)}, "have extra, which is new"),
        ({"params": SINGLE}, "lack bias, first, readout"),
        (SINGLE | {"bias": np.ones((2, 16))}, r"bias has the shape \(2, 16\), and had \(16,\)"),
    ],
)
def test_another_tree_is_refused(watched, params, words):
    with pytest.raises(ntklab.Refusal, match=words):
        watched(params)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"wrt": "lora*"}, "wrt names 'lora"),
        ({"probes": ["sharpness"]}, "needs labels"),
        ({"y": CLASSES[:4], "loss": "cross_entropy"}, "9 examples and y has 4"),
        ({"y": 2 * CLASSES, "loss": "cross_entropy"}, "label 2, which lies beyond the 2 outputs"),
        ({"params": jax.tree.map(np.zeros_like, SINGLE)}, "kernel .* is zero"),
    ],
)
def test_a_watch_that_cannot_work_is_refused_at_once(keywords, words):
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.Watch(**{"f": f, "params": SINGLE, "x": X} | keywords)


@pytest.mark.slow
def test_an_nnx_module_that_is_changed_in_place():
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.tanh, nnx.Linear(8, 200, rngs=rngs))

    def evaluated(module, x):
        module.eval()
        return module(x)

    watch = ntklab.Watch(evaluated, model, X)
    assert watch(model)["kernel_drift"] == 0
    model(jnp.asarray(X, "f"))  # in training mode, which updates the running statistics
    layers[0].kernel[...] *= 1.01
    assert 0 < watch(model)["kernel_drift"] < 0.2
    notes = watch.history.attrs["left_out"]
    assert "running statistics" in notes and "8 random directions" in notes
