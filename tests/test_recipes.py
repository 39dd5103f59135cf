"""The recipes in docs/development.md work."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import NTKLAB, TESTS

ROOT = TESTS.parent
RECIPE = (
    r"```python\n# (\S+)\.py\n(.*?)```\n\n"
    r"Import `(\w+)` in `(\S+)`, and add `(.*?)` at the (top|end) of `(\w+)`"
)


@pytest.fixture
def extended(tmp_path):
    """Run a command with a copy of ntklab, to which each recipe has added its file and its row."""
    shutil.copytree(ROOT / "ntklab", tmp_path / "ntklab")
    recipes = re.findall(RECIPE, (ROOT / "docs" / "development.md").read_text("utf-8"), re.S)
    assert len(recipes) == 4
    for module, code, name, old_file, row, place, table in recipes:
        (tmp_path / f"{module}.py").write_text(code, "utf-8")
        imported = f"from {module.replace('/', '.')} import {name}\n"
        rows = rf"    {row}\n\2" if place == "top" else rf"\2    {row}\n"
        text, count = re.subn(
            rf"(?ms)(^{table}\b[^\n]*\n)(.*?)(^[)}}]$)",
            rf"{imported}\1{rows}\3",
            (tmp_path / old_file).read_text("utf-8"),
        )
        assert count == 1
        (tmp_path / old_file).write_text(text, "utf-8")

    def run(line):
        command = [*NTKLAB, *line.split(), "--dpi", "20", "--out", "run"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
        return tmp_path / "run"

    return run


def test_a_new_family_forecast_and_loss_can_be_swept(extended):
    folder = extended(
        "sweep --model.source gated --model.options.gain 2 --widths 256 --seeds 1 --data.dim 8 "
        "--training.steps 40 --training.checkpoints 2 "
        "--training.learning_rate 0.05 --training.weight_decay 0.01 "  # the new forecast takes it
        "--grid training.loss=squared,huber"
    )
    run = xr.load_dataset(folder / "results.nc").squeeze()
    squared, huber = run.sel(loss="squared"), run.sel(loss="huber")
    assert list(run.layer) == ["u", "w", "v"]  # the readout is last
    for each in squared, huber:
        assert each.train_loss[-1] < each.train_loss[0] / 2
        np.testing.assert_allclose(each.linear_train_loss, each.train_loss, rtol=0.25)
    assert huber.train_loss[0] < squared.train_loss[0] / 2  # as √(1 + r²) - 1 < r² / 2
    np.testing.assert_allclose(run.theory_test_error, run.test_error, rtol=0.3)


@pytest.mark.slow
def test_a_new_route_gives_predictions(extended):
    folder = extended(
        "predict --model.parameterization mup --widths 8192 --data.dim 8 --data.train 64 "
        "--training.steps 2 --training.checkpoints 2"
    )
    found = pd.read_csv(folder / "prediction.csv")
    assert set(found.route) == {"plateau"} and found.test_error.notna().all()
