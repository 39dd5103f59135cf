"""The theory with minibatches, schedules and decay, against SGD under sampled kernels."""

import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from theory.sampled import POWER, kernels_on_sphere, sgd

import ntklab
from ntklab import MLP
from ntklab.theory import sphere

SPECTRUM = ntklab.sphere_spectrum(MLP(depth=1), 12, max_degree=30)
SCHEDULES = {
    "constant": lambda t: 1 + 0 * t,
    "cosine": lambda t: (1 + np.cos(np.pi * t)) / 2,
    "warmup": lambda t: np.minimum(10 * t, 1),
    "steps": lambda t: 0.1 ** (t > 0.5),
}


def default_learning_rate(kernel, batch, momentum):
    size = kernel.shape[1]
    share, top = (batch - 1) / (size - 1), np.linalg.eigvalsh(kernel[:size])[-1]
    return 0.5 / (share * top + (1 - share) * kernel.diagonal().max() / (1 - momentum))


def random_case(seed, is_finite):
    """The largest gaps to the simulation, in the test error and in the training loss."""
    rng = np.random.default_rng([seed, is_finite])
    net = MLP(1 if is_finite else int(rng.integers(1, 4)), ("relu", "erf", "gelu")[seed % 3])
    dim, size = int(rng.choice([10, 20, 40])), int(rng.choice([24, 50, 128, 250]))
    width = int(rng.choice([32, 64, 256])) if is_finite else None
    batch = int(np.clip(round(size ** rng.uniform(-0.15, 1.1)), 1, size))
    momentum, noise = rng.choice([0, 0, 0.5, 0.9]), rng.choice([0, 0.1, 0.5])
    last = int(np.clip(size / batch * rng.choice([3, 10, 30]), 60, 1500))
    name, steps = rng.choice(list(SCHEDULES)), np.unique(np.geomspace(1, last, 10).round())
    factors = SCHEDULES[name](np.arange(last) / last)
    draws = list(kernels_on_sphere(net, dim, size, width, 40 + 4000 // size, 200))
    boldness = rng.choice([1, 2] if is_finite else [1, 2, 2.5])
    rate = boldness * default_learning_rate(draws[0][0], batch, momentum)
    decay = rng.choice([0, 0, 0.3, 3]) / (rate * last) * (1 - momentum)
    given = steps.astype(int).tolist(), rate, momentum, noise
    test, train = sgd(draws, *given, batch, factors, decay, repeats=8)[1].mean(axis=2)
    spectrum = ntklab.sphere_spectrum(net, dim, finite_width=width)
    options = {"batch_size": batch, "schedule": factors.__getitem__, "weight_decay": decay}
    curve = ntklab.training_curve(spectrum, POWER, size, *given, **options)
    assert curve.converged
    gaps = abs(curve.error / test - 1).max(), abs(curve.train_loss / train - 1)[train > 0.01].max()
    print(
        f"\n{net.activation}, depth {net.depth}, width {width}, d = {dim}, P = {size}, "
        f"B = {batch}, "
        f"β = {momentum}, {name}, decay {decay:.2g}, noise {noise}, {boldness} times the default "
        f"step: {gaps[0]:.1%} in the test error, {gaps[1]:.1%} in the loss"
    )
    return gaps


def cases(quick, count):
    marks = [[] if seed < quick else pytest.mark.slow for seed in range(count)]
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.parametrize("seed", cases(2, 60))
def test_the_theory_follows_sgd_on_the_sphere(seed):
    in_test, in_loss = random_case(seed, is_finite=False)
    assert in_test < 0.1 and in_loss < 0.3


@pytest.mark.parametrize("seed", cases(1, 24))
def test_and_at_finite_width(seed):
    assert random_case(seed, is_finite=True)[0] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "erf"])
def test_thirty_epochs_of_single_examples(activation):
    net, steps = MLP(2, activation), [10, 100, 300, 1000, 3000, 10_000, 30_000]
    draws = list(kernels_on_sphere(net, 20, 1000, None, 12, 500))
    given = steps, 2 * default_learning_rate(draws[0][0], 1, 0), 0, 0.3
    test = sgd(draws, *given, 1, np.ones(30_000), 0, repeats=16)[1][0].mean(axis=1)
    curve = ntklab.training_curve(
        ntklab.sphere_spectrum(net, 20), POWER, 1000, *given, batch_size=1
    )
    print(f"largest gap: {abs(curve.error / test - 1).max():.1%}")
    np.testing.assert_allclose(curve.error, test, rtol=0.1)


