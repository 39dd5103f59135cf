"""`ntklab coordinates`"""

import math
from pathlib import Path

import ntklab
from ntklab._util.checks import Refusal
from ntklab.cli.terminal import say, show
from ntklab.config import SweepConfig


def coordinates(
    *,
    out: str = "runs/coordinates",
    overwrite: bool = False,
    style: str | None = None,
    dpi: int | None = None,
    config: SweepConfig,
) -> int:
    """Make the coordinate check: does your model follow muP, and if not, which layer breaks?

    Args:
        out: Where the plot and its numbers go.
        overwrite: Replace a coordinate_check.csv or .png that is not ntklab's, or was edited.
    """
    from ntklab.plots.save import save_with_table
    from ntklab.report.tables import Table
    from ntklab.store.ledger import refuse_users_files
    from ntklab.studies.coordinates import check_config

    picture = Path(out, "coordinate_check.png").expanduser()
    if (picture.parent / "run.json").exists():
        raise Refusal(f"{out} holds a run, whose plot would be replaced; choose another --out")
    if not overwrite:
        refuse_users_files([picture, picture.with_suffix(".csv")])
    with ntklab.plots.styled(style, dpi):
        table = (check := check_config(config)).table()
        rows = [
            [layer, *("–" if math.isnan(p) else f"{p:z.2f}" for p in exponents)]
            for layer, *exponents in table.values
        ]
        show(Table("Exponents of the width", ["layer", "initial size", "change"], rows))
        say(check.statement)
        save_with_table(ntklab.plots.coordinate_check(check), table, picture, overwrite)
    say(f"The plot is {picture}, beside its numbers.")
    return 0 if check.holds else 1
