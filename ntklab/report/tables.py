"""Results as tables of text, for the terminal and the HTML page alike."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from ntklab.claims.verdict import Claim, Verdict
from ntklab.experiments.summary import axis_of, summarize

SWEEP_ROWS = (
    *("train_loss", "test_error", "linear_test_error", "limit_test_error"),
    *("test_accuracy", "limit_test_accuracy", "weight_change", "feature_change"),
    *("kernel_error", "kernel_drift", "linear_gap", "limit_gap", "learning_rate", "diverged"),
)


@dataclass(frozen=True)
class Table:
    """A title, a header and rows."""

    title: str
    header: list[str]
    rows: list[list[str]]


def number(value: float | None, form: str = ".3g") -> str:
    """A dash where there is no value."""
    return "-" if value is None or np.isnan(value) else format(value, form)


def results_table(run: xr.Dataset) -> Table:
    """Each quantity by width for a sweep; each learner by sample count for a curve."""
    summary = summarize(run)
    if run.attrs["kind"] != "curve":
        axis = axis_of(run)
        rows = [[name, *map(number, summary[name])] for name in SWEEP_ROWS if name in summary]
        header = [axis, *(f"{size:.10g}" for size in summary[axis])]
        return Table(f"Means over seeds, at step {int(run.step[-1])}", header, rows)
    learners = ["kernel" if np.isinf(w) else f"width {w:.0f}" for w in run.width.values[::-1]]
    rows = [
        [str(samples), number(part.theory_error.iloc[0])]
        + [
            number(row.test_error)
            + ("" if np.isnan(row.test_error_sem) else f" ± {row.test_error_sem:.2g}")
            + f" ({number(row.ratio_to_theory - 1, '+z.0%')})"
            + ("*" if row.not_converged else "")
            for row in part[::-1].itertuples()
        ]
        for samples, part in summary.groupby("samples")
    ]
    title = "Test error ± standard error (gap to the theory)"
    title += "; * not converged" if summary.not_converged.any() else ""
    return Table(title, ["samples", "theory", *learners], rows)


def claim_label(claim: Claim) -> str:
    """The variable's name, with its layer if it has one."""
    return claim.name if claim.layer is None else f"{claim.name} {claim.layer}"


def fitted(claim: Claim) -> str:
    """Such as `-0.51 [-0.55, -0.47]`."""
    interval = " [{:z.2f}, {:z.2f}]".format(*claim.interval) if claim.interval else ""
    return number(claim.exponent, "z.2f") + interval


def claims_table(verdicts: dict[str, Verdict]) -> Table:
    """The claims, with the fits of one or more sweeps of the same shape side by side."""
    header = ["claim", "expected"]
    for title in verdicts:
        header += [f"{title} [95%]", "status"]
    rows = []
    for claims in zip(*(verdict.claims for verdict in verdicts.values()), strict=True):
        first = claims[0]
        row = [claim_label(first), f"{'≤ ' if first.kind == 'bound' else ''}{first.expected:g}"]
        rows.append(row + [text for claim in claims for text in (fitted(claim), claim.status)])
    return Table("Exponents of lazy training", header, rows)
