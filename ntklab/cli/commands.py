"""The commands: what each calls, and what it prints. `cli.arguments` makes their flags.

Each imports what it needs only when it runs, so that --help loads neither JAX nor matplotlib.
"""

import json
import math
import shlex
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import ntklab
from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab._util.notes import value_words
from ntklab.cli.finisher import finisher
from ntklab.cli.flags import values_of
from ntklab.cli.terminal import TerminalProgress, say, show, show_warning
from ntklab.config import CurveConfig, Data, RunConfig, SweepConfig
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.kinds import KINDS, RunKind, kind_of


def _list_cells(config: RunConfig, out: str | None) -> None:
    from ntklab._util.machine import gigabytes
    from ntklab.report.tables import Table
    from ntklab.studies import driver

    cells = list(driver.dry_run(config, out, TerminalProgress()))
    rows = [
        [*map(value_words, cell.values()), gigabytes(peak), "yes" if is_stored else "no"]
        for cell, peak, is_stored in cells
    ]
    show(Table(f"{len(cells)} cells", [*cells[0][0], "memory", "stored"], rows))


def _warm_up(kind: RunKind) -> None:
    """Load what `_finish` will need."""
    import_module("ntklab.plots.save").warm_up()
    for part in "plots", "tables", "notes":
        kind.load(part)
    if not kind.verdict:
        import_module("ntklab.report.page")
        import_module("scipy.special")


def _finish(out: str, target_error: float | None, style: Any, dpi: Any, call_all: Any) -> None:
    """Write the files of a run whose cells are all stored, and print its results."""
    from ntklab.analysis.exports import finishing
    from ntklab.plots.save import writers_of
    from ntklab.store.folder import RunFolder

    run, _ = (folder := RunFolder(out)).assemble()
    kind, further = kind_of(run), f"To judge them: ntklab verify {shlex.quote(out)}"
    with finishing(folder.path) as new:
        writers = writers_of(run, new, style, dpi)
        if not kind.verdict:  # otherwise `ntklab verify` writes the report
            from ntklab.report.page import report_on

            writers.insert(0, partial(report_on, run, new, target_error, style))
            further = f"The report is {folder.report_path}"
        call_all(writers)
    show(*kind.load("tables")(run))
    for each in kind.load("notes")(run):
        say(f"Note: {each}")
    if target_error is not None:
        say(kind.load("answer")(run, target_error).statement)
    say(f"Results and plots are in {out}. {further}")


def _compute(
    config: RunConfig, out: str | None, dry_run: bool, target_error: Any, style: Any, dpi: Any
) -> int:
    """Carry out `sweep` or `curve`."""
    if dry_run:
        _list_cells(config, out)
        return 0
    if not out:
        raise Refusal("say where the run goes, with --out FOLDER")
    warm_up = partial(_warm_up, KINDS[config.command])
    with finisher(warm_up, partial(_finish, out, target_error, style, dpi)) as finish:
        from ntklab.studies.driver import completed

        if style is not None or dpi is not None:  # a bad one is refused now, before the training
            import_module("ntklab.plots.style").style_settings(style, dpi)
        with completed(config, out, None, TerminalProgress()):
            finish()
    return 0


def sweep(
    *,
    out: str | None = None,
    dry_run: bool = False,
    style: str | None = None,
    dpi: int | None = None,
    config: SweepConfig,
) -> int:
    """Train networks across widths, beside their linearization and the infinite-width NTK.

    Args:
        out: The run folder. A run there gives the defaults, and only new cells are computed.
        dry_run: List the cells and their memory, and compute nothing.
    """
    return _compute(config, out, dry_run, None, style, dpi)


def curve(
    *,
    out: str | None = None,
    dry_run: bool = False,
    target_error: float | None = None,
    style: str | None = None,
    dpi: int | None = None,
    config: CurveConfig,
) -> int:
    """Measure the generalization error against the spectral theory.

    Args:
        out: The run folder. A run there gives the defaults, and only new cells are computed.
        dry_run: List the cells and their memory, and compute nothing.
        target_error: Also say how many examples the theory needs to reach this error.
    """
    checks.optional(checks.positive)("target_error", target_error)
    return _compute(config, out, dry_run, target_error, style, dpi)


