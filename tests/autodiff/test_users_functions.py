"""Functions as users have them: partly frozen, on a mesh, with odd operations, or on odd inputs."""

import gc
import os
import re
import subprocess
import sys
import weakref
from collections import UserDict
from dataclasses import make_dataclass, replace
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import TESTS, jacobian, normal
from jax import lax
from jax.flatten_util import ravel_pytree

import ntklab
from ntklab import Data, Model, Pretrained, Refusal, SweepConfig, Task, Training, stax

X, Y = normal(6, 3).astype("f"), normal(6, 2, seed=9).astype("f")
W = {"in": normal(3, 8, seed=1).astype("f") / 2, "out": normal(8, 2, seed=2).astype("f") / 3}
NOW = {name: w + normal(*w.shape, seed=3).astype("f") / 10 for name, w in W.items()}
TASK, SHORT = Task(X, Y, -X[:2], Y[:2]), Training(steps=3, checkpoints=1)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _broadcasting():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def plain(w, x):
    return jnp.tanh(x @ w["in"]) @ w["out"]


def full_kernel(function, params):
    j = jacobian(function, params).astype(float)
    return np.einsum("pin,qjn->piqj", j, j)


def mean_kernel(function, params):
    return np.einsum("piqi->pq", kernel := full_kernel(function, params)) / kernel.shape[1]


def drift(function, start, now):
    first = mean_kernel(function, start)
    return np.linalg.norm(mean_kernel(function, now) - first) / np.linalg.norm(first)


def close(found, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


def assert_same_as(f, reference, x=X, start=W, now=NOW, **keywords):
    """Every public function gives for f what the Jacobian of `reference` implies."""
    kernel = full_kernel(on_x := partial(reference, x=x), start)
    found = ntklab.empirical_ntk(f, start, x, full=True, **keywords)
    close(found, kernel.swapaxes(1, 2))
    v = normal(kernel.shape[0] * kernel.shape[1])
    close(ntklab.ntk_operator(f, start, x) @ v, kernel.reshape(len(v), -1) @ v)
    change = jacobian(on_x, start) @ (ravel_pytree(now)[0] - ravel_pytree(start)[0])
    close(ntklab.linearize(f, start)(now, x), on_x(start) + change)
    row, moved = ntklab.Watch(f, start, x)(now), on_x(now) - on_x(start)
    close(row["kernel_drift"], drift(on_x, start, now))
    close(row["linearization_error"], np.linalg.norm(moved - change) / np.linalg.norm(moved))


# Which arrays are weights


class Fourier(nn.Module):
    @nn.compact
    def __call__(self, x):
        frequencies = self.variable("fourier", "b", lambda: jnp.asarray(W["in"]))
        return nn.Dense(2)(jnp.sin(x @ frequencies.value))


def test_a_collection_beside_linens_params_is_fixed_unless_it_is_named():
    variables = Fourier().init(jax.random.key(0), X)
    f = jax.jit(lambda v, x: Fourier().apply(v, x))
    expected = mean_kernel(lambda p: f(variables | {"params": p}, X), variables["params"])
    for each in f, Fourier():
        close(ntklab.empirical_ntk(each, variables, X), expected)
    both = mean_kernel(partial(f, x=X), variables)
    close(ntklab.empirical_ntk(f, variables, X, wrt=["*", "fourier"]), both)
    trained = ntklab.train(Pretrained(f, variables), TASK, training=SHORT)
    np.testing.assert_array_equal(trained.params["fourier"]["b"], W["in"])
    assert "is not trained: fourier" in trained.history.attrs["left_out"]
    trained = ntklab.train(
        Pretrained(f, variables), TASK, None, replace(SHORT, trainable="fourier")
    )
    assert np.any(trained.params["fourier"]["b"] != W["in"])


def lora(p, x):
    return plain(p["base"] | {"in": p["base"]["in"] + p["a"] @ p["b"]}, x)


def test_a_watch_follows_the_arrays_that_move_even_if_they_begin_late():
    base = {"in": normal(3, 64).astype("f"), "out": normal(64, 2, seed=1).astype("f") / 60}
    start = {"base": base, "a": normal(3, 1, seed=2).astype("f"), "b": np.zeros((1, 64), "f")}
    early = start | {"b": normal(1, 64, seed=3).astype("f") / 100}
    late = early | {"a": 1.2 * start["a"]}
    x = normal(64, 3).astype("f")
    watch = ntklab.Watch(lora, start, x, probes=["spectrum"])
    rows = [watch(params, step) for step, params in enumerate([start, early, late])]

    def kernel_in(names, params):
        return mean_kernel(lambda part: lora(params | part, x), {n: params[n] for n in names})

    def drift_in(names, now):
        first, last = kernel_in(names, start), kernel_in(names, now)
        return np.linalg.norm(last - first) / np.linalg.norm(first)

    close([row["kernel_drift"] for row in rows], [0, drift_in("b", early), drift_in("ab", late)])
    verdict = ntklab.verify(history := watch.history)
    assert (verdict.verdict, verdict.not_lazy_from) == ("not lazy", 2)
    assert drift_in(start, late) < 0.02  # with the frozen arrays it would look lazy
    top = np.linalg.eigvalsh(ntklab.empirical_ntk(lora, start, x, wrt=["a", "b"]))[-1]
    close(history.kernel_eigenvalue.sel(step=0, rank=1), top)
    assert "At step 1 those were fewer" in history.attrs["left_out"]


def test_the_rounding_of_an_average_does_not_make_frozen_arrays_train():
    start = {"base": W, "a": normal(3, 1).astype("f"), "b": np.zeros((1, 8), "f")}
    average, end = start, start | {"a": 1.3 * start["a"], "b": normal(1, 8).astype("f") / 9}
    for _ in range(30):
        average = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, average, end)
    assert np.any(average["base"]["in"] != W["in"])
    rows = [ntklab.Watch(lora, start, X, wrt=wrt)(average) for wrt in (None, ["a", "b"])]
    assert rows[0] == rows[1]


