"""All that a cell's training is given, and what follows from it before any number is drawn."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Float

from ntklab import references
from ntklab.checks import Refusal
from ntklab.data.task import Task
from ntklab.families.network import Network
from ntklab.families.registry import network_of, vet
from ntklab.kernels.analytic import Limit
from ntklab.model.custom import AnyModel
from ntklab.training import limit as limits
from ntklab.training.limit import COMPARED, NODES, Curvature, TaskLimit
from ntklab.training.loop import Recipe
from ntklab.training.losses import LOSSES, check_labels
from ntklab.training.options import Training
from ntklab.training.schedules import step_factors

MOST_TANGENT_ENTRIES = 2**26  # of a linear twin's kernel, over all pairs of outputs


@contextmanager
def numerics(training: Training) -> Iterator[None]:
    """Compute in the dtype and at the precision that `training` asks for."""
    with (
        jax.enable_x64(training.dtype == "float64"),
        jax.default_matmul_precision(training.precision),
        np.errstate(all="ignore"),  # divergence is flagged later
    ):
        yield


def linear_twin_space(
    network: Network, training: Training, train: int, points: int
) -> Literal["function", "weight"]:
    """Function space where it serves, fits, and is the cheaper over some hundreds of steps."""
    layout, batch = network.layout, training.batch(train)
    entries = points * train * layout.outputs**2
    if not training.is_sgd or training.shrinks or entries > MOST_TANGENT_ENTRIES:
        return "weight"
    forming = points * train * sum(shape.pair_flops(True) for shape in network.factor_shapes(True))
    by_kernel = 2 * forming + 300 * 30 * entries * batch / points
    return "function" if by_kernel < 300 * layout.step_flops(batch) + 5e10 else "weight"


def limit_twin(network: Network, training: Training, train: int, points: int) -> Limit | str:
    """The kernel of the limit twin, or the reason why there is no such twin."""
    limit = network.limit()
    if isinstance(limit, str):
        return limit
    if not training.is_sgd:
        return f"no fixed kernel describes {references.short_name(training.optimizer)}"
    if training.shrinks and (
        limit.shrunk(1, 1) is None or points * train * len(NODES) ** 2 > limits.MOST_ENTRIES
    ):
        return (
            "a decay toward zero changes even an infinitely wide kernel, which ntklab follows only "
            "for an MLP on up to about 1,400 examples"
        )
    return limit


@dataclass(frozen=True)
class Setup:
    """A model of one width, a task and a way to train."""

    model: AnyModel
    task: Task
    training: Training
    width: int
    ridge: float = 0.0
    """Adds ½ ridge α² |w - w₀|² to the cost, which is kernel regression's ridge."""
    compared: bool = True
    """Whether it has twins, and its kernel and its test error are followed."""
    devices: int = 1
    """Over how many devices the network is spread."""
    limits: dict[Any, TaskLimit] = field(default_factory=dict)
    """The last limit on this task. Setups that share the dict share the work."""

    def __post_init__(self) -> None:
        loader = references.Loader()
        object.__setattr__(self, "model", self.model.loaded(loader))
        object.__setattr__(self, "training", self.training.loaded(loader))

    @cached_property
    def points(self) -> Float[np.ndarray, "N ..."]:
        """The training inputs, and then the test inputs if they are followed."""
        return self.inputs(self.task.points if self.compared else self.task.x)

    def inputs(self, x: Any) -> Float[np.ndarray, "N ..."]:
        """Inputs like the task's, in the shape that the model takes."""
        return self.task.inputs(x, self.model.takes_images)

    def network_at(self, width: int) -> Network:
        sizes = width, self.inputs(self.task.x[:1]).shape[1:], self.task.y.shape[1]
        return network_of(self.model, *sizes, self.training.trainable, self.training.dtype)  # type: ignore[arg-type]

    @cached_property
    def network(self) -> Network:
        return self.network_at(self.width)

    @property
    def examples(self) -> int:
        return len(self.task.x)

    @property
    def batch(self) -> int:
        return self.training.batch(self.examples)

    @property
    def head(self) -> int:
        """On how many training points kernels and features are compared."""
        return min(self.examples, COMPARED)

    @property
    def scale(self) -> float:
        """α, with muP's factor."""
        return float(self.training.output_scale * self.width**self.model.scaling.output_power)

    @cached_property
    def limit(self) -> TaskLimit | None:
        """The analytic NTK of the trained layers, without muP's factor, if there is one."""
        if isinstance(limit := self.network.limit(), str):
            return None
        if (found := self.limits.get(limit)) is None:
            self.limits.clear()
            found = self.limits[limit] = TaskLimit(limit, self.points, self.examples)
        return found

    @cached_property
    def recipe(self) -> Recipe:
        """How the network descends."""
        training, square = self.training, self.width**self.model.scaling.square_power
        leaves = [leaf for leaf in self.network.layout.leaves if leaf.trained]
        by_leaf = tuple(square if leaf.square else 1 for leaf in leaves)
        decays = "apart" if training.own_decay and not self.ridge else "in the gradient"
        return Recipe(
            loss=training.loss,
            optimizer=training.optimizer,
            has_momentum=training.momentum > 0,
            decay=decays if training.decay or self.ridge else None,  # type: ignore[arg-type]
            toward_zero=training.shrinks and not self.ridge,
            leaf_rates=None if training.is_sgd or set(by_leaf) == {1} else by_leaf,
        )

    @property
    def gradient_factor(self) -> float:
        """1/α² for sgd. Other optimizers get only muP's part of that, for the sake of their ε."""
        return (self.scale / (1 if self.training.is_sgd else self.training.output_scale)) ** -2

    @property
    def decay(self) -> float:
        """The factor on the weights in a step. A batch carries its share of a ridge."""
        penalty = self.batch / self.examples * self.ridge * self.scale**2 * self.gradient_factor
        return penalty or self.training.decay

    def step_size(self, curvature: Curvature | None) -> float:
        """The user's step, or a quarter of the largest stable one under a kernel K:

            η = 0.5 / ( h (s λ_max + (1 - s) max_μ K_μμ / (1 - β)) + decay )
            s = (B - 1) / (P - 1)

        The denominator is the curvature that a batch of B out of P examples sees. It runs from one
        example's at B = 1 to the whole set's at B = P. Momentum β amplifies the first, noisy part,
        and h bounds the loss's own. The margin is for narrow networks, whose kernels can be several
        times larger.
        """
        training = self.training
        if training.learning_rate or not training.is_sgd or curvature is None:
            return training.learning_rate or (
                np.nan if self.recipe.is_ready_made else self.model.scaling.adaptive_step
            )
        if not curvature.top > 0:
            raise Refusal(
                "the kernel is zero on the training inputs, so nothing would move; set model.b_std "
                "above 0, or train layers that the output depends on"
            )
        if training.relative_rate:
            return training.relative_rate / curvature.top
        share = (self.batch - 1) / max(self.examples - 1, 1)
        top, diagonal = (
            LOSSES[training.loss].curvature * value + self.ridge for value in curvature
        )
        noisy = (1 - share) * diagonal / (1 - training.momentum)
        return float(0.5 / (share * top + noisy + training.decay))

    def check_images(self) -> None:
        """Refuse images whose channels seem to come first, if the model uses their shape."""
        image, source = self.task.image, self.model.source
        uses_shape = source == "convnet" or references.is_code(source)
        if image and image.may_be_channels_first and uses_shape:
            raise Refusal(
                f"the examples have the shape {image.shape}, which looks channels-first, and a "
                "model gets images as (height, width, channels); pass np.moveaxis(x, 1, -1). If "
                "the model should get them as they are, give that shape as data.image_shape, or "
                "flatten them and reshape them in the model"
            )

    def check(self, other_width: int | None = None) -> None:
        """Refuse what cannot be trained. With `other_width`, the width must also matter."""
        training = self.training
        training.batch(self.examples)
        check_labels(training.loss, self.task)
        self.check_images()
        x = self.inputs(self.task.x[: self.head]).astype(training.dtype)
        other = self.network_at(other_width) if other_width else None
        with numerics(training):  # as in training, which then reuses the compiled `start`
            vet(self.model, self.network, other, x)
        with numerics(training):
            step_factors(training, 0, min(training.steps, 100))
        if self.recipe.is_ready_made and training.learning_rate:
            raise Refusal(
                "training.learning_rate cannot reach a transformation that is already made; give "
                "training.optimizer a function from the step to one, such as optax.adam"
            )
        if self.ridge and training.weight_decay:
            raise Refusal("ridge and training.weight_decay are two penalties; keep one")
