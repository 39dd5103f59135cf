"""Follow the laziness of a network that trains in the user's own loop."""

import os
import uuid
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float

from ntklab import checks, references
from ntklab.autodiff import inputs
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_traced
from ntklab.checks import Refusal
from ntklab.config import Training
from ntklab.data.task import Task
from ntklab.families.flat import FlatFunction
from ntklab.model.mlp import MLP
from ntklab.notes import note
from ntklab.studies import watch_folder
from ntklab.training import probes as built_in
from ntklab.training.history import with_dimensions
from ntklab.training.setup_notes import directions_note, zero_start_notes
from ntklab.training.snapshot import Snapshot, read_only_task
from ntklab.training.watched import Labels, Reading, Watched
from ntklab.variables import VARIABLES, NamedArrays

NEED_LABELS = ("sharpness", "alignment")
MOST_LOGGED = 32  # a probe's vector of up to so many numbers goes into the row too
COUPLED = note(
    "coupled",
    "The function mixes the examples of its batch, or draws masks by their places in it. So the "
    "kernel is that of the watched examples as one batch.",
)
NEW_STATE = note(
    "new_state",
    "Arrays that are not differentiated have changed too, such as running statistics. What that "
    "does to the function and its kernel counts against laziness.",
)


class WatchedSnapshot(Snapshot):
    """What a watch gives to a user's probe. Its `task` has the watched examples as both sets."""

    def __init__(self, watch: "Watch", arrays: list[Any], kernel: np.ndarray, step: int) -> None:
        self._watch, self._arrays, self._kernel, self.step = watch, arrays, kernel, step

    @cached_property
    def task(self) -> Task:  # type: ignore[override]
        if self._watch._labels is None:
            raise Refusal("this watch has no labels, and so no task; pass y")
        return read_only_task(self._watch._labels.task)

    def _tree(self, arrays: list[Any]) -> Any:
        return self._watch._flat.tree.joined(deepcopy(arrays))

    @property
    def params(self) -> Any:
        return self._tree(self._arrays)

    @property
    def start(self) -> Any:
        return self._tree(self._watch._watched.start)

    @property
    def kernel(self) -> Float[np.ndarray, "P P"]:
        return self._kernel.copy()

    def predict(self, x: Any) -> Float[np.ndarray, "T ..."]:
        return np.asarray(self._watch._predict(self._arrays, x), float)

    def features(self, x: Any) -> Any:
        raise Refusal("a watch knows no hidden layers; compute them from `params`")


