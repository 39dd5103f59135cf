"""Record each weight array's gain g in a jaxpr, and read the gains back to weight the NTK by g².

Under muP, SGD multiplies the rate of each array w by some g². That is plain SGD on u = w / g, so
the kernel that describes the training is the one in u. `ntklab.rescale` puts a user's model under
such a scaling, and the apply function that it returns marks each array with its g. The mark changes
no value and no gradient, and it is still in the jaxpr however the function is wrapped.
"""

from typing import Any

from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from ntklab._util import checks
from ntklab.autodiff.jaxprs import called_by

MARK = "ntklab gain "
NOT_WEIGHTED = (
    "f reshapes or combines the weights before it gives them to a rescaled model, so the kernel "
    "cannot weight all of them by their rates. Watch a function of the model's own parameters."
)


def mark(array: Array, gain: float) -> None:
    """Write an array's gain into the jaxpr that is being traced, as an operation without a use."""
    checkpoint_name(array, f"{MARK}{gain!r}")


def _follow(
    jaxpr: core.Jaxpr, arguments: list[set[int]], marks: list[tuple[float, int, set[int]]]
) -> list[set[int]]:
    """For each result of a jaxpr, the indices of the weight arrays that it is computed from.

    `arguments` has such a set of indices for each input. Each mark on the way is added to `marks`,
    as (gain, size of the marked array, its set of indices).
    """
    # A called jaxpr gets the last operands, as the body of a loop does.
    sources: dict[Any, set[int]] = dict(zip(jaxpr.invars[::-1], arguments[::-1], strict=False))

    def of(variables: Any) -> list[set[int]]:
        return [sources.get(v, set()) if isinstance(v, core.Var) else set() for v in variables]

    for eqn in jaxpr.eqns:
        given = of(eqn.invars)
        results = [set[int]().union(*given)] * len(eqn.outvars)
        if eqn.primitive.name == "name" and (name := eqn.params["name"]).startswith(MARK):
            marks.append((float(name.removeprefix(MARK)), eqn.invars[0].aval.size, given[0]))  # type: ignore[attr-defined]
        for inner in called_by(eqn):
            results = _follow(inner, given, marks)
        sources |= zip(eqn.outvars, results, strict=False)
    return of(jaxpr.outvars)


def gains_in(jaxpr: core.Jaxpr, count: int) -> tuple[float, ...]:
    """The gain of each of a jaxpr's first `count` arguments; or () if they are all 1.

    An argument takes the gain of any marked array that has the same size and is computed from that
    argument, as by a cast or a mask.
    """
    gains, marks = [1.0] * count, list[tuple[float, int, set[int]]]()
    _follow(
        jaxpr, [{number} if number < count else set() for number in range(len(jaxpr.invars))], marks
    )
    for gain, size, sources in marks:
        alike = [number for number in sources if jaxpr.invars[number].aval.size == size]  # type: ignore[attr-defined]
        if sources and not alike and gain != 1:
            checks.warn(NOT_WEIGHTED)
        for number in alike:
            gains[number] = gain
    return () if set(gains) == {1} else tuple(gains)
