import re
import runpy
import shlex

import pytest
from helpers import TESTS

import ntklab
from ntklab.variables import OF_CURVES, OF_SWEEPS

ROOT = TESTS.parent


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
def test_the_tutorial_gets_from_a_model_to_its_verdict(cli, tmp_path, monkeypatch):
    page = (ROOT / "docs" / "models.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    sweep, verify = (shlex.split(line)[1:] for line in re.findall(r"^ntklab .*", page, re.M)[:2])
    assert cli(*sweep)[0] == 0 and cli(*verify)[0] == 0
    task = ntklab.load_task(ntklab.Data())
    for source in "with_flax.py:build", "with_equinox.py:build", "with_stax.py:build":
        loss = ntklab.train(
            ntklab.Model(source), task, 16, ntklab.Training(steps=20)
        ).history.train_loss
        assert loss[-1] < loss[0]


def test_the_studies_hold_valid_configs():
    for name in "width_sweep", "verify_lazy_training", "learning_curve":
        config = runpy.run_path(str(ROOT / "scripts" / f"{name}.py"))["config"]
        assert isinstance(config, ntklab.SweepConfig | ntklab.CurveConfig)
    assert max(ntklab.SweepConfig.from_toml(ROOT / "scripts" / "gpu_sweep.toml").widths) == 32768