@pytest.mark.parametrize(
    ("pool", "size", "batch", "momentum", "name", "decay", "noise"),
    [
        (400, 60, 7, 0.5, "cosine", 0.05, 0.02),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (900, 100, 1, 0, "constant", 0, 0),
                (900, 200, 8, 0.9, "constant", 0, 0),
                (900, 300, 32, 0, "steps", 0.05, 0),
                (1796, 300, 4, 0, "warmup", 0, 0.05),
                (1796, 400, 128, 0.9, "cosine", 0, 0),
            ]
        ),
    ],
)
def test_the_gram_theory_follows_sgd_on_digits(pool, size, batch, momentum, name, decay, noise):
    task, rng = ntklab.load_task(ntklab.Data("digits", pool, 1)), np.random.default_rng(2)
    gram, last = np.asarray(ntklab.analytic_ntk(MLP(), task.x)), max(10 * size // batch, 100)
    orders = [rng.permutation(pool) for _ in range(30)]
    draws = [(gram[np.ix_(order, order[:size])], task.y[order]) for order in orders]
    steps = np.unique(np.geomspace(1, last, 8).round()).astype(int).tolist()
    given = steps, 2 * default_learning_rate(draws[0][0], batch, momentum), momentum, noise
    factors = SCHEDULES[name](np.arange(last) / last)
    test = sgd(draws, *given, batch, factors, decay, repeats=2)[1][0].mean(axis=1)
    options = {"batch_size": batch, "schedule": factors.__getitem__, "weight_decay": decay}
    curve = ntklab.gram_training_curve(gram, task.y, size, *given, **options)
    print(f"largest gap: {abs(curve.error / test - 1).max():.1%}")
    np.testing.assert_allclose(curve.error, test, rtol=0.12)
    np.testing.assert_allclose(curve.measured, test, rtol=0.08)
    assert curve.converged and curve.error_in_degree is None


def test_the_noise_of_the_batches_lies_in_the_right_degrees():
    """Half an epoch at a large step, where most of the error in degree 0 is that noise."""
    net, rng, powers = MLP(depth=1), np.random.default_rng(0), []
    for _ in range(30):
        x = 12**0.5 * sphere.sample_directions(rng, 700, 12)
        kernel = np.asarray(ntklab.analytic_ntk(net, x, x[:100]))
        ends, _ = sgd([(kernel, x[:, :1])], [50], 0.5, 0, 0.3, 1, np.ones(50), 0, repeats=12)
        powers += [sphere.power_by_degree(x[100:], end[:, 0], 2) for end in ends[0]]
    curve = ntklab.training_curve(SPECTRUM, [0, 1], 100, [50], 0.5, 0, 0.3, batch_size=1)
    np.testing.assert_allclose(curve.error_in_degree[0, :3], np.mean(powers, axis=0), rtol=0.2)
    np.testing.assert_allclose(curve.error_in_degree.sum(), curve.error, rtol=0.01)
    assert curve.error_from_batches > curve.error / 3


@settings(max_examples=6)
@given(st.integers(10, 300), st.floats(0, 0.9), st.floats(0.1, 1), st.sampled_from([0, 0.5]))
def test_step_by_step_a_full_batch_is_the_closed_form(size, momentum, factor, decay):
    def curve(rate, **options):
        given = SPECTRUM, POWER, size, [0, 1, 7, 60], rate, momentum, 0.1
        return ntklab.training_curve(*given, weight_decay=decay, **options)

    closed, stepped = curve(factor / size), curve(1 / size, schedule=lambda step: factor)
    np.testing.assert_array_equal(curve(factor / size, batch_size=size).error, closed.error)
    np.testing.assert_allclose(stepped.error, closed.error, rtol=1e-5)
    np.testing.assert_allclose(stepped.train_loss, closed.train_loss, rtol=1e-4, atol=1e-7)
    assert not stepped.error_from_batches.any()


@pytest.mark.parametrize(
    ("batch", "decay", "last"), [(100, 0.7, 10**9), (25, 0.7, 1500), (25, 0, 10**7)]
)
def test_training_ends_at_regression_with_the_ridge_of_its_decay(batch, decay, last):
    options = {"batch_size": batch, "weight_decay": decay}
    curve = ntklab.training_curve(SPECTRUM, POWER, 100, [last], 0.01, 0.5, 0.2, **options)
    end = ntklab.learning_curve(SPECTRUM, POWER, [100], decay * 100 / batch, 0.2)
    np.testing.assert_allclose(curve.error, end.error, rtol=0.01 if decay else 1e-3)


def test_examples_that_do_not_see_each_other_each_have_their_turn():
    """Under the kernel I, an example's residual falls by 1 - η at each of its turns."""
    steps = np.array([0, 2, 5, 7, 10, 20])
    curve = ntklab.gram_training_curve(np.eye(400), np.ones(400), 50, steps, 0.4, batch_size=10)
    epochs, share = np.divmod(steps / 5, 1)
    np.testing.assert_allclose(curve.train_loss, 0.36**epochs * (1 - 0.64 * share), rtol=0.03)
    np.testing.assert_allclose(curve.error, 1, rtol=1e-4)


def test_an_optax_schedule_is_a_schedule():
    def curve(schedule):
        return ntklab.training_curve(
            SPECTRUM, POWER, 30, [20], 0.1, batch_size=3, schedule=schedule
        )

    by_hand = curve(lambda step: SCHEDULES["cosine"](step / 20))
    assert curve(optax.cosine_decay_schedule(1, 20)).error == pytest.approx(by_hand.error, 1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"batch_size": 101}, "samples is only 100"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"schedule": "cosine"}, "schedule must be a function"),
        ({"schedule": lambda step: 1 - step / 3}, "at step 4"),
        ({"weight_decay": -1}, "weight_decay must be"),
        ({"batch_size": 1, "steps": [10**8]}, "followed step by step"),
        ({"batch_size": 1, "learning_rate": 1.5}, "the noise of the batches makes descent"),
        ({"batch_size": 10, "learning_rate": 1.5}, "diverges; keep it well below"),
    ],
)
def test_what_cannot_be_followed_is_refused(change, words):
    given = {"samples": 100, "steps": [300], "learning_rate": 0.01} | change
    with pytest.raises(ntklab.Refusal, match=words):
        ntklab.training_curve(SPECTRUM, POWER, **given)