def test_adapters_beside_params_give_no_verdict_until_they_are_named():
    start = {"params": {"w": W["in"]}, "lora": {"w": 0 * W["in"]}}
    for wrt, answer, words in (None, "inconclusive", "name them in wrt"), ("lora", "lazy", "lazy"):
        watch = ntklab.Watch(
            lambda p, x: x @ (p["params"]["w"] + p["lora"]["w"]), start, X, wrt=wrt
        )
        watch(start | {"lora": {"w": W["in"]}})
        verdict = ntklab.verify(watch.history)
        assert verdict.verdict == answer and words in verdict.reasons[0]


@pytest.mark.slow
def test_mups_weighting_survives_casts_and_masks_and_comes_with_a_model():
    model = Model(pair, {}, "mup", 4)
    trained = ntklab.train(model, TASK, 16, replace(SHORT, center=False, learning_rate=0.003))
    apply, expected = (
        ntklab.rescale(pair, X, 16, 4, outputs=2).apply,
        trained.history.kernel_drift[-1],
    )
    masked = jax.jit(partial(jax.tree.map, lambda w: (w * np.ones(w.shape)).astype("f")))
    for f in model, apply, lambda p, x: apply(masked(p), x):
        close(ntklab.Watch(f, trained.start, X)(trained.params)["kernel_drift"], expected)
    flat, unravel = ravel_pytree(trained.start)
    with pytest.warns(ntklab.NTKLabWarning, match="cannot weight all of them"):
        ntklab.Watch(lambda w, x: apply(unravel(w), x), flat, X)


