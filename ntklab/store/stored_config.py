"""The config of a stored run, which may name code that must not be run unasked."""

import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.config import RunConfig
from ntklab.config.command import flag_of
from ntklab.config.kinds import kind_of
from ntklab.config.manifest import Manifest, config_record
from ntklab.config.paths import code_in, strings_in


def config_in(manifest: Manifest, folder: Path | None) -> Any:
    """The config of the run in a `folder`. Keys that are newer than the run have their defaults."""
    return kind_of(manifest).config_from(config_record(manifest, folder))


def check_code_is_named(config: RunConfig, named: Collection[str], out: object) -> None:
    """Refuse a config that has Python code from a stored run, which the user did not name.

    A run may be a colleague's, or a stranger's. Opening it must not run what it names.

    Args:
        config: The user's config, with what it has taken over from the run in the folder `out`.
        named: The references to code that the user gave.
        out: That folder, for the message.
    """
    flags = []
    for key, values in code_in(config.record()):
        if set(filter(references.is_code, strings_in(values))) - set(named):
            if references.FROM_PYTHON in str(values):
                raise Refusal(
                    f"the {key} of the run in {out} was given from Python, and a run stores only "
                    "its name; pass it again from Python"
                )
            flags.append(shlex.join(flag_of(key, values)))
    if flags:
        raise Refusal(
            f"the run in {out} uses Python code that this command does not name, so none of it was "
            f"run. If you trust it, add: {' '.join(flags)}"
        )
