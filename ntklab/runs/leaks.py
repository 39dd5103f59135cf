"""Runs of formats 1 and 2 in which test rows may have reached training. They still open."""

from ntklab.config.stored import Manifest

REMEDY = "Its test errors may be too low; make it again in a new folder."


def leak_in_curve(manifest: Manifest) -> str:
    """A sentence if this is a learning curve that was stored with a leak; or else "".

    Before format 3, a curve on a finite set standardized all its rows together, and its theory
    trained on the user's own test set. Such a run takes no new cells.
    """
    data = manifest["config"]["data"]
    if (
        manifest["format_version"] >= 3
        or "trial" not in manifest["axes"]
        or data["source"] == "sphere"
    ):
        return ""
    may_have_test_set = data.get("test_source") or data["source"].lower().endswith(".npz")
    if data["source"] == "task" or (data.get("scaling") == "none" and may_have_test_set):
        return (
            "This run was stored with a leak: its theory trained on any test rows that you gave. "
            f"{REMEDY}"
        )
    if data.get("scaling") != "none":
        return (
            "This run was stored with a leak: its test rows helped to standardize its training "
            f"rows. {REMEDY}"
        )
    return ""


def leak_in(manifest: Manifest) -> str:
    """A sentence on the leak that a stored run has, or may have; or else "".

    Before format 3, identical rows on both sides of a split, or a column of IDs, got only a
    warning. Those formats store warnings as prose, so they are quoted for the user to judge. Such
    data are now split differently or refused, which keeps new cells out of that run.
    """
    is_old, source = manifest["format_version"] < 3, manifest["config"]["data"]["source"]
    if (
        (leak := leak_in_curve(manifest))
        or not (is_old and manifest["notes"])
        or source in ("sphere", "digits")
    ):
        return leak
    return (
        f"An earlier release stored this run with these warnings: {' '.join(manifest['notes'])} If "
        f"they name repeated rows or a column of IDs, it has a leak. {REMEDY}"
    )
