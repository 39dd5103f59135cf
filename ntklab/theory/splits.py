"""Check the error that a Gram matrix's spectrum predicts, by fitting on random splits of it."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from ntklab.data import splitting

# One training-set size gets as many splits as BUDGET operations pay for, within these two bounds.
BUDGET, FEWEST_SPLITS, MOST_SPLITS = 2e9, 4, 400
NOTABLE_GAP = 0.12  # a note needs the theory to miss the measured error by over this share of it

Gain = Callable[[Float[np.ndarray, " P"]], Float[np.ndarray, "case P"]]
"""The function g in the fit k(x)ᵀ g(K) y, on the eigenvalues of K; a row for each fit."""


def duplicate_groups(gram: Float[np.ndarray, "M M"]) -> Int[np.ndarray, " M"]:
    """A group index for each point. Points that the kernel cannot tell apart get the same one."""
    diagonal = gram.diagonal()
    rows = zip(diagonal, gram, strict=True)
    # K_ii + K_jj - 2 K_ij is the squared distance of two points in the kernel's feature space.
    first = [np.argmax(diagonal + own - 2 * row <= 1e-12 * (diagonal + own)) for own, row in rows]
    return np.unique(first, return_inverse=True)[1]


def held_out_errors(
    gram: Float[np.ndarray, "M M"],
    groups: Int[np.ndarray, " M"],
    y: Float[np.ndarray, "M C"],
    y_test: Float[np.ndarray, "M C"],
    noise: float,
    samples: int,
    gain: Gain,
) -> tuple[Float[np.ndarray, " case"], Float[np.ndarray, " case"]]:
    """The mean error of k(x)ᵀ g(K) y on the points left out, and its standard error.

    Args:
        gram: The kernel between all M points.
        groups: The `duplicate_groups`. A group goes whole into training or into testing. If no
            such split has `samples` training points, the groups are ignored.
        y: Each point's mean label, when it is trained on.
        y_test: The label that it is scored against, when it is left out.
        noise: The variance of a training label, summed over the outputs. It is averaged over
            exactly, and not drawn.
        samples: P, the number of training points.
        gain: The function g.
    """
    rng, size, errors = np.random.default_rng(0), len(y), []
    if samples > splitting.most_to_train_on(groups):
        groups = np.arange(size)
    # The operations of one split: its overhead, its eigenvectors, and predictions for some 50 fits.
    work = 1e7 + samples * (10 * samples**2 + 2 * size * (samples + 50))
    for _ in range(int(np.clip(BUDGET / work, FEWEST_SPLITS, MOST_SPLITS))):
        train, test = splitting.divide(groups, rng, samples)
        columns = gram[train].T
        values, vectors = np.linalg.eigh(columns[train])
        kept = values > 1e-12 * values.max(initial=0)
        gains, rows = gain(values[kept]), columns[test] @ vectors[:, kept]
        fits = rows @ (gains[:, :, None] * (vectors[:, kept].T @ y[train]))
        variance = noise * gains**2 @ (rows**2).sum(axis=0)
        errors.append((((fits - y_test[test]) ** 2).sum(axis=(1, 2)) + variance) / len(test))
    return np.mean(errors, axis=0), np.std(errors, axis=0, ddof=1) / len(errors) ** 0.5


def disagreement(
    theory: Float[np.ndarray, " n"],
    mean: Float[np.ndarray, " n"],
    standard_error: Float[np.ndarray, " n"],
    places: list[str],
    groups: Int[np.ndarray, " M"],
) -> tuple[str, ...]:
    """A note that gives the measured errors where the theory is clearly off, the furthest first.

    `theory` is the predicted error in n cases, and `mean` and `standard_error` are what
    `held_out_errors` measured. `places` names each case, as in "at 100 samples".
    """
    gap = abs(theory - mean)
    scale = max(theory.max(), np.median(mean))
    off = np.flatnonzero(
        (gap > NOTABLE_GAP * mean) & (gap > 2 * standard_error) & (gap > 1e-6 * scale)
    )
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
