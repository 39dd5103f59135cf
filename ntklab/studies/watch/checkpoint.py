"""What the probes see of one call of a watch."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs, products
from ntklab.data.task import Task
from ntklab.networks.as_function import tree_inputs
from ntklab.studies.watch.measurements import Watched, WatchMeasurement
from ntklab.training.snapshot import Snapshot, read_only_task


@dataclass(frozen=True)
class WatchedCheckpoint:
    """One call of a watch, as the probes see it; see `probes.Probed`."""

    watched: Watched
    labels: Any
    arrays: list[Any]
    reading: WatchMeasurement
    step: int

    @property
    def kernel(self) -> Float[np.ndarray, "1 P P"]:
        return self.reading.kernel[None]

    @property
    def y(self) -> Float[np.ndarray, "P C"]:
        return self.labels.y  # type: ignore[no-any-return]

    @property
    def predictions(self) -> dict[str, Float[np.ndarray, "1 P C"]]:
        return {"network": self.reading.values[None]}

    def sharpness(self, seed: int) -> float:
        return self.watched.sharpness(self.arrays, self.labels)

    def snapshot(self, seed: int) -> Snapshot:
        return WatchedSnapshot(self)


class WatchedSnapshot(Snapshot):
    """What a watch gives to a user's probe. Its `task` has the watched examples as both sets."""

    def __init__(self, checkpoint: WatchedCheckpoint) -> None:
        self._now, self.step = checkpoint, checkpoint.step
        self._function = checkpoint.watched.function

    @cached_property
    def task(self) -> Task:  # type: ignore[override]
        if self._now.labels is None:
            raise Refusal("this watch has no labels, and so no task; pass y")
        x = self._now.watched.x
        return read_only_task(replace(self._now.labels.task, x=x, x_test=x))

    @property
    def params(self) -> Any:
        return self._function.as_given(deepcopy(self._now.arrays))

    @property
    def start(self) -> Any:
        return self._function.as_given(deepcopy(self._now.watched.start))

    @property
    def kernel(self) -> Float[np.ndarray, "P P"]:
        return self._now.reading.kernel.copy()

    def predict(self, x: Any) -> Float[np.ndarray, "T ..."]:
        x = inputs.cast(tree_inputs(x, name="x")[0], self._function.dtype)
        (values,) = np.asarray(products.outputs(self._function, self._now.arrays, None, x), float)
        return values.reshape(-1, *self._function.output.shape[1:])

    def features(self, x: Any) -> Any:
        raise Refusal("a watch knows no hidden layers; compute them from `params`")
