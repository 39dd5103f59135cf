"""How each figure in a folder was made, so that its numbers are used again only if they fit."""

import json
from pathlib import Path
from typing import Any

from ntklab._util.checks import Refusal
from ntklab._util.user_files import digest
from ntklab.store import ledger
from ntklab.store.outputs import finish_swaps


class FigureRecord:
    """The file `figures.json` in a folder of figures.

    For each figure it holds `quick`, the `settings` that were changed, and under `files` the
    SHA-256 of each file that was made with those. With `overwrite`, a damaged figures.json is
    started afresh. `quick` marks a rough version, which is cheaper to compute. The `options` that
    the methods take are a dict of `quick` and `settings`. A figure's numbers are its NAME.csv.
    """

    def __init__(self, folder: Path, overwrite: bool) -> None:
        finish_swaps(folder)
        self.folder, path = folder, folder / ledger.FIGURES
        self.entries: dict[str, dict[str, Any]] = {}
        if not path.exists():
            return
        try:
            stored = json.loads(path.read_bytes())
            self.entries = {name: {"quick": e["quick"]} | e for name, e in stored.items()}
        except (ValueError, AttributeError, KeyError, TypeError):
            if not overwrite:
                raise Refusal(f"{path} is damaged, or is not ntklab's. {ledger.REMEDY}") from None

    def settings(self, name: str) -> dict[str, Any]:
        """The settings that were changed for a figure's numbers."""
        return dict(self.entries.get(name, {}).get("settings", {}))

    def is_rough(self, name: str) -> bool:
        return bool(self.entries.get(name, {}).get("quick"))

    def holds(self, name: str, options: dict[str, Any]) -> bool:
        """Whether the folder has the figure's numbers for these options."""
        entry, table = self.entries.get(name, {}), self.folder / f"{name}.csv"
        is_same = all(entry.get(key, ...) == value for key, value in options.items())
        return (
            is_same and table.is_file() and entry.get("files", {}).get(table.name) == digest(table)
        )

    def with_figure(self, name: str, files: list[Path], options: dict[str, Any]) -> dict[str, Any]:
        """The entries, once a figure has these new `files`, which were made with these options."""
        entry = self.entries.get(name, {"quick": False}) | options
        hashes = entry.get("files", {}) | {path.name: digest(path) for path in files}
        return self.entries | {name: entry | {"files": hashes}}
