from dataclasses import replace

import numpy as np
import pytest
from helpers import TESTS

import ntklab
from ntklab import MLP, SweepConfig, Training
from ntklab.analysis.claims.catalogue import Expectation
from ntklab.analysis.claims.exponents import judge
from ntklab.theory.power_law import fit_power_law

WIDTHS = 2.0 ** np.arange(5, 11)
SMALL = SweepConfig(widths=(32, 128, 512))
TINY = SweepConfig(widths=(8, 16, 32), seeds=3)


def synthetic(rng, exponent, seeds, spread=0.3):
    noise = spread * (WIDTHS[:, None] / 32) ** -0.25 * rng.standard_normal((6, seeds))
    return 2 * WIDTHS[:, None] ** exponent * np.exp(noise)


@pytest.mark.parametrize("seeds", [3, 8, pytest.param(20, marks=pytest.mark.slow)])
def test_the_interval_covers_the_truth(seeds):
    rng, covered = np.random.default_rng(0), []
    for exponent in rng.uniform(-1, 0, 1000):
        low, high = fit_power_law(WIDTHS, synthetic(rng, exponent, seeds)).interval
        covered.append(low <= exponent <= high)
    print(f"coverage with {seeds} seeds: {np.mean(covered):.1%}")
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(
    ("exponent", "spread", "bound", "status"),
    [
        (-0.5, 0.1, False, "supported"),
        (-1.0, 0.1, False, "refuted"),
        (-1.0, 0.1, True, "supported"),
        (0.0, 0.1, True, "refuted"),
        (-0.5, 5.0, False, "inconclusive"),
    ],
)
def test_rates_and_bounds(exponent, spread, bound, status):
    fit = fit_power_law(WIDTHS, synthetic(np.random.default_rng(0), exponent, 8, spread))
    assert judge(Expectation("x", "X", -0.5, is_bound=bound), fit) == status


@pytest.mark.parametrize(
    ("depth", "activation", "batch"),
    [
        (1, "relu", None),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(2, "erf", 1), (3, "relu", 1)]),
    ],
)
def test_ntk_is_lazy_and_its_mup_control_is_not(compute, depth, activation, batch):
    config = replace(SMALL, training=Training(batch_size=batch))
    ntk, mup = (
        ntklab.verify(compute(replace(config, model=MLP(depth, activation, parameterization=p))))
        for p in ("ntk", "mup")
    )
    assert (ntk.verdict, mup.verdict) == ("lazy", "not lazy")
    assert "refuted" not in [claim.status for claim in ntk.claims]
    if depth > 1:  # the lecture's measure falls under muP too
        assert mup.claims[0].name == "weight_change" and mup.claims[0].interval[1] < -0.3


def test_the_output_scale_makes_a_network_lazy_but_not_wide(compute):
    run = compute(
        SweepConfig(widths=(128,), scales=(2, 8, 32), seeds=4, model=MLP(activation="erf"))
    )
    verdict = ntklab.verify(run)
    assert verdict.verdict == "lazy" and {claim.status for claim in verdict.claims} == {"supported"}
    exponents = {claim.name: claim.exponent for claim in verdict.claims}
    found = [exponents[name] for name in ("weight_change", "kernel_drift", "limit_gap")]
    assert found == pytest.approx([-1, -1, 0], abs=0.1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"seeds": 1}, "Too few seeds"),
        ({"widths": (8, 32)}, "Too few widths"),
        ({"widths": (32,)}, "Too few widths"),
        ({"training": Training(learning_rate=1e-12)}, "hardly trained"),
        ({"training": Training(learning_rate=10.0)}, "diverged"),
        ({"training": Training(output_scale=1e5)}, "rounding level"),
    ],
)
def test_too_little_evidence_is_inconclusive(compute, change, reason):
    run = compute(replace(TINY, **change))
    verdict = ntklab.verify(run)
    assert verdict.verdict == "inconclusive" and reason in " ".join(verdict.reasons)
    assert {claim.status for claim in verdict.claims} == {"inconclusive"}
    assert ntklab.width_needed(run, 0.1).width is None


