"""Find where a model sums over its width, by comparing its computation at two widths.

Shapes cannot tell a first layer, from 8 inputs to the width, from a router that goes from the width
to 8 experts. But only in the router's product does the number of summed terms grow.

A site is an operation in which a weight acts: a product, a lookup or a sum.

A `Trace` is the model at one width. Its `Graph` holds the jaxpr's operations and values, and its
`sites` are the weights' uses; `of_inputs` are the values that depend on x, and `activations` those
that depend on weights too. Rescaling multiplies each sum over the width into a fixed size by
(width / base width)^-a, with a = 1 for muP or 1/2 for NTK scaling. That is "the factor". It goes on
the outputs where they are linear in such sums, the readouts, and otherwise into the weights.

A weight is known by its index among the model's arrays, which are the graph's first inputs. The
graph gives each value's `producer` and `users`, and all that lies `upstream` or `downstream` of it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ntklab.autodiff.backward import summed_terms
from ntklab.autodiff.graph import LINK, Operation, Value
from ntklab.autodiff.jax_tools import is_traced
from ntklab.autodiff.jaxprs import PRODUCTS, REORDERING
from ntklab.autodiff.sites import ALL_PRODUCTS, Sites
from ntklab.networks.scaling.traces import Trace

# Operations that only pass their operand on, and those that add several, or choose among them.
PASSING = {*REORDERING, "neg", "convert_element_type", "sharding_constraint", "name"}
JOINING = {"add", "add_any", "sub", "select_n", "concatenate", "stack", LINK}
# Operations with f(c x) = c f(x) for c > 0, where x stands for all their float operands.
HOMOGENEOUS = {
    *PASSING,
    *JOINING,
    *("pad", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "split", "unstack"),
    *("scatter", "scatter-add", "cumsum", "reduce_window_sum", "stop_gradient"),
    *("max", "min", "abs", "reduce_max", "reduce_min", "reduce_window_max"),
}
MULTIPLYING = {"mul", "div", *ALL_PRODUCTS}  # a factor on one operand is one on their result
MASKED = -1e4  # a constant below this rules out a class, even after the factor on the output


def terms_of(operation: Operation) -> int:
    """How many terms an operation sums for each entry of its result. Most have 1."""
    if operation.name == "reduce_sum":
        return operation.inputs[0].size // max(operation.outputs[0].size, 1)
    if operation.name in PRODUCTS:
        return summed_terms(operation.eqn)
    return operation.inputs[0].shape[-1] if operation.name in ALL_PRODUCTS else 1


@dataclass(eq=False)
class MeasuredLayer:
    """A place at which a model is measured, with the bias and the factors that follow it.

    Attributes:
        kind: A weight's site; scores, which are a product of two activations that sums over the
            width; another such sum, if it is a readout; or an output that has no readout.
        weight: The weight's place among the arrays; for the other kinds, the last one before it.
        operand: The weight as it enters; for a lookup, the rows. It is None for the other kinds.
        operations: The first, and then each that only reshapes, sums, shifts or multiplies.
        factors: The other values that it is multiplied by, each with its power, 1 or -1.
    """

    kind: Literal["weight", "scores", "sum", "output"]
    weight: int
    operand: Value | None
    operations: list[Operation]
    factors: list[tuple[Value, int]]

    @property
    def result(self) -> Value:
        return self.operations[-1].outputs[0]

    @property
    def terms(self) -> int:
        """How many terms are summed for each entry of the `result`."""
        return math.prod(map(terms_of, self.operations))


def _layer_from(
    sites: Sites, weight: int, first: Operation, operand: Value | None
) -> MeasuredLayer:
    """The layer that begins with the operation `first`. `operand` is None if it has no weight.

    The operation's result is followed for as long as one linear operation alone takes it.
    """
    graph, is_scores = sites.graph, operand is None
    others = [value for value in first.inputs if value is not operand and value.is_float]
    operand = first.outputs[0] if first.name == "gather" else operand
    layer = MeasuredLayer(
        "scores" if is_scores else "weight", weight, operand, operations=[first], factors=[]
    )
    if first.name in (*MULTIPLYING, "reduce_sum"):
        layer.factors += [(v, -1 if first.name == "div" else 1) for v in others]
    is_gated = False  # once another activation multiplies it, a later sum is no longer its own
    while (value := layer.result) not in graph.outputs and len(graph.users[value]) == 1:
        (user,) = graph.users[value]
        others = [other for other in user.inputs if other is not value and other.is_float]
        has_activations = not sites.activations.isdisjoint(others)
        if user.name == "mul" or (user.name == "div" and user.inputs[0] is value):
            layer.factors.append((others[0], 1 if user.name == "mul" else -1))
            is_gated |= has_activations
        elif user.name in ("add", "sub", "select_n"):
            if has_activations and not is_scores:  # such as the residual stream
                break
        elif user.name not in PASSING or (user.name == "reduce_sum" and is_gated):
            break
        if not (value.is_float and user.outputs[0].is_float):
            break
        layer.operations.append(user)
    return layer


def _latest_weights(sites: Sites) -> dict[Operation, int]:
    """For each operation, the matrix or table before it whose first use is the latest; or -1."""
    uses = [site for site in sites.all if site.operation.name in (*ALL_PRODUCTS, "gather")]
    by_first_use = list(dict.fromkeys(site.weight for site in uses))
    # An operation's rank is an index into `by_first_use`: its own weight's, or its inputs' highest.
    own_ranks = {site.operation: by_first_use.index(site.weight) for site in uses}
    ranks = dict[Any, int]()
    for operation in sites.graph.operations:
        before = [ranks.get(sites.graph.producer.get(value), -1) for value in operation.inputs]
        ranks[operation] = own_ranks.get(operation, max(before, default=-1))
    return {operation: [*by_first_use, -1][rank] for operation, rank in ranks.items()}


def _sums_by_key(sites: Sites) -> dict[tuple[str, int], list[Operation]]:
    """The operations that sum, by their name and the weight before them, which no width changes."""
    sums = defaultdict[tuple[str, int], list[Operation]](list)
    for operation, weight in _latest_weights(sites).items():
        if operation.name in (*ALL_PRODUCTS, "reduce_sum"):
            sums[operation.name, weight].append(operation)
    return sums


class WidthSums:
    """The sums over the width in one `Trace` of a model, found by comparing it with an `other`.

    Attributes:
        growing: The operations whose number of summed terms changes with the width.
        repeated: The sums of which a wider model has more, as in a Python loop over its heads.
        axes: How many axes grow, for each weight by its place among the arrays.
        has_fixed_size: For each output, whether its shape is the same at both widths.
    """

    def __init__(self, trace: Trace, other: Trace) -> None:
        self.trace, self.sites, self.graph = trace, trace.sites, trace.sites.graph
        self.growing, self.repeated = set[Operation](), set[Operation]()
        others = _sums_by_key(other.sites)
        for key, operations in _sums_by_key(self.sites).items():
            partners = others[key] or operations  # the same sums at the other width
            for index, operation in enumerate(operations):
                if terms_of(operation) != terms_of(partners[index % len(partners)]):
                    self.growing.add(operation)
            if len(partners) != len(operations):
                self.repeated.update(operations)
        self.axes = {
            place: int(np.not_equal(trace.shapes[path], other.shapes[path]).sum())
            for place, path in enumerate(trace.tree.paths)
            if path in trace.shapes
        }
        pairs = zip(self.graph.outputs, other.sites.graph.outputs, strict=False)
        self.has_fixed_size = [one.shape == two.shape for one, two in pairs]

    def name_of(self, weight: int) -> str:
        return str(self.trace.tree.layers[weight]) if weight >= 0 else "the inputs"

    def sums_over_width(self, layer: MeasuredLayer) -> bool:
        return not self.growing.isdisjoint(layer.operations)

    def _scores(self) -> Iterator[MeasuredLayer]:
        """The products of two activations that sum over the width, other than a norm."""
        for operation, weight in _latest_weights(self.sites).items():
            is_product = operation.name in ("mul", *ALL_PRODUCTS)
            if is_product and len(self.sites.activations.intersection(operation.inputs[:2])) == 2:
                layer = _layer_from(self.sites, weight, operation, None)
                users = {user.name for user in self.graph.users[layer.result]}
                if self.sums_over_width(layer) and users.isdisjoint(["sqrt", "rsqrt"]):
                    yield layer

    @cached_property
    def _weight_layers(self) -> list[MeasuredLayer]:
        """A layer for each site of a weight, if its result is of floats."""
        layers = (_layer_from(self.sites, *site) for site in self.sites.all)
        return [layer for layer in layers if layer.result.is_float]

    def _ends_without_weights(self) -> Iterator[MeasuredLayer]:
        """The readouts that are plain sums, and the fixed-size outputs that have no readout."""
        graph, latest = self.graph, _latest_weights(self.sites)
        known = {op for layer in self._weight_layers + self.scores for op in layer.operations}
        for operation in (op for op in graph.operations if op in self.growing - known):
            if operation.outputs[0] in self.at_outputs:
                layer = _layer_from(self.sites, latest[operation], operation, None)
                yield replace(layer, kind="sum")
        read_out = self.at_outputs | graph.downstream(layer.result for layer in self.narrowing)
        for output, has_fixed_size in zip(graph.outputs, self.has_fixed_size, strict=False):
            is_wanted = has_fixed_size and output.is_float and output in self.sites.activations
            if (
                is_wanted
                and output not in read_out
                and (last := graph.producer[output]) not in known
            ):
                yield MeasuredLayer(
                    "output", latest[last], operand=None, operations=[last], factors=[]
                )

    @cached_property
    def layers(self) -> list[MeasuredLayer]:
        """All layers, in the order of the model."""
        places = {operation: place for place, operation in enumerate(self.graph.operations)}
        layers = [*self._weight_layers, *self.scores, *self._ends_without_weights()]
        return sorted(layers, key=lambda layer: places[layer.operations[0]])

    @cached_property
    def narrowing(self) -> list[MeasuredLayer]:
        """The layers whose weight sums over the width into a fixed size, such as the readout."""
        weight_layers = self._weight_layers
        of_matrices = {layer.operand for layer in weight_layers if self.axes[layer.weight] > 1}
        return [
            layer
            for layer in filter(self.sums_over_width, weight_layers)
            if self.axes[layer.weight] == 1 and layer.operand not in of_matrices
        ]

    def _is_mean(self, operation: Operation) -> bool:
        """Whether this is a sum that is then divided by its number of terms."""
        users = self.graph.users[operation.outputs[0]]
        while len(users) == 1 and users[0].name in PASSING - {"reduce_sum"}:
            users = self.graph.users[users[0].outputs[0]]
        divisors = (user.inputs[1].constant for user in users if user.name == "div")
        is_count = (np.array_equal(each, terms_of(operation)) for each in divisors)
        return operation.name == "reduce_sum" and any(is_count)

    def _linear_operands(self, operation: Operation, after_sums: set[Value]) -> list[int]:
        """The indices of those operands to which a factor on the result can be passed back.

        A product passes it to one operand only: to one that comes linearly from a sum over the
        width (`after_sums`), or else to a weight, or else to an activation.
        """
        floats = [place for place, value in enumerate(operation.inputs) if value.is_float]
        if operation.name not in MULTIPLYING:
            return floats if operation.name in HOMOGENEOUS else []
        weights = {site.operand for site in self.sites.all if site.operation is operation}
        for preferred in after_sums, weights, self.sites.activations:
            for place in floats[:1] if operation.name == "div" else floats:
                if operation.inputs[place] in preferred:
                    return [place]
        return floats[:1] if self.sites.of_inputs.isdisjoint(operation.inputs) else []

    def _linear_part(self, output: Value) -> tuple[set[Value], set[tuple[Operation, int]]]:
        """The values from an output back to its readouts and its biases, and the steps between.

        A step is an operation, with the index of the operand that leads on. Both sets are empty if
        a factor on the output would reach anything else, such as a softmax or an input that is
        added; or if it has no readout.
        """
        sums = (op for op in self.growing | self.repeated if op.outputs[0] in self.sites.of_inputs)
        ends = {operation for operation in sums if not self._is_mean(operation)}
        linear = HOMOGENEOUS | MULTIPLYING
        after_sums = self.graph.downstream(
            (end.outputs[0] for end in ends), lambda operation: operation.name in linear
        )
        biases = {self.graph.inputs[weight] for weight, count in self.axes.items() if not count}
        values, steps, unvisited = {output}, set[tuple[Operation, int]](), [output]
        while unvisited:
            operation = self.graph.producer.get(value := unvisited.pop())
            if value in biases or operation in ends or _is_zero_or_mask(value):
                continue
            if operation in self.growing:  # a mean, which has its factor already
                return set(), set()
            if not (operation and (places := self._linear_operands(operation, after_sums))):
                return set(), set()
            steps |= {(operation, place) for place in places}
            unvisited += {operation.inputs[place] for place in places} - values
            values.update(unvisited)
        return (values, steps) if output in after_sums else (set(), set())

    @cached_property
    def at_outputs(self) -> set[Value]:
        """The values that the factor on the outputs stands for: from the readouts and biases on.

        It is empty if the model uses any of them in another way too, as it does a latent code that
        it returns. Then the readouts' weights must take the factor.
        """
        graph, values, steps = self.graph, set[Value](), set[tuple[Operation, int]]()
        for output, has_fixed_size in zip(graph.outputs, self.has_fixed_size, strict=False):
            if has_fixed_size and output.is_float:
                more_values, more_steps = self._linear_part(output)
                values, steps = values | more_values, steps | more_steps
        values &= graph.downstream(graph.inputs[weight] for weight in self.axes)
        for value in values:  # every use of it must lie on the way to the outputs
            for user in (user for user in graph.users[value] if user.name != "argmax"):
                taken = {(user, place) for place, v in enumerate(user.inputs) if v is value}
                used = {v for v in user.outputs if graph.users[v] or v in graph.outputs}
                if not (taken <= steps and used <= values):
                    return set()
        last = {layer.weight for layer in self.narrowing if self._reaches(layer, values)}
        inner = {layer.weight for layer in self.narrowing if not self._reaches(layer, values)}
        return set() if last & inner else values  # no weight may be both a readout and an inner one

    @staticmethod
    def _reaches(layer: MeasuredLayer, values: set[Value]) -> bool:
        return any(operation.outputs[0] in values for operation in layer.operations)

    def is_at_outputs(self, layer: MeasuredLayer) -> bool:
        """Whether the factor on the outputs applies to this layer."""
        return self._reaches(layer, self.at_outputs)

    @cached_property
    def before_sums(self) -> set[Value]:
        """The values that a sum over the width is computed from."""
        return self.graph.upstream(value for each in self.growing for value in each.inputs)

    def _names_of(self, layers: Iterable[MeasuredLayer]) -> list[str]:
        return list(dict.fromkeys(self.name_of(each.weight) for each in layers if each.operand))

    @cached_property
    def bottlenecks(self) -> list[str]:
        """The fixed-size layers that lie between wide ones, such as a latent code or a router."""
        return self._names_of(layer for layer in self.narrowing if layer.result in self.before_sums)

    @cached_property
    def behind_bottlenecks(self) -> list[str]:
        """The `bottlenecks`, and all layers that follow one or the scores of growing heads."""
        inner = (each for each in self.narrowing + self.scores if each.result in self.before_sums)
        behind = self.graph.downstream(layer.result for layer in inner)
        return self._names_of(layer for layer in self.layers if layer.result in behind)

    @cached_property
    def scores(self) -> list[MeasuredLayer]:
        """The products of two activations that sum over the width, as in heads that grow."""
        return list(self._scores())

    @cached_property
    def fading(self) -> set[Value]:
        """The values that may start at a size that falls with the width, under muP.

        A sum over the width into a fixed size does, and so does whatever is computed from it;
        until it is added to a value that does not, or goes through a softmax or a sigmoid.
        """
        sources = {layer.result for layer in (*self.narrowing, *self.scores)}
        fading, count = self.graph.downstream(sources), 0
        # Remove values until no more go. A loop in the model takes several passes.
        while count != (count := len(fading)):
            for operation in self.graph.operations:
                given = [v for v in operation.inputs if v.is_float and v in self.sites.of_inputs]
                fades = (all if operation.name in JOINING else any)(v in fading for v in given)
                if not fades or operation.name in ("exp", "logistic"):
                    fading -= set(operation.outputs) - sources
        return fading

    @cached_property
    def batch_normalized(self) -> list[str]:
        """The narrowing layers that are divided by the root of a running variance."""
        graph, is_weight = self.graph, self.trace.tree.is_weight
        state = graph.downstream(
            v for v, flag in zip(graph.inputs, is_weight, strict=False) if not flag
        )
        roots = (op.outputs[0] for op in graph.operations if op.name in ("sqrt", "rsqrt"))
        scales = graph.downstream(state.intersection(roots) - self.sites.of_inputs)
        scales -= self.sites.of_inputs
        return self._names_of(
            layer for layer in self.narrowing if not scales.isdisjoint(v for v, _ in layer.factors)
        )

    @cached_property
    def merged(self) -> list[str]:
        """The arrays that are multiplied together before they meet the inputs, as A B in LoRA.

        Each has one growing axis, and their product has two.
        """
        vectors = {self.graph.inputs[weight]: weight for weight, n in self.axes.items() if n == 1}
        operands = (
            self.graph.upstream(site.operand for site in self.sites.all) - self.sites.of_inputs
        )
        for operation in self.graph.operations:
            result, is_product = operation.outputs[0], operation.name in ALL_PRODUCTS
            if is_product and result in operands and operation not in self.growing:
                sides = [vectors.keys() & self.graph.upstream([v]) for v in operation.inputs[:2]]
                if all(sides):
                    return sorted(self.name_of(vectors[v]) for side in sides for v in side)
        return []

    @cached_property
    def before_scores(self) -> set[Value]:
        """The queries and keys of growing heads. The factor on their scores may be put on them."""
        products = {s.operation for s in self.sites.all if s.operation.name in ALL_PRODUCTS}
        operands = (value for layer in self.scores for value in layer.operations[0].inputs)
        return self.graph.upstream(operands, lambda operation: operation not in products)


def _is_zero_or_mask(value: Value) -> bool:
    """Whether this is a constant that a factor leaves as it is."""
    if value.constant is None or is_traced(value.constant):
        return False
    entries = np.asarray(value.constant, float)
    return bool(np.all((entries == 0) | (entries < MASKED)))
