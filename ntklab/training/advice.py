"""What a user should know about a set-up before trusting its numbers."""

import numpy as np

from ntklab import references
from ntklab.model.mlp import MLP
from ntklab.training.setup import Setup, limit_twin


def _may_swing_through_zero(setup: Setup) -> bool:
    """Whether the decay of the limit twin's weights is underdamped: η λ > (1 - √β)²."""
    training, points = setup.training, setup.examples + len(setup.task.x_test)
    if not (setup.compared and training.shrinks and training.momentum and setup.limit):
        return False
    if isinstance(limit_twin(setup.network, training, setup.examples, points), str):
        return False
    step = training.learning_rate or setup.step_size(setup.limit.curvature)
    return bool(step * training.decay > (1 - training.momentum**0.5) ** 2)


def cautions(setup: Setup) -> list[str]:
    """A sentence for each thing that makes this set-up differ from the lecture's."""
    training, scaling, notes = setup.training, setup.model.scaling, []
    if not training.is_sgd:
        name = references.short_name(training.optimizer)
        known = "may not be" if references.is_code(training.optimizer) else "is not"
        notes.append(
            f"{name} {known} linear in the gradient, so no fixed kernel describes it, and there is "
            "no limit twin. Its step is used as given, at any output scale."
            + " An adaptive optimizer with a fixed step has no lazy limit: it moves every weight "
            "by about that step, at any width." * (not scaling.learns_features)
        )
    if not training.center and training.output_scale > 2 and not scaling.learns_features:
        notes.append(
            "This is not lazy training: without centring, a large output scale magnifies the "
            "initial function too, and the weights must move as far as ever to cancel it. "
            "Set training.center to true."
        )
    if _may_swing_through_zero(setup):
        notes.append(
            "With this step and momentum, the decay is strong enough to swing the weights through "
            "zero. The limit twin cannot follow them there, and is then marked as diverged; lower "
            "training.weight_decay or training.momentum."
        )
    if training.precision != "highest" and training.dtype == "float32":
        notes.append(
            f"With training.precision {training.precision}, a GPU or TPU multiplies in TF32 or "
            "bfloat16. Their rounding, 0.1% or more, swamps linear_gap and kernel_drift in wide "
            "networks; use highest for those."
        )
    typical = np.linalg.norm(setup.task.x) / setup.task.x.size**0.5
    if not 0.05 <= typical <= 5 and not references.is_code(setup.model.source):
        notes.append(
            f"The inputs' scale is {typical:.3g} (root mean square), and the network expects about "
            "1; the biases are out of proportion, and the fit may be poor. Standardize the inputs."
        )
    return notes


def left_out(setup: Setup) -> list[str]:
    """A sentence for each thing that a sweep of the MLP has, and this one cannot."""
    notes, points = [], setup.examples + len(setup.task.x_test)
    if isinstance(reason := limit_twin(setup.network, setup.training, setup.examples, points), str):
        also = ", and no kernel_error" if isinstance(setup.network.limit(), str) else ""
        notes.append(f"There is no limit twin{also}: {reason}.")
    if not isinstance(setup.model, MLP):
        notes.append(
            "There is no feature_change or coordinate check, because ntklab knows the hidden "
            "layers only of an MLP. The verdict rests on kernel_drift."
        )
    return notes
