"""How a model's arrays grow with its width, in their shapes and in their initial sizes.

This gives the factors that put a user's model under muP (a = 1) or NTK scaling (a = 1/2). At the
base width the model stays as written, and r is the width over that. "The rule" is `rule.powers_of`:
an array's `Role`, such as hidden matrix or output bias, sets the powers of r in its initial size
and its learning rate. The factor on the outputs is r^-a.
"""

import math
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntklab._util.checks import Refusal
from ntklab.autodiff.compiling import brief_jit
from ntklab.networks.scaling.rule import Rescaling, Role, powers_of, roles_in
from ntklab.networks.scaling.sums import WidthSums
from ntklab.networks.scaling.traces import Shapes, Traces

SAMPLE = 2000  # an array's initial size is measured on at least so many numbers
MOST_DRAWN = 2**28  # and in a model of at most so many weights; a larger one's is extrapolated
UNEVEN = 0.25  # an axis may grow unevenly by this share, as one does that is rounded


def count_of(shapes: Shapes) -> int:
    """The number of weights."""
    return sum(map(math.prod, shapes.values()))


class Growth:
    """What rescaling a model takes, from its traces at 1, 2 and 4 times the base width.

    A model whose shapes the rule does not cover is refused.

    Attributes:
        traces: The model. `traces[width]` has its `init` at that width, and its weights' `shapes`.
        shapes: The shapes of its weights at the base width.
        sums: Its sums over the width.
        roles: The role of each array of weights, by its path.
    """

    def __init__(self, traces: Traces) -> None:
        self.traces, self.name, self.base = traces, traces.name, traces.base
        self.shapes = traces[self.base].shapes
        self._growing_axes = traces.growing_axes(4 * self.base)
        double, fourfold = map(traces.shapes_like_base, (2 * self.base, 4 * self.base))
        for path, shape in self.shapes.items():
            self._check_axes(path, shape, double[path], fourfold[path])
        self.sums = WidthSums(traces[self.base], traces[4 * self.base])
        self.roles: dict[str, Role] = roles_in(self.sums)

    def _uncovered(self, path: str, how: str, shapes: dict[int, tuple[int, ...]]) -> Refusal:
        found = ", ".join(f"{shape} at width {width}" for width, shape in shapes.items())
        return Refusal(
            f"{self.name} cannot be rescaled: {path or 'its array'} {how}. Its shape is {found}. "
            "The rule covers arrays of which up to two axes grow, each in proportion to the width. "
            "So leave out any cap on a size; and if the model rounds its sizes, raise base_width"
        )

    def _check_axes(self, path: str, *shapes: tuple[int, ...]) -> None:
        """Refuse an array unless its `shapes`, at 1, 2 and 4 times the base width, fit the rule."""
        # What each axis gains in the first doubling and in the second. One that is in proportion
        # to the width gains its base size, and then twice that.
        added, added_next = np.diff(np.array(shapes, int), axis=0)
        by_width = dict(zip((self.base, 2 * self.base, 4 * self.base), shapes, strict=True))
        if (added < 0).any() or (abs(added_next - 2 * added) > UNEVEN * added_next).any():
            raise self._uncovered(path, "does not grow in proportion to the width", by_width)
        is_rounded = (added % self.base > 0) & (abs(added - shapes[0]) <= added / 20)
        if ((added > 0) & (added_next == 2 * added) & (added != shapes[0]) & ~is_rounded).any():
            how = "has a part that grows and one that does not, as for concatenated inputs; make "
            raise self._uncovered(path, how + "them two arrays", by_width)
        if (count := np.count_nonzero(added)) > 2:
            raise self._uncovered(path, f"grows along {count} axes", by_width)

    def check_in_proportion(self, width: int) -> None:
        """Refuse a width at which some axis has stopped growing, or has begun to."""
        wider = 4 * self.base
        for path, shape in self.traces.shapes_like_base(width).items():
            known = self.traces[wider].shapes[path]
            expected = np.array(known, float)
            expected[list(self._growing_axes[path])] *= width / wider
            # A size that is rounded to a multiple of something is off by more in a narrow model.
            rounding = np.subtract(known, self.shapes[path]) * UNEVEN / 3
            allowed = np.where(rounding > 0, np.fmax(UNEVEN * expected, rounding), 0)
            if width != self.base and (abs(shape - expected) > allowed).any():
                by_width = {self.base: self.shapes[path], wider: known, width: shape}
                how = "does not grow in proportion to the width at all widths"
                raise self._uncovered(path, how, dict(sorted(by_width.items())))

    def _initial_sizes(self, width: int) -> dict[str, float]:
        """The root mean square of each array that grows, as the model's own `init` draws it."""
        trace = self.traces[width]
        paths = [path for path, axes in self._growing_axes.items() if axes]
        smallest_array = min(math.prod(trace.shapes[path]) for path in paths)
        draws = math.ceil(SAMPLE / max(smallest_array, 8))

        def mean_squares(key: Array) -> Array:
            by_path = dict(zip(trace.tree.paths, trace.init(key), strict=True))
            return jnp.stack([jnp.mean(jnp.asarray(by_path[path], "f") ** 2) for path in paths])

        def over_draws() -> Array:
            return lax.map(mean_squares, jax.random.split(jax.random.key(0), draws)).mean(axis=0)

        # `brief_jit` chooses the compiler's effort by how many numbers a call works on, for a
        # program that runs tens of times. This one runs once, so it is given a tenth of them.
        numbers = draws * count_of(trace.shapes)
        squares = brief_jit(lambda: numbers / 10)(over_draws)()
        return dict(zip(paths, np.sqrt(np.asarray(squares, float)), strict=True))

    @cached_property
    def _base_sizes(self) -> dict[str, float]:
        return self._initial_sizes(self.base)

    @cached_property
    def priors(self) -> list[str]:
        """The output biases that start at set values other than zero, such as the classes' odds.

        The factor on the outputs must not shrink those. A random one fades, as the readout does.
        """
        trace = self.traces[self.base]
        paths = [path for path, role in self.roles.items() if role is Role.OUTPUT_BIAS]

        def biases(key: Array) -> list[Array]:
            by_path = dict(zip(trace.tree.paths, trace.init(key), strict=True))
            return [jnp.asarray(by_path[path], "f") for path in paths]

        def two_draws() -> list[Array]:
            return lax.map(biases, jax.random.split(jax.random.key(0)))  # type: ignore[no-any-return]

        draws = zip(paths, jax.device_get(brief_jit()(two_draws)()) if paths else (), strict=True)
        return [path for path, (one, two) in draws if one.any() and (one == two).all()]

    def sizes_at(self, width: int, a: float) -> dict[str, float]:
        """The root mean square that the rule gives each array that grows, at this width."""
        r, sizes = width / self.base, self._base_sizes
        return {path: sizes[path] * r ** powers_of(self.roles[path], a).size for path in sizes}

    def _own_factors(self, width: int) -> dict[str, float]:
        """By what factor the model's own `init` changes each array's size, from the base width.

        A model that is too large to draw is measured at two narrower widths. Each array's size is
        taken to go on as the half-integer power of the width that is nearest to what they show.
        """
        drawn_at = width
        while count_of(self.traces[drawn_at].shapes) > MOST_DRAWN and drawn_at > 4 * self.base:
            drawn_at = self.base * 2 ** (math.ceil(math.log2(drawn_at / self.base)) - 1)
        sizes = self._initial_sizes(drawn_at)
        narrower = sizes if drawn_at == width else self._initial_sizes(drawn_at // 4)
        factors = {}
        for path, size in sizes.items():
            power = round(math.log2(size / narrower[path])) / 2 if size and narrower[path] else 0
            measured = _factor_between(self._base_sizes[path], size, drawn_at / self.base)
            factors[path] = measured * (width / drawn_at) ** power
        return factors

    def rates_at(self, width: int, a: float) -> Rescaling:
        """Like `self.at`, but all factors on initial weights are 1, so no weights are drawn."""
        graph, at_outputs = self.sums.graph, self.sums.at_outputs
        flags = [output in at_outputs for output in graph.outputs]
        takes_factor = jax.tree.unflatten(jax.tree.structure(graph.result), flags)
        resizing = dict.fromkeys(self.roles, 1.0)
        return Rescaling(width / self.base, a, self.roles, takes_factor, resizing)

    def at(self, width: int, a: float) -> Rescaling:
        """The factors at this width. `a` is 1 for muP, and 1/2 for NTK scaling.

        The result's `resizing` takes each array from the size that `init` gives to the rule's.
        """
        self.check_in_proportion(width)
        rescaling = self.rates_at(width, a)
        if width != self.base:
            for path, own in self._own_factors(width).items():
                rescaling.resizing[path] = rescaling.r ** rescaling.powers(path).size / own
            rescaling.resizing.update(dict.fromkeys(self.priors, 1 / rescaling.output))
        return rescaling


def _factor_between(at_base: float, at_width: float, r: float) -> float:
    """The ratio of two measured sizes. Near a half-integer power of r, it is exactly that power."""
    if not (at_base and at_width):
        return 1.0
    measured = math.log(at_width / at_base)
    power = round(2 * measured / math.log(r)) / 2
    is_power = abs(measured - power * math.log(r)) < 4 / math.sqrt(SAMPLE)
    return r**power if is_power else float(f"{math.exp(measured):.3g}")
