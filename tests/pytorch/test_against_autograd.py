"""Converted models against PyTorch's own autograd."""

import numpy as np
import pytest
import torch
from torch_models import MODELS, by_autograd, descend, kernel_of

import ntklab

norm = np.linalg.norm


@pytest.mark.parametrize("make", MODELS, ids=lambda make: make.__name__)
def test_the_kernel_its_drift_and_the_linearization_error_are_those_of_autograd(make):
    torch.manual_seed(0)
    module, x = make()
    kernels = []
    watch = ntklab.Watch.from_torch(module, x, probes=lambda s: kernels.append(s.kernel) or {})
    w0, f0, j0 = by_autograd(module, x)
    descend(module, x, steps=3, rate=0.01)  # in training mode, with its dropout and its statistics
    w, f, j = by_autograd(module, x)
    row, first, kernel = watch(module, 3), kernel_of(j0), kernel_of(j)
    assert norm(kernels[-1] - kernel) < 1e-4 * norm(kernel)
    assert row["kernel_drift"] == pytest.approx(norm(kernel - first) / norm(first), rel=1e-4)
    missed = norm(f - f0 - j0 @ (w - w0)) / norm(f - f0)
    assert row["linearization_error"] == pytest.approx(missed, rel=1e-4)
    assert min(row["kernel_drift"], missed) > 0.01
