"""Every variable of a run, declared once. Datasets, summaries, plots and the docs read this.

A variable is an array in the xarray dataset of a run's results. A run is made of cells, such as one
width and seed. A *sweep* trains across widths or output scales α, a *curve* across numbers of
examples, and a *watch* measures inside the user's own loop. Two *twins* train beside each network:
the linear twin is its linearization at w₀, and the limit twin descends under the infinite-width
NTK. In a curve, "the formula" is the spectral theory of kernel regression's test error, and a
*level* is a set of the kernel's modes that share one eigenvalue.
"""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

NamedArrays = dict[str, tuple[tuple[str, ...], np.ndarray]]
"""Arrays with their dimensions, by name. One that is named after its dimension is a coordinate."""


class Variable(NamedTuple):
    """The declaration of one variable.

    Attributes:
        dims: Its dimensions, besides those of the cells.
        label: Its name in the title of a plot.
        meaning: What it is, for the docs and for the dataset's attributes.
        formula: What the axis of a plot shows, where the label does not say enough.
        probe: The name in `training.probes` that asks for it, if it is optional.
        shared: Whether it is the same for every seed or trial, and so lacks that dimension.
    """

    dims: tuple[str, ...]
    label: str
    meaning: str
    formula: str = ""
    probe: str | None = None
    shared: bool = False


STEP, LAYER, POINTS = ("step",), ("step", "layer"), ("step", "point", "output")
WEIGHT_CHANGE, RMS = "‖w − w₀‖ / ‖w₀‖", "RMS difference"
# Differences of nearly equal numbers, which rounding can swamp: relative ones, and absolute ones.
DRIFTS, GAPS = ("feature_change", "kernel_drift"), ("linear_gap", "limit_gap")
EPSILONS = 10  # a difference below so many machine epsilons is at the level of rounding
TWINS = {"linear": "the linear twin", "limit": "the limit twin"}