def test_wrt_takes_the_filters_of_nnx(nnx):
    module = nnx.LoRALinear(3, 2, lora_rank=2, rngs=nnx.Rngs(0))
    graph, adapters, rest = nnx.split(module, nnx.LoRAParam, ...)
    expected = mean_kernel(lambda p: nnx.merge(graph, p, rest, copy=True)(X), adapters)
    for wrt in nnx.LoRAParam, [nnx.PathContains("lora")]:
        close(ntklab.empirical_ntk(lambda m, x: m(x), module, X, wrt=wrt), expected)
    watch = ntklab.Watch(lambda m, x: m(x), module, X, wrt=nnx.LoRAParam, probes=["spectrum"])
    close(watch(module)["kernel_eigenvalue_1"], np.linalg.eigvalsh(expected)[-1])
    module.shift = nnx.BatchStat(jnp.ones(2))
    shifted = ntklab.empirical_ntk(
        lambda m, x: m(x) + m.shift[...], module, X, wrt=[nnx.LoRAParam, nnx.BatchStat]
    )
    close(shifted, expected + 1)
    with pytest.raises(Refusal, match="passes no array"):
        ntklab.empirical_ntk(lambda m, x: m(x), module, X, wrt=nnx.Cache)


# A watch's verdict


@pytest.mark.parametrize("has_labels", [True, False])
@pytest.mark.parametrize(("rate", "steps"), [(4.0, 21), (2.5, 30), (1.0, 30)])
def test_a_linear_model_that_blows_up_is_not_called_lazy(has_labels, rate, steps):
    w, top = np.zeros((3, 2), "f"), np.linalg.norm(X, 2) ** 2
    watch = ntklab.Watch(lambda w, x: x @ w, w, X, Y if has_labels else None)
    for step in range(1, steps + 1):
        row = watch(w := (w - rate / top * X.T @ (X @ w - Y)).astype("f"), step)
    verdict = ntklab.verify(watch.history)
    assert verdict.verdict == ("lazy" if rate < 2 else "inconclusive")
    assert ("diverged" in verdict.reasons[0]) == (rate > 2)
    assert row["diverged"] == (has_labels and rate > 2)


def test_too_few_examples_decide_nothing():
    now, x = {n: W[n] + 1.3 * (NOW[n] - W[n]) for n in W}, normal(400, 3).astype("f")

    def verdicts(count, starts, now):
        watches = [ntklab.Watch(plain, W, x[first : first + count]) for first in starts]
        sizes = [watch(now)["kernel_drift"] for watch in watches]
        return sizes, {ntklab.verify(watch.history, 0.25).verdict for watch in watches}

    drifts, answers = verdicts(1, range(4), now)
    assert min(drifts) < 0.25 < max(drifts) and answers == {"inconclusive"}
    assert verdicts(4, [0], {n: 1.001 * w for n, w in W.items()})[1] == {"lazy"}
    assert verdicts(64, [0], {n: 2 * w for n, w in W.items()})[1] == {"not lazy"}


@pytest.mark.slow
def test_the_error_over_the_examples_is_that_between_sets_of_them():
    x, histories = normal(40, 24, 3).astype("f"), []
    for each in x:
        (watch := ntklab.Watch(plain, W, each))(NOW)
        histories.append(watch.history)
    for name in "kernel_drift", "linearization_error":
        values, errors = (np.ravel([h[key] for h in histories]) for key in (name, f"{name}_se"))
        assert np.mean(abs(values - values.mean()) <= 2 * errors) >= 0.85
        assert errors.mean() < 1.5 * values.std()


# Precision


def products_in(folder):
    """Each product and convolution of float32 in the programs that JAX has written to a folder."""
    lines = [line for path in folder.iterdir() for line in path.read_text("utf-8").splitlines()]
    return [line for line in lines if re.search(r"hlo\.(dot_general|convolution).*f32>", line)]


def pair(width, outputs):
    def init(key, x):
        shapes = {"in": (x.shape[1], width), "gate": (), "out": (width, outputs)}
        return {name: jax.random.normal(key, shape) / 3 for name, shape in shapes.items()}

    return init, lambda w, x: w["gate"] * jax.jit(plain)(w, x)


def with_dropout(width, outputs):
    return nn.Sequential([nn.Dense(width), nn.Dropout(0.1), nn.tanh, nn.Dense(outputs)])


