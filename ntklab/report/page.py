"""One self-contained HTML page for a run.

The *verdict* says whether the training was lazy. A sweep over widths or scales is judged by
*claims*, each a fitted exponent against the one that theory expects. A fine-tuning, or a *watch* of
the user's own training loop, has no width: it `is_judged_by_sizes`, that is by how large its
changes get. A *slice* is the part of a run at one setting of its grid of config values.
"""

import base64
import io
import json
import os
import shlex
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr
from matplotlib.figure import Figure

from ntklab._util.notes import setting_words
from ntklab._util.references import FROM_PYTHON
from ntklab.analysis.claims.verify import verify
from ntklab.analysis.datasets import config_of, slices
from ntklab.config.command import flag_of
from ntklab.config.kinds import kind_of
from ntklab.config.paths import code_in, with_base_names
from ntklab.config.toml import flatten
from ntklab.data.readers import ARRAYS, TASK, keys_of
from ntklab.plots.layout import texts_in
from ntklab.plots.save import SAVE_OPTIONS, plots_of
from ntklab.plots.style import Style, styled
from ntklab.plots.sweep import claim_plot
from ntklab.plots.words import title_of, what_was_trained
from ntklab.report import tables
from ntklab.report.by_kind import answer_to, notes_on, tables_of
from ntklab.report.terms import Glossary
from ntklab.store.files import UNREADABLE
from ntklab.store.folder import RunFolder
from ntklab.store.outputs import NewOutputs, replacing

PLOT_PIXELS, CLAIM_PIXELS = 1300, 560  # the widths of a plot, and of a claim's small picture
TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ntklab.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)


def _embedded(figure: Figure, pixels: int) -> str:
    """The figure as a data URL, so many `pixels` wide."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=pixels / figure.get_figwidth(), **SAVE_OPTIONS[".png"])
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _without_folders(run: xr.Dataset, text: str) -> str:
    """`text` with each of the run's files by its base name alone, since others read a report."""
    return with_base_names(text, json.loads(run.attrs["config"]))


def _keys(run: xr.Dataset) -> dict[str, str]:
    """The keys of the config that play a part in this run."""
    config = config_of(run)
    keys, used = flatten(config.record()), [f"data.{key}" for key in keys_of(config.data.source)]
    # Idle are the keys that the grid overrides, and those that this data or training ignores.
    idle = {*config.grid, *(key for key in keys if key.startswith("data.") and key not in used)}
    idle |= {"training.drop_factor"} if config.training.schedule != "steps" else set()
    idle |= {"training.decay_toward"} if not config.training.decay else set()
    idle |= {"widths", "training.center"} if kind_of(run).is_judged_by_sizes else set()
    shown = [key for key in keys if key not in idle and keys[key] not in (None, [], {})]
    return {key: _without_folders(run, json.dumps(keys[key], ensure_ascii=False)) for key in shown}


def _commands(run: xr.Dataset, tolerance: float | None) -> list[str]:
    """The commands that make the run in a folder of the same name, and then this page."""
    words = shlex.split(run.attrs["command"])  # it ends in `--out FOLDER` or `--out=FOLDER`
    out = words.pop().removeprefix("--out=")
    # The folder "." stands for the one that holds the run's file, whose path is `source`.
    out = Path(run.encoding.get("source", "run/")).parent.name if out == "." else Path(out).name
    if words[-1] == "--out":
        words.pop()
    words = [_without_folders(run, word) for word in words]
    command = shlex.join([*words, *flag_of("out", out or "run")])
    if not kind_of(run).has_verdict:
        return [command + (f" --target-error {tolerance}" if tolerance else "")]
    verify_words = ["ntklab", "verify", f"./{out}" if out.startswith("-") else out]
    verify_words += ["--tolerance", str(tolerance)] if tolerance else []
    return [command, shlex.join(verify_words)]


def _given_from_python(run: xr.Dataset) -> list[str]:
    """The keys whose values were Python objects, which no command line can name."""
    config = config_of(run)
    keys = [key for key, value in code_in(config.record()) if FROM_PYTHON in str(value)]
    return ["data"] * (config.data.source in (ARRAYS, TASK)) + list(dict.fromkeys(keys))


