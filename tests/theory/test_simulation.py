"""The theory against kernel regression on the sphere, with each degree's error in closed form."""

import numpy as np
import pytest

import ntklab
from ntklab.theory import sphere


def simulate(net, dim, powers, samples, trials, top=6):
    """The mean error in degrees 0..top, for the target Σ sqrt(v_k N_k) P_k(x₁).

    The fit's degree k is λ_k N_k Σ a_i P_k(x · x_i), and E[P_k(x·u) P_k(x·v)] = P_k(u·v) / N_k.
    """
    spectrum, rng = ntklab.sphere_spectrum(net, dim, top), np.random.default_rng(0)
    power, errors = np.pad(powers, (0, top + 1 - len(powers))), []
    for _ in range(trials):
        x = sphere.sample_directions(rng, samples, dim)
        parts = np.sqrt(power * spectrum.degeneracies)[:, None] * ntklab.gegenbauer(
            dim, top, x[:, 0]
        )
        a = np.linalg.solve(ntklab.analytic_ntk(net, dim**0.5 * x), parts.sum(axis=0))
        own = spectrum.eigenvalues * spectrum.mass * (ntklab.gegenbauer(dim, top, x @ x.T) @ a @ a)
        errors.append(own - 2 * spectrum.eigenvalues * (parts @ a) + power)
    return np.mean(errors, axis=0)


@pytest.mark.parametrize(
    ("samples", "trials"),
    [
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(30, 2000), (100, 1000)]),
        (300, 100),
    ],
)
@pytest.mark.parametrize(
    ("dim", "depth", "powers"),
    [(10, 1, [0, 0.5, 0.5]), (10, 1, [0, 0, 1]), (10, 3, [0, 0, 1]), (30, 2, [0, 1, 1])],
)
def test_agrees_in_total_and_in_each_degree_that_matters(
    dim, depth, powers, samples, trials, request
):
    net = ntklab.MLP(depth)
    curve = ntklab.learning_curve(ntklab.sphere_spectrum(net, dim), powers, samples)
    theory, measured = curve.error_in_degree[0, :7], simulate(net, dim, powers, samples, trials)
    large = theory >= 0.05 * curve.error[0]
    gaps = measured[large] / theory[large] - 1
    print(f"total {measured.sum() / theory.sum() - 1:+.3f}, degrees", np.flatnonzero(large), gaps)
    assert measured.sum() == pytest.approx(theory.sum(), rel=0.1)
    if (dim, samples) == (10, 100):
        reason = "the theory is 13 to 17% low in degree 1 here; see docs/checks.md"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    assert abs(gaps).max() < 0.1
