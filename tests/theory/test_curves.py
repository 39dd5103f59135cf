from dataclasses import replace

import numpy as np
import pytest
from helpers import reference
from hypothesis import given
from hypothesis import strategies as st

import ntklab
from ntklab import Spectrum

RELU = ntklab.sphere_spectrum(ntklab.MLP(depth=1, b_std=0.0), 10)


@pytest.mark.parametrize("case", reference("curves")["cases"], ids=lambda case: case["id"])
def test_matches_the_reference(case):
    spectrum = Spectrum.from_eigenvalues(case["eigenvalue"], case["degeneracy"])
    samples = [point["P"] for point in case["points"]]
    curve = ntklab.learning_curve(
        spectrum, case["target_power"], samples, case["ridge"], case["noise_var"]
    )
    names = {"error": "E_g", "kappa": "kappa", "error_in_degree": "error_in_degree"}
    names |= {"error_from_degree": "error_lecture", "error_from_noise": "error_noise"}
    for ours, theirs in names.items():
        expected = [point[theirs] for point in case["points"]]
        np.testing.assert_allclose(getattr(curve, ours), expected, rtol=1e-8)


def test_matches_canatar_et_al_2021():
    """Nature Communications 12, 2914: their theory, which drops the tail, and their simulation."""
    spectrum = ntklab.sphere_spectrum(ntklab.MLP(1, w_std=1.0, b_std=0.0), 25, 199, radius=1.0)
    setting = ([0, 1 / 25], [21, 402, 31622], 0.0, 0.028481734889011415)
    dropped = ntklab.learning_curve(replace(spectrum, tail=0.0), *setting)
    np.testing.assert_allclose(dropped.error, [0.02734523, 0.01519055, 0.003612587], rtol=1e-4)
    kept = ntklab.learning_curve(spectrum, *setting)
    np.testing.assert_allclose(kept.error, [0.025607, 0.014836, 0.0034009], rtol=0.12)


def test_matches_bordelon_et_al_2020():
    """ICML 2020, arXiv:2002.02561: five times the NTK, cut at degree 29, on 300 kernel sections."""
    ntk = ntklab.sphere_spectrum(ntklab.MLP(3, b_std=0.0), 10, 29, radius=1.0)
    spectrum = Spectrum.from_eigenvalues(5 * ntk.eigenvalues, ntk.degeneracies)
    curve = ntklab.learning_curve(
        spectrum, 300 * spectrum.eigenvalues * spectrum.mass, [42, 163, 1000]
    )
    np.testing.assert_allclose(curve.error, [6.9708, 0.99755, 0.05269], rtol=0.12)


@given(
    st.lists(
        st.tuples(st.just(0.0) | st.floats(1e-12, 10), st.integers(1, 10**4), st.floats(0, 5)),
        min_size=1,
        max_size=8,
    ),
    st.just(0.0) | st.floats(1e-9, 10),
    st.floats(0, 2),
    st.integers(0, 10**6),
)
def test_errors_are_non_negative_and_add_up(levels, ridge, noise, samples):
    values, counts, power = zip(*levels, strict=True)
    spectrum = Spectrum.from_eigenvalues(values, counts)
    curve = ntklab.learning_curve(spectrum, power, [0, samples], ridge, noise)
    assert curve.error[0] == pytest.approx(sum(power))
    assert (curve.error_in_degree >= 0).all() and (curve.error_from_degree >= 0).all()
    np.testing.assert_allclose(curve.error_in_degree.sum(1), curve.error, rtol=1e-8, atol=1e-300)
    np.testing.assert_allclose(curve.error_from_degree.sum(1) + curve.error_from_noise, curve.error)


def test_the_interpolation_peak_is_infinite_with_noise_and_zero_without():
    white = Spectrum.from_eigenvalues([0.005], [200])
    assert ntklab.learning_curve(white, [1], 200, noise_var=0.1).error == np.inf
    assert ntklab.learning_curve(white, [1], 200).error == 0


@pytest.mark.parametrize(
    ("dim", "degrees", "samples", "words"),
    [
        (10, 100, 3, "Below 10 samples"),
        (2, 100, 20, "dimension 2"),
        (10, 2, 500, "raise max_degree"),
    ],
)
def test_says_when_it_is_outside_its_range(dim, degrees, samples, words):
    spectrum = ntklab.sphere_spectrum(ntklab.MLP(), dim, degrees)
    assert words in " ".join(ntklab.learning_curve(spectrum, [0, 1], samples).notes)
    assert ntklab.learning_curve(RELU, [0, 1], [10, 10_000]).notes == ()


@pytest.mark.parametrize("stage", [1, 2])
def test_the_curve_tends_to_the_large_d_limit(stage):
    spectrum = ntklab.sphere_spectrum(ntklab.MLP(3, b_std=0.0), 10**6, 10)
    samples = np.array([0.1, 1, 10]) * spectrum.degeneracies[stage]
    exact = ntklab.learning_curve(spectrum, [1] * 4, samples, ridge=0.3).error_from_degree
    limit = ntklab.large_d_curve(spectrum, stage, samples, ridge=0.3)
    np.testing.assert_allclose(limit[:, :4], exact[:, :4], atol=1e-3)


def test_samples_needed_is_the_first_count_that_suffices():
    answer = ntklab.samples_needed(RELU, [0, 0.5, 0.5], 0.01)
    errors = ntklab.learning_curve(RELU, [0, 0.5, 0.5], np.arange(answer.samples + 1)).error
    assert errors[-1] <= 0.01 < errors[:-1].min()


def test_samples_needed_can_be_none():
    unlearnable = ntklab.samples_needed(RELU, [0, 0, 0, 1], 0.5)
    assert unlearnable.samples is None and "cannot learn" in unlearnable.statement
    noisy = ntklab.samples_needed(RELU, [0, 1], 1e-6, noise_var=1.0)
    assert noisy.samples is None and "the lowest is" in noisy.statement
