"""The compiled loop, in which a network and each of its twins descend alike.

The state is the change w - w₀, stored separately from w₀. Added to float32 weights of order 1, the
small updates of a wide network would be rounded away; added to their own sum, they are not.

The twins are a network's linearization and its infinite-width limit. The loop sees each as a
`Learner`. One call takes a `Segment`: up to CAPACITY steps, with their batches and their factors on
the learning rate. An `UpdateRule` names the loss, the optimizer and the kind of weight decay, and
`Hyperparameters` holds their numbers. In shapes, P counts the training examples, B those of a
batch, N the training and test points, and C the outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ntklab.autodiff.compiling import quick_jit
from ntklab.autodiff.jax_tools import over_seeds
from ntklab.training.clock import CAPACITY, Segment
from ntklab.training.optimizers import Hyperparameters, UpdateRule

Change = Any
"""A tree of arrays: how far a learner has moved, in its own coordinates."""
BatchRows = Int[Array, " B"] | slice
"""Which training examples are in a batch: their indices, or a slice of the whole set."""


class Running(NamedTuple):
    """What changes besides the weights, if a network has a training mode. Otherwise it is empty."""

    key: Any = None
    """The random key from which the next steps' keys are split."""
    model_state: Any = None
    """The model's state, such as its running statistics. For a twin, their first-order change."""
    initial: Any = None
    """The state of a copy of the model that sees the same batches, and keeps its weights at w₀."""


class State(NamedTuple):
    """All that changes in training."""

    change: Change
    optimizer: Any
    """optax's state, such as the momentum."""
    running: Running = Running()


class Problem(NamedTuple):
    """What one seed's loop is given: the rule, the training labels, and the steps to take."""

    rule: UpdateRule
    y: Float[Array, "P C"]
    hyper: Hyperparameters
    segment: Segment

    def rows(self, t: Int[Array, ""] | int) -> BatchRows:
        """The batch of the segment's step t."""
        batches: Any = self.segment.batches
        return slice(len(self.y)) if batches is None else batches[t]

    def factor(self, t: Int[Array, ""]) -> Any:
        """The schedule's factor on the segment's step t."""
        factors = self.segment.factors
        return 1 if factors is None else factors[t].astype(self.y.dtype)

    def cost(self, values: Float[Array, "B C"], rows: BatchRows) -> tuple[Array, Array]:
        """The pair (cost, mean loss) of a batch with these model `values`.

        The cost is what training minimizes, without the decay: the summed loss, times `loss.share`
        and `hyper.gradient`.
        """
        objective, y = self.rule.objective, self.y[rows]
        total = objective.per_example(values, y).sum().astype(y.dtype)
        return self.hyper.gradient * objective.loss.share * total, total / objective.count(y)

    def cotangent(self, values: Float[Array, "B C"], rows: BatchRows) -> tuple[Array, Array]:
        """The cost's gradient in the values, and the mean loss."""
        return jax.grad(self.cost, has_aux=True)(values, rows)


