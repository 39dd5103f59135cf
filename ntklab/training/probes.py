"""What is measured at a checkpoint. A new probe is a function here, and rows in variables.py.

A `Setup` is one network's model, width and training settings, with its data. A *probe* returns
named arrays, which a run stores by step as its *variables*. Its `checkpoint` holds the networks of
all seeds at one checkpoint. A *predictor* is the network or one of the twins that train beside it:
"linear", its linearization, or "limit", which descends under the infinite-width NTK.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Float

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab.autodiff.jax_tools import is_key
from ntklab.config import variables
from ntklab.training.measure import relative_distance
from ntklab.training.snapshot import Checkpoint, Snapshot

Probe = Callable[[Any, int], dict[str, Any]]
"""A function that gives named arrays for one checkpoint, and for the seed with this index."""

EIGENVALUES = 32  # how many of the largest eigenvalues the probe `spectrum` keeps


class Probed(Protocol):
    """What the optional probes need of a `Checkpoint`, or of a network in a user's own loop."""

    @property
    def kernel(self) -> Float[np.ndarray, "seeds P P"]: ...
    @property
    def y(self) -> Float[np.ndarray, "P C"]: ...
    @property
    def predictions(self) -> dict[str, Float[np.ndarray, "seeds T C"]]: ...
    def sharpness(self, seed: int) -> float: ...
    def snapshot(self, seed: int) -> Snapshot: ...


def variable_prefix(predictor: str) -> str:
    """How the names of a predictor's variables begin: "linear_" for the linear twin."""
    return "" if predictor == "network" else f"{predictor}_"


def scores(checkpoint: Checkpoint, seed: int) -> dict[str, Any]:
    """The losses and accuracies of the network and its twins, and how far apart they are.

    `checkpoint.values` are the outputs as training sees them, and `checkpoint.evaluated` those in
    evaluation mode. They differ only for a model with dropout or batch statistics.
    """
    setup, size, objective = checkpoint.setup, checkpoint.setup.examples, checkpoint.setup.objective
    network = checkpoint.values["network"][seed, size:]
    results: dict[str, Any] = {}
    for name, values in checkpoint.values.items():
        evaluated, test = checkpoint.evaluated[name][seed], values[seed, size:]
        scored = {
            "train_loss": objective.mean(values[seed, :size], setup.y),
            "test_error": objective.mean(evaluated[size:], setup.y_test),
        }
        if setup.has_classes:
            scored["train_accuracy"] = objective.accuracy(evaluated[:size], setup.y)
            scored["test_accuracy"] = objective.accuracy(evaluated[size:], setup.y_test)
        if name != "network":
            scored["gap"] = objective.distance(test, network, setup.y_test)
        results |= {variable_prefix(name) + key: value for key, value in scored.items()}
    first = checkpoint.descent.first_values[seed, size:]
    return results | {"output_change": objective.distance(network, first, setup.y_test)}


def weight_changes(
    squares: Float[np.ndarray, " layer"], start: Float[np.ndarray, " layer"], is_fine_tuning: bool
) -> dict[str, Any]:
    """How far the weights have moved, from |w - w₀|² and |w₀|² of each layer.

    Weights that start at zero have no relative change: it is NaN, or in a fine-tuning the absolute
    change is given in its place.
    """
    stand_in = 1.0 if is_fine_tuning else np.nan
    return {
        "weight_change": np.sqrt(squares.sum() / (start.sum() or stand_in)),
        **({"weight_distance": np.sqrt(squares.sum())} if is_fine_tuning else {}),
        "layer_weight_change": np.sqrt(squares / np.where(start > 0, start, stand_in)),
        "layer_distance": np.sqrt(squares),
    }


def movement(checkpoint: Checkpoint, seed: int) -> dict[str, Any]:
    """How far the weights, the hidden layers and the kernel have moved since step 0.

    Kernels and layers are measured on the first `compared_count` training examples. An MLP gives
    `hidden_change`: the mean squares of each hidden layer's change, and of its start. Any other
    model gives `site_change`: the mean square change in the result of each weight's own operation.
    """
    descent, is_pretrained = checkpoint.descent, checkpoint.setup.network.is_pretrained
    results = weight_changes(
        checkpoint.squared_change[seed], checkpoint.squared_start[seed], is_pretrained
    )
    if descent.first_kernel is not None:
        kernels = checkpoint.compared_kernel[seed], descent.first_kernel[seed]
        results["kernel_drift"] = relative_distance(*kernels)
        if is_pretrained:
            results["linearization_error"] = checkpoint.linearization_error[seed]
    moved = checkpoint.values["network"] - descent.first_values
    output = np.mean(moved[seed, : checkpoint.setup.compared_count] ** 2)
    if checkpoint.hidden_change is not None:
        change, first = checkpoint.hidden_change[seed].T
        results["feature_change"] = np.sqrt(change[-1] / first[-1])
        return results | {"preactivation_change": np.sqrt([*change, output])}
    change = checkpoint.site_change[seed]
    change[list(checkpoint.setup.network.evaluation.output_layers)] = output
    return results | {"preactivation_change": np.sqrt(change)}


