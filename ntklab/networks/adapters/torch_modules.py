"""A `build` that returns a PyTorch module, as the functions `init`, `apply` and `check`.

`init(key, x)` calls `build` under a seed that comes from the key, and gives that module's tensors.
`apply(variables, x)` is the module as a JAX function. `check(x)` refuses what cannot be trained so.
`name` is what messages call the model. Nothing here imports PyTorch unless the user has.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax import Array

from ntklab._util import references, tensors
from ntklab._util.checks import Refusal
from ntklab.autodiff.inputs import Inputs

Build = Callable[[], Any]
"""The user's `build`, with its arguments."""

DRAWING = threading.RLock()  # PyTorch has one random state for all threads


def _under_seed(build: Build, seed: int) -> Any:
    """Call `build` under this seed, and give PyTorch its random state back."""
    torch = sys.modules["torch"]
    with DRAWING, torch.random.fork_rng(devices=[]), references.users_code():
        torch.default_generator.manual_seed(seed)
        return build()


def sketched(build: Build) -> Any:
    """What any `build` returns. A PyTorch module gets only shapes, so that any width fits."""
    if "torch" not in sys.modules:
        with references.users_code():
            return build()
    with suppress(Exception), sys.modules["torch"].device("meta"):
        return _under_seed(build, 0)
    return _under_seed(build, 0)  # it needs its tensors' values


def _with_buffers(module: Any) -> Any:
    """The module, with its plain tensors as buffers. They may be random, and differ by seed."""
    from ntklab.autodiff.pytorch.module import unwrapped

    for part in (module := unwrapped(module)).modules():
        for key, value in list(vars(part).items()):
            if tensors.is_tensor(value) and not value.requires_grad:
                delattr(part, key)
                part.register_buffer(key, value)
    return module


def _arrays_at(build: Build, seed: Any) -> Any:
    """The tensors of the module that `build` gives under this seed, as NumPy's arrays."""
    from ntklab.autodiff.pytorch.module import collections_of

    module = _with_buffers(_under_seed(build, int(seed)))
    return jax.tree.map(tensors.as_numpy, collections_of(module))


def _check_seeds(name: str, build: Build) -> None:
    """Refuse a `build` whose weights are not decided by PyTorch's seed, and by that alone."""
    first, again, other = (jax.tree.leaves(_arrays_at(build, seed)) for seed in (1, 1, 2))
    if not all(map(np.array_equal, first, again)):
        raise Refusal(
            f"{name} gives other weights each time under one seed, so no run could be repeated; "
            "draw them with PyTorch on the CPU, and not with NumPy or Python's random"
        )
    if all(map(np.array_equal, first, other)):
        raise Refusal(
            f"{name} gives the same weights under every seed. Make a new module in it, and leave "
            "the seeding to ntklab; or, for trained weights, return "
            "ntklab.Pretrained(*ntklab.from_torch(module, x))"
        )


def _check_has_no_training_mode(name: str, module: Any, x: Inputs) -> None:
    """Refuse a module that, in the mode it was built in, is not the function of evaluation mode."""
    import torch

    from ntklab.autodiff.pytorch import agreement
    from ntklab.autodiff.pytorch.module import called

    with DRAWING, agreement.plain_torch(), references.users_code():
        batch = agreement.as_tensors(agreement.few_examples(x), next(module.float().parameters()))
        buffers = {key: buffer.clone() for key, buffer in module.named_buffers()}
        random_state, as_built = torch.get_rng_state(), called(module, batch)
        draws = not torch.equal(random_state, torch.get_rng_state())
        keeps_state = agreement.changed_tensors(buffers, module)
        module.eval()
        differs = not torch.allclose(as_built, called(module, batch), equal_nan=True)
    if draws or keeps_state or differs:
        raise Refusal(
            f"{name} has a training mode, as dropout and BatchNorm do, and ntklab cannot yet train "
            "a PyTorch module in one. Return module.eval() to train it in evaluation mode; or "
            "train it in your own loop, with ntklab.Watch.from_torch"
        )


def of_torch(name: str, build: Build, sketch: Any) -> dict[str, Callable[..., Any]]:
    """The three functions by name, for a `build` whose `sketched` result is a module."""
    from ntklab.autodiff.pytorch.agreement import checked_function
    from ntklab.autodiff.pytorch.copies import for_evaluation
    from ntklab.autodiff.pytorch.module import ModuleFunction, collections_of

    apply = ModuleFunction(for_evaluation(sketch := _with_buffers(sketch)), name)

    def shape_of(tensor: Any) -> jax.ShapeDtypeStruct:
        dtype = tensors.as_numpy(tensor.new_empty(0, device="cpu")).dtype
        return jax.ShapeDtypeStruct(tensor.shape, jax.dtypes.canonicalize_dtype(dtype))

    def init(key: Array, x: Inputs) -> Any:
        shapes = jax.tree.map(shape_of, collections_of(sketch))

        def drawn(seed: Array) -> Any:
            return jax.tree.map(
                lambda a, like: a.astype(like.dtype), _arrays_at(build, seed), shapes
            )

        seed = jax.random.bits(key, dtype=np.uint32)
        return jax.pure_callback(drawn, shapes, seed, vmap_method="sequential")

    def check(x: Inputs) -> None:
        _check_seeds(name, build)
        _check_has_no_training_mode(name, _with_buffers(_under_seed(build, 1)), x)
        checked_function(_with_buffers(_under_seed(build, 1)), x, apply)

    return {"init": init, "apply": apply, "check": check}
