"""Which widths may be trained for a prediction, and at what cost.

Every choice goes by a count of operations, and never by the clock, so that a prediction repeats.

Pilots are real networks that are trained for a prediction, usually narrower than the one that is
asked about. The linear twin is a network's linearization, trained by itself.

A *draw* is one pilot with its training set. The *law* is a + b / m in the width m: fitted to three
narrower widths, it gives the error at a wider one, or in the *limit* of infinite width.
`pilots.work(m)` estimates the operations of one draw at the width m, and `pilots.can_train(m)` says
whether it can be built and fits in memory.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import numpy as np

from ntklab.prediction.routes.pilots import Pilots

Widths = tuple[int, ...]
"""The widths that are trained for an answer: its own width alone, or three narrower ones."""

SECOND = 1.2e11  # the operations of a second on two CPU cores
MINUTE = 60 * SECOND
MOST_WORK = 100 * MINUTE  # no pilots are begun whose widest alone would take more
FEWEST_DRAWS, USUAL_DRAWS = 4, 16
USUAL_NARROWEST = 32  # narrower networks are too far from the law, and are used only for want of it
CHEAP_PILOTS_BELOW = 512  # the limit's cheap pilots are among those that this width would have


@dataclass(frozen=True)
class Options:
    """What may be trained for an answer at one width.

    Attributes:
        candidates: The widths of each attempt, the cheapest first. Empty if there are none.
        for_twin: Three widths that are tried before those, but only to confirm the linear twin,
            which takes few draws. Empty if there are none.
        budget: The operations that the draws of three narrower widths may take.
        for_all_steps: Beyond so many operations, only the last step's number is worth more work.
            An earlier step at which the error oscillates can take ten times as many draws.
        is_small: Whether a minute's work trains USUAL_DRAWS networks of the width itself.
        expected_work: The operations that the answer takes, if the first candidate gives it.
    """

    candidates: tuple[Widths, ...]
    for_twin: Widths = ()
    budget: float = MINUTE
    for_all_steps: float = math.inf
    is_small: bool = False
    expected_work: float = 0.0


def usual_work(pilots: Pilots, widths: Widths) -> float:
    """The usual operations of an answer from these widths. A narrower one gets twice the draws."""
    return sum(USUAL_DRAWS * 2**i * pilots.work(n) for i, n in enumerate(reversed(widths)))


def _triples(pilots: Pilots, width: int) -> list[Widths]:
    """Each three successive widths below this one that could be trained, the narrowest first."""
    narrower = pilots.widths_below(width)
    widths = list(takewhile(lambda n: FEWEST_DRAWS * pilots.work(n) <= MOST_WORK, narrower))
    triples: list[Widths] = list(zip(widths, widths[1:], widths[2:], strict=False))
    return [each for each in triples if each[0] >= USUAL_NARROWEST] or triples[-1:]


def options_for(pilots: Pilots, width: int) -> Options:
    """What may be trained for an answer at this width.

    The narrowest three widths always may. Wider ones may as long as they take no more than a
    minute's work, or than one network of the width itself up to ten minutes'. The width itself
    comes last, if FEWEST_DRAWS networks of it take at most a minute; it replaces any three widths
    that cost as much. A pretrained model has no narrower version, so only it can be trained.
    """
    network, one_network = pilots.plan.network, pilots.work(width)
    if network.is_pretrained:
        draws = 1 if pilots.is_repeatable else FEWEST_DRAWS  # repeatable: every draw is the same
        work = min(one_network * draws, MINUTE)
        candidates = ((width,),) if pilots.can_train(width) else ()
        return Options(candidates, expected_work=work)
    work_of = partial(usual_work, pilots)
    triples = _triples(pilots, width)
    for_twin = triples[0] if triples and triples[0][0] >= USUAL_NARROWEST else ()
    most_work = np.clip(one_network, MINUTE, 10 * MINUTE)
    chosen = triples[:1] + [each for each in triples[1:] if work_of(each) <= most_work]
    if len(chosen) > 1 and work_of(chosen[1]) <= 5 * SECOND:
        del chosen[0]  # the next ones are nearer the law, and cost little more
    if FEWEST_DRAWS * one_network <= MINUTE and pilots.can_train(width):
        chosen = [*(each for each in chosen if work_of(each) < work_of((width,))), (width,)]
    if not chosen:
        return Options(candidates=())
    budget = float(np.clip(work_of((width,)), 10 * SECOND, MINUTE))
    least_work = FEWEST_DRAWS * sum(map(pilots.work, chosen[0]))
    expected = max(min(work_of(chosen[0]), MINUTE), least_work)
    is_small = work_of((width,)) <= MINUTE
    for_all_steps = math.inf if is_small else max(one_network / 4, 5 * SECOND)
    return Options(
        candidates=tuple(chosen),
        for_twin=for_twin,
        budget=budget,
        for_all_steps=for_all_steps,
        is_small=is_small,
        expected_work=expected,
    )


def options_for_limit(pilots: Pilots, widest: int) -> Options:
    """What may be trained for the limit: the pilots of the `widest` width, or cheap ones."""
    shared = options_for(pilots, widest)
    if chosen := tuple(each for each in shared.candidates if len(each) > 1):
        return replace(shared, candidates=chosen, is_small=False)
    triples = _triples(pilots, CHEAP_PILOTS_BELOW)
    cheap = [each for each in triples if usual_work(pilots, each) <= 10 * SECOND]
    for_twin = shared.for_twin or (cheap[0] if cheap else ())
    work = sum(usual_work(pilots, each) for each in cheap[-1:])
    return Options(tuple(cheap[-1:]), for_twin, budget=10 * SECOND, expected_work=work)
