"""Run a user's Python file, and find the other files of theirs that it imports."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from ntklab._util.checks import Refusal

LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[1])


@dataclass
class Imports:
    """What one call of ntklab has added to the import system. The next call takes it out again."""

    call: object = None
    files: dict[Path, ModuleType] = field(default_factory=dict)
    module_names: set[str] = field(default_factory=set)
    folders: list[str] = field(default_factory=list)

    def begin(self, call: object) -> None:
        """Forget what an earlier call imported, unless `call` is still that one."""
        if call == self.call:
            return
        for name in self.module_names:
            sys.modules.pop(name, None)
        for folder in filter(sys.path.__contains__, self.folders):
            sys.path.remove(folder)
        importlib.invalidate_caches()
        self.call, self.files, self.module_names, self.folders = call, {}, set(), []


_IMPORTS, _LOCK = Imports(), threading.RLock()


def digest(path: Path) -> str:
    """The SHA-256 of a text file, whatever its line endings: they change when a file travels."""
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def file_of(place: str) -> Path:
    """The file of `file.py` or of `package.module`."""
    if place.endswith(".py"):
        if not (path := Path(place).expanduser()).is_file():
            raise Refusal(f"there is no file {path.absolute()}")
        return path.resolve()
    try:
        spec = importlib.util.find_spec(place)
    except ImportError:
        spec = None
    if spec is None or not spec.has_location:
        raise Refusal(f"there is no module {place}; a file's name must end in .py")
    return Path(str(spec.origin))


def imported(place: str, path: Path, call: object) -> ModuleType:
    """Import `package.module` as Python does, or run `file.py` once for this `call` of ntklab.

    A file can import its neighbours, as a script can. They are read again for each call too.
    """
    if not place.endswith(".py"):
        return importlib.import_module(place)
    with _LOCK:
        _IMPORTS.begin(call)
        if path not in _IMPORTS.files:
            _IMPORTS.files[path] = _run(path)
        return _IMPORTS.files[path]


def _run(path: Path) -> ModuleType:
    """Run a file as a new module, and note the user's modules that it imports."""
    module = ModuleType(f"_ntklab_file_{len(_IMPORTS.files)}")
    module.__file__, before = str(path), set(sys.modules)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    _IMPORTS.folders.append(str(path.parent))
    # Python would take cached bytecode for a neighbour that was edited within the same second.
    was_off, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = was_off
        new = {name: _locations(name) for name in sys.modules.keys() - before}
        _IMPORTS.module_names |= {name for name, at in new.items() if any(map(_is_users, at))}
    # Those that it imports inside a function are not imported yet.
    _IMPORTS.module_names |= imports_of(module, {}).keys() - before
    return module


def _is_users(path: Path) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not is_installed and not any(map(path.is_relative_to, LIBRARIES))


def is_users_module(module: ModuleType) -> bool:
    """Whether a module is neither part of Python, nor of ntklab, nor of an installed library."""
    return bool(file := getattr(module, "__file__", None)) and _is_users(Path(str(file)).resolve())


def _locations(name: str, first: tuple[str, ...] = ()) -> list[Path]:
    """The file of a module, and the folders of a package, without importing anything.

    The folders `first` are searched before the modules that are imported already.
    """
    parent, _, last = name.rpartition(".")
    spec = None if parent else PathFinder.find_spec(name, first)
    if not (spec and spec.has_location):
        spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        folders = [str(at) for at in _locations(parent, first) if at.is_dir()] if parent else None
        spec = PathFinder.find_spec(last, folders)
    if spec is None:
        return []
    files = [str(spec.origin)] if spec.has_location else []
    return [Path(at).resolve() for at in (*files, *(spec.submodule_search_locations or ()))]


def _names_imported(path: Path, package: str) -> Iterator[str]:
    """Every name that the file's import statements may load as a module, inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            wanted = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            base = [*above, *(node.module or "").split(".")]
            wanted = [[*filter(None, base), alias.name] for alias in node.names]
        else:
            continue
        for parts in wanted:
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def imports_of(module: ModuleType, others: Mapping[str, Path]) -> dict[str, Path]:
    """The user's own modules that this one imports, directly or not, with their files.

    Python keeps one module of each name. So a neighbour is refused if another file has its name:
    one that is imported already, or one of the `others`, which the same run uses.
    """
    path = Path(str(module.__file__))
    beside = () if module.__spec__ else (str(path.parent),)
    files_by_name: dict[str, Path] = {}
    waiting = [(path, module.__package__ or "")] if path.suffix == ".py" else []
    while waiting:
        for name in _names_imported(*waiting.pop()):
            files = [at for at in _locations(name, beside) if at.suffix == ".py" and _is_users(at)]
            if name in files_by_name or not files:
                continue
            files_by_name[name] = file = files[0]
            in_use = others.get(name) or getattr(sys.modules.get(name), "__file__", None) or file
            if Path(in_use).resolve() != file:
                raise Refusal(
                    f"{path} imports {name}, which should be {file}, but that name is taken by "
                    f"{in_use}; rename one of the two files, or use each in a process of its own"
                )
            waiting.append((file, name if file.stem == "__init__" else name.rpartition(".")[0]))
    return files_by_name
