"""The theory line that a sweep stores beside its networks: at their width, and on their clock."""

import numpy as np

from ntklab.data.population import Population
from ntklab.families.network import Params
from ntklab.forecasts import formulas, training
from ntklab.forecasts.learner import KernelLearner
from ntklab.training.setup import Setup
from ntklab.variables import Table


def _forecaster(
    setup: Setup, population: Population, start: Params = None, step: float | None = None
) -> training.Forecaster:
    """The formula measures the kernel on as many points as the task has, and at least 3 P."""
    size = min(max(len(setup.points), 3 * setup.examples), formulas.MOST_POOLED)
    learner = KernelLearner(setup, population, known_start=start)
    return training.Forecaster(learner, population.pool(size).task, step)


def left_out(setup: Setup, population: Population) -> list[str]:
    """A sentence if this sweep can have no theory line."""
    reason = training.obstacle(setup.model, setup.training, setup.examples)
    if reason is None and setup.examples > (most := _forecaster(setup, population).most_examples):
        reason = f"it can be checked by simulation on at most {most:,.0f} examples"
    return [f"There is no theory line: {reason}."] if reason else []


def of_cell(
    setup: Setup, population: Population, start: Params, step: float, steps: list[int]
) -> Table:
    """The theory's variables.

    Args:
        setup: The cell's.
        population: What the sweep's task was drawn from.
        start: The initial weights of seed 0.
        step: The η of seed 0. It is that of every seed, unless each network's kernel sets its own.
        steps: The checkpoints.
    """
    is_fixed = setup.limit or setup.training.learning_rate
    forecaster = _forecaster(setup, population, start, step if is_fixed else None)
    found = forecaster.forecast(setup.examples, np.array(steps, float))
    return {
        "theory_test_error": (("step",), found.test_error),
        "theory_train_loss": (("step",), found.train_loss),
        "theory_simulated": (("step",), found.is_simulated),
        "_notes": (("_note",), np.array([f"{setup.width}: {note}" for note in found.notes], str)),
    }
