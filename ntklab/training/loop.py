"""The compiled loop, in which a network and each of its twins descend alike.

The state is the change w - w₀, apart from w₀. Added to float32 weights of order 1, the small
updates of a wide network would be rounded away; added to their own sum, they are not.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jaxtyping import Float, Int

from ntklab import references
from ntklab.kernels.compiling import quick_jit
from ntklab.kernels.precision import over_seeds
from ntklab.training.clock import CAPACITY, Segment
from ntklab.training.losses import LOSSES

Change = Any
"""A tree of arrays: how far a learner has moved, in its own coordinates."""
Rows = Int[Array, " B"] | slice


@dataclass(frozen=True)
class Recipe:
    """What a compiled loop depends on, besides its learner and the shapes."""

    loss: str = "squared"
    optimizer: Any = "sgd"
    """One of optax's names; or the `Code` of a transformation, or of a function from the step to
    one."""
    has_momentum: bool = False
    decay: Literal["in the gradient", "apart"] | None = None
    toward_zero: bool = False
    leaf_rates: tuple[float, ...] | None = None
    """Multiply each array's update, and divide its gradient."""

    @property
    def is_ready_made(self) -> bool:
        """Whether the optimizer is the user's own transformation, which has its own step."""
        return not isinstance(self.optimizer, str) and hasattr(self.optimizer.value, "update")

    def transformation(self, rates: "Rates") -> Any:
        """The optax optimizer, without a schedule or a decay."""
        if not isinstance(self.optimizer, str):
            given = self.optimizer.value
            with references.users_code():
                made = given if self.is_ready_made else given(rates.step)
            return optax.with_extra_args_support(made)
        options = {"momentum": rates.momentum} if self.has_momentum else {}
        options |= {"weight_decay": 0.0} if self.optimizer in ("adamw", "lion") else {}
        return optax.with_extra_args_support(getattr(optax, self.optimizer)(rates.step, **options))


class Rates(NamedTuple):
    """The numbers of a descent. Descents that differ only in these share a compiled loop."""

    step: Float[Any, "*seeds"]
    momentum: Float[Any, "*#seeds"]
    decay: Float[Any, "*#seeds"]
    gradient: Float[Any, "*#seeds"]
    """Multiplies the cost, and so its gradient."""


class State(NamedTuple):
    """All that changes in training."""

    change: Change
    optimizer: Any
    """optax's state, such as the momentum."""


class Problem(NamedTuple):
    """What one seed's loop is given."""

    recipe: Recipe
    y: Float[Array, "P C"]
    rates: Rates
    segment: Segment

    def rows(self, t: Int[Array, ""] | int) -> Rows:
        """The batch of the segment's step t."""
        batches: Any = self.segment.batches
        return slice(len(self.y)) if batches is None else batches[t]

    def factor(self, t: Int[Array, ""]) -> Any:
        """What the schedule multiplies that step by."""
        factors = self.segment.factors
        return 1 if factors is None else factors[t].astype(self.y.dtype)

    def cost(self, values: Float[Array, "B C"], rows: Rows) -> tuple[Array, Array]:
        """What is minimized, without the decay; and the mean loss."""
        loss = LOSSES[self.recipe.loss]
        total = loss.each(values, self.y[rows]).sum()
        return self.rates.gradient * loss.share * total, total / len(values)

    def cotangent(self, values: Float[Array, "B C"], rows: Rows) -> tuple[Array, Array]:
        """The cost's gradient in the values, and the mean loss."""
        return jax.grad(self.cost, has_aux=True)(values, rows)


