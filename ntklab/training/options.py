"""How a network is trained."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from ntklab import checks

Optimizer = Literal["sgd", "adam", "adamw", "adamax", "adagrad", "lion", "radam", "rmsprop"]
Dtype = Literal["float32", "float64"]
Precision = Literal["highest", "high", "default"]


@dataclass(frozen=True)
class Training:
    """Descent on half the sum of squared errors over the batch."""

    steps: int = 300
    """The number of updates."""
    batch_size: int | None = None
    """Examples per step. Omitted: all of them, which is gradient descent."""
    learning_rate: float | None = None
    """The step η. Omitted: chosen from the kernel's top eigenvalue."""
    momentum: float = 0.0
    """Heavy-ball momentum, for sgd."""
    optimizer: Optimizer = "sgd"
    """An optax optimizer. Only sgd has twins."""
    center: bool = True
    """Subtract the initial function, so that training starts from zero."""
    output_scale: float = 1.0
    """The model is α (f(w) - f(w₀)), and sgd's step is divided by α²."""
    checkpoints: int = 12
    """The most steps, besides step 0, at which everything is measured. They are log-spaced."""
    dtype: Dtype = "float32"
    """Of the network. Kernels are float64 either way."""
    precision: Precision = "highest"
    """Of matrix products. Lower ones are faster on a GPU or TPU, and keep about three digits."""

    def __post_init__(self) -> None:
        checks.check_fields(
            self,
            "training.",
            steps=checks.whole,
            batch_size=checks.optional(checks.whole),
            learning_rate=checks.optional(checks.positive),
            momentum=checks.fraction,
            optimizer=partial(checks.choice, options=get_args(Optimizer)),
            center=checks.flag,
            output_scale=checks.positive,
            checkpoints=checks.whole,
            dtype=partial(checks.choice, options=get_args(Dtype)),
            precision=partial(checks.choice, options=get_args(Precision)),
        )
        if self.momentum and self.optimizer != "sgd":
            raise ValueError(
                f"training.momentum belongs to sgd, not to {self.optimizer}; set it to 0"
            )


def batch_size(training: Training, examples: int) -> int:
    """The number of examples in a step, out of so many."""
    if training.batch_size is not None and training.batch_size > examples:
        raise ValueError(
            f"training.batch_size is {training.batch_size}, but there are only {examples} "
            "training examples; lower it, or omit it for gradient descent"
        )
    return training.batch_size or examples
