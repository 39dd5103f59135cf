"""What infinitely wide networks predict, over their random initializations (Lee et al., 2019)."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.config.descriptions.architecture import Architecture
from ntklab.networks.evaluate import analytic_nngp, analytic_ntk
from ntklab.theory.gram import as_gram, eigenmodes


@dataclass(frozen=True, eq=False, repr=False)
class Ensemble(checks.BriefRepr):
    """A Gaussian distribution of predictions. The outputs are independent, with one covariance."""

    mean: Float[np.ndarray, " T *outputs"]
    """The mean prediction at each test point. It is flat if the labels were flat."""
    variance: Float[np.ndarray, " T *outputs"]
    """The variance about that mean, in the same shape."""
    covariance: Float[np.ndarray, "T T"]
    """The covariance between the test points, for any one output."""


def ensemble(
    net: Architecture,
    x: ArrayLike,
    y: ArrayLike,
    x_test: ArrayLike,
    steps: int | None = None,
    learning_rate: float | None = None,
    ridge: float = 0.0,
    kind: str = "ntk",
    *,
    width: int | None = None,
) -> Ensemble:
    """The mean and variance of uncentred, infinitely wide networks after t steps of descent.

    Uncentred means that the initial output f(x; w₀) is not subtracted.
    With Θ the NTK and K the NNGP kernel, on the training inputs X:

        A = Θ(x, X) (Θ + ridge)⁻¹ (I - (I - η (Θ + ridge))ᵗ)
        mean = A y,    covariance = K(x, x) - A K(X, x) - K(x, X) Aᵀ + A K(X, X) Aᵀ

    With `kind="nngp"` only the readout is trained, so Θ = K. The ridge then also counts as the
    variance of noise on the labels. That adds ridge · A Aᵀ to the covariance, and makes the result
    at the end of training the exact posterior of the Gaussian process.

    Args:
        net: An MLP, or a network of stax layers, bare or as a Model.
        x: The training inputs X.
        y: Their labels, of shape (P,) or (P, outputs).
        x_test: The inputs x at which to predict.
        steps: The number of steps t. Omitted: the end of training.
        learning_rate: η. Omitted: 0.5 over the top eigenvalue of Θ + ridge, as in a sweep.
        ridge: The strength of a penalty on the distance from the initial weights. It is added to Θ
            as given, and is not scaled by the size of the kernel.
        kind: "ntk" or "nngp".
        width: The network's width, for the standard parameterization and for your own Model.

    >>> import ntklab
    >>> result = ensemble(ntklab.MLP(), [[-1.0], [0.5], [1.0]], [0.0, 1.0, 0.5], [[0.0]])
    >>> result.variance.round(5)
    array([0.01971])
    """
    checks.choice("kind", kind, ("ntk", "nngp"))
    if isinstance(net, Architecture) and net.scaling.learns_features:
        raise Refusal("mup networks learn features at any width, so no kernel gives their ensemble")
    train, test = checks.finite_array("x", x), checks.finite_array("x_test", x_test)
    cross = analytic_nngp(net, test, train, width=width)
    prior, at_test = (analytic_nngp(net, points, width=width) for points in (train, test))
    gram, rows = prior, cross
    if kind == "ntk":
        gram = analytic_ntk(net, train, width=width)
        rows = analytic_ntk(net, test, train, width=width)
    labels, ridge = checks.labels("y", y, len(train)), checks.non_negative("ridge", ridge)
    values, vectors, floor = eigenmodes("the kernel", *as_gram("the kernel", gram))
    kept = values > floor  # Θ(x, X) has no component along the eigenvectors that are left out
    values, vectors, learned = values[kept] + ridge, vectors[:, kept], 1.0
    rate = checks.optional(checks.positive)("learning_rate", learning_rate) or 0.5 / values[0]
    if steps is not None:
        t = checks.whole("steps", steps, 0)
        slow = -np.expm1(t * np.log1p(-np.minimum(rate * values, 0.5)))  # keeps tiny steps' digits
        learned = np.where(rate * values < 0.5, slow, 1 - np.maximum(1 - rate * values, -1) ** t)
    if rate * values[0] >= 2:
        raise Refusal(
            f"learning_rate is {rate:g}, and descent diverges from {2 / values[0]:.4g} on"
        )
    a = (rows @ vectors * (learned / values)) @ vectors.T
    noisy = prior + (ridge * np.eye(len(train)) if kind == "nngp" else 0)
    covariance = at_test - a @ cross.T - cross @ a.T + a @ noisy @ a.T
    mean = a @ labels if np.ndim(y) == 2 else a @ labels[:, 0]
    variance = np.maximum(covariance.diagonal(), 0).reshape(-1, *[1] * (mean.ndim - 1))
    return Ensemble(mean, np.broadcast_to(variance, mean.shape).copy(), covariance)
