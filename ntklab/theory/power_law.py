"""Power laws fitted to several seeds at each size, with bootstrap intervals."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

RESAMPLES = 4000  # the number of bootstrap samples of the seeds


@dataclass(frozen=True, eq=False)
class PowerLaw:
    """value ≈ exp(intercept) · size^exponent, for a typical seed (the geometric mean)."""

    exponent: float
    intercept: float
    resampled: Float[np.ndarray, "2 resample"]
    """The exponent and the intercept, fitted again to each bootstrap sample of the seeds."""
    seeds: int
    """How many seeds the fit used."""
    sizes: Float[np.ndarray, " size"]
    """The widths or scales that it was fitted to."""

    def __call__(self, size: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        return np.exp(self.intercept) * size**self.exponent

    def around(self, estimate: float, resampled: np.ndarray) -> tuple[float, float] | None:
        """A 95% interval around the `estimate` of a statistic, from its `resampled` values.

        It is None with a single seed, or if all seeds gave the same fit. With n seeds it is
        `estimate` ± t_{n-1} · sqrt(n / (n - 1)) · the standard deviation of `resampled`, where
        t_{n-1} is the 97.5% quantile of Student's t. The plain percentile interval is too narrow
        for the handful of seeds that a sweep has.
        """
        if (n := self.seeds) < 2 or self.resampled.std(axis=1).max() < 1e-7:
            return None
        from scipy.special import stdtrit

        half = stdtrit(n - 1, 0.975) * np.sqrt(n / (n - 1)) * resampled.std()
        return float(estimate - half), float(estimate + half)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of the exponent."""
        return self.around(self.exponent, self.resampled[0])


def fit_power_law(
    sizes: Float[np.ndarray, " size"], values: Float[np.ndarray, "size seed"]
) -> PowerLaw | None:
    """Fit log(values), averaged over seeds, to log(sizes) by least squares; None if too few.

    A seed is resampled whole, with its values at all sizes, which may be correlated. A seed that
    lacks a value above zero at some size is left out. The fit needs two sizes and one seed.
    """
    whole = (np.isfinite(values) & (values > 0)).all(axis=0)
    if len(sizes) < 2 or not whole.any():
        return None
    by_seed = np.polyfit(np.log(sizes), np.log(values[:, whole]), 1)  # the fit is the mean of these
    seeds = by_seed.shape[1]
    weights = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), RESAMPLES)
    exponent, intercept = by_seed.mean(axis=1)
    return PowerLaw(float(exponent), float(intercept), by_seed @ weights.T / seeds, seeds, sizes)
