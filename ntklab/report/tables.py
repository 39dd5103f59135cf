"""Results as tables of text, for the terminal and the HTML page alike.

A *sweep* trains networks at several widths or output scales, and a *curve* on several numbers of
examples. A *watch* measures the user's own training loop. A *grid* varies other config values, and
each combination is a *setting*, or *slice*. A `Verdict` says whether training was lazy: by
`Claim`s, which are fitted exponents against expected ones, or for a single network by `sizes`, the
largest changes that it shows. `report.terms` defines the words in the tables.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from ntklab._util.notes import value_words
from ntklab.analysis.claims.regimes import typical_final
from ntklab.analysis.claims.verdict import Claim, Verdict
from ntklab.analysis.curve_notes import gap_words
from ntklab.analysis.datasets import all_settings, axis_of, config_of, grid_dims, slices
from ntklab.analysis.divergence import SUBJECTS
from ntklab.analysis.extrapolation import SCORES, mup_limit
from ntklab.analysis.summary import summarize

SWEEP_ROWS = (
    *("train_loss", "test_error", "linear_test_error", "limit_test_error"),
    *("theory_test_error", "theory_test_error_std", "ratio_to_theory"),
    *("test_accuracy", "limit_test_accuracy", "theory_test_accuracy"),
    *("weight_change", "feature_change", "kernel_error", "kernel_drift", "linear_gap", "limit_gap"),
    *("linearization_error", "sharpness", "alignment", "learning_rate"),
)
GRID_TABLES = ("train_loss", "test_error", "ratio_to_theory", "kernel_drift", "linearization_error")
WATCH_ROWS = 12  # the most steps in the table of a watch


@dataclass(frozen=True)
class Table:
    """A title, a header and rows."""

    title: str
    header: list[str]
    rows: list[list[str]]

    @property
    def has_dash(self) -> bool:
        """Whether some entry has no number."""
        return any("-" in row for row in self.rows)

    def parts(self, letters: int = 72) -> list["Table"]:
        """Split the table into parts about `letters` characters wide, plus the first column."""
        columns = list(zip(self.header, *self.rows, strict=True))
        groups, used = list[list[int]](), letters
        for index, column in enumerate(columns[1:], start=1):
            if (used := used + (width := 3 + max(map(len, column)))) > letters:
                groups.append([0])
                used = width
            groups[-1].append(index)
        parts: list[Table] = []
        for group in groups:
            header, *rows = ([row[i] for i in group] for row in (self.header, *self.rows))
            parts.append(Table("" if parts else self.title, header, rows))
        return parts


def number(value: float | None, form: str = ".3g") -> str:
    """A number as text, or a dash where there is none."""
    return "-" if value is None or np.isnan(value) else format(value, form)


def starred(text: str, has_star: Any) -> str:
    return f"{text}*" if has_star else text


def with_standard_errors(part: xr.Dataset, name: str) -> list[str]:
    """A variable along its one dimension, with its standard error: `0.12 ± 0.003`."""
    pairs = zip(part[name].values, part[f"{name}_se"].values, strict=True)
    return [number(value) + ("" if np.isnan(se) else f" ± {se:.2g}") for value, se in pairs]


def extrapolation_tables(wide: xr.Dataset) -> list[Table]:
    """What `extrapolate` returned, at the last step, with a column for each width."""
    widths, dims, rows = [f"{w:.10g}" for w in wide.width.values], grid_dims(wide), []
    for setting in all_settings(wide, dims):
        part = wide.sel(setting)
        end = part.sel(step=config_of(part).training.steps)
        for name in (name for name in SCORES if name in end):
            label = ", ".join([*map(value_words, setting.values()), name])
            rows.append([label, *with_standard_errors(end, name)])
    title = "Extrapolated by the law a + b / width, ± standard error, at the last step"
    return [Table(title, [", ".join(dims) or "width", *widths], rows)]


def _error_cell(row: Any) -> str:
    """A row of a curve's summary as `0.12 ± 0.01 (+5%)`, with a star if it has not converged."""
    text = number(row.test_error)
    text += "" if np.isnan(row.test_error_sem) else f" ± {row.test_error_sem:.2g}"
    text += "" if np.isnan(row.ratio_to_theory) else f" ({gap_words(row.ratio_to_theory)})"
    return starred(text, row.not_converged)


def _width_theory_cell(row: Any) -> str:
    return f"{number(row.width_theory_error)} ({number(row.ratio_to_width_theory, '.2f')})"


def curve_tables(run: xr.Dataset) -> list[Table]:
    """Each learner's error by the number of examples; and the theory at each finite width."""
    summary = summarize(run)[::-1]
    names = {w: "kernel" if np.isinf(w) else f"width {w:.0f}" for w in run.width.values[::-1]}
    rows = [
        [str(samples), number(part.theory_error.iloc[0]), *map(_error_cell, part.itertuples())]
        for samples, part in summary.groupby("samples")
    ]
    title = "Test error ± standard error (gap to the theory)"
    title += "; * not converged" if summary.not_converged.any() else ""
    tables = [Table(title, ["samples", "theory", *names.values()], rows)]
    if "width_theory_error" in summary and summary.width_theory_error.notna().any():
        networks = summary[np.isfinite(summary.width)].groupby("samples")
        rows = [[str(p), *map(_width_theory_cell, part.itertuples())] for p, part in networks]
        header = ["samples", *(name for width, name in names.items() if np.isfinite(width))]
        tables.append(Table("The theory at each width (measured over predicted)", header, rows))
    return tables


