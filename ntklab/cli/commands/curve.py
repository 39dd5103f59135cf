"""`ntklab curve`: a learning curve, which is the test error against the number of examples.

A cell is the unit that is computed and stored by itself: one width, size of training set and trial.
"""

from ntklab._util import checks
from ntklab.cli.commands.computing import compute
from ntklab.config import CurveConfig


def curve(
    *,
    out: str | None = None,
    dry_run: bool = False,
    target_error: float | None = None,
    plots: bool = True,
    style: str | None = None,
    dpi: int | None = None,
    config: CurveConfig,
) -> int:
    """Measure the generalization error against the spectral theory.

    Args:
        out: The run folder. A run there gives the defaults, and only new cells are computed.
        dry_run: List the cells and their memory, and compute nothing.
        plots: Draw the plots. With --no-plots it stores the numbers, and ntklab plot draws later.
        target_error: Also say how many examples the theory needs to reach this error.
    """
    checks.optional(checks.positive)("target_error", target_error)
    return compute(config, out, dry_run, target_error, plots, style, dpi)
