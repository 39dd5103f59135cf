"""`ntklab verify`: judge whether networks train like their linearization, which is called lazy.

A sweep trains networks at several widths, and is judged by its trend: the kernel's drift must die
away as the width grows. A fine-tuning, or a *watch* (measurements from the user's own training
loop), has no widths, and is judged `by_sizes`: by how large its changes are. The control is the
default sweep under muP, which should not be lazy. A verdict has `slices` if the sweep has a grid of
further settings.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ntklab
from ntklab._util import checks
from ntklab.cli.terminal import TerminalProgress, say, show, show_warning
from ntklab.config import SweepConfig
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.kinds import kind_of


def _print_json(verdicts: dict[str, Any], needed: Any) -> None:
    """Print the first verdict, with any control and any width that is needed."""
    verdict, *controls = verdicts.values()
    extras = {"control": controls[0].to_dict()} if controls else {}
    extras |= {"width_needed": asdict(needed)} if needed else {}
    say(json.dumps(verdict.to_dict() | extras, indent=2, allow_nan=False))


def verify(
    folder: str | None = None,
    *,
    json: bool = False,
    tolerance: float | None = None,
    out: str = "runs/verify",
    style: str | None = None,
    dpi: int | None = None,
) -> int:
    """Judge whether a run's networks are lazy, and write its report.

    Args:
        folder: A stored sweep or watch. Omitted: run the default sweep and its muP control.
        json: Print the verdict as JSON.
        tolerance: Also give the width at which the gap to the limit falls to this. For a watch or
            a fine-tuning: the largest kernel drift and linearization error that count as lazy.
        out: Without a folder: where the two runs go.
    """
    from ntklab.plots.save import draw_run
    from ntklab.report.tables import verdict_table
    from ntklab.store.folder import RunFolder

    checks.optional(checks.positive)("tolerance", tolerance)
    folders = {"fitted": Path(folder)} if folder else {n: Path(out, n) for n in ("ntk", "mup")}
    for name in () if folder else folders:
        config = SweepConfig(model=MLP(parameterization=name))
        progress = TerminalProgress(messages=sys.stderr)
        ntklab.sweep(config, folders[name], progress=progress, style=style, dpi=dpi)
    main = next(iter(folders))
    by_sizes = kind_of(RunFolder(folders[main]).read_manifest()).is_judged_by_sizes
    of_verdict, of_width = (tolerance, None) if by_sizes else (None, tolerance)
    verdicts = {name: ntklab.verify(path, of_verdict) for name, path in folders.items()}
    needed = None if of_width is None else ntklab.width_needed(folders[main], of_width)
    if json:
        _print_json(verdicts, needed)
    else:
        show(verdict_table(verdicts))
        for name, verdict in verdicts.items():
            say(f"Verdict{'' if folder else f' for {name}'}: {verdict.verdict}")
            say("\n".join(f"  {reason}" for reason in verdict.reasons))
        if needed:
            say(needed.statement)
    for run in map(RunFolder, folders.values()):
        try:
            if verdicts[main].slices:
                for path in draw_run(
                    run.assemble()[0], run.path, "png", style, dpi, ["regime_map"]
                ):
                    say(f"Map: {path}", sys.stderr)
            say(f"Report: {ntklab.write_report(run.path, tolerance, style=style)}", sys.stderr)
        except OSError as error:  # as in a read-only archive; the verdict stands
            show_warning(f"no report: {error}")
    return 0 if verdicts[main].verdict == "lazy" else 1
