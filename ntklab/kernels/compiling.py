"""How hard XLA works on a program. In a short run on a CPU, compiling is half of the time."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax

from ntklab.kernels.precision import current_device

# Before JAX 0.11, XLA's older code generator for the CPU compiles a third faster, and its programs
# run as fast. They are too small to gain from being compiled in parts, which costs a third more.
_OPTIONS: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11)
    else {}
)
FEW_NUMBERS = 1.5e6  # over so many, unoptimized loops lose a few milliseconds in each call


def quick_jit(function: Callable[..., Any], **options: Any) -> Any:
    """`jax.jit`, for the programs that each width compiles anew.

    Such a program cannot be called from inside another.
    """
    return jax.jit(function, compiler_options=_OPTIONS or None, **options)


def brief_jit(numbers: Callable[..., float], **options: Any) -> Callable[..., Any]:
    """A decorator like `quick_jit`, for a program that runs tens of times and not thousands.

    `numbers` takes the program's arguments, and says how many numbers it works on. If they are
    few, a CPU's machine code is left unoptimized: it compiles four times as fast, and the matrix
    products lose nothing. The choice depends on shapes alone, so a run repeats to the last bit.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        optimized, level = quick_jit(function, **options), {"xla_backend_optimization_level": 0}
        rough = jax.jit(function, compiler_options=_OPTIONS | level, **options)

        @wraps(optimized)
        def program(*arguments: Any, **named: Any) -> Any:
            is_small = numbers(*arguments, **named) <= FEW_NUMBERS
            chosen = rough if is_small and current_device().platform == "cpu" else optimized
            return chosen(*arguments, **named)

        return program

    return decorate
