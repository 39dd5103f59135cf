"""Write a run's plots and tables in a second process, which starts up while the cells are computed.

A cell is a unit of the run's work, such as one width and seed. The imports for plots and tables
take over a second, and would add a quarter to the command's own memory. The second process can also
fork, to draw on all cores, which the command cannot once it has started JAX.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ntklab.execution.processes import end_with

Work = Callable[[], object]


def can_fork() -> bool:
    """Whether this process may fork: only on Linux, and only before JAX has started its threads."""
    return sys.platform == "linux" and "jax" not in sys.modules


def _serve(warm_up: Work, finish: Work, orders: Any, command: int) -> None:
    """Be the second process: warm up, wait for a message on the pipe `orders`, and finish.

    `command` is the parent's process ID. This process ends if the parent does.
    """
    end_with(command)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["JAX_PLATFORMS"] = "cpu"  # the command holds the accelerator's memory
    try:
        warm_up()
        orders.recv()
        finish()
    except BaseException:  # the command then finishes by itself, and reports the error
        os._exit(1)


@contextmanager
def finisher(warm_up: Work, finish: Work) -> Iterator[Work]:
    """Start the second process, and give a function that has it `finish` and waits for that.

    Enter this before JAX is imported, since a process with JAX's threads must not fork. Where it is
    too late for that, or the system is not Linux, or the second process fails, that function does
    the work itself.
    """
    if not can_fork():
        yield finish
        return
    orders, commands_end = multiprocessing.Pipe(duplex=False)
    arguments = warm_up, finish, orders, os.getpid()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=arguments)
    process.start()

    def run() -> None:
        commands_end.send(None)
        commands_end.close()
        process.join()
        if process.exitcode:
            finish()

    try:
        yield run
    finally:
        if not commands_end.closed:  # it got no order
            process.kill()
