"""Pretrained models, which these tests download by name."""

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch_models import by_autograd, flat, kernel_of, outputs, trained
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ntklab

pytestmark = pytest.mark.slow
norm = np.linalg.norm


def assert_is_watched_as_autograd_sees_it(module, x, y, rate, tolerance):
    """Fine-tune it in training mode, until it has learned these examples."""
    watch = ntklab.Watch.from_torch(module, x, y, "cross_entropy")
    w0, f0, j0 = by_autograd(module, x)
    optimizer = torch.optim.AdamW(module.train().parameters(), rate)
    for _ in range(16):
        optimizer.zero_grad()
        functional.cross_entropy(outputs(module, x), y).backward()
        optimizer.step()
    first, row = kernel_of(j0), watch(module, 16)
    linear = f0 + j0 @ (flat(trained(module)) - w0)
    del j0
    _, f, j = by_autograd(module, x)
    assert row["kernel_drift"] == pytest.approx(norm(kernel_of(j) - first) / norm(first), tolerance)
    assert row["linearization_error"] == pytest.approx(norm(f - linear) / norm(f - f0), tolerance)
    assert row["train_accuracy"] == 1 and ntklab.verify(watch.history).verdict != "lazy"


def test_distilgpt2():
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    options = {"num_labels": 2, "pad_token_id": tokenizer.eos_token_id}
    module = AutoModelForSequenceClassification.from_pretrained(name, **options)
    sentences = ["The film was awful.", "What a lovely garden it was.", "A superb meal."]
    x = tokenizer(sentences, padding=True, return_tensors="pt")
    assert_is_watched_as_autograd_sees_it(module, x, torch.tensor([0, 1, 1]), 2e-5, 1e-3)


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = (
            nn.Conv2d(before, after, 3, stride, 1, bias=False),
            nn.BatchNorm2d(after),
        )
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential(*shortcut if stride > 1 else ())

    def forward(self, h):
        return (self.downsample(h) + self.bn2(self.conv2(self.bn1(self.conv1(h)).relu()))).relu()


def from_timms_weights():
    """timm's ResNet-18 without timm, whose torchvision does not import beside every PyTorch."""
    module = nn.Sequential()
    module.conv1, module.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    module.act1, module.maxpool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    for stage, size in enumerate([64, 128, 256, 512], start=1):
        blocks = Block(max(size // 2, 64), size), Block(size, size)
        module.add_module(f"layer{stage}", nn.Sequential(*blocks))
    module.pool, module.flat, module.fc = (
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, 1000),
    )
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    module.fc = nn.Linear(512, 2)
    return module


def from_timm():
    return pytest.importorskip("timm").create_model("resnet18.a1_in1k", True, num_classes=2)


@pytest.mark.parametrize("make", [from_timms_weights, from_timm])
def test_resnet18(make):
    torch.manual_seed(0)
    x, y = torch.randn(6, 3, 64, 64), torch.arange(6) % 2
    x[:, 0] += 2 * y[:, None, None] - 1  # redder or less red
    for part in (module := make()).modules():
        if isinstance(part, nn.BatchNorm2d):
            part.momentum = 0.5  # so that the running statistics catch up within a few steps
    assert_is_watched_as_autograd_sees_it(module, x, y, 3e-4, 1e-3)