SCORES = {
    "train_loss": Variable(STEP, "Training loss", "The mean loss on the training set"),
    "test_error": Variable(STEP, "Test error", "The mean loss on the test set"),
    "train_accuracy": Variable(
        STEP, "Training accuracy", "The share of training labels that are hit"
    ),
    "test_accuracy": Variable(STEP, "Test accuracy", "The share of test labels that are hit"),
    "prediction": Variable(
        POINTS, "Prediction", "The outputs on the test inputs", probe="predictions"
    ),
    "diverged": Variable((), "Diverged", "Whether the loss blew up, or ended above its start"),
}
OF_TWINS = {
    f"{twin}_{name}": score._replace(
        label=f"{score.label} of {words}", meaning=f"{score.meaning}, for {words}"
    )
    for twin, words in TWINS.items()
    for name, score in SCORES.items()
}
OF_SWEEPS = {
    **SCORES,
    "step_loss": Variable(
        ("every_step",), "Batch loss", "The mean loss on each step's batch, before that step"
    ),
    "weight_change": Variable(
        STEP, "Weight change", "The relative change of all weights and biases", WEIGHT_CHANGE
    ),
    "layer_weight_change": Variable(
        LAYER,
        "Weight change",
        "The same by layer, or by named parameter. For one that starts at zero it is NaN, but in a "
        "fine-tuning or a watch it is the absolute change",
        WEIGHT_CHANGE,
    ),
    "weight_distance": Variable(
        STEP,
        "Distance moved",
        "The absolute change of all weights",
        "‖w − w₀‖",
    ),
    "layer_distance": Variable(
        LAYER, "Distance moved", "The absolute change by layer, or by named parameter", "‖w − w₀‖"
    ),
    "feature_change": Variable(
        STEP,
        "Feature change",
        "The relative change of the last hidden layer's pre-activations",
        "‖z − z₀‖ / ‖z₀‖",
    ),
    "preactivation_change": Variable(
        LAYER,
        "Change in pre-activations",
        "The RMS change of each layer's pre-activations, or of each named weight's product, lookup "
        "or sum; the model's output last: the coordinate check",
        "RMS of z − z₀",
    ),
    "output_change": Variable(
        STEP,
        "Output change",
        "The RMS distance of the network from its start, on the test inputs or a watch's",
        RMS,
    ),
    "kernel_error": Variable(
        (),
        "Initial kernel error",
        "The initial empirical NTK's relative distance from the analytic one",
        "‖K₀ − K∞‖ / ‖K∞‖",
    ),
    "kernel_drift": Variable(
        STEP, "Kernel drift", "The relative change of the empirical NTK", "‖K − K₀‖ / ‖K₀‖"
    ),
    "linearization_error": Variable(
        STEP,
        "Linearization error",
        "The share of the function's change that its linearization at the same weights misses",
        "‖Δf − J₀ Δw‖ / ‖Δf‖",
    ),
    "linear_gap": Variable(
        STEP,
        "Gap to the linear twin",
        "The RMS distance from the network to its linearization, on the test inputs",
        RMS,
    ),
    "limit_gap": Variable(
        STEP,
        "Gap to the limit twin",
        "The RMS distance from the network to descent under the analytic NTK, on the test inputs",
        RMS,
    ),
    "learning_rate": Variable(
        (), "Learning rate η", "The learning rate, before its schedule and its division by α²"
    ),
    "top_eigenvalue": Variable(
        (), "Top eigenvalue", "λ_max of the kernel that sets the default learning rate"
    ),
    "initial_kernel_norm": Variable(
        (), "Initial kernel's norm", "‖K₀‖, which tells whether the seeds are different networks"
    ),
    "rounding": Variable(
        (), "Rounding level", "The RMS difference of outputs that rounding could account for"
    ),
    "weight_decay": Variable((), "Weight decay", "The decay in use, if there is one"),
    "theory_test_error": Variable(
        STEP,
        "Predicted test error",
        "The theory's test error at this width, averaged over training sets",
        shared=True,
    ),
    "theory_test_error_std": Variable(
        STEP,
        "Spread between training sets",
        "The standard deviation of that error between sweeps that each have one training set",
        shared=True,
    ),
    "theory_test_accuracy": Variable(
        STEP, "Predicted test accuracy", "For classes: the simulated test accuracy", shared=True
    ),
    "theory_train_loss": Variable(
        STEP, "Predicted training loss", "The theory's training loss", shared=True
    ),
    "theory_simulated": Variable(
        STEP,
        "Simulated",
        "Whether that test error is a simulation's, since no formula was close",
        shared=True,
    ),
    "sharpness": Variable(
        STEP,
        "Sharpness",
        "The top eigenvalue of the cost's Hessian, over α²: full-batch descent is stable below 2/η",
        probe="sharpness",
    ),
    "kernel_eigenvalue": Variable(
        ("step", "rank"),
        "Kernel eigenvalue",
        "The leading eigenvalues of the empirical NTK on the training set",
        probe="spectrum",
    ),
    "alignment": Variable(
        STEP,
        "Alignment",
        "The cosine between the empirical NTK and yyᵀ, on the training set",
        "⟨K, yyᵀ⟩ / ‖K‖ ‖yyᵀ‖",
        probe="alignment",
    ),
    "centred_alignment": Variable(
        STEP,
        "Centred alignment",
        "The same, with the labels and the kernel centred over the examples",
        "⟨K, yyᵀ⟩ / ‖K‖ ‖yyᵀ‖, centred",
        probe="alignment",
    ),
    "weights": Variable(
        ("step", "parameter"),
        "Weights",
        "All parameters, flattened in the order of jax.tree.leaves",
        probe="weights",
    ),
    "kernel_drift_se": Variable(
        STEP, "Error of the drift", "Watch: its standard error over the examples, by the jackknife"
    ),
    "linearization_error_se": Variable(
        STEP, "Error of the linearization error", "Watch: the same for `linearization_error`"
    ),
    "initial_loss": Variable((), "Initial loss", "Watch: the mean loss at the initial weights"),
    "scaling_doubt": Variable(
        (),
        "Doubt",
        "Text, in runs of earlier releases: a mistake in a rescaled model, which is now refused",
        shared=True,
    ),
    "behind_bottlenecks": Variable(
        (),
        "Behind bottlenecks",
        "Text: a rescaled model's layers at or behind a fixed-size inner one, each on a line",
        shared=True,
    ),
    "input_dim": Variable((), "Features", "The number of input features", shared=True),
    "examples": Variable((), "Examples", "The number of training examples", shared=True),
    "outputs": Variable((), "Outputs", "The number of outputs", shared=True),
    "finished": Variable((), "Finished", "False for a cell that is not stored yet"),
}
OF_CURVES = {
    "converged": Variable((), "Converged", "Whether training had stopped changing"),
    "ill_conditioned": Variable(
        (), "Ill-conditioned", "Whether kernel regression's matrix was nearly singular"
    ),
    "steps_taken": Variable((), "Steps", "How long the network trained"),
    "error_in_degree": Variable(
        ("degree",),
        "Error in degree k",
        "Sphere: an unbiased estimate from pairs of test points, so it can be negative; NaN where"
        " the test set is too small",
    ),
    "width_theory_error": Variable(
        (),
        "Predicted error at this width",
        "The theory for the tangent kernel of a network this wide",
        shared=True,
    ),
    "width_theory_simulated": Variable(
        (), "Simulated", "Whether that is a simulation's, since the formula was off", shared=True
    ),
    "theory_error": Variable(
        ("samples",),
        "Predicted error",
        "The theory at infinite width; its `fine_` version draws the line",
    ),
    "formula_holds": Variable(
        ("samples",),
        "The formula holds",
        "Whether a simulation confirms the formula; it has `fine_` and `expected_` versions",
    ),
    "expected_error": Variable(
        ("expected_samples",),
        "Expected error",
        "The checked answer at many sizes, which `--target-error` reads",
    ),
    "most_simulated": Variable((), "Most simulated", "The largest size that was simulated"),
    "theory_error_in_degree": Variable(
        ("samples", "degree"),
        "Predicted error in degree k",
        "What an experiment should measure in each degree",
    ),
    "theory_error_from_degree": Variable(
        ("samples", "degree"),
        "Predicted error from degree k",
        "What each degree of the target causes",
    ),
    "log_eigenvalue": Variable(
        ("level",), "log λ", "The kernel's spectrum, by degree or by eigenvector of the Gram matrix"
    ),
    "log_degeneracy": Variable(("level",), "log N", "How many modes share each eigenvalue"),
    "target_power": Variable(("level",), "Target power", "The target's mean square in each level"),
    "tail": Variable((), "Tail", "The kernel's trace beyond the last level"),
    "label_variance": Variable(
        (), "Label variance", "Of the training labels' noise, summed over the outputs"
    ),
    "flip_overlap": Variable(
        ("level",),
        "Flip overlap",
        "Of the flipped labels' mean with its distance from the true ones",
    ),
    "flip_distance": Variable((), "Flip distance", "The mean square of that distance"),
}
VARIABLES = OF_SWEEPS | OF_TWINS | OF_CURVES
PROBES = tuple(dict.fromkeys(v.probe for v in VARIABLES.values() if v.probe))


