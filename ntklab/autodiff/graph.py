"""A function's computation as one graph, which includes the insides of its calls and loops.

A jaxpr keeps those in nested jaxprs. In a `Graph` they are spliced in, so that a value can be
followed anywhere, and can be computed wherever it lies.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

LINK = "link"  # the name of an operation that hands a value into a nested jaxpr, or out of it
# Operations that only call a function. Their insides take their place.
PLAIN_CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat2"}
# Operations that have rules of their own. Their insides are joined to the graph by links.
NESTED = {"scan", "while", "cond", "custom_jvp_call", "custom_vjp_call"}
OUTSIDE_JAX = ("callback", "ffi_call", "pallas_call")  # the ends of such operations' names


@dataclass(eq=False)
class Value:
    """An array in a computation. Inside a loop it is that of one iteration."""

    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None
    """Its entries, if they are written into the function."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))


@dataclass(eq=False)
class Operation:
    """One of JAX's primitives, or a LINK, with the values that it takes and gives."""

    name: str
    inputs: list[Value]
    outputs: list[Value]
    eqn: Any = None
    bodies: list["Block"] = field(default_factory=list)
    """For one of NESTED: the functions it runs. A body with n arguments gets the last n inputs."""


class Block(NamedTuple):
    """A function: the whole computation, the body of a loop, or the branch of a condition."""

    inputs: list[Value]
    operations: list[Operation]
    outputs: list[Value]


def _value_like(variable: Any, constant: Any = None) -> Value:
    return Value(
        getattr(variable.aval, "shape", ()), getattr(variable.aval, "dtype", bool), constant
    )


def _called(eqn: core.JaxprEqn) -> Sequence[Any]:
    """The jaxprs whose results an operation gives."""
    keys = [key for key in ("jaxpr", "call_jaxpr", "body_jaxpr") if key in eqn.params]
    return eqn.params.get("branches") or [eqn.params[keys[0]]]


def _block_of(closed: Any, inputs: list[Value] | None = None) -> Block:
    """A jaxpr as a block. It takes these `inputs`, or new ones."""
    jaxpr = closed.jaxpr if isinstance(closed, core.ClosedJaxpr) else closed
    inputs = list(map(_value_like, jaxpr.invars)) if inputs is None else inputs
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
        known[variable] = _value_like(variable, constant)

    def values(variables: Iterable[Any]) -> list[Value]:
        return [known[v] if isinstance(v, core.Var) else _value_like(v, v.val) for v in variables]

    operations = []
    for eqn in jaxpr.eqns:
        if (name := eqn.primitive.name) in PLAIN_CALLS:
            _, inner, outputs = _block_of(_called(eqn)[0], values(eqn.invars))
            operations += inner
        else:
            outputs = list(map(_value_like, eqn.outvars))
            bodies = list(map(_block_of, _called(eqn))) if name in NESTED else []
            operations.append(Operation(name, values(eqn.invars), outputs, eqn, bodies))
        known |= zip(eqn.outvars, outputs, strict=True)
    return Block(inputs, operations, values(jaxpr.outvars))


def _carried(loop: Operation) -> slice:
    """Which inputs of a loop's body are the first outputs of the iteration before."""
    body = loop.bodies[0]

    def unstacked(outer: list[Value], inner: list[Value]) -> int:
        return sum(a.shape == b.shape for a, b in zip(outer[::-1], inner[::-1], strict=False))

    end = unstacked(loop.inputs, body.inputs)
    return slice(end - unstacked(loop.outputs, body.outputs), end)


def _spliced(block: Block) -> list[Operation]:
    """A block's operations, with the insides of the NESTED ones in their place."""
    operations = []
    for operation in block.operations:
        for body in operation.bodies:
            given = operation.inputs[len(operation.inputs) - len(body.inputs) :]
            links = [Operation(LINK, [a], [b]) for a, b in zip(given, body.inputs, strict=True)]
            if operation.name in ("scan", "while"):
                for link, earlier in zip(links[_carried(operation)], body.outputs, strict=False):
                    link.inputs.append(earlier)
            operations += links + _spliced(body)
        if operation.bodies:
            results = zip(operation.outputs, *(b.outputs for b in operation.bodies), strict=True)
            operations += [Operation(LINK, inner, [outer]) for outer, *inner in results]
        else:
            operations.append(operation)
    return operations