class Watch:
    """Measures how lazily a network trains, in any training loop.

    Make it before the first step, and call it with the current weights as often as you like. With
    f₀ and K₀ for the outputs and the tangent kernel on x at the initial weights w₀, each call gives

        weight_change       = ‖w - w₀‖ / ‖w₀‖
        kernel_drift        = ‖K - K₀‖ / ‖K₀‖
        linearization_error = ‖f - f₀ - J₀ (w - w₀)‖ / ‖f - f₀‖

    J₀ is the Jacobian at w₀, and K is averaged over the outputs, as in `empirical_ntk`. A call
    costs a few gradients on x for each output, and nothing is compiled after the first.

    Args:
        f: `f(params, x)` gives the outputs for a batch, best in evaluation mode. Or an MLP.
        params: The initial weights w₀, as any tree that f takes. A copy is kept, so your loop may
            donate or change them.
        x: The examples to measure on. Some 32 to 64 of the training set will do.
        y: Their labels, as in a `Task` with `as_is`. With them a row has `train_loss` too.
        loss: As `Training.loss`: "squared", "cross_entropy", or your own function.
        probes: As `Training.probes`. They measure on x.
        wrt: The weights that train, if not all do; as for `empirical_ntk`.
        directions: As for `empirical_ntk`. Omitted: 8 if an example has over 128 outputs.
        name: The title of the plots and the report.

    >>> import jax.numpy as jnp, ntklab
    >>> watch = Watch(lambda w, x: jnp.tanh(x @ w), jnp.ones((3, 1)), jnp.eye(3))
    >>> round(watch(jnp.full((3, 1), 1.01), step=1)["kernel_drift"], 3)
    0.03
    >>> ntklab.verify(watch.history).verdict
    'lazy'
    """

    def __init__(
        self,
        f: MLP | Callable[[Any, Any], Any],
        params: Any,
        x: Inputs,
        y: Any = None,
        loss: str | Callable[..., Any] = "squared",
        probes: Sequence[str | Callable[..., Any]] = (),
        *,
        wrt: Any = None,
        directions: int | None = None,
        name: str | None = None,
    ) -> None:
        _check_is_not_traced(params, x)
        probes = [probes] if isinstance(probes, str) or callable(probes) else probes
        self._training = Training(loss=loss, probes=tuple(probes)).loaded(references.Loader())
        for probe in (p for p in NEED_LABELS if p in self._training.probes and y is None):
            raise Refusal(f"the probe {probe} needs labels; pass y")
        self._name = checks.optional(checks.text)("name", name)
        directions = checks.optional(checks.whole)("directions", directions)
        self._flat, arrays = FlatFunction.of("f", f, params, wrt)
        self._predict, self._labels = jax.jit(self._flat.shaped), None
        with self._flat.numerics():
            self._watched = watched = Watched(self._flat, arrays, x, directions)
            if y is not None:
                given = watched.jacobian.x, y, self._training.loss_function
                self._labels = Labels(*given, watched.jacobian.output_shape)
                self._initial_loss = self._labels.scores(watched.first)["train_loss"]
        patterns = None if wrt is None else list(checks.names("wrt", wrt))
        self._keys = {"f": references.name_of(f).rpartition(":")[2], "wrt": patterns}
        self._id, self._rows = uuid.uuid4().hex[:16], dict[int, dict[str, Any]]()
        self._diverged, self._has_new_state = set[int](), False

    def _probed(self, arrays: list[Any], reading: Reading, step: int) -> dict[str, Any]:
        """What the probes give. The user's are not called on a network that has diverged."""
        labels: Any = self._labels
        snapshot = partial(WatchedSnapshot, self, arrays, reading.kernel, step)
        by_name: dict[str, Callable[[], dict[str, Any]]] = {
            "sharpness": lambda: {"sharpness": self._watched.sharpness(arrays, labels)},
            "spectrum": lambda: built_in.spectrum_of(reading.kernel),
            "alignment": lambda: built_in.alignment_of(reading.kernel, labels.y),
            "predictions": lambda: {"prediction": reading.values},
            "weights": lambda: built_in.weights_of(arrays),
        }
        asked, results = dict.fromkeys(self._training.probes), dict[str, Any]()
        for probe in (probe for probe in asked if not references.is_code(probe)):
            results |= by_name[probe]()  # type: ignore[index]
        codes: Any = [] if reading.has_diverged else list(filter(references.is_code, asked))
        return results | built_in.users_probes(codes, (), snapshot)

    def __call__(self, params: Any, step: int | None = None) -> dict[str, float]:
        """Measure at these weights, add that to the history, and return it as a row for a logger.

        The row has `weight_change`, `kernel_drift` and `linearization_error`; the absolute
        `weight_distance` and `output_change`; with labels, the loss and any accuracy; and the
        probes' numbers. `diverged` is 1 if anything is not finite, and then all others are NaN.

        Args:
            params: The weights w, in a tree like the initial one.
            step: How many steps have been taken; by default one more than at the last call. A step
                that is given again replaces its earlier row.
        """
        _check_is_not_traced(params, step)
        step = max(self._rows, default=0) + 1 if step is None else step
        step = checks.whole("step", step.item() if getattr(step, "size", 0) == 1 else step, 0)  # type: ignore[attr-defined]
        with self._flat.numerics(), np.errstate(all="ignore"):
            reading = self._watched.measure(arrays := self._watched.arrays_of(params))
            numbers = reading.numbers | (
                self._labels.scores(reading.values) if self._labels else {}
            )
            numbers |= self._probed(arrays, reading, step)
        earlier = next(iter(self._rows.values()), {})
        for name in (name for name in numbers if name in earlier):
            if np.shape(numbers[name]) != np.shape(earlier[name]):
                raise Refusal(f"the probes must give {name!r} in one shape at every step")
        self._diverged.discard(step)
        if reading.has_diverged:
            self._diverged.add(step)
            numbers = {
                name: np.full(np.shape(v), np.nan) for name, v in (earlier | numbers).items()
            }
        self._has_new_state |= reading.has_new_state and not reading.has_diverged
        self._rows[step] = numbers
        return _row_of(numbers) | {"diverged": float(reading.has_diverged)}

    def _variables(self) -> NamedArrays:
        """All rows so far, in the order of their steps. What a row lacks is NaN."""
        steps = sorted(self._rows)
        blanks = {n: np.nan * np.asarray(v) for row in self._rows.values() for n, v in row.items()}
        series = {n: np.array([self._rows[s].get(n, blanks[n]) for s in steps]) for n in blanks}
        series |= {"diverged": np.array(bool(self._diverged))}
        series |= {"initial_loss": np.array(self._initial_loss)} if self._labels else {}
        return {"step": (("step",), np.array(steps, int))} | with_dimensions(
            series, steps, self._watched.layers
        )

    def _record(self) -> watch_folder.WatchRecord:
        watched, jacobian = self._watched, self._watched.jacobian
        pairs = zip(watched.layers, watched.squared_start, strict=True)
        notes = list(zero_start_notes([layer for layer, square in pairs if not square]))
        if watched.directions:
            notes.append(directions_note(watched.first.shape[1], watched.directions))
        notes += [COUPLED] if jacobian.is_coupled else []
        notes += [NEW_STATE] if self._has_new_state else []
        keys = self._keys | {
            "weights": sum(array.size for array in self._flat.weights_in(watched.start)),
            "examples": inputs.count(jacobian.x),
            "outputs": watched.first.shape[1],
            "loss": self._labels and self._training.loss_function.label,
            "probes": list(map(references.short_name, self._training.probes)),
            "directions": watched.directions,
        }
        examples = [*jax.tree.leaves(jacobian.x), *([self._labels.y] if self._labels else [])]
        return watch_folder.WatchRecord(
            self._id, self._name, keys, examples, notes, self._variables()
        )

    @property
    def history(self) -> xr.Dataset:
        """All rows so far as a dataset by step, with the changes by layer, and any probe's arrays.

        `verify` and the plots take it.
        """
        return watch_folder.dataset_of(self._record())

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Store the history as a run folder with its plots, and return that folder.

        `open_run`, `verify`, `plot_run` and `write_report` read it. Saving again brings it up to
        date. If the folder holds another watch, that moves into its folder `kept`.
        """
        if not self._rows:
            raise Refusal("this watch has no rows to save; call it first, as watch(params, step)")
        return watch_folder.save(self._record(), path)


def _check_is_not_traced(*trees: Any) -> None:
    if is_traced(*trees):
        raise Refusal("a watch keeps a history, so call it outside jax.jit, lax.scan and the like")


def _row_of(numbers: dict[str, Any]) -> dict[str, float]:
    """Each number, and each entry of a probe's short vector: `name_1`, `name_2` and so on."""
    row = {}
    for name, value in numbers.items():
        is_by_layer = name in VARIABLES and "layer" in VARIABLES[name].dims
        if np.ndim(value) == 0:
            row[name] = float(value)
        elif np.ndim(value) == 1 and len(value) <= MOST_LOGGED and not is_by_layer:
            row |= {f"{name}_{place}": float(entry) for place, entry in enumerate(value, start=1)}
    return row
