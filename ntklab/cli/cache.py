"""Keep compiled programs between commands, in JAX's persistent cache."""

import os
import warnings
from contextlib import suppress

import platformdirs

MOST_BYTES = 10_000_000  # JAX lists the whole folder for each program that it adds, so it is small


def keep_compiled_programs() -> None:
    """Set JAX's variables, before it is imported. Workers and Slurm tasks inherit them.

    What the user has set stays. The cache holds machine code, so a folder that others own or can
    write to is not used.
    """
    if os.environ.get("JAX_ENABLE_COMPILATION_CACHE", "").lower() in ("false", "0"):
        return
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    folder = platformdirs.user_cache_path("ntklab") / "programs"
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
        is_shared = os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022)
        has_own = "JAX_COMPILATION_CACHE_DIR" in os.environ
        if os.access(folder, os.W_OK) and not is_shared and not has_own:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MOST_BYTES))
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
