"""The twins' own dynamics, and the several ways in which each can be computed."""

import jax
import numpy as np
import pytest
from helpers import normal
from training.textbook import TASK, assert_same, results

import ntklab
from ntklab import MLP, Training
from ntklab.kernels import _neural_tangents
from ntklab.training import limit, loop, plan, setup, twins
from ntklab.training.clock import CAPACITY, Segment
from ntklab.training.descent import Descent
from ntklab.training.objective import Objective
from ntklab.training.setup import Setup

DOUBLE = Training(steps=45, dtype="float64")
MIXED = {"loss": "cross_entropy", "schedule": "cosine", "batch_size": 4, "momentum": 0.8}
MIXED |= {"weight_decay": 0.05, "decay_toward": "initial", "center": False, "output_scale": 2.0}


def evolve(kernel, first, y, steps, rate):
    twin = twins.MatrixTwin.of(kernel[None, :, None, :, None], first[None])
    rates, update_rule = (
        loop.Hyperparameters(*np.c_[[rate, 0, 0, 1]]),
        loop.UpdateRule(Objective(Training().loss_function)),
    )
    change = np.zeros((1, *y.shape))
    state = loop.State(change, loop.initial_optimizer_state(update_rule, twin, rates, change))
    for done in range(0, steps, CAPACITY):
        segment = Segment(min(steps - done, CAPACITY), None, None)
        state, _, values = loop.advance(update_rule, twin, y, rates, state, segment)
    return values[0]


def test_the_clock_is_discrete():
    f = evolve(np.eye(4), np.zeros((4, 1)), np.ones((4, 1)), 2, 0.5)
    np.testing.assert_array_equal(f, np.full((4, 1), 0.75))


def test_small_steps_approach_gradient_flow(x64):
    x, y, f0 = normal(9, 3), normal(6, 2, seed=1), normal(9, 2, seed=2)
    kernel = ntklab.analytic_ntk(MLP(), x, x[:6])
    flow = _neural_tangents.load("predict").gradient_descent_mse(kernel[:6], y)
    time = 0.5 * y.size  # its time is per label
    expected = np.concatenate(flow(time, f0[:6], f0[6:], kernel[6:]))
    gaps = [abs(evolve(kernel, f0, y, n, 0.5 / n) - expected).max() for n in (100, 1000, 10_000)]
    assert gaps[2] < 1e-4
    np.testing.assert_allclose(np.divide(gaps[:-1], gaps[1:]), 10, rtol=0.05)


@pytest.mark.parametrize(("trainable", "kind"), [(None, "ntk"), ("readout", "nngp")])
def test_the_limit_ends_at_kernel_regression_from_the_networks_own_start(x64, trainable, kind):
    training = Training(steps=30_000, center=False, dtype="float64", trainable=trainable)
    trained = ntklab.train(MLP(), TASK, 12, training)
    f0 = np.asarray(jax.jit(ntklab.apply, static_argnums=0)(MLP(), trained.start, TASK.points))
    rows = getattr(ntklab, f"analytic_{kind}")(MLP(), TASK.points, TASK.x)
    end = f0[6:] + ntklab.kernel_regression(rows[:6], TASK.y - f0[:6], rows[6:]).prediction
    np.testing.assert_allclose(trained.predictions.limit[-1], end, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "atol", "options"),
    [
        pytest.param("erf", 1e-12, {}, marks=pytest.mark.slow),
        pytest.param("erf", 1e-12, MIXED, marks=pytest.mark.slow),
        ("relu", 1e-7, MIXED),  # only the formed matrix has its diagonal exact beyond eight digits
    ],
)
def test_twins_without_a_matrix_equal_the_formed_ones(monkeypatch, activation, atol, options):
    def computed():
        training = Training(45, dtype="float64", **options)
        return results(Setup.of(MLP(activation=activation), TASK, training, 12))

    formed = computed()
    monkeypatch.setattr(plan, "MOST_TANGENT_ENTRIES", 0)
    monkeypatch.setattr(plan, "MOST_LIMIT_ENTRIES", 0)
    monkeypatch.setattr(limit, "WORKING_NUMBERS", 8 * 3**2)  # blocks of three rows
    monkeypatch.delattr(twins, "MatrixTwin")
    assert_same(computed(), formed, atol)


def test_the_default_step_without_any_matrix_is_the_same(monkeypatch):
    def step(compared):
        cell = Setup.of(MLP(), TASK, DOUBLE, 12, is_tested=compared)
        with setup.numerics(DOUBLE):
            return Descent(cell, [(0,)]).learning_rates

    monkeypatch.setattr(Setup, "limit", None)
    monkeypatch.setattr(Setup, "limit_twin", None)
    assert step(compared=False) == pytest.approx(step(compared=True), rel=1e-9)


@pytest.mark.parametrize(
    ("net", "decay"),
    [
        (MLP(), 0.3),
        pytest.param(MLP(), 1.5, marks=pytest.mark.slow),
        pytest.param(MLP(b_std=1.0), 0.5, marks=pytest.mark.slow),
        pytest.param(MLP(activation="erf"), 0.5, marks=pytest.mark.slow),
    ],
)
def test_the_shrinking_twin_is_near_the_sum_over_every_earlier_step(x64, net, decay):
    training = Training(30, learning_rate=0.05, weight_decay=decay, dtype="float64")
    trained = ntklab.train(net, TASK, 12, training)
    kernel, c = (
        Setup.of(net, TASK, training, 12).network.limit,
        (1 - 0.05 * decay) ** np.arange(31),
    )
    network, pushes = jax.jit(ntklab.apply, static_argnums=0), []
    for t in range(31):
        shrunk = jax.tree.map(lambda w, t=t: c[t] * np.asarray(w), trained.start)
        f = np.subtract(*(network(net, params, TASK.points) for params in (shrunk, trained.start)))
        for s, push in enumerate(pushes):
            f += c[t - 1 - s] * kernel.shrunk(c[t], c[s]).matrix(TASK.points, TASK.x) @ push
        pushes.append(0.05 * (TASK.y - f[:6]))
    error = np.linalg.norm(trained.predictions.limit[-1] - f[6:]) / np.linalg.norm(f[6:])
    print(f"the interpolation is off by {error:.1e}")
    assert error < 0.01


@pytest.mark.slow
def test_weights_that_swing_through_zero_have_no_limit_twin():
    training = Training(45, 4, 0.02, 0.9, weight_decay=2.0, dtype="float64")
    with pytest.warns(ntklab.NTKLabWarning, match="swing the weights through zero"):
        history = ntklab.train(MLP(), TASK, 12, training).history
    assert history.limit_diverged and history.limit_gap.isnull().all()
