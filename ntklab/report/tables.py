"""Results as tables of text, for the terminal and the HTML page alike."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from ntklab.claims.regimes import typical_final
from ntklab.claims.verdict import Claim, Verdict
from ntklab.experiments import grid
from ntklab.experiments.findings import gap_words
from ntklab.experiments.summary import axis_of, grid_dims, settings_of, slices, summarize

SWEEP_ROWS = (
    *("train_loss", "test_error", "linear_test_error", "limit_test_error"),
    *("theory_test_error", "ratio_to_theory", "test_accuracy", "limit_test_accuracy"),
    *("weight_change", "feature_change", "kernel_error", "kernel_drift", "linear_gap", "limit_gap"),
    *("sharpness", "alignment", "learning_rate", "diverged"),
)
GRID_TABLES = ("train_loss", "test_error", "ratio_to_theory", "kernel_drift")


@dataclass(frozen=True)
class Table:
    """A title, a header and rows."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def parts(self, letters: int = 72) -> list["Table"]:
        """Tables that fit on a page, each with the first column and some of the others."""
        columns = list(zip(self.header, *self.rows, strict=True))
        groups, used = list[list[int]](), letters
        for index, column in enumerate(columns[1:], start=1):
            if (used := used + (width := 3 + max(map(len, column)))) > letters:
                groups.append([0])
                used = width
            groups[-1].append(index)
        picked = (
            [[row[i] for i in group] for row in (self.header, *self.rows)] for group in groups
        )
        return [
            Table("" if n else self.title, header, rows) for n, (header, *rows) in enumerate(picked)
        ]


def number(value: float | None, form: str = ".3g") -> str:
    """A dash where there is no value."""
    return "-" if value is None or np.isnan(value) else format(value, form)


def _of_curve(run: xr.Dataset) -> list[Table]:
    summary, tables = summarize(run), []
    names = {w: "kernel" if np.isinf(w) else f"width {w:.0f}" for w in run.width.values[::-1]}
    rows = [
        [str(samples), number(part.theory_error.iloc[0])]
        + [
            number(row.test_error)
            + ("" if np.isnan(row.test_error_sem) else f" ± {row.test_error_sem:.2g}")
            + ("" if np.isnan(row.ratio_to_theory) else f" ({gap_words(row.ratio_to_theory)})")
            + ("*" if row.not_converged else "")
            for row in part[::-1].itertuples()
        ]
        for samples, part in summary.groupby("samples")
    ]
    title = "Test error ± standard error (gap to the theory)"
    title += "; * not converged" if summary.not_converged.any() else ""
    tables.append(Table(title, ["samples", "theory", *names.values()], rows))
    if "width_theory_error" in summary and summary.width_theory_error.notna().any():
        rows = [
            [
                str(samples),
                *(
                    f"{number(r.width_theory_error)} ({number(r.ratio_to_width_theory, '.2f')})"
                    for r in part[::-1].itertuples()
                ),
            ]
            for samples, part in summary[np.isfinite(summary.width)].groupby("samples")
        ]
        header = ["samples", *(name for width, name in names.items() if np.isfinite(width))]
        tables.append(Table("The theory at each width (measured over predicted)", header, rows))
    return tables


def results_tables(run: xr.Dataset) -> list[Table]:
    """Each quantity by width for a sweep, each setting for a grid, and each learner for a curve."""
    if run.attrs["kind"] == "curve":
        return _of_curve(run)
    summary, axis, dims = summarize(run), axis_of(run), grid_dims(run)
    sizes = [f"{size:.10g}" for size in run[axis].values]
    if not dims:
        rows = [[name, *map(number, summary[name])] for name in SWEEP_ROWS if name in summary]
        return [Table(f"Means over seeds, at step {int(run.step[-1])}", [axis, *sizes], rows)]
    labels = [", ".join(map(grid.shown, setting.values())) for setting, _ in slices(run)]
    lost, done = (
        flags.sum("seed").values.reshape(-1, len(sizes)) for flags in (run.diverged, run.finished)
    )
    key = "; * some seeds diverged" if ((lost > 0) & (lost < done)).any() else ""
    tables = []
    for name in (name for name in GRID_TABLES if name in summary):
        is_mean = name == "ratio_to_theory"  # the theory is a mean
        values = summary[name].to_numpy() if is_mean else typical_final(run, name).values
        cells = np.vectorize(_grid_cell, [object])(values.reshape(lost.shape), lost, done)
        measure = "Mean" if is_mean else "Median"
        title = f"{measure} {name} over seeds at the last step, by {axis}{key}"
        rows = [[label, *row] for label, row in zip(labels, cells.tolist(), strict=True)]
        tables.append(Table(title, [", ".join(dims), *sizes], rows))
    return tables


