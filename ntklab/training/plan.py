"""How one network will be trained, decided from sizes, before any example is drawn.

`Descent` builds what the plan says, `execution.arrays` counts its memory, and each theoretical
forecast reads the plan to see whether it applies. None of them decides anything again.

A network's twins are trained beside it: the linear twin is its linearization, and the limit twin
uses the infinite-width NTK. `network.limit` computes that limit's analytic kernel, if one is known.
A network that `has_modes` has a training mode, for dropout or batch statistics. `training.shrinks`
means a weight decay toward zero, not toward w₀. `sizes.form` gives the examples' types and shapes
if they are used as given, not flattened. In `network.layout`, `positions` are output axes such as a
sequence's tokens, and `directions` is nonzero if the kernel is only estimated, from that many
random directions.
"""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Literal, cast

import numpy as np

from ntklab._util import references
from ntklab._util.checks import Refusal
from ntklab.autodiff.factors import most_rows
from ntklab.config import Training
from ntklab.config.descriptions.architecture import Architecture
from ntklab.data.task import TaskSizes
from ntklab.networks.function_network import FunctionNetwork
from ntklab.networks.network import Network, NetworkSpec
from ntklab.networks.registry import network_of
from ntklab.networks.scaling.network import muon_matrices
from ntklab.networks.training_mode import TrainingMode
from ntklab.training import tuned
from ntklab.training.limit import SHRINK_FACTORS, Curvature
from ntklab.training.objective import NeededOutputs, Objective
from ntklab.training.optimizers import UpdateRule

COMPARED = 256  # kernels and features are compared on at most so many training examples
COSTLY_COMPARED = 32  # or so many, for a network with a training mode or with positions
MOST_TANGENT_ENTRIES = 2**26  # of a linear twin's kernel, over all pairs of outputs
MOST_LIMIT_ENTRIES = 2**27  # of an analytic kernel that is stored: a gigabyte, or 11,000 examples
COSTED_STEPS = 300  # the costs of the linear twin's two forms are compared over so many steps
# A kernel is simulated on at most so many training examples, and so many examples times outputs.
MOST_SIMULATED, MOST_SIMULATED_ROWS = 2000, 6000


