"""Batch statistics and dropout: training equals a written-out loop, and the twin keeps in step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import jacobian, normal
from networks import real_models
from training.textbook import assert_same, results

import ntklab
from ntklab import Model, Stateful, Task, Training
from ntklab.training.clock import Clock
from ntklab.training.routine import StateSaver
from ntklab.training.setup import Setup

slow = pytest.mark.slow
TASK = Task(normal(8, 3), normal(8, 2, seed=1), normal(8, 3, seed=2), normal(8, 2, seed=3))
TRAINING = Training(6, 4, 0.02, checkpoints=1, dtype="float64", center=False)
WIDTH = 4


def assert_close(one, other):
    one, other = (jax.tree.leaves(tree) for tree in (one, other))
    assert len(one) == len(other) > 0
    for a, b in zip(one, other, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)


def batches(training):
    for segment in Clock(training, len(TASK.y), [(0, WIDTH, 0)]).segments():
        whole = [slice(None)] * segment.steps
        yield from whole if segment.batches is None else segment.batches[0, : segment.steps]


def by_optax(forward, params, state, optimizer, training):
    """Train `forward(params, state, x) -> (outputs, state)`, centred as `training` says."""

    @jax.jit
    def step(now, state, frozen, moments, x, y):
        first, frozen = forward(params, frozen, x)

        def cost(now):
            outputs, new = forward(now, state, x)
            return jnp.sum((outputs - training.center * first - y) ** 2) / 2, new

        gradient, state = jax.grad(cost, has_aux=True)(now)
        updates, moments = optimizer.update(gradient, moments, now)
        return optax.apply_updates(now, updates), state, frozen, moments

    carry = params, state, state, optimizer.init(params)
    for rows in batches(training):
        carry = step(*carry, TASK.x[rows], TASK.y[rows])
    return carry[:3]


@pytest.mark.parametrize(
    ("keyword", "changes", "optimizer"),
    [
        ("none", {"momentum": 0.5}, optax.sgd(0.02, 0.5)),
        pytest.param("train", {"batch_size": None}, optax.sgd(0.02), marks=slow),
        pytest.param(
            "deterministic",
            {"weight_decay": 0.1},
            optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.02)),
            marks=slow,
        ),
    ],
)
def test_linen_equals_a_written_out_loop(x64, keyword, changes, optimizer):
    training, module = replace(TRAINING, **changes), real_models.linen(WIDTH, 2)
    trained = ntklab.train(Model(real_models.linen, {"keyword": keyword}), TASK, WIDTH, training)

    def forward(params, state, x):
        return module.apply({"params": params} | state, x, True, mutable="batch_stats")

    state = {"batch_stats": trained.start["batch_stats"]}
    params, state, _ = by_optax(forward, trained.start["params"], state, optimizer, training)
    assert_close(trained.params, {"params": params} | state)
    outputs = module.apply({"params": params} | state, TASK.x_test, False)
    assert_close(
        [trained.predict(TASK.x_test), trained.predictions.network[-1].values], [outputs] * 2
    )
    assert_close(trained.history.test_error[-1].item(), np.sum((outputs - TASK.y_test) ** 2) / 8)


def test_nnx_equals_its_own_loop_with_its_own_masks(x64):
    from flax import nnx

    trained = ntklab.train(Model(real_models.nnx_module, {"rate": 0.3}), TASK, WIDTH, TRAINING)
    module = nnx.clone(trained.start)
    optimizer = nnx.Optimizer(module, optax.sgd(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer, x, y):
        optimizer.update(module, nnx.grad(lambda m: jnp.sum((m(x) - y) ** 2) / 2)(module))

    for rows in batches(TRAINING):
        step(module, optimizer, TASK.x[rows], TASK.y[rows])
    kinds = nnx.Any(nnx.Param, nnx.BatchStat)
    assert_close(nnx.state(trained.params, kinds), nnx.state(module, kinds))
    module.eval()
    assert_close(trained.predict(TASK.x_test), module(TASK.x_test))


@pytest.mark.parametrize(
    ("changes", "optimizer"),
    [
        ({"center": True, "probes": ("spectrum",)}, optax.sgd(0.02)),
        pytest.param(
            {"optimizer": "adamw", "weight_decay": 0.3},
            optax.adamw(0.02, weight_decay=0.3),
            marks=slow,
        ),
    ],
)
def test_a_stateful_model_equals_a_written_out_loop(x64, changes, optimizer):
    training, model = replace(TRAINING, **changes), real_models.plain(WIDTH, 2)
    trained = ntklab.train(Model(real_models.plain), TASK, WIDTH, training)
    (start, first), key = trained.start, jax.random.key(0)

    def forward(params, state, x):
        return model.apply(params, state, x, key, True)

    params, state, frozen = by_optax(forward, start, first, optimizer, training)
    assert_close(trained.params, (params, state))
    assert trained.params[1]["count"] == 6 and list(trained.history.layer) == ["first", "last"]
    now, before = (
        model.apply(*v, TASK.x_test, key, False)[0] for v in [(params, state), (start, frozen)]
    )
    assert_close(trained.predict(TASK.x_test), now - training.center * before)

    def on_fixed_batches(params):
        return jnp.concatenate([forward(params, first, x)[0] for x in np.split(TASK.x, 2)])

    one, two = (
        np.einsum("pcw,qcw->pq", *[jacobian(on_fixed_batches, p)] * 2) for p in (start, params)
    )
    assert_close(
        trained.history.kernel_drift[-1].item(), np.linalg.norm(two - one) / np.linalg.norm(one)
    )
    residual = on_fixed_batches(params) - training.center * on_fixed_batches(start) - TASK.y
    assert_close(trained.history.train_loss[-1].item(), np.sum(residual**2) / 8)
    if training.probes:
        assert_close(trained.history.kernel_eigenvalue[0].values, np.linalg.eigvalsh(one / 2)[::-1])


@pytest.mark.parametrize(
    "changes", [{}, pytest.param({"optimizer": "adam", "center": True}, marks=slow)]
)
def test_the_twin_sees_the_networks_masks(changes):
    trained = ntklab.train(
        Model(real_models.linear_with_dropout), TASK, WIDTH, replace(TRAINING, **changes)
    )
    history = trained.history
    assert history.linear_gap.max() < 1e-14 < 1e-2 < history.output_change[-1]
    assert_close(trained.predictions.linear.values, trained.predictions.network.values)
    unmasked = ntklab.train(
        Model(lambda *_: (lambda key, x: trained.start[0], lambda w, x: x @ w)),
        TASK,
        WIDTH,
        replace(TRAINING, **changes),
    )
    assert abs(np.subtract(unmasked.params, trained.params[0])).max() > 1e-2


@slow
def test_every_step_and_every_seed_has_masks_of_its_own():
    def build(width, outputs):
        def apply(w, drawn, x, key, training):
            return x @ w, jnp.roll(drawn, 1).at[0].set(
                jax.random.uniform(key)
            ) if training else drawn

        return Stateful(lambda key, x: (jnp.ones((3, outputs)), jnp.zeros(6)), apply)

    drawn = [ntklab.train(Model(build), TASK, 4, TRAINING, seed=seed).params[1] for seed in (0, 1)]
    assert len(np.unique(drawn)) == 12


@slow
def test_at_a_large_output_scale_the_network_nears_its_twin_in_both_modes():
    model, gaps = Model(real_models.plain, {"rate": 0.2}), []
    for scale in 100, 1000:
        training = replace(TRAINING, center=True, output_scale=scale, learning_rate=None)
        trained = ntklab.train(model, TASK, WIDTH, training)
        evaluated = abs(trained.predictions.network - trained.predictions.linear).max().item()
        gaps.append([trained.history.linear_gap[-1], evaluated, trained.history.kernel_drift[-1]])
    np.testing.assert_allclose(np.divide(*gaps), 10, rtol=0.05)


@slow
def test_the_step_and_the_sharpness_are_those_of_the_fixed_batches(x64):
    training = replace(TRAINING, batch_size=3, learning_rate=None, probes=("sharpness",))
    trained = ntklab.train(Model(real_models.plain), TASK, WIDTH, training)
    (flat, unflatten), model = (
        jax.flatten_util.ravel_pytree(trained.start[0]),
        real_models.plain(WIDTH, 2),
    )

    def outputs(flat):
        groups = [0, 1, 2], [3, 4, 5], [6, 7, 0]
        parts = [
            model.apply(unflatten(flat), trained.start[1], TASK.x[g], jax.random.key(0), True)[0]
            for g in groups
        ]
        return jnp.concatenate(parts)[:8]

    whole = jacobian(outputs, flat).reshape(16, -1)
    hessian = jax.hessian(lambda flat: jnp.sum((outputs(flat) - TASK.y) ** 2) / 2)(flat)
    assert trained.history.top_eigenvalue == pytest.approx(np.linalg.eigvalsh(whole @ whole.T)[-1])
    assert trained.history.sharpness[0] == pytest.approx(np.linalg.eigvalsh(hessian)[-1])


class First(StateSaver):
    def is_due(self, finished):
        return not self.saved

    def save(self, states):
        self.saved = list(states)


@slow
@pytest.mark.parametrize("build", [real_models.linen, real_models.nnx_module, real_models.plain])
def test_seeds_together_and_a_resumed_cell_give_the_same_numbers(build):
    training = replace(TRAINING, center=True, checkpoints=(3,), probes=("weights",))
    setup, saver = Setup.of(Model(build, {"rate": 0.3}), TASK, training, WIDTH), First()
    together = results(setup, (0, 1), saver)
    assert saver.saved[0]["step"] == 3
    assert_same(results(setup, (0, 1), saver), together)
    assert_same(results(setup, (1,)), together.isel(seed=[1]))


@slow
def test_equinox_with_its_state_equals_its_own_loop(x64):
    import equinox as eqx

    class Net(eqx.Module):
        first: eqx.nn.Linear
        norm: eqx.nn.BatchNorm
        last: eqx.nn.Linear

        def __init__(self, width, outputs, key):
            one, two = jax.random.split(key)
            self.first, self.last = (
                eqx.nn.Linear(3, width, key=one),
                eqx.nn.Linear(width, outputs, key=two),
            )
            self.norm = eqx.nn.BatchNorm(width, "batch", mode="batch")

        def __call__(self, x, state):
            h, state = self.norm(self.first(x), state)
            return self.last(jnp.tanh(h)), state

    def apply(net, state, x, key, training):
        net = eqx.nn.inference_mode(net, not training)
        return jax.vmap(net, (0, None), (0, None), axis_name="batch")(x, state)

    def build(width, outputs):
        return Stateful(lambda key, x: eqx.nn.make_with_state(Net)(width, outputs, key), apply)

    trained = ntklab.train(Model(build), TASK, WIDTH, TRAINING)
    arrays, others = eqx.partition(trained.start[0], eqx.is_inexact_array)

    def forward(arrays, state, x):
        return apply(eqx.combine(arrays, others), jax.tree.map(jnp.asarray, state), x, None, True)

    arrays, state, _ = by_optax(forward, arrays, trained.start[1], optax.sgd(0.02), TRAINING)
    assert_close(
        trained.predict(TASK.x_test),
        apply(eqx.combine(arrays, others), state, TASK.x_test, None, False)[0],
    )


@pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=slow)])
def test_the_coupled_kernel_is_the_product_of_the_batches_jacobians(x64, is_traced):
    model, x1, x2 = real_models.plain(WIDTH, 2, rate=0.3), TASK.x[:5], TASK.x_test[:3]
    params, state = jax.jit(model.init)(jax.random.key(1), x1)

    def f(params, x):
        return model.apply(params, state, x, jax.random.key(2), True)[0]

    def kernels(params):
        full = ntklab.empirical_ntk(f, params, x1, x2, coupled=True, full=True)
        return full, ntklab.empirical_ntk(f, params, x1, coupled=True)

    one, two = (jacobian(lambda p, x=x: f(p, x), params) for x in (x1, x2))
    expected = np.einsum("piw,qjw->pqij", one, two), np.einsum("piw,qiw->pq", one, one) / 2
    assert_close((jax.jit(kernels) if is_traced else kernels)(params), expected)
