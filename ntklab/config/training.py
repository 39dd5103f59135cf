"""The [training] section of a config: how a network is trained, and what is measured.

The *twins* are two models that train beside the network on the same batches: its linearization at
w₀, and descent under the infinite-width NTK. A probe is an optional measurement at each checkpoint.
`key(default, check)` declares a field with its validator.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Int

from ntklab._util import checks, references
from ntklab._util.checks import Refusal, key
from ntklab.config.descriptions.losses import CROSS_ENTROPY, SQUARED, Loss, users_loss
from ntklab.config.variables import PROBES

Dtype = Literal["float32", "float64"]
Precision = Literal["highest", "high", "default"]
Anchor = Literal["zero", "initial"]

# To add a loss, add a row with its `Loss`.
LOSSES = {
    "squared": SQUARED,
    "cross_entropy": CROSS_ENTROPY,
}
OPTIMIZERS = ("sgd", "adam", "adamw", "adamax", "adagrad", "lion", "muon", "radam", "rmsprop")
# The optimizers that decay the weights apart from the gradient, with optax's default decay.
DECOUPLED_DECAYS = {"adamw": 1e-4, "lion": 1e-3, "muon": 0.0}
SCHEDULES = ("constant", "warmup", "cosine", "steps")
MAY_BE_CODE = ("optimizer", "schedule", "loss")  # the keys that can be one function of the user's
MOST_STEPS, MOST_CHECKPOINTS = 10**9, 100_000


def _checkpoints(name: str, value: Any) -> int | tuple[int, ...]:
    """Check a number of checkpoints, or a list of their steps. Step 0 need not be listed."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        steps = checks.axis(partial(checks.whole, least=0))(name, value)
        return tuple(step for step in steps if step) or (0,)
    return checks.whole(name, value)


_probes = checks.each(partial(references.check, built_in=PROBES), least=0)


