"""Load the parts of neural-tangents that work on current JAX.

The package is no longer maintained, and its `__init__` imports JAX internals that are gone. Its
`stax` and `predict` modules need only two names that JAX has since moved. They are loaded here
without running `__init__`, and `jax` and `sys.modules` are then put back as they were.
"""

import importlib
import importlib.util
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType

import jax

PACKAGE = "neural_tangents"


_GLOBALS_LOCK = threading.RLock()


@contextmanager
def quietly() -> Iterator[None]:
    """Hide all warnings. This takes a lock, since their filters and `sys.modules` are global."""
    with _GLOBALS_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _withdraw() -> dict[str, ModuleType]:
    """Take the package's modules out of `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == PACKAGE]
    return {name: sys.modules.pop(name) for name in names}


def load(submodule: str) -> ModuleType:
    """Return `neural_tangents.stax` or `neural_tangents.predict`.

    Each is imported by itself, so the two do not share their classes.
    """
    with quietly():
        return _load(submodule)


@cache
def _load(submodule: str) -> ModuleType:
    with ExitStack() as undo:
        # On exit, in reverse order: take out our copies of the modules, and put back the user's.
        already_imported = _withdraw()
        undo.callback(sys.modules.update, already_imported)
        undo.callback(_withdraw)
        moved = [(jax, "ShapedArray", jax.core.ShapedArray), (jax.random, "KeyArray", jax.Array)]
        for module, name, value in moved:
            if name not in vars(module):
                setattr(module, name, value)
                undo.callback(delattr, module, name)
        spec = importlib.util.find_spec(PACKAGE)
        if spec is None:
            raise ModuleNotFoundError("install it with: pip install neural-tangents==0.5.0")
        sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
        return importlib.import_module(f"{PACKAGE}.{submodule}")
