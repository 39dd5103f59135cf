"""Small PyTorch models with random weights, and what PyTorch's own autograd says of them."""

import numpy as np
import peft
import torch
import transformers as hf
from torch import nn

TEXT = {"vocab_size": 40, "num_labels": 2, "initializer_range": 0.2}
LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS |= {"intermediate_size": 24}


def tokens(pad, count=5, length=6, on_left=False):
    """A tokenizer's batch, in which the examples have different lengths."""
    rng = np.random.default_rng(0)
    mask = np.arange(length) < length - np.arange(count)[:, None] % 3
    mask = mask[:, ::-1].copy() if on_left else mask
    ids = np.where(mask, rng.integers(3, 40, mask.shape), pad)
    batch = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask).long()}
    return hf.BatchEncoding(batch)


def images(side):
    return torch.tensor(np.random.default_rng(0).standard_normal((5, 3, side, side), "f"))


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**TEXT, **LAYERS)), tokens(0)


def roberta():
    return hf.RobertaForSequenceClassification(hf.RobertaConfig(**TEXT, **LAYERS)), tokens(1)


def gpt2():
    """Its readout is tied to its embedding, and it has outputs at each position."""
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    batch = {"input_ids": tokens(0, length=3)["input_ids"] % 6}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT | {"vocab_size": 6}, **sizes)), batch


def llama():
    config = hf.LlamaConfig(**TEXT, **LAYERS, num_key_value_heads=1, pad_token_id=0)
    return hf.LlamaForSequenceClassification(config), tokens(0, on_left=True)


def resnet():
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    module = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=2))
    module(images(16) + 1)  # so that the running statistics are not 0 and 1
    return module, images(16)


def vit():
    config = hf.ViTConfig(**LAYERS, image_size=8, patch_size=4, initializer_range=0.2)
    return hf.ViTForImageClassification(config), {"pixel_values": images(8)}


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 6, padding_idx=0), nn.Linear(10, 2)
        self.lstm = nn.LSTM(6, 5, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.head(self.lstm(self.table(ids))[0].mean(dim=1))


def lstm():
    return Reader(), tokens(0, length=4)["input_ids"]


def lora():
    module, x = bert()
    return peft.get_peft_model(module, peft.LoraConfig(task_type="SEQ_CLS", r=2)), x


MODELS = bert, roberta, gpt2, llama, resnet, vit, lstm, lora


def outputs(module, x):
    result = module(x) if isinstance(x, torch.Tensor) else module(**x)
    return getattr(result, "logits", result)


def trained(module):
    return [weight for weight in module.parameters() if weight.requires_grad]


def flat(tensors):
    return torch.cat([each.detach().ravel() for each in tensors]).double().numpy()


def by_autograd(module, x):
    """In evaluation mode: the weights w, the outputs f[p, c], and their Jacobian J[p, c, w]."""
    was_training, weights = module.training, trained(module)
    f = outputs(module.eval(), x).flatten(1)
    rows = [
        flat(torch.autograd.grad(entry, weights, retain_graph=True, materialize_grads=True))
        for entry in f.ravel()
    ]
    module.train(was_training)
    return flat(weights), f.detach().double().numpy(), np.reshape(rows, (*f.shape, -1))


def kernel_of(jacobian):
    return np.einsum("pcw,qcw->pq", jacobian, jacobian) / jacobian.shape[1]


def descend(module, x, steps, rate):
    """Take steps of AdamW toward random targets."""
    optimizer, y = torch.optim.AdamW(trained(module), rate), torch.randn_like(outputs(module, x))
    for _ in range(steps):
        optimizer.zero_grad()
        ((outputs(module, x) - y) ** 2).mean().backward()
        optimizer.step()
