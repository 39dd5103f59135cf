"""Learning-rate schedules: the factor that multiplies the learning rate η at each step."""

import numpy as np
from jaxtyping import Float

from ntklab._util import references
from ntklab.config import Training
from ntklab.theory.dynamics import factors_of


def step_factors(training: Training, first: int, end: int) -> Float[np.ndarray, " step"]:
    """The schedule's factor on η for the steps t from `first` to before `end`, counted from 0.

    As in optax, a warm-up of W steps is t / W, and the cosine falls to zero over the steps after
    it.
    """
    t, total, schedule = np.arange(first, end), training.steps, training.schedule
    warmup = training.warmup_steps
    if warmup is None:
        warmup = total // 10 if schedule == "warmup" else 0
    factors = np.minimum(t / warmup, 1) if warmup else np.ones(len(t))
    if schedule == "cosine":
        factors *= (1 + np.cos(np.pi * np.maximum(t - warmup, 0) / (total - warmup))) / 2
    elif schedule == "steps":
        drops = training.drop_steps or (total // 2, 3 * total // 4)
        factors *= training.drop_factor ** np.searchsorted(drops, t, side="right")
    elif references.is_code(schedule):
        function = references.Loader().load(schedule).value
        factors *= factors_of("training.schedule", function, range(first, end))
    return factors
