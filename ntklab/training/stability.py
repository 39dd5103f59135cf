"""Whether the noise of minibatches will make sgd diverge, found before any network is trained.

A step can be below the kernel's stability limit, and still too large for small batches: each batch
overshoots on its own examples, and that feeds the loss which drives the next one. With reshuffling
and momentum this has no simple threshold, so a short run under the fixed kernel decides.
"""

from fractions import Fraction

import numpy as np
from jaxtyping import Float

from ntklab.notes import Note, warning
from ntklab.theory.dynamics import Dynamics
from ntklab.theory.kernel_descent import NOISY_RISE, descend_on, kernel_times, work_of
from ntklab.training import measure
from ntklab.training.limit import Curvature, curvature_of
from ntklab.training.schedules import step_factors
from ntklab.training.seeds import initial_weights
from ntklab.training.setup import Setup, numerics

# The run uses at most so many examples and operations. The threshold hardly depends on the number
# of examples once it is well above the batch size.
MOST_EXAMPLES, BUDGET = 2000, 3e10
ORDERS = 3  # it is repeated in so many orders, and diverges if most of them do

DIVERGES = (
    "With batches of {batch}, the step {step:.3g} is too large. It is below the kernel's stability "
    "limit, but the noise of the batches grows from step to step, so a network will diverge or "
    "cease to be lazy. Lower training.{key}, or raise training.batch_size. The default step would "
    "be {default:.3g}."
)


def _kernel(setup: Setup, count: int) -> Float[np.ndarray, "count count"]:
    """The kernel on the first examples: the analytic one, or else that of one random network."""
    if setup.limit:
        return setup.limit.limit.matrix(setup.limit.x[:count])
    with numerics(setup.training):
        start = initial_weights(setup, [(0, setup.width, 0)])
        tangent = measure.tangent_kernel(setup.network, start, None, False, setup.compared_count)
        x = setup.first_points(count)
        return tangent.matrix(x, x, setup.compared_count, float)[0, :, 0, :, 0]


def _diverges(kernel: np.ndarray, y: Float[np.ndarray, "P C"], dynamics: Dynamics) -> bool:
    """Whether the squared error ends far above its start, in most of the ORDERS."""
    rng, kernels, labels = np.random.default_rng(0), kernel[None], y[None]
    with np.errstate(all="ignore"):
        ends = (descend_on(kernels, labels, dynamics, rng)[-1] for _ in range(ORDERS))
        losses = np.array([np.sum((kernel_times(kernels, a) - labels) ** 2) for a in ends])
    return bool(np.mean(losses <= NOISY_RISE * np.sum(y**2)) < 0.5)


def batch_noise_warning(setup: Setup) -> Note | None:
    """A warning if the user's step is stable for the mean update, and not for its minibatches.

    Only squared error is judged, since a loss with a bounded slope cannot blow up in this way. And
    the network must have one kernel for all its outputs and batches.
    """
    training, count = setup.training, min(setup.examples, MOST_EXAMPLES)
    is_judged = training.is_sgd and training.loss_function.is_squared_error and setup.batch < count
    is_judged = is_judged and not (setup.network.has_modes or setup.network.layout.positions)
    if not (is_judged and (training.learning_rate or training.relative_rate)):
        return None
    kernel = _kernel(setup, count)
    top, diagonal = curvature_of(kernel)
    whole = Curvature(diagonal + (top - diagonal) * setup.examples / count, diagonal)
    step, default = setup.step_size(whole), setup.default_step(whole)
    share = Fraction(setup.batch, count)
    one_step = Dynamics(np.ones(1), step, training.momentum, setup.decay, share)
    steps = min(training.steps, int(BUDGET / ORDERS / work_of(one_step, 1, count)) + 1)
    factors = step_factors(training, 0, steps) if training.is_scheduled else None
    dynamics = one_step._replace(steps=np.array([steps]), factors=factors)
    if dynamics.peak_rate <= 2 * default or top >= dynamics.limit:
        return None
    if not _diverges(kernel, setup.y[:count], dynamics):
        return None
    key = "learning_rate" if training.learning_rate else "relative_rate"
    values = {"batch": setup.batch, "step": step, "key": key, "default": default}
    return warning("batch_noise", DIVERGES, **values)
