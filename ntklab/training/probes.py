"""What is measured at a checkpoint. A new probe is a function here, and rows in variables.py."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ntklab import checks, references, variables
from ntklab.checks import Refusal
from ntklab.data.task import accuracy, squared_error
from ntklab.families.network import Network, Params
from ntklab.kernels.regression import top_eigenvalue
from ntklab.training import measure
from ntklab.training.losses import LOSSES
from ntklab.training.snapshot import Moment, Snapshot

Probe = Callable[[Moment, int], dict[str, Any]]
"""Named arrays, for the seed with this index."""

EIGENVALUES = 32


def prefix(predictor: str) -> str:
    """How the names of its variables begin."""
    return "" if predictor == "network" else f"{predictor}_"


def drift_on(
    network: Network,
    start: Params,
    weights: Params,
    change: Params,
    x: Float[np.ndarray, "N ..."],
    chunk: int,
) -> float:
    """‖K - K₀‖ / ‖K₀‖ of one seed, on the first `chunk` inputs.

    K₀ is the kernel at `start`, and K that at `weights` + `change`, which may be None.
    """
    x = x[:chunk]
    now, first = (
        measure.kernel_in_chunks(network, w, dw, x, len(x), False, True, chunk)[:, 0, :, 0]
        for w, dw in ((weights, change), (start, None))
    )
    return relative_distance(now, first)


def relative_distance(a: Float[np.ndarray, "n n"], b: Float[np.ndarray, "n n"]) -> float:
    """|a - b| / |b|, in the Frobenius norm."""
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def scores(moment: Moment, seed: int) -> dict[str, Any]:
    """The losses and accuracies of the network and its twins, and how far apart they are."""
    task, size, loss = moment.setup.task, moment.setup.examples, LOSSES[moment.setup.training.loss]
    network = moment.values["network"][seed, size:]
    found: dict[str, Any] = {}
    for name, values in moment.values.items():
        train, test = values[seed, :size], values[seed, size:]
        own = {
            "train_loss": loss.each(train, task.y).mean(),
            "test_error": loss.each(test, task.y_test).mean(),
        }
        if task.classes or loss.needs_classes:
            own |= {
                "train_accuracy": accuracy(train, task.y),
                "test_accuracy": accuracy(test, task.y_test),
            }
        if name != "network":
            own["gap"] = squared_error(test, network) ** 0.5
        found |= {prefix(name) + key: value for key, value in own.items()}
    first = moment.descent.first_values[seed, size:]
    return found | {"output_change": squared_error(network, first) ** 0.5}


def movement(moment: Moment, seed: int) -> dict[str, Any]:
    """How far the weights, the hidden layers and the kernel have moved."""
    (moved, size), descent = moment.squares[:, seed], moment.descent
    found = {
        "weight_change": np.sqrt(moved.sum() / size.sum()),
        "layer_weight_change": np.sqrt(moved / np.where(size > 0, size, np.nan)),
        "layer_distance": np.sqrt(moved),
        "kernel_drift": relative_distance(moment.head_kernel[seed], descent.first_kernel[seed]),  # type: ignore[index]
    }
    if moment.hidden_change is not None:
        change, first = moment.hidden_change[seed].T
        output = (moment.values["network"] - descent.first_values)[seed, : moment.setup.head]
        found["feature_change"] = np.sqrt(change[-1] / first[-1])
        found["preactivation_change"] = np.sqrt([*change, np.mean(output**2)])
    return found


def sharpness(moment: Moment, seed: int) -> dict[str, Any]:
    """By Lanczos iteration on products with the Hessian. Under sgd it includes the decay."""
    descent, training = moment.descent, moment.setup.training
    y, size = descent.runners["network"].y, moment.setup.network.layout.count(trained_only=True)

    def times(v: np.ndarray) -> np.ndarray:
        arguments = descent.general, descent.change, seed, y, v.astype(descent.dtype), training.loss
        return np.asarray(measure.hessian_times(*arguments), float)

    if not np.isfinite(times(np.ones(size)).sum() ** 2):
        return {"sharpness": np.nan}
    return {"sharpness": top_eigenvalue(times, size, 1e-4) + training.is_sgd * training.decay}


def spectrum(moment: Moment, seed: int) -> dict[str, Any]:
    kernel = moment.kernel[seed]
    values = (
        np.linalg.eigvalsh(kernel) if np.isfinite(kernel).all() else np.full(len(kernel), np.nan)
    )
    return {"kernel_eigenvalue": values[::-1][:EIGENVALUES]}


def alignment(moment: Moment, seed: int) -> dict[str, Any]:
    kernel, y = moment.kernel[seed], moment.setup.task.y
    return {
        "alignment": np.sum(y * (kernel @ y)) / np.linalg.norm(kernel) / np.linalg.norm(y.T @ y)
    }


def predictions(moment: Moment, seed: int) -> dict[str, Any]:
    size = moment.setup.examples
    return {f"{prefix(name)}prediction": f[seed, size:].copy() for name, f in moment.values.items()}


def weights(moment: Moment, seed: int) -> dict[str, Any]:
    leaves = [
        leaf for leaf in jax.tree.leaves(Snapshot(moment, seed).params) if hasattr(leaf, "shape")
    ]
    return {"weights": np.concatenate([np.ravel(leaf) for leaf in leaves])}


def _one_of_users(code: references.Code, moment: Moment, seed: int) -> dict[str, np.ndarray]:
    name = code.name.rpartition(":")[2]
    with references.users_code():
        result = code.value(Snapshot(moment, seed))
    found = {
        k: np.array(v) for k, v in (result if isinstance(result, dict) else {name: result}).items()
    }
    for value in found.values():
        if value.dtype.kind not in "fiub":
            raise Refusal(
                f"the probe {name} must give real numbers, or a dict of them, not "
                f"{checks.listed([value], 1)}"
            )
    return {key: value.astype(float) for key, value in found.items()}


def _users(
    codes: Sequence[references.Code], axes: Collection[str], moment: Moment, seed: int
) -> dict[str, Any]:
    """What all the user's probes give. A name that would hide another, or be hidden, is refused."""
    results = [(code, _one_of_users(code, moment, seed)) for code in codes]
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


OPTIONAL = {
    probe.__name__: probe for probe in (sharpness, spectrum, alignment, predictions, weights)
}


def probes_of(asked: Sequence[Any], axes: Collection[str] = ()) -> list[Probe]:
    """The probes that every sweep has, and those that `training.probes` asks for.

    Args:
        asked: Built-in names, and the user's loaded code.
        axes: The names of a grid's dimensions, which no variable may take.
    """
    unique = list(dict.fromkeys(asked))
    built_in = [OPTIONAL[probe] for probe in unique if not references.is_code(probe)]
    users = partial(_users, list(filter(references.is_code, unique)), axes)
    return [scores, movement, *built_in, users]
