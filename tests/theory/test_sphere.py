import math

import numpy as np
import pytest
from scipy import special

import ntklab
from ntklab.data.sphere_task import SphereTarget
from ntklab.theory import sphere


@pytest.mark.parametrize("d", [2, 3, 10, 784, 10_000])
def test_degeneracy_counts_homogeneous_polynomials(d):
    exact = [
        math.comb(k + d - 1, k) - (math.comb(k + d - 3, k - 2) if k > 1 else 0) for k in range(150)
    ]
    np.testing.assert_allclose(
        ntklab.log_degeneracy(d, 149), [math.log(n) for n in exact], rtol=1e-13
    )
    assert ntklab.log_degeneracy(d, 0).tolist() == [0]


def test_gegenbauer_matches_scipy_and_chebyshev():
    z, k = np.linspace(-1, 1, 9), np.arange(12)[:, None]
    expected = special.eval_gegenbauer(k, 4.0, z) / special.eval_gegenbauer(k, 4.0, 1.0)
    np.testing.assert_allclose(ntklab.gegenbauer(10, 11, z), expected, atol=1e-13)
    np.testing.assert_allclose(ntklab.gegenbauer(2, 11, z), np.cos(k * np.arccos(z)), atol=1e-13)


@pytest.mark.parametrize("k", range(5))
def test_harmonics_obey_the_addition_theorem(k):
    x = sphere.sample_directions(np.random.default_rng(0), 20, 3)
    y = ntklab.spherical_harmonics(k, x)
    np.testing.assert_allclose(y @ y.T, (2 * k + 1) * special.eval_legendre(k, x @ x.T), atol=1e-12)


def test_a_target_has_exactly_its_powers():
    powers = [0.3, 0.0, 1.0, 0.2]
    z, weight = special.roots_legendre(8)
    azimuth = np.arange(16)[:, None] * np.pi / 8
    r = np.sqrt(1 - z**2)
    x = np.stack([r * np.cos(azimuth), r * np.sin(azimuth), z + 0 * azimuth], -1).reshape(-1, 3)
    weighted = SphereTarget(np.random.default_rng(0), 3, powers)(x) * np.tile(weight, 16) / 32
    found = [np.sum((weighted @ ntklab.spherical_harmonics(k, x)) ** 2) for k in range(5)]
    np.testing.assert_allclose(found, [*powers, 0], atol=1e-12)


def test_power_is_estimated_by_degree_and_withheld_where_it_is_noise():
    rng = np.random.default_rng(0)
    x = sphere.sample_directions(rng, 4000, 20)
    power = sphere.power_by_degree(x, SphereTarget(rng, 20, [0, 1, 0.5])(x), 8)
    np.testing.assert_allclose(power[:4], [0, 1, 0.5, 0], atol=0.07)
    assert np.isnan(power[8])


@pytest.mark.parametrize("dim", [2, 3, 10])
def test_moments_give_the_sums_over_pairs(dim):
    rng = np.random.default_rng(0)
    unit, values = sphere.sample_directions(rng, 90, dim), rng.standard_normal(90)
    expected = sphere.gegenbauer(dim, 8, unit @ unit.T) @ values @ values
    for route in sphere._pair_sums, sphere._pair_sums_by_moments:
        np.testing.assert_allclose(route(unit, values, 9), expected, rtol=1e-8)
