"""Read a command line. A command's flags follow from its function's signature and docstring.

A config (`RunConfig`) holds all the settings of a run. Its keys have dotted names, such as
`training.steps`. A run's folder stores its config in the manifest, run.json.
"""

import argparse
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.cli.flags import (
    add_config_flags,
    add_flag,
    add_reading_flags,
    config_values,
    descriptions,
    split_open_flags,
)
from ntklab.config import Data, RunConfig
from ntklab.config.kinds import kind_of
from ntklab.config.paths import strings_in
from ntklab.config.toml import read_toml
from ntklab.store.stored_config import check_code_is_named, config_in

SHARED_HELP = {
    "style": "The style of the plots: paper, slides, dark, or a .mplstyle file.",
    "dpi": "The resolution of PNG files.",
    "config": "A TOML file. Every key is also a flag, and flags override the file.",
}


def _config(default: RunConfig, values: dict[str, Any], file: str | None, out: str | None) -> Any:
    """The flags' nested `values`, laid over the config file, or else over the run in `out`."""
    if file:
        return default.with_values(read_toml(file)).with_values(values)
    if out and Path(out, "run.json").expanduser().is_file():
        from ntklab.store.folder import RunFolder  # --help need not wait for its imports

        manifest = (folder := RunFolder(out)).read_manifest()
        if kind_of(manifest).config is type(default) and folder.begun(manifest):
            config = config_in(manifest, folder.path).with_values(values)
            check_code_is_named(config, strings_in(values), out)
            return config
    return default.with_values(values)


def parse(command: Callable[..., int], words: list[str]) -> dict[str, Any]:
    """The keyword arguments for a command's function, from the words that follow its name.

    Its keyword-only parameters are flags, and its others are positional. A parameter named `config`
    stands for --config, and for a flag for each key of that class of config. One named `data`
    stands for the keys of `Data` that say how a file is read.
    """
    parameters, docs = inspect.signature(command).parameters, inspect.getdoc(command) or ""
    parser = argparse.ArgumentParser(
        f"ntklab {command.__name__}",
        usage="%(prog)s [arguments] [flags]",
        description=docs.splitlines()[0],
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    helps = SHARED_HELP | descriptions(docs)
    for name, parameter in parameters.items():
        if name == "config":
            add_flag(parser, name, str, helps[name], None)
            add_config_flags(parser, parameter.annotation())
        elif name == "data":
            add_reading_flags(parser)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            add_flag(parser, name, parameter.annotation, helps[name], parameter.default)
        else:
            count = {(): "*", None: "?"}.get(parameter.default)
            parser.add_argument(name, nargs=count, default=parameter.default, help=helps[name])
    open_values, words = split_open_flags(words)  # --model.options.NAME and --slurm.options.NAME
    parsed, unknown = parser.parse_known_intermixed_args(words)
    if unknown := [*unknown, *([] if "config" in parameters else open_values)]:
        flags = re.findall(r"^  (--[\w.-]+)", parser.format_help(), re.MULTILINE)
        raise Refusal(f"there is no flag {unknown[0]}; {checks.did_you_mean(unknown[0], flags)}")
    keywords = {name: value for name, value in vars(parsed).items() if name in parameters}
    keys = {name: value for name, value in vars(parsed).items() if name not in parameters}
    if "data" in parameters:
        keywords["data"] = Data(**config_values(keys).get("data", {}))
    if "config" in parameters:
        default, values = parameters["config"].annotation(), config_values(keys | open_values)
        keywords["config"] = _config(default, values, keywords.get("config"), keywords.get("out"))
    return keywords
