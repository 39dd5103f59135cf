"""What a user should know about a set-up before trusting its numbers."""

import numpy as np

from ntklab.data.task import Task
from ntklab.model.mlp import MLP
from ntklab.training.options import Training


def advice(net: MLP, task: Task, training: Training) -> list[str]:
    """A sentence for each thing that makes this set-up differ from the lecture's."""
    notes = []
    if training.optimizer != "sgd":
        notes.append(
            f"{training.optimizer} is not linear in the gradient, so no fixed kernel describes it, "
            "and there are no twins. Its step is used as given, at any output scale."
        )
    if not training.center and training.output_scale > 2 and net.parameterization != "mup":
        notes.append(
            "This is not lazy training: without centring, a large output scale magnifies the "
            "initial function too, and the weights must move as far as ever to cancel it. "
            "Set training.center to true."
        )
    typical = np.sqrt(np.mean(task.x**2))
    if not 0.05 <= typical <= 5:
        notes.append(
            f"The inputs' scale is {typical:.3g} (root mean square), and the network expects about "
            "1; the biases are out of proportion, and the fit may be poor. Standardize the inputs."
        )
    return notes
