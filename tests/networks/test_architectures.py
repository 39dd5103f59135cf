"""muP for the architectures that people have, measured in a training loop that is written out."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from networks import architectures as models
from networks.architectures import CASES, TOKENS, VECTORS

import ntklab

BASE = 32
slow = partial(pytest.param, marks=pytest.mark.slow)
rank_promotion = jax.numpy_rank_promotion("allow")


def changes(rescaled, x, optimizer, seeds=8, steps=3):
    """The geometric mean over seeds of each layer's RMS change, and of each output's."""
    init, apply, wrap = rescaled
    optimizer = wrap(optimizer)

    def layers(params):
        with models.tapped() as found:
            outputs = jax.tree.leaves(apply(params, x))
        narrow = [f for f in outputs if f.shape[-1] < BASE]
        return found | {f"output {place}": f for place, f in enumerate(narrow)}

    def loss(params, key):
        outputs = [f for name, f in layers(params).items() if name.startswith("output")]
        return sum(jnp.mean((f - 3 * jax.random.normal(key, f.shape)) ** 2) for f in outputs)

    @jax.jit
    def step(params, state, key):
        updates, state = optimizer.update(jax.grad(loss)(params, key), state, params)
        return optax.apply_updates(params, updates), state

    logs, start, measure = [], jax.jit(init), jax.jit(layers)
    for seed in range(seeds):
        first = measure(params := start(jax.random.key(seed)))
        state = optimizer.init(params)
        for _ in range(steps):
            params, state = step(params, state, jax.random.key(100 + seed))
        logs.append(
            {n: np.log(np.mean((z - first[n]) ** 2)) / 2 for n, z in measure(params).items()}
        )
    return {name: np.mean([each[name] for each in logs]) for name in first}


def exponents(build, x, optimizers, widths, **more):
    """For each optimizer, the exponent of each layer's change."""
    rescaled = [ntklab.rescale(build, x, width, BASE, outputs=20) for width in widths]
    for optimizer in optimizers:
        logs = [changes(each, x, optimizer, **more) for each in rescaled]
        yield {n: np.polyfit(np.log(widths), [each[n] for each in logs], 1)[0] for n in logs[0]}


@pytest.mark.parametrize("name", [name if name == "latent code" else slow(name) for name in CASES])
@rank_promotion
def test_no_layers_change_grows_with_the_width_and_only_those_behind_a_narrow_one_fade(name):
    case, widths = CASES[name], (64, 1024)
    build = case.build
    if case.refusal:
        with pytest.raises(ntklab.Refusal, match=case.refusal):
            ntklab.rescale(build, case.x, widths[-1], BASE, outputs=20)
        build = partial(build, **case.remedy)
    optimizers = {"Adam": optax.adam(1e-3)} | ({} if case.bottlenecks else {"SGD": optax.sgd(0.02)})
    every = exponents(build, case.x, optimizers.values(), widths)
    for optimizer, found in zip(optimizers, every, strict=True):
        is_behind = {n: "*" in n or (bool(case.bottlenecks) and "output" in n) for n in found}
        lowest = min(found[layer] for layer in found if not is_behind[layer])
        print(f"| {name} | {optimizer} | {max(found.values()):.2f} | {lowest:.2f} |")
        assert max(found.values()) <= 0.15 and lowest >= -0.15, found


def task_like(x, outputs=3):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((12, *x.shape[1:])), rng.standard_normal((12, outputs))
    return ntklab.Task(x[:8], y[:8], x[8:], y[8:])


@pytest.fixture(scope="module")
def latent():
    with rank_promotion:
        return {to: ntklab.rescale(models.latent, VECTORS, 128, BASE, to, outputs=3) for to in TO}


TO = {"mup": 1, "ntk": 0.5}


