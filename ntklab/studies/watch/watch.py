"""Follow the laziness of a network that trains in the user's own loop."""

import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from ntklab._util import checks, references, tensors
from ntklab._util.checks import Refusal
from ntklab._util.notes import Note, note
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import is_traced
from ntklab.autodiff.parameters import patterns_in
from ntklab.config import Training
from ntklab.config.variables import VARIABLES, NamedArrays
from ntklab.networks.as_function import AnyModel, kept
from ntklab.studies.watch import folder as watch_folder
from ntklab.studies.watch.checkpoint import WatchedCheckpoint
from ntklab.studies.watch.measurements import Labels, Watched
from ntklab.studies.watch.torch_loop import WatchedModule
from ntklab.theory.rules import BLOW_UP
from ntklab.training.history import with_dimensions
from ntklab.training.probes import asked_probes
from ntklab.training.setup_notes import directions_note, zero_start_notes

NEED_LABELS = ("sharpness", "alignment")
MOST_LOGGED = 32  # a probe's vector of up to so many numbers goes into the row too
COUPLED = note(
    "coupled",
    "The function mixes the examples of its batch, draws masks by their places in it, or takes "
    "only the whole batch. So the kernel is that of the watched examples as one batch.",
)
NEW_STATE = (
    "Arrays that are not differentiated have changed too, as running statistics do: {names}. What "
    "that does to the function and its kernel counts against laziness. If they train, name them in "
    "wrt."
)
FEWER_ARRAYS = (
    "The kernel is that of the arrays that have moved. At step {step} those were fewer than later."
)


class _Row(NamedTuple):
    """What a watch keeps of one call. `trained` marks the arrays that were differentiated."""

    numbers: dict[str, Any]
    has_diverged: bool
    has_moved: bool
    trained: tuple[bool, ...]
    new_state: list[str]


