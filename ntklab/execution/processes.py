"""Helper processes. Each ends with the process that started it, however that one ends."""

import multiprocessing
import operator
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from ntklab.execution.cache import mend_cache_on_errors

T = TypeVar("T")


def usable_cores() -> int:
    """How many cores this process may use, within any allocation of a job or a container."""
    import loky

    return int(loky.cpu_count())


def end_with(parent: int) -> None:
    """End this process within a second of the one whose id is `parent`.

    Otherwise a killed command's helpers would go on writing into a folder whose lock is free.
    """

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _start_worker(parent: int) -> None:
    end_with(parent)
    mend_cache_on_errors()


def new_worker(environment: dict[str, str]) -> Any:
    """An executor with one new process, which has these further environment variables."""
    import loky  # unlike multiprocessing, it does not run the user's script again

    # loky would take loading JAX, or a wide network, for a leak, and restart the process.
    environment = environment | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    start = {"initializer": _start_worker, "initargs": (os.getpid(),)}
    return loky.ProcessPoolExecutor(1, env=environment, **start)


def in_new_process(environment: dict[str, str], function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a process that ends afterwards, and so gives its devices back."""
    with new_worker(environment) as worker:
        return worker.submit(function, *arguments).result()  # type: ignore[no-any-return]


def call_in_forks(jobs: Sequence[Callable[[], object]]) -> None:
    """Call independent jobs on all cores, in forks that share this process's imports.

    Only a process that has not started JAX may fork.
    """
    cores, fork = min(usable_cores(), len(jobs)), multiprocessing.get_context("fork")
    with ProcessPoolExecutor(cores, fork, end_with, (os.getpid(),)) as pool:
        list(pool.map(operator.call, jobs))