@dataclass(frozen=True)
class Training:
    """Descent on the sum of the loss over the batch.

    Attributes:
        steps: The number of updates.
        batch_size: Examples per step. Omitted: all of them, which is gradient descent.
        learning_rate: The learning rate η. Omitted: chosen from the kernel's top eigenvalue.
        momentum: Heavy-ball momentum, for sgd.
        optimizer: sgd, adam, adamw, adamax, adagrad, lion, muon, radam or rmsprop; any optax
            transformation, or a function from the learning rate to one; or file.py:name for either.
        center: Subtract the initial function, so that training starts from zero.
        output_scale: The model is α (f(w) - f(w₀)), and sgd's learning rate is divided by α².
        checkpoints: At how many log-spaced steps everything is measured, or a list of those steps.
            Step 0 and the last step always are.
        dtype: The network's floats: float32 or float64. Kernels are float64 either way.
        precision: The precision of matrix products: highest, high or default. The lower ones are
            faster on a GPU or TPU, and keep about three digits.
        loss: squared, for half the squared error, or cross_entropy; or a function of (outputs,
            labels) that gives one number for each example, or file.py:name for one.
        relative_rate: The learning rate of sgd in units of 1/λ_max, in place of learning_rate.
        schedule: constant, warmup, cosine or steps; or a function from the step's number to a
            factor on η, or file.py:name for one.
        warmup_steps: Over how many steps η rises from zero, under any schedule. Omitted: a tenth
            of the steps for warmup, and otherwise none.
        drop_steps: For the schedule steps: where η drops. Omitted: after 1/2 and 3/4 of the steps.
        drop_factor: What each drop multiplies η by.
        weight_decay: Under sgd, a step shrinks the weights by η times this. Omitted: optax's
            0.0001 for adamw and 0.001 for lion, and otherwise 0.
        decay_toward: zero, or the initial weights.
        trainable: The layers that train: numbers from 1, readout, or the names of a Model's
            parameters, with * as a wildcard. Omitted: all.
        probes: What else to measure: sharpness, spectrum, alignment, predictions, weights; a
            function of a Snapshot, or file.py:name for one.
        compare: Follow the twins, the kernels and the theory. Without them a run has its errors
            and the movement of its layers, and is faster, as for tuning a rate.

    >>> Training(steps=100, checkpoints=(10, 50)).checkpoints
    (10, 50)
    """

    steps: int = key(300, checks.whole, most=MOST_STEPS)
    batch_size: int | None = key(None, checks.whole)
    learning_rate: float | None = key(None, checks.positive)
    momentum: float = key(0.0, checks.fraction)
    optimizer: Any = key("sgd", references.check, built_in=OPTIMIZERS)
    center: bool = key(True, checks.flag)
    output_scale: float = key(1.0, checks.positive)
    checkpoints: int | tuple[int, ...] = key(12, _checkpoints)
    dtype: Dtype = key("float32", checks.choice, options=get_args(Dtype))
    precision: Precision = key("highest", checks.choice, options=get_args(Precision))
    loss: str | Callable[..., Any] = key("squared", references.check, built_in=LOSSES)
    relative_rate: float | None = key(None, checks.positive)
    schedule: str | Callable[..., Any] = key("constant", references.check, built_in=SCHEDULES)
    warmup_steps: int | None = key(None, checks.whole, least=0)
    drop_steps: tuple[int, ...] = key((), checks.axis(checks.whole, least=0))
    drop_factor: float = key(0.1, checks.positive)
    weight_decay: float | None = key(None, checks.non_negative)
    decay_toward: Anchor = key("zero", checks.choice, options=get_args(Anchor))
    trainable: tuple[str | int, ...] | str | None = key(None, checks.names)
    probes: tuple[str | Callable[..., Any], ...] = key((), _probes)
    compare: bool = key(True, checks.flag)

    def __post_init__(self) -> None:
        checks.check_keys(self, "training.")
        name, steps = references.name_of(self.optimizer), self.steps
        if self.momentum and not self.is_sgd:
            raise Refusal(f"training.momentum belongs to sgd, not to {name}; set it to 0")
        if self.relative_rate and not self.is_sgd:
            raise Refusal(
                f"training.relative_rate belongs to sgd: no kernel sets the rate of {name}. "
                "Use training.learning_rate"
            )
        if self.learning_rate and self.relative_rate:
            raise Refusal(
                "training.learning_rate and training.relative_rate both set the learning rate; "
                "keep one"
            )
        sets_drops = self.drop_steps or self.drop_factor != Training.drop_factor
        if sets_drops and self.schedule != "steps":
            raise Refusal(
                "training.drop_steps and drop_factor belong to the schedule steps; set "
                "training.schedule to it"
            )
        if (self.warmup_steps or 0) >= steps:
            raise Refusal(f"training.warmup_steps must be below training.steps, {steps}")
        if self.trainable == ():
            raise Refusal(
                "training.trainable is empty, which leaves nothing to train; name a layer, or "
                "omit it"
            )
        listed = self.checkpoints
        if isinstance(listed, tuple) and listed[-1] > steps:
            raise Refusal(
                f"training.checkpoints goes up to {listed[-1]}, beyond training.steps, {steps}"
            )
        checks.whole("training.checkpoints", self.checkpoint_count, most=MOST_CHECKPOINTS)

    @property
    def checkpoint_count(self) -> int:
        """An upper bound on the number of checkpoints between step 0 and the last step."""
        listed = self.checkpoints
        return len(listed) if isinstance(listed, tuple) else min(listed, self.steps)

    @property
    def loss_function(self) -> Loss:
        """The object that `loss` names."""
        loss: Any = self.loss
        return users_loss(loss) if references.is_code(loss) else LOSSES[loss]

    @property
    def is_sgd(self) -> bool:
        """Whether the optimizer is sgd, the only one known to be linear in the gradient."""
        return isinstance(self.optimizer, str) and self.optimizer == "sgd"

    @property
    def decoupled_decay(self) -> float | None:
        """The default decay of adamw, lion or muon, which is apart from the gradient; else None."""
        return DECOUPLED_DECAYS.get(references.name_of(self.optimizer))

    @property
    def decay(self) -> float:
        """The weight decay in use: `weight_decay`, or else the optimizer's default."""
        return (self.decoupled_decay or 0.0) if self.weight_decay is None else self.weight_decay

    @property
    def shrinks(self) -> bool:
        """Whether there is a decay toward zero, which shrinks the initial weights too."""
        return self.decay > 0 and self.decay_toward == "zero"

    @property
    def is_scheduled(self) -> bool:
        """Whether η changes from step to step."""
        return self.schedule != "constant" or bool(self.warmup_steps)

    @property
    def code(self) -> list[Any]:
        """The user's own optimizer, schedule, loss and probes."""
        values = [*(getattr(self, name) for name in MAY_BE_CODE), *self.probes]
        return list(filter(references.is_code, values))

    def loaded(self, loader: references.Loader) -> "Training":
        """A copy in which the user's `code` is loaded, and not named."""
        code = {name: loader.load(getattr(self, name)) for name in MAY_BE_CODE}
        return replace(self, **code, probes=tuple(map(loader.load, self.probes)))

    def record(self) -> dict[str, Any]:
        """The section as a config file has it. The user's code stands by its name."""
        code = {name: references.name_of(getattr(self, name)) for name in MAY_BE_CODE}
        return vars(self) | code | {"probes": list(map(references.name_of, self.probes))}

    def batch(self, examples: int) -> int:
        """B, the number of examples in a step, for a training set of this size."""
        return min(self.batch_size or examples, examples)

    def check_batch(self, examples: int) -> None:
        """Refuse a batch that is larger than a training set of this size."""
        if self.batch_size is not None and self.batch_size > examples:
            raise Refusal(
                f"training.batch_size is {self.batch_size}, but there are only {examples} "
                "training examples; lower it, or omit it for gradient descent"
            )

    def checkpoint_steps(self) -> Int[np.ndarray, " checkpoint"]:
        """The steps at which everything is measured, from 0 to the last."""
        chosen: Any = self.checkpoints
        if isinstance(chosen, int):
            chosen = np.geomspace(self.steps, 1, min(chosen, 100 * self.steps)).round()
        return np.unique(np.r_[0, chosen, self.steps]).astype(int)
