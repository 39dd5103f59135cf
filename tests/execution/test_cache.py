"""The compilation cache: where it is, and that it mends itself."""

import os
import subprocess
import sys

import pytest

from ntklab.execution.cache import keep_compiled_programs

COMPILES = """
from ntklab.execution import cache
cache.keep_compiled_programs()
cache.mend_cache_on_errors()
import jax, numpy as np
assert jax.config.jax_persistent_cache_enable_xla_caches == "none"
assert jax.jit(lambda x: x + {})(np.float32(0)).item() > 0
"""


@pytest.mark.parametrize("cut", ["cache", "atime"])
def test_an_entry_that_a_kill_cut_short_is_replaced(tmp_path, cut):
    """JAX writes a program, and then the time of its last use, without which it adds no other."""

    def compile_adding(number):
        command = [sys.executable, "-c", COMPILES.format(number)]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        done = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
        assert "compilation cache" not in done.stderr
        return list(tmp_path.glob("ntklab/programs/*lambda*-cache"))

    (entry,) = compile_adding(1)
    if cut == "cache":
        entry.write_bytes(entry.read_bytes()[:100])
        assert compile_adding(1) == [entry] and entry.stat().st_size > 100
    else:
        next(entry.parent.glob("*-atime")).unlink()
        assert compile_adding(2) == [] and len(compile_adding(2)) == 1


def test_the_cache_is_private_can_be_turned_off_and_yields_to_the_user(tmp_path, monkeypatch):
    def folder_with(**variables):
        monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)} | variables)
        keep_compiled_programs()
        return os.environ.get("JAX_COMPILATION_CACHE_DIR")

    own = tmp_path / "ntklab" / "programs"
    assert folder_with() == str(own) and int(os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"]) > 0
    assert folder_with(JAX_COMPILATION_CACHE_MAX_SIZE="250") == str(own)
    assert os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] == "250"
    assert folder_with(JAX_ENABLE_COMPILATION_CACHE="false") is None
    assert folder_with(JAX_COMPILATION_CACHE_DIR="mine") == "mine"
    own.chmod(0o777)
    (tmp_path / "file").touch()
    assert folder_with() is None and folder_with(XDG_CACHE_HOME=str(tmp_path / "file")) is None
