"""What a run stores of the user's code, so that it takes new cells only from the same code.

Nothing here guesses. Files are compared by their contents, a schedule by its values, and a model, a
loss or an optimizer by the program that JAX makes of it, with its constants and derivative rules.

A `Setup` is one network's model, width and training settings, with its data.

A *cell* is one stored unit of a run's work, such as one width and seed. `Code` refers to a user's
function or model, named as file.py:name or passed from Python. Rescaling gives a user's model the
muP or NTK scaling with the width, and `scaling_rule` is the version of the method for that.
"""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import ntklab
from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab._util.references import FROM_PYTHON, Code
from ntklab.autodiff.function import trained_part
from ntklab.config import Training
from ntklab.config.manifest import first_format
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.network import Network
from ntklab.networks.pretrained import PretrainedNetwork
from ntklab.networks.scaling.network import RescaledNetwork
from ntklab.training.objective import Objective
from ntklab.training.optimizers import Hyperparameters, UpdateRule
from ntklab.training.schedules import step_factors
from ntklab.training.setup import Setup, numerics

IMPORTS = " imports "  # stands between a reference and a module, in the keys of `CodeRecord.files`


def _versions() -> str:
    """The versions and the kind of device. Programs can be compared only if these are the same."""
    return f"ntklab {ntklab.__version__}, JAX {jax.__version__}, {jax.default_backend()}"


def _program_hash(function: Callable[..., Any], *shapes: Any) -> str | None:
    """The hash of the program that JAX lowers a function to, for arguments of these shapes.

    Return None if the program calls back into Python, since its text then omits what it computes.
    """
    text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cpu",)).as_text()
    return None if "callback" in text else hashlib.sha256(text.encode()).hexdigest()


def _model_hash(network: Network) -> str | None:
    """The hash of a model's `init`, its outputs, their gradients, and its analytic kernel.

    A model with a training mode is hashed in both modes, and with the change of its state. A
    pretrained one has the hash of its weights in place of its `init`.
    """
    limit, evaluation = network.limit, cast(FunctionNetwork, network.evaluation)

    def model(key: jax.Array, params: Any, x: jax.Array) -> Any:
        output, pull_back = jax.vjp(lambda params: network.apply(params, x), params)
        gradients = trained_part(network.layout, pull_back(output)[0])
        kernel = limit.between(x, x) if limit else None
        modes = network.has_modes and (evaluation.apply(params, x), evaluation.step(params, x, key))
        start = None if network.is_pretrained else evaluation.init(key, x)
        return start, output, gradients, kernel, modes or None

    key, x = jax.eval_shape(jax.random.key, 0), evaluation.spec.batch(2)
    digest = _program_hash(model, key, network.shapes, x)
    if digest and isinstance(network, PretrainedNetwork):
        return f"{digest}, weights {network.weights_hash}"
    return digest


def _loss_hash(objective: Objective, outputs: int, dtype: str) -> str | None:
    """The hash of the user's loss and of its gradient."""

    def loss(f: jax.Array, y: jax.Array) -> Any:
        values, pull_back = jax.vjp(lambda f: objective.per_example(f, y), f)
        return values, pull_back(values)

    batch = jax.ShapeDtypeStruct((2, outputs), dtype)
    return _program_hash(loss, batch, batch)


def _optimizer_hash(update_rule: UpdateRule, network: Network) -> str | None:
    """The hash of one step of the user's optimizer, on this network's weights."""

    def cost(weights: Any) -> jax.Array:
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(weights))  # type: ignore[return-value]

    def step(rate: jax.Array, weights: Any, gradient: Any) -> Any:
        optimizer = update_rule.transformation(Hyperparameters(rate, rate, rate, rate))
        state = jax.lax.optimization_barrier(optimizer.init(weights))
        extras = {"value": cost(weights), "grad": gradient, "value_fn": cost}
        return optimizer.update(gradient, state, weights, **extras)

    weights = trained_part(network.layout, network.shapes)
    return _program_hash(step, jax.ShapeDtypeStruct((), jnp.result_type(float)), weights, weights)


def _schedule_hashes(training: Training) -> dict[int, str]:
    """For each checkpoint, the hash of the schedule's values up to it."""
    running, hashes, ends = hashlib.sha256(), {}, training.checkpoint_steps().tolist()
    for first, end in pairwise(ends):
        running.update(step_factors(training, first, end).astype(np.float32).tobytes())
        hashes[end] = running.hexdigest()
    return hashes


