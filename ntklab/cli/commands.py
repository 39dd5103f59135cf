"""What each command calls, and what it prints. Each imports only what it needs."""

import gc
import json
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import ntklab
from ntklab import checks
from ntklab.checks import Refusal
from ntklab.cli import flags
from ntklab.cli.finisher import Finisher, Step
from ntklab.cli.terminal import TerminalProgress, say, show, warn


def _look(command: flags.Look) -> dict[str, Any]:
    return {"style": command.style, "dpi": command.dpi}


def _list_cells(command: flags.Sweep | flags.Curve) -> None:
    from ntklab.experiments import curve, driver, grid, memory, sweep
    from ntklab.report.tables import Table

    build = sweep.Sweep if isinstance(command, flags.Sweep) else curve.Curve
    cells = driver.dry_run(build, command.settings, command.out, TerminalProgress())
    cells["memory"] = cells["memory"].map(memory.gigabytes)
    cells["stored"] = cells["stored"].map({True: "yes", False: "no"})
    rows = [list(map(grid.shown, row)) for row in cells.values.tolist()]
    show(Table(f"{len(cells)} cells", list(cells.columns), rows))


def _warm_up(command: flags.Sweep | flags.Curve) -> None:
    """Load what `_finish` will need."""
    from ntklab.plots.save import warm_up

    warm_up()
    for_curves = ["ntklab.report.page", "scipy.special"] * isinstance(command, flags.Curve)
    for name in "ntklab.report.tables", "ntklab.experiments.findings", "rich.table", *for_curves:
        import_module(name)


def _finish(command: flags.Sweep | flags.Curve, take: Callable[[Sequence[Step]], None]) -> None:
    """Write the files of a run whose cells are all stored, and print its results."""
    from ntklab.experiments.findings import findings
    from ntklab.plots.save import files_of
    from ntklab.report.tables import results_tables
    from ntklab.runs.folder import RunFolder

    out, target = str(command.out), getattr(command, "target_error", None)
    run, _ = (folder := RunFolder(out)).assemble()
    steps = files_of(run, folder.path, **_look(command))
    further = f". To judge them: ntklab verify {shlex.quote(out)}"
    if isinstance(command, flags.Curve):
        from ntklab.report.page import report_on

        steps.insert(1, partial(report_on, run, folder, target, command.style))
        further = f". The report is {folder.report_path}"
    take(steps)
    show(*results_tables(run))
    for finding in findings(run):
        say(f"Note: {finding}")
    if target is not None:
        from ntklab.claims.examples import examples_needed

        say(examples_needed(run, target).statement)
    say(f"Results and plots are in {out}{further}")


def sweep(command: flags.Sweep | flags.Curve) -> int:
    if command.dry_run:
        _list_cells(command)
        return 0
    if not command.out:
        raise Refusal("say where the run goes, with --out FOLDER")
    finisher = Finisher(partial(_warm_up, command), partial(_finish, command))
    gc.disable()  # searching all that JAX imports for cycles would take a tenth of a second
    from ntklab.studies import completed

    gc.freeze()
    gc.enable()
    with completed(command.settings, command.out, None, TerminalProgress(), _look(command)):
        finisher.run()
    return 0


def curve(command: flags.Curve) -> int:
    checks.optional(checks.positive)("target_error", command.target_error)
    return sweep(command)


def predict(command: flags.Predict) -> int:
    from ntklab.experiments.findings import theory_notes
    from ntklab.plots.save import save_figure
    from ntklab.report.tables import forecast_tables
    from ntklab.runs.written import refuse_users, write_listed

    folder = Path(command.out or "runs/predict").expanduser()
    table, path = folder / "prediction.csv", folder / "prediction.png"
    if not command.overwrite:
        refuse_users([table, path])
    with ntklab.plots.styled(**_look(command)):
        forecast = ntklab.predict(
            command.settings, command.target_error, progress=TerminalProgress("forecasts")
        )
        say(f"Data: {forecast.attrs['data']}")
        show(*forecast_tables(forecast))
        for note in theory_notes(forecast):
            say(f"Note: {note}")
        if "answer" in forecast.attrs:
            say(forecast.attrs["answer"])
        folder.mkdir(parents=True, exist_ok=True)
        write_listed(table, forecast.to_dataframe().to_csv)
        save_figure(ntklab.plots.prediction(forecast), path, write_listed)
    say(f"Nothing was trained. The plot is {path}, beside its numbers.")
    return 0


