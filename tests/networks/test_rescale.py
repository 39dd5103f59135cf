"""muP and NTK scaling from shapes, against the rule written out by hand."""

import warnings
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import config_from, jacobian, normal
from networks import plain_models, real_models

import ntklab
from ntklab.config.command import to_command
from ntklab.config.training import OPTIMIZERS

X, Y = normal(12, 3), normal(12, 2, seed=1)
TASK = ntklab.Task(X[:8], Y[:8], X[8:], Y[8:])
BASE, WIDTH, M = 8, 32, 4
# By name: the powers of m in the rates under SGD and Adam, less 2a and a. A gate is no bias.
POWERS = {"first": (1, 1), "hidden": (2, 2), "a_readout": (1, 1), "bias": (0, 0), "gate": (2, 1)}


def build(width, outputs):
    def init(key, x):
        a, b, c = jax.random.split(key, 3)
        return {
            "first": jax.random.normal(a, (3, width)) / (3 + width) ** 0.5,  # Glorot's
            "hidden": 0.3 * jax.random.normal(b, (width, width)),
            "a_readout": jax.random.normal(c, (width, outputs)) / width**0.5,
            "bias": jnp.zeros(outputs),
            "gate": jnp.ones(()),
        }

    return init, apply


def apply(p, x):
    return jnp.tanh(p["gate"] * jnp.tanh(x @ p["first"]) @ p["hidden"]) @ p["a_readout"] + p["bias"]


def by_hand(start, a, training):
    """Each array with an optimizer of its own, whose rate, ε and decay are scaled."""

    def optimizer(sgd, adam):
        rate = training.learning_rate * M ** (2 * a - sgd if training.is_sgd else a - adam)
        decay = training.decay * training.learning_rate / rate
        if training.is_sgd:
            return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, training.momentum))
        return optax.adamw(rate, eps=1e-8 / M ** (a + adam - sgd), weight_decay=decay)

    every = {name: optimizer(*powers) for name, powers in POWERS.items()}
    return loop(
        lambda p, x: apply(p, x) / M**a, start, optax.partition(every, {n: n for n in POWERS})
    )


def loop(f, params, optimizer, steps=6):
    @jax.jit
    def step(params, state):
        gradients = jax.grad(lambda p: 1e-6 * ((f(p, X[:8]) - Y[:8]) ** 2).sum())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    with jax.numpy_rank_promotion("allow"):
        for _ in range(steps):
            params, state = step(params, state)
    return params


def faint(outputs, labels):
    """So small that Adam's ε matters."""
    return 1e-6 * ((outputs - labels) ** 2).sum(axis=-1)


def assert_same(one, two):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-12), one, two)


slow = partial(pytest.param, marks=pytest.mark.slow)
SGD = {"learning_rate": 5e3, "momentum": 0.5, "weight_decay": 1e-5}
ADAMW = {"optimizer": "adamw", "learning_rate": 0.01, "weight_decay": 0.5}


@pytest.mark.parametrize(
    ("to", "keys"), [("mup", ADAMW), ("ntk", SGD), slow("mup", SGD), slow("ntk", ADAMW)]
)
def test_train_and_ones_own_loop_equal_the_rule_written_out(x64, to, keys):
    more = {"loss": faint, "center": False, "dtype": "float64", "checkpoints": 1}
    training, a = ntklab.Training(6, **keys, **more), {"mup": 1, "ntk": 0.5}[to]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "adamw is not linear")
        trained = ntklab.train(ntklab.Model(build, {}, to, BASE), TASK, WIDTH, training)
    assert trained.start["gate"] == 1
    assert float(trained.start["hidden"].std()) == pytest.approx(0.3 / M**0.5, 0.1)
    expected = by_hand(trained.start, a, training)
    assert_same(trained.params, expected)
    moved = trained.history.layer_distance.isel(step=-1).to_series().to_dict()
    assert moved == pytest.approx(
        {n: np.linalg.norm(expected[n] - w) for n, w in trained.start.items()}
    )

    _, rescaled, wrap = ntklab.rescale(build, X, WIDTH, BASE, to, outputs=2)
    optimizer = optax.adamw(0.01, weight_decay=0.5)
    if training.is_sgd:
        optimizer = optax.chain(optax.add_decayed_weights(1e-5), optax.sgd(5e3, 0.5))
    assert_same(loop(rescaled, trained.start, wrap(optimizer)), expected)
    with jax.numpy_rank_promotion("allow"):
        assert_same(trained.predict(X), rescaled(expected, X))


