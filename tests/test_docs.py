import dataclasses
import re
import runpy

from helpers import TESTS

import ntklab
from ntklab.experiments.config import flatten

ROOT = TESTS.parent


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
        keys = set(flatten(dataclasses.asdict(config))) - {"model.outputs"}
        assert [key for key in keys if f"`{key}`" not in configs] == []


def test_the_studies_hold_valid_configs():
    for name in "width_sweep", "verify_lazy_training", "learning_curve":
        config = runpy.run_path(str(ROOT / "scripts" / f"{name}.py"))["config"]
        assert isinstance(config, ntklab.SweepConfig | ntklab.CurveConfig)
    assert max(ntklab.SweepConfig.from_toml(ROOT / "scripts" / "gpu_sweep.toml").widths) == 32768
