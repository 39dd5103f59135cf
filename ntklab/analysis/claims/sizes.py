"""Is one network lazy? It has no exponents, so it is judged by how large its changes are.

That serves a watch, which measures a network in the user's own training loop, and the fine-tuning
of a pretrained model. By default a network is lazy if, at every measured step, its kernel has moved
by at most 20% and its linearization misses at most 10% of the function's change (the "gap").

A `Size` records one of those two variables: its `largest` value, the `step` of that, its
`tolerance`, and the first step at which that is exceeded, `exceeded_at`.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xarray as xr

from ntklab._util.notes import percent, setting_words
from ntklab.analysis.claims.preconditions import NOT_COMPARED
from ntklab.analysis.claims.rates import best_rates
from ntklab.analysis.claims.verdict import Answer, Size, Verdict, common_verdict
from ntklab.analysis.datasets import is_compared
from ntklab.analysis.networks import networks_of
from ntklab.theory.rules import BLOW_UP, is_lazy, lazy_limits

# One network's drift and gap, with how a sentence gives the value of each.
WORDS = {
    "kernel_drift": "the kernel has moved by {}",
    "linearization_error": "the linearization misses {} of the function's change",
}


def tolerances_for(tolerance: float | None) -> dict[str, float]:
    """The tolerance of each variable that is judged: the user's one, or else the defaults."""
    return dict(zip(WORDS, lazy_limits(tolerance), strict=True))


def _largest(values: xr.DataArray, tolerance: float) -> Size:
    """How large a variable, by seed and step, gets in any seed."""
    steps, worst = values.step.values, values.fillna(0).max("seed").values
    exceeded = steps[worst > tolerance]
    largest = float(min(worst.max(), np.finfo(float).max))
    first = int(exceeded[0]) if len(exceeded) else None
    return Size(
        name=str(values.name),
        largest=largest,
        step=int(steps[worst.argmax()]),
        tolerance=tolerance,
        exceeded_at=first,
    )


def _not_lazy_sentences(run: xr.Dataset, sizes: tuple[Size, ...], step: int) -> Iterator[str]:
    """Say where the network first leaves its tolerances, at this `step`, and how it ends."""

    def values_in_words(step: int, chosen: list[Size], form: str) -> str:
        """A clause for each `chosen` variable. `form` takes its value, and then its tolerance."""
        worst = run.sel(step=step).max("seed")
        parts = [
            (WORDS[s.name].format(percent(worst[s.name].item(), s.tolerance)), s) for s in chosen
        ]
        return ", and ".join(form.format(words, percent(size.tolerance)) for words, size in parts)

    steps = run.step.values[run.kernel_drift.notnull().any("seed").values]
    exceeded = [size for size in sizes if size.exceeded_at == step]
    crossed = values_in_words(step, exceeded, "{} (tolerated: {})")
    earlier = steps[(steps < step) & (steps > 0)]
    before = f"It is within the tolerances up to step {earlier[-1]}" if len(earlier) else ""
    before = before or "No earlier step of training was measured"
    yield f"The network is not lazy from step {step} on: there {crossed}. {before}."
    if steps[-1] > step:
        yield f"At step {steps[-1]}, {values_in_words(steps[-1], list(sizes), '{}')}."


def _lazy_sentence(run: xr.Dataset, sizes: tuple[Size, ...]) -> str:
    parts = [
        WORDS[size.name].format(f"at most {percent(size.largest)}")
        + f" (tolerated: {percent(size.tolerance)})"
        for size in sizes
    ]
    return f"The network is lazy up to step {run.step.values[-1]}: {', and '.join(parts)}."


def _how_far_it_trained(run: xr.Dataset) -> Iterator[str]:
    """A network that has learned little is lazy for that reason alone, so say how far it got."""
    if "train_loss" not in run:
        yield "No labels were given, so nothing shows how much it has learned."
        return
    # Only a watch has `initial_loss`, which is the loss at the initial weights.
    losses = run.train_loss.mean("seed").values
    first = float(run.initial_loss.mean()) if "initial_loss" in run else losses[0]
    loss = "loss on the watched examples" if "initial_loss" in run else "training loss"
    if np.isfinite([first, losses[-1]]).all():
        yield f"By then the {loss} has gone from {first:.3g} to {losses[-1]:.3g}."


def _why_unclear(run: xr.Dataset) -> str | None:
    """A sentence if these seeds of one network cannot be judged."""
    if not run.finished.all():
        return "The run is incomplete. Repeat its command."
    if diverged := int(run.diverged.sum()):
        # A fine-tuning records its learning rate. A watch does not.
        if "learning_rate" in run or "learning_rate" in run.coords:
            return f"{diverged} of {run.sizes['seed']} seeds diverged. Lower the rate."
        step = run.step.values[run.kernel_drift.isnull().any("seed").values][0]
        return (
            f"The training diverged: at step {step} its loss has blown up, or its weights, outputs "
            "or gradients are not finite. Lower the rate."
        )
    if not (run.weight_distance > 0).any():
        if (run.output_change > 0).any():
            return (
                "Only arrays that do not count as weights have changed, such as those beside "
                '"params". If they train, name them in wrt.'
            )
        return "No change of the weights was measured. Measure again after some training."
    return None