def _grid_cell(value: float, diverged: int, finished: int) -> str:
    return "diverged" if diverged == finished > 0 else number(value) + "*" * bool(diverged)


def claim_label(claim: Claim) -> str:
    """The variable's name, with its layer if it has one."""
    return claim.name if claim.layer is None else f"{claim.name} {claim.layer}"


def fitted(claim: Claim) -> str:
    """Such as `-0.51 [-0.55, -0.47]`."""
    interval = " [{:z.2f}, {:z.2f}]".format(*claim.interval) if claim.interval else ""
    return number(claim.exponent, "z.2f") + interval


def allowed(claim: Claim) -> str:
    """The exponents that bear it out, such as `-0.65 to -0.35`."""
    high = f"{(claim.slowest or claim.expected) + claim.tolerance:z.2f}"
    return (
        f"≤ {high}"
        if claim.kind == "bound"
        else f"{claim.expected - claim.tolerance:z.2f} to {high}"
    )


def claims_table(verdicts: dict[str, Verdict]) -> Table:
    """The claims, with the fits of one or more sweeps of the same shape side by side."""
    header = ["claim", "expected", "tolerated"]
    for title in verdicts:
        header += [f"{title} [95%]", "status"]
    rows = []
    for claims in zip(*(verdict.claims for verdict in verdicts.values()), strict=True):
        first = claims[0]
        row = [
            claim_label(first),
            f"{'≤ ' if first.kind == 'bound' else ''}{first.expected:g}",
            allowed(first),
        ]
        rows.append(row + [text for claim in claims for text in (fitted(claim), claim.status)])
    return Table("Exponents of lazy training", header, rows)


def slices_table(verdict: Verdict) -> Table:
    """Each setting of a grid, with its verdict and the size of its changes."""
    rows = []
    for part in verdict.slices:
        slope = next((fitted(c) for c in part.claims if c.name == "kernel_drift"), "-")
        sizes = ["-"] * 3
        if end := part.largest:
            sizes = [
                number(end.kernel_drift),
                number(end.linear_gap),
                "yes" if end.near_twin else "no",
            ]
        rows.append([", ".join(map(grid.shown, part.at.values())), part.verdict, slope, *sizes])
    header = [
        ", ".join(verdict.slices[0].at),
        "verdict",
        "drift's exponent",
        "drift",
        "gap",
        "near twin",
    ]
    return Table("Each setting; the last three columns are at the largest size", header, rows)


def forecast_tables(run: xr.Dataset) -> list[Table]:
    """What `predict` returned, by step, by examples and by width."""
    train, training = run.attrs["train"], settings_of(run).training
    widths = [f"{width:.10g}" for width in run.width.values]

    def table(title: str, name: str, part: xr.Dataset) -> Table:
        cells = zip(
            part[name].values, part.test_error.values.T, part.simulated.values.T, strict=True
        )
        rows = [
            [str(at), *(number(v) + "*" * bool(s) for v, s in zip(values, flags, strict=True))]
            for at, values, flags in cells
        ]
        key = "; * simulated, since the formula is off" if part.simulated.any() else ""
        return Table(f"{title}, by width{key}", [name, *widths], rows)

    own, steps = run.sel(samples=train), np.unique([*10 ** np.arange(7), training.steps])
    rows = [
        [
            f"test_error at step {training.steps}",
            *map(number, own.test_error.sel(step=training.steps).values),
        ]
    ]
    rows.append(
        [
            f"train_loss at step {training.steps}",
            *map(number, own.train_loss.sel(step=training.steps).values),
        ]
    )
    for name in ("best_error", "best_step", "samples_needed", "steps_needed"):
        if name in own:
            rows.append(
                [name, *(number(v, ".3g" if "error" in name else ".0f") for v in own[name].values)]
            )
    return [
        table(f"Test error with {train} examples", "step", own.sel(step=steps)),
        table(
            f"Test error after {training.steps} steps",
            "samples",
            run.sel(step=training.steps),
        ),
        Table(
            f"With {train} examples" + ", and what the target needs" * ("answer" in run.attrs),
            ["width", *widths],
            rows,
        ),
    ]
