import re
import runpy
import shlex
import subprocess
import sys

import pytest
from helpers import TESTS

import ntklab
from ntklab.config.variables import OF_CURVES, OF_SWEEPS

ROOT = TESTS.parent
ON_MODELS = "".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/model*.md")))
MODELS = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", ON_MODELS, re.S))


@pytest.mark.usefixtures("undrawn")
def test_the_readmes_example_runs(tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example, names)
    assert names["verdict"].verdict == "lazy"


def test_every_public_name_and_config_key_is_documented():
    api, configs = (
        (ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in ("python", "config")
    )
    assert [
        name for name in ntklab.__all__ if not (getattr(ntklab, name) and f"`{name}" in api)
    ] == []
    for config in ntklab.SweepConfig(), ntklab.CurveConfig():
        keys = config.key_names()
        assert [key for key in keys if f"`{key}`" not in configs] == []


def test_the_table_of_variables_is_the_declared_one():
    page = (ROOT / "docs" / "run-format.md").read_text("utf-8")
    for name, variable in (OF_SWEEPS | OF_CURVES).items():
        assert f"| `{name}` | {', '.join(variable.dims)} | {variable.meaning} |" in page


@pytest.mark.usefixtures("undrawn")
def test_the_manual_gets_from_a_model_to_its_verdict(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "residual.py").write_text(MODELS["residual"])
    sweep, verify = map(shlex.split, re.findall(r"^\$ ntklab (.* runs/mine)$", ON_MODELS, re.M))
    assert cli(*sweep)[0] == 0 and cli(*verify)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_each_model_of_the_manual_trains(name):
    exec(MODELS[name], names := {"__name__": __name__})
    if (trained := names.get("trained")) is None:
        task = ntklab.load_task(ntklab.Data())
        trained = ntklab.train(ntklab.Model(names["build"]), task, 16, ntklab.Training(steps=20))
    assert trained.history.train_loss[-1] < trained.history.train_loss[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "transformer"])
def test_each_example_learns_and_gets_a_verdict(name, tmp_path):
    subprocess.run([sys.executable, ROOT / "examples" / f"{name}.py"], cwd=tmp_path, check=True)
    run = ntklab.open_run(folder := tmp_path / "runs" / name)
    assert run.test_accuracy.isel(step=-1, width=-1).min() > 0.8
    assert ntklab.verify(run).verdict != "inconclusive" and (folder / "report.html").exists()


def test_the_studies_hold_valid_configs():
    for name in "width_sweep", "verify_lazy_training", "learning_curve":
        config = runpy.run_path(str(ROOT / "scripts" / f"{name}.py"))["config"]
        assert isinstance(config, ntklab.SweepConfig | ntklab.CurveConfig)
    assert max(ntklab.SweepConfig.from_toml(ROOT / "scripts" / "gpu_sweep.toml").widths) == 32768