def _why_examples_decide(run: xr.Dataset, tolerance: float | None) -> str | None:
    """For a watch: a sentence if, within two standard errors, it could be lazy or not."""
    if "kernel_drift_se" not in run:
        return None
    # Each is a pair: its value less two standard errors, and plus two.
    drift, gap = (
        (run[name] - 2 * run[f"{name}_se"], run[name] + 2 * run[f"{name}_se"]) for name in WORDS
    )
    if is_lazy(drift[0], gap[0], tolerance).all() == is_lazy(drift[1], gap[1], tolerance).all():
        return None
    return (
        "Other examples could give the other verdict: these are too few to tell on which side of "
        "the tolerances the network lies. Watch more examples."
    )


def _why_it_may_diverge(run: xr.Dataset) -> str | None:
    """For a watch: a sentence if its loss or outputs are still finite, but seem to blow up.

    A linear model is lazy even while it diverges. If it is stable, its outputs change at most as
    the third power of the learning rate, which takes both momentum and a warm-up.
    """
    if "initial_loss" in run:
        first, last = run.initial_loss.item(), run.train_loss[0, -1].item()
        if not last > 10 * first > 0:  # on a few examples, it can triple by chance
            return None
        return (
            f"The training seems to have diverged: the loss on the watched examples has gone from "
            f"{first:.3g} to {last:.3g}. Lower the rate; or, if you train on another loss, give "
            "the watch that one."
        )
    if "train_loss" in run:  # a fine-tuning, whose divergence is known
        return None
    changes, steps = run.output_change[0].values, np.maximum(run.step.values, 1.0)
    per_step_cubed = (changes / steps**3)[changes > 0]
    if not (changes[-1] > BLOW_UP or (per_step_cubed[-1:] > 100 * per_step_cubed).any()):
        return None
    return (
        f"The training may have diverged: by step {run.step.values[-1]} the outputs have changed "
        f"by {changes[-1]:.3g}. Lower the rate, or give the watch labels, whose loss would tell."
    )


def _of_network(run: xr.Dataset, tolerance: float | None) -> Verdict:
    """The verdict on one network, whose variables are by seed and step."""
    if not is_compared(run):  # no kernel was measured
        return Verdict("inconclusive", (NOT_COMPARED, *_how_far_it_trained(run)), claims=())
    sizes = tuple(_largest(run[name], most) for name, most in tolerances_for(tolerance).items())
    is_outside = ~is_lazy(run.kernel_drift.fillna(0), run.linearization_error.fillna(0), tolerance)
    step = next(iter(run.step.values[is_outside.any("seed").values].tolist()), None)
    how_it_leaves = [] if step is None else list(_not_lazy_sentences(run, sizes, step))
    leaving = int(is_outside.any("step").sum())  # the number of seeds that leave the tolerances
    answer: Answer = "inconclusive"
    if why := _why_unclear(run):
        reasons = [why, *how_it_leaves]
    elif why := (not leaving and _why_it_may_diverge(run)) or _why_examples_decide(run, tolerance):
        reasons, step = [why], None
    elif 0 < leaving < run.sizes["seed"]:
        split = f"{leaving} of {run.sizes['seed']} seeds leave the tolerances, and the rest do not."
        reasons = [split, f"The first does so at step {step}."]
    else:
        answer = "not lazy" if leaving else "lazy"
        reasons = [*(how_it_leaves or [_lazy_sentence(run, sizes)]), *_how_far_it_trained(run)]
        if run.sizes["seed"] > 1:
            reasons.append(f"The sizes are the largest among {run.sizes['seed']} seeds.")
    return Verdict(answer, tuple(reasons), claims=(), sizes=sizes, not_lazy_from=step)


def judge_by_sizes(run: xr.Dataset, tolerance: float | None) -> Verdict:
    """The verdict on a watch or a fine-tuning. Each setting and scale is judged by itself."""
    parts = [replace(_of_network(part, tolerance), at=at) for at, part in networks_of(run)]
    if len(parts) == 1:
        return replace(parts[0], at={})
    answer, tally = common_verdict(parts)
    unclear = dict.fromkeys(
        f"At {setting_words(part.at)}: {part.reasons[0]}" if part.sizes else NOT_COMPARED
        for part in parts
        if part.verdict == "inconclusive"
    )
    rates = best_rates(run)
    reasons = f"Of the {len(parts)} settings: {tally}.", *unclear, *(r.statement for r in rates)
    return Verdict(answer, reasons, claims=(), slices=tuple(parts), rates=rates)
