"""How much XLA optimizes a program. In a short run on a CPU, compiling is half of the time.

A program is compiled with one of three efforts: "least" for a small one that runs tens of times,
"most" for a long training loop, a deep model and on an accelerator, and "some" for the rest. With
"most" for all, the default sweep takes 16% longer on two cores, and a quarter more memory.
"""

import weakref
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal

import jax
import numpy as np

from ntklab.autodiff.jax_tools import current_device

Effort = Literal["least", "some", "most"]

# Before JAX 0.11, XLA has an older code generator for the CPU. It compiles in less than half the
# time, but a loop that rewrites a large array in place runs up to four times slower.
_OLDER_GENERATOR: dict[str, Any] = (
    {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11)
    else {}
)
# Without optimization XLA compiles four times faster again. Neither option slows matrix products.
COMPILER_OPTIONS: dict[Effort, dict[str, Any] | None] = {
    "least": _OLDER_GENERATOR | {"xla_backend_optimization_level": 0},
    "some": _OLDER_GENERATOR or None,
    "most": None,
}
FEW_NUMBERS = 1.5e6  # on this many array entries, unoptimized loops lose a few milliseconds a call
# For a model of so many arrays, "most" compiles faster than "some": a watch of MiniLM starts in
# half the time.
MANY_ARRAYS = 50


class KeepsItsPrograms:
    """Base class for a user's function that is a constant of compiled programs.

    JAX caches a program, with its constants, as long as the function that was compiled exists. A
    module-level function of ntklab exists for ever. So when an instance of this class is among a
    `Program`'s arguments, a copy of the function is compiled and stored on the instance, to which
    JAX holds only a weak reference. Freeing the instance frees its programs and captured weights.
    """

    def __init_subclass__(cls) -> None:
        register = jax.tree_util.register_pytree_node
        register(cls, lambda self: ((), weakref.ref(self)), lambda ref, _: ref())  # type: ignore[arg-type, return-value]

    @cached_property
    def compiled_functions(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """Its own copy of each function that has been compiled for it."""
        return {}


def _keeps_programs(argument: Any) -> bool:
    return isinstance(argument, KeepsItsPrograms)


class Program:
    """`jax.jit(function, **options)`, at the effort that each call is worth.

    `effort` takes the function's arguments, and returns an `Effort`. It must depend on shapes and
    settings alone, so that a run repeats to the last bit. A `Program` cannot be called from inside
    another.
    """

    def __init__(
        self, function: Callable[..., Any], effort: Callable[..., Effort], **options: Any
    ) -> None:
        self.function, self.effort, self.options = function, effort, options
        self._jitted = weakref.WeakKeyDictionary[Any, dict[Effort, Any]]()

    def jitted(self, effort: Effort, *arguments: Any) -> Any:
        """The jitted function that serves these arguments at this effort."""
        owner = next(filter(_keeps_programs, jax.tree.leaves(arguments, _keeps_programs)), None)
        if effort not in (jitted := self._jitted.setdefault(owner or self, {})):
            function, options = self.function, COMPILER_OPTIONS[effort]
            if owner:
                function = owner.compiled_functions.setdefault(function, partial(function))
            jitted[effort] = jax.jit(function, compiler_options=options, **self.options)
        return jitted[effort]

    def _jitted_for(self, *arguments: Any, **named: Any) -> Any:
        is_cpu = current_device().platform == "cpu"
        effort = self.effort(*arguments, **named) if is_cpu else "most"
        if effort == "some" and any(len(jax.tree.leaves(a)) >= MANY_ARRAYS for a in arguments):
            effort = "most"
        return self.jitted(effort, *arguments)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self._jitted_for(*arguments, **named)(*arguments, **named)

    def lowered(self, *arguments: Any) -> jax.stages.Lowered:
        """The program for these arguments, ready to be compiled."""
        return self._jitted_for(*arguments).lower(*arguments)  # type: ignore[no-any-return]


def thorough_jit(function: Callable[..., Any], **options: Any) -> Program:
    """`jax.jit` with the "most" effort, for a program that may get a user's function."""
    return Program(function, lambda *_, **__: "most", **options)


def quick_jit(function: Callable[..., Any], **options: Any) -> Program:
    """`jax.jit` with "some" effort, for a program that each width compiles anew."""
    return Program(function, lambda *_, **__: "some", **options)


def numbers_in(*trees: Any) -> int:
    """How many numbers these trees of arrays hold."""
    return sum(map(np.size, jax.tree.leaves(trees)))


def brief_jit(
    numbers: Callable[..., float] = numbers_in, **options: Any
) -> Callable[[Callable[..., Any]], Program]:
    """Like `jax.jit` as a decorator, for a program that runs tens of times and not thousands.

    `numbers` takes the program's arguments, and says how many numbers a call works on. Up to
    FEW_NUMBERS the program gets the "least" effort.
    """

    def effort(*arguments: Any, **named: Any) -> Effort:
        return "least" if numbers(*arguments, **named) <= FEW_NUMBERS else "some"

    return lambda function: Program(function, effort, **options)