def _show_with_notes(numbers: Any) -> None:
    """Print the tables and the notes of a prediction or an extrapolation."""
    show(*kind_of(numbers).load("tables")(numbers))
    for text in json.loads(numbers.attrs["theory_notes"]):
        say(f"Note: {text}")


def predict(
    *,
    out: str = "runs/predict",
    target_error: float | None = None,
    samples: tuple[int, ...] = (),
    overwrite: bool = False,
    style: str | None = None,
    dpi: int | None = None,
    config: SweepConfig,
) -> int:
    """Predict a sweep's errors from the theory and from a few narrow networks.

    Args:
        out: Where the plot and its numbers go.
        target_error: Also say how many examples, how wide and how long this error takes.
        samples: Numbers of training examples to predict at, besides the config's own.
        overwrite: Replace a prediction.csv or prediction.png that is not ntklab's, or was edited.
    """
    from ntklab.plots.save import save_with_table
    from ntklab.store.ledger import refuse_users_files

    picture = Path(out, "prediction.png").expanduser()
    if not overwrite:
        refuse_users_files([picture.with_suffix(".csv"), picture])
    with ntklab.plots.styled(style, dpi):
        progress = TerminalProgress("forecasts")
        forecast = ntklab.predict(config, target_error, samples=samples, progress=progress)
        _show_with_notes(forecast)
        for name in (name for name in ("best_setting", "answer") if name in forecast.attrs):
            say(forecast.attrs[name])
        table = forecast.to_dataframe().reset_index()
        save_with_table(ntklab.plots.prediction(forecast), table, picture, overwrite)
    say(f"The plot is {picture}, beside its numbers.")
    return 0


def extrapolate(
    folder: str, *, widths: tuple[float, ...] = (), style: str | None = None, dpi: int | None = None
) -> int:
    """Give a stored sweep's errors at wider widths, and at infinity.

    Args:
        folder: A stored sweep over widths. The plot and its numbers go there.
        widths: The widths to give, of which one may be inf. Omitted: four times the sweep's widest,
            and inf.
    """
    from ntklab.plots.save import save_with_table

    run, path = ntklab.open_run(folder), Path(folder, "extrapolation.png").expanduser()
    with ntklab.plots.styled(style, dpi):
        _show_with_notes(wide := ntklab.extrapolate(run, widths or None))
        table = wide.to_dataframe().reset_index()
        save_with_table(ntklab.plots.extrapolation(run, widths=widths or None), table, path)
    say(f"The plot is {path}, beside its numbers.")
    return 0


def coordinates(
    *,
    out: str = "runs/coordinates",
    overwrite: bool = False,
    style: str | None = None,
    dpi: int | None = None,
    config: SweepConfig,
) -> int:
    """Make the coordinate check: does your model follow muP, and if not, which layer breaks?

    Args:
        out: Where the plot and its numbers go.
        overwrite: Replace a coordinate_check.csv or .png that is not ntklab's, or was edited.
    """
    from ntklab.plots.save import save_with_table
    from ntklab.report.tables import Table
    from ntklab.store.ledger import refuse_users_files
    from ntklab.studies.coordinates import check_config

    picture = Path(out, "coordinate_check.png").expanduser()
    if (picture.parent / "run.json").exists():
        raise Refusal(f"{out} holds a run, whose plot would be replaced; choose another --out")
    if not overwrite:
        refuse_users_files([picture, picture.with_suffix(".csv")])
    with ntklab.plots.styled(style, dpi):
        table = (check := check_config(config)).table()
        rows = [
            [layer, *("–" if math.isnan(p) else f"{p:z.2f}" for p in exponents)]
            for layer, *exponents in table.values
        ]
        show(Table("Exponents of the width", ["layer", "initial size", "change"], rows))
        say(check.statement)
        save_with_table(ntklab.plots.coordinate_check(check), table, picture, overwrite)
    say(f"The plot is {picture}, beside its numbers.")
    return 0 if check.holds else 1


