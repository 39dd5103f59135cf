"""A plan together with its examples: all that the training of one network is given.

A `Plan` holds what follows from the config and the data's sizes: the `network` at its width, the
loss (`objective`), the optimizer (`update_rule`) and any `ridge`. A `Setup` adds the data, and
refuses combinations that cannot be trained. `network.evaluation` is the network in evaluation mode.

"Limit" means the infinite-width limit: `network.limit` computes the analytic kernel on any points,
and `Setup.limit` holds it on this task's. The plan counts the points in four ways:

    examples           the training examples, P
    point_count        those, and any test examples after them
    compared_count     the first few of these, on which the network's kernel is measured
    limit_point_count  the first so many, on which the analytic kernel is needed
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.autodiff import inputs
from ntklab.autodiff.inputs import Inputs
from ntklab.autodiff.jax_tools import current_device, enable_x64
from ntklab.config import Training
from ntklab.config.descriptions.architecture import Architecture
from ntklab.config.training import OPTIMIZERS
from ntklab.data.task import Task
from ntklab.kernels.analytic import Limit
from ntklab.networks.scaling.rule import why_not_under_sgd
from ntklab.training.limit import TaskLimit
from ntklab.training.objective import check_users_loss, measured_curvature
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
        limits: Holds the analytic kernel that was last used on this task, by its function and its
            number of points. Setups that share this dict compute that kernel only once.
    """

    task: Task
    limits: dict[tuple[Limit, int], TaskLimit] = field(default_factory=dict)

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

    @cached_property
    def y(self) -> Float[np.ndarray, "P C"]:
        """The training labels, as the `objective` takes them."""
        return self.objective.encoded(self.task.y, self.outputs)

    @cached_property
    def y_test(self) -> Float[np.ndarray, "T C"]:
        """The test labels, likewise."""
        return self.objective.encoded(self.task.y_test, self.outputs)

    @property
    def has_classes(self) -> bool:
        """Whether the labels are classes, and so have an accuracy."""
        objective = self.objective
        is_by_loss = objective.loss.needs_classes or objective.class_shape is not None
        return bool(self.task.classes or is_by_loss)

    @cached_property
    def loss_curvature(self) -> float:  # type: ignore[override]
        with numerics(self.training):
            return self.objective.loss.curvature or measured_curvature(self.objective, self.y)

    def shaped(self, x: Any) -> Inputs:
        """Inputs like the task's, with floats in float64, and in the shape that the model takes."""
        return self.task.shaped(x, self.network.evaluation.takes_images)

    def network_inputs(self, x: Any) -> Inputs:
        """Inputs like the task's, in the shape and the dtype that the network takes."""
        return inputs.cast(self.shaped(x), self.training.dtype)

    @cached_property
    def points(self) -> Inputs:
        """The training inputs, then the test inputs if `is_tested`, in the model's shape."""
        return self.shaped(self.task.points if self.is_tested else self.task.x)

    def first_points(self, count: int) -> Inputs:
        """The first `count` of the `points`, in the network's dtype."""
        return inputs.cast(inputs.first(self.points, count), self.training.dtype)

    @cached_property
    def limit(self) -> TaskLimit | None:
        """The analytic NTK of the trained layers, without muP's factor, if there is one."""
        if (limit := self.network.limit) is None:
            return None
        if (on_task := self.limits.get(key := (limit, self.limit_point_count))) is None:
            points, sizes = self.points[: key[1]], (self.compared_count, self.examples)
            on_task = TaskLimit(limit, points, *sizes, self.stores_limit)
            self.limits.clear()
            self.limits[key] = on_task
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
        image, traits = self.task.image, self.model.traits
        is_in_doubt = image and image.may_be_channels_first and traits.uses_image_shape
        if image and is_in_doubt and self.network.evaluation.takes_images:
            raise Refusal(
                f"the examples have the shape {image.shape}, which looks channels-first, and a "
                "model gets images as (height, width, channels); pass np.moveaxis(x, 1, -1). If "
                "the model should get them as they are, give that shape as data.image_shape, or "
                "flatten them and reshape them in the model"
            )

    def _check_labels(self) -> None:
        """Refuse labels that are no classes, if the loss needs them; or that are all ignored."""
        objective, task = self.objective, self.task
        for name, y in ("y", task.y), ("y_test", task.y_test):
            if objective.class_shape is not None:
                if y.max() < 0:
                    raise Refusal(f"every label in {name} is -1, and so is ignored; keep some")
            elif objective.loss.needs_classes and not objective.are_classes(y.reshape(len(y), -1)):
                cause = "a regression target; if they are classes, set data.classes, or give "
                cause += "class numbers of a whole type" if task.as_is else "one-hot rows"
                if y.shape[-1] > 1 and np.isin(y, (0, 1)).all():
                    cause = (
                        f"rows of 0 and 1 of which some in {name} have several ones, or none; "
                        "give one class for each, or use squared error or a loss of your own"
                    )
                elif task.classes:
                    cause = (
                        "no probabilities, whose rows would sum to 1; for label noise use "
                        "data.flip, and not data.noise_var"
                    )
                raise Refusal(
                    f"training.loss is {self.training.loss}, which needs classes, but the labels "
                    f"are {cause}"
                )

    def _check_can_be_rescaled(self) -> None:
        """Refuse an optimizer or a decay that `model.rescale` cannot put in muP or NTK scaling."""
        training, name = self.training, references.short_name(self.training.optimizer)
        if references.is_code(training.optimizer):
            raise Refusal(
                f"model.rescale cannot scale your own optimizer, {name}; name one of "
                f"{', '.join(OPTIMIZERS)}, or use ntklab.rescale in your own loop"
            )
        if training.is_sgd and self.model.scaling.learns_features:
            network = self.network.evaluation
            if why := why_not_under_sgd(
                references.short_name(self.model.source), network.bottlenecks
            ):
                raise Refusal(why)
        if self.update_rule.decay == "in the gradient" and not training.is_sgd:
            raise Refusal(
                f"model.rescale cannot scale a weight decay under {name}: added to the gradient, "
                "it has no limit at large width. Use adamw"
            )

    def check(self, widest: int | None = None) -> None:
        """Refuse a setup that cannot be trained.

        `widest` is the largest width of the run. If it differs from this setup's width, a user's
        model that has the same number of parameters at both widths is refused too.
        """
        training = self.training
        if jax.sharding.get_abstract_mesh().size > 1:
            raise Refusal(
                "ntklab places its own networks, so train outside jax.set_mesh; to spread one over "
                "several devices, set devices_per_cell. A Watch works under a mesh"
            )
        training.check_batch(self.examples)
        self._check_labels()
        self.check_images()
        if self.model.scaling.is_rescaled:
            self._check_can_be_rescaled()
        other = replace(self, width=widest).network if widest and widest != self.width else None
        with numerics(training):  # as in training, which then reuses the compiled `start`
            self.network.evaluation.check_inputs(self.first_points(self.point_count))
            self.network.check(self.first_points(self.compared_count), other)
            step_factors(training, 0, min(training.steps, 100))
            if self.objective.loss.is_users:
                check_users_loss(self.objective, self.y)
        if self.update_rule.is_ready_made and training.learning_rate:
            raise Refusal(
                "training.learning_rate cannot reach a transformation that is already made; give "
                "training.optimizer a function from the learning rate to one, such as optax.adam"
            )
        if self.ridge and training.weight_decay:
            raise Refusal("ridge and training.weight_decay are two penalties; keep one")
