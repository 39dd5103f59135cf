"""The `ntklab` command: its entry point, and its exit codes."""

import errno
import os
import sys
import traceback
import warnings
from typing import Any

from ntklab import __version__
from ntklab._util.checks import NTKLabWarning, Refusal
from ntklab._util.references import USERS_CODE
from ntklab.cli import terminal
from ntklab.cli.arguments import parse
from ntklab.cli.commands.check import check
from ntklab.cli.commands.coordinates import coordinates
from ntklab.cli.commands.curve import curve
from ntklab.cli.commands.extrapolate import extrapolate
from ntklab.cli.commands.figures import figures
from ntklab.cli.commands.kernel import kernel
from ntklab.cli.commands.plot import plot
from ntklab.cli.commands.predict import predict
from ntklab.cli.commands.sweep import sweep
from ntklab.cli.commands.verify import verify
from ntklab.execution.cache import keep_compiled_programs, mend_cache_on_errors
from ntklab.execution.progress import GO_ON, Terminated, Unfinished

COMMANDS: dict[str, Any] = {
    each.__name__: each
    for each in (
        sweep,
        verify,
        curve,
        predict,
        extrapolate,
        coordinates,
        kernel,
        figures,
        plot,
        check,
    )
}  # type: ignore[attr-defined]
# 0 is success, and 1 a verdict other than "lazy", or a check that fails.
REFUSED, UNFINISHED, CRASHED, INTERRUPTED = 2, 3, 4, 130


def _usage() -> str:
    lines = [f"  {name:11} {each.__doc__.splitlines()[0]}" for name, each in COMMANDS.items()]
    usage, more = "usage: ntklab COMMAND [flags]", "See: ntklab COMMAND --help"
    return "\n".join([usage, "", *lines, "", more])


def _explained(error: Exception) -> tuple[str, int]:
    """The message and the exit code for an error.

    A `Refusal` is bad input, and `Unfinished` a run that stopped with work left. A bug keeps its
    traceback, as does an error in the user's own code, which carries the note USERS_CODE.
    """
    if isinstance(error, Refusal):
        return f"Error: {error}", REFUSED
    if isinstance(error, Unfinished):
        cause = "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else ""
        return f"{cause}Error: {error}. {GO_ON}", UNFINISHED
    if isinstance(error, OSError) and USERS_CODE not in getattr(error, "__notes__", ()):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = f"The disk is full; free some space. {GO_ON}" if full else "Check the path."
        return f"Error: {error}. {remedy}", UNFINISHED if full else REFUSED
    return "".join(traceback.format_exception(error)).rstrip(), CRASHED


def run(arguments: list[str]) -> int:
    """Carry out a command line, and return its exit code."""
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "--version"):
        terminal.say(__version__ if name == "--version" else _usage())
        return 0
    try:
        if name not in COMMANDS:
            raise Refusal(f"there is no command {name!r}; there are {', '.join(COMMANDS)}")
        keywords = parse(COMMANDS[name], arguments[1:])
        with warnings.catch_warnings():
            warnings.simplefilter("always", NTKLabWarning)
            warnings.showwarning = terminal.show_warning  # type: ignore[assignment]
            mend_cache_on_errors()
            return COMMANDS[name](**keywords)
    except BrokenPipeError:  # the reader, such as `head`, has gone
        os._exit(141)
    except KeyboardInterrupt:
        message, code = f"Interrupted. {GO_ON}", INTERRUPTED
    except Terminated as ending:
        message, code = f"Terminated. {GO_ON}", int(ending.code or 0)
    except Exception as error:
        message, code = _explained(error)
    terminal.say(message, sys.stderr)
    return code


def main() -> None:
    """The entry point."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    keep_compiled_programs()
    code = run(sys.argv[1:])
    if code == INTERRUPTED:  # a normal exit would wait for the computation in flight
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)