def test_initial_sizes_follow_the_rule_whatever_the_authors_own():
    init = ntklab.rescale(build, X, 64 * BASE, BASE, outputs=8).init
    sizes = {name: float(jnp.sqrt(jnp.mean(w**2))) for name, w in init(jax.random.key(1)).items()}
    at_base = {"first": 11**-0.5, "hidden": 0.3 / 8, "a_readout": 8**-0.5, "bias": 0, "gate": 1}
    assert sizes == pytest.approx(at_base, rel=0.07)


@jax.numpy_rank_promotion("allow")
def test_the_kernel_the_coordinates_and_a_watch_follow_the_scaled_rates(x64):
    kernels = []
    probes = [lambda snapshot: kernels.append(snapshot.kernel.copy()) or 0]
    training = ntklab.Training(10, checkpoints=1, center=False, dtype="float64", probes=probes)
    trained = ntklab.train(ntklab.Model(build, {}, "mup", BASE), TASK, WIDTH, training)
    start, end, history = trained.start, trained.params, trained.history.isel(step=-1)
    j = jacobian(lambda p: apply(p, X[:8]) / M, start)
    rates = np.concatenate(
        [np.full(start[n].size, M ** (2.0 - POWERS[n][0])) for n in sorted(start)]
    )
    kernel = np.einsum("pin,n,qjn->piqj", j, rates, j)
    np.testing.assert_allclose(kernels[0], kernel.trace(axis1=1, axis2=3) / 2, 1e-10)
    step = np.eye(16) - history.learning_rate.item() * kernel.reshape(16, 16)
    residual = np.linalg.matrix_power(step, 10) @ np.ravel(apply(start, X[:8]) / M - Y[:8])
    assert history.linear_train_loss.item() == pytest.approx(residual @ residual / 8, 1e-8)

    def change(value):
        return np.sqrt(np.mean(np.asarray(value(end) - value(start)) ** 2))

    def gated(p):
        return p["gate"] * jnp.tanh(X[:8] @ p["first"])

    output = change(lambda p: apply(p, X[:8]) / M)
    expected = {
        "bias": output,
        "first": change(lambda p: X[:8] @ p["first"]),
        "gate": change(gated),
        "hidden": change(lambda p: gated(p) @ p["hidden"]),
        "a_readout": output,
    }
    found = history.preactivation_change.to_series().to_dict()
    assert list(found) == list(expected) and found == pytest.approx(expected, 1e-9)

    watch = ntklab.Watch(ntklab.rescale(build, X, WIDTH, BASE, outputs=2).apply, start, X[:8])
    row = watch(end)
    for name in "kernel_drift", "weight_change":
        assert row[name] == pytest.approx(history[name].item(), 1e-9)


@pytest.mark.filterwarnings("ignore:adam is not linear")
@pytest.mark.parametrize(
    ("model", "options", "task", "keys"),
    [
        (build, {}, TASK, {}),
        slow(real_models.linen, {"rate": 0.2}, TASK, {"batch_size": 4}),
        slow(real_models.nnx_module, {"rate": 0.2}, TASK, {"optimizer": "adam"}),
        slow(
            plain_models.Transformer,
            {"tied": True, "dropout": 0.1},
            plain_models.token_task(),
            {"optimizer": "adam", "loss": "cross_entropy", "batch_size": 8},
        ),
    ],
)
def test_at_the_base_width_training_is_that_of_the_model_as_written(model, options, task, keys):
    training = ntklab.Training(5, checkpoints=1, **keys)
    written, rescaled = (
        ntklab.train(ntklab.Model(model, options, to, 16), task, 16, training).history
        for to in (None, "mup")
    )
    assert rescaled.equals(written) and np.isfinite(written.preactivation_change).all()


