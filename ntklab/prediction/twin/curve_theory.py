"""The theory at infinite width that a learning curve stores beside its measurements.

The *formula* is kernel regression's test error as predicted from the kernel's spectrum
(`learning_curve`). A simulation of regression on random training sets checks it. On the sphere, the
inputs are random points of a sphere, and a *degree* is that of the spherical harmonics. The
dimension `level` indexes the eigenvalues. The results are named arrays for the run's dataset.
"""

import numpy as np

from ntklab._util.notes import Note, warning
from ntklab.config import CurveConfig
from ntklab.config.variables import NamedArrays
from ntklab.data.population import Population
from ntklab.prediction.sample_size import MOST_SAMPLES
from ntklab.prediction.twin import formulas
from ntklab.prediction.twin.regression import CheckedCurve, RegressionForecaster
from ntklab.theory.curves import LearningCurve, learning_curve, tail_is_learned
from ntklab.theory.spectrum import Spectrum
from ntklab.training.plan import Plan

LINE_POINTS = 120  # the most numbers of examples at which a plot's theory line is computed
SEARCHED_SIZES = 150  # on a data set, `--target-error` chooses among so many numbers of examples


def last_measured_degree(config: CurveConfig) -> int:
    """The last degree in which a curve on the sphere measures the error.

    It is 6, or two beyond the target's last degree if that is more.
    """
    return max(6, len(config.data.powers) + 1)


def _sizes_by_prefix(config: CurveConfig) -> dict[str, np.ndarray]:
    """The measured numbers of examples, under "", and a dense set for the plot, under "fine_".

    Those keys begin the names of the variables at these sizes.
    """
    samples = np.array(config.samples)
    return {
        "": samples,
        "fine_": np.unique(np.geomspace(samples[0], samples[-1], LINE_POINTS).round()),
    }


def _spectrum_arrays(spectrum: Spectrum, power: np.ndarray) -> NamedArrays:
    return {
        "log_eigenvalue": (("level",), spectrum.log_eigenvalues),
        "log_degeneracy": (("level",), spectrum.log_degeneracies),
        "tail": ((), np.array(spectrum.tail)),
        "target_power": (("level",), power),
        "level": (("level",), np.arange(len(power))),
    }


def _checked_arrays(
    config: CurveConfig, checked: CheckedCurve, strict: CheckedCurve, searched: np.ndarray
) -> NamedArrays:
    """The variables that say where the formula holds, and the errors for `--target-error`.

    `searched` holds the numbers of examples among which `--target-error` chooses. `checked` accepts
    the formula within 10% of a simulation. `strict` accepts it only within the simulation's noise,
    and its values are stored as `expected_*`.
    """
    errors, holds = strict.at(searched)
    arrays: NamedArrays = {
        "expected_samples": (("expected_samples",), searched),
        "expected_error": (("expected_samples",), errors),
        "expected_formula_holds": (("expected_samples",), holds),
        "most_simulated": ((), checked.sizes[-1]),
    }
    for prefix, samples in _sizes_by_prefix(config).items():
        arrays[f"{prefix}samples"] = (f"{prefix}samples",), samples
        arrays[f"{prefix}formula_holds"] = (f"{prefix}samples",), checked.at(samples).holds
    return arrays


def _on_sphere(
    config: CurveConfig, forecaster: RegressionForecaster
) -> tuple[NamedArrays, list[Note]]:
    """The theory on the sphere, from the kernel's exact spectrum.

    The formula is stored even where a simulation disagrees, since the experiment is there to test
    it. Return the variables, and warnings on where the formula is out of its range.
    """
    data, (spectrum, initial) = config.data, formulas.spectra_of(forecaster.learner)
    top, levels = last_measured_degree(config), spectrum.max_degree + 1
    power = np.pad(data.powers, (0, max(levels, top + 1) - len(data.powers)))

    def curve_at(samples: np.ndarray) -> LearningCurve:
        ridge, noise = config.ridge, data.noise_var
        return learning_curve(spectrum, power, samples, ridge, noise, initial=initial)

    # `--target-error` searches every size up to 2,000. Beyond that it goes in steps of 1%, as far
    # as the formula can be trusted.
    trusted = min(formulas.gaussian_range(data.dim), MOST_SAMPLES)
    far = np.exp(np.arange(np.log(2000), np.log(max(trusted, 1)), 0.01)).round()
    if len(far):  # drop the sizes from the first at which degrees beyond the spectrum are learned
        far = far[~np.logical_or.accumulate(tail_is_learned(spectrum, far, curve_at(far).kappa))]
    asked = config.samples
    checked, strict = forecaster.checked_curves(lambda p: curve_at(p).error, asked, trusted)
    near = np.arange(1, max(checked.sizes[-1], min(trusted, 2000)) + 1)
    arrays = _checked_arrays(config, checked, strict, np.unique(np.r_[near, far]))

    curves = {prefix: curve_at(samples) for prefix, samples in _sizes_by_prefix(config).items()}
    for prefix, curve in curves.items():
        dims = (f"{prefix}samples", "degree")
        arrays[f"{prefix}theory_error"] = dims[:1], curve.error
        arrays[f"{prefix}theory_error_in_degree"] = dims, curve.error_in_degree[:, : top + 1]
    from_degree = curves[""].error_from_degree[:, : top + 1]
    arrays["theory_error_from_degree"] = ("samples", "degree"), from_degree
    arrays["degree"] = ("degree",), np.arange(top + 1)
    notes = [warning("formula_range", "{doubt}", doubt=doubt) for doubt in curves[""].notes]
    return arrays | _spectrum_arrays(spectrum, power[:levels]), notes


def _on_data_set(config: CurveConfig, forecaster: RegressionForecaster) -> NamedArrays:
    """The theory on a finite data set, from the spectrum of its Gram matrix.

    Where a simulation of kernel regression disagrees with the formula, the simulation is stored.
    """
    checked, strict = forecaster.checked_curves(forecaster.pool_formula, config.samples, trusted=0)
    searched = np.unique(np.geomspace(1, checked.sizes[-1], SEARCHED_SIZES).round())
    modes = forecaster.pool.modes
    arrays = _checked_arrays(config, checked, strict, searched)
    for prefix, samples in _sizes_by_prefix(config).items():
        arrays[f"{prefix}theory_error"] = (f"{prefix}samples",), checked.at(samples).error
    if modes.noise:  # store the formula's terms for label noise; see `theory.pool.Modes`
        overlap = np.zeros(len(modes.power)) if modes.overlap is None else modes.overlap
        arrays["flip_overlap"] = ("level",), overlap
        arrays["label_variance"] = (), np.array(modes.noise)
        arrays["flip_distance"] = (), np.array(modes.distance)
    return arrays | _spectrum_arrays(modes.spectrum, modes.power)


def theory_at_infinite_width(
    config: CurveConfig, plan: Plan, population: Population
) -> tuple[NamedArrays, list[Note]]:
    """The variables that hold the theory of kernel regression, and any doubts about its range."""
    forecaster = RegressionForecaster(plan, population, is_infinite=True)
    if population.is_sphere:
        return _on_sphere(config, forecaster)
    return _on_data_set(config, forecaster), []
