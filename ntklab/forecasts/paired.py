"""A finite width's mean errors, as those of the limit times a measured factor.

Errors differ between training sets far more than between wide networks. So a plain simulation at
each width would zigzag with the width. Here each network and the limit are fitted on the same
training sets, and only the ratio of their errors is measured, which varies much less:

    E(m) = E(∞) · mean e_i(m) / mean e_i(∞)

The sum is over draws i, each with a new network. E(∞) is known already, and serves all widths.

Once that ratio is near 1, its logarithm falls as 1 / m. So a narrow width n serves the wider ones:

    E(m) = E(∞) · (E(n) / E(∞))^(n / m)
"""

import numpy as np

from ntklab.forecasts.simulation import (
    TEST_ERROR,
    Drawn,
    Draws,
    Estimate,
    Simulated,
    draw_until,
)

# The ratio's standard error is brought down to this share of its distance from 1, but no further
# than `finest` in `simulate_beside`.
SHARE_OF_EXCESS = 1 / 6
FEWEST_NETWORKS = 6
# A network whose error is over so many times the limit's does not vary with it in proportion.
LARGEST_SLOPE = 2.0
# The widths n, and how far from the limit's their test error may be, as a share of that. With them
# the short sweeps of the benchmark take a sixth less time.
NARROW_WIDTHS, NEAR = (128, 512, 2048), 0.15


def simulate_beside(
    draws: Draws, limit_draws: Draws, limit: Estimate, floor: float, finest: float, coarsest: float
) -> Simulated:
    """Estimate a finite width's scores from the limit's, as the module's equation says.

    Args:
        draws: The results e_i(m) at this width.
        limit_draws: The results e_i(∞) on the same training sets.
        limit: E(∞) for each score. Where it is NaN, the estimate is the plain mean of e_i(m).
        floor: Errors below this count as zero.
        finest: The standard error to aim at for a ratio near 1, as a share of the mean.
        coarsest: That for a ratio far from 1.
    """

    def of_limit(number: int) -> np.ndarray:
        scores = limit_draws[number].scores
        return scores.mean(axis=0) if len(scores) else limit.mean  # if all its sets diverge

    def estimate_of(taken: dict[int, Drawn]) -> Estimate:
        own = np.array([each.scores.mean(axis=0) for each in taken.values()])
        paired = np.array(list(map(of_limit, taken)))
        slope = np.minimum(own.mean(axis=0) / (paired.mean(axis=0) + 1e-300), LARGEST_SLOPE)
        corrected = own + np.nan_to_num(slope * (limit.mean - paired))
        return Estimate(corrected.mean(axis=0), corrected.std(axis=0, ddof=1) / len(own) ** 0.5)

    def is_enough(error: Estimate) -> bool:
        excess = np.nan_to_num(abs(error.mean - limit.mean[TEST_ERROR]), nan=np.inf)
        wanted = np.clip(SHARE_OF_EXCESS * excess, finest * error.mean, coarsest * error.mean)
        return bool((error.standard_error <= np.maximum(wanted, floor)).all())

    simulated = draw_until(draws, FEWEST_NETWORKS, estimate_of, is_enough, floor)
    if not simulated.draws:
        return simulated
    mean, of_ratio = simulated.scores
    of_the_limit = limit.standard_error * np.minimum(mean / (limit.mean + 1e-300), LARGEST_SLOPE)
    standard_error = np.hypot(of_ratio, np.nan_to_num(of_the_limit))
    return simulated._replace(scores=Estimate(mean, standard_error))


def widened(narrow: Simulated, limit: Simulated, share: float, floor: float) -> Simulated | None:
    """The scores at the width m, from those at the `narrow` width n = `share` · m, and the limit's.

    It is None unless the narrow network is NEAR the limit at every step, and never diverges.
    Errors below `floor` count as zero.
    """
    if not narrow.draws or narrow.diverged:
        return None
    (at_n, error_at_n), (at_limit, error_at_limit) = narrow.scores, limit.scores
    if not (abs(at_n - at_limit) <= NEAR * at_limit + floor)[TEST_ERROR].all():
        return None
    mean = np.maximum(at_limit, 0) ** (1 - share) * np.maximum(at_n, 0) ** share
    of_ratio = np.sqrt(np.maximum(error_at_n**2 - error_at_limit**2, 0))
    return limit._replace(scores=Estimate(mean, np.hypot(error_at_limit, share * of_ratio)))
