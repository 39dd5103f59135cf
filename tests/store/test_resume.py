import errno
import json
import shutil
import signal
import subprocess
import time
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from helpers import NTKLAB, TESTS, assert_same_results, normal, notes_on, stamps, wait_for

import ntklab
from ntklab import Data, SweepConfig, Training

SMALL = SweepConfig(widths=(8, 16), seeds=2, training=Training(steps=20))
FLAGS = "sweep --widths 8 16 --seeds 2 --training.steps 20 --out".split()  # noqa: SIM905
MANY = [*FLAGS[:5], "40", *FLAGS[6:]]


def test_only_missing_cells_are_computed_and_none_are_lost(compute, tmp_path):
    out = tmp_path / "grown"
    compute(replace(SMALL, widths=(16,), seeds=1), out)
    before = stamps(out)
    grown = compute(replace(SMALL, widths=(8,)), out)
    assert before.items() < stamps(out).items()
    assert_same_results(grown, compute(SMALL))
    assert_same_results(grown, xr.load_dataset(out / "results.nc"))


@pytest.mark.slow
def test_added_cells_leave_no_picture_or_report_out_of_date(cli, tmp_path):
    run = shutil.copytree(TESTS / "reference" / "grid-v2", tmp_path / "run")
    pdf = ntklab.plot_run(run, "pdf")[0]
    before, report = pdf.read_bytes(), run / "report.html"
    report.write_text("Verdict: lazy")
    assert cli("sweep", "--out", run, "--seeds", 3)[0] == 0
    assert not report.exists() and pdf.read_bytes() != before
    assert (run / "kept" / "report-1.html").read_text() == "Verdict: lazy"


def test_no_command_is_offered_for_a_run_of_python_objects(tmp_path):
    def own_loss(outputs, labels):
        return ((outputs - labels) ** 2).sum(axis=1)

    training = {"steps": 2, "loss": own_loss, "compare": False}
    config = ntklab.SweepConfig(widths=(8,), seeds=1, training=training)
    ntklab.sweep(config, tmp_path, plots=False)
    with pytest.raises(ntklab.Refusal, match=r"momentum was 0.* go on with the earlier config$"):
        ntklab.sweep(config.with_values({"training": {"momentum": 0.5}}), tmp_path)


@pytest.mark.slow
def test_survives_sigkill_at_several_moments(compute, tmp_path):
    out = tmp_path / "killed"
    moments = [(out / "run.json").exists, *(lambda n=n: len(stamps(out)) >= n for n in (1, 25, 80))]
    for moment in moments:
        with subprocess.Popen([*NTKLAB, *MANY, out], stdout=subprocess.DEVNULL) as process:
            wait_for(moment, process)
            process.kill()
    assert subprocess.run([*NTKLAB, *MANY, out]).returncode == 0
    assert_same_results(ntklab.open_run(out), compute(replace(SMALL, seeds=40)))


@pytest.mark.slow
def test_two_processes_share_a_folder(compute, tmp_path):
    both = [subprocess.Popen([*NTKLAB, *FLAGS, tmp_path / "shared"]) for _ in range(2)]
    assert [process.wait() for process in both] == [0, 0]
    assert_same_results(ntklab.open_run(tmp_path / "shared"), compute(SMALL))


def test_ctrl_c_says_how_to_go_on(tmp_path):
    command = [
        *NTKLAB,
        "sweep",
        "--widths",
        "512",
        "--training.steps",
        "5000000",
        "--out",
        tmp_path,
    ]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # an ignored one is inherited
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        wait_for((tmp_path / "common.npz").exists, process)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert (
        process.returncode == 130 and "same command again" in errors and "Traceback" not in errors
    )


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
@pytest.mark.usefixtures("undrawn")
def test_a_damaged_cell_is_named_and_computed_again(compute, cli, tmp_path, damage):
    out = tmp_path / "run"
    whole, cell = compute(SMALL, out), out / "cells" / "width=8,seed=1.npz"
    content = bytearray(cell.read_bytes())
    content[content.index(whole.test_error.values[0, 1].tobytes()) + 9] ^= 1
    cell.write_bytes({"cut": content[:999], "flipped": content, "empty": b""}[damage])
    with pytest.warns(ntklab.NTKLabWarning, match="1 of 4 cells.*width=8,seed=1"):
        partial = ntklab.open_run(out)
    assert partial.test_error.isnull().all("step").equals(~partial.finished)
    assert "incomplete" in ntklab.verify(out).reasons[0]
    assert "computed again: width=8,seed=1" in cli(*FLAGS, out)[1]
    assert_same_results(ntklab.open_run(out), whole)


def test_a_different_config_or_data_is_refused(compute, tmp_path):
    out, file = tmp_path / "run", tmp_path / "data.npz"
    np.savez(file, x=normal(20, 3), y=normal(20))
    small = replace(SMALL, widths=(8,), training=Training(steps=20, batch_size=4))
    config = replace(small, data=Data(file))
    first = compute(config, out)
    assert_same_results(first, compute(small, data=(normal(20, 3), normal(20))))
    with pytest.raises(ValueError, match=r"training\.steps was 20 and is now 21"):
        compute(replace(config, training=Training(steps=21, batch_size=4)), out)
    with pytest.raises(ValueError, match="it is a width sweep"):
        compute(ntklab.CurveConfig(), out)
    np.savez(file, x=normal(20, 3), y=normal(20, seed=1))
    with pytest.raises(ValueError, match="data has changed"):
        compute(config, out)
    assert_same_results(ntklab.open_run(out), first)