def kernel(
    file: str,
    *,
    out: str = "runs/kernel",
    stimulus: str | None = None,
    neurons: tuple[str, ...] = (),
    readout: str = "means",
    target_error: float | None = None,
    samples: tuple[int, ...] = (),
    ridge: float = 0.0,
    target: bool = True,
    overwrite: bool = False,
    format: str = "png",
    style: str | None = None,
    dpi: int | None = None,
    data: Data,
) -> int:
    """Find what a population of neurons, or any kernel, learns from how many examples.

    Args:
        file: A table of responses, with a row for each trial. Or an NPZ, NPY or MAT file with such
            responses x, or x of shape (repeats, stimuli, neurons), or a matrix gram; and any y.
        out: Where the plots and their numbers go.
        stimulus: The column or the array that names each row's stimulus; or the word row, if each
            row is a stimulus of its own.
        neurons: The columns that are neurons, with * as a wildcard; or the array of the responses.
            Omitted: all, if their names differ only in their digits.
        readout: With repeats, what the readout sees of each stimulus: the means of its trials, or
            single trials.
        target_error: Also say how many examples reach this error.
        samples: The numbers of examples in the learning curve. Omitted: a ladder of them.
        ridge: The ridge of the regression, which is added to the kernel's diagonal.
        target: Look for a target in the file. Without one, there is only the spectrum.
        overwrite: Replace files in that folder that are not ntklab's, or were edited.
        format: The format of the plots: png, pdf or svg.
    """
    from ntklab.data.recordings.read import read_recording
    from ntklab.plots.save import FORMATS, save_figure
    from ntklab.report.kernel_tables import curve_table, spectrum_table
    from ntklab.store.csv_files import write_table
    from ntklab.store.ledger import refuse_users_files
    from ntklab.store.outputs import replacing
    from ntklab.studies.kernel import Questions, study_kernel

    folder, names = Path(out).expanduser(), ("spectrum", "learning_curve")
    suffixes = "csv", checks.choice("format", format, FORMATS)
    questions = Questions(readout, samples, ridge, data.noise_var, target_error)
    if (folder / "run.json").exists():
        raise Refusal(f"{folder} holds a run, whose plots would be replaced; choose another --out")
    if not overwrite:
        refuse_users_files(folder / f"{name}.{suffix}" for name in names for suffix in suffixes)
    with ntklab.plots.styled(style, dpi):
        recording = read_recording(replace(data, source=file, stimulus=stimulus), target, neurons)
        study = study_kernel(recording, questions, TerminalProgress("stages"))
        show(spectrum_table(modes := study.spectrum_table()))
        results = {"spectrum": (modes, ntklab.plots.spectrum(study.modes, signal=study.signal))}
        if study.signal:
            say(study.signal.statement)
        if study.curve:
            show(curve_table(curve := study.curve_table(), study.mean_square))
            results["learning_curve"] = curve, ntklab.plots.learning_curve(study.curve)
        for text in study.notes:
            say(f"Note: {text}")
        if study.needed:
            say(study.needed.statement)
        # An earlier file of another format would go on showing an earlier kernel.
        earlier = [f"{name}.{suffix}" for name in names for suffix in ("csv", *FORMATS)]
        with replacing(folder, earlier, overwrite) as new:
            for name, (table, figure) in results.items():
                write_table(table, new.path / f"{name}.csv")
                save_figure(figure, new.path / f"{name}.{format}")
    say(f"The plots and their numbers are in {folder}.")
    return 0


def _print_json(verdicts: dict[str, Any], needed: Any) -> None:
    """Print the first verdict, with any control and any width that is needed."""
    verdict, *controls = verdicts.values()
    extras = {"control": controls[0].to_dict()} if controls else {}
    extras |= {"width_needed": asdict(needed)} if needed else {}
    say(json.dumps(verdict.to_dict() | extras, indent=2, allow_nan=False))


