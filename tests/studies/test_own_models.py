from dataclasses import replace

import numpy as np
import pytest
from helpers import RESIDUAL, assert_same_results

import ntklab
from ntklab import CurveConfig, Data, Model, SweepConfig, Training
from ntklab.analysis.claims.exponents import fit_variable

TINY = SweepConfig(widths=(8,), seeds=1, training=Training(steps=5))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "own.py").write_text(RESIDUAL)
    return tmp_path / "own.py"


@pytest.mark.slow
def test_the_readouts_scale_decides_the_verdict(compute, file):
    model, grid = Model(f"{file}:build"), {"model.options.power": [0.5, 1]}
    run = compute(SweepConfig(widths=(16, 64, 256), seeds=6, model=model, grid=grid))
    assert [part.verdict for part in ntklab.verify(run).slices] == ["lazy", "not lazy"]
    assert list(run.layer) == ["block", "first", "readout"] and "limit_gap" not in run
    assert "no limit twin" in run.attrs["left_out"]


def test_only_training_imports_the_file_and_a_changed_one_is_refused(compute, cli, file, tmp_path):
    out = tmp_path / "run"
    compute(replace(TINY, model=Model(f"{file}:build")), out)
    file.write_text("raise SystemExit(77)")
    assert cli("verify", out)[0] == 1 and cli("plot", out, "--dpi", 30)[0] == 0
    file.write_text(RESIDUAL.replace("relu", "gelu"))
    code, _, errors = cli("sweep", "--model.source", f"{file}:build", "--out", out, "--seeds", 2)
    assert code == 2 and "own.py:build has changed" in errors


def test_an_error_in_the_users_code_keeps_its_traceback(cli, file, tmp_path):
    file.write_text("def build(width, outputs):\n    return int('wide')")
    code, _, errors = cli("sweep", "--model.source", f"{file}:build", "--out", tmp_path / "run")
    assert code == 4 and 'own.py", line 2' in errors and "ValueError" in errors


def test_a_curve_without_a_limit_has_networks_and_their_own_theory(compute, file, tmp_path):
    config = CurveConfig(
        samples=(20,), trials=6, widths=(64,), model=Model(f"{file}:build"), data={"test": 200}
    )
    run = compute(config, tmp_path / "run")
    assert list(run.width) == [64] and run.converged.all()
    assert run.test_error.mean().item() == pytest.approx(run.width_theory_error.item(), rel=0.3)
    assert "no kernel regression" in ntklab.write_report(tmp_path / "run", 0.1).read_text("utf-8")


def test_a_curve_of_the_resnet_follows_its_own_spectrum(compute):
    run = compute(
        CurveConfig(samples=(40,), trials=60, widths=(), model=Model("resnet"), data={"test": 200})
    )
    assert run.test_error.mean().item() == pytest.approx(run.theory_error.item(), rel=0.1)


@pytest.mark.slow
def test_a_function_from_python_reaches_the_workers(compute):
    names = {"__name__": "__main__"}
    exec(RESIDUAL, names)
    config = replace(TINY, seeds=2, model=Model(names["build"]), device="cpu")
    assert_same_results(compute(replace(config, workers=2)), compute(config))


@pytest.mark.slow
def test_the_convnet_is_lazy_on_digits(compute):
    run = compute(SweepConfig(model=Model("convnet"), data=Data("digits")))
    assert fit_variable(run, "kernel_error").exponent == pytest.approx(-0.5, abs=0.2)
    assert ntklab.verify(run).verdict == "lazy" and np.isfinite(run.limit_gap).all()
