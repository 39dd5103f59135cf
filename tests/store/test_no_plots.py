"""Storing a run's numbers alone."""

from dataclasses import replace

import pytest

import ntklab

CONFIG = ntklab.SweepConfig(widths=(8,), seeds=1, training={"steps": 3, "compare": False})


def names(folder):
    return {path.name for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def test_the_numbers_are_stored_and_plots_of_older_numbers_go(tmp_path):
    numbers = {"run.json", "common.npz", "results.nc", "summary.csv"}
    ntklab.sweep(CONFIG, tmp_path, plots=False)
    assert names(tmp_path) == numbers
    drawn = {path.name for path in ntklab.plot_run(tmp_path, "svg")}
    (tmp_path / "mine.png").write_bytes(b"the user's own")
    ntklab.sweep(CONFIG, tmp_path, plots=False)
    assert names(tmp_path) == numbers | drawn | {"mine.png"} and drawn
    assert ntklab.sweep(replace(CONFIG, seeds=2), tmp_path, plots=False).sizes["seed"] == 2
    assert names(tmp_path) == numbers | {"mine.png"}


@pytest.mark.parametrize(
    "line",
    ["sweep --widths 8 --seeds 1 --training.steps 3", "curve --samples 4 --trials 2 --widths"],
)
def test_a_command_prints_its_table_and_says_how_to_draw(cli, tmp_path, line):
    code, said, _ = cli(*line.split(), "--no-plots", "--out", tmp_path)
    assert code == 0 and "error" in said and f"ntklab plot {tmp_path}" in said
    assert not [name for name in names(tmp_path) if name.endswith((".png", ".html"))]