def public_functions():
    net = ntklab.MLP(outputs=2)
    for f, params in (jax.jit(plain), W), (net, ntklab.init(net, jax.random.key(0), 3, 7)):
        ntklab.empirical_ntk(f, params, X)
        jax.jit(partial(ntklab.empirical_ntk, f))(params, X)
        ntklab.ntk_operator(f, params, X) @ np.ones(12)
        jax.jit(jax.grad(lambda p: ntklab.linearize(f, params)(p, X).sum()))(params)  # noqa: B023
        ntklab.Watch(f, params, X, Y, probes=["sharpness"])(params)
    ntklab.empirical_ntk(plain, W, X, coupled=True, directions=1)
    ntklab.apply(net, params, X)
    jax.jit(partial(ntklab.analytic_ntk, net))(X)
    ntklab.rescale(pair, X, 16, 4)


def trainings(model, task=TASK, **keys):
    trained = ntklab.train(model, task, 7, replace(SHORT, probes=["sharpness"], **keys))
    trained.predict(task.x[:1])


IMAGES = Task(normal(5, 4, 4), normal(5), normal(2, 4, 4), normal(2))
USES = {
    "public functions": public_functions,
    "a user's model": partial(trainings, Model(pair, {}, "mup", 4)),
    "an MLP": partial(trainings, ntklab.MLP(depth=3)),
    "pretrained": partial(trainings, Pretrained(plain, W)),
    "training mode": partial(trainings, Model(with_dropout)),
    "convnet": partial(trainings, Model("convnet"), IMAGES),
    "predict": lambda: ntklab.predict(SweepConfig(widths=(7,), model=Model(pair), training=SHORT)),
}


@pytest.fixture
def dumped(tmp_path):
    jax.clear_caches()
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield tmp_path
    jax.config.update("jax_dump_ir_to", "")


@pytest.mark.parametrize("name", [name if i < 2 else slow(name) for i, name in enumerate(USES)])
def test_every_float32_product_has_the_highest_precision(dumped, name):
    with jax.default_matmul_precision("bfloat16"):
        USES[name]()
    assert (products := products_in(dumped))
    assert [line for line in products if line.count("HIGHEST") != 2] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With training.precision")
def test_training_precision_holds_for_every_product_of_a_training(dumped):
    trainings(Model(pair), precision="high")
    assert (products := products_in(dumped)) and all(
        re.search(r"HIGH\b", line) for line in products
    )


# NNX


@pytest.mark.parametrize("name", ["WeightNorm", slow("SpectralNorm")])
def test_a_layer_that_rewrites_its_weights_is_refused(nnx, name):
    if not hasattr(nnx, name):
        pytest.skip(f"this Flax has no {name}")

    def build(width, outputs, rngs):
        first = getattr(nnx, name)(nnx.Linear(3, width, rngs=rngs), rngs=rngs)
        return nnx.Sequential(first, nnx.tanh, nnx.Linear(width, outputs, rngs=rngs))

    with pytest.raises(Refusal, match=r"rewrites its own weights.*layer_instance/kernel"):
        ntklab.train(Model(build), TASK, 4, SHORT)
    with pytest.raises(Refusal, match="rewrites its own weights"):
        ntklab.Watch(lambda module, x: module(x), build(4, 2, nnx.Rngs(0)), X)


def test_a_batch_norm_that_was_built_frozen_stays_so(nnx):
    def build(width, outputs, rngs):
        norms = (nnx.BatchNorm(width, use_running_average=on, rngs=rngs) for on in (True, False))
        linear = partial(nnx.Linear, rngs=rngs)
        return nnx.Sequential(linear(3, width), *norms, linear(width, outputs))

    training = replace(SHORT, compare=False, learning_rate=0.01)
    _, frozen, free, _ = ntklab.train(Model(build), TASK, 4, training).params.layers
    assert not np.any(frozen.mean[...]) and np.all(free.mean[...])


# What is refused

LOOKUPS = {
    "indexed": lambda table, tokens: table[tokens],
    "taken": lambda table, tokens: jnp.take(table, tokens, axis=0),
    "one by one": lambda table, tokens: jax.vmap(jax.vmap(lambda token: table[token]))(tokens),
    "hidden by a where": lambda table, tokens: jnp.where((h := table[tokens]) > 0, h, 0),
    "in a loop": lambda table, tokens: lax.map(lambda each: table[each], tokens.T).swapaxes(0, 1),
}