class Watch:
    """Measures how lazily a network trains, in any training loop.

    Make it before the first step, and call it with the current weights as often as you like. With
    f₀ and K₀ for the outputs and the tangent kernel on x at the initial weights w₀, each call gives

        weight_change       = ‖w - w₀‖ / ‖w₀‖
        kernel_drift        = ‖K - K₀‖ / ‖K₀‖
        linearization_error = ‖f - f₀ - J₀ (w - w₀)‖ / ‖f - f₀‖

    J₀ is the Jacobian at w₀, and K is averaged over the outputs, as in `empirical_ntk`. Both are
    taken in the arrays that train, which are those that have moved. A call costs a few gradients on
    x for each output. It compiles at the first call, and again if more arrays begin to move.

    Args:
        f: `f(params, x)` gives the outputs for a batch, best in evaluation mode. Or a model, as
            for `empirical_ntk`.
        params: The initial weights w₀, as any tree that f takes. A copy is kept, so your loop may
            donate or change them.
        x: The examples to measure on. Some 32 to 64 of the training set will do.
        y: Their labels, as in a `Task` with `as_is`. With them a row has `train_loss` too.
        loss: As `Training.loss`: "squared", "cross_entropy", or your own function.
        probes: What else to measure on x, as in `Training.probes`: names such as "sharpness", or
            functions of a `Snapshot` of the network.
        wrt: Differentiate these weights, whether or not they move; as for `empirical_ntk`.
        directions: Estimate K from so many random projections of the outputs, as `empirical_ntk`
            does. Omitted: 8 if an example has over 128 outputs.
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
        f: AnyModel,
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
        given, patterns = kept(f, params, x, wrt), patterns_in(wrt, params)
        self._numerics, self._labels = given.numerics, None
        with self._numerics():
            self._watched = watched = Watched(given, wrt is None, directions)
            if y is not None:
                self._labels = Labels(y, self._training.loss_function, given.function.output.shape)
                self._initial_loss, at_zero = (
                    self._labels.scores(factor * watched.first)["train_loss"] for factor in (1, 0)
                )
                self._highest_loss = BLOW_UP * np.nanmax(np.abs([self._initial_loss, at_zero]))
        self._keys = {
            "f": references.name_of(f).rpartition(":")[2],
            "wrt": patterns and [*patterns],
        }
        self._id, self._rows = uuid.uuid4().hex[:16], dict[int, _Row]()
        self._module: WatchedModule | None = None

    @classmethod
    def from_torch(
        cls,
        module: Any,
        x: Any,
        y: Any = None,
        loss: str | Callable[..., Any] = "squared",
        probes: Sequence[str | Callable[..., Any]] = (),
        *,
        wrt: Any = None,
        directions: int | None = None,
        name: str | None = None,
    ) -> "Watch":
        """A watch for a PyTorch loop. Call it as `watch(module, step)`.

        It measures the module in evaluation mode, and never changes it, its mode or PyTorch's
        random state. The kernel is that of the parameters that have `requires_grad` and have moved.

        Args:
            module: A `torch.nn.Module` at its initial weights, as for `ntklab.from_torch`.
            x: The examples to measure on: tensors, or a tokenizer's batch. Some 32 will do.
            y: Their labels. A class of -100 is ignored.
            loss: "squared", "cross_entropy", or your own function in JAX.
            probes: What else to measure on x, as for a `Watch`.
            wrt: Differentiate the parameters of these names, whether or not they move.
            directions: Estimate the kernel from so many random projections of the outputs.
            name: The title of the plots and the report.
        """
        given = WatchedModule(module, x, y)
        first = wrt or sorted(given.may_train)
        watch = cls(
            given.f,
            given.params,
            x,
            given.y,
            loss,
            probes,
            wrt=first,
            directions=directions,
            name=name,
        )
        watch._module, given.params = given, {}  # the watch has its own copy
        watch._keys["wrt"] = wrt and watch._keys["wrt"]
        return watch

    def _arrays_of(self, params: Any) -> list[Any]:
        """The arrays of what the watch is called with: parameters, or a PyTorch module."""
        if self._module:
            params, layers = self._module.present(params), self._watched.function.tree.layers
            if not self._keys["wrt"]:
                self._watched.may_train = np.array([n in self._module.may_train for n in layers])
        return self._watched.arrays_of(params)

    def _measured(self, arrays: list[Any], step: int) -> _Row:
        """The row for these arrays. No probe of the user's is called on a network that diverged."""
        reading = self._watched.measure(arrays)
        numbers = reading.numbers | (self._labels.scores(reading.values) if self._labels else {})
        has_blown_up = self._labels and abs(numbers["train_loss"]) > self._highest_loss > 0
        has_diverged = bool(has_blown_up or not reading.is_finite)
        asked = [p for p in self._training.probes if not (has_diverged and references.is_code(p))]
        for probe in asked_probes(asked):
            numbers |= probe(
                WatchedCheckpoint(self._watched, self._labels, arrays, reading, step), 0
            )
        earlier = next((row.numbers for row in self._rows.values()), {})
        for name in (name for name in numbers if name in earlier):
            if np.shape(numbers[name]) != np.shape(earlier[name]):
                raise Refusal(f"the probes must give {name!r} in one shape at every step")
        if has_diverged:
            numbers = {n: np.full(np.shape(v), np.nan) for n, v in (earlier | numbers).items()}
        trained, new_state = (
            self._watched.function.trained,
            [] if has_diverged else reading.new_state,
        )
        return _Row(numbers, has_diverged, reading.has_moved, trained, new_state)

    def __call__(self, params: Any, step: int | None = None) -> dict[str, float]:
        """Measure at these weights, add that to the history, and return it as a row for a logger.

        The row has `weight_change`, `kernel_drift` and `linearization_error`; the absolute
        `weight_distance` and `output_change`; with labels, the loss and any accuracy; and the
        probes' numbers. `diverged` is 1 if anything is not finite, or the loss has grown a
        millionfold. All others are then NaN.

        Args:
            params: The weights w, in a tree like the initial one. After `from_torch`, the module.
            step: How many steps have been taken; by default one more than at the last call. A step
                that is given again replaces its earlier row.
        """
        _check_is_not_traced(params, step)
        step = tensors.as_numpy(step) if tensors.is_tensor(step) else step  # type: ignore[assignment]
        step = max(self._rows, default=0) + 1 if step is None else step
        step = checks.whole("step", step.item() if getattr(step, "size", 0) == 1 else step, 0)  # type: ignore[attr-defined]
        with self._numerics(), np.errstate(all="ignore"):
            self._rows[step] = row = self._measured(self._arrays_of(params), step)
            # A row at w₀ was measured before anything showed which arrays train.
            for earlier, other in self._rows.items():
                if not other.has_moved and other.trained != row.trained and not row.has_diverged:
                    self._rows[earlier] = self._measured(self._watched.start, earlier)
        return _logged(row.numbers) | {"diverged": float(row.has_diverged)}

    def _variables(self) -> NamedArrays:
        """All rows so far, in the order of their steps. What a row lacks is NaN."""
        steps, layers = sorted(self._rows), self._watched.function.layout.layers
        rows = [self._rows[step].numbers for step in steps]
        blanks = {name: np.nan * np.asarray(v) for row in rows for name, v in row.items()}
        series = {name: np.array([row.get(name, blanks[name]) for row in rows]) for name in blanks}
        series |= {"diverged": np.array(any(row.has_diverged for row in self._rows.values()))}
        series |= {"initial_loss": np.array(self._initial_loss)} if self._labels else {}
        return {"step": (("step",), np.array(steps, int))} | with_dimensions(series, steps, layers)

    def _notes(self, trained: tuple[bool, ...]) -> Iterator[Note]:
        """What a reader should know. `trained` marks the arrays that were ever differentiated."""
        function, rows = self._watched.function, self._rows
        pairs = zip(function.layout.layers, self._watched.squared_start, strict=True)
        yield from zero_start_notes([layer for layer, square in pairs if not square])
        if function.directions:
            yield directions_note(function.layout.outputs, function.directions)
        if function.is_coupled:
            yield COUPLED
        if state := dict.fromkeys(path for row in rows.values() for path in row.new_state):
            yield note("new_state", NEW_STATE, names=checks.listed(state, 4))
        if fewer := [
            s for s, row in rows.items() if row.trained != trained and not row.has_diverged
        ]:
            yield note("fewer_arrays", FEWER_ARRAYS, step=checks.listed(sorted(fewer), 4))

    def _record(self) -> watch_folder.WatchRecord:
        function = self._watched.function
        masks = [row.trained for row in self._rows.values() if not row.has_diverged]
        trained = tuple(np.any(masks or [function.trained], axis=0).tolist())
        keys = self._keys | {
            "weights": sum(array.size for array in compress(function.arrays, trained)),
            "examples": len(function.output),
            "outputs": function.layout.outputs,
            "loss": self._labels and self._training.loss_function.label,
            "probes": list(map(references.short_name, self._training.probes)),
            "directions": function.directions or None,
        }
        examples = [*jax.tree.leaves(self._watched.x), *([self._labels.y] if self._labels else [])]
        notes = list(self._notes(trained))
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


def _logged(numbers: dict[str, Any]) -> dict[str, float]:
    """Each number, and each entry of a probe's short vector: `name_1`, `name_2` and so on."""
    row = {}
    for name, value in numbers.items():
        is_by_layer = name in VARIABLES and "layer" in VARIABLES[name].dims
        if name in VARIABLES and name.endswith("_se"):  # they are for the verdict
            continue
        if np.ndim(value) == 0:
            row[name] = float(value)
        elif np.ndim(value) == 1 and len(value) <= MOST_LOGGED and not is_by_layer:
            row |= {f"{name}_{place}": float(entry) for place, entry in enumerate(value, start=1)}
    return row