@pytest.mark.parametrize("to", TO)
@rank_promotion
def test_a_narrowing_weight_takes_the_factor_of_its_product(latent, to):
    """The same steps as a model that has the factor r^-a in its code, and a first layer's rates."""
    (init, apply, wrap), r, a = latent[to], 128 / BASE, TO[to]
    params, own = init(jax.random.key(0)), models.latent(128, 3)[1]
    assert float(params["encode"].std()) == pytest.approx(r**-a / BASE**0.5, rel=0.1)

    def with_factors(p, x):
        return own(p | {"encode": p["encode"] * r**-a}, x) * r**-a

    def step(f, p, optimizer):
        gradients = jax.grad(lambda p: jnp.sum((f(p, VECTORS) - 1) ** 2))(p)
        return f(optax.apply_updates(p, optimizer.update(gradients, optimizer.init(p))[0]), VECTORS)

    for name, power in [("adam", a - 1), ("sgd", 2 * a - 1)][: 1 if to == "mup" else 2]:
        make = getattr(optax, name)
        rates = {n: make(0.01 * r ** (power - (n == "hidden"))) for n in params}
        by_hand = optax.partition(rates, {n: n for n in params})
        expected = step(with_factors, params | {"encode": params["encode"] * r**a}, by_hand)
        np.testing.assert_allclose(step(apply, params, wrap(make(0.01))), expected, 2e-3, 1e-5)


def test_mup_for_a_narrow_inner_layer_is_refused_under_sgd(latent):
    words = "refused under SGD.*at encode.*saddle.*Use adam"
    for optimizer in optax.sgd(0.1, 0.9), optax.chain(optax.clip(1.0), optax.sgd(0.1)):
        with pytest.raises(ntklab.Refusal, match=words):
            latent["mup"].wrap(optimizer)
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.train(ntklab.Model(models.latent, {}, "mup", BASE), task_like(VECTORS), BASE)


@pytest.mark.filterwarnings("ignore:adam is not linear")
@pytest.mark.parametrize(
    ("build", "optimizer"),
    [
        (models.ending, "sgd"),
        slow(models.latent, "adam"),
        slow(partial(models.ending, end=lambda f, x: f + x[:, :3]), "adam"),
        slow(models.scanned_adapters, "muon"),
    ],
)
@rank_promotion
def test_train_takes_the_steps_of_ones_own_loop(build, optimizer):
    task = task_like(VECTORS)
    training = ntklab.Training(4, None, 0.01, optimizer=optimizer, center=False, compare=False)
    trained = ntklab.train(ntklab.Model(build, {}, "mup", BASE), task, 128, training)
    _, apply, wrap = ntklab.rescale(build, task.x, 128, BASE, outputs=3)
    made = wrap("muon", 0.01) if optimizer == "muon" else wrap(getattr(optax, optimizer)(0.01))
    params, state = trained.start, made.init(trained.start)
    for _ in range(4):
        gradients = jax.grad(lambda p: jnp.sum((apply(p, task.x) - task.y) ** 2) / 2)(params)
        updates, state = made.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    np.testing.assert_allclose(trained.predict(task.x_test), apply(params, task.x_test), 0, 2e-4)
    assert abs(apply(params, task.x) - apply(trained.start, task.x)).max() > 0.05


FORMS = {
    "tuple": (lambda p, v, h: (p, v, h), [True, True, False]),
    "dict": (lambda p, v, h: {"a": p, "b": v.argmax(axis=1), "c": -v}, [True, False, True]),
    "a mean beside them": (lambda p, v, h: (p, jnp.mean(h**2), v), [True, False, True]),
    "one is bounded": (lambda p, v, h: [p, jnp.tanh(v)], [True, False]),
    "one is used twice": (lambda p, v, h: (p, jax.nn.softmax(p), v), [False, False, False]),
}


@pytest.mark.parametrize("form", [name if name == "dict" else slow(name) for name in FORMS])
@rank_promotion
def test_every_readout_is_scaled_once_whatever_the_outputs_form(form):
    joined, has_factor = FORMS[form]
    build = partial(models.two_readouts, form=joined)
    init, apply, _ = ntklab.rescale(build, VECTORS, 16 * BASE, BASE, outputs=20)
    params = init(jax.random.key(0))
    own, scaled = build(16 * BASE, 20)[1](params, VECTORS), apply(params, VECTORS)
    assert jax.tree.structure(own) == jax.tree.structure(scaled)
    for one, two, flag in zip(*map(jax.tree.leaves, (own, scaled)), has_factor, strict=True):
        np.testing.assert_array_equal(two, one / 16 if flag else one)
    for name, flag in ("policy", has_factor[0]), ("value", has_factor[-1] or form == "tuple"):
        assert float(params[name].std()) * BASE**0.5 == pytest.approx(1 if flag else 1 / 16, 0.15)


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].refusal])
@rank_promotion
def test_what_cannot_follow_mup_is_refused_with_its_remedy(name):
    with pytest.raises(ntklab.Refusal, match=CASES[name].refusal):
        ntklab.rescale(CASES[name].build, CASES[name].x, 2048, BASE, outputs=20)


