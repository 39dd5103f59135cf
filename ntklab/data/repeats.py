"""Repeated trials of one stimulus: their means, and how to notice them if nobody has said so.

Trials of one stimulus are one example, seen several times. If a split parts them, a model is tested
on stimuli that it was trained on, and seems to learn even random labels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ntklab._util.checks import Refusal
from ntklab.data.labels import normalized

EACH_ROW = "row"  # as `data.stimulus`: every row is a stimulus of its own
FEWEST_ROWS = 24  # in fewer rows no repeats are sought
PROBES = 200  # the rows whose neighbours are looked at
MOST_TRIALS = 128  # the largest cluster that is sought

SquaredDistances = Callable[[Int[np.ndarray, " n"]], Float[np.ndarray, "n M"]]
"""From the indices of some rows to their squared distances from all M rows."""


def numbered(stimulus: Any, name: str = "stimulus") -> tuple[Int[np.ndarray, " trial"], list[str]]:
    """A number for each trial's stimulus, from 0 in the order of their names; and those names."""
    import pandas as pd

    given = np.asarray(stimulus)
    if given.ndim != 1:
        raise Refusal(f"{name} must have one value for each trial, not the shape {given.shape}")
    if given.dtype.kind in "US" or pd.api.types.infer_dtype(given, skipna=False) == "string":
        given = normalized(given, name)
    numbers, names = pd.factorize(given, sort=True)
    if (numbers < 0).any():
        raise Refusal(f"{name} has no value at index {numbers.argmin()}; fill it in")
    return numbers, [f"{each:g}" if isinstance(each, float) else str(each) for each in names]


def sums_by_stimulus(values: np.ndarray, stimulus: Int[np.ndarray, " trial"]) -> np.ndarray:
    """The sum of the rows of `values` over each stimulus's trials, in float64."""
    order = np.argsort(stimulus, kind="stable")
    firsts = np.flatnonzero(np.diff(stimulus[order], prepend=-1))
    return np.add.reduceat(values[order], firsts, axis=0, dtype=float)


def means_by_stimulus(values: np.ndarray, stimulus: Int[np.ndarray, " trial"]) -> np.ndarray:
    """The mean of each column over the trials that have it, or NaN. Every stimulus must occur."""
    is_there = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        totals = sums_by_stimulus(np.where(is_there, values, 0), stimulus)
        return totals / sums_by_stimulus(is_there, stimulus)  # type: ignore[no-any-return]


def distances_of_rows(x: Float[np.ndarray, "M N"]) -> SquaredDistances:
    """Squared Euclidean distances between the rows of x."""
    squares = np.einsum("ij,ij->i", x, x)
    return lambda rows: squares[rows, None] + squares - 2 * x[rows] @ x.T


def distances_in_kernel(gram: Float[np.ndarray, "M M"]) -> SquaredDistances:
    """Squared distances in a kernel's feature space: K_ii + K_jj - 2 K_ij."""
    return lambda rows: gram.diagonal()[rows, None] + gram.diagonal() - 2 * gram[rows]


class Clusters(NamedTuple):
    """What the nearest neighbours of some rows show."""

    are_repeats: bool
    """Whether most rows lie in clusters, and rows are about equally far from their nearest
    neighbours. Noise in many recorded neurons gives repeats both traits. Without repeats, up to
    about half of the rows lie in clusters by chance, so the share must be three standard errors
    above a half."""
    size: float
    """The usual number of rows in a cluster."""
    same_label: float
    """The share of the rows whose nearest neighbour has the same label; 0 without labels."""


def clusters_in(distances: SquaredDistances, count: int, y: np.ndarray | None) -> Clusters:
    """Look for clusters around up to PROBES of the `count` rows. Exact copies are passed over.

    A row's cluster ends where its neighbours' distances jump by the largest factor. It counts if
    the furthest member has the same cluster around it.
    """
    if count < FEWEST_ROWS:
        return Clusters(are_repeats=False, size=1, same_label=0)
    probes = np.random.default_rng(0).permutation(count)[:PROBES]
    to_all_rows = distances(probes)  # this and the arrays below have a row for each probe
    copies = np.sum(to_all_rows <= 1e-9 * to_all_rows.mean(), axis=1)  # counting the probe itself
    largest_cluster = min(MOST_TRIALS, count // 4)
    nearest_first = np.argsort(to_all_rows, axis=1)
    ranks = np.minimum(copies[:, None] + np.arange(largest_cluster + 1), count - 1)
    neighbours = np.take_along_axis(nearest_first, ranks, axis=1)
    to_neighbours = np.take_along_axis(to_all_rows, neighbours, axis=1)
    to_neighbours = np.fmax(to_neighbours, np.finfo(float).tiny)
    before_jump = np.argmax(np.diff(np.log(to_neighbours)), axis=1)
    sizes, furthest = copies + before_jump + 1, neighbours[np.arange(len(probes)), before_jump]
    nearest_to_furthest = np.argsort(distances(furthest), axis=1)
    both_orders = zip(nearest_first, nearest_to_furthest, sizes, strict=True)
    is_cluster = np.array([set(own[:n]) == set(other[:n]) for own, other, n in both_orders])
    above_chance = 0.5 + 1.5 / len(probes) ** 0.5  # a share of 0.5 has the standard error 0.5 / √n
    lower_quartile, upper_quartile = np.quantile(to_neighbours[:, 0], [0.25, 0.75])
    are_equally_far = upper_quartile < 3 * lower_quartile
    is_same = 0 if y is None else (y[probes] == y[neighbours[:, 0]]).all(axis=1)
    return Clusters(
        are_repeats=bool(is_cluster.mean() >= above_chance and are_equally_far),
        size=float(np.median(sizes[is_cluster])) if is_cluster.any() else 1,
        same_label=float(np.mean(is_same)),
    )
