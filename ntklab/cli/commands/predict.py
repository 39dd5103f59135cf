"""`ntklab predict`"""

from pathlib import Path

import ntklab
from ntklab.cli.terminal import TerminalProgress, say, say_theory_notes, show
from ntklab.config import SweepConfig


def predict(
    *,
    out: str = "runs/predict",
    target_error: float | None = None,
    samples: tuple[int, ...] = (),
    overwrite: bool = False,
    style: str | None = None,
    dpi: int | None = None,
    config: SweepConfig,
) -> int:
    """Predict a sweep's errors from the theory and from a few narrow networks.

    Args:
        out: Where the plot and its numbers go.
        target_error: Also say how many examples, how wide and how long this error takes.
        samples: Numbers of training examples to predict at, besides the config's own.
        overwrite: Replace a prediction.csv or prediction.png that is not ntklab's, or was edited.
    """
    from ntklab.plots.save import save_with_table
    from ntklab.report.by_kind import tables_of
    from ntklab.store.ledger import refuse_users_files

    picture = Path(out, "prediction.png").expanduser()
    if not overwrite:
        refuse_users_files([picture.with_suffix(".csv"), picture])
    with ntklab.plots.styled(style, dpi):
        progress = TerminalProgress("forecasts")
        forecast = ntklab.predict(config, target_error, samples=samples, progress=progress)
        show(*tables_of(forecast))
        say_theory_notes(forecast)
        for name in (name for name in ("best_setting", "answer") if name in forecast.attrs):
            say(forecast.attrs[name])
        table = forecast.to_dataframe().reset_index()
        save_with_table(ntklab.plots.prediction(forecast), table, picture, overwrite)
    say(f"The plot is {picture}, beside its numbers.")
    return 0
