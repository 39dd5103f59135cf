"""The points of a Gram matrix, ready for random splits, and a note where the theory misses.

The theory gives the test error of kernel regression or descent from the matrix's spectrum. A
simulation checks it by training on P of the M points and testing on the rest. This module holds the
points to split, and words the result of that check. A `Pool` is the M points' Gram matrix with
their training and test labels. A *stimulus* is an input, and a *trial* is one of its repeated
recordings, with its own row of the matrix.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.data import splitting
from ntklab.data.repeats import numbered
from ntklab.prediction.simulation import Estimate
from ntklab.theory.gram import GramSpectrum, as_gram
from ntklab.theory.pool import Gram, Pool, given_pool


def duplicate_groups(gram: Float[np.ndarray, "M M"]) -> Int[np.ndarray, " M"]:
    """A group index for each point. Points that the kernel cannot tell apart get the same one."""
    diagonal = gram.diagonal()
    rows = zip(diagonal, gram, strict=True)
    # K_ii + K_jj - 2 K_ij is the squared distance of two points in the kernel's feature space.
    first = [np.argmax(diagonal + own - 2 * row <= 1e-12 * (diagonal + own)) for own, row in rows]
    return np.unique(first, return_inverse=True)[1]


class SingleTrials(NamedTuple):
    """Several trials of each of M stimuli, of which a split takes one for each stimulus."""

    gram: Float[np.ndarray, "trial trial"]
    y: Float[np.ndarray, "trial C"]
    stimulus: Int[np.ndarray, " trial"]

    def drawn(self, rng: np.random.Generator) -> Int[np.ndarray, " M"]:
        """A random trial of each stimulus."""
        order = rng.permutation(len(self.stimulus))
        return order[np.unique(self.stimulus[order], return_index=True)[1]]


class Points(NamedTuple):
    """M points that are to be split into training and test sets."""

    pool: Pool
    groups: Int[np.ndarray, " M"]
    """The `duplicate_groups`. A group goes whole into training or into testing."""
    trials: SingleTrials | None = None
    """All trials, if each point is a stimulus with several. `pool` has one trial per stimulus."""

    @classmethod
    def of(cls, pool: Pool) -> "Points":
        return cls(pool, duplicate_groups(pool.kernel.gram))

    @classmethod
    def of_trials(cls, gram: Gram, y: ArrayLike, stimulus: ArrayLike, noise_var: float) -> "Points":
        """One point per stimulus. `gram`, `y` and `stimulus` have a row for each trial."""
        matrix = gram.gram if isinstance(gram, GramSpectrum) else as_gram("gram", gram)[0]
        numbers, _ = numbered(stimulus)
        if len(numbers) != len(matrix):
            raise Refusal(f"gram has {len(matrix)} rows, but {len(numbers)} stimuli are named")
        trials = SingleTrials(matrix, checks.labels("y", y, len(matrix)), numbers)
        chosen = trials.drawn(np.random.default_rng(0))
        pool = given_pool(matrix[np.ix_(chosen, chosen)], trials.y[chosen], noise_var)
        return cls.of(pool)._replace(trials=trials)

    def in_order(
        self, order: Int[np.ndarray, " M"], most: int, rng: np.random.Generator
    ) -> tuple[Float[np.ndarray, "P M"], Float[np.ndarray, "P C"], Float[np.ndarray, "M C"]]:
        """For the first `most` points of an order: their kernel with all points, and their labels.

        The third result is the test labels of all points, in that order.
        """
        if (trials := self.trials) is None:
            pool, first = self.pool, order[:most]
            return pool.kernel.gram[first], pool.y[first], pool.y_test[order]
        chosen = trials.drawn(rng)
        first = chosen[order[:most]]
        return trials.gram[np.ix_(first, chosen)], trials.y[first], trials.y[chosen[order]]

    def groups_for(self, samples: int) -> Int[np.ndarray, " M"]:
        """`groups`; or a group per point, if `samples` in whole groups could leave no test set."""
        fits = samples <= splitting.most_to_train_on(self.groups)
        return self.groups if fits else np.arange(len(self.groups))


def disagreement(
    theory: Float[np.ndarray, " n"],
    mean: Float[np.ndarray, " n"],
    standard_error: Float[np.ndarray, " n"],
    places: list[str],
    groups: Int[np.ndarray, " M"],
) -> tuple[str, ...]:
    """A note that gives the measured errors where the theory is clearly off, the furthest first.

    `theory` is the predicted error in n cases, and `mean` and `standard_error` are what was
    measured. `places` names each case, as in "at 100 samples".
    """
    floor = 1e-6 * max(theory.max(), np.median(mean))
    off = np.flatnonzero(~Estimate(mean, standard_error).confirms(theory, floor))
    if not len(off):
        return ()
    factors = np.maximum(theory, mean)[off] / (np.minimum(theory, mean)[off] + 1e-300)
    places_off = "; ".join(
        f"{mean[i]:.3g} ± {standard_error[i]:.2g} {places[i]}, where it says {theory[i]:.3g}"
        for i in off[np.argsort(-factors)][:4]
    )
    repeats = len(groups) - 1 - groups.max()
    cause = f", in which {repeats} of the {len(groups)} points repeat another" if repeats else ""
    return (
        f"The theory is outside its range on these data{cause}. On random splits of the same "
        f"kernel matrix the error is {places_off}.",
    )