def sharpness(checkpoint: Probed, seed: int) -> dict[str, Any]:
    """The top eigenvalue of the Hessian of what training minimizes."""
    return {"sharpness": checkpoint.sharpness(seed)}


def spectrum(checkpoint: Probed, seed: int) -> dict[str, Any]:
    """The leading eigenvalues of the empirical NTK on the training set."""
    is_finite = np.isfinite(kernel := checkpoint.kernel[seed]).all()
    values = np.linalg.eigvalsh(kernel) if is_finite else np.full(len(kernel), np.nan)
    return {"kernel_eigenvalue": values[::-1][:EIGENVALUES]}


def alignment(checkpoint: Probed, seed: int) -> dict[str, Any]:
    """⟨K, yyᵀ⟩ / ‖K‖ ‖yyᵀ‖; and the same for H K H and H y, where H takes off the examples' mean.

    A kernel's mean can dominate the first, which may then fall while the second rises (Cortes,
    Mohri and Rostamizadeh, 2012).
    """

    def cosine(kernel: np.ndarray, y: np.ndarray) -> float:
        overlap = y.T @ y if y.shape[1] < len(y) else y @ y.T  # either has the norm of yyᵀ
        return np.sum(y * (kernel @ y)) / np.linalg.norm(kernel) / np.linalg.norm(overlap)

    kernel, y = checkpoint.kernel[seed], checkpoint.y
    centred = kernel - kernel.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    return {
        "alignment": cosine(kernel, y),
        "centred_alignment": cosine(centred, y - y.mean(axis=0)),
    }


def predictions(checkpoint: Probed, seed: int) -> dict[str, Any]:
    """The values of the network and of its twins at the test inputs."""
    return {
        f"{variable_prefix(n)}prediction": f[seed].copy() for n, f in checkpoint.predictions.items()
    }


def weights(checkpoint: Probed, seed: int) -> dict[str, Any]:
    """All arrays of the network's parameters, flattened into one vector."""
    leaves = jax.tree.leaves(checkpoint.snapshot(seed).params)
    arrays = [np.ravel(leaf) for leaf in leaves if hasattr(leaf, "shape") and not is_key(leaf)]
    return {"weights": np.concatenate(arrays)}


def _call_users_probe(code: references.Code, snapshot: Snapshot) -> dict[str, np.ndarray]:
    """Call one of the user's probes, and return its results by name, as arrays of floats."""
    name = code.name.rpartition(":")[2]
    with references.users_code():
        result = code.value(snapshot)
    named = result if isinstance(result, dict) else {name: result}
    results = {key: np.array(value) for key, value in named.items()}
    for value in results.values():
        if value.dtype.kind not in "fiub":
            raise Refusal(
                f"the probe {name} must give real numbers, or a dict of them, not "
                f"{checks.listed([value], 1)}"
            )
    return {key: value.astype(float) for key, value in results.items()}


def _users_probes(
    codes: Sequence[references.Code], axes: Collection[str], checkpoint: Probed, seed: int
) -> dict[str, Any]:
    """What all the user's probes give. A name that would hide another, or be hidden, is refused.

    Each probe gets a snapshot of its own. `axes` are further names that no variable may take.
    """
    results = [(code, _call_users_probe(code, checkpoint.snapshot(seed))) for code in codes]
    keys = [str(key) for _, result in results for key in result]
    for code, result in results:
        for key in result:
            others = [*axes, *keys]
            others.remove(str(key))
            is_name = isinstance(key, str) and key.isidentifier()
            if problem := variables.name_problem(key, others) if is_name else "it is no identifier":
                raise Refusal(
                    f"the probe {code.name.rpartition(':')[2]} cannot make a variable named "
                    f"{key!r}: {problem}; rename it"
                )
    return {key: value for _, result in results for key, value in result.items()}


OPTIONAL_PROBES = {p.__name__: p for p in (sharpness, spectrum, alignment, predictions, weights)}


def asked_probes(asked: Sequence[Any], axes: Collection[str] = ()) -> list[Probe]:
    """The probes that `training.probes` asks for. They take anything that is `Probed`.

    Args:
        asked: Built-in names, and the user's loaded code.
        axes: The names of a grid's dimensions, which no variable may take.
    """
    unique = list(dict.fromkeys(asked))
    built_in = [OPTIONAL_PROBES[probe] for probe in unique if not references.is_code(probe)]
    return [*built_in, partial(_users_probes, list(filter(references.is_code, unique)), axes)]


def probes_of(asked: Sequence[Any], axes: Collection[str] = ()) -> list[Probe]:
    """The probes that every sweep has, and the `asked_probes`."""
    return [scores, movement, *asked_probes(asked, axes)]