@dataclass(frozen=True)
class Plan:
    """A model of one width, the sizes of its task, and the way that it is trained.

    Attributes:
        model: The description of the network.
        training: How it is trained.
        width: Its width m.
        sizes: The sizes of the task.
        ridge: Adds ½ ridge α² |w - w₀|² to the cost, which is kernel regression's ridge.
        is_tested: Whether it is followed on the test set too. If it is not, it has no twins.
        runs_to_convergence: Whether it trains until it stops changing, as in a learning curve.
            `training.steps` is then only a limit.
        devices: Over how many devices the network is spread.
        reach: Its kernel may be simulated on so many times the usual examples, as on a GPU.
    """

    model: Architecture
    training: Training
    width: int
    sizes: TaskSizes
    _: KW_ONLY
    ridge: float = 0.0
    is_tested: bool = True
    runs_to_convergence: bool = False
    devices: int = 1
    reach: int = 1

    def __post_init__(self) -> None:
        loader = references.Loader()
        vars(self).update(model=self.model.loaded(loader), training=self.training.loaded(loader))

    @cached_property
    def network(self) -> Network:
        """The network that is trained: in training mode, if it has one."""
        sizes, training = self.sizes, self.training
        shape = (sizes.image_shape if self.model.traits.takes_images else None) or (sizes.dim,)
        if sizes.form:
            shape = getattr(sizes.form.empty, "shape", (0,))[1:]
        needed = NeededOutputs.of(sizes, training.loss_function)
        spec = NetworkSpec(
            width=self.width,
            input_shape=shape,
            outputs=needed.outputs,
            trainable=training.trainable,
            dtype=training.dtype,
            form=sizes.form,
            positions=needed.positions,
            has_class_numbers=needed.has_class_numbers,
            features=sizes.dim if len(shape) > 1 and not sizes.form else 0,
            precision=training.precision,
        )
        if (network := network_of(self.model, spec)).has_training_mode:
            return TrainingMode(cast(FunctionNetwork, network), self.batch, self.examples)
        return network

    @cached_property
    def objective(self) -> Objective:
        """The loss, as it applies to the network's outputs."""
        loss, form = self.training.loss_function, self.sizes.form
        needed = NeededOutputs.of(self.sizes, loss)
        class_shape = form.label_shape if form and needed.has_class_numbers else None
        return Objective(loss, needed.positions, class_shape)

    @property
    def loss_curvature(self) -> float:
        """A bound on the cost's second derivative in f. A `Setup` measures a user's loss's."""
        return self.objective.loss.curvature or np.nan

    @property
    def outputs(self) -> int:
        """C, the number of outputs for one example, at all positions together."""
        return self.network.layout.outputs

    @property
    def examples(self) -> int:
        """P, the number of training examples."""
        return self.sizes.train

    @property
    def is_compared(self) -> bool:
        """Whether it has twins, and its kernel is followed."""
        return self.is_tested and self.training.compare

    @property
    def point_count(self) -> int:
        """N, the number of points at which the network is followed: P, and any test points."""
        return self.examples + (self.sizes.test if self.is_tested else 0)

    @property
    def compared_count(self) -> int:
        """On how many of the first training examples kernels and features are compared."""
        is_costly = self.network.has_modes or self.network.layout.positions
        return min(self.examples, COSTLY_COMPARED if is_costly else COMPARED)

    def measured_rows(self, seeds: int = 1) -> tuple[int, int]:
        """At how many points a measurement takes the hidden layers, and the gradients' factors.

        The factors are the form of the gradients from which `autodiff.factors` builds the NTK.
        Their count is 0 if those of all `seeds` do not fit in one block. It is all points if they
        are cheap, and then the linear twin's kernel needs no compiled program of its own.
        """
        rows = self.compared_count if self.is_tested else 0
        if not self.is_compared:
            return rows, 0
        most = most_rows(self.network.factor_shapes(full=False), full=False) // seeds
        if rows > most:
            return rows, 0
        are_cheap = self.point_count <= min(most, 256) and self.outputs == 1
        return rows, self.point_count if are_cheap else rows

    @property
    def batch(self) -> int:
        """B, the number of examples in a step."""
        return self.training.batch(self.examples)

    @property
    def scale(self) -> float:
        """α, the factor on the network's output, including muP's."""
        return float(self.training.output_scale * self.model.scaling.output_factor(self.width))

    @property
    def subtracted(self) -> float:
        """s in the model α (f(x; w) - s f(x; w₀)): 1 with `training.center`, and otherwise 0.

        A pretrained function is always kept: its model is f(x; w₀) + α (f(x; w) - f(x; w₀)).
        """
        return 1 - 1 / self.scale if self.network.is_pretrained else float(self.training.center)

    @property
    def gradient_factor(self) -> float:
        """The factor on the gradient: 1/α² for sgd.

        Other optimizers get only muP's part of that, which keeps their ε in proportion.
        """
        return (self.scale / (1 if self.training.is_sgd else self.training.output_scale)) ** -2

    @property
    def decay(self) -> float:
        """The strength of the penalty in a step: the weight decay, or a batch's share of ridge."""
        penalty = self.batch / self.examples * self.ridge * self.scale**2 * self.gradient_factor
        return penalty or self.training.decay

    @cached_property
    def update_rule(self) -> UpdateRule:
        """How a step turns the gradient into an update, for the network and its twins alike."""
        # `rates` has the factor on an adaptive optimizer's update of each array, as muP needs it.
        # A `square` array is a hidden-to-hidden matrix.
        training, square_rate = self.training, self.width**self.model.scaling.square_power
        leaves, matrices = self.network.layout.leaves, None
        rates = [square_rate if leaf.square else leaf.rate for leaf in leaves]
        is_trained = [leaf.trained for leaf in leaves]
        if training.optimizer == "muon":
            # For each array that Muon trains, the pair (its axes, its factor); None for the others.
            found = muon_matrices(self.model, self.network.evaluation, self.width)
            rates = [each[1] if each else rate for each, rate in zip(found, rates, strict=True)]
            matrices = tuple(each[0] if each else None for each in compress(found, is_trained))
        leaf_rates = tuple(compress(rates, is_trained))
        is_decoupled = training.decoupled_decay is not None and not self.ridge
        decay: Any = "decoupled" if is_decoupled else "in the gradient"
        return UpdateRule(
            objective=self.objective,
            optimizer=training.optimizer,
            has_momentum=training.momentum > 0,
            decay=decay if training.decay or self.ridge else None,
            toward_zero=training.shrinks and not self.ridge,
            leaf_rates=None if training.is_sgd or set(leaf_rates) == {1} else leaf_rates,
            matrices=matrices,
        )

    @property
    def engine(self) -> Literal["tuned", "autodiff"]:
        """What computes the network's steps: the MLP's hand-written pass, or JAX's derivatives."""
        can_tune = self.network.has_tuned_engine and tuned.follows(self.training)
        return "tuned" if can_tune and self.devices == 1 else "autodiff"

    @property
    def held_steps(self) -> int:
        """How many steps' updates of a hidden-to-hidden matrix are applied at once; 0 if none are.

        Only the tuned engine holds updates back in this way, as factors of low rank.
        Held updates bypass the optimizer, so each must be a plain multiple of its gradient.
        """
        is_plain = self.update_rule == UpdateRule(self.objective)
        if self.engine == "tuned" and is_plain and len(self.network.layout.layers) > 2:
            return tuned.steps_to_hold(self.width, self.batch)
        return 0

    @cached_property
    def linear_twin(self) -> Literal["function", "weight"] | None:
        """The space in which the linear twin is trained; None if there is no such twin.

        Function space needs updates that are linear in the gradient, and a kernel that fits. It is
        chosen if it is also the cheaper over COSTED_STEPS steps.
        """
        if not self.is_compared:
            return None
        network, pairs = self.network, self.point_count * self.examples
        if network.has_modes or network.layout.directions:  # then no one kernel matrix is at hand
            return "weight"
        entries = pairs * self.outputs**2
        if not self.training.is_sgd or self.training.shrinks or entries > MOST_TANGENT_ENTRIES:
            return "weight"
        # Estimates in operations: to form the kernel, and then read a batch's rows at each step;
        # or to take the steps in the weights, with 5e10 for compiling them.
        shapes = network.factor_shapes(full=True)
        forming = pairs * sum(shape.pair_flops(full=True) for shape in shapes)
        by_kernel = 2 * forming + COSTED_STEPS * 30 * entries * self.batch / self.point_count
        by_weights = COSTED_STEPS * network.layout.step_flops(self.batch) + 5e10
        return "function" if by_kernel < by_weights else "weight"

    @property
    def limit_point_count(self) -> int:
        """At how many points the analytic kernel is needed. Without twins it only sets the rate."""
        return self.point_count if self.is_compared else self.examples

    @property
    def stores_limit(self) -> bool:
        """Whether the analytic kernel from its points to the training set is small enough to store.

        If it is not, it is computed block by block whenever it is needed.
        """
        return self.limit_point_count * self.examples <= MOST_LIMIT_ENTRIES

    @cached_property
    def why_no_limit_twin(self) -> str | None:
        """Why this training can have no limit twin, as the end of a sentence; None if it can."""
        if (limit := self.network.limit) is None:
            return self.network.why_no_limit
        if not self.training.is_sgd:
            return f"no fixed kernel describes {references.short_name(self.training.optimizer)}"
        # Under a decay toward zero, the kernel is stored for each pair of shrunken copies of w₀.
        entries = self.point_count * self.examples * len(SHRINK_FACTORS) ** 2
        if self.training.shrinks and (limit.shrunk(1, 1) is None or entries > MOST_LIMIT_ENTRIES):
            return (
                "a decay toward zero changes even an infinitely wide kernel, which ntklab follows "
                "only for an MLP on up to about 1,400 examples"
            )
        return None

    @property
    def limit_twin(self) -> Literal["matrix", "streamed", "shrinking"] | None:
        """The form of the limit twin's kernel; None if there is no such twin.

        It is a stored "matrix", or is "streamed" block by block. Under a decay toward zero it is
        "shrinking": it is interpolated between the weights c w₀, for each c in SHRINK_FACTORS.
        """
        if not self.is_compared or self.why_no_limit_twin:
            return None
        if self.training.shrinks:
            return "shrinking"
        return "matrix" if self.stores_limit else "streamed"

    def learning_rate_for(self, curvature: Curvature | None, examples: int | None = None) -> float:
        """η: the user's, or else `default_learning_rate`. The arguments are as for that.

        `curvature` is None where no kernel sets the learning rate.
        """
        training = self.training
        if training.learning_rate:
            return training.learning_rate
        if not training.is_sgd or curvature is None:
            return (
                np.nan
                if self.update_rule.is_ready_made
                else self.model.scaling.adaptive_learning_rate
            )
        if not curvature.top > 0:
            raise Refusal(
                "the kernel is zero on the training inputs, so nothing would move; set model.b_std "
                "above 0, or train layers that the output depends on"
            )
        if training.relative_rate:
            return training.relative_rate / curvature.top
        return self.default_learning_rate(curvature, examples)

    def default_learning_rate(self, curvature: Curvature, examples: int | None = None) -> float:
        """A quarter of the largest learning rate η that is stable under a kernel K.

            η = 0.5 / ( h (s λ_max + (1 - s) max_μ K_μμ / (1 - β)) + decay )
            s = (B - 1) / (P - 1)

        The denominator is the curvature that a batch of B out of P examples sees. It runs from one
        example's at B = 1 to the whole set's at B = P. Momentum β amplifies the first, noisy part,
        and h bounds the loss's own curvature. The margin is for narrow networks, whose kernels can
        be several times larger.

        `curvature` holds λ_max and max K_μμ. P is `examples`, or by default the plan's own.
        """
        training, count = self.training, examples or self.examples
        share = (training.batch(count) - 1) / max(count - 1, 1)
        top, diagonal = (self.loss_curvature * k + self.ridge for k in curvature)
        noisy = (1 - share) * diagonal / (1 - training.momentum)
        return float(0.5 / (share * top + noisy + training.decay))