def verify(
    folder: str | None = None,
    *,
    json: bool = False,
    tolerance: float | None = None,
    out: str = "runs/verify",
    style: str | None = None,
    dpi: int | None = None,
) -> int:
    """Judge whether a run's networks are lazy, and write its report.

    Args:
        folder: A stored sweep or watch. Omitted: run the default sweep and its muP control.
        json: Print the verdict as JSON.
        tolerance: Also give the width at which the gap to the limit falls to this. For a watch or
            a fine-tuning: the largest kernel drift and linearization error that count as lazy.
        out: Without a folder: where the two runs go.
    """
    from ntklab.plots.save import draw_run
    from ntklab.report.tables import verdict_table
    from ntklab.store.folder import RunFolder

    checks.optional(checks.positive)("tolerance", tolerance)
    folders = {"fitted": Path(folder)} if folder else {n: Path(out, n) for n in ("ntk", "mup")}
    for name in () if folder else folders:
        config = SweepConfig(model=MLP(parameterization=name))
        progress = TerminalProgress(messages=sys.stderr)
        ntklab.sweep(config, folders[name], progress=progress, style=style, dpi=dpi)
    main = next(iter(folders))
    by_sizes = kind_of(RunFolder(folders[main]).read_manifest()).is_judged_by_sizes
    of_verdict, of_width = (tolerance, None) if by_sizes else (None, tolerance)
    verdicts = {name: ntklab.verify(path, of_verdict) for name, path in folders.items()}
    needed = None if of_width is None else ntklab.width_needed(folders[main], of_width)
    if json:
        _print_json(verdicts, needed)
    else:
        show(verdict_table(verdicts))
        for name, verdict in verdicts.items():
            say(f"Verdict{'' if folder else f' for {name}'}: {verdict.verdict}")
            say("\n".join(f"  {reason}" for reason in verdict.reasons))
        if needed:
            say(needed.statement)
    for run in map(RunFolder, folders.values()):
        try:
            if verdicts[main].slices:
                for path in draw_run(
                    run.assemble()[0], run.path, "png", style, dpi, ["regime_map"]
                ):
                    say(f"Map: {path}", sys.stderr)
            say(f"Report: {ntklab.write_report(run.path, tolerance, style=style)}", sys.stderr)
        except OSError as error:  # as in a read-only archive; the verdict stands
            show_warning(f"no report: {error}")
    return 0 if verdicts[main].verdict == "lazy" else 1


def plot(
    folder: str,
    others: Sequence[str] = (),
    *,
    format: str = "png",
    style: str | None = None,
    dpi: int | None = None,
) -> int:
    """Draw a stored run's plots again, or several runs on one plot.

    Args:
        folder: A stored sweep, learning curve or watch.
        others: Runs to compare it with. That plot goes into the first folder.
        format: The format of the files: png, pdf or svg.
    """
    from ntklab.plots.save import FORMATS, save_figure
    from ntklab.store.outputs import replacing

    if not others:
        say("\n".join(map(str, ntklab.plot_run(folder, format, style=style, dpi=dpi))))
        return 0
    path = Path(folder, f"comparison.{checks.choice('format', format, FORMATS)}").expanduser()
    with ntklab.plots.styled(style, dpi):
        figure = ntklab.plots.compare({str(Path(run)): run for run in (folder, *others)})
        with replacing(path.parent) as new:
            save_figure(figure, new.path / path.name)
    say(str(path))
    return 0


def _list_figures(names: Sequence[str]) -> None:
    """Name the figures, each with its settings; and explain the settings of those in `names`."""
    from ntklab.lecture.catalogue import FIGURES, chosen_figures

    for name in chosen_figures(names):
        figure = FIGURES[name]
        say(f"{name:22} {figure.summary()}")
        if names:
            say("\n".join(f"  {value}\n      {meaning}" for value, meaning in figure.help()))
        elif figure.help():
            say(
                textwrap.indent(textwrap.fill("  ".join(v for v, _ in figure.help()), 76), 25 * " ")
            )


