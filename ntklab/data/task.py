"""Examples to train on and to test on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float

from ntklab import checks


@dataclass(frozen=True, eq=False)
class Task:
    """Training and test examples, used exactly as given. Flat labels become one column."""

    x: Float[np.ndarray, "P dim"]
    y: Float[np.ndarray, "P outputs"]
    x_test: Float[np.ndarray, "T dim"]
    y_test: Float[np.ndarray, "T outputs"]
    classes: tuple[str, ...] = ()
    """The name of each output, if the labels are one-hot classes."""
    description: str = ""
    """What was read, and what was done to it."""

    def __post_init__(self) -> None:
        checks.check_fields(self, "", x=checks.matrix, x_test=checks.matrix)
        checks.check_fields(
            self,
            "",
            y=lambda name, y: checks.labels(name, y, len(self.x)),
            y_test=lambda name, y: checks.labels(name, y, len(self.x_test)),
        )
        for name, train, test in ("x", self.x, self.x_test), ("y", self.y, self.y_test):
            if train.shape[1] != test.shape[1]:
                raise ValueError(
                    f"{name} has {train.shape[1]} columns, but {name}_test has {test.shape[1]}"
                )

    @property
    def points(self) -> Float[np.ndarray, "P+T dim"]:
        """The training inputs, and then the test inputs."""
        return np.concatenate([self.x, self.x_test])


def squared_error(f: Float[np.ndarray, "... P C"], y: Float[np.ndarray, "... P C"]) -> Any:
    """The mean over examples of the squared error, summed over the outputs."""
    return np.mean(np.sum((f - y) ** 2, axis=-1), axis=-1)


def random_stream(base_seed: int, *coordinates: int) -> np.random.Generator:
    """A generator that is independent of the one for any other coordinates."""
    return np.random.default_rng(np.random.SeedSequence(base_seed, spawn_key=coordinates))
