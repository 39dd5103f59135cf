"""A second run into a folder, on a full disk or killed: its outputs are all old, or all new."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import TESTS, normal

import ntklab
from ntklab.store import outputs
from ntklab.store.csv_files import read_table, write_table
from ntklab.store.folder import RunFolder

MINE = {"layers.py": b"mine", "progress.log": b"mine too", "report.tex": b"and this"}
TINY = "--widths 8 16 32 --training.steps 2 --training.batch-size 2 --training.no-compare"
MUP = f"{TINY} --model.parameterization mup"
MODEL = f"--model.source {TESTS.parent}/examples/depth.py:build --widths 8 32"
# The command that fills the folder, and the one that replaces its outputs.
COMMANDS = {
    "kernel": ("kernel {data}/one.npz --format svg", "kernel {data}/two.npz"),
    "figures": ("figures u_curve --quick", "figures u_curve --quick --set examples=9"),
    "sweep": (f"sweep {TINY} --seeds 1", "sweep --seeds 2"),
    "curve": ("curve --widths --samples 4 --trials 2", "curve --widths --samples 4 8"),
    "predict": (f"predict {TINY} --widths 8", f"predict {TINY} --widths 16"),
    "coordinates": (f"coordinates {MODEL}", f"coordinates {MODEL} --training.optimizer adam"),
}
STORED = {
    "plot": ("plot", "plot --style dark"),
    "verify": ("verify", "verify --style dark"),
    "extrapolate": ("extrapolate --widths 64", "extrapolate --widths 128"),
}


def visible(folder):
    """The outputs and the user's files. A run's record grows cell by cell, and is tested apart."""
    paths = (p for p in folder.glob("[!.]*") if p.name not in ("run.json", "common.npz"))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def watch_of(seed):
    watch = ntklab.Watch(lambda w, x: jnp.tanh(x @ w), normal(3, 1), normal(4, 3))
    watch(normal(3, 1, seed=seed + 1), 1)
    return watch


@pytest.fixture
def two_runs(request, cli, tmp_path):
    """A function that makes the first outputs in a folder, and one that replaces them."""
    np.savez(tmp_path / "one.npz", x=normal(12, 4), y=normal(12, seed=1))
    np.savez(tmp_path / "two.npz", x=normal(12, 5, seed=2))
    if (name := request.param) == "watch":
        return watch_of(0).save, watch_of(1).save

    def run(line, folder):
        place = [folder] if name in STORED else ["--out", folder]
        words = line.format(data=tmp_path).split()
        code, _, errors = (
            cli(words[0], *place, *words[1:]) if name in STORED else cli(*words, *place)
        )
        if code > 1:
            raise OSError(errors)

    def first(folder):
        if name in STORED:
            cli("sweep", *MUP.split(), "--seeds", 3, "--out", folder)
        run(lines[0], folder)

    lines = (COMMANDS | STORED)[name]
    return first, lambda folder: run(lines[1], folder)


class Interference:
    """While it is `armed`, copy the folder before each file in it is opened, renamed or removed.

    Each copy is what a kill at that moment would leave. Or, at one such moment, fill the disk.
    """

    armed = None

    @classmethod
    def hook(cls, event, arguments):
        watched = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")
        if not ((self := cls.armed) and event in watched and str(self.folder) in str(arguments[0])):
            return
        if event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
            cls.armed = None
            self.act(event)
            cls.armed = self

    def __init__(self, folder, full_from=None):
        self.folder, self.full_from, self.copies, self.count = folder, full_from, [], 0

    def act(self, event):
        self.count += 1
        if self.full_from is None:
            self.copies.append(shutil.copytree(self.folder, f"{self.folder}-{self.count}"))
        elif self.count >= self.full_from and event in ("open", "os.mkdir"):
            Interference.armed = self
            raise OSError(errno.ENOSPC, "No space left on device")

    def __enter__(self):
        Interference.armed = self
        return self

    def __exit__(self, *_):
        Interference.armed = None


sys.addaudithook(Interference.hook)
EVERY = [
    n if n == "kernel" else pytest.param(n, marks=pytest.mark.slow)
    for n in (*COMMANDS, *STORED, "watch")
]


@pytest.mark.filterwarnings("ignore::ntklab.NTKLabWarning")
@pytest.mark.parametrize("two_runs", EVERY, indirect=True)
def test_the_outputs_are_all_old_or_all_new_at_every_moment(two_runs, tmp_path, monkeypatch):
    (first, second), folder, start = two_runs, tmp_path / "out", tmp_path / "start"
    first(folder)
    for name, contents in MINE.items():
        (folder / name).write_bytes(contents)
    old = visible(shutil.copytree(folder, start))
    with Interference(folder) as kills:
        second(folder)
    new, seen = visible(folder), set()
    assert new != old and MINE.items() <= new.items() and not list(folder.glob(".partial*"))

    with monkeypatch.context() as patch:
        patch.setattr(outputs.psutil, "pid_exists", lambda pid: False)
        for copy in map(Path, kills.copies):
            assert MINE.items() <= visible(copy).items()
            outputs.finish_swaps(copy)  # as any command does that opens the folder
            assert visible(copy) in (old, new) and not [
                *filter(Path.is_dir, copy.glob(".partial*"))
            ]
            seen.add(visible(copy) == new)
            if (copy / "run.json").exists():
                assert RunFolder(copy).assemble()[0].finished.any()
    assert seen == {False, True}

    for moment in np.unique(np.linspace(1, kills.count, 5).astype(int)):
        shutil.rmtree(folder)
        shutil.copytree(start, folder)
        try:
            with Interference(folder, moment):
                second(folder)
        except Exception as error:
            assert "No space left" in str(error) + str(error.__cause__)
            assert visible(folder) == old and not list(folder.glob(".partial*"))
        else:  # `verify` gives its verdict even if it cannot write its report
            assert visible(folder) in (old, new)


def in_a_child(work):
    """Run `work` in a fork, and return how it ended."""
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                work()
            finally:
                os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("when", ["while writing", "while swapping", "with files cut short"])
def test_a_real_kill_and_a_real_limit(tmp_path, when):
    def write(text):
        with outputs.replacing(tmp_path, ["c"]) as new:
            for name in "ab" if text == "new" else "abc":
                (new.path / name).write_text(text * 1000)
                if (when, text) == ("while writing", "new"):
                    os.kill(os.getpid(), signal.SIGKILL)

    def second():
        def kill_before_b(event, arguments):
            if event == "os.rename" and Path(arguments[1]) == tmp_path / "b":
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(kill_before_b)
        if when == "with files cut short":
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        write("new")

    write("old")
    assert in_a_child(second) == (0 if when == "with files cut short" else -signal.SIGKILL)
    outputs.finish_swaps(tmp_path)
    names, text = ("ab", b"new") if when == "while swapping" else ("abc", b"old")
    assert visible(tmp_path) == dict.fromkeys(names, text * 1000)
    assert [path.name for path in tmp_path.glob(".*")] == [".written"]


@pytest.mark.usefixtures("undrawn")
def test_another_watch_is_kept_whole_and_the_users_files_stay(tmp_path):
    watch_of(0).save(tmp_path)
    earlier = ntklab.open_run(tmp_path)
    for name, contents in MINE.items():
        (tmp_path / name).write_bytes(contents)
    with pytest.warns(ntklab.NTKLabWarning, match="held another watch"):
        watch_of(1).save(tmp_path)
    assert MINE.items() <= visible(tmp_path).items()
    assert ntklab.open_run(tmp_path / "kept/watch-1").identical(earlier)
    assert not ntklab.open_run(tmp_path).equals(earlier)


def test_a_folder_of_figures_from_before_the_ledger_is_recognized(cli, tmp_path):
    for name in "figures.json", "u_curve.csv", "u_curve.png":
        shutil.copy(TESTS.parent / "figures" / name, tmp_path)
    code, output, _ = cli("figures", "u_curve", "--out", tmp_path)
    assert code == 0 and "from its stored numbers" in output
    assert len(json.loads((tmp_path / "figures.json").read_text())) > 20


def test_text_stays_text_in_a_csv_file(tmp_path):
    table = pd.DataFrame({"=name": ["=1+1", "-a", "it's", "'x"], "value": [-1.5, 2, 3, 4]})
    write_table(table, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().splitlines()[:2] == ["'=name,value", "'=1+1,-1.5"]
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.csv"), table)


@pytest.mark.slow
def test_a_grids_value_stays_text_in_a_prediction(cli, tmp_path):
    source = tmp_path / "m.py"
    source.write_text(
        "import ntklab\n"
        "def build(width, outputs, tag):\n"
        "    return ntklab.stax.serial(ntklab.stax.Dense(width), ntklab.stax.Dense(outputs))\n"
    )
    flags = "--model.source", f"{source}:build", "--grid", "model.options.tag==1+1,b"
    code, _, errors = cli(
        "predict", *flags, "--widths", 8, "--training.steps", 2, "--out", tmp_path
    )
    assert code == 0 and set(pd.read_csv(tmp_path / "prediction.csv").tag) == {"'=1+1", "b"}, errors
