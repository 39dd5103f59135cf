"""The quick tests, beside the oldest libraries that ntklab supports."""

import subprocess
import venv

import pytest
from helpers import TESTS

OLDEST = TESTS.parent / ".ci" / "oldest.txt"


@pytest.mark.slow
def test_pip_leaves_the_oldest_libraries_and_the_quick_tests_pass(tmp_path, monkeypatch):
    def python(*arguments):
        command = [tmp_path / "bin" / "python", "-m", *arguments]
        done = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
        return done.stdout

    venv.create(tmp_path, with_pip=True)
    python("pip", "install", "-r", OLDEST)
    python("pip", "install", "-e", ".")
    pins = {line for line in OLDEST.read_text("utf-8").splitlines() if not line.startswith("#")}
    assert pins <= set(python("pip", "freeze").split())
    python("pip", "install", "-e", ".[dev]", "-c", OLDEST)  # the newest Flax needs a newer JAX
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    assert " passed" in python("pytest", "-q", "--basetemp", tmp_path / "tests")