def verify(command: flags.Verify) -> int:
    from ntklab.report import tables

    tolerance = checks.optional(checks.positive)("tolerance", command.tolerance)
    folders = {"fitted": command.folder or Path()}
    if command.folder is None:
        folders = {name: command.out / name for name in ("ntk", "mup")}
        for name, folder in folders.items():
            config = ntklab.SweepConfig(model=ntklab.MLP(parameterization=name))
            ntklab.sweep(
                config, folder, progress=TerminalProgress(messages=sys.stderr), **_look(command)
            )
    verdicts = {name: ntklab.verify(folder) for name, folder in folders.items()}
    (main, *_), (verdict, *control) = folders.values(), verdicts.values()
    needed = None if tolerance is None else ntklab.width_needed(main, tolerance)
    if command.json:
        extras = {"control": control[0].to_dict()} if control else {}
        extras |= {"width_needed": asdict(needed)} if needed else {}
        say(json.dumps(verdict.to_dict() | extras, indent=2, allow_nan=False))
    else:
        show(tables.slices_table(verdict) if verdict.slices else tables.claims_table(verdicts))
        for name, judged in verdicts.items():
            say(f"Verdict{f' for {name}' if control else ''}: {judged.verdict}")
            say("\n".join(f"  {reason}" for reason in judged.reasons))
        if needed:
            say(needed.statement)
    for folder in folders.values():
        try:
            if verdict.slices:
                from ntklab.plots.save import draw_run
                from ntklab.runs.folder import RunFolder

                run = RunFolder(folder)
                (path,) = draw_run(
                    run.assemble()[0], run.path, only=["regime_map"], **_look(command)
                )
                say(f"Map: {path}", sys.stderr)
            say(
                f"Report: {ntklab.write_report(folder, tolerance, style=command.style)}", sys.stderr
            )
        except OSError as error:  # as in a read-only archive; the verdict stands
            warn(f"no report: {error}")
    return 0 if verdict.verdict == "lazy" else 1


def plot(command: flags.Plot) -> int:
    from ntklab.plots.save import save_figure

    if command.others:
        with ntklab.plots.styled(**_look(command)):
            figure = ntklab.plots.compare({str(f): f for f in (command.folder, *command.others)})
            paths = [
                save_figure(figure, command.folder.expanduser() / f"comparison.{command.format}")
            ]
    else:
        paths = ntklab.plot_run(command.folder, command.format, **_look(command))
    say("\n".join(map(str, paths)))
    return 0


def figures(command: flags.Figures) -> int:
    from ntklab.lecture.catalogue import FIGURES

    if command.list:
        for name, figure in FIGURES.items():
            say(f"{name:22} {figure.summary}")
        return 0
    ntklab.make_figures(
        command.names,
        command.out,
        quick=command.quick,
        formats=command.format,
        redraw=command.redraw,
        overwrite=command.overwrite,
        progress=TerminalProgress("figures"),
        widths=command.widths,
        seeds=command.seeds,
        **_look(command),
    )
    return 0


def check(command: flags.Check) -> int:
    from ntklab.experiments.machine_check import compare_with_cpu, speeds
    from ntklab.report.tables import Table
    from ntklab.runs.devices import find_devices

    device = find_devices(command.device)[0]
    if device.platform == "cpu":
        say("JAX finds no GPU or TPU here, so this only checks that the CPU repeats itself.")
    differences = compare_with_cpu(command.device)
    rows = [[name, f"{value:.2g}"] for name, value in differences.items()]
    show(Table("Differences, as a share of what rounding allows", ["variable", "share"], rows))
    timed = speeds(command.device)
    rows = [
        [s.work, f"{1e3 * s.seconds:.3g}", f"{s.rate / 1e9:,.0f}", f"{s.rate / timed[0].rate:.0%}"]
        for s in timed
    ]
    show(
        Table(
            f"Speed on the {device.device_kind}",
            ["work", "ms", "GFLOP/s", "of the product's rate"],
            rows,
        )
    )
    agree = all(value <= 1 for value in differences.values())
    say(f"The {device.device_kind} {'agrees' if agree else 'DISAGREES'} with the CPU.")
    return 0 if agree else 1
