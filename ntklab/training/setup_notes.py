"""What a user should know about a setup before it is trained.

A `Setup` is one network's model, width and training settings, with its data. A network's twins are
trained beside it: the linear twin is its linearization, and the limit twin uses the infinite-width
NTK. `setup.is_compared` says whether twins are asked for. `setup.subtracted` is the share of the
initial output that centring takes off. A "shrinking" limit twin follows a weight decay toward zero,
and `scaling.learns_features` holds under muP.
"""

from collections.abc import Iterator, Sequence

from ntklab._util import checks, references
from ntklab._util.notes import Note, note, warning
from ntklab.data.task import root_mean_square
from ntklab.networks.pretrained import PretrainedNetwork
from ntklab.training.setup import Setup
from ntklab.training.stability import batch_noise_warning


def _may_swing_through_zero(setup: Setup) -> bool:
    """Whether the decay of the limit twin's weights is underdamped: η · decay > (1 - √β)²."""
    training = setup.training
    if not (setup.limit_twin == "shrinking" and training.momentum and setup.limit):
        return False
    rate = training.learning_rate or setup.learning_rate_for(setup.limit.curvature)
    return bool(rate * training.decay > (1 - training.momentum**0.5) ** 2)


def _warnings(setup: Setup) -> Iterator[Note]:
    """Warnings on settings that spoil lazy training, its stability or its measurement."""
    training, learns_features = setup.training, setup.model.scaling.learns_features
    if not setup.subtracted and training.output_scale > 2 and not learns_features:
        yield warning(
            "scaled_but_not_centred",
            "This is not lazy training: without centring, a large output scale magnifies the "
            "initial function too, and the weights must move as far as ever to cancel it. "
            "Set training.center to true.",
        )
    if diverges := batch_noise_warning(setup):
        yield diverges
    if _may_swing_through_zero(setup):
        yield warning(
            "underdamped_decay",
            "With this learning rate and momentum, the decay is strong enough to swing the weights "
            "through zero. The limit twin cannot follow them there, and is then marked as "
            "diverged; lower training.weight_decay or training.momentum.",
        )
    if training.precision != "highest" and training.dtype == "float32" and training.compare:
        wording = (
            "With training.precision {precision}, a GPU or TPU multiplies in TF32 or bfloat16. "
            "Their rounding, 0.1% or more, swamps linear_gap and kernel_drift in wide networks; "
            "use highest for those."
        )
        yield warning("reduced_precision", wording, precision=training.precision)
    size = root_mean_square(setup.task.x) if setup.model.traits.expects_unit_inputs else 1
    if not 0.05 <= size <= 5:
        wording = (
            "The inputs' scale is {size:.3g} (root mean square), and the network expects about 1; "
            "the biases are out of proportion, and the fit may be poor. Standardize the inputs."
        )
        yield warning("input_scale", wording, size=size)


def zero_start_notes(layers: Sequence[int | str]) -> Iterator[Note]:
    """For a fine-tuning or a user's own loop: a note on any `layers` that start at zero."""
    if layers:
        wording = "These weights start at zero, so their layer_weight_change is absolute: {names}."
        yield note("zero_start", wording, names=checks.listed(layers, 4))


def _adaptive_note(setup: Setup) -> Note:
    """How an optimizer other than sgd differs from plain gradient descent."""
    wording, scaling = (
        "The rate of {optimizer} is used as given, at any output scale.",
        setup.model.scaling,
    )
    if not (scaling.learns_features or scaling.is_rescaled or setup.network.is_pretrained):
        wording += (
            " An adaptive optimizer with a fixed rate has no lazy limit: it moves every weight by "
            "about that rate, at any width."
        )
    return note("not_sgd", wording, optimizer=references.short_name(setup.training.optimizer))


def directions_note(outputs: int, directions: int) -> Note:
    """The note on a kernel that is estimated from random directions."""
    wording = (
        "The kernel's mean over the {outputs} outputs of an example is estimated from "
        "{directions} random directions, which are the same at every step."
    )
    return note("directions", wording, outputs=outputs, directions=directions)


def setup_notes(setup: Setup) -> Iterator[Note]:
    """The warnings on a setup; and a note for each variable of a sweep that it cannot give."""
    yield from _warnings(setup)
    if not setup.training.is_sgd and setup.training.compare:
        yield _adaptive_note(setup)
    if (narrow := setup.network.evaluation.bottlenecks) and not setup.model.scaling.learns_features:
        wording = (
            "The width is narrowed to a fixed size at {layers}, and wide layers follow. Under NTK "
            "scaling such a layer moves by order 1, so this network is lazy at no width."
        )
        yield warning("bottleneck", wording, layers=checks.listed(narrow, 3))
    if isinstance(network := setup.network, PretrainedNetwork):
        yield from zero_start_notes(network.zero_layers)
    elif setup.is_compared and (reason := setup.why_no_limit_twin):
        missing = "limit twin" if setup.network.limit else "limit twin, and no kernel_error"
        wording = "There is no {missing}: {reason}."
        yield note("no_limit_twin", wording, missing=missing, reason=reason)
    if setup.network.has_modes:
        wording = (
            "The model has a training mode. The test error, the accuracies and the predictions are "
            "those of evaluation mode. All else is measured in training mode, on fixed batches of "
            "{batch} and under one fixed random key."
        )
        yield note("training_mode", wording, batch=setup.batch)
    elif "batch_stats" in network.other_collections and not network.is_pretrained:
        wording = (
            "The model is trained in evaluation mode, as it is written, so its running statistics "
            "never change. To train as usual, give its __call__ a keyword train, and pass that on."
        )
        yield note("evaluation_mode", wording)
    if held := [name for name in network.other_collections if name != "batch_stats"]:
        wording = (
            'What stands beside "params" is not trained: {names}. If it holds weights, name it in '
            "training.trainable."
        )
        yield note("other_collections", wording, names=checks.listed(held, 4))
    if setup.is_compared and (directions := setup.network.layout.directions):
        yield directions_note(setup.outputs, directions)
    if setup.is_compared and not (network.has_preactivations or network.is_pretrained):
        wording = (
            "There is no feature_change, because ntklab knows the last hidden layer only of an "
            "MLP. The verdict rests on kernel_drift and linear_gap."
        )
        yield note("no_features", wording)
