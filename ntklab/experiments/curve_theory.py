"""The theory that a learning-curve run stores beside its measurements."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from ntklab.data.population import THEORY, Draw
from ntklab.experiments.config import CurveConfig
from ntklab.forecasts import formulas, regression
from ntklab.forecasts.learner import KernelLearner
from ntklab.forecasts.regression import CheckedCurve
from ntklab.model.mlp import MLP
from ntklab.theory.curves import LearningCurve, learning_curve, tail_is_learned
from ntklab.theory.pool import Pool, held_out_curve
from ntklab.theory.sample_size import MOST_SAMPLES
from ntklab.theory.spectrum import Spectrum
from ntklab.training.setup import Setup
from ntklab.variables import Table

SPHERE_POOL = 1000  # points on which a network's kernel is measured
MOST_ROWS = 4000  # P · C, of a network's kernel in a regression


def measured_degree(config: CurveConfig) -> int:
    """The last degree in which the error is measured."""
    return max(6, len(config.data.powers) + 1)


def missing_limit(setup: Setup) -> str | None:
    """Why there is no one kernel for all widths, if there is none."""
    limit, other = setup.network.limit(), None
    if isinstance(limit, str):
        return limit
    if not isinstance(setup.model, MLP) and setup.model.shape is None:
        other, x = setup.network_at(2 * setup.width).limit(), setup.points[:2]
        if isinstance(other, str) or not np.allclose(limit.matrix(x), other.matrix(x)):
            return "this model's analytic kernel changes with its width"
    return None


def width_obstacle(config: CurveConfig) -> str | None:
    """Why the networks do not end at regression with their own initial kernel."""
    if config.model.scaling.learns_features:
        return "muP networks learn features"
    return None if config.training.is_sgd else "only sgd ends at kernel regression"


def _spectrum_table(spectrum: Spectrum, power: np.ndarray) -> Table:
    return {
        "log_eigenvalue": (("level",), spectrum.log_eigenvalues),
        "log_degeneracy": (("level",), spectrum.log_degeneracies),
        "tail": ((), np.array(spectrum.tail)),
        "target_power": (("level",), power),
        "level": (("level",), np.arange(len(power))),
    }


@dataclass(frozen=True, eq=False)
class CurveTheory:
    """The theory of one learner: kernel regression with the limit's kernel, or with a network's."""

    config: CurveConfig
    learner: KernelLearner

    @cached_property
    def points(self) -> Draw:
        """The examples on which a formula measures the kernel. Errors are in their unit."""
        population = self.learner.population
        if population.is_sphere:
            return population.pool(SPHERE_POOL, THEORY)
        return population.pool(formulas.MOST_POOLED)

    @cached_property
    def pool(self) -> Pool:
        return formulas.pool_on(self.learner, self.points.task)

    @cached_property
    def floor(self) -> float:
        return regression.FLOOR * float(np.mean(np.sum(self.points.task.y**2, axis=1)))

    def _on_pool(self, samples: Float[np.ndarray, " P"]) -> Float[np.ndarray, " P"]:
        errors, applies = np.full(len(samples), np.nan), samples < len(self.points.task.x)
        if applies.any():
            errors[applies] = held_out_curve(
                self.pool.modes, samples[applies], self.config.ridge
            ).error
        return errors

    def _checked(
        self, formula: regression.Formula, trusted: float
    ) -> tuple[CheckedCurve, CheckedCurve]:
        config, learner = self.config, self.learner
        sizes = regression.sizes_to_simulate(learner, config.samples)
        return regression.checked_curves(
            learner, formula, sizes, config.ridge, self.points.unit, self.floor, trusted
        )

    def _sizes(self) -> dict[str, np.ndarray]:
        """By the prefix of their variables: the config's sizes, and those of the plot's line."""
        samples = np.array(self.config.samples)
        return {"": samples, "fine_": np.unique(np.geomspace(samples[0], samples[-1], 120).round())}

    def _answers(self, checked: CheckedCurve, for_sizes: CheckedCurve, sizes: np.ndarray) -> Table:
        """What `--target-error` reads, and where the formula holds."""
        errors, holds = for_sizes.at(sizes)
        table: Table = {
            "expected_samples": (("expected_samples",), sizes),
            "expected_error": (("expected_samples",), errors),
            "expected_formula_holds": (("expected_samples",), holds),
            "most_simulated": ((), checked.sizes[-1]),
        }
        for prefix, samples in self._sizes().items():
            table[f"{prefix}samples"] = (f"{prefix}samples",), samples
            table[f"{prefix}formula_holds"] = (f"{prefix}samples",), checked.at(samples * 1.0)[1]
        return table

    def on_sphere(self) -> tuple[Table, list[str]]:
        """The formula of the kernel's spectrum, for comparing with experiment; and its cautions."""
        config, data, setup = self.config, self.config.data, self.learner.setup
        spectrum, initial = formulas.limit_spectra(
            setup.model, setup.training, data, self.learner.limit
        )
        top, levels = measured_degree(config), spectrum.max_degree + 1
        power = np.pad(data.powers, (0, max(levels, top + 1) - len(data.powers)))

        def curve_at(samples: np.ndarray) -> LearningCurve:
            return learning_curve(
                spectrum, power, samples, config.ridge, data.noise_var, initial=initial
            )

        trusted = min(formulas.gaussian_range(data.dim), MOST_SAMPLES)
        far = np.exp(np.arange(np.log(2000), np.log(max(trusted, 1)), 0.01)).round()
        if len(far):
            far = far[
                ~np.logical_or.accumulate(tail_is_learned(spectrum, far, curve_at(far).kappa))
            ]
        checked, for_sizes = self._checked(lambda samples: curve_at(samples).error, trusted)
        reach = max(checked.sizes[-1], min(trusted, 2000))
        table = self._answers(checked, for_sizes, np.unique(np.r_[np.arange(1, reach + 1), far]))
        curve, fine = map(curve_at, self._sizes().values())
        by_degree = ("samples", "degree")
        return table | _spectrum_table(spectrum, power[:levels]) | {
            "theory_error": (("samples",), curve.error),
            "fine_theory_error": (("fine_samples",), fine.error),
            "theory_error_in_degree": (by_degree, curve.error_in_degree[:, : top + 1]),
            "theory_error_from_degree": (by_degree, curve.error_from_degree[:, : top + 1]),
            "fine_theory_error_in_degree": (
                ("fine_samples", "degree"),
                fine.error_in_degree[:, : top + 1],
            ),
            "degree": (("degree",), np.arange(top + 1)),
        }, list(curve.notes)

    def on_rows(self) -> Table:
        """The formula of the rows' Gram matrix, where a simulation bears it out."""
        (checked, for_sizes), modes = self._checked(self._on_pool, 0), self.pool.modes
        table = self._answers(
            checked, for_sizes, np.unique(np.geomspace(1, checked.sizes[-1], 150).round())
        )
        for prefix, samples in self._sizes().items():
            table[f"{prefix}theory_error"] = (f"{prefix}samples",), checked.at(samples * 1.0)[0]
        if modes.noise:
            overlap = np.zeros(len(modes.power)) if modes.overlap is None else modes.overlap
            table["flip_overlap"] = ("level",), overlap
            table["label_variance"] = (), np.array(modes.noise)
            table["flip_distance"] = (), np.array(modes.distance)
        return table | _spectrum_table(modes.spectrum, modes.power)

    def at_finite_width(self, samples: int) -> dict[str, float | bool]:
        """For a network's kernel: the formula of one hidden layer on the sphere, or else that of a
        measured kernel, checked by simulation. NaN where that would be too large."""
        config, data, setup = self.config, self.config.data, self.learner.setup
        if formulas.has_spectrum(setup.model, setup.training, data):
            spectrum = formulas.spectrum_at(setup.model, data.dim, len(data.powers), setup.width)
            curve = learning_curve(spectrum, data.powers, [samples], config.ridge, data.noise_var)
            has_failed = any("converged" in note for note in curve.notes)
            return {"width_theory_error": np.nan if has_failed else curve.error.item()}
        if samples > min(self.learner.most_examples, MOST_ROWS // self.learner.coupled):
            return {"width_theory_error": np.nan}
        formula = self._on_pool(np.array([float(samples)]))
        estimate = regression.simulated(
            self.learner, samples, config.ridge, formula.item(), self.points.unit, self.floor
        )
        error, is_simulated = estimate.checked(formula, self.floor)
        return {"width_theory_error": error.item(), "width_theory_simulated": is_simulated.item()}
