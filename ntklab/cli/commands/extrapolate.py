"""`ntklab extrapolate`"""

from pathlib import Path

import ntklab
from ntklab.cli.terminal import say, say_theory_notes, show


def extrapolate(
    folder: str, *, widths: tuple[float, ...] = (), style: str | None = None, dpi: int | None = None
) -> int:
    """Give a stored sweep's errors at wider widths, and at infinity.

    Args:
        folder: A stored sweep over widths. The plot and its numbers go there.
        widths: The widths to give, of which one may be inf. Omitted: four times the sweep's widest,
            and inf.
    """
    from ntklab.plots.save import save_with_table
    from ntklab.report.by_kind import tables_of

    run, path = ntklab.open_run(folder), Path(folder, "extrapolation.png").expanduser()
    with ntklab.plots.styled(style, dpi):
        show(*tables_of(wide := ntklab.extrapolate(run, widths or None)))
        say_theory_notes(wide)
        table = wide.to_dataframe().reset_index()
        save_with_table(ntklab.plots.extrapolation(run, widths=widths or None), table, path)
    say(f"The plot is {path}, beside its numbers.")
    return 0
