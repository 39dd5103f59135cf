"""The twin's mean errors at a finite width, as those of the limit times a measured factor.

Errors differ between training sets far more than between wide networks. So a plain simulation at
each width would zigzag with the width. Here each network's kernel and the limit's are fitted on the
same training sets, and only the ratio of their errors is measured; see `simulation.mean_beside`.

Once that ratio is near 1, its logarithm falls as 1 / m. So a narrow width n serves the wider ones:

    E(m) = E(∞) · (E(n) / E(∞))^(n / m)

The twin is a network's linearization, trained by itself. The limit is the twin at infinite width,
under the analytic kernel. E(m) is the twin's mean error at the width m.
"""

from functools import partial

import numpy as np

from ntklab.prediction.simulation import (
    PRECISE,
    SHARE_OF_EXCESS,
    TEST_ERROR,
    Estimate,
    Experiment,
    MeanScores,
    mean_beside,
    simulate,
    slope_between,
)

FEWEST_NETWORKS = 6
# The narrow widths n, and the largest |E(n) / E(∞) - 1| at which one serves wider widths. This
# shortcut saves a sixth of the time of the benchmark's short sweeps.
NARROW_WIDTHS, NEAR = (128, 512, 2048), 0.15


def simulate_beside(
    draws: Experiment, limit_draws: Experiment, limit: Estimate, floor: float, finest: float
) -> MeanScores:
    """Estimate a finite width's scores from the limit's.

    Args:
        draws: The results at this width.
        limit_draws: The limit's results on the same training sets.
        limit: E(∞) for each score.
        floor: Errors below this count as zero.
        finest: The standard error to aim at for a ratio near 1, as a share of the mean.
    """

    def is_enough(error: Estimate) -> np.ndarray:
        excess = np.nan_to_num(abs(error.mean - limit.mean[TEST_ERROR]), nan=np.inf)
        size = abs(error.mean)
        wanted = np.minimum(np.maximum(SHARE_OF_EXCESS * excess, finest * size), PRECISE * size)
        return error.standard_error <= np.maximum(wanted, floor)

    beside = partial(mean_beside, limit_draws, limit)
    simulated = simulate(draws, FEWEST_NETWORKS, floor, is_enough, beside)
    if not simulated.draws:
        return simulated
    mean, of_ratio = simulated.scores
    of_limit = np.nan_to_num(limit.standard_error * slope_between(mean, limit.mean))
    return simulated._replace(scores=Estimate(mean, np.hypot(of_ratio, of_limit)))


def widened(narrow: MeanScores, limit: MeanScores, share: float, floor: float) -> MeanScores | None:
    """The scores at the width m, from those at the `narrow` width n = `share` · m, and the limit's.

    It is None unless the narrow network is NEAR the limit at every step, and never diverges.
    Errors below `floor` count as zero, and none may be negative.
    """
    if not narrow.draws or narrow.diverged or (limit.scores.mean < 0).any():
        return None
    (at_n, error_at_n), (at_limit, error_at_limit) = narrow.scores, limit.scores
    if not (abs(at_n - at_limit) <= NEAR * at_limit + floor)[TEST_ERROR].all():
        return None
    mean = at_limit ** (1 - share) * np.maximum(at_n, 0) ** share
    of_ratio = np.sqrt(np.maximum(error_at_n**2 - error_at_limit**2, 0))
    return limit._replace(scores=Estimate(mean, np.hypot(error_at_limit, share * of_ratio)))