@pytest.mark.slow
def test_the_width_needed_is_borne_out_at_that_width(compute):
    config = replace(SMALL, model=MLP(depth=1))
    run = compute(config)
    inside, outside = (ntklab.width_needed(run, tolerance) for tolerance in (0.08, 0.02))
    assert not inside.extrapolated and outside.extrapolated and "extrapolation" in outside.statement
    assert outside.interval[0] < outside.width < outside.interval[1]
    gaps = compute(replace(config, widths=(round(outside.width),))).limit_gap.isel(step=-1)
    assert np.exp(np.log(gaps).mean()).item() == pytest.approx(0.02, rel=0.3)


@pytest.mark.slow
def test_lazy_says_when_the_largest_network_is_far_from_its_twin(compute):
    config = SweepConfig(
        widths=(4, 8, 16),
        seeds=24,
        model=MLP(activation="erf"),
        training=Training(output_scale=0.5),
    )
    verdict = ntklab.verify(compute(config))
    assert verdict.verdict == "lazy" and verdict.largest.kernel_drift > 1
    assert (
        "But at width 16" in verdict.reasons[-1] and not verdict.to_dict()["largest"]["near_twin"]
    )


@pytest.mark.slow
def test_not_lazy_says_when_the_changes_are_tiny(compute):
    model, training = MLP(parameterization="mup"), Training(output_scale=1000.0)
    verdict = ntklab.verify(compute(replace(SMALL, model=model, training=training)))
    assert verdict.verdict == "not lazy" and verdict.largest.kernel_drift < 0.01
    assert "is near its twin" in verdict.reasons[-1]
    assert verdict.claims[-1].name == "limit_gap" and verdict.claims[-1].status == "inconclusive"


def test_when_the_twins_diverge_the_step_is_named(compute):
    run = compute(
        replace(TINY, widths=(32, 64, 128), training=Training(steps=60, relative_rate=2.3))
    )
    said = " ".join(ntklab.verify(run).reasons)
    assert not run.diverged.any() and "stability limit" in said and "Add seeds" not in said


def test_training_only_the_readout_is_lazy(compute):
    config = replace(TINY, training=Training(trainable="readout"))
    verdict = ntklab.verify(compute(config))
    assert verdict.verdict == "lazy" and "does not move at all" in verdict.reasons[0]


@pytest.mark.parametrize(
    ("exponent", "share", "verdict"), [(0, 0.8, "not lazy"), (0, 0.3, "lazy"), (-0.5, 0.8, "lazy")]
)
def test_a_large_gap_that_does_not_fall_outweighs_the_drifts(exponent, share, verdict):
    run = ntklab.open_run(TESTS / "reference" / "run-v3").isel(width=[0, 1, 1], seed=[0, 1, 1])
    run = run.assign_coords(width=[8, 16, 64], seed=[0, 1, 2])
    sizes = run.width / run.width.max() + 0 * run.linear_gap
    noise = 1 + 0.01 * run.seed * np.log(run.width) / 10
    falling = dict.fromkeys(["kernel_drift", "feature_change"], 0.1 * noise / sizes)
    run = run.assign(**falling, linear_gap=share * noise * sizes**exponent, output_change=sizes**0)
    assert ntklab.verify(run).verdict == verdict


def test_a_mup_sweep_whose_drifts_fall_is_not_called_lazy(compute):
    run = compute(replace(TINY, model=MLP(depth=1, parameterization="mup")))
    falling = {name: run[name] / run.width for name in ("feature_change", "kernel_drift")}
    verdict = ntklab.verify(run.assign(falling | {"linear_gap": run.linear_gap / run.width}))
    assert verdict.verdict == "inconclusive" and "Raise training.steps" in verdict.reasons[0]
