"""A kernel's spectrum and learning curve, as tables of text."""

import numpy as np
import pandas as pd

from ntklab.analysis.curve_notes import gap_words
from ntklab.report.tables import Table, number


def spectrum_table(modes: pd.DataFrame) -> Table:
    """The first modes and a ladder of later ones, from a table with a row for each."""
    count, rank = len(modes), int(np.count_nonzero(modes.eigenvalue))
    ladder = np.outer(10 ** np.arange(1, 7), [1, 2, 5]).ravel()
    shown = modes[modes["mode"].isin([*range(1, 8), *ladder, rank, count])]
    shown = shown.drop(columns="target_power", errors="ignore")
    rows = [
        [str(mode), *(number(v, ".4g") for v in rest)] for mode, *rest in shown.itertuples(False)
    ]
    return Table(f"The spectrum: {rank:,} of {count:,} modes are above 0", list(shown), rows)


def curve_table(curve: pd.DataFrame, mean_square: float) -> Table:
    """Kernel regression's test error: predicted from the spectrum, and simulated on random splits.

    `curve` has a row for each number of training examples: that number, the prediction, and the
    simulation's mean and standard error. `mean_square` is the target's. Stimuli are the inputs.
    """
    rows = [
        [
            str(samples),
            number(formula),
            f"{mean:.3g} ± {error:.2g}",
            gap_words(formula / mean) if mean > 0 and 0 < formula < np.inf else "-",
        ]
        for samples, formula, mean, error in curve.itertuples(False)
    ]
    title = f"Squared error on the other stimuli; the target's mean square is {mean_square:.3g}"
    return Table(title, ["samples", "formula", "simulation", "formula's gap"], rows)
