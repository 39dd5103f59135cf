"""A plan together with its examples: all that a cell's training is given."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ntklab.checks import Refusal
from ntklab.config import Training
from ntklab.data.task import Task
from ntklab.kernels import inputs
from ntklab.kernels.analytic import Limit
from ntklab.kernels.inputs import Inputs
from ntklab.kernels.jax_tools import current_device, enable_x64
from ntklab.model.architecture import Architecture
from ntklab.training.limit import TaskLimit
from ntklab.training.plan import Plan
from ntklab.training.schedules import step_factors


@contextmanager
def numerics(training: Training) -> Iterator[None]:
    """Compute in the dtype and at the precision that `training` asks for."""
    if training.dtype == "float64" and current_device().platform == "tpu":
        raise Refusal("a TPU has no float64; set training.dtype to float32, or use --device cpu")
    with (
        enable_x64(training.dtype == "float64"),
        jax.default_matmul_precision(training.precision),
        np.errstate(all="ignore"),  # divergence is flagged later
    ):
        yield


@dataclass(frozen=True, kw_only=True)
class Setup(Plan):
    """A `Plan`, with the task that it is carried out on.

    Attributes:
        task: The training and test examples.
        limits: Holds the analytic kernel that was last used on this task. Setups that share this
            dict compute that kernel only once.
    """

    task: Task
    limits: dict[Limit, TaskLimit] = field(default_factory=dict)

    @classmethod
    def of(
        cls, model: Architecture, task: Task, training: Training, width: int, **keywords: Any
    ) -> "Setup":
        """The setup for this task. `keywords` are the other attributes of `Plan` and `Setup`."""
        return cls(model, training, width, task.sizes, task=task, **keywords)

    @classmethod
    def from_plan(cls, plan: Plan, task: Task) -> "Setup":
        """The setup that carries out this plan on this task."""
        planned = {key.name: getattr(plan, key.name) for key in fields(Plan)}
        planned["sizes"] = task.sizes
        return cls(**planned, task=task)

    def shaped(self, x: Any) -> Float[np.ndarray, "N ..."]:
        """Inputs like the task's, in float64, and in the shape that the model takes."""
        return self.task.shaped(x, self.model.traits.takes_images)

    def network_inputs(self, x: Any) -> Inputs:
        """Inputs like the task's, in the shape and the dtype that the network takes."""
        return inputs.cast(self.shaped(x), self.training.dtype)

    @cached_property
    def points(self) -> Float[np.ndarray, "N ..."]:
        """The training inputs, then the test inputs if `is_compared`, in the model's shape."""
        return self.shaped(self.task.points if self.is_compared else self.task.x)

    def first_points(self, count: int) -> Inputs:
        """The first `count` of the `points`, in the network's dtype."""
        return inputs.cast(inputs.first(self.points, count), self.training.dtype)

    @cached_property
    def limit(self) -> TaskLimit | None:
        """The analytic NTK of the trained layers, without muP's factor, if there is one."""
        if (limit := self.network.limit) is None:
            return None
        if (on_task := self.limits.get(limit)) is None:
            sizes = self.compared_count, self.examples
            on_task = TaskLimit(limit, self.points, *sizes, self.stores_limit)
            self.limits.clear()
            self.limits[limit] = on_task
        return on_task

    def why_no_common_limit(self) -> str | None:
        """Why no one analytic kernel serves all widths, as the end of a sentence; or None."""
        if (limit := self.network.limit) is None:
            return self.network.why_no_limit
        if not self.model.traits.has_known_limit:
            wider = replace(self, width=2 * self.width).network.limit
            x = inputs.first(self.points, 2)
            if wider is None or not np.allclose(limit.matrix(x), wider.matrix(x)):
                return "this model's analytic kernel changes with its width"
        return None

    def check_images(self) -> None:
        """Refuse images whose channels seem to come first, if the model uses their shape."""
        image = self.task.image
        if image and image.may_be_channels_first and self.model.traits.uses_image_shape:
            raise Refusal(
                f"the examples have the shape {image.shape}, which looks channels-first, and a "
                "model gets images as (height, width, channels); pass np.moveaxis(x, 1, -1). If "
                "the model should get them as they are, give that shape as data.image_shape, or "
                "flatten them and reshape them in the model"
            )

    def _check_labels_are_classes(self) -> None:
        for y in self.task.y, self.task.y_test:
            if y.shape[1] < 2 or y.min() < 0 or not np.allclose(y.sum(axis=1), 1):
                remedy = "if they are classes, set data.classes, or give one-hot rows"
                if self.task.classes:
                    remedy = "use data.flip for label noise, and not data.noise_var"
                raise Refusal(
                    f"training.loss is {self.training.loss}, which needs classes, but the labels "
                    f"are a regression target; {remedy}"
                )

    def check(self, widest: int | None = None) -> None:
        """Refuse a setup that cannot be trained.

        `widest` is the largest width of the run. If it differs from this setup's width, a user's
        model that has the same number of parameters at both widths is refused too.
        """
        training = self.training
        training.check_batch(self.examples)
        if training.loss_function.needs_classes:
            self._check_labels_are_classes()
        self.check_images()
        other = replace(self, width=widest).network if widest and widest != self.width else None
        with numerics(training):  # as in training, which then reuses the compiled `start`
            self.network.check(self.network_inputs(self.task.x[: self.compared_count]), other)
            step_factors(training, 0, min(training.steps, 100))
        if self.update_rule.is_ready_made and training.learning_rate:
            raise Refusal(
                "training.learning_rate cannot reach a transformation that is already made; give "
                "training.optimizer a function from the step to one, such as optax.adam"
            )
        if self.ridge and training.weight_decay:
            raise Refusal("ridge and training.weight_decay are two penalties; keep one")