def _how_it_was_made(run: xr.Dataset, tolerance: float | None) -> dict[str, Any]:
    """The parts of the page that come from the run's config; or from what a watch has instead."""
    if kind_of(run).config is None:
        stored = json.loads(run.attrs["config"]).items()
        keys = {key: json.dumps(value, ensure_ascii=False) for key, value in stored if value}
        return {"config": keys, "commands": [], "from_python": [], "learns_features": False}
    is_mup = any(config_of(part).model.scaling.learns_features for _, part in slices(run))
    from_python = _given_from_python(run)
    return {
        "config": _keys(run),
        "commands": [] if from_python else _commands(run, tolerance),
        "from_python": from_python,
        "learns_features": is_mup,
    }


def render(run: xr.Dataset, tolerance: float | None = None, style: Style = None) -> str:
    """The report's HTML, with its pictures embedded. `tolerance` is as in `write_report`.

    The keys of `page`, and the keywords at the end, are the variables of the template page.html.
    """
    kind, plots = kind_of(run), plots_of(run)
    verdict = (
        verify(run, tolerance if kind.is_judged_by_sizes else None) if kind.has_verdict else None
    )
    page: dict[str, Any] = {key: run.attrs[key] for key in ("kind", "data_hash", "missing")}
    page |= {key: json.loads(run.attrs[key]) for key in ("environments", "devices")}
    if "laziness" in plots:
        plots["laziness"] = partial(plots["laziness"], tolerance=tolerance)  # type: ignore[call-arg]
    with styled(style):
        page["plots"], page["plot_words"] = {}, {}
        for name, draw in plots.items():
            page["plots"][name] = _embedded(figure := draw(run), PLOT_PIXELS)
            page["plot_words"][name] = " ".join(text.get_text() for text in texts_in(figure))
        page["claims"] = []
        for claim in verdict.claims if verdict else ():
            exponent, tolerated_range = tables.fitted(claim), tables.allowed(claim)
            picture = _embedded(claim_plot(run, claim), CLAIM_PIXELS)
            page["claims"].append((claim, exponent, tolerated_range, picture))
    if verdict:
        page["judged"] = tables.verdict_table({"fitted": verdict})
        page["slices"] = [(setting_words(part.at), part) for part in verdict.slices]
    warnings, left_out = (json.loads(run.attrs[key]) for key in ("notes", "left_out"))
    notes = [*warnings, *notes_on(run), *left_out]
    results, said_by_verdict = tables_of(run), verdict.reasons if verdict else ()
    page |= _how_it_was_made(run, tolerance)
    has_trend = bool(verdict) and not kind.is_judged_by_sizes
    return TEMPLATES.get_template("page.html").render(
        **page,
        glossary=Glossary(run.attrs["kind"], has_trend, page["learns_features"]),
        noun=run.attrs["kind"] if verdict else kind.noun,
        verdict=verdict,
        by_sizes=kind.is_judged_by_sizes,
        answer=answer_to(run, tolerance),
        data=_without_folders(run, run.attrs["data"]),
        name=title_of(run),
        trained=what_was_trained(run),
        notes=[
            _without_folders(run, text) for text in map(str, notes) if text not in said_by_verdict
        ],
        results=results,
    )


def write_report(
    path: str | os.PathLike[str], tolerance: float | None = None, *, style: Style = None
) -> Path:
    """Write report.html into a run's folder, and return its path.

    With a `tolerance`, the page also gives the width at which a sweep's gap to the limit falls to
    it, or the number of examples at which a learning curve's error does. The folder remembers the
    last tolerance, which is used when none is given. For a watch or a fine-tuning it is the
    tolerance of `verify`, and is not remembered.
    """
    folder = RunFolder(path)
    run, _ = folder.assemble()
    with replacing(folder.path) as new:
        report_on(run, new, tolerance, style)
    return folder.report_path


def report_on(run: xr.Dataset, new: NewOutputs, tolerance: float | None, style: Style) -> None:
    """`write_report` for a run that is already open, as one of its folder's `new` outputs."""
    remembers = not kind_of(run).is_judged_by_sizes
    if tolerance is None and remembers:
        with suppress(*UNREADABLE):
            tolerance = json.loads((new.path.parent / "report.json").read_text())["tolerance"]
    (new.path / "report.html").write_text(render(run, tolerance, style), encoding="utf-8")
    if tolerance is not None and remembers:
        (new.path / "report.json").write_text(json.dumps({"tolerance": float(tolerance)}))