def sweep_tables(run: xr.Dataset) -> list[Table]:
    """Each quantity by the width or the scale. A grid has a table for each of a few quantities."""
    summary, axis, dims = summarize(run), axis_of(run), grid_dims(run)
    sizes = [f"{size:.10g}" for size in run[axis].values]
    if not dims:
        rows = [[name, *map(number, summary[name])] for name in SWEEP_ROWS if name in summary]
        means = Table(f"Means over seeds, at step {int(run.step[-1])}", [axis, *sizes], rows)
        tables, limit = [means], mup_limit(run)
        lost_seeds = {who: summary[name] for name, who in SUBJECTS.items() if name in summary}
        if any(counts.any() for counts in lost_seeds.values()):
            rows = [[who, *map(str, counts)] for who, counts in lost_seeds.items()]
            tables.append(
                Table("Seeds that diverged, which no mean includes", [axis, *sizes], rows)
            )
        return tables + ([] if limit is None else extrapolation_tables(limit))
    labels = [", ".join(map(value_words, setting.values())) for setting, _ in slices(run)]
    lost = run.diverged.sum("seed").values.reshape(-1, len(sizes))
    done = run.finished.sum("seed").values.reshape(-1, len(sizes))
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


def watch_tables(run: xr.Dataset) -> list[Table]:
    """Each number of a watch, at evenly spaced ones of its steps."""
    summary, title = summarize(run), "The watched steps"
    if len(summary) > WATCH_ROWS:
        title = f"{WATCH_ROWS} of the {len(summary)} watched steps; summary.csv has all"
        summary = summary.iloc[np.linspace(0, len(summary) - 1, WATCH_ROWS).round().astype(int)]
    rows = [[str(step), *map(number, row)] for step, *row in summary.itertuples(index=False)]
    return [Table(title, list(summary.columns), rows)]


def _grid_cell(value: float, diverged: int, finished: int) -> str:
    return "diverged" if diverged == finished > 0 else starred(number(value), diverged)


def fitted(claim: Claim) -> str:
    """A claim's exponent with its interval, such as `-0.51 [-0.55, -0.47]`."""
    interval = " [{:z.2f}, {:z.2f}]".format(*claim.interval) if claim.interval else ""
    return number(claim.exponent, "z.2f") + interval


def allowed(claim: Claim) -> str:
    """The exponents that bear a claim out, such as `-0.65 to -0.35`."""
    low = claim.expected - claim.tolerance
    high = (claim.expected if claim.slowest is None else claim.slowest) + claim.tolerance
    return f"≤ {high:z.2f}" if claim.kind == "bound" else f"{low:z.2f} to {high:z.2f}"


def _slices_table(verdict: Verdict) -> Table:
    """Each setting of a grid, with its verdict, kernel drift and gap to the linear twin."""
    rows = []
    for part in verdict.slices:
        slope = next((fitted(c) for c in part.claims if c.name == "kernel_drift"), "-")
        sizes = ["-"] * 3
        if end := part.largest:
            is_near = "yes" if end.near_twin else "no"
            sizes = [number(end.kernel_drift), number(end.linear_gap), is_near]
        rows.append([", ".join(map(value_words, part.at.values())), part.verdict, slope, *sizes])
    dims = ", ".join(verdict.slices[0].at)
    header = [dims, "verdict", "drift's exponent", "drift", "gap", "near twin"]
    return Table(
        "Each setting; the last three columns are means over seeds at the largest size",
        header,
        rows,
    )


def _sizes_table(verdict: Verdict) -> Table:
    """What one network is judged by; or for several settings, each one's verdict and sizes."""
    if not verdict.slices:
        header = ["variable", "largest", "at step", "tolerated", "exceeded at step"]
        rows = [
            [
                s.name,
                number(s.largest),
                str(s.step),
                number(s.tolerance),
                number(s.exceeded_at, "d"),
            ]
            for s in verdict.sizes
        ]
        return Table("How large the changes get", header, rows)
    first, rows = max(verdict.slices, key=lambda part: len(part.sizes)), []
    for part in verdict.slices:
        setting, sizes = ", ".join(map(value_words, part.at.values())), part.sizes
        largest = [number(size.largest) for size in sizes] or ["-"] * len(first.sizes)
        if part.verdict == "inconclusive":
            largest = [text if text != "0" else "-" for text in largest]
        rows.append([setting, part.verdict, number(part.not_lazy_from, "d"), *largest])
    header = [", ".join(first.at), "verdict", "not lazy from", *(size.name for size in first.sizes)]
    return Table("Each setting, with its largest changes at any step", header, rows)


def verdict_table(verdicts: dict[str, Verdict]) -> Table:
    """The claims of one or more sweeps of the same shape, side by side; or a grid's settings."""
    verdict = next(iter(verdicts.values()))
    if any(part.sizes for part in (verdict, *verdict.slices)):
        return _sizes_table(verdict)
    if verdict.slices:
        return _slices_table(verdict)
    header, rows = ["claim", "expected", "tolerated"], []
    for title in verdicts:
        header += [f"{title} [95%]", "status"]
    for claims in zip(*(verdict.claims for verdict in verdicts.values()), strict=True):
        first = claims[0]
        label = first.name if first.layer is None else f"{first.name} {first.layer}"
        row = [label, f"{'≤ ' if first.kind == 'bound' else ''}{first.expected:g}", allowed(first)]
        rows.append(row + [text for claim in claims for text in (fitted(claim), claim.status)])
    return Table("Exponents of lazy training", header, rows)