class Learner(ABC):
    """Base class for what the loop trains: a network, or one of its twins.

    Its values depend on a `Change`. A subclass is a dataclass that can be an argument of `jax.jit`.
    """

    per_seed: Any
    """The arrays that differ between seeds, along a leading axis. In the loop, one seed's."""

    @abstractmethod
    def vjp(
        self, change: Change, rows: BatchRows
    ) -> tuple[Float[Array, "B C"], Callable[..., Any]]:
        """Like `jax.vjp`: its values on a batch, and a function that pulls a cotangent back."""

    def in_step(
        self, change: Change, rows: BatchRows, running: Running
    ) -> tuple[Float[Array, "B C"], Callable[..., Any], Running]:
        """`vjp` in a training step, and what that step makes of the `running` state."""
        return *self.vjp(change, rows), running

    def weights(self, change: Change) -> Change:
        """The weights w that this change stands for. A decay toward zero shrinks them."""
        return change

    def values_everywhere(self, change: Change) -> Float[Array, "N C"] | None:
        """A twin's values at every point, which the loop hands back after each segment."""
        return None

    def descend(self, problem: Problem, state: State) -> tuple[State, Float[Array, " capacity"]]:
        """Take the segment's steps. Also return the mean loss of each batch before its step."""
        rule, hyper = problem.rule, problem.hyper
        optimizer = rule.transformation(hyper)

        def by_leaf(tree: Change, power: int) -> Change:
            """Multiply each array by its entry in `leaf_rates`, to this power."""
            leaves, structure = jax.tree.flatten(tree)
            factors = rule.leaf_rates or [1] * len(leaves)
            scaled = [a if f == 1 else f**power * a for a, f in zip(leaves, factors, strict=True)]
            return jax.tree.unflatten(structure, scaled)

        def step(t: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            (change, optimizer_state, running), losses = carry
            rows, weights = problem.rows(t), self.weights(change)
            values, pull_back, following = self.in_step(change, rows, running)
            cotangent, loss = problem.cotangent(values, rows)
            gradient = by_leaf(pull_back(cotangent)[0], -1)
            decaying = weights if rule.toward_zero else change

            def cost_at(trial: Change) -> Array:  # for an optimizer that searches along a line
                moved = jax.tree.map(lambda c, w, new: c + (new - w), change, weights, trial)
                return problem.cost(self.in_step(moved, rows, running)[0], rows)[0]

            extras = {"value": problem.cost(values, rows)[0], "grad": gradient, "value_fn": cost_at}
            if rule.decay == "in the gradient":
                gradient = _plus(gradient, hyper.decay, decaying)
            if rule.decay or rule.leaf_rates:  # the cost no longer matches the gradient
                extras = {}
            update, optimizer_state = optimizer.update(gradient, optimizer_state, weights, **extras)
            update = by_leaf(update, 1)
            if rule.decay == "decoupled":
                update = _plus(update, -hyper.learning_rate * hyper.decay, decaying)
            change = _plus(change, problem.factor(t), update)
            return State(change, optimizer_state, following), losses.at[t].set(loss)

        losses = jnp.zeros(CAPACITY, problem.y.dtype)
        return lax.fori_loop(0, problem.segment.steps, step, (state, losses))


def _plus(tree: Change, factor: Any, other: Change) -> Change:
    """tree + factor · other"""
    return jax.tree.map(lambda a, b: a + (factor * b).astype(a.dtype), tree, other)


class Advanced(NamedTuple):
    """The outcome of a segment, for each seed."""

    state: State
    losses: Float[Array, "seeds capacity"]
    values: Float[Array, "seeds N C"] | None


@partial(quick_jit, static_argnames="rule", donate_argnames="state")
def advance(
    rule: UpdateRule,
    learner: Learner,
    y: Float[Array, "*seeds P C"],
    hyper: Hyperparameters,
    state: State,
    segment: Segment,
) -> Advanced:
    """Take a segment's steps. The seeds, stacked along the leading axis, train together.

    The number of steps is not part of the program, so one program serves every segment.
    """

    def of_seed(per_seed: Any, y: Array, hyper: Any, state: State, batches: Any) -> Advanced:
        one = replace(learner, per_seed=per_seed)  # type: ignore[type-var]
        problem = Problem(rule, y, hyper, segment._replace(batches=batches))
        state, losses = one.descend(problem, state)
        return Advanced(state, losses, one.values_everywhere(state.change))

    labels = y.reshape(-1, *y.shape[-2:])  # the seeds may share theirs
    return over_seeds(of_seed, learner.per_seed, labels, hyper, state, segment.batches)


def initial_optimizer_state(
    rule: UpdateRule, learner: Learner, hyper: Hyperparameters, change: Change
) -> Any:
    """The optimizer's state for each seed, before the first step."""

    def of_seed(per_seed: Any, hyper: Hyperparameters, change: Change) -> Any:
        return rule.transformation(hyper).init(replace(learner, per_seed=per_seed).weights(change))  # type: ignore[type-var]

    return over_seeds(of_seed, learner.per_seed, hyper, change)
