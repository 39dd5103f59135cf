"""Keep compiled programs between commands, in JAX's persistent cache."""

import os
import warnings
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import platformdirs

MOST_BYTES = 200_000_000


def _prune(folder: Path, most: int) -> None:
    """Remove the programs used longest ago, until the rest fit.

    JAX can do this too, but then it reads the whole folder again for each program that it stores.
    """
    files = sorted(os.scandir(folder), key=lambda file: -file.stat().st_atime)
    for file, total in zip(files, accumulate(f.stat().st_size for f in files), strict=True):
        if total > most:
            os.remove(file)


def keep_compiled_programs() -> None:
    """Set JAX's variables, before it is imported. Workers and Slurm tasks inherit them.

    What the user has set stays. The cache holds machine code, so a folder that others own or can
    write to is not used.
    """
    if os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in ("false", "0"):
        return
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    folder = platformdirs.user_cache_path("ntklab") / "compiled"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        is_private = os.name != "posix" or (
            status.st_uid == os.getuid() and not status.st_mode & 0o022
        )
        if (
            is_private
            and os.access(folder, os.W_OK)
            and "JAX_COMPILATION_CACHE_DIR" not in os.environ
        ):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
            most = int(os.environ.pop("JAX_COMPILATION_CACHE_MAX_SIZE", MOST_BYTES))
            if most >= 0:  # JAX's -1 means no limit
                _prune(folder, most)