@pytest.mark.parametrize("name", [name if i < 1 else slow(name) for i, name in enumerate(LOOKUPS)])
def test_a_token_beyond_the_table_is_refused(name):
    def f(w, tokens):
        return LOOKUPS[name](w["in"], tokens).mean(axis=1) @ w["out"]

    good, y = np.arange(40).reshape(20, 2) % 3, normal(20, 2)
    bad = np.r_[good[:-1], [[0, 3]]]
    trained = ntklab.train(Pretrained(f, W), Task(good, y, good, y, as_is=True), None, SHORT)
    for call in (
        lambda: ntklab.train(Pretrained(f, W), Task(good, y, bad, y, as_is=True), None, SHORT),
        lambda: trained.predict(bad),
        lambda: ntklab.empirical_ntk(f, W, good, bad),
        lambda: ntklab.Watch(f, W, bad),
    ):
        with pytest.raises(Refusal, match=r"beyond the end of a table, for 1 of these"):
            call()


@pytest.mark.parametrize(
    ("field", "is_outputs"),
    [(name, False) for name in ("label_smoothing", "output_scale", "class_weight", "layout")]
    + [(name, True) for name in ("outputs", "n_out", "dout", "num_classes", "out_features")]
    + [(name, True) for name in ("vocab_size", "output_dim", "numClasses", "num_labels")],
)
def test_a_class_gets_the_outputs_only_in_a_field_that_is_named_for_them(field, is_outputs):
    words = "must return a pair" if is_outputs else f"{field} would get the number of outputs"
    with pytest.raises(Refusal, match=words):
        ntklab.train(Model(make_dataclass("Net", ["hidden", field])), TASK, 4)


@pytest.mark.parametrize("share", [0.0, 0.02])
def test_a_little_mixing_shows_in_half_precision_too(share):
    def f(w, x):
        return plain(w, (x + share * lax.stop_gradient(x.mean(axis=0))).astype(jnp.bfloat16))

    half = jax.tree.map(lambda w: jnp.asarray(w, jnp.bfloat16), W)
    if not share:
        assert ntklab.empirical_ntk(f, half, X).shape == (6, 6)
        return
    with pytest.raises(Refusal, match="mixes the examples"):
        ntklab.empirical_ntk(f, half, X)


# What JAX can differentiate in reverse mode


