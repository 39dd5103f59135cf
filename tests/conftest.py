import os
import tempfile

import matplotlib

# The networks here are tiny, so the time goes on compiling. Commands that the tests start inherit
# this, and keep their compiled programs out of the user's own cache.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
CACHE = tempfile.TemporaryDirectory()
os.environ |= {"MPLCONFIGDIR": matplotlib.get_cachedir(), "XDG_CACHE_HOME": CACHE.name}

import jax
import pytest

# Its import resets logging. Within `capsys`, that makes absl close pytest's own standard error.
import submitit  # noqa: F401
from hypothesis import Phase, settings
from jaxtyping import install_import_hook

# The shapes annotated in the numerical core are enforced. Modules that check users' values are
# left out, so that tests see the errors that users see.
install_import_hook(
    [
        *("ntklab.theory.sphere", "ntklab.theory.series", "ntklab.theory.rodrigues"),
        *("ntklab.training.square", "ntklab.theory.power_law", "ntklab.data.sphere_task"),
    ],
    "helpers.typechecked",
)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


@pytest.fixture
def undrawn(monkeypatch):
    """For tests of a command's other work: runs and reports have no pictures."""
    from ntklab.plots import save
    from ntklab.report import page

    monkeypatch.setattr(save, "plots_of", lambda run: {})
    monkeypatch.setattr(page, "plots_of", lambda run: {})
    monkeypatch.setattr(page, "_embedded", lambda figure, pixels: "")
    monkeypatch.setattr(page, "claim_plot", lambda run, claim: None)


@pytest.fixture
def x64():
    from ntklab.autodiff.jax_tools import enable_x64

    with enable_x64(True):
        yield


@pytest.fixture
def cli(capsys):
    """Run a command line in this process. Returns its exit code, output and error output."""
    from ntklab.cli.main import run

    def call(*arguments):
        try:
            code = run([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return call


@pytest.fixture
def compute(tmp_path):
    """Compute a sweep or a curve without drawing it, by default in a new folder."""
    from helpers import computed

    def call(config, out=None, data=None):
        return computed(config, out or tmp_path / f"run{len(list(tmp_path.iterdir()))}", data)

    return call
