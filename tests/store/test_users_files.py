"""A user's files are not replaced, their paths not given away, and a stranger's code is not run."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import RESIDUAL, TESTS, normal

import ntklab
from ntklab.lecture.catalogue import FIGURES

TINY = "--widths", 8, "--seeds", 1, "--training.steps", 3, "--training.batch-size", 2
FIGURE = "parameters_and_data"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def gallery(tmp_path):
    """A copy of one figure of the gallery."""
    for name in "figures.json", f"{FIGURE}.csv", f"{FIGURE}.png":
        shutil.copy(TESTS.parent / "figures" / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", [f"{FIGURE}.png", f"{FIGURE}.csv", "prediction.csv"])
def test_a_users_own_file_is_not_replaced(cli, tmp_path, name):
    (tmp_path / name).write_text("mine")
    command = ("figures", FIGURE) if FIGURE in name else ("predict", "--widths", 8)
    code, _, errors = cli(*command, "--out", tmp_path)
    assert code == 2 and name in errors and "--overwrite" in errors
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_an_edited_figure_is_replaced_only_when_the_user_says_so(cli, gallery):
    assert cli("figures", FIGURE, "--out", gallery)[0] == 0
    (picture := gallery / f"{FIGURE}.png").write_text("retouched")
    code, _, errors = cli("figures", FIGURE, "--out", gallery)
    assert code == 2 and "was edited" in errors and picture.read_text() == "retouched"
    assert cli("figures", FIGURE, "--out", gallery, "--overwrite")[0] == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_a_rough_figure_does_not_replace_a_full_one(cli, gallery):
    before = contents(gallery)
    code, _, errors = cli("figures", FIGURE, "--quick", "--out", gallery)
    assert code == 2 and "the full version" in errors and contents(gallery) == before


@pytest.mark.parametrize("flags", [(), ("--redraw",)])
def test_a_table_that_was_cut_is_not_drawn(cli, gallery, flags):
    table = gallery / f"{FIGURE}.csv"
    table.write_text("".join(table.read_text().splitlines(True)[:3]))
    code, _, errors = cli("figures", FIGURE, *flags, "--out", gallery)
    assert code == 2 and "differs from its hash" in errors


def test_an_error_in_a_figure_keeps_its_traceback(cli, tmp_path, monkeypatch):
    def broken(figure):
        return 1 / 0

    monkeypatch.setattr(FIGURES[FIGURE], "compute", broken)
    code, _, errors = cli("figures", FIGURE, "--out", tmp_path)
    assert code == 3 and "in broken" in errors and "return 1 / 0" in errors


@pytest.mark.usefixtures("undrawn")
def test_an_edited_table_in_a_run_is_kept(compute, tmp_path):
    config = ntklab.SweepConfig(widths=(8,), seeds=1, training={"steps": 3, "batch_size": 2})
    compute(config, tmp_path)
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.warns(ntklab.NTKLabWarning, match="was edited"):
        compute(config, tmp_path)
    assert (tmp_path / "kept/summary-1.csv").read_text() == "mine"
    assert pd.read_csv(tmp_path / "summary.csv").width.tolist() == [8]


@pytest.mark.usefixtures("undrawn")
def test_a_run_holds_no_home_path_and_moves_with_its_files(cli, tmp_path, monkeypatch):
    home = tmp_path / "home-of-someone"
    (home / "project").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(home))
    np.savetxt(home / "project/d.csv", normal(30, 3), delimiter=",")
    (home / "project/net.py").write_text(RESIDUAL)
    model = "--model.source", f"{home}/project/net.py:build"
    given = "--data.source", home / "project/d.csv", *model, *TINY
    assert cli("sweep", *given, "--out", home / "runs/a")[0] == 0
    report = ntklab.write_report(home / "runs/a").read_text("utf-8")
    assert "d.csv" in report and "project/" not in report
    assert [p for p, data in contents(home / "runs").items() if home.name.encode() in data] == []
    moved = home.rename(tmp_path / "elsewhere")
    model = "--model.source", f"{moved}/project/net.py:build"
    assert "1 of 2 cells" in cli("sweep", *model, "--seeds", 2, "--out", moved / "runs/a")[1]


@pytest.mark.usefixtures("undrawn")
def test_only_code_that_the_command_names_is_run(cli, tmp_path):
    source, mark, out = tmp_path / "net.py", tmp_path / "was-run", tmp_path / "run"
    source.write_text(RESIDUAL + f"\nopen({str(mark)!r}, 'w').close()\n")
    assert cli("sweep", "--model.source", f"{source}:build", *TINY, "--out", out)[0] == 0
    mark.unlink()
    for command in ["sweep"], ["sweep", "--dry-run"], ["predict"]:
        code, _, errors = cli(*command, "--out", out)
        assert code == 2 and f"--model.source {source}:build" in errors
    assert cli("verify", out)[0] == 1 and cli("plot", out)[0] == 0 and not mark.exists()
    assert cli("sweep", "--model.source", f"{source}:build", "--out", out)[0] == 0
