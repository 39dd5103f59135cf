"""The ways to predict a run. Sweeps, learning curves and `predict` all ask this list."""

from pkgutil import resolve_name

from ntklab._util.checks import Refusal
from ntklab.prediction.twin.forecaster import Forecaster
from ntklab.training.plan import Plan

# To add one, add a row that names its `Forecaster`. The first that applies is used.
FORECASTERS = (
    "ntklab.prediction.twin.descent:DescentForecaster",
    "ntklab.prediction.twin.regression:RegressionForecaster",
    "ntklab.prediction.twin.fine_tuning:FineTuningForecaster",
)


def _candidates(plan: Plan) -> list[type[Forecaster]]:
    """The forecasters that predict what the plan needs: each step, or the end of training."""
    every, needed = (
        map(resolve_name, FORECASTERS),
        (plan.runs_to_convergence, plan.network.is_pretrained),
    )
    return [each for each in every if (each.predicts_convergence, each.takes_pretrained) == needed]


def why_no_forecast(plan: Plan) -> str | None:
    """If nothing predicts this run: the first candidate's reason, as the end of a sentence."""
    reasons = [each.why_not(plan) for each in _candidates(plan)]
    return reasons[0] if all(reasons) else None


def forecaster_for(plan: Plan) -> type[Forecaster]:
    """The first forecaster that predicts this run. If there is none, the run is refused."""
    if reason := why_no_forecast(plan):
        raise Refusal(f"the theory cannot predict this run: {reason}")
    return next(each for each in _candidates(plan) if each.why_not(plan) is None)