@pytest.mark.slow
@jax.numpy_rank_promotion("allow")
def test_ones_own_loop_with_batch_statistics_and_with_nnx():
    from flax import nnx

    init, rescaled, wrap = ntklab.rescale(real_models.linen, X, WIDTH, BASE, outputs=2)
    variables, optimizer = init(jax.random.key(0)), wrap(optax.sgd(1.0))
    outputs, state = rescaled(variables, X, train=True, mutable="batch_stats")
    own, own_state = real_models.linen(WIDTH, 2).apply(variables, X, True, mutable="batch_stats")
    assert_same((M * outputs, state), (own, own_state))
    ones = jax.tree.map(jnp.ones_like, variables["params"])
    updates, _ = optimizer.update(ones, optimizer.init(ones))
    assert (updates["Dense_1"]["bias"][0], updates["BatchNorm_0"]["scale"][0]) == (-(M**2), -M)

    init, rescaled, wrap = ntklab.rescale(real_models.nnx_module, X, WIDTH, BASE, outputs=2)
    module = init(jax.random.key(0))
    gradients = nnx.grad(lambda module: rescaled(module, X).sum())(module)
    nnx.Optimizer(module, wrap(optax.sgd(1.0)), wrt=nnx.Param).update(module, gradients)
    np.testing.assert_allclose(module.layers[-1].bias[...], -len(X) * M)


def shaped(**shapes):
    def build(width, outputs):
        def init(key, x):
            every = {name: shape(width) for name, shape in shapes.items()}
            return {name: jnp.ones(shape) for name, shape in every.items() if shape}

        return init, lambda p, x: x[:, :outputs] * sum(map(jnp.sum, p.values()))

    return build


@pytest.mark.parametrize(
    ("model", "keys", "words"),
    [
        (
            shaped(w=lambda m: (m,), v=lambda m: m > 8 and (m,)),
            {},
            "tree of weights .* differ in v",
        ),
        (shaped(w=lambda m: (m, m, m)), {}, "w grows along 3 axes"),
        (shaped(w=lambda m: (m * m,)), {}, "w does not grow in proportion"),
        (shaped(w=lambda m: (int(m**0.5) * 8,)), {}, "w does not grow in proportion"),
        (shaped(w=lambda m: (m + 3, m)), {}, "as for concatenated inputs"),
        (shaped(w=lambda m: (2,)), {}, "the width changes nothing"),
        (build, {"optimizer": optax.lamb}, "cannot scale your own optimizer"),
        (build, {"optimizer": "adam", "weight_decay": 0.1}, "Use adamw"),
    ],
)
def test_what_cannot_be_rescaled_is_refused(model, keys, words):
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.train(ntklab.Model(model, {}, "mup", BASE), TASK, BASE, ntklab.Training(**keys))


@pytest.fixture(scope="module")
def wrap():
    return ntklab.rescale(build, X, WIDTH, BASE).wrap


WEIGHTS = {name: np.ones((2, 2), np.float32) for name in POWERS}


@pytest.mark.parametrize(
    ("optimizer", "words"),
    [
        (optax.chain(optax.clip_by_global_norm(1), optax.sgd(1.0)), "depends on the others"),
        (optax.chain(optax.clip_by_global_norm(1e30), optax.adam(1.0)), "depends on the others"),
        (optax.lamb(0.1, weight_decay=0.1, mask=dict.fromkeys(POWERS, True)), "on the others"),
        (optax.MultiSteps(optax.lamb(0.1), 4), "depends on the others"),
        (optax.adafactor(0.1), "depends on the others"),
        (optax.contrib.muon(0.1), r'wrap\("muon", rate\)'),
        (optax.contrib.schedule_free_adamw(), "keeps a copy of the weights"),
        (optax.chain(optax.add_decayed_weights(1e-9), optax.adam(1e-3)), "Use adamw"),
        (optax.chain(optax.add_decayed_weights(0.1), optax.lion(1e-3)), "Use adamw"),
    ],
)
def test_an_optimizer_that_cannot_be_scaled_is_not_wrapped(wrap, optimizer, words):
    with pytest.raises(ntklab.Refusal, match=f"cannot be rescaled.*{words}"):
        wrap(optimizer).init(WEIGHTS)