def _settings(words: Sequence[str]) -> dict[str, Any]:
    """The settings that these KEY=VALUE words give."""
    settings = {}
    for word in words:
        key, _, text = word.partition("=")
        if not text or (key := key.strip().replace("-", "_")) in settings:
            raise Refusal(f"--set takes each key once, as KEY=VALUE or KEY=A,B,...; check {word!r}")
        values = values_of(text)
        settings[key] = values[0] if len(values) == 1 else values
    return settings


def figures(
    names: Sequence[str] = (),
    *,
    set: list[str] | None = None,
    out: str = "figures",
    quick: bool = False,
    format: tuple[str, ...] = ("png",),
    redraw: bool = False,
    overwrite: bool = False,
    list: bool = False,
    widths: tuple[int, ...] | None = None,
    seeds: int | None = None,
    style: str | None = None,
    dpi: int | None = None,
) -> int:
    """Make the figures of the lecture.

    Args:
        names: Which figures. Omitted: all of them.
        set: KEY=VALUE or KEY=A,B,... changes a setting of those figures; it can be repeated.
        out: Where the pictures and their numbers go.
        quick: Make rough versions.
        format: The formats of the pictures: any of png, pdf and svg.
        redraw: Compute nothing. Draw from the CSV files that are there, or else from the standard
            numbers that come with ntklab.
        overwrite: Replace files that are not ntklab's or were edited, and full figures with rough
            ones.
        list: Name the figures and their settings. With names, explain those figures' settings.
        widths: Use these in place of a figure's own, if it trains networks.
        seeds: Use so many in place of a figure's own number of seeds, trials or draws.
    """
    if list:
        _list_figures(names)
        return 0
    files: dict[str, Any] = {"formats": format, "overwrite": overwrite, "style": style, "dpi": dpi}
    sizes: dict[str, Any] = {"quick": quick, "widths": widths, "seeds": seeds}
    progress, settings = TerminalProgress("figures"), _settings(set or ())
    ntklab.make_figures(
        names, out, redraw=redraw, progress=progress, settings=settings, **files, **sizes
    )
    return 0


def check(*, device: str = "auto") -> int:
    """Check that this machine's accelerator agrees with its CPU, and time it.

    Args:
        device: auto, gpu or tpu. With the last two, it is an error if there is none.
    """
    from ntklab.execution.devices import find_devices
    from ntklab.report.tables import Table
    from ntklab.studies.machine_check import compare_with_cpu, speeds

    chosen = find_devices(checks.choice("device", device, ("auto", "gpu", "tpu")))[0]
    find_devices("cpu")  # refuse at once if there is none to compare with
    if chosen.platform == "cpu":
        say("JAX finds no GPU or TPU here, so this only checks that the CPU repeats itself.")
    differences = compare_with_cpu(device)
    rows = [[name, f"{value:.2g}"] for name, value in differences.items()]
    show(Table("Differences, as a share of what rounding allows", ["variable", "share"], rows))
    timed, header = speeds(device), ["work", "ms", "GFLOP/s", "of the product's rate"]
    rows = [
        [s.work, f"{1e3 * s.seconds:.3g}", f"{s.rate / 1e9:,.0f}", f"{s.rate / timed[0].rate:.0%}"]
        for s in timed
    ]
    show(Table(f"Speed on the {chosen.device_kind}", header, rows))
    agree = all(value <= 1 for value in differences.values())
    say(f"The {chosen.device_kind} {'agrees' if agree else 'DISAGREES'} with the CPU.")
    return 0 if agree else 1


_FUNCTIONS: tuple[Any, ...] = (
    sweep,
    verify,
    curve,
    predict,
    extrapolate,
    coordinates,
    kernel,
    figures,
    plot,
    check,
)
COMMANDS = {function.__name__: function for function in _FUNCTIONS}
