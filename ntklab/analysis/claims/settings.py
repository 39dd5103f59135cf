"""Which setting of a predicted grid has the lowest test error, if that can be told.

The run comes from `ntklab.predict`, which forecasts test errors with standard errors. A grid lists
values for some config keys, and a setting is one combination of those values.
"""

import numpy as np
import xarray as xr

from ntklab._util.notes import Setting, setting_words
from ntklab.analysis.datasets import all_settings, config_of, predicted_end
from ntklab.config import grid
from ntklab.config.kinds import is_fine_tuning

INTERVAL = 2  # an interval reaches so many standard errors to each side
# These keys of [data] change what is learned from. The others change the test that is scored.
OF_TRAINING_SET = ("train", "noise_var", "flip", "resample", "drop", "keep", "categorical")


def _changes_the_score(key: str) -> bool:
    """Whether errors at different values of a grid's key measure different things."""
    is_of_test = key.startswith("data.") and grid.dimension(key) not in OF_TRAINING_SET
    return is_of_test or key in ("base_seed", "training.loss")


def _ranked(run: xr.Dataset, settings: list[Setting]) -> str:
    """Compare settings at their own last steps, and at the widest width of a network."""
    width = run.width.values[np.isfinite(run.width.values)][-1]
    ends = [predicted_end(run.sel(setting)).sel(width=width) for setting in settings]
    error = np.array([end.test_error.item() for end in ends])
    reach = INTERVAL * np.array([end.test_error_se.item() for end in ends])
    known = [index for index in np.argsort(error) if np.isfinite(error[index] + reach[index])]
    opening = "Among these settings" if is_fine_tuning(run) else f"At width {width:.0f}"
    if len(known) < 2:
        return f"{opening}, fewer than two settings have a prediction to compare."

    def described(index: int) -> str:
        low, high = max(error[index] - reach[index], 0), error[index] + reach[index]
        return f"{setting_words(settings[index])} ({low:.3g} to {high:.3g})"

    best, *others = known
    rivals = [i for i in others if error[i] - reach[i] <= error[best] + reach[best]]
    if rivals:
        tied = "; ".join(map(described, [best, *rivals]))
        text = f"{opening}, no setting is clearly best. These overlap: {tied}."
    else:
        text = (
            f"{opening}, the lowest predicted test error is that of {described(best)}. "
            f"Next is {described(others[0])}."
        )
    if blank := [setting_words(each) for i, each in enumerate(settings) if i not in known]:
        text += f" These have no prediction, and were not compared: {'; '.join(blank)}."
    return f"{text} The intervals are ±{INTERVAL} standard errors."


def best_settings(run: xr.Dataset) -> list[str]:
    """Say which setting of a prediction is best. A winner's interval must overlap no other's.

    Settings are compared only if they share a loss and a test task, so there is a sentence for each
    of those. Without such a comparison, as without a grid, there is none.
    """
    keys = config_of(run).grid
    apart = [grid.dimension(key) for key in keys if _changes_the_score(key)]
    compared = all_settings(run, [dim for dim in map(grid.dimension, keys) if dim not in apart])
    if len(compared) < 2:
        return []
    return [
        (f"With {setting_words(group)}. " if group else "") + _ranked(run.sel(group), compared)
        for group in all_settings(run, apart)
    ]
