"""`ntklab check`: run one sweep on the accelerator and on the CPU, and compare the results.

Each variable's difference from the CPU's value is divided by its tolerance, so above 1 is a
failure.
"""

from ntklab._util import checks
from ntklab.cli.terminal import say, show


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
