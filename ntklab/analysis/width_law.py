"""A wide network's mean error from those of narrower ones, by the law e(m) = a + b / m.

Where a network has a limit in its width m, lazy or rich, the leading correction to a mean over
networks is of order 1 / m (Dyer and Gur-Ari 2020; Bordelon and Pehlevan 2023). That asks nothing of
the optimizer, the loss or the architecture.

A network's linear twin is its linearization, trained beside it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ntklab.config.descriptions.parameterizations import Parameterization

# A number is given only if ±2 of its standard errors lie within 15% of it.
MOST_UNCERTAIN = 0.075
# A training loss falls by decades, and varies as much. Its standard error may be this share of it.
ROUGHEST_LOSS = 0.5
# The narrower widths must predict the widest to within this share, and this many standard errors.
CHECK_SHARE, CHECK_ERRORS = 0.03, 2.5
STEADY = 0.25  # a quantity is the same at all widths if it goes as a power of them below this


class WidthLaw(NamedTuple):
    """What the law gives at one width."""

    mean: Float[np.ndarray, "... step"]
    standard_error: Float[np.ndarray, "... step"]
    """It holds both the noise of the narrow networks and the terms that the law leaves out."""
    passes: Bool[np.ndarray, "... step"]
    """Where the law passes its own check: the narrower widths predict the widest.

    The last axis is that of the steps. After a step that fails, none passes.
    """
    of_law: Float[np.ndarray, "... step"]
    """The part of the standard error due to terms the law omits. More seeds do not lower it."""


def widened_for_few(standard_error: np.ndarray, count: int) -> np.ndarray:
    """A standard error from so few values, raised until ±2 of it has the usual 95% chance."""
    from scipy.special import stdtrit

    return standard_error * stdtrit(max(count - 1, 1), 0.977) / 2


def _weights(widths: Float[np.ndarray, " n"], target: float, power: float = 1) -> np.ndarray:
    """The c_i for which Σ c_i e_i is the fit of e = a + b / m^power, at the `target` width.

    The fit is by least squares. Wider networks vary less and are nearer the law, so each width has
    a weight in proportion to m.
    """
    x, root = (widths[0] / np.r_[widths, target]) ** power, np.sqrt(widths / widths[0])
    design = np.c_[np.ones(len(x)), x]
    return design[-1] @ np.linalg.pinv(design[:-1] * root[:, None]) * root


@np.errstate(all="ignore")
def fit_width_law(
    widths: Float[np.ndarray, " n"],
    means: Float[np.ndarray, "n ... step"],
    noise: Float[np.ndarray, "source n ... step"],
    target: float,
) -> WidthLaw:
    """Fit the law to the `means` at three or more rising `widths`, and take it to the `target`.

    The terms that the law leaves out are measured in two ways. One is its distance from a law that
    converges more slowly, log e = a + b / √m; the truth lies between the two, so half of that
    distance counts. The other is by how much the narrower widths miss the widest.

    Args:
        widths: The widths m.
        means: The mean e(m) at each.
        noise: How far each of some independent sources of noise moves the means, at one standard
            deviation. A source may move several widths at once, as a shared training set does.
        target: The width to predict, which may be infinite.
    """

    def combined(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shifts = np.tensordot(weights, noise, (0, 1))
        return np.tensordot(weights, means, 1), np.linalg.norm(shifts, axis=0)

    mean, of_noise = combined(_weights(widths, target))
    slowly = _weights(widths, target, 0.5)
    slower = np.exp(np.tensordot(slowly, np.log(means), 1))
    slower = np.where((means > 0).all(axis=0), slower, combined(slowly)[0])
    miss, of_miss = combined(np.r_[_weights(widths[:-1], widths[-1]), -1])
    real_miss = np.sqrt(np.maximum(miss**2 - of_miss**2, 0))
    passes = abs(miss) <= CHECK_SHARE * abs(means[-1]) + CHECK_ERRORS * of_miss
    passes = np.logical_and.accumulate(passes, axis=-1)
    of_law = np.hypot((mean - slower) / 2, real_miss)
    mean = np.where((means >= 0).all(axis=0), np.maximum(mean, 0), mean)
    return WidthLaw(mean, np.hypot(of_noise, of_law), passes, of_law)


@np.errstate(all="ignore")
def _exponent(
    widths: Float[np.ndarray, " n"], means: Float[np.ndarray, "n ..."], errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The power of the width that leads from the first mean to the last, and its standard error."""
    span = np.log(widths[-1] / widths[0])
    return np.log(means[-1] / means[0]) / span, np.hypot(*(errors / means)[[0, -1]]) / span


