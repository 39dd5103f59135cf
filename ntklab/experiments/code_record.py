"""What a run stores of the user's code, so that it takes new cells only from the same code.

Nothing here guesses. Files are compared by their contents, a schedule by its values, and a model or
an optimizer by the program that JAX makes of it, with its constants and its derivative rules.
"""

import hashlib
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntklab
from ntklab import references
from ntklab.checks import Refusal
from ntklab.families.function import FunctionNetwork
from ntklab.families.network import Network, trained_part
from ntklab.references import FROM_PYTHON, Code
from ntklab.training.loop import Rates, Recipe
from ntklab.training.options import Training
from ntklab.training.schedules import step_factors
from ntklab.training.setup import Setup, numerics

IMPORTS = " imports "


def _versions() -> str:
    """Programs can be compared only if these are the same."""
    return f"ntklab {ntklab.__version__}, JAX {jax.__version__}, {jax.default_backend()}"


def _program_hash(function: Callable[..., Any], *shapes: Any) -> str | None:
    """None if the program calls back into Python, so that its text does not say what it does."""
    text = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cpu",)).as_text()
    return None if "callback" in text else hashlib.sha256(text.encode()).hexdigest()


def _model_hash(network: FunctionNetwork) -> str | None:
    x = jax.ShapeDtypeStruct((2, *network.layout.input_shape), network.dtype)
    limit = network.limit()

    def model(key: jax.Array, params: Any, x: jax.Array) -> Any:
        output, pull_back = jax.vjp(lambda params: network.apply(params, x), params)
        gradients = trained_part(network.layout, pull_back(output)[0])
        kernel = None if isinstance(limit, str) else limit.between(x, x)
        return network.init(key, x), output, gradients, kernel

    return _program_hash(model, jax.eval_shape(jax.random.key, 0), network.shapes, x)


def _optimizer_hash(recipe: Recipe, network: Network) -> str | None:
    def cost(weights: Any) -> jax.Array:
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(weights))  # type: ignore[return-value]

    def step(rate: jax.Array, weights: Any, gradient: Any) -> Any:
        optimizer = recipe.transformation(Rates(rate, rate, rate, rate))
        state = jax.lax.optimization_barrier(optimizer.init(weights))
        extras = {"value": cost(weights), "grad": gradient, "value_fn": cost}
        return optimizer.update(gradient, state, weights, **extras)

    weights = trained_part(network.layout, network.shapes)
    return _program_hash(step, jax.ShapeDtypeStruct((), jnp.result_type(float)), weights, weights)


def _schedule_hashes(training: Training) -> dict[int, str]:
    """Of the schedule's values up to each checkpoint."""
    digest, hashes, ends = hashlib.sha256(), {}, training.checkpoint_steps().tolist()
    for first, end in pairwise(ends):
        digest.update(step_factors(training, first, end).astype(np.float32).tobytes())
        hashes[end] = digest.hexdigest()
    return hashes


@dataclass
class CodeRecord:
    """The user's code in one run.

    Attributes:
        files: For each reference, the hash of its file and of each user's module that it imports.
            For code from Python, the versions under which its program was made; or, if it has no
            program that could be compared, a random number.
        programs: The hash of the model and of the optimizer at each setting and width, and of the
            schedule's values.
        shorter: The same for the schedule up to each earlier checkpoint, since a stored run that is
            trained further ended at one of those.
    """

    files: dict[str, str] = field(default_factory=dict)
    programs: dict[str, str] = field(default_factory=dict)
    shorter: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, setups: Iterable[tuple[str, Setup]]) -> "CodeRecord":
        """From the setups at each width, each with the words for its setting of the grid."""
        record, names = cls(), dict[Code, str]()
        of_model, of_schedule, of_optimizer = cache(_model_hash), cache(_schedule_hashes), {}
        for setting, setup in setups:
            source, training = setup.model.source, setup.training
            for code in source, *training.code:
                if isinstance(code, Code) and code not in names:
                    names[code] = record._add_files(code, code in training.probes)
            at = ", ".join(filter(None, [setting, f"width {setup.width}", _versions()]))
            with numerics(training):
                if isinstance(source, Code):
                    record._add_program(names[source], at, of_model(setup.network))
                if isinstance(optimizer := training.optimizer, Code):
                    key = setup.recipe, setup.network.layout, training.dtype
                    if key not in of_optimizer:
                        of_optimizer[key] = _optimizer_hash(setup.recipe, setup.network)
                    record._add_program(names[optimizer], at, of_optimizer[key])
                if isinstance(schedule := training.schedule, Code):
                    place = f"{names[schedule]} at {setting or 'every cell'}"
                    for end, found in of_schedule(training).items():
                        kept = record.programs if end == training.steps else record.shorter
                        kept[f"{place}, to step {end}"] = found
        return record

    def _add_files(self, code: Code, is_probe: bool) -> str:
        """Return the name that stands for it: its own, and a number if that is taken."""
        name, number = references.short_name(code), 1
        while name in self.files:
            name = f"{references.short_name(code)} ({(number := number + 1)})"
        if code.is_from_python:
            self.files[name] = uuid.uuid4().hex if is_probe else _versions()
        else:
            hashes = code.file_hashes.items()
            self.files |= {
                name + IMPORTS * bool(module) + module: found for module, found in hashes
            }
        return name

    def _add_program(self, name: str, at: str, found: str | None) -> None:
        if found:
            self.programs[f"{name} at {at}"] = found
        elif name.startswith(FROM_PYTHON):
            self.files[name] = uuid.uuid4().hex

    def check_same(self, stored: Mapping[str, Any], folder: Any) -> None:
        """Refuse code that is not shown to be what the stored cells were computed with."""
        files = {references.short_name(key): v for key, v in stored.get("code", {}).items()}
        remedy = "Restore it, or choose another folder"
        for key, found in self.files.items():
            name, _, module = key.partition(IMPORTS)
            if name not in files or files.get(key) == found:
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
        for key, found in (self.shorter | self.programs).items():
            if stored.get("programs", {}).get(key, found) != found:
                raise Refusal(
                    f"the code of {key.partition(' at ')[0]} has changed since the run in {folder} "
                    f"began, or a value that it reads has: it computes something else. {remedy}"
                )
