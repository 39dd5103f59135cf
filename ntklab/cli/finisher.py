"""A process that finishes a run: it does its slow imports while the cells are being computed."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

Step = Callable[[], object]
Finish = Callable[[Callable[[Sequence[Step]], None]], None]
"""It is given a function that takes independent steps. It must be safe to run twice."""


def _in_turn(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def _side_by_side(steps: Sequence[Step]) -> None:
    """In forks, which share the imports. Each takes the number of its next step from a pipe."""
    numbers, end = os.pipe()
    os.write(end, bytes(range(len(steps))))
    os.close(end)

    def work() -> None:
        while number := os.read(numbers, 1):
            steps[ord(number)]()

    forks = []
    for _ in range(min(len(os.sched_getaffinity(0)), len(steps)) - 1):
        if not (fork := os.fork()):
            _exit_after(work)
        forks.append(fork)
    try:
        work()
    finally:
        statuses = [os.waitpid(fork, 0)[1] for fork in forks]
    if any(statuses):
        raise ChildProcessError


def _exit_after(work: Step) -> None:
    try:
        work()
        sys.stdout.flush()
        os._exit(0)
    except BaseException:  # the command then finishes by itself, and reports the error
        os._exit(1)


class Finisher:
    """Make it before JAX is imported, since a process with JAX's threads must not fork.

    Where it is too late for that, or the system is not Linux, the command does the work itself.
    """

    def __init__(self, warm_up: Step, finish: Finish) -> None:
        self.warm_up, self.finish = warm_up, finish
        self.process: Any = None
        if sys.platform == "linux" and "jax" not in sys.modules:
            theirs, self.orders = multiprocessing.Pipe(duplex=False)
            fork = multiprocessing.get_context("fork")
            self.process = fork.Process(
                target=_exit_after, args=[lambda: self._serve(theirs)], daemon=True
            )
            self.process.start()

    def _serve(self, orders: Connection) -> None:
        self.orders.close()  # so that the pipe ends with the command, however that ends
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.environ["JAX_PLATFORMS"] = "cpu"  # the command holds the accelerator's memory
        gc.disable()  # its life is short
        self.warm_up()
        orders.recv()
        self.finish(_side_by_side)

    def run(self) -> None:
        """Finish, and wait for that."""
        if self.process and self.process.is_alive():
            self.orders.send(None)
            try:
                self.process.join()
            finally:
                self.process.kill()
            if self.process.exitcode == 0:
                return
        self.finish(_in_turn)
