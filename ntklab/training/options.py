"""How a network is trained."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from jaxtyping import Int

from ntklab import checks, references
from ntklab.checks import Refusal
from ntklab.training.losses import LOSSES
from ntklab.variables import PROBES

Dtype = Literal["float32", "float64"]
Precision = Literal["highest", "high", "default"]
Anchor = Literal["zero", "initial"]

# optax's functions. A number is the default of a decay that acts apart from the gradient.
OPTIMIZERS = {"sgd": None, "adam": None, "adamw": 1e-4, "adamax": None, "adagrad": None}
OPTIMIZERS |= {"lion": 1e-3, "radam": None, "rmsprop": None}
SCHEDULES = ("constant", "warmup", "cosine", "steps")
MOST_STEPS, MOST_CHECKPOINTS = 10**9, 100_000


@dataclass(frozen=True)
class Training:
    """Descent on the sum of the loss over the batch.

    Attributes:
        steps: The number of updates.
        batch_size: Examples per step. Omitted: all of them, which is gradient descent.
        learning_rate: The step η. Omitted: chosen from the kernel's top eigenvalue.
        momentum: Heavy-ball momentum, for sgd.
        optimizer: sgd, adam, adamw, adamax, adagrad, lion, radam or rmsprop; any optax
            transformation, or a function from the step to one; or file.py:name for either.
        center: Subtract the initial function, so that training starts from zero.
        output_scale: The model is α (f(w) - f(w₀)), and sgd's step is divided by α².
        checkpoints: At how many log-spaced steps everything is measured, or a list of those steps.
            Step 0 and the last step always are.
        dtype: Of the network. Kernels are float64 either way.
        precision: Of matrix products. Lower ones are faster on a GPU or TPU, and keep about three
            digits.
        loss: squared, for half the squared error, or cross_entropy.
        relative_rate: The step of sgd in units of 1/λ_max, in place of learning_rate.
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

    >>> Training(steps=100, checkpoints=(10, 50)).checkpoints
    (10, 50)
    """

    steps: int = 300
    batch_size: int | None = None
    learning_rate: float | None = None
    momentum: float = 0.0
    optimizer: Any = "sgd"
    center: bool = True
    output_scale: float = 1.0
    checkpoints: int | tuple[int, ...] = 12
    dtype: Dtype = "float32"
    precision: Precision = "highest"
    loss: str = "squared"
    relative_rate: float | None = None
    schedule: str | Callable[[int], Any] = "constant"
    warmup_steps: int | None = None
    drop_steps: tuple[int, ...] = ()
    drop_factor: float = 0.1
    weight_decay: float | None = None
    decay_toward: Anchor = "zero"
    trainable: tuple[str | int, ...] | str | None = None
    probes: tuple[str | Callable[..., Any], ...] = ()

    def __post_init__(self) -> None:
        checks.check_fields(
            self,
            "training.",
            steps=partial(checks.whole, most=MOST_STEPS),
            batch_size=checks.optional(checks.whole),
            learning_rate=checks.optional(checks.positive),
            momentum=checks.fraction,
            optimizer=partial(references.check, built_in=OPTIMIZERS),
            center=checks.flag,
            output_scale=checks.positive,
            checkpoints=_checkpoints,
            dtype=partial(checks.choice, options=get_args(Dtype)),
            precision=partial(checks.choice, options=get_args(Precision)),
            loss=partial(checks.choice, options=LOSSES),
            relative_rate=checks.optional(checks.positive),
            schedule=partial(references.check, built_in=SCHEDULES),
            warmup_steps=checks.optional(partial(checks.whole, least=0)),
            drop_steps=checks.axis(checks.whole, least=0),
            drop_factor=checks.positive,
            weight_decay=checks.optional(checks.non_negative),
            decay_toward=partial(checks.choice, options=get_args(Anchor)),
            trainable=checks.optional(checks.names),
            probes=checks.each(partial(references.check, built_in=PROBES), least=0),
        )
        self._check_together()

    def _check_together(self) -> None:
        name, steps = references.name_of(self.optimizer), self.steps
        if self.momentum and not self.is_sgd:
            raise Refusal(f"training.momentum belongs to sgd, not to {name}; set it to 0")
        if self.relative_rate and not self.is_sgd:
            raise Refusal(
                f"training.relative_rate belongs to sgd: no kernel sets the step of {name}. "
                "Use training.learning_rate"
            )
        if self.learning_rate and self.relative_rate:
            raise Refusal(
                "training.learning_rate and training.relative_rate both set the step; keep one"
            )
        if self.schedule != "steps" and (
            self.drop_steps or self.drop_factor != Training.drop_factor
        ):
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
        count = len(listed) if isinstance(listed, tuple) else min(listed, steps)
        checks.whole("training.checkpoints", count, most=MOST_CHECKPOINTS)

    @property
    def is_sgd(self) -> bool:
        """Whether the updates are known to be linear in the gradient."""
        return isinstance(self.optimizer, str) and self.optimizer == "sgd"

    @property
    def own_decay(self) -> float | None:
        """The default of an optimizer that decays the weights apart from the gradient."""
        return OPTIMIZERS.get(self.optimizer) if isinstance(self.optimizer, str) else None

    @property
    def decay(self) -> float:
        """The weight decay in use."""
        return (self.own_decay or 0.0) if self.weight_decay is None else self.weight_decay

    @property
    def shrinks(self) -> bool:
        """Whether the decay pulls on the initial weights too."""
        return self.decay > 0 and self.decay_toward == "zero"

    @property
    def is_scheduled(self) -> bool:
        """Whether η changes from step to step."""
        return self.schedule != "constant" or bool(self.warmup_steps)

    @property
    def code(self) -> list[Any]:
        """The user's own optimizer, schedule and probes."""
        return list(filter(references.is_code, [self.optimizer, self.schedule, *self.probes]))

    def loaded(self, loader: references.Loader) -> "Training":
        """The same, with the user's code loaded."""
        optimizer, schedule, *probes = map(
            loader.load, (self.optimizer, self.schedule, *self.probes)
        )
        return replace(self, optimizer=optimizer, schedule=schedule, probes=tuple(probes))

    def batch(self, examples: int) -> int:
        """The number of examples in a step, out of so many."""
        if self.batch_size is not None and self.batch_size > examples:
            raise Refusal(
                f"training.batch_size is {self.batch_size}, but there are only {examples} "
                "training examples; lower it, or omit it for gradient descent"
            )
        return self.batch_size or examples

    def checkpoint_steps(self) -> Int[np.ndarray, " checkpoint"]:
        """The steps at which everything is measured, from 0 to the last."""
        chosen: Any = self.checkpoints
        if isinstance(chosen, int):
            chosen = np.geomspace(self.steps, 1, min(chosen, 100 * self.steps)).round()
        return np.unique(np.r_[0, chosen, self.steps]).astype(int)


def _checkpoints(name: str, value: Any) -> int | tuple[int, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        steps = checks.axis(partial(checks.whole, least=0))(name, value)
        return tuple(step for step in steps if step) or (0,)
    return checks.whole(name, value)
