"""Train one network beside its twins, from Python.

A `Setup` is one network's model, width and training settings, with its data. The twins are the
network's linearization, `linear`, and its infinite-width limit, `limit`. A *sweep* repeats this
training over widths and seeds, and calls each pair a *cell*.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike

from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.config import SweepConfig, Training, variables
from ntklab.config.descriptions.architecture import Architecture, check_model
from ntklab.data.task import Task
from ntklab.training.history import history
from ntklab.training.probes import probes_of, variable_prefix
from ntklab.training.routine import train_seeds
from ntklab.training.setup import Setup
from ntklab.training.setup_notes import setup_notes
from ntklab.training.snapshot import TrainedWeights


@dataclass(frozen=True, repr=False)
class Trained(checks.BriefRepr):
    """The outcome of `train`.

    Attributes:
        history: The variables of a sweep, for this one width and seed. Its attribute `left_out`
            says which of them this model cannot give, and why. For a `Pretrained`, `verify` and
            `plots.laziness` take it.
        predictions: `network`, `linear` and `limit` on the test inputs, by step, point and output.
        params: The final weights, with any running statistics, in the form that the model's `init`
            gives. Use `predict`, since f(x; params) is neither centred nor scaled.
        start: The initial weights.
    """

    history: xr.Dataset
    predictions: xr.Dataset
    params: Any = field(repr=False)
    start: Any = field(repr=False)
    _fitted: TrainedWeights = field(default=None, repr=False, compare=False)  # type: ignore[assignment]

    def predict(self, x: Any) -> Float[np.ndarray, "T *positions outputs"]:
        """The function that was trained, α (f(x; w) - f(x; w₀)), on inputs scaled as the task's.

        A model with batch statistics or dropout is in evaluation mode. A `Pretrained` keeps
        f(x; w₀).
        """
        return self._fitted.predict(x)

    def features(self, x: ArrayLike) -> list[Float[np.ndarray, "T _width"]]:
        """The pre-activations of each hidden layer of an MLP, after training."""
        return self._fitted.features(x)


def train(
    net: Architecture,
    task: Task,
    width: int | None = None,
    training: Training | None = None,
    *,
    seed: int = 0,
    base_seed: int = 0,
) -> Trained:
    """Train one network beside its twins: the cell (`width`, `seed`) of a sweep.

    The task sets the number of outputs. Divergence is reported in `history.diverged`. A
    `Pretrained` needs no width.

    >>> import ntklab
    >>> task = ntklab.load_task(ntklab.Data())
    >>> trained = train(ntklab.MLP(), task, width=128)
    >>> bool(abs(trained.predict(task.x) - task.y).max() < 0.01)
    True
    """
    net, task = check_model("net", net), checks.instance("task", task, Task)
    training = checks.instance("training", training or Training(), Training)
    given = net.traits.default_widths[0] if width is None else checks.whole("width", width)
    setup = Setup.of(net, task, training, given)
    if width is None and not setup.network.is_pretrained:
        raise Refusal("train needs a width, such as width=128; only a Pretrained has none")
    seeds = [(checks.seed("base_seed", base_seed), setup.width, checks.seed("seed", seed))]
    setup.check()
    notes = list(setup_notes(setup))
    for each in notes:
        if each.is_warning:
            checks.warn(each.text)
    outcome = train_seeds(setup, seeds, probes_of([*setup.training.probes, "predictions"]))
    (record,), fitted = outcome.records, outcome.fitted()
    names = {name: f"{variable_prefix(name)}prediction" for name in outcome.descent.runners}
    outcome.descent.end()
    # The history keeps the predictions too only if the user asked for that probe.
    take = record.series.get if "predictions" in training.probes else record.series.pop
    predictions = {name: (variables.POINTS, np.array(take(key))) for name, key in names.items()}
    left_out = " ".join(each.text for each in notes if not each.is_warning)
    dataset = xr.Dataset(history(setup, record), attrs={"left_out": left_out})
    if setup.network.is_pretrained:  # one network is all that its verdict and its plots need
        config = SweepConfig(model=net, training=training, data={"source": "task"})  # type: ignore[arg-type]
        about = {"kind": "fine-tuning", "config": json.dumps(config.record())}
        dataset = dataset.assign(finished=True).assign_attrs(about)
    return Trained(
        variables.describe(dataset),
        xr.Dataset(predictions, {"step": record.steps}),
        fitted.params(),
        fitted.params(initial=True),
        replace(fitted, setup=replace(setup, limits={})),  # without the kernels that it holds
    )