@pytest.mark.parametrize(("kind", "count"), [("Auto", 2), slow("Auto", 8), slow("Explicit", 6)])
def test_functions_on_a_mesh(kind, count):
    command = [sys.executable, TESTS / "autodiff" / "on_a_mesh.py", kind, str(count)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and len(done.stdout.splitlines()) == count, done.stderr[-3000:]


@jax.custom_vjp
def settled(drive):
    """The fixed point of z = tanh(drive + z / 2). Its backward pass iterates until it converges."""
    return lax.fori_loop(0, 30, lambda _, z: jnp.tanh(drive + z / 2), 0 * drive)


def _settled_backward(z, cotangent):
    def further(carry):
        return cotangent + (1 - z**2) * carry[0] / 2, carry[0]

    start = cotangent, 0 * cotangent
    adjoint, _ = lax.while_loop(lambda c: abs(c[0] - c[1]).max() > 1e-7, further, start)
    return ((1 - z**2) * adjoint,)


settled.defvjp(lambda drive: (settled(drive),) * 2, _settled_backward)


def implicit(w, x, solve=settled):
    return solve(x @ w["in"]) @ w["out"]


def test_a_loop_in_the_backward_pass_gives_the_exact_numbers_and_says_that_it_is_slow():
    unrolled = partial(implicit, solve=settled.fun)
    with pytest.warns(ntklab.NTKLabWarning, match="exact, but it takes longer"):
        assert_same_as(implicit, unrolled)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:adam is not linear", "ignore:The backward pass")
def test_adams_twin_has_such_a_function_and_its_sharpness_is_left_out():
    training = replace(SHORT, optimizer="adam", learning_rate=0.05, probes=["sharpness"])
    with pytest.warns(ntklab.NTKLabWarning, match="There is no sharpness"):
        found = ntklab.train(Pretrained(implicit, W), TASK, None, training).history
    unrolled = Pretrained(partial(implicit, solve=settled.fun), W)
    expected = ntklab.train(unrolled, TASK, None, training).history
    for name in "linear_test_error", "linear_gap", "kernel_drift", "linearization_error":
        close(found[name], expected[name])
    assert found.sharpness.isnull().all()


EXPERTS = {"in": normal(2, 3, 8).astype("f") / 2, "out": W["out"]}


def ragged(w, x):
    order = jnp.argsort(expert := (x[:, 0] > 0).astype(int))
    hidden = lax.ragged_dot(x[order], w["in"], jnp.bincount(expert, length=2).astype("int32"))
    return jnp.tanh(hidden[jnp.argsort(order)]) @ w["out"]


def dense(w, x):
    return jnp.tanh(jnp.where(x[:, :1] > 0, x @ w["in"][1], x @ w["in"][0])) @ w["out"]


def test_an_operation_that_vmap_lacks_gives_the_kernel_and_says_that_it_is_slow():
    with pytest.warns(ntklab.NTKLabWarning, match="vmap cannot take this function"):
        assert_same_as(ragged, dense, start=EXPERTS, now=jax.tree.map(lambda w: 1.1 * w, EXPERTS))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:jax.vmap cannot")
def test_such_a_function_trains_with_several_seeds_together():
    from ntklab.training.probes import probes_of
    from ntklab.training.routine import train_seeds
    from ntklab.training.setup import Setup

    training = replace(SHORT, batch_size=2)
    setups = [Setup.of(Pretrained(f, EXPERTS), TASK, training, 1) for f in (ragged, dense)]
    one, two = (train_seeds(s, [(0,), (1,)], probes_of(())).records[1].series for s in setups)
    for name in "test_error", "linear_test_error", "kernel_drift":
        close(one[name], two[name])


# Inputs


def test_any_mapping_is_a_batch():
    def f(w, batch):
        return plain(w, batch["x"] * batch["more"]["mask"])

    batch = UserDict(x=X.tolist(), more=UserDict(mask=np.ones((6, 1), "f")))
    close(ntklab.empirical_ntk(f, W, batch), mean_kernel(partial(plain, x=X), W))
    close(ntklab.Watch(f, W, batch)(NOW)["kernel_drift"], drift(partial(plain, x=X), W, NOW))


def of_graphs(w, x):
    hidden = jnp.tanh(x["nodes"] @ w["in"])
    hidden += jax.ops.segment_sum(hidden[x["senders"]], x["receivers"], len(hidden))
    return jax.ops.segment_sum(hidden, x["graph"], 2) @ w["out"]


def test_graphs_that_are_joined_into_one_batch():
    edges = {"senders": np.array([0, 1, 2, 4]), "receivers": np.array([1, 2, 0, 5])}
    graphs = {"nodes": X, "graph": np.array([0, 0, 0, 1, 1, 1]), **edges}
    assert_same_as(of_graphs, of_graphs, graphs, coupled=True)
    assert ntklab.Watch(of_graphs, W, graphs, Y[:2])(NOW)["train_loss"] > 0
    with pytest.raises(Refusal, match="graphs that are joined, pass coupled=True"):
        ntklab.empirical_ntk(of_graphs, W, graphs)


def flat_linen(width, outputs):
    return nn.Sequential([nn.Dense(width), nn.tanh, nn.Dense(outputs)])


@pytest.mark.parametrize("is_pretrained", [False, slow(True)])
def test_a_model_for_flat_inputs_trains_on_images(is_pretrained):
    digits, net = ntklab.load_task(Data("digits", train=12, test=4)), ntklab.MLP(outputs=10)
    params = ntklab.init(net, jax.random.key(0), 64, 8)
    model = Pretrained(partial(ntklab.apply, net), params) if is_pretrained else Model(flat_linen)
    flat = Task(digits.x, digits.y, digits.x_test, digits.y_test, digits.classes)
    one, two = (ntklab.train(model, task, 8, SHORT) for task in (digits, flat))
    np.testing.assert_array_equal(one.history.test_error, two.history.test_error)
    close(one.predict(digits.x_test.reshape(-1, 8, 8)), two.predict(digits.x_test))


# Kinds of model


def layers(width, outputs):
    return stax.serial(stax.Dense(width, 1.2, 0.1), stax.Erf(), stax.Dense(outputs))


@pytest.mark.parametrize(
    "model",
    [
        Model(layers),
        slow(Model(flat_linen, {}, "mup", 4)),
        slow(Model("resnet")),
        slow(Model(lambda width, outputs: flat_linen(2 * width, outputs))),
    ],
)
def test_the_empirical_kernel_takes_a_model_with_its_trained_weights(model):
    trained = ntklab.train(model, TASK, 8, replace(SHORT, center=False))
    g = ntklab.linearize(model, trained.params)
    close(g(trained.params, X), trained.predict(X))
    kernel = mean_kernel(partial(g, x=X), trained.params)
    close(ntklab.empirical_ntk(model, trained.params, X), kernel)
    with pytest.raises(Refusal, match="gives no parameters like these"):
        ntklab.empirical_ntk(model, W["in"][:1], X)


def test_the_analytic_kernels_take_bare_stax_and_send_the_rest_to_the_empirical_one():
    bare, model, pretrained = layers(8, 2), Model(layers), Pretrained(plain, W)
    close(ntklab.analytic_ntk(bare, X), ntklab.analytic_ntk(model, X, width=8))
    close(
        ntklab.ensemble(bare, X, Y, -X).variance, ntklab.ensemble(model, X, Y, -X, width=8).variance
    )
    for other in pretrained, Model(flat_linen), plain:
        with pytest.raises(Refusal, match=r"call empirical_ntk\(model, params, x\)"):
            ntklab.ensemble(other, X, Y, -X)
    close(ntklab.empirical_ntk(pretrained, W, X), mean_kernel(partial(plain, x=X), W))


# Memory


def rescaled(f, w):
    return Model(lambda width, outputs: (pair(width, outputs)[0], f), {}, "ntk", 8)


def of_stax(f, w):
    init, apply, kernel = layers(8, 2)
    return Model(lambda *_: (init, apply, lambda *given: f and kernel(*given)))


def own_loss(f, y):
    return ((f - y) ** 2).sum(axis=1)


CALLS = {
    "train": lambda f, w: ntklab.train(Pretrained(f, w), TASK, None, replace(SHORT, loss=own_loss)),
    "watch": lambda f, w: ntklab.Watch(f, w, X, Y, probes=["sharpness"])(NOW),
    "predict": lambda f, w: ntklab.predict(
        SweepConfig(model=Pretrained(f, w), training=SHORT), data=TASK
    ),
    "kernel": lambda f, w: ntklab.empirical_ntk(f, w, X),
    "operator": lambda f, w: ntklab.ntk_operator(f, w, X) @ np.ones(12),
    "rescaled": lambda f, w: ntklab.train(rescaled(f, w), TASK, 8, SHORT).predict(X),
    "stax": lambda f, w: ntklab.train(of_stax(f, w), TASK, 8, SHORT),
}


@pytest.mark.parametrize("name", [name if i < 2 else slow(name) for i, name in enumerate(CALLS)])
def test_nothing_of_a_model_outlives_the_objects_that_hold_it(name):
    def used():
        captured = jnp.asarray(normal(1013, 2), "f")

        def f(w, x):
            return plain(w, x) * captured.mean(axis=0)

        CALLS[name](f, W)
        return weakref.ref(f)

    function = used()
    gc.collect()
    gc.collect()  # what JAX's weak caches let go of in the first
    assert function() is None
    assert not [array for array in jax.live_arrays() if array.shape == (1013, 2)]
