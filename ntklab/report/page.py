"""One self-contained HTML page for a run."""

import base64
import io
import json
import os
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr
from matplotlib.figure import Figure

from ntklab.claims.verdict import verify
from ntklab.claims.width import width_needed
from ntklab.experiments.config import flatten
from ntklab.experiments.curve_theory import examples_needed
from ntklab.experiments.summary import config_of, findings
from ntklab.plots import style
from ntklab.plots.claims import claim_plot
from ntklab.plots.save import plots_of
from ntklab.report import tables
from ntklab.runs.files import write_atomically
from ntklab.runs.folder import RunFolder

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ntklab.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=80)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render(run: xr.Dataset, tolerance: float | None = None) -> str:
    """The page, with its pictures inside it."""
    page: dict[str, Any] = {"verdict": None, "answer": None}
    with style.styled():
        page["plots"] = {name: _embedded(draw(run)) for name, draw in plots_of(run).items()}
        if run.attrs["kind"] != "curve":
            verdict = page["verdict"] = verify(run)
            page["claims_table"] = tables.claims_table({"fitted": verdict})
            page["claims"] = [
                (claim, tables.fitted(claim), _embedded(claim_plot(run, claim)))
                for claim in verdict.claims
            ]
    if tolerance is not None:
        page["answer"] = (width_needed if page["verdict"] else examples_needed)(run, tolerance)
    config = flatten(config_of(run))
    return TEMPLATES.get_template("page.html").render(
        **page,
        **{
            key: run.attrs[key]
            for key in ("name", "kind", "command", "data", "data_hash", "missing")
        },
        notes=json.loads(run.attrs["notes"]) + findings(run),
        results=tables.results_table(run),
        config={k: json.dumps(v, ensure_ascii=False) for k, v in config.items() if v is not None},
        environments=json.loads(run.attrs["environments"]),
    )


def write_report(path: str | os.PathLike[str], tolerance: float | None = None) -> Path:
    """Write report.html into a run's folder, and return its path.

    With a `tolerance`, the page also gives the width at which a sweep's gap to the limit falls to
    it, or the number of examples at which a learning curve's error does.
    """
    folder = RunFolder(path)
    html = render(folder.assemble()[0], tolerance)
    write_atomically(folder.report_path, lambda file: file.write_text(html, encoding="utf-8"))
    return folder.report_path
