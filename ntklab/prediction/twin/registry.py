"""The ways to predict a run's linear twin. Sweeps, learning curves and `predict` ask this list.

A `Plan` describes one network's training: its model, width, optimizer and the data's sizes.

A `Forecaster` predicts the errors of a network's linear twin: its linearization, trained by itself.
"""

from ntklab._util.checks import Refusal
from ntklab.prediction.twin.descent import DescentForecaster
from ntklab.prediction.twin.fine_tuning import FineTuningForecaster
from ntklab.prediction.twin.forecaster import Forecaster
from ntklab.prediction.twin.regression import RegressionForecaster
from ntklab.training.plan import Plan

# To add one, add a row with its `Forecaster`. The first that applies is used.
FORECASTERS: tuple[type[Forecaster], ...] = (
    DescentForecaster,
    RegressionForecaster,
    FineTuningForecaster,
)


def _candidates(plan: Plan) -> list[type[Forecaster]]:
    """The forecasters that predict what the plan needs: each step, or the end of training."""
    needed = plan.runs_to_convergence, plan.network.is_pretrained
    return [f for f in FORECASTERS if (f.predicts_convergence, f.takes_pretrained) == needed]


def why_no_forecast(plan: Plan) -> str | None:
    """If nothing predicts this run: the first candidate's reason, as the end of a sentence."""
    reasons = [each.why_not(plan) for each in _candidates(plan)]
    return reasons[0] if all(reasons) else None


def forecaster_for(plan: Plan) -> type[Forecaster]:
    """The first forecaster that predicts this run. If there is none, the run is refused."""
    if reason := why_no_forecast(plan):
        raise Refusal(f"the theory cannot predict this run: {reason}")
    return next(each for each in _candidates(plan) if each.why_not(plan) is None)
