"""The kinds of run, and which code serves each. To add a kind, add a row to KINDS."""

from pkgutil import resolve_name
from typing import Any, NamedTuple

from ntklab._util.checks import Refusal
from ntklab.config.runs import CurveConfig, RunConfig, SweepConfig


class RunKind(NamedTuple):
    """One kind of run.

    Its parts are named as "package.module:object", since they lie in packages above this one. A
    kind that lacks a part has None there.

    Attributes:
        noun: What a message calls it.
        config: The class of its config. A watch has none, since the user's own loop makes it.
        study: The `Study` that lists its cells and computes them.
        summary: A function from its dataset to the rows of summary.csv.
        notes: A function from its dataset to the notes on its results.
        plots: A function from its dataset to the functions that draw it, by their files' names.
        comparison: A function that draws several runs of this kind on one plot.
        tables: A function from its dataset to the tables that are printed.
        verdict: A function from its dataset and any tolerance to its `Verdict`.
        answer: A function from its dataset and a tolerance to the size that reaches the tolerance.
        is_judged_by_sizes: Whether it holds single networks, which have no width.
    """

    noun: str
    config: type[RunConfig] | None
    study: str | None = None
    summary: str | None = None
    notes: str | None = None
    plots: str | None = None
    comparison: str | None = None
    tables: str | None = None
    verdict: str | None = None
    answer: str | None = None
    is_judged_by_sizes: bool = False

    def config_from(self, record: dict[str, Any]) -> Any:
        """The config that a run of this kind has stored as this `record`."""
        if self.config is None:
            raise Refusal(f"this run is a {self.noun}, which has no config")
        return self.config().with_values(record)

    def load(self, part: str) -> Any:
        """Import one of this kind's parts, such as "plots"."""
        if (reference := getattr(self, part)) is None:
            raise Refusal(f"this run is a {self.noun}, which has no {part}")
        return resolve_name(reference)


KINDS = {
    "sweep": RunKind(
        "sweep",
        SweepConfig,
        study="ntklab.studies.sweep:Sweep",
        summary="ntklab.analysis.summary:summarize_sweep",
        notes="ntklab.analysis.sweep_notes:sweep_notes",
        plots="ntklab.plots.grid:sweep_plots",
        comparison="ntklab.plots.comparison:compare_sweeps",
        tables="ntklab.report.tables:sweep_tables",
        verdict="ntklab.analysis.claims.exponents:judge_by_exponents",
        answer="ntklab.analysis.claims.width:width_needed",
    ),
    "curve": RunKind(
        "learning curve",
        CurveConfig,
        study="ntklab.studies.curve:Curve",
        summary="ntklab.analysis.summary:summarize_curve",
        notes="ntklab.analysis.curve_notes:curve_notes",
        plots="ntklab.plots.curve:curve_plots",
        comparison="ntklab.plots.comparison:compare_curves",
        tables="ntklab.report.tables:curve_tables",
        answer="ntklab.prediction.sample_size:examples_needed",
    ),
    "fine-tuning": RunKind(
        "fine-tuning",
        SweepConfig,
        summary="ntklab.analysis.summary:summarize_sweep",
        notes="ntklab.analysis.sweep_notes:sweep_notes",
        plots="ntklab.plots.networks:network_plots",
        comparison="ntklab.plots.networks:compare_networks",
        tables="ntklab.report.tables:sweep_tables",
        verdict="ntklab.analysis.claims.sizes:judge_by_sizes",
        is_judged_by_sizes=True,
    ),
    "watch": RunKind(
        "watch",
        None,
        summary="ntklab.analysis.networks:summarize_watch",
        plots="ntklab.plots.networks:network_plots",
        comparison="ntklab.plots.networks:compare_networks",
        tables="ntklab.report.tables:watch_tables",
        verdict="ntklab.analysis.claims.sizes:judge_by_sizes",
        is_judged_by_sizes=True,
    ),
    "prediction": RunKind(
        "prediction", SweepConfig, tables="ntklab.report.forecast_tables:forecast_tables"
    ),
    "extrapolation": RunKind(
        "extrapolation", SweepConfig, tables="ntklab.report.tables:extrapolation_tables"
    ),
}


def kind_name(run: Any) -> str:
    """The row of KINDS for a run, given its dataset or its manifest.

    What a run stores as its kind may begin with its axis, as "width sweep" and "scale sweep" do.
    """
    if "kind" not in (entries := getattr(run, "attrs", run)):
        raise Refusal(
            "this dataset is no run; pass what sweep or open_run returns, or a watch's history"
        )
    return entries["kind"].split()[-1]


def kind_of(run: Any) -> RunKind:
    """The kind of a run, given its dataset or its manifest."""
    return KINDS[kind_name(run)]


def is_fine_tuning(run: Any) -> bool:
    """Whether a run's dataset is of a pretrained model: a fine-tuning, or the prediction of one."""
    return str(run.attrs["kind"]).startswith("fine-tuning")
