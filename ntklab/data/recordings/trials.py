"""The responses of recorded neurons, trial by trial, and the linear kernels that they give.

A trial is one showing of a stimulus. There are M stimuli, N neurons, and R repeats of a stimulus.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.data.repeats import means_by_stimulus, numbered

BLOCK = 2000  # neurons are taken so many at a time, so that the responses are never all in float64
ANOTHER_AXIS = (
    "{source} has the shape {shape}, which is read as (repeats, stimuli, neurons). But it varies "
    "least along its axis {axis}, as it would along the repeats. Save it in that order, as with "
    "np.moveaxis or MATLAB's permute, and average over any time bins. If the order is right, give "
    "it as (trials, neurons), and name each trial's stimulus"
)


def _check_repeats_come_first(x: Float[np.ndarray, "R M N"], source: str) -> None:
    """Refuse an array that varies much less along another axis than along its first."""

    def variance_along(axis: int) -> float:
        some = np.ma.masked_invalid(x[:, :, :BLOCK].astype(float))
        return float(np.ma.filled(some.var(axis, ddof=1).mean(), 0.0))

    variances = list(map(variance_along, range(3)))
    if len(x) > 1 and min(variances) < 0.7 * variances[0]:
        raise Refusal(ANOTHER_AXIS.format(source=source, shape=x.shape, axis=np.argmin(variances)))


@dataclass(frozen=True, eq=False)
class Trials:
    """The responses in some trials, and the stimulus of each.

    Attributes:
        x: A row for each trial, and a column for each neuron. NaN is a response that is missing.
            If `is_gram`, it is the kernel between the trials instead.
        stimulus: Each trial's stimulus, numbered from 0. Every number occurs.
        source: What messages call them.
        stimuli: The stimuli's names, for messages.
        neurons: The neurons' names, if they have any.
    """

    x: Float[np.ndarray, "trial neuron"]
    stimulus: Int[np.ndarray, " trial"]
    source: str
    stimuli: list[str]
    neurons: tuple[str, ...] = ()
    is_gram: bool = False

    @classmethod
    def of(cls, x: Any, stimulus: Any, source: str, **more: Any) -> tuple["Trials", np.ndarray]:
        """The trials in an array of shape (trials, neurons), or (repeats, stimuli, neurons).

        Without a `stimulus` for each of its rows, each row of a matrix is a stimulus of its own.
        A trial in which nothing was recorded is left out. The second result says for each trial
        which row of a matrix it is, or which stimulus of an array of repeats.
        """
        x = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else np.asarray(x)
        if x.dtype.kind not in "biuf" or not x.size or x.ndim not in (2, 3):
            raise Refusal(
                f"{source} must be numbers, of the shape (trials, neurons) or (repeats, stimuli, "
                f"neurons), not {x.dtype} of the shape {x.shape}; average over any time bins"
            )
        if x.ndim == 3 and stimulus is not None:
            raise Refusal(f"{source} has an axis of repeats, so leave out the stimulus of each row")
        rows = np.arange(x.shape[-2])
        numbers, names = numbered(rows if stimulus is None else stimulus)
        if len(numbers) != len(rows):
            raise Refusal(f"{source} has {len(rows)} rows, but {len(numbers)} stimuli are named")
        if x.ndim == 3:
            _check_repeats_come_first(x, source)
            rows, x = np.tile(rows, len(x)), x.reshape(-1, x.shape[2])
        if (is_empty := np.isnan(x).all(axis=1)).any():
            x, rows = x[~is_empty], rows[~is_empty]
        if lost := [names[number] for number in np.setdiff1d(numbers, numbers[rows])]:
            raise Refusal(f"{source} has no response at all to stimulus {lost[0]}; remove it")
        return cls(x, numbers[rows], source, names, **more), rows

    @cached_property
    def counts(self) -> Int[np.ndarray, " M"]:
        """The number of trials of each stimulus."""
        return np.bincount(self.stimulus)

    @property
    def has_repeats(self) -> bool:
        return bool(self.counts.max() > 1)

    @cached_property
    def missing(self) -> int:
        """How many responses are missing."""
        return int(np.isnan(self.x).sum())

    def _blocks(self) -> list[tuple[int, np.ndarray]]:
        return [(at, self.x[:, at : at + BLOCK]) for at in range(0, self.x.shape[1], BLOCK)]

    def _means(self, first: int, block: np.ndarray) -> Float[np.ndarray, "M neuron"]:
        """The mean responses of a block of neurons. Each must have one for every stimulus."""
        if (bad := ~np.isfinite(means := means_by_stimulus(block, self.stimulus))).any():
            stimulus, neuron = np.unravel_index(bad.argmax(), bad.shape)
            name = self.neurons[first + neuron] if self.neurons else first + neuron
            raise Refusal(
                f"{self.source} holds {means[stimulus, neuron]} at [{stimulus}, {first + neuron}]: "
                f"neuron {name} has no finite response to stimulus {self.stimuli[stimulus]} in any "
                "trial. Fill them in, or remove those neurons or stimuli"
            )
        return means

    def kernel_of_means(self) -> Float[np.ndarray, "M M"]:
        """X Xᵀ / N, where X has each neuron's mean response to each stimulus."""
        if self.is_gram:
            return self._between(*[np.arange(len(self.x))] * 2) if self.has_repeats else self.x
        gram = np.zeros((len(self.counts),) * 2)
        for first, block in self._blocks():
            gram += (means := self._means(first, block)) @ means.T
        if not gram.any():
            raise Refusal(f"{self.source} has no response other than 0; check that it is right")
        return gram / self.x.shape[1]

    def kernel_of_trials(self) -> Float[np.ndarray, "trial trial"]:
        """The kernel between single trials. A missing response counts as its neuron's mean."""
        if self.is_gram:
            return np.asarray(self.x, float)
        gram = np.zeros((len(self.x),) * 2)
        for _, block in self._blocks():
            filled = np.where(np.isnan(block), np.nanmean(block, axis=0), block).astype(float)
            gram += filled @ filled.T
        return gram / self.x.shape[1]

    def _between(self, one: np.ndarray, two: np.ndarray) -> Float[np.ndarray, "M M"]:
        """For a kernel's matrix: the kernel between the means of two sets of trials."""
        rows = means_by_stimulus(checks.matrix(self.source, self.x[one]), self.stimulus[one])
        return means_by_stimulus(rows[:, two].T, self.stimulus[two]).T

    def kernels_of_halves(self) -> Float[np.ndarray, "3 M M"]:
        """The kernels of the odd and the even trials' means, and the kernel between the two.

        Only the stimuli that have two trials or more take part. A neuron that has no response to
        a stimulus in one half is filled in by `_filled`.
        """
        order = np.argsort(self.stimulus, kind="stable")
        repeat = np.arange(len(order)) - np.repeat(self.counts.cumsum() - self.counts, self.counts)
        is_repeated = self.counts[self.stimulus[order]] > 1
        one, two = (order[is_repeated & (repeat % 2 == half)] for half in (0, 1))
        if self.is_gram:
            return np.array([self._between(*pair) for pair in [(one, one), (two, two), (one, two)]])
        kernels = np.zeros((3, *[np.count_nonzero(self.counts > 1)] * 2))
        for _, block in self._blocks():
            a, b = (_filled(means_by_stimulus(block[i], self.stimulus[i])) for i in (one, two))
            for kernel, product in zip(kernels, [(a, a), (b, b), (a, b)], strict=True):
                kernel += product[0] @ product[1].T / self.x.shape[1]
        return kernels


def _filled(means: Float[np.ndarray, "M neuron"]) -> Float[np.ndarray, "M neuron"]:
    """Replace each NaN by its neuron's mean, without bias if responses are missing at random.

    To that end, a neuron's deviations from its mean are divided by the share that is present.
    """
    if (is_there := ~np.isnan(means)).all():
        return means
    shares = np.fmax(is_there.mean(axis=0), 1 / len(means))
    centres = np.nansum(means, axis=0) / (shares * len(means))
    return centres + np.where(is_there, means - centres, 0) / shares  # type: ignore[no-any-return]
