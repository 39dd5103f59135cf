"""Import torchax, which runs PyTorch's operations in JAX, and leave the user's PyTorch as it was.

On import, torchax makes a device named "jax" PyTorch's accelerator. After that a `DataLoader` with
`pin_memory` fails, and so does `torch.random.fork_rng`. It also turns off the fast path of
attention. ntklab needs none of that, so it keeps all of it from happening.
"""

import os
import sys
from types import ModuleType
from unittest import mock

import torch

from ntklab._util.checks import Refusal

NEEDS_EXTRA = (
    'a PyTorch model needs ntklab\'s extra "torch", which brings the torchax that works beside '
    'current PyTorch. In a checkout: pip install ".[torch]". Importing torchax said: {}'
)


def _imported() -> ModuleType:
    if "torchax" in sys.modules:  # the user has imported it, and may want its device
        return sys.modules["torchax"]
    try:
        with (
            mock.patch.object(torch.utils, "rename_privateuse1_backend"),
            mock.patch.object(torch, "_register_device_module"),
            mock.patch.object(torch.backends.mha, "set_fastpath_enabled"),
            mock.patch.dict(os.environ),
        ):
            import torchax
            import torchax.ops.jtorch
    except (ImportError, AttributeError) as error:  # an older torchax raises the second
        raise Refusal(NEEDS_EXTRA.format(error)) from error
    # Without that device, its tensors name the one on which PyTorch really holds them: "meta".
    del torchax.tensor.Tensor.device, torchax.view.View.device
    return torchax  # type: ignore[no-any-return]


# Or JAX would take three quarters of a GPU's memory when it starts, and leave the training none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torchax = _imported()
