"""The figures, in the lecture's order."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ntklab._util import checks
from ntklab.lecture import (
    batches,
    beyond,
    counts,
    double_descent,
    linearization,
    mode_errors,
    narrow_to_wide,
    polynomials,
    population,
    predicted,
    regimes,
    spectra,
    weights,
)
from ntklab.lecture.figure import LectureFigure

STANDARD = Path(__file__).with_name("standard")  # each figure's table, with no setting changed

FIGURES: dict[str, type[LectureFigure]] = {
    "polynomial_fits": polynomials.PolynomialFits,
    "u_curve": polynomials.UCurve,
    "parameters_and_data": counts.ParametersAndData,
    "deep_double_descent": double_descent.DeepDoubleDescent,
    "double_descent": double_descent.DoubleDescent,
    "weight_matrices": weights.WeightMatrices,
    "training_loss": weights.TrainingLoss,
    "weight_change": weights.WeightChange,
    "lazy_and_mup": regimes.LazyAndMup,
    "solution_manifold": linearization.SolutionManifold,
    "linearization": linearization.Linearization,
    "spherical_harmonics": spectra.SphericalHarmonics,
    "spectrum_by_depth": spectra.SpectrumByDepth,
    "mode_errors": mode_errors.ModeErrors,
    "large_d_stages": mode_errors.LargeDStages,
    "population_code": population.PopulationCode,
    "ensemble_band": predicted.EnsembleBand,
    "early_stopping": predicted.EarlyStopping,
    "batch_sizes": batches.BatchSizes,
    "curves_by_width": predicted.CurvesByWidth,
    "overfitting": predicted.Overfitting,
    "lazy_to_rich": beyond.LazyToRich,
    "catapult": beyond.Catapult,
    "edge_of_stability": beyond.EdgeOfStability,
    "rate_transfer": beyond.RateTransfer,
    "narrow_to_wide": narrow_to_wide.NarrowToWide,
}


def chosen_figures(names: Sequence[str]) -> list[str]:
    """These figures' names in the lecture's order; or all, if there are none."""
    names = checks.each(partial(checks.choice, options=FIGURES), least=0)("the figures", names)
    return [name for name in FIGURES if name in names or not names]