@dataclass
class CodeRecord:
    """The user's code in one run.

    Attributes:
        files: For code named as file.py:name, the hash of its file and of each user's module that
            it imports. For an object passed from Python, the versions under which JAX made its
            program; or, if it has no program that could be compared, a random string, which no
            later record matches.
        programs: The hash of the model, the loss and the optimizer at each setting and width, and
            of the schedule's values.
        shorter: The hash of the schedule up to each earlier checkpoint. If a stored run is being
            trained further, it ended at one of those.
        has_modes: Whether a model has a training mode.
        was_scaled_otherwise: Whether version 1 of the rescaling, which goes by the weights' shapes
            alone, would give a model other factors than the present version.
    """

    files: dict[str, str] = field(default_factory=dict)
    programs: dict[str, str] = field(default_factory=dict)
    shorter: dict[str, str] = field(default_factory=dict)
    has_modes: bool = False
    was_scaled_otherwise: bool = False

    @classmethod
    def of(cls, setups: Iterable[tuple[str, Setup]]) -> "CodeRecord":
        """Record a run's code, from pairs of a grid setting as text ("" if none) and a setup."""
        record, names = cls(), dict[Code, str]()
        of_model, of_schedule, of_optimizer = cache(_model_hash), cache(_schedule_hashes), {}
        of_loss = cache(_loss_hash)
        for setting, setup in setups:
            source, training = setup.model.source, setup.training
            record.has_modes |= setup.network.has_modes
            if isinstance(network := setup.network.evaluation, RescaledNetwork):
                record.was_scaled_otherwise |= network.was_scaled_otherwise
            for code in source, *training.code:
                if isinstance(code, Code) and code not in names:
                    names[code] = record._add_files(code, code in training.probes)
            at = ", ".join(filter(None, [setting, f"width {setup.width}", _versions()]))
            with numerics(training):
                if isinstance(source, Code):
                    record._add_program(names[source], at, of_model(setup.network))
                if isinstance(optimizer := training.optimizer, Code):
                    key = setup.update_rule, setup.network.layout, training.dtype
                    if key not in of_optimizer:
                        of_optimizer[key] = _optimizer_hash(setup.update_rule, setup.network)
                    record._add_program(names[optimizer], at, of_optimizer[key])
                if isinstance(loss := training.loss, Code):
                    digest = of_loss(setup.objective, setup.outputs, training.dtype)
                    record._add_program(names[loss], at, digest)
                if isinstance(schedule := training.schedule, Code):
                    place = f"{names[schedule]} at {setting or 'every cell'}"
                    for end, digest in of_schedule(training).items():
                        kept = record.programs if end == training.steps else record.shorter
                        kept[f"{place}, to step {end}"] = digest
        return record

    def _add_files(self, code: Code, is_probe: bool) -> str:
        """Add the code's entries to `files`. Return its key, numbered if already in use."""
        name, number = references.short_name(code), 1
        while name in self.files:
            name = f"{references.short_name(code)} ({(number := number + 1)})"
        if code.is_from_python:
            self.files[name] = uuid.uuid4().hex if is_probe else _versions()
        else:
            for module, digest in code.file_hashes.items():
                self.files[name + IMPORTS + module if module else name] = digest
        return name

    def _add_program(self, name: str, at: str, digest: str | None) -> None:
        if digest:
            self.programs[f"{name} at {at}"] = digest
        elif name.startswith(FROM_PYTHON):
            self.files[name] = uuid.uuid4().hex

    def check_same(self, stored: Mapping[str, Any], folder: Any) -> None:
        """Refuse code that is not shown to be what the stored cells were computed with."""
        files = {references.short_name(key): v for key, v in stored.get("code", {}).items()}
        remedy = "Restore it, or choose another folder"
        if self.has_modes and first_format(dict(stored)) < 3:
            raise Refusal(
                f"the run in {folder} trained this model in evaluation mode, as ntklab did then, "
                "and new cells would be trained in training mode. Choose another folder"
            )
        if self.was_scaled_otherwise and stored.get("scaling_rule", 1) == 1:
            raise Refusal(
                f"the run in {folder} rescaled this model by its shapes alone, as ntklab did then, "
                "and new cells would be scaled otherwise. Choose another folder"
            )
        for key, digest in self.files.items():
            name, _, module = key.partition(IMPORTS)
            if name not in files or files.get(key) == digest:
                continue
            if name.startswith(FROM_PYTHON):
                raise Refusal(
                    f"{name} comes from Python, and nothing shows that it is still what the run in "
                    f"{folder} began with. ntklab.open_run reads that run. To compute again, "
                    "choose another folder; code that is named as file.py:name can be resumed"
                )
            if key not in files and files[name] == self.files[name]:
                raise Refusal(
                    f"{name} imports {module}, of which the run in {folder} holds no hash, so "
                    "nothing shows that its code is the same. Choose another folder"
                )
            what = f"{module}, which {name} imports," if module else name
            raise Refusal(
                f"the code of {what} has changed since the run in {folder} began. {remedy}"
            )
        for key, digest in (self.shorter | self.programs).items():
            if stored.get("programs", {}).get(key, digest) != digest:
                raise Refusal(
                    f"the code of {key.partition(' at ')[0]} has changed since the run in {folder} "
                    f"began, or a value that it reads has: it computes something else. {remedy}"
                )
