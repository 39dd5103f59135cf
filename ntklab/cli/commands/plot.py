"""`ntklab plot`: draw stored results, without training.

A run is a folder of results: of a sweep across widths, of a learning curve, or of a *watch*, which
takes the same measurements inside the user's own training loop.
"""

from collections.abc import Sequence
from pathlib import Path

import ntklab
from ntklab._util import checks
from ntklab.cli.terminal import say


def plot(
    folder: str,
    others: Sequence[str] = (),
    *,
    format: str = "png",
    style: str | None = None,
    dpi: int | None = None,
) -> int:
    """Draw a stored run's plots again, or several runs on one plot.

    Args:
        folder: A stored sweep, learning curve or watch.
        others: Runs to compare it with. That plot goes into the first folder.
        format: The format of the files: png, pdf or svg.
    """
    from ntklab.analysis.exports import PLOT_FORMATS
    from ntklab.plots.save import save_figure
    from ntklab.store.outputs import replacing

    if not others:
        say("\n".join(map(str, ntklab.plot_run(folder, format, style=style, dpi=dpi))))
        return 0
    path = Path(folder, f"comparison.{checks.choice('format', format, PLOT_FORMATS)}").expanduser()
    with ntklab.plots.styled(style, dpi):
        figure = ntklab.plots.compare({str(Path(run)): run for run in (folder, *others)})
        with replacing(path.parent) as new:
            save_figure(figure, new.path / path.name)
    say(str(path))
    return 0