def change_of_regime(
    widths: Float[np.ndarray, " n"],
    ratios: Float[np.ndarray, "n step"],
    noise: Float[np.ndarray, "source n step"],
    drifts: Float[np.ndarray, "2 n"],
    progress: Float[np.ndarray, "2 n step"],
) -> Float[np.ndarray, " step"]:
    """By what share a wider network's error may differ from the law's, through becoming lazier.

    Narrow networks that are rich can follow the law closely, and still lead to the wrong limit: a
    wide enough one may have its linear twin's error. Then the ratio of the two errors goes to 1,
    and the result is by how much its own law misses that.

    It is 0 for a model that is as rich at every width, as under muP: its kernel drifts as far, and
    its twin learns as fast. It is infinite if either grows with the width, or a twin is missing.

    Args:
        widths: The rising widths.
        ratios: At each, the networks' mean test error over their linear twins'.
        noise: That of `ratios`, as for `fit_width_law`.
        drifts: The mean `kernel_drift` at the last step, and its standard error.
        progress: How far the twins' mean training loss has fallen, and its standard error.
    """
    exponent, error = _exponent(widths, *drifts)
    of_twins, of_twins_error = _exponent(widths, *progress)
    grows = exponent > STEADY + 2 * error or (of_twins > STEADY / 2 + 2 * of_twins_error).any()
    if grows or np.isnan(ratios).any():
        return np.full(ratios.shape[1], np.inf)
    if abs(exponent) + error < STEADY and not (abs(of_twins) > STEADY / 2 + of_twins_error).any():
        return np.zeros(ratios.shape[1])
    limit = fit_width_law(widths, ratios, noise, np.inf)
    beyond_noise = (limit.mean - 1) ** 2 - (limit.standard_error**2 - limit.of_law**2) / 2
    return np.sqrt(np.maximum(beyond_noise, 0)) / np.clip(limit.mean, 1e-9, 1)


def why_law_fails(
    passes: Bool[np.ndarray, " step"],
    changes_regime: Bool[np.ndarray, " step"],
    is_given: Bool[np.ndarray, " step"],
) -> str:
    """Why a value is not given at some steps, as a clause about the narrow networks.

    `passes` is that of the `WidthLaw`. `changes_regime` marks the steps at which `change_of_regime`
    is the larger part of the uncertainty.
    """
    if changes_regime[~is_given].any():
        return "they are not lazy, and a wider network may be in another regime"
    if passes.all():
        return "the law a + b / width is too uncertain so far from them"
    return "their errors do not follow the law a + b / width"


def why_no_limit(
    widths: Float[np.ndarray, " n"],
    changes: Float[np.ndarray, "n step"],
    standard_errors: Float[np.ndarray, "n step"],
    scaling: Parameterization,
) -> str | None:
    """Why these networks are far from any limit in their width, as a clause; or None.

    Near a limit, training moves the outputs at the same pace at every width. If it does not, a wide
    network is in a regime that no narrow one shows, however alike their errors are. Under muP only
    the first steps are judged, and may slow down with the width, as they do behind a layer whose
    initial output fades.

    Args:
        widths: The rising widths.
        changes: The mean `output_change` at each, by step.
        standard_errors: Those of `changes`.
        scaling: How ntklab scales the model.
    """
    exponent, error = _exponent(widths, changes, standard_errors)
    excess = np.nan_to_num(abs(exponent) - 2 * error, posinf=0)
    if scaling.learns_features:
        first = np.argmax((changes > 0).all(axis=0))
        excess = excess * (np.arange(len(excess)) == first) * (exponent > 0)
    if not excess.max() > STEADY:
        return None
    return (
        f"the change of the outputs in training goes as width^{exponent[excess.argmax()]:.1f}, so "
        "these networks are far from any limit in the width. Under muP they would be near one: set "
        "model.parameterization or model.rescale to mup"
    )
