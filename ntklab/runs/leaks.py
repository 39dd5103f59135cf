"""Runs of formats 1 and 2 in which test rows reached training. They open, but cannot grow."""

from collections.abc import Mapping
from typing import Any

# Those formats record what they found only in these words of their notes and descriptions.
REPEATS, ID_COLUMN, OWN_TEST = "flatters the test error", "looks like row numbers", "own test rows"


def leak_in(manifest: Mapping[str, Any]) -> str:
    """A sentence on the leak in a stored run; nothing if it had none."""
    if manifest["format_version"] >= 3:
        return ""
    data, notes, causes = manifest["config"]["data"], " ".join(manifest["notes"]), []
    if manifest["kind"] == "curve" and data["source"] != "sphere":
        if OWN_TEST in manifest["data"]:
            causes.append("its theory trained on your test rows")
        elif data.get("scaling") != "none":
            causes.append("its test rows helped to standardize its training rows")
    if REPEATS in notes and data["source"] != "task":
        causes.append("identical rows were on both sides of its split")
    if ID_COLUMN in notes:
        causes.append("a column that may hold IDs was a feature")
    if not causes:
        return ""
    return (
        f"This run was stored with a leak: {', and '.join(causes)}. Its test errors may be too "
        "low; make it again in a new folder."
    )
