"""A loss, as it applies to a network's outputs and a task's labels.

Training holds both as matrices with one row for each example, in which all positions lie side by
side. Class numbers become one-hot rows, and an ignored position a row of zeros.

A *position* is a place, such as a token, at which an example has outputs and a label of its own. A
task has a `form` if its examples are used as given, not flattened; it holds the labels' shape and,
for whole numbers, their range. The *cost* that training minimizes is the summed loss times
`loss.share`, such as the ½ of squared error.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from ntklab._util.checks import Refusal
from ntklab.autodiff.compiling import brief_jit
from ntklab.autodiff.jax_tools import jit_argument, static
from ntklab.config.descriptions.losses import Loss
from ntklab.data.task import TaskSizes

TRIED = 5  # a user's loss is checked on so many examples, and its curvature measured on 256


class NeededOutputs(NamedTuple):
    """What a task's labels ask of a network. See the same names in `NetworkSpec`."""

    outputs: int
    positions: tuple[int, ...] = ()
    has_class_numbers: bool = False

    @classmethod
    def of(cls, sizes: TaskSizes, loss: Loss) -> "NeededOutputs":
        """The outputs for a task of these sizes, under this loss."""
        if (form := sizes.form) is None:
            return cls(sizes.outputs)
        shape = () if form.label_shape == (1,) else form.label_shape
        if form.label_range:
            lowest, highest = form.label_range
            is_for_users = loss.is_users and not form.are_signs  # as for a hinge
            if form.has_classes or loss.needs_classes or is_for_users:
                if lowest < -1 or highest < 1:
                    raise Refusal(
                        f"the labels go from {lowest} to {highest}, but class numbers start at 0, "
                        "and there must be two classes or more; mark an ignored position with -1"
                    )
                return cls(highest + 1, shape, True)
        return cls(shape[-1], shape[:-1]) if shape else cls(1)


