"""How a process ends when a signal asks it to: it stores its work if it can, and ends soon anyway.

Python runs a signal's handler only between two of its own operations, and compiling a program or
computing a kernel can be a single one that takes minutes. So a second thread waits for the signal.
"""

import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ntklab.execution.progress import GO_ON, Terminated

GRACE = 8.0  # seconds in which the work can reach a point where it is stored

RECEIVED: list[int] = []
"""The signals that have asked this process to store its work and end."""
STORING = threading.Lock()
"""Held while work is being stored, which the end of the GRACE then waits for."""


def stop_if_signalled() -> None:
    """Raise `Terminated` if a signal has come."""
    if RECEIVED:
        raise Terminated(128 + RECEIVED[0])  # the exit status by which a shell reports a signal


def _end_after_grace(wakeups: socket.socket, is_over: threading.Event) -> None:
    """Wait for SIGTERM among the signals' numbers that Python writes, and then end the process."""
    while (numbers := wakeups.recv(64)) and signal.SIGTERM not in numbers:
        pass
    if not numbers:
        return
    RECEIVED.append(signal.SIGTERM)
    if not is_over.wait(GRACE):
        with STORING:
            os.write(2, f"Terminated. {GO_ON}\n".encode())
            os._exit(128 + signal.SIGTERM)


@contextmanager
def _with_deadline() -> Iterator[None]:
    (reader, writer), is_over = socket.socketpair(), threading.Event()
    writer.setblocking(False)
    thread = threading.Thread(target=_end_after_grace, args=(reader, is_over), daemon=True)
    thread.start()
    before = signal.set_wakeup_fd(writer.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        is_over.set()
        writer.shutdown(socket.SHUT_WR)
        thread.join()
        reader.close()
        writer.close()


@contextmanager
def stopping_on_signals(*signals: int, has_deadline: bool = False) -> Iterator[None]:
    """Within the block, these signals end the work at the next point where it can be stored.

    With `has_deadline`, SIGTERM ends the process after GRACE if no such point has come.
    """
    is_main = threading.current_thread() is threading.main_thread()
    before = {s: signal.signal(s, lambda n, _: RECEIVED.append(n)) for s in signals if is_main}
    try:
        with ExitStack() as stack:
            if has_deadline and is_main:
                stack.enter_context(_with_deadline())
            yield
        stop_if_signalled()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        RECEIVED.clear()