def by_heads(width, outputs):
    """A Python loop over heads, whose number grows."""

    def apply(p, x):
        h = jnp.tanh(x @ p["first"]).reshape(len(x), -1, 32)
        h = jnp.tanh(sum(h[:, head] @ p["mix"][head] for head in range(h.shape[1])))
        pairs = zip(
            *(jnp.split(a, width // 32, i) for a, i in ((h, 1), (p["out"], 0))), strict=True
        )
        return sum(part @ rows for part, rows in pairs)

    return models.plain(apply, first=(5, width), mix=(width // 32, 32, width), out=(width, outputs))


def unusual(apply, **more):
    def build(width, outputs):
        shapes = {name: tuple(n or width for n in shape) for name, shape in more.items()}
        shapes |= {"first": (5, width), "hidden": (width, width), "readout": (width, outputs)}
        return models.plain(lambda p, x: apply(p, jnp.tanh(x @ p["first"])), **shapes)

    return build


def deep(p, h):
    for _ in range(24):
        h = jax.nn.relu(2**0.5 * h @ p["hidden"])
    return h @ p["readout"]


def halved(p, h):
    p, h = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (p, h))
    return jnp.tanh(h @ p["hidden"]) @ p["readout"]


@jax.custom_vjp
def reversed_gradient(h):
    return h


reversed_gradient.defvjp(lambda h: (h, None), lambda _, gradient: (-gradient,))
RIGHT = {
    "a loop over heads": by_heads,
    "a mean as the readout": unusual(lambda p, h: jnp.tanh(h @ p["hidden"]).mean(-1)),
    "a sum as the readout": unusual(lambda p, h: jnp.tanh(h @ p["hidden"]).sum(-1, keepdims=True)),
    "pooling by hand": unusual(
        lambda p, h: (h * jax.nn.sigmoid((h * p["v"]).sum(-1, keepdims=True))) @ p["readout"],
        v=(1, 0),
    ),
    "a norm times its root": unusual(
        lambda p, h: (
            (h / jnp.linalg.norm(h, axis=-1, keepdims=True) * p["g"] * h.shape[1] ** 0.5)
            @ p["readout"]
        ),
        g=(1, 0),
    ),
    "a branch": unusual(
        lambda p, h: (
            jax.lax.cond(p["first"][0, 0] > 0, jnp.tanh, jnp.sin, h @ p["hidden"]) @ p["readout"]
        )
    ),
    "a custom gradient": unusual(lambda p, h: reversed_gradient(h @ p["hidden"]) @ p["readout"]),
    "bfloat16": unusual(halved),
    "24 layers": unusual(deep),
}


@pytest.mark.slow
@pytest.mark.parametrize("to", TO)
@pytest.mark.parametrize("name", RIGHT)
def test_what_is_unusual_but_right_is_not_refused(name, to):
    check = ntklab.coordinate_check(RIGHT[name], VECTORS, BASE, to, outputs=3)
    assert check.holds, check.statement


def cosines(p, h):
    u, v = (z / jnp.linalg.norm(z, axis=-1, keepdims=True) for z in (h, jnp.tanh(h @ p["hidden"])))
    return 10 * jnp.sum(u * v, axis=1, keepdims=True) * jnp.ones((1, 5))


WRONG = {
    "twice": (unusual(lambda p, h: h @ p["readout"] / h.shape[1] ** 0.5), "readout fades.*twice"),
    "merged": (
        unusual(
            lambda p, h: jnp.tanh(h @ (p["hidden"] + p["a"] @ p["b"])) @ p["readout"],
            a=(0, 4),
            b=(4, 0),
        ),
        "a, b are multiplied together",
    ),
    "cosine": (unusual(cosines), "scores after .* fades.*normalized already"),
    "distance": (
        unusual(lambda p, h: jnp.linalg.norm(h, axis=1, keepdims=True) * jnp.ones((1, 5))),
        "size of the output after first grows",
    ),
    "batch norm": (models.NormalizedCode, "at Dense_1/kernel it has a normalization after"),
    "normalized": (partial(models.latent, normalized=True), "normalization after a fixed-size"),
    "tied": (
        unusual(lambda p, h: jnp.tanh(h @ p["first"].T)),
        "first is summed over the width, and is used in another way.*Return the logits",
    ),
}


@pytest.mark.parametrize("name", [name if name == "tied" else slow(name) for name in WRONG])
def test_other_mistakes_are_refused_by_train(name):
    build, words = WRONG[name]
    model, training = ntklab.Model(build, {}, "mup", BASE), ntklab.Training(optimizer="adam")
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.train(model, task_like(VECTORS, 5), 64, training)


@pytest.mark.slow
@rank_promotion
def test_a_number_of_heads_that_is_capped_beyond_the_trial_is_refused():
    def build(width, outputs):
        return models.attention(width, outputs, head=width // min(width // 8, 64))

    ntklab.rescale(build, TOKENS, 512, BASE, outputs=20)
    with pytest.raises(ntklab.Refusal, match="begins to sum over the width"):
        ntklab.rescale(build, TOKENS, 2048, BASE, outputs=20)


@pytest.mark.slow
def test_a_width_that_cannot_be_built_is_measured_below_it(monkeypatch):
    monkeypatch.setattr("ntklab.networks.scaling.growth.MOST_DRAWN", 10**6)
    init = ntklab.rescale(models.two_readouts, VECTORS, 2**20, BASE, outputs=3).init
    readout = jax.jit(lambda key: init(key)["policy"].std())(jax.random.key(0))
    assert float(readout) == pytest.approx(BASE**-0.5, 0.01)
    check = ntklab.coordinate_check(models.two_readouts, VECTORS, 2**13, to=None, outputs=3)
    assert max(check.widths) < 2**13 and check.first_broken == "hidden"


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
@rank_promotion
def test_a_call_with_further_arguments_is_scaled_or_refused(tied):
    def build(width, outputs):
        def apply(p, x, labels=None, features=False):
            h = jnp.tanh(jnp.tanh(x @ p["first"]) @ p["hidden"])
            f = h @ (p["first"].T if tied else p["readout"])
            return h if features else f if labels is None else (f, jnp.mean((f - labels) ** 2))

        readout = {} if tied else {"readout": (width, 5)}
        return models.plain(apply, first=(5, width), hidden=(width, width), **readout)

    init, apply, _ = ntklab.rescale(build, VECTORS, 8 * BASE, BASE)
    f = apply(params := init(jax.random.key(0)), VECTORS)
    np.testing.assert_allclose(apply(params, VECTORS, None), f, 1e-5)
    if tied:
        for more in {"labels": VECTORS}, {"features": True}:
            with pytest.raises(ntklab.Refusal, match="compute any loss outside"):
                apply(params, VECTORS, **more)
        return
    np.testing.assert_allclose(
        apply(params, VECTORS, VECTORS)[1], np.mean((f - VECTORS) ** 2), 1e-5
    )
    assert float(apply(params, VECTORS, features=True).std()) > 0.3


@pytest.mark.slow
@rank_promotion
def test_a_bias_that_starts_at_the_classes_odds_keeps_them_and_rescale_works_under_jit():
    def build(width, outputs):
        init, apply = models.ending(int(2.7 * width), outputs, end=lambda f, x: f)
        return lambda key, x: init(key, x) | {"bias": jnp.full(3, -4.6)}, apply

    @jax.jit
    def first_outputs(key):
        init, apply, _ = ntklab.rescale(build, VECTORS, 512, 64, outputs=3)
        return apply(init(key), VECTORS)

    np.testing.assert_allclose(first_outputs(jax.random.key(0)), -4.6, atol=0.6)


@pytest.mark.slow
@pytest.mark.parametrize("least", [0, 1])
@rank_promotion
def test_a_large_model_is_not_tried_where_it_has_too_few_heads(least):
    def build(width, outputs):
        return models.attention(width, outputs, head=width // max(least, width // 64))

    check = ntklab.coordinate_check(build, TOKENS, 768, outputs=20)
    assert check.holds and min(check.widths) >= 64, check.statement
