"""`ntklab check`: do each kind of work on the accelerator and on the CPU, and compare the results.

It prints its tables in Markdown, so that they can be kept or reported as they are.
"""

from collections.abc import Sequence
from pathlib import Path

from ntklab._util import checks
from ntklab.cli.terminal import say


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def check(*, device: str = "auto", out: str | None = None) -> int:
    """Check that this machine's accelerator agrees with its CPU, and time it.

    Args:
        device: auto, gpu or tpu. With the last two, it is an error if there is none.
        out: A folder, in which to write the tables as check.md too.
    """
    from ntklab.execution.devices import environment, find_devices
    from ntklab.store.outputs import replacing
    from ntklab.studies.machine_check import compare_with_cpu, speeds

    chosen = find_devices(checks.choice("device", device, ("auto", "gpu", "tpu")))[0]
    find_devices("cpu")  # refuse at once if there is none to compare with
    if chosen.platform == "cpu":
        say("JAX finds no GPU or TPU here, so this only checks that the CPU repeats itself.")
    trials, timed = compare_with_cpu(device), speeds(device)
    compared = [
        [
            each.work,
            f"{each.seconds:.1f} s",
            f"{each.on_cpu:.1f} s",
            "-" if each.peak is None else f"{each.peak / 1e9:.2f} GB",
            f"{each.share:.2g}" + (f", in `{each.worst}`" if each.share else ""),
        ]
        for each in trials
    ]
    rates = [
        [s.work, f"{1e3 * s.seconds:.3g}", f"{s.rate / 1e9:,.0f}", f"{s.rate / timed[0].rate:.0%}"]
        for s in timed
    ]
    agree = all(each.share <= 1 for each in trials)
    header = "Work, with its compiling", "Time", "On the CPU", "The device's peak so far"
    parts = [
        f"`ntklab check` on: {', '.join(map(' '.join, environment(chosen.device_kind).items()))}.",
        _table([*header, "Largest difference, over its tolerance"], compared),
        _table(["Work, once compiled", "ms", "GFLOP/s", "Of the product's rate"], rates),
        f"The {chosen.device_kind} {'agrees' if agree else 'DISAGREES'} with the CPU.",
    ]
    say(text := "\n\n".join(parts))
    if out:
        with replacing(Path(out).expanduser()) as new:
            (new.path / "check.md").write_text(f"{text}\n", "utf-8")
    return 0 if agree else 1
