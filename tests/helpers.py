"""Small things that tests of several packages need."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import xarray as xr
from beartype import BeartypeConf, beartype

TESTS = Path(__file__).parent
NTKLAB = [sys.executable, "-m", "ntklab"]
typechecked = beartype(conf=BeartypeConf(is_pep484_tower=True))


def notes_on(run):
    """What a run says of its results, as text."""
    from ntklab.report import by_kind

    return [str(note) for note in by_kind.notes_on(run)]


def words_in(figure):
    """All the text of a figure."""
    from matplotlib.text import Text

    return " ".join(text.get_text() for text in figure.findobj(Text)).replace("\n", " ")


def computed(config, out, data=None):
    """Compute a sweep or a curve in the folder `out`, without drawing it."""
    from ntklab.analysis.exports import export, finishing
    from ntklab.execution.progress import Progress
    from ntklab.studies import driver

    with driver.completed(config, out, data, Progress()) as folder:
        run, _ = folder.assemble()
        with finishing(folder.path) as new:
            export(run, new.path)
    return run


def config_from(command, words):
    """The config that these words of a command line stand for."""
    from ntklab.cli import arguments
    from ntklab.cli.main import COMMANDS

    return arguments.parse(COMMANDS[command], words)["config"]


def reference(name):
    return json.loads((TESTS / "reference" / f"{name}.json").read_text())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def jacobian(function, params):
    """Of a function with values (P, C), as an array (P, C, parameters)."""
    leaves = jax.tree.leaves(jax.jit(jax.jacrev(function))(params))
    return np.concatenate([np.reshape(leaf, (*leaf.shape[:2], -1)) for leaf in leaves], axis=2)


def assert_same_results(one, other):
    xr.testing.assert_allclose(one, other, rtol=1e-6, atol=1e-9)


def stamps(folder):
    """When each of a run's cells was written."""
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("cells/*=*")}


def wait_for(condition, process=None):
    deadline = time.monotonic() + 180
    while not condition():
        assert (process is None or process.poll() is None) and time.monotonic() < deadline
        time.sleep(0.002 if process else 0.2)


def stored_step(folder):
    """How far the first cell in progress has been stored."""
    for path in folder.glob("state/*=*"):
        with suppress(OSError), np.load(path) as file:
            return int(file["step"])
    return 0


RESIDUAL = """
import jax
import jax.numpy as jnp

def build(width, outputs, power=0.5):
    def init(key, x):
        a, b, c = jax.random.split(key, 3)
        return {
            "first": jax.random.normal(a, (x[0].size, width)),
            "block": jax.random.normal(b, (width, width)),
            "readout": jax.random.normal(c, (width, outputs)),
        }

    def apply(p, x):
        h = x.reshape(len(x), -1) @ p["first"] / x[0].size ** 0.5
        h = h + jax.nn.relu(h) @ p["block"] / width**0.5
        return jax.nn.relu(h) @ p["readout"] / width**power

    return init, apply
"""