class Graph:
    """The computation of `function(*arguments)`. The arguments may be shapes.

    Attributes:
        inputs: The leaves of the arguments.
        outputs: The leaves of the result.
        result: That result's tree, with a `jax.ShapeDtypeStruct` for each array.
        operations: Those that the outputs depend on, in their order. A loop makes a cycle.
        producer: The operation that gives each value, other than the inputs and the constants.
        users: The operations that take each value. One that takes it twice stands twice.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        trace = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
        self.jaxpr, self.result = trace(*arguments)
        self._block = _block_of(self.jaxpr)
        self.inputs, _, self.outputs = self._block
        operations = _spliced(self._block)
        self.producer = {value: each for each in operations for value in each.outputs}
        needed = self.upstream(self.outputs)
        self.operations = [each for each in operations if not needed.isdisjoint(each.outputs)]
        self.users = defaultdict[Value, list[Operation]](list)
        for operation in self.operations:
            for value in operation.inputs:
                self.users[value].append(operation)

    def downstream(
        self, sources: Iterable[Value], passes: Callable[[Operation], bool] = bool
    ) -> set[Value]:
        """The `sources`, and all that is computed from them by operations that `passes` accepts."""
        return _reached(
            sources, lambda v: [new for op in self.users[v] if passes(op) for new in op.outputs]
        )

    def upstream(
        self, ends: Iterable[Value], passes: Callable[[Operation], bool] = bool
    ) -> set[Value]:
        """The `ends`, and all that they are computed from by operations that `passes` accepts."""
        return _reached(
            ends, lambda v: op.inputs if (op := self.producer.get(v)) and passes(op) else []
        )

    def computed(
        self,
        wanted: Sequence[Value],
        arguments: Sequence[Any],
        summary: Callable[[Array], Array] = jnp.asarray,
    ) -> list[Array]:
        """`summary(array)` for each of the `wanted` values, given the leaves of the arguments.

        A value inside `lax.scan` has a leading axis of iterations. One in a while loop is that of
        the first iteration, and one in a branch is computed whether or not that branch is taken.
        It works under `jax.jvp`: a `custom_vjp` is passed over, and code outside JAX is held fixed.
        """
        places = {value: place for place, value in enumerate(wanted)}

        def run(block: Block, given: Sequence[Any]) -> tuple[list[Any], dict[int, Array]]:
            """A block's outputs, and the summaries of the wanted values in it, by their places."""
            known, found = dict(zip(block.inputs, given, strict=True)), dict[int, Array]()
            for operation in block.operations:
                operands = [known.get(value, value.constant) for value in operation.inputs]
                if operation.name == "scan":
                    results, inner = scanned(operation, operands)
                elif operation.name == "custom_vjp_call":
                    results, inner = run(operation.bodies[0], operands)
                else:
                    results, inner = self._applied(operation, operands), {}
                    for body in filter(has_wanted, operation.bodies):
                        inner |= run(body, operands[len(operands) - len(body.inputs) :])[1]
                found |= inner
                known |= zip(operation.outputs, results, strict=True)
            found |= {places[v]: summary(array) for v, array in known.items() if v in places}
            return [known.get(value, value.constant) for value in block.outputs], found

        def has_wanted(block: Block) -> bool:
            values = [*block.inputs, *(v for each in _spliced(block) for v in each.outputs)]
            return not places.keys().isdisjoint(values)

        def scanned(loop: Operation, operands: list[Any]) -> tuple[list[Any], dict[int, Array]]:
            carried, options = _carried(loop), loop.eqn.params

            def iteration(carry: list[Any], rows: list[Any]) -> Any:
                outputs, found = run(loop.bodies[0], [*operands[: carried.start], *carry, *rows])
                return outputs[: len(carry)], (outputs[len(carry) :], found)

            start, stacked = operands[carried], operands[carried.stop :]
            last, (rows, found) = lax.scan(
                iteration, start, stacked, options["length"], options["reverse"]
            )
            return [*last, *rows], found

        found = run(self._block, arguments)[1]
        return [found[places[v]] if v.constant is None else summary(v.constant) for v in wanted]

    def _applied(self, operation: Operation, operands: list[Any]) -> list[Any]:
        """The results of one operation, which keeps any derivative rule that it has."""
        eqn, whole = operation.eqn, self.jaxpr.jaxpr
        operands = lax.stop_gradient(operands) if operation.name.endswith(OUTSIDE_JAX) else operands
        variables = [core.Var(variable.aval) for variable in eqn.invars]
        alone = whole.replace(
            constvars=[],
            invars=variables,
            eqns=[eqn.replace(invars=variables)],
            outvars=eqn.outvars,
            debug_info=whole.debug_info._replace(arg_names=None, result_paths=None),
        )
        return core.jaxpr_as_fun(core.ClosedJaxpr(alone, []))(*operands)


def _reached(start: Iterable[Value], next_to: Callable[[Value], list[Value]]) -> set[Value]:
    """All values that can be reached from those at the `start`, by going to the next ones."""
    found = set(start)
    unvisited = list(found)
    while unvisited:
        new = set(next_to(unvisited.pop())) - found
        found |= new
        unvisited += new
    return found