CELL_AXES = ("width", "scale", "seed", "samples", "trial")  # besides those of any grid
OTHER_NAMES = (
    *CELL_AXES,
    *("seeds", "ratio_to_theory"),  # columns of summary.csv
    *("file", "allow_pickle"),  # arguments of numpy.savez
    *dict.fromkeys(dim for variable in VARIABLES.values() for dim in variable.dims),
)


def name_problem(name: str, others: Collection[str] = ()) -> str | None:
    """Why a user's probe or grid axis cannot have this name beside the `others`; None if it can."""
    if name.startswith("_"):
        return "names that begin with an underscore are a run's own records"
    if not name or "/" in name or not name.isprintable() or name != name.strip():
        return "a NetCDF file cannot hold that name"
    if name in others:
        return "another variable or an axis of the grid has that name"
    if name in VARIABLES or name in OTHER_NAMES:
        return "ntklab has a variable, an axis or a column of that name"
    for other in *VARIABLES, *others:
        by_layer = other in VARIABLES and VARIABLES[other].dims == LAYER
        stem = re.escape(other)
        ending = ".+" if by_layer else "std"  # of the columns that summary.csv makes from it
        if re.fullmatch(rf"{stem}_{ending}|(linear|limit|theory|fine)_{stem}", name):
            return f"the run's files and plots derive that name from {other}"
    return None


def label_of(name: str) -> str:
    """A variable's label. For a user's own variable it is made from the name."""
    return VARIABLES[name].label if name in VARIABLES else name.replace("_", " ").capitalize()


# A watch sees only the examples that it is given, and only the steps at which it is called.
MEANINGS_IN_A_WATCH = {
    "train_loss": "The mean loss on the watched examples",
    "train_accuracy": "The share of the watched examples' labels that are hit",
    "diverged": "Whether a value was not finite, or the loss had grown a millionfold",
}


def meaning_of(name: str, kind: str | None = None) -> str:
    """What one of the VARIABLES means in a run of this `kind`."""
    is_special = kind == "watch" and name in MEANINGS_IN_A_WATCH
    return MEANINGS_IN_A_WATCH[name] if is_special else VARIABLES[name].meaning


def describe(dataset: Any) -> Any:
    """Give each variable of an xarray dataset its label and its meaning, as attributes."""
    for name, array in dataset.variables.items():
        if (known := name.removeprefix("fine_")) in VARIABLES:
            meaning = meaning_of(known, dataset.attrs.get("kind"))
            array.attrs |= {"long_name": VARIABLES[known].label, "description": meaning}
    return dataset
