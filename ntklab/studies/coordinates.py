"""The coordinate check of the model that a sweep's config describes, on that config's data.

The check takes a few training steps at several widths, and tests whether the size of each layer's
result, and of its change, scales with the width as muP or NTK scaling requires. `model.rescale`
names the one of those two that ntklab imposes on the user's model, through a `Growth`.
"""

from dataclasses import replace
from typing import cast

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.config import SweepConfig
from ntklab.config.descriptions.custom import Model
from ntklab.data.sources import load_task
from ntklab.networks.adapters import vetting
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.scaling.check import check_at_usual_widths
from ntklab.networks.scaling.growth import Growth
from ntklab.networks.scaling.network import traces_of
from ntklab.networks.scaling.subject import Subject
from ntklab.theory.coordinates import CoordinateCheck
from ntklab.training.setup import Setup, numerics


def check_config(config: SweepConfig) -> CoordinateCheck:
    """Check a config's model under its optimizer, at its learning rate and widths if it sets them.

    Without `model.rescale` the model is checked as it is written, against muP.
    """
    model, training = cast(Model, config.model), config.training
    if not references.is_code(model.source):
        raise Refusal("name your own model, with --model.source file.py:build")
    if config.grid or references.is_code(training.optimizer):
        raise Refusal(
            "this checks one model under a built-in optimizer. For a grid, run a sweep of a few "
            "steps and verify it; for your own optimizer, call ntklab.coordinate_check"
        )
    task = load_task(config.data, base_seed=config.base_seed)
    as_written = replace(model, rescale=None)
    setup = Setup.of(as_written, task, replace(training, trainable=None), model.base_width)
    spec = cast(FunctionNetwork, setup.network.evaluation).spec
    widths = None if config.widths == model.traits.default_widths else config.widths
    with numerics(training), vetting.as_refusals(references.name_of(model.source), spec):
        traces = traces_of(cast(Model, setup.model), spec)
        subject = Subject(
            traces=traces,
            growth=Growth(traces) if model.rescale else None,
            a=-model.scaling.output_power if model.rescale else 1,
            optimizer=training.optimizer,
            x=setup.first_points(setup.compared_count),
            learning_rate=training.learning_rate,
        )
        return check_at_usual_widths(subject, widths)