class Learner(ABC):
    """A model whose values depend on a `Change`: a dataclass, and an argument of `jax.jit`."""

    own: Any
    """What differs from seed to seed, along a leading axis. Inside the loop, one seed's."""

    @abstractmethod
    def pull(self, change: Change, rows: Rows) -> tuple[Float[Array, "B C"], Callable[..., Any]]:
        """Its values on these examples; and, as `jax.vjp` does, the way back to the change."""

    def weights(self, change: Change) -> Change:
        """The coordinates whose zero a decay toward zero pulls to."""
        return change

    def everywhere(self, change: Change) -> Float[Array, "N C"] | None:
        """A twin's values at every point, which the loop hands back after each segment."""
        return None

    def descend(self, problem: Problem, state: State) -> tuple[State, Float[Array, " capacity"]]:
        """Take the segment's steps. Also return the mean loss of each batch before its step."""
        recipe, rates = problem.recipe, problem.rates
        optimizer = recipe.transformation(rates)

        def by_leaf(tree: Change, power: int) -> Change:
            leaves, structure = jax.tree.flatten(tree)
            factors = recipe.leaf_rates or [1] * len(leaves)
            return jax.tree.unflatten(
                structure,
                [a if f == 1 else f**power * a for a, f in zip(leaves, factors, strict=True)],
            )

        def step(t: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            (change, memory), losses = carry
            rows, weights = problem.rows(t), self.weights(change)
            values, pull_back = self.pull(change, rows)
            cotangent, loss = problem.cotangent(values, rows)
            gradient = by_leaf(pull_back(cotangent)[0], -1)
            excess = weights if recipe.toward_zero else change

            def cost_at(trial: Change) -> Array:  # for an optimizer that searches along a line
                there = jax.tree.map(lambda c, w, new: c + (new - w), change, weights, trial)
                return problem.cost(self.pull(there, rows)[0], rows)[0]

            extras = {"value": problem.cost(values, rows)[0], "grad": gradient, "value_fn": cost_at}
            if recipe.decay == "in the gradient":
                gradient = _plus(gradient, rates.decay, excess)
            update, memory = optimizer.update(
                gradient, memory, weights, **({} if recipe.decay or recipe.leaf_rates else extras)
            )
            update = by_leaf(update, 1)
            if recipe.decay == "apart":
                update = _plus(update, -rates.step * rates.decay, excess)
            return State(_plus(change, problem.factor(t), update), memory), losses.at[t].set(loss)

        losses = jnp.zeros(CAPACITY, problem.y.dtype)
        return lax.fori_loop(0, problem.segment.steps, step, (state, losses))


def _plus(tree: Change, factor: Any, other: Change) -> Change:
    return jax.tree.map(lambda a, b: a + (factor * b).astype(a.dtype), tree, other)


class Advanced(NamedTuple):
    """The outcome of a segment, for each seed."""

    state: State
    losses: Float[Array, "seeds capacity"]
    values: Float[Array, "seeds N C"] | None


@partial(quick_jit, static_argnames="recipe", donate_argnames="state")
def advance(
    recipe: Recipe,
    learner: Learner,
    y: Float[Array, "P C"],
    rates: Rates,
    state: State,
    segment: Segment,
) -> Advanced:
    """Take a segment's steps. The seeds, stacked along the leading axis, train together.

    The count is not part of the program, so one program serves every stretch between checkpoints.
    """

    def of_seed(own: Any, rates: Rates, state: State, batches: Any) -> Advanced:
        one = replace(learner, own=own)  # type: ignore[type-var]
        state, losses = one.descend(
            Problem(recipe, y, rates, segment._replace(batches=batches)), state
        )
        return Advanced(state, losses, one.everywhere(state.change))

    return over_seeds(of_seed, learner.own, rates, state, segment.batches)


def optimizer_at_rest(recipe: Recipe, learner: Learner, rates: Rates, change: Change) -> Any:
    """The optimizer's state for each seed, before the first step."""

    def of_seed(own: Any, rates: Rates, change: Change) -> Any:
        return recipe.transformation(rates).init(replace(learner, own=own).weights(change))  # type: ignore[type-var]

    return over_seeds(of_seed, learner.own, rates, change)
