"""Detect a leak in runs of formats 1 and 2: test rows that may have reached training.

A format is a version of the run folder's layout, and the manifest is that folder's run.json. A run
with a leak still opens, with a warning. A cell is one separately stored result of a run.
"""

from ntklab.config.manifest import Manifest

REMEDY = "Its test errors may be too low; make it again in a new folder."
LEAK = "This run was stored with a leak: {}. " + REMEDY


def leak_in_curve(manifest: Manifest) -> str:
    """A sentence if this is a learning curve that was stored with a leak; or else "".

    Before format 3, a curve on a finite set standardized all its rows together, and its theory
    trained on the user's own test set. Such a run takes no new cells.
    """
    is_old_curve = manifest["format_version"] < 3 and "trial" in manifest["axes"]
    if not is_old_curve or (data := manifest["config"]["data"])["source"] == "sphere":
        return ""
    may_have_test_set = data.get("test_source") or data["source"].lower().endswith(".npz")
    if data["source"] == "task" or (data.get("scaling") == "none" and may_have_test_set):
        return LEAK.format("its theory trained on any test rows that you gave")
    if data.get("scaling") != "none":
        return LEAK.format("its test rows helped to standardize its training rows")
    return ""


def leak_in(manifest: Manifest) -> str:
    """A sentence on the leak that a stored run has, or may have; or else "".

    Before format 3, identical rows on both sides of a split, or a column of IDs, got only a
    warning. Those formats store warnings as prose, so they are quoted for the user to judge. Such
    data are now split differently or refused, which keeps new cells out of that run.
    """
    if manifest["format_version"] >= 3:
        return ""
    source = manifest["config"]["data"]["source"]
    was_warned = manifest["notes"] and source not in ("sphere", "digits")
    if (leak := leak_in_curve(manifest)) or not was_warned:
        return leak
    return (
        f"An earlier release stored this run with these warnings: {' '.join(manifest['notes'])} If "
        f"they name repeated rows or a column of IDs, it has a leak. {REMEDY}"
    )