@pytest.mark.parametrize("name", ["thesis.tex", "run.json"])
def test_other_files_are_never_touched(cli, tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert cli(*FLAGS, tmp_path)[0] == 2
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_full_disk_leaves_finished_cells_whole(compute, cli, tmp_path, monkeypatch):
    out, write_array = tmp_path / "run", np.lib.format.write_array
    before = compute(replace(SMALL, seeds=1), out)

    def fill_up(file, array, **options):
        write_array(file, array, **options)
        if any(out.glob("cells/.partial-*")):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", fill_up)
    code, _, errors = cli(*FLAGS, out)
    assert code == 3 and "disk is full" in errors
    with pytest.warns(ntklab.NTKLabWarning, match="2 of 4"):
        assert_same_results(ntklab.open_run(out).sel(seed=[0]), before)


@pytest.mark.parametrize("name", ["run-v1", "curve-v1", "grid-v2", "leak-v2", "curve-v3", "run-v3"])
@pytest.mark.filterwarnings("ignore:This run was stored with a leak")
def test_each_format_opens_whole(cli, tmp_path, name):
    stored = shutil.copytree(TESTS / "reference" / name, tmp_path / name)
    xr.testing.assert_equal(ntklab.open_run(stored), xr.load_dataset(stored / "results.nc"))
    assert cli("plot", stored, "--dpi", 30)[0] == 0


@pytest.mark.parametrize(
    ("name", "command", "more"), [("run-v1", "sweep", "--seeds"), ("curve-v1", "curve", "--trials")]
)
def test_format_1_takes_no_new_cells_and_loses_nothing(cli, tmp_path, name, command, more):
    stored = shutil.copytree(TESTS / "reference" / name, tmp_path / "run")
    before = stamps(stored), (stored / "run.json").read_text()
    code, _, errors = cli(command, "--out", stored, more, 3)
    assert code == 2 and "takes no new cells" in errors and "another folder" in errors
    assert (stamps(stored), (stored / "run.json").read_text()) == before


def test_format_1_with_the_wrong_rates_says_so(tmp_path):
    stored = shutil.copytree(TESTS / "reference" / "run-v1", tmp_path / "run")
    text = (stored / "run.json").read_text().replace('"ntk"', '"mup"').replace('"sgd"', '"adam"')
    (stored / "run.json").write_text(text)
    assert "rates that are wrong" in ntklab.verify(stored).reasons[-1]


def test_a_run_with_a_leak_says_so_and_takes_no_new_cells(cli, tmp_path):
    stored = shutil.copytree(TESTS / "reference" / "leak-v2", tmp_path / "run")
    with pytest.warns(ntklab.NTKLabWarning, match="test rows helped to standardize"):
        assert "leak" in ntklab.open_run(stored).attrs["leak"]
    before = stamps(stored)
    code, _, errors = cli("curve", "--out", stored, "--trials", 3)
    assert code == 2 and "takes no new cells" in errors and stamps(stored) == before


@pytest.mark.usefixtures("undrawn")
@pytest.mark.filterwarnings("ignore::ntklab.NTKLabWarning")
def test_a_grid_of_format_2_resumes_with_the_same_numbers(cli, tmp_path):
    stored = shutil.copytree(TESTS / "reference" / "grid-v2", tmp_path / "run")
    before = ntklab.open_run(stored)
    (stored / "cells" / "activation=erf,relative_rate=0.5,width=8,seed=1.npz").unlink()
    assert cli("sweep", "--out", stored)[0] == 0
    xr.testing.assert_allclose(ntklab.open_run(stored)[list(before)], before, rtol=1e-3, atol=1e-5)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 4}))
    with pytest.raises(ValueError, match=r"newer.*upgrade ntklab"):
        ntklab.open_run(tmp_path)


def test_a_cell_of_another_run_does_not_count(compute, tmp_path):
    ours = compute(SMALL, tmp_path / "ours")
    compute(replace(SMALL, base_seed=1), tmp_path / "theirs")
    shutil.copy(tmp_path / "theirs/cells/width=8,seed=0.npz", tmp_path / "ours/cells")
    assert_same_results(compute(SMALL, tmp_path / "ours"), ours)


def test_a_run_that_stored_nothing_can_be_corrected(compute, tmp_path):
    with pytest.raises(ValueError, match="use erf"):
        compute(replace(SMALL, model=ntklab.MLP(activation="tanh", w_std=7.0)), tmp_path / "run")
    assert compute(SMALL, tmp_path / "run").finished.all()


@pytest.mark.parametrize("name", ["grid-v2", "run-v3", "notes-v3"])
def test_the_notes_on_a_stored_theory_still_show(name):
    stored = TESTS / "reference" / name
    notes = notes_on(ntklab.open_run(stored))
    earlier = json.loads(xr.load_dataset(stored / "results.nc").attrs["theory_notes"])
    about = [text.removeprefix("At ") for text in earlier]
    assert earlier and all(any(note.endswith(text) for note in notes) for text in about)
