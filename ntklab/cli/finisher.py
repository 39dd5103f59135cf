"""Write a run's plots and tables in a second process, which starts up while the cells are computed.

Its imports take over a second, and would add a quarter to the command's own memory. Without it, the
default sweep takes 11% longer on two cores.
"""

import multiprocessing
import operator
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from ntklab.execution.processes import end_with, usable_cores

Writer = Callable[[], object]
Finish = Callable[[Callable[[Sequence[Writer]], None]], None]
"""Finishes a run, given a function that calls independent writers. It may be run twice."""


def _in_turn(writers: Sequence[Writer]) -> None:
    for write in writers:
        write()


def _side_by_side(writers: Sequence[Writer]) -> None:
    """Call the writers on all cores, in forks that share this process's imports.

    In turn, the default sweep takes 4% longer on two cores, and the smallest sweep 19%.
    """
    cores = min(usable_cores(), len(writers))
    with ProcessPoolExecutor(
        cores, multiprocessing.get_context("fork"), end_with, (os.getpid(),)
    ) as pool:
        list(pool.map(operator.call, writers))


def _serve(warm_up: Writer, finish: Finish, orders: Any, command: int) -> None:
    """Be the second process: warm up, wait for the order of the process `command`, and finish."""
    end_with(command)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["JAX_PLATFORMS"] = "cpu"  # the command holds the accelerator's memory
    try:
        warm_up()
        orders.recv()
        finish(_side_by_side)
    except BaseException:  # the command then finishes by itself, and reports the error
        os._exit(1)


@contextmanager
def finisher(warm_up: Writer, finish: Finish) -> Iterator[Callable[[], None]]:
    """Start the second process, and give a function that has it `finish` and waits for that.

    Enter this before JAX is imported, since a process with JAX's threads must not fork. Where it is
    too late for that, or the system is not Linux, that function does the work itself.
    """
    if sys.platform != "linux" or "jax" in sys.modules:
        yield partial(finish, _in_turn)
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
            finish(_in_turn)

    try:
        yield run
    finally:
        if not commands_end.closed:  # it got no order
            process.kill()
