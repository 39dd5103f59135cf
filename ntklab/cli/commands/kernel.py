"""`ntklab kernel`: a kernel's spectrum and, for a target, its regression's learning curve.

The kernel is a given Gram matrix, or is made from neurons' recorded responses to stimuli. A trial
is one showing of a stimulus, and repeats are several trials of the same one.
"""

from dataclasses import replace
from pathlib import Path

import ntklab
from ntklab._util import checks
from ntklab._util.checks import Refusal
from ntklab.cli.terminal import TerminalProgress, say, show
from ntklab.config import Data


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
    from ntklab.analysis.exports import PLOT_FORMATS
    from ntklab.data.recordings.read import read_recording
    from ntklab.plots.save import save_figure
    from ntklab.report.kernel_tables import curve_table, spectrum_table
    from ntklab.store.csv_files import write_table
    from ntklab.store.ledger import is_ours, refuse_users_files
    from ntklab.store.outputs import replacing
    from ntklab.studies.kernel import Questions, study_kernel

    folder, names = Path(out).expanduser(), ("spectrum", "learning_curve")
    suffixes = "csv", checks.choice("format", format, PLOT_FORMATS)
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
        earlier = [f"{name}.{suffix}" for name in names for suffix in ("csv", *PLOT_FORMATS)]
        with replacing(folder, [n for n in earlier if is_ours(folder / n)], overwrite) as new:
            for name, (table, figure) in results.items():
                write_table(table, new.path / f"{name}.csv")
                save_figure(figure, new.path / f"{name}.{format}")
    say(f"The plots and their numbers are in {folder}.")
    return 0
