"""Users' code: a model, an optimizer, a schedule, a loss or a probe.

It is named by a reference, `file.py:name` or `package.module:name`, or given from Python as the
object itself. Naming it runs nothing. A `Loader` turns it into `Code`, for one call of ntklab.
"""

import inspect
import pickle
import reprlib
import uuid
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

from ntklab._util import tensors, user_files
from ntklab._util.checks import Refusal

FROM_PYTHON = "<python>"  # stands in a stored reference where the file would
FOR_TORCH = (
    "A model is a function build(width, outputs) that returns a module, or with given weights "
    "ntklab.Pretrained(*ntklab.from_torch(module, x)). A loss or an optimizer is written in JAX, "
    'or is named, as "cross_entropy" and "adamw" are'
)
USERS_CODE = "This was raised in your own code, or in what it called."
# `Code.made` by token, in a worker process. A worker unpickles a new `Code` with each group of
# networks to train, and this lets the copies share one cache. The worker ends with its run.
_MADE_IN_WORKER: dict[uuid.UUID, dict[Any, Any]] = {}


def check(key: str, value: Any, built_in: Collection[str]) -> Any:
    """Return `value`, if it is a built-in name, a reference, or a function."""
    if tensors.is_module(value) or str(getattr(value, "__module__", "")).startswith("torch."):
        raise Refusal(f"{key} cannot be this object of PyTorch. {FOR_TORCH}")
    if isinstance(value, str):
        place, _, name = value.rpartition(":")
        if value in built_in or (place and name.isidentifier()):
            return value
    elif isinstance(value, Code) or callable(value) or callable(getattr(value, "update", None)):
        return value
    raise Refusal(
        f"{key} must be one of {', '.join(built_in)}, or name your own as file.py:name or "
        f"package.module:name, not {reprlib.repr(value)}"
    )


def is_code(value: Any) -> bool:
    """Whether a value that `check` accepted is the user's code, and not a built-in name."""
    return not isinstance(value, str) or ":" in value


def name_of(code: Any) -> str:
    """The text that stands for a value that `check` accepted, in a stored config."""
    if isinstance(code, str):
        return code
    if isinstance(code, Code):
        return code.name
    name = getattr(getattr(code, "func", code), "__name__", type(code).__name__)
    return f"{FROM_PYTHON}:{name.strip('<>')}"


def short_name(code: Any) -> str:
    """`name_of`, without the folders of a file."""
    return PurePath(name_of(code)).name


@contextmanager
def users_code() -> Iterator[None]:
    """Mark an error as the user's, so that the command line shows it whole whatever its class."""
    try:
        yield
    except Exception as error:
        if USERS_CODE not in getattr(error, "__notes__", ()):
            error.add_note(USERS_CODE)
        raise


@dataclass(eq=False)
class Code:
    """One of the user's functions, for the length of one call of ntklab.

    No two are equal, except for the copies that worker processes get. Networks and compiled
    programs are cached on their `Code`, and freed with it. So a later call never reuses an earlier
    trace, which could be out of date: a function's globals, closure and files can all change.

    Attributes:
        name: The reference, or `<python>:name`.
        loader: What loads a reference. Each worker loads it again.
        given: The object, if it came from Python.
        made: What has been built from it, such as the network at each width.
    """

    name: str
    loader: "Loader" = field(repr=False)
    given: Any = field(default=None, repr=False)
    token: uuid.UUID = field(default_factory=uuid.uuid4, repr=False)
    made: dict[Any, Any] = field(default_factory=dict, repr=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and other.token == self.token

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a function from Python by value, and not by its name.

        A worker that imported the function's module would miss what this process has since done
        to that module's globals.
        """
        import cloudpickle

        module = inspect.getmodule(getattr(self.given, "func", self.given))
        is_own = module and user_files.is_users_module(module)
        if is_own:
            cloudpickle.register_pickle_by_value(module)
        try:
            return vars(self) | {"given": cloudpickle.dumps(self.given), "made": None}
        finally:
            if is_own:
                cloudpickle.unregister_pickle_by_value(module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        made = _MADE_IN_WORKER.setdefault(state["token"], {})
        vars(self).update(state, given=pickle.loads(state["given"]), made=made)

    def __hash__(self) -> int:
        return hash(self.token)

    @property
    def is_from_python(self) -> bool:
        return self.given is not None

    @property
    def value(self) -> Any:
        """The function itself, or the optax transformation."""
        if self.is_from_python:
            return self.given
        place, _, name = self.name.rpartition(":")
        module = self.loader.module(place)
        if not hasattr(module, name):
            defined = [key for key, value in vars(module).items() if _is_from(value, module)]
            others = ", ".join(defined) or "nothing"
            raise Refusal(f"{place} has nothing named {name}; it defines {others}")
        return getattr(module, name)

    @property
    def file_hashes(self) -> dict[str, str]:
        """The hash of a reference's file, under "", and of each of the user's modules that it
        imports, under the module's name."""
        files = self.loader.files[self.name.rpartition(":")[0]]
        return {name: self.loader.hashes[path] for name, path in files.items()}


def _is_from(value: Any, module: ModuleType) -> bool:
    return isinstance(value, FunctionType | type) and value.__module__ == module.__name__


class Loader:
    """Loads the user's code for one call of ntklab. Each file is run once, and afresh.

    Attributes:
        files: For each file or module that a reference names: its own path under "", and those of
            the user's modules that it imports.
        hashes: The hash of each of those files, when it was loaded.
    """

    def __init__(self) -> None:
        self.token = uuid.uuid4()
        self.codes = weakref.WeakValueDictionary[Any, Code]()  # a loss must not keep a model alive
        self.files: dict[str, dict[str, Path]] = {}
        self.hashes: dict[Path, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"codes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, codes=weakref.WeakValueDictionary())

    def load(self, value: Any) -> Any:
        """The `Code` of a reference or a function. A built-in name comes back as it is."""
        if isinstance(value, Code) or not is_code(value):
            return value
        key = value if isinstance(value, str) else id(value)
        if (code := self.codes.get(key)) is None:
            code = Code(name_of(value), self, None if isinstance(value, str) else value)
            if not (callable(code.value) or hasattr(code.value, "update")):
                raise Refusal(f"{code.name} must be a function, or an optax transformation")
            self.codes[key] = code
        return code

    def module(self, place: str) -> ModuleType:
        """The module of a file or of an importable name."""
        if place == FROM_PYTHON:
            raise Refusal(
                "this run's code was given from Python, and a run stores only its name; pass it "
                "again from Python, or put it in a file and use file.py:name in a new run"
            )
        path = self.files[place][""] if place in self.files else user_files.file_of(place)
        with users_code():
            module = user_files.imported(place, path, self.token)
        if place not in self.files:
            others = {name: file for each in self.files.values() for name, file in each.items()}
            self.files[place] = {"": path} | user_files.imports_of(module, others)
            self.hashes |= {file: user_files.digest(file) for file in self.files[place].values()}
        return module

    def check_unchanged(self) -> None:
        """Refuse files that were edited after they were loaded. A worker reads them again."""
        for path, before in self.hashes.items():
            if not path.is_file() or user_files.digest(path) != before:
                raise Refusal(f"the code of {path} has changed since this run began; restore it")
