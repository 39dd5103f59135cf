"""The seams of the source, and the recipes for them in docs/development.md."""

import ast
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
import xarray as xr
from helpers import NTKLAB, TESTS

from ntklab.config.kinds import KINDS, RunKind

ROOT = TESTS.parent
SOURCES = {path: path.read_text("utf-8") for path in (ROOT / "ntklab").rglob("*.py")}
RECIPE = r"```python\n# (\S+)\n(.*?)```\n\nAdd `(.*?)` to `(\w+)` in `(\S+)`"


@pytest.fixture
def extended(tmp_path):
    """Run a sweep with a copy of ntklab, to which each recipe has added its file and its row."""
    shutil.copytree(ROOT / "ntklab", tmp_path / "ntklab")
    recipes = re.findall(RECIPE, (ROOT / "docs" / "development.md").read_text("utf-8"), re.S)
    assert len(recipes) == 3
    for new_file, code, row, table, old_file in recipes:
        (tmp_path / new_file).write_text(code, "utf-8")
        before = (tmp_path / old_file).read_text("utf-8")
        after, count = re.subn(rf"(?ms)(^{table} = .*?)(^[)}}]$)", rf"\1    {row}\n\2", before)
        assert count == 1
        (tmp_path / old_file).write_text(after, "utf-8")

    def sweep(flags):
        command = [*NTKLAB, "sweep", *flags.split(), "--dpi", "20", "--out", "run"]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
        return xr.load_dataset(tmp_path / "run" / "results.nc")

    return sweep


def test_a_new_family_forecast_and_loss_can_be_swept(extended):
    run = extended(
        "--model.source gated --model.options.gain 2 --widths 256 --seeds 1 --data.dim 8 "
        "--training.steps 40 --training.checkpoints 2 "
        "--training.learning_rate 0.05 --training.weight_decay 0.01 "  # the new forecast takes it
        "--grid training.loss=squared,huber"
    ).squeeze()
    squared, huber = run.sel(loss="squared"), run.sel(loss="huber")
    assert list(run.layer) == ["u", "w", "v"]  # the readout is last
    for each in squared, huber:
        assert each.train_loss[-1] < each.train_loss[0] / 2
        np.testing.assert_allclose(each.linear_train_loss, each.train_loss, rtol=0.25)
    assert huber.train_loss[0] < squared.train_loss[0] / 2  # as √(1 + r²) - 1 < r² / 2
    np.testing.assert_allclose(run.theory_test_error, run.test_error, rtol=0.3)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_part_of_a_kind_of_run_exists(kind):
    parts = [part for part in RunKind._fields[2:] if isinstance(getattr(kind, part), str)]
    assert parts and all(callable(kind.load(part)) for part in parts)


def test_no_two_classes_have_one_name():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_at_most_three_files_ask_which_family_a_model_is():
    asks = r"(isinstance|checks\.instance)\([^()]*\b(MLP|Model|MLPNetwork|FunctionNetwork)\b"
    assert len([path for path, text in SOURCES.items() if re.search(asks, text)]) <= 3