@pytest.mark.parametrize(
    "optimizer",
    [
        *(getattr(optax, name)(0.1) for name in OPTIMIZERS if name != "muon"),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 1, 10, 100), mask=lambda p: p and True),
        optax.apply_if_finite(optax.chain(optax.clip(1.0), optax.adam(0.1)), 3),
        optax.MultiSteps(optax.adamw(0.1), 2),
        optax.inject_hyperparams(optax.adamw)(0.1),
    ],
)
def test_an_optimizer_that_treats_each_weight_by_itself_is_wrapped(wrap, optimizer):
    wrapped = wrap(optimizer)
    assert wrapped.update(WEIGHTS, wrapped.init(WEIGHTS), WEIGHTS)[0].keys() == WEIGHTS.keys()


def test_a_traced_rate_is_wrapped_in_silence(wrap):
    def first_update(rate):
        optimizer = wrap(optax.adam(rate))
        return optimizer.update(WEIGHTS, optimizer.init(WEIGHTS))[0]["hidden"][0, 0]

    rates = np.array([0.1, 0.4], np.float32)
    np.testing.assert_allclose(jax.jit(jax.vmap(first_update))(rates), -rates / M, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 2, 8])
@pytest.mark.parametrize("scores", ["root", "size"])
def test_attention_whose_heads_grow_is_refused_unless_it_divides_by_their_size(heads, scores):
    model = partial(plain_models.Transformer, heads=heads, scores=scores)
    refused = pytest.raises(ntklab.Refusal, match="heads of this attention grow")
    with refused if scores == "root" else nullcontext():
        ntklab.rescale(model, plain_models.token_task().x, 16, 16, outputs=11)


@pytest.mark.slow
def test_a_readout_in_a_loop_stands_for_the_output_and_the_loops_other_layers_do_not():
    def states(p, x):
        def step(h, _):
            return jnp.tanh(z := h @ p["hidden"]), (z, h @ p["a_readout"] + p["bias"])

        return jax.lax.scan(step, p["gate"] * x @ p["first"], length=3)[1]

    def f(p, x):
        return states(p, x)[1].mean(axis=0)

    model = ntklab.Model(lambda width, outputs: (build(width, outputs)[0], f), {}, "mup", BASE)
    trained = ntklab.train(model, TASK, WIDTH, ntklab.Training(1, None, 0.01, center=False))
    change = trained.history.preactivation_change.isel(step=-1)
    assert set(change.layer[change == change[-1]].values) == {"a_readout", "bias"}
    with jax.numpy_rank_promotion("allow"):
        residual = np.asarray(f(trained.start, X[:8]) / M - Y[:8])
        moved = states(trained.params, X[:8])[0] - states(trained.start, X[:8])[0]
    np.testing.assert_allclose(trained.params["bias"] / M, -0.01 * residual.sum(axis=0), 1e-4)
    assert change.sel(layer="hidden") == pytest.approx(np.sqrt(np.mean(moved**2)), 1e-4)


def test_flags_and_grids():
    words = ["--model.source", "a.py:build", "--model.rescale", "mup", "--model.base-width", "32"]
    config = config_from("sweep", words)
    assert config.model == ntklab.Model("a.py:build", rescale="mup", base_width=32)
    assert " ".join(words) in to_command(config, "run")
    with pytest.raises(ntklab.Refusal, match=r"takes model\.parameterization"):
        config_from("sweep", words[2:])
