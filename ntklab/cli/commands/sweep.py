"""`ntklab sweep`: train networks at several widths, and store the results in a folder.

A cell is the unit that is computed and stored by itself, such as one width and seed.
"""

from ntklab.cli.commands.computing import compute
from ntklab.config import SweepConfig


def sweep(
    *,
    out: str | None = None,
    dry_run: bool = False,
    plots: bool = True,
    style: str | None = None,
    dpi: int | None = None,
    config: SweepConfig,
) -> int:
    """Train networks across widths, beside their linearization and the infinite-width NTK.

    Args:
        out: The run folder. A run there gives the defaults, and only new cells are computed.
        dry_run: List the cells and their memory, and compute nothing.
        plots: Draw the plots. With --no-plots it stores the numbers, and ntklab plot draws later.
    """
    return compute(config, out, dry_run, None, plots, style, dpi)
