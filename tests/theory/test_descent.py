"""The theory in time and at finite width, against descent under sampled kernels."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from theory.sampled import POWER, kernels_on_sphere

import ntklab
from ntklab import MLP
from ntklab.theory import contour

STEPS = [1, 3, 10, 100, 1000, 100_000]


def gains(values, steps, rate, momentum):
    """g_t(μ), by powers of the matrix that takes one step."""
    step = np.zeros((len(values), 3, 3))
    step[:, 0] = np.c_[1 + momentum - rate * values, 0 * values - momentum, 0 * values + rate]
    step[:, 1, 0] = step[:, 2, 2] = 1
    return np.array([np.linalg.matrix_power(step, t)[:, 0, 2] for t in steps])


def errors(draw, steps, rate, momentum, noise):
    """The test error and the training loss on one draw, averaged exactly over the noise."""
    values, rows, parts, y_test = draw
    g = gains(values, steps, rate, momentum)
    test = np.sum((rows @ (g[:, :, None] * parts) - y_test) ** 2, axis=(1, 2))
    test += noise * g**2 @ np.sum(rows**2, axis=0)
    train = (1 - g * values) ** 2 @ (np.sum(parts**2, axis=1) + noise)
    return test / len(rows), train / len(values)


def in_modes(kernel, y):
    size = kernel.shape[1]
    values, vectors = np.linalg.eigh(kernel[:size])
    return values, kernel[size:] @ vectors, vectors.T @ y[:size], y[size:]


def on_sphere(*arguments):
    return itertools.starmap(in_modes, kernels_on_sphere(*arguments))


def worst_gap(draws, theory, shares=(0.25, 0.9), momenta=(0, 0.5, 0.9), noises=(0, 0.3), outputs=1):
    """The largest relative gap in the test error. The stability limit is that of the worst draw."""
    draws, worst = list(draws), 0
    top = max(draw[0][-1] for draw in draws)
    for share, momentum, noise in itertools.product(shares, momenta, noises):
        rate = share * 2 * (1 + momentum) / top
        test, train = np.mean(
            [errors(d, STEPS, rate, momentum, noise * outputs) for d in draws], axis=0
        )
        curve = theory(STEPS, rate, momentum, noise)
        assert curve.converged
        np.testing.assert_allclose(curve.train_loss, train, rtol=0.15, atol=0.02)
        worst = max(worst, abs(curve.error / test - 1).max())
    print(f"largest gap: {worst:.1%}")
    return worst


@pytest.mark.parametrize(
    ("activation", "dim", "size", "count"),
    [("relu", 20, 100, 60)]
    + [pytest.param(a, 20, 200, 200, marks=pytest.mark.slow) for a in ("relu", "erf", "gelu")],
)
def test_the_time_theory_follows_descent(activation, dim, size, count):
    net = MLP(1, activation)
    spectrum = ntklab.sphere_spectrum(net, dim)
    draws = on_sphere(net, dim, size, None, count)
    assert (
        worst_gap(draws, lambda *rest: ntklab.training_curve(spectrum, POWER, size, *rest)) < 0.07
    )


@pytest.mark.parametrize(
    ("activation", "width", "dim", "count"),
    [("relu", 32, 20, 60)]
    + [
        pytest.param(*case, 200, marks=pytest.mark.slow)
        for case in itertools.product(["relu", "erf", "gelu"], [24, 64, 512], [20, 40])
    ],
)
def test_the_width_theory_follows_sampled_kernels(activation, width, dim, count):
    net = MLP(1, activation)
    spectrum = ntklab.sphere_spectrum(net, dim, finite_width=width)
    draws = on_sphere(net, dim, 200, width, count)

    def theory(*rest):
        return ntklab.training_curve(spectrum, POWER, 200, *rest)

    assert worst_gap(draws, theory, [0.25], [0], [0.1]) < 0.1


@pytest.mark.parametrize(
    ("pool", "count"), [(600, 30), pytest.param(1796, 200, marks=pytest.mark.slow)]
)
def test_the_gram_theory_follows_descent_on_digits(pool, count):
    task, rng = (
        ntklab.load_task(ntklab.Data("digits", train=pool, test=1)),
        np.random.default_rng(1),
    )
    gram, size = ntklab.analytic_ntk(MLP(), task.x), pool // 9
    orders = (rng.permutation(pool) for _ in range(count))
    draws = (in_modes(gram[np.ix_(order, order[:size])], task.y[order]) for order in orders)

    def theory(*rest):
        return ntklab.gram_training_curve(gram, task.y, size, *rest)

    momenta = (0, 0.5, 0.9) if count > 30 else (0.5,)
    assert worst_gap(draws, theory, momenta=momenta, noises=(0, 0.03), outputs=10) < 0.1
    end = theory([10**9], 1e-3, 0.0, 0.05).error
    assert end == pytest.approx(
        ntklab.gram_learning_curve(gram, task.y, [size], 0, 0.05).error, rel=1e-5
    )


@pytest.mark.parametrize("width", [None, 4, 64])
def test_long_training_ends_at_the_ridgeless_curve_by_degree_too(width):
    spectrum = ntklab.sphere_spectrum(MLP(depth=1), 12, finite_width=width)
    initial = ntklab.sphere_spectrum(MLP(depth=1), 12, kind="nngp")
    end = ntklab.training_curve(spectrum, POWER, 150, [0, 10**12], 1e-3, 0.5, 0.1, initial=initial)
    ridgeless = ntklab.learning_curve(spectrum, POWER, [0, 150], 0, 0.1, initial=initial)
    for name in "error", "error_from_degree", "error_in_degree":
        np.testing.assert_allclose(
            getattr(end, name), getattr(ridgeless, name), rtol=2e-3, atol=1e-5
        )


@pytest.mark.parametrize(
    "net", [MLP(1), MLP(1, "erf", bias=False), MLP(1, "gelu", parameterization="mup")]
)
def test_a_growing_width_gives_the_limits_curve(net):
    wide, limit = (
        ntklab.learning_curve(
            ntklab.sphere_spectrum(net, 20, finite_width=m), POWER, [30, 500], 0.1, 0.1
        )
        for m in (10**9, None)
    )
    np.testing.assert_allclose(wide.error_in_degree, limit.error_in_degree, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(wide.error, limit.error, rtol=1e-4)


def test_noise_makes_an_early_stop_best():
    spectrum = ntklab.sphere_spectrum(MLP(depth=1), 20)
    noisy, clean = (
        ntklab.training_curve(spectrum, [0, 1], 200, [1, 10**5], 0.002, 0, v) for v in (1, 0)
    )
    around = ntklab.training_curve(spectrum, [0, 1], 200, range(20, 200), 0.002, 0, 1)
    assert noisy.best_step == pytest.approx(around.steps[around.error.argmin()], rel=0.1)
    assert noisy.best_error < noisy.error.min() / 2 and clean.best_step > noisy.best_step


def test_a_contour_that_is_too_coarse_says_so_and_divergence_is_refused(monkeypatch):
    spectrum = ntklab.sphere_spectrum(MLP(1, "erf"), 20)
    with pytest.raises(ntklab.Refusal, match="diverges"):
        ntklab.training_curve(spectrum, POWER, 200, STEPS, 0.5)
    monkeypatch.setattr(contour, "MOST_PANELS", 6)
    curve = ntklab.training_curve(spectrum, POWER, 200, STEPS, 0.05, 0.95)
    assert not curve.converged and "not converged" in curve.notes[0]


@settings(max_examples=40)
@given(
    decay=st.floats(0.3, 3),
    levels=st.integers(2, 40),
    tail=st.sampled_from([0, 0.01, 1]),
    size=st.integers(10, 2000),
    share=st.floats(1e-3, 0.9),
    momentum=st.sampled_from([0, 0.3, 0.9, 0.95]),
    noise=st.sampled_from([0, 0.5]),
)
def test_ordinary_spectra_give_sound_errors(decay, levels, tail, size, share, momentum, noise):
    k = np.arange(1.0, levels + 1)
    spectrum, power = ntklab.Spectrum.from_eigenvalues(k ** -(1 + decay), k, tail), k**-2
    top = (size**0.5 + 1) ** 2 + 2 * spectrum.trace
    rate = share * 2 * (1 + momentum) / top
    curve = ntklab.training_curve(spectrum, power, size, [0, *STEPS, 10**15], rate, momentum, noise)
    assert curve.converged and np.isfinite(curve.error).all() and curve.error.min() >= 0
    assert curve.error[0] == pytest.approx(power.sum(), rel=1e-6)
    assert (curve.train_loss <= (power.sum() + noise) * 400).all() and curve.train_loss.min() >= 0
    if tail or abs(size / k.sum() - 1) > 0.1:  # away from the peak, which is infinite
        end = ntklab.learning_curve(spectrum, power, [size], 0, noise).error[0]
        assert curve.error[-1] == pytest.approx(end, rel=1e-4, abs=1e-6)
