"""The kinds of result that ntklab has, and what each is like.

Which function summarizes, draws or prints a kind is in a table beside those functions:
in `analysis.summary`, `plots.save`, `plots.comparison` and `report.by_kind`.

A sweep trains networks across widths or output scales, and a curve across numbers of examples. A
fine-tuning is a sweep of a pretrained model. A watch takes its measurements in the user's own
training loop. A prediction forecasts a sweep, and an extrapolation extends one to greater widths. A
result is given as its xarray dataset, or as its manifest, the contents of run.json.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ntklab._util.checks import Refusal
from ntklab.config.manifest import kind_name
from ntklab.config.runs import CurveConfig, RunConfig, SweepConfig

Part = TypeVar("Part")


class RunKind(NamedTuple):
    """One kind of result.

    Attributes:
        noun: What a message calls it.
        config: The class of its config. A watch has none, since the user's own loop makes it.
        has_verdict: Whether `verify` judges if its training is lazy.
        is_judged_by_sizes: Whether `verify` goes by how large the changes are, and not by their
            trend with the width. Such a run holds single networks, which have no width.
    """

    noun: str
    config: type[RunConfig] | None
    has_verdict: bool = False
    is_judged_by_sizes: bool = False

    def config_from(self, record: dict[str, Any]) -> Any:
        """The config that a run of this kind has stored as this `record`."""
        if self.config is None:
            raise Refusal(f"this run is a {self.noun}, which has no config")
        return self.config().with_values(record)


KINDS = {
    "sweep": RunKind("sweep", SweepConfig, has_verdict=True),
    "curve": RunKind("learning curve", CurveConfig),
    "fine-tuning": RunKind("fine-tuning", SweepConfig, has_verdict=True, is_judged_by_sizes=True),
    "watch": RunKind("watch", None, has_verdict=True, is_judged_by_sizes=True),
    "prediction": RunKind("prediction", SweepConfig),
    "extrapolation": RunKind("extrapolation", SweepConfig),
}


def kind_of(run: Any) -> RunKind:
    """The kind of a run, given its dataset or its manifest."""
    return KINDS[kind_name(run)]


def for_kind_of(run: Any, table: Mapping[str, Part], what: str) -> Part:
    """The entry of a `table` for this run's kind. If it has none, the run has no `what`."""
    if kind_name(run) not in table:
        raise Refusal(f"this run is a {kind_of(run).noun}, which has no {what}")
    return table[kind_name(run)]


def is_fine_tuning(run: Any) -> bool:
    """Whether a run's dataset is of a pretrained model: a fine-tuning, or the prediction of one."""
    return str(run.attrs["kind"]).startswith("fine-tuning")