@dataclass(frozen=True)
class Objective:
    """A loss for outputs f and labels y of shape (examples, positions · C).

    Its methods take NumPy's arrays and JAX's alike.

    Attributes:
        loss: The loss ℓ.
        positions: The axes of the model's outputs between the examples' and the last.
        class_shape: The shape of one example's labels if they are class numbers; otherwise None.
    """

    loss: Loss
    positions: tuple[int, ...] = ()
    class_shape: tuple[int, ...] | None = None

    def encoded(self, y: Shaped[np.ndarray, "P ..."], outputs: int) -> Float[np.ndarray, "P C"]:
        """A task's labels as a matrix, for a network with so many `outputs` in all."""
        if self.class_shape is not None:
            y = y.reshape(-1, 1) == np.arange(outputs // math.prod(self.positions))[None]
        return y.reshape(-1, outputs).astype(float, copy=False)

    def _by_position(self, array: Any) -> Any:
        return array.reshape(len(array), *self.positions, -1)

    def per_example(self, f: Float[Any, "B C"], y: Float[Any, "B C"]) -> Float[Any, " B"]:
        """ℓ of each example, summed over the positions that count."""
        f, y = self._by_position(f), self._by_position(y)
        if self.loss.is_users:
            f, y = jnp.asarray(f), jnp.asarray(y)
            if self.class_shape is not None:
                y = jnp.where(y.any(axis=-1), y.argmax(axis=-1), -1).reshape(-1, *self.class_shape)
            with jax.numpy_rank_promotion("allow"):
                return self.loss.per_example(f, y)
        values = self.loss.per_example(f, y)
        if self.class_shape is not None:
            values = values * y.sum(axis=-1)
        return values.reshape(len(f), -1).sum(axis=-1) if self.positions else values

    def count(self, y: Float[Any, "B C"]) -> Any:
        """What a mean loss is taken over: the positions that count, or a user's loss's examples."""
        if self.loss.is_users:
            return len(y)
        if self.class_shape is not None:
            return y.sum().clip(min=1)
        return len(y) * math.prod(self.positions)

    def mean(self, f: Float[np.ndarray, "P C"], y: Float[np.ndarray, "P C"]) -> float:
        """The mean loss, which a run reports."""
        return float(np.asarray(self.per_example(f, y), float).sum() / self.count(y))

    def distance(
        self, f: Float[np.ndarray, "P C"], g: Float[np.ndarray, "P C"], y: Float[np.ndarray, "P C"]
    ) -> float:
        """The RMS over examples of |f - g|, at the positions that count under the labels y."""
        squares = self._by_position((f - g) ** 2).sum(axis=-1)
        if self.class_shape is not None:
            squares = squares * self._by_position(y).any(axis=-1)
        return float(np.sqrt(squares.sum() / len(f)))

    def accuracy(self, f: Float[np.ndarray, "P C"], y: Float[np.ndarray, "P C"]) -> float:
        """Among the positions that count, the share whose largest output is their class."""
        f, y = self._by_position(f), self._by_position(y)
        hits = f.argmax(axis=-1) == y.argmax(axis=-1)
        return float(np.mean(hits if self.class_shape is None else hits[y.any(axis=-1)]))

    def are_classes(self, y: Float[np.ndarray, "P C"]) -> bool:
        """Whether the labels are class numbers, or at each position probabilities of classes."""
        y = self._by_position(y)
        are_shares = y.shape[-1] > 1 and y.min() >= 0 and np.allclose(y.sum(axis=-1), 1)
        return bool(are_shares or self.class_shape is not None)


@jit_argument
@dataclass(frozen=True)
class Costs:
    """Each example's cost over α², for the model α (f - offset); see `autodiff.products`."""

    y: Float[Any, "P C"]
    offset: Float[Any, "P C"]
    scale: Any
    """α."""
    objective: Objective = static()

    def __call__(self, f: Float[Any, "B C"], rows: Any) -> Float[Any, " B"]:
        losses = self.objective.per_example(self.scale * (f - self.offset[rows]), self.y[rows])
        return self.objective.loss.share * losses / self.scale**2


def check_users_loss(objective: Objective, y: Float[np.ndarray, "P C"]) -> None:
    """Refuse a user's loss that does not give one number for each example, from that alone."""
    name, y = f"the loss {objective.loss.label}", np.resize(y, (TRIED, y.shape[1]))
    f = np.random.default_rng(0).uniform(0.1, 0.9, y.shape)
    outputs = objective._by_position(f).shape[1:]
    labels = outputs if objective.class_shape is None else objective.class_shape
    for count in TRIED, TRIED - 1:  # one of these differs from the number of outputs
        given = jax.eval_shape(objective.per_example, f[:count], y[:count])
        if getattr(given, "shape", None) != (count,) or given.dtype.kind in "biuc":
            found = (
                f"{given.dtype} of shape {given.shape}" if hasattr(given, "shape") else "no array"
            )
            raise Refusal(
                f"{name} must give one number for each example, here floats of shape ({count},), "
                f"but it gives {found}. It gets outputs of shape {(count, *outputs)} and labels of "
                f"shape {(count, *labels)}; sum over every axis but the first"
            )

    @brief_jit()
    def together_and_alone(f: Any, y: Any) -> tuple[Any, Any]:
        alone = jax.vmap(objective.per_example)(f[:, None], y[:, None])
        return objective.per_example(f, y), alone.reshape(-1)

    together, alone = together_and_alone(f, y)
    if not np.allclose(together, alone, rtol=1e-3, atol=1e-5, equal_nan=True):
        raise Refusal(
            f"{name} mixes the examples of a batch, as a mean over them does, or broadcasting "
            f"shapes (B,) against (B, 1). It gets outputs of shape {('B', *outputs)} and labels of "
            f"shape {('B', *labels)}; give each example's own loss".replace("'", "")
        )


def measured_curvature(objective: Objective, y: Float[np.ndarray, "P C"]) -> float:
    """How fast the slope of a user's loss changes: the largest |∇ℓ(f′) - ∇ℓ(f)| / |f′ - f|.

    f is zero, and random at the size of the labels y. f′ lies downhill from it, by half that size.
    The secant serves a loss with kinks too, such as the hinge, whose second derivative is zero.
    """
    y, rng = np.resize(y, (256, y.shape[1])), np.random.default_rng(0)
    size = 1.0 if objective.are_classes(y) else float(np.sqrt(np.mean(y**2))) or 1.0
    f = size * rng.standard_normal(y.shape)
    f[::4], f[1::4] = 0, abs(f[1::4])  # a loss may take only positive outputs

    @brief_jit()
    def secants(f: Any, y: Any) -> Any:
        slope = jax.grad(lambda f: objective.per_example(f, y).sum())
        at_f = slope(f)
        downhill = -at_f / jnp.linalg.norm(at_f, axis=1, keepdims=True)
        return jnp.linalg.norm(slope(f + size / 2 * downhill) - at_f, axis=1) / (size / 2)

    values = np.asarray(secants(f, y), float)
    if not (largest := values[np.isfinite(values)].max(initial=0)) > 0:
        raise Refusal(
            f"the loss {objective.loss.label} shows no curvature, from which the default rate "
            "would come; set training.learning_rate"
        )
    return float(largest)
