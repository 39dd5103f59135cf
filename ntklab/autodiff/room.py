"""Refuse at once an empirical kernel that cannot fit in memory.

`full` asks for an entry for each pair of outputs, and not for the mean over the outputs. A
`Backward` is one example's traced backward pass. Its `cuts` give, for each trained array, the shape
of the factors u and v in which that array's gradient Σ u ⊗ v is held.
"""

from ntklab._util.checks import Refusal
from ntklab._util.machine import gigabytes, host_memory
from ntklab.autodiff.backward import Backward
from ntklab.autodiff.jax_tools import total_memory

FEW_BYTES = 1e8  # needs up to this go unchecked: asking the system takes a millisecond


def check_kernel_fits(rows: int, columns: int, outputs: int) -> None:
    """Refuse a kernel of rows × columns × outputs × outputs that the host cannot hold."""
    if (needed := 8 * rows * columns * outputs**2) > FEW_BYTES and needed > host_memory():
        pairs, remedy = "", "Use fewer inputs"
        if outputs > 1:
            pairs, remedy = f" and {outputs:,} × {outputs:,} outputs", "Leave out full=True"
        raise Refusal(
            f"a kernel of {rows:,} × {columns:,} inputs{pairs} needs {gigabytes(needed)} of "
            f"memory, and this machine has {gigabytes(host_memory())}. {remedy}, or ntk_operator, "
            "which gives eigenvalues and regression without the matrix"
        )


def check_example_fits(backward: Backward, full: bool) -> None:
    """Refuse a function whose gradients on one pair of examples the device cannot hold."""
    shapes = [cut.shape for cut in backward.cuts(full)]
    numbers = backward.pass_numbers + backward.outputs**2 + 2 * sum(s.numbers for s in shapes)
    needed = max(backward.dtype.itemsize, 4) * (numbers + max(s.pair_numbers(full) for s in shapes))
    if needed <= FEW_BYTES:
        return
    if needed > (room := total_memory()):
        raise Refusal(
            f"the gradients of {backward.outputs:,} outputs need {gigabytes(needed)} of memory for "
            f"a single pair of examples, and there are {gigabytes(room)}. Estimate their mean from "
            "a few random directions, as with directions=8, or choose fewer weights with wrt"
        )
