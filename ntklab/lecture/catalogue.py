"""The figures, in the lecture's order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pandas as pd
from matplotlib.figure import Figure

from ntklab.lecture import (
    batches,
    beyond,
    counts,
    double_descent,
    linearization,
    mode_errors,
    polynomials,
    predicted,
    regimes,
    spectra,
    weights,
)
from ntklab.lecture.tools import FigureOptions, Parts


@dataclass(frozen=True)
class Entry:
    """One figure: a table of numbers, and a picture that is drawn from that table alone.

    Attributes:
        compute: Makes the table.
        draw: Makes the picture. The first line of its docstring is the figure's summary.
        seconds: Roughly how long `compute` takes, to estimate the time remaining.
        frames: Makes the frames of an animation, if the figure has one.
    """

    compute: Callable[[FigureOptions], pd.DataFrame | Parts]
    draw: Callable[[pd.DataFrame], Figure]
    seconds: float = 2
    frames: Callable[[pd.DataFrame], Iterator[Figure]] | None = None

    @property
    def summary(self) -> str:
        return (self.draw.__doc__ or "").partition("\n")[0].removesuffix(".")


FIGURES = {
    "polynomial_fits": Entry(polynomials.fits, polynomials.draw_fits),
    "u_curve": Entry(polynomials.u_curve, polynomials.draw_u_curve, 5),
    "parameters_and_data": Entry(counts.counts, counts.draw_counts),
    "deep_double_descent": Entry(
        double_descent.trained_networks, double_descent.draw_trained_networks, 110
    ),
    "double_descent": Entry(
        double_descent.random_features, double_descent.draw_random_features, 15
    ),
    "weight_matrices": Entry(weights.matrices, weights.draw_matrices, 12, weights.matrix_frames),
    "training_loss": Entry(weights.histories, weights.draw_loss, 40),
    "weight_change": Entry(weights.histories, weights.draw_change),
    "lazy_and_mup": Entry(regimes.regimes, regimes.draw_regimes, 30),
    "solution_manifold": Entry(linearization.descents, linearization.draw_descents),
    "linearization": Entry(
        linearization.fits, linearization.draw_fits, 20, linearization.fit_frames
    ),
    "spherical_harmonics": Entry(spectra.harmonics, spectra.draw_harmonics),
    "spectrum_by_depth": Entry(spectra.depths, spectra.draw_depths, 20),
    "mode_errors": Entry(mode_errors.mode_errors, mode_errors.draw_mode_errors, 400),
    "large_d_stages": Entry(mode_errors.stages, mode_errors.draw_stages),
    "ensemble_band": Entry(predicted.ensemble_band, predicted.draw_ensemble_band, 20),
    "early_stopping": Entry(predicted.early_stopping, predicted.draw_early_stopping, 150),
    "batch_sizes": Entry(batches.batch_sizes, batches.draw_batch_sizes, 60),
    "curves_by_width": Entry(predicted.curves_by_width, predicted.draw_curves_by_width, 80),
    "overfitting": Entry(predicted.overfitting, predicted.draw_overfitting, 80),
    "lazy_to_rich": Entry(beyond.lazy_to_rich, beyond.draw_lazy_to_rich, 40),
    "catapult": Entry(beyond.catapult, beyond.draw_catapult, 15),
    "edge_of_stability": Entry(beyond.edge_of_stability, beyond.draw_edge_of_stability, 15),
    "rate_transfer": Entry(beyond.rate_transfer, beyond.draw_rate_transfer, 80),
}
