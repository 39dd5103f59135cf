"""One self-contained HTML page for a run."""

import base64
import io
import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr
from matplotlib.figure import Figure

from ntklab.claims.examples import examples_needed
from ntklab.claims.verdict import verify
from ntklab.claims.width import width_needed
from ntklab.data.readers import keys_of
from ntklab.experiments import grid
from ntklab.experiments.command import flag_of
from ntklab.experiments.config import flatten
from ntklab.experiments.findings import findings
from ntklab.experiments.paths import with_base_names
from ntklab.experiments.summary import config_of, settings_of, slices
from ntklab.plots.claims import claim_plot
from ntklab.plots.save import OPTIONS, plots_of
from ntklab.plots.style import Style, styled
from ntklab.plots.words import title_of, what_was_trained
from ntklab.report import tables
from ntklab.runs.files import UNREADABLE, write_atomically
from ntklab.runs.folder import RunFolder
from ntklab.runs.written import write_result
from ntklab.variables import VARIABLES

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ntklab.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def _embedded(figure: Figure, pixels: int) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=pixels / figure.get_figwidth(), **OPTIONS[".png"])
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _public(run: xr.Dataset, text: str) -> str:
    """A report is sent to others, so it gives each file by its base name alone."""
    return with_base_names(text, json.loads(run.attrs["config"]))


def _keys(run: xr.Dataset) -> dict[str, str]:
    """The keys of the config that play a part in this run."""
    config, keys = settings_of(run), flatten(config_of(run))
    idle = {key.removeprefix("grid.") for key in keys if key.startswith("grid.")}
    idle |= {
        key
        for key in keys
        if key.startswith("data.") and key[5:] not in keys_of(config.data.source)
    }
    idle |= {"training.drop_factor"} if config.training.schedule != "steps" else set()
    idle |= {"training.decay_toward"} if not config.training.decay else set()
    return {
        k: _public(run, json.dumps(v, ensure_ascii=False))
        for k, v in keys.items()
        if k not in idle and v not in (None, [], {})
    }


def _commands(run: xr.Dataset, tolerance: float | None) -> list[str]:
    """Those that make the run, and then this page."""
    words = shlex.split(run.attrs["command"])
    out = words.pop().removeprefix("--out=")
    out = Path(run.encoding.get("source", "run/")).parent.name if out == "." else Path(out).name
    words = [_public(run, word) for word in words[: -1 if words[-1] == "--out" else None]]
    command = shlex.join([*words, *flag_of("out", out or "run")])
    if run.attrs["kind"] == "curve":
        return [command + (f" --target-error {tolerance}" if tolerance else "")]
    judge = ["ntklab", "verify", f"./{out}" if out.startswith("-") else out]
    return [command, shlex.join(judge + (["--tolerance", str(tolerance)] if tolerance else []))]


def render(run: xr.Dataset, tolerance: float | None = None, style: Style = None) -> str:
    """The page, with its pictures inside it."""
    verdict = None if run.attrs["kind"] == "curve" else verify(run)
    page: dict[str, Any] = {"verdict": verdict, "answer": None}
    with styled(style):
        page["plots"] = {name: _embedded(draw(run), 1300) for name, draw in plots_of(run).items()}
        page["claims"] = [
            (
                claim,
                tables.fitted(claim),
                tables.allowed(claim),
                _embedded(claim_plot(run, claim), 560),
            )
            for claim in (verdict.claims if verdict else ())
        ]
    if verdict:
        page["judged"] = (
            tables.slices_table(verdict)
            if verdict.slices
            else tables.claims_table({"fitted": verdict})
        )
        page["slices"] = [(grid.words(part.at), part) for part in verdict.slices]
    if tolerance is not None:
        page["answer"] = (width_needed if verdict else examples_needed)(run, tolerance)
    return TEMPLATES.get_template("page.html").render(
        **page,
        **{key: run.attrs[key] for key in ("kind", "data_hash", "missing")},
        **{key: json.loads(run.attrs[key]) for key in ("environments", "devices")},
        data=_public(run, run.attrs["data"]),
        left_out=[_public(run, note) for note in json.loads(run.attrs["left_out"])],
        name=title_of(run),
        trained=what_was_trained(run),
        learns_features=any(
            settings_of(part).model.scaling.learns_features for _, part in slices(run)
        ),
        terms={name: VARIABLES[name].meaning for name in tables.SWEEP_ROWS if name in run}
        if verdict
        else {},
        notes=[_public(run, note) for note in json.loads(run.attrs["notes"]) + findings(run)],
        results=tables.results_tables(run),
        commands=_commands(run, tolerance),
        config=_keys(run),
    )


def write_report(
    path: str | os.PathLike[str], tolerance: float | None = None, *, style: Style = None
) -> Path:
    """Write report.html into a run's folder, and return its path.

    With a `tolerance`, the page also gives the width at which a sweep's gap to the limit falls to
    it, or the number of examples at which a learning curve's error does. The folder remembers the
    last one.
    """
    folder = RunFolder(path)
    return report_on(folder.assemble()[0], folder, tolerance, style)


def report_on(run: xr.Dataset, folder: RunFolder, tolerance: float | None, style: Style) -> Path:
    """`write_report`, for a run that is already open."""
    remembered = folder.path / "report.json"
    if tolerance is None:
        with suppress(*UNREADABLE):
            tolerance = json.loads(remembered.read_text())["tolerance"]
    html = render(run, tolerance, style)
    write_result(folder.report_path, lambda file: file.write_text(html, encoding="utf-8"))
    if tolerance is not None:
        write_atomically(
            remembered, lambda file: file.write_text(json.dumps({"tolerance": float(tolerance)}))
        )
    return folder.report_path
