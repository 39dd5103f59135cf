"""Whether the noise of minibatches will make sgd diverge, found before any network is trained.

A learning rate can be below the kernel's stability limit, and still too large for small batches:
each batch overshoots on its own examples, and that feeds the loss which drives the next one. With
reshuffling and momentum this has no simple threshold, so a short run under the fixed kernel
decides.

A `Setup` is one network's model, width and training settings, with its data. `setup.limit` holds
its infinite-width kernel, if that is known. A `Curvature` is a kernel's top eigenvalue and its
largest diagonal entry. `Dynamics` holds the settings of a descent; `dynamics.limit` is the
eigenvalue above which even the mean update diverges.
"""

from fractions import Fraction

import numpy as np
from jaxtyping import Float

from ntklab._util.notes import Note, warning
from ntklab.autodiff.kernel import tangent_kernel
from ntklab.config.descriptions.losses import SQUARED
from ntklab.theory.dynamics import Dynamics
from ntklab.training.history import ends_too_high
from ntklab.training.kernel_descent import descend_on, work_of
from ntklab.training.limit import Curvature, curvature_of
from ntklab.training.objective import Objective
from ntklab.training.schedules import step_factors
from ntklab.training.seeds import initial_weights
from ntklab.training.setup import Setup, numerics

# The run uses at most so many examples and operations. The threshold hardly depends on the number
# of examples once it is well above the batch size.
MOST_EXAMPLES, BUDGET = 2000, 3e10
ORDERS = 3  # it is repeated in so many orders, and diverges if most of them do

DIVERGES = (
    "With batches of {batch}, the learning rate {rate:.3g} is too large. It is below the kernel's"
    " stability limit, but the noise of the batches grows from step to step, so a network will "
    "diverge or cease to be lazy. Lower training.{key}, or raise training.batch_size. The default"
    " learning rate would be {default:.3g}."
)


def _kernel(setup: Setup, count: int) -> Float[np.ndarray, "count count"]:
    """The kernel on the first examples: the analytic one, or else that of one random network."""
    if setup.limit:
        analytic, training_inputs = setup.limit.limit, setup.limit.x
        return analytic.matrix(training_inputs[:count])
    with numerics(setup.training):
        start = initial_weights(setup, [(0, setup.width, 0)])
        block = setup.compared_count  # so many examples are taken at a time
        tangent = tangent_kernel(setup.network, start, change=None, full=False, chunk=block)
        x = setup.first_points(count)
        return tangent.matrix(x, x, block, dtype=float)[0, :, 0, :, 0]  # one seed and one output


@np.errstate(all="ignore")
def _diverges(kernel: np.ndarray, y: Float[np.ndarray, "P C"], dynamics: Dynamics) -> bool:
    """Whether the squared error ends far above its start, in most of the ORDERS."""
    labels, seeds = np.array([y] * ORDERS), [[order] for order in range(ORDERS)]
    (final_outputs,) = descend_on(
        kernel[None, :, None, :, None],
        first=0 * labels,
        y=labels,
        objective=Objective(SQUARED),
        dynamics=dynamics,
        rates=[dynamics.rate],
        seeds=seeds,
    )
    losses = [np.array([np.sum(y**2), np.sum((f - y) ** 2)]) for f in final_outputs]
    return bool(np.mean([ends_too_high(each, is_steady=False) for each in losses]) > 0.5)


def batch_noise_warning(setup: Setup) -> Note | None:
    """A warning if the user's rate is stable for the mean update, and not for its minibatches.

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
    # Extrapolate to the whole training set: the top eigenvalue's excess grows with the examples.
    whole = Curvature(diagonal + (top - diagonal) * setup.examples / count, diagonal)
    rate, default = setup.learning_rate_for(whole), setup.default_learning_rate(whole)
    share = Fraction(setup.batch, count)
    one_step = Dynamics(
        steps=np.ones(1), rate=rate, momentum=training.momentum, decay=setup.decay, share=share
    )
    steps = min(training.steps, int(BUDGET / ORDERS / work_of(one_step, sets=1, rows=count)) + 1)
    factors = step_factors(training, 0, steps) if training.is_scheduled else None
    dynamics = one_step._replace(steps=np.array([steps]), factors=factors)
    # The default is a quarter of the largest stable rate, so twice that is still safe.
    if dynamics.peak_rate <= 2 * default or top >= dynamics.limit:
        return None
    if not _diverges(kernel, setup.y[:count], dynamics):
        return None
    key = "learning_rate" if training.learning_rate else "relative_rate"
    values = {"batch": setup.batch, "rate": rate, "key": key, "default": default}
    return warning("batch_noise", DIVERGES, **values)
