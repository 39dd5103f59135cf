"""Keep compiled programs between commands, in JAX's persistent cache."""

import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

MOST_BYTES = 10_000_000  # JAX lists the whole folder for each program that it adds, so it is small
JAX_WARNING = "Error (reading|writing) persistent compilation cache"


def _own_folder() -> Path:
    return platformdirs.user_cache_path("ntklab") / "programs"


def keep_compiled_programs() -> None:
    """Set JAX's variables, before it is imported. Workers and Slurm tasks inherit them.

    What the user has set stays. The cache holds machine code, so a folder that others own or can
    write to is not used.
    """
    if os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in ("false", "0"):
        return
    with suppress(OSError):
        (folder := _own_folder()).mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022)
        has_own = "JAX_COMPILATION_CACHE_DIR" in os.environ
        if os.access(folder, os.W_OK) and not is_shared and not has_own:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MOST_BYTES))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            # On a GPU, XLA would add a folder of autotuning results, which JAX never prunes.
            os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")


def mend_cache_on_errors() -> None:
    """From now on, empty ntklab's own cache whenever JAX warns that it cannot use it.

    JAX never replaces an entry, so one that was cut short would miss for ever. Its warning does not
    say which file that is.
    """
    if os.environ.get("JAX_COMPILATION_CACHE_DIR") != str(folder := _own_folder()):
        return
    show = warnings.showwarning

    def mend_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not re.match(JAX_WARNING, str(message)):
            return show(message, *details, **more)
        for entry in folder.glob("[!.]*"):  # JAX's lock stays
            with suppress(OSError):
                entry.unlink()

    warnings.filterwarnings("always", JAX_WARNING)
    warnings.showwarning = mend_or_show
