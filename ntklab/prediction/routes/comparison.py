"""How far pilots are from their own linear twins, on the same training sets and batches.

Only a network shows whether it follows its twin. What is measured is the ratio of their errors,
which varies far less than either, so a few draws do.

The linear twin is a network's linearization, trained by itself. Pilots are real networks that are
trained for a prediction, usually narrower than the one that is asked about.

A *draw* is one random network with its training set. Its scores are the test error, the training
loss and the accuracy; OF_TWIN indexes the twin's, and DRIFT the kernel's relative change. The *law*
is a + b / m in the width m, fitted to three widths. SECOND is a second's worth of operations.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ntklab.analysis.width_law import change_of_regime, fit_width_law, widened_for_few
from ntklab.prediction.routes.costs import FEWEST_DRAWS, SECOND, USUAL_DRAWS, Widths
from ntklab.prediction.routes.pilots import DRIFT, NETWORK_SCORES, OF_TWIN, Pilots
from ntklab.prediction.simulation import (
    PRECISE,
    SHARE_OF_EXCESS,
    TEST_ERROR,
    TRAIN_LOSS,
    Estimate,
    ScoresByDraw,
    draw_until,
    mean_over,
    scores_of,
)
from ntklab.prediction.twin.fits import LOSS_FLOOR
from ntklab.prediction.twin.forecaster import Forecast
from ntklab.theory.descent import RESOLUTION

FEWEST_CHEAP = 6  # draws, if they are cheap


def _ratio_of(taken: ScoresByDraw) -> Estimate:
    """The networks' mean scores over their twins'. Scores too small to resolve count as equal."""
    scores = scores_of(taken)
    of_twins = abs(scores[:, OF_TWIN].mean(axis=0))
    # Add the least that can be resolved of each score, which is a share of its value at step 0.
    of_twins += np.array([[RESOLUTION], [LOSS_FLOOR], [RESOLUTION]]) * of_twins[:, :1] + 1e-300
    excess, error = mean_over((scores[:, NETWORK_SCORES] - scores[:, OF_TWIN]) / of_twins)
    return Estimate(1 + excess, widened_for_few(error, len(taken)))


class Comparison(NamedTuple):
    """Pilots that were trained beside their twins: the `draws` at each of one or three `widths`.

    In the shapes, n counts those widths, and t the steps at which the pilots are scored.
    """

    widths: Float[np.ndarray, " n"]
    draws: list[ScoresByDraw]

    @property
    def _ratios(self) -> tuple[Float[np.ndarray, "n score t"], Float[np.ndarray, "n n score t"]]:
        """The ratio at each width, and its noise: a diagonal matrix of the standard errors.

        That tells `fit_width_law` to take the widths' noises as independent.
        """
        means, errors = np.array(list(map(_ratio_of, self.draws))).swapaxes(0, 1)
        return means, np.eye(len(means))[..., None, None] * errors[:, None]

    def change_of_regime(self) -> Float[np.ndarray, " t"]:
        """By what share a wider network may miss the law through being lazier than three pilots.

        It is infinite if their kernel's drift, or their twins' pace, grows with the width.
        """
        (ratios, noise), scores = self._ratios, list(map(scores_of, self.draws))
        drifts = np.stack([mean_over(each[:, DRIFT, -1]) for each in scores], axis=1)
        losses = [each[:, OF_TWIN][:, TRAIN_LOSS] for each in scores]
        loss_fallen = np.stack([mean_over(1 - each / each[:, :1]) for each in losses], axis=1)
        of_error = ratios[:, TEST_ERROR], noise[:, :, TEST_ERROR]
        return change_of_regime(self.widths, *of_error, drifts, loss_fallen)

    def ratio_at(self, width: float) -> Estimate:
        """The ratio of the network's scores to its twin's. It is NaN where its law does not hold.

        `width` is that of the pilots themselves, or one beyond three of them.
        """
        if len(self.draws) == 1:
            return _ratio_of(self.draws[0])
        law = fit_width_law(self.widths, *self._ratios, width)
        # The law `passes` at the steps at which the two narrower widths predict the third.
        holds = law.passes[TEST_ERROR] & np.isfinite(self.change_of_regime())
        return Estimate(np.where(holds, law.mean, np.nan), law.standard_error)

    @np.errstate(all="ignore")
    def miss_of_twin(self, width: float, network: Estimate, twin: Forecast) -> np.ndarray:
        """By what share, beyond its noise, the law misses the `twin`'s known error at this width.

        `network` is the test error that the law gives there. Divided by `ratio_at`, it is the
        law's value for the twin.
        """
        ratio, known = fit_width_law(self.widths, *self._ratios, width), twin.scores.of(TEST_ERROR)
        parts = network, Estimate(ratio.mean, ratio.standard_error).of(TEST_ERROR), known
        relative_variance = sum((part.standard_error / part.mean) ** 2 for part in parts)
        miss = network.mean / ratio.mean[TEST_ERROR] / known.mean - 1
        return np.nan_to_num(np.sqrt(np.maximum(miss**2 - 2 * relative_variance, 0)))


def compared(pilots: Pilots, widths: Widths) -> Comparison | None:
    """Train pilots of these widths beside their twins; None if they do not fit, or diverge.

    Draws are taken, within a budget, until the ratio r of the test errors has a standard error of
    at most PRECISE, or of the share SHARE_OF_EXCESS of |r - 1| if that is more.
    """

    def is_enough(ratio: Estimate, _: int) -> bool:
        wanted = np.maximum(PRECISE, SHARE_OF_EXCESS * abs(ratio.mean - 1))
        return not (ratio.standard_error > wanted).any()

    found = []
    for width in widths:
        if not pilots.can_train(width, is_compared=True):
            return None
        draws = pilots.draws(width, is_compared=True)
        fewest = draws.affordable(SECOND, least=FEWEST_DRAWS, most=FEWEST_CHEAP)
        most = draws.affordable(10 * SECOND, least=FEWEST_DRAWS, most=2 * USUAL_DRAWS)
        if not (taken := draw_until(draws, fewest, most, is_enough, _ratio_of).draws):
            return None
        found.append(taken)
    return Comparison(np.array(widths, float), found)
