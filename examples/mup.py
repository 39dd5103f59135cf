"""Tune a transformer's rate at a small width, and use it at a large one. It needs Flax.

python examples/mup.py
"""

from dataclasses import replace

import flax.linen as nn
import numpy as np
from transformer import LENGTH, SYMBOLS, copying_task

import ntklab


class Transformer(nn.Module):
    """Plain Flax. Its heads keep their size, and it ends in logits."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, tokens):
        places = np.arange(tokens.shape[1])[None]
        x = nn.Embed(SYMBOLS + 1, self.width)(tokens) + nn.Embed(2 * LENGTH, self.width)(places)
        attention = nn.MultiHeadDotProductAttention(num_heads=self.width // 8)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.outputs)(nn.LayerNorm()(x))


RATES = [2.0**-power for power in range(10, 2, -1)]
model = ntklab.Model(Transformer, rescale="mup", base_width=16)
training = ntklab.Training(
    steps=30, batch_size=32, optimizer="adam", loss="cross_entropy", center=False, checkpoints=1
)
tuning = ntklab.SweepConfig(
    model=model, training=training, widths=(16,), seeds=4, grid={"training.learning_rate": RATES}
)

if __name__ == "__main__":
    task = copying_task()
    losses = ntklab.sweep(tuning, "runs/mup", data=task).train_loss.isel(width=0, step=-1)
    rate, lowest = losses.median("seed").idxmin().item(), losses.median("seed").min()
    print(f"At width 16 the best rate is {rate:.2g}, with a loss of {lowest:.3f}.")
    for name, each in ("muP", model), ("as written", ntklab.Model(Transformer)):
        history = ntklab.train(each, task, 256, replace(training, learning_rate=rate)).history
        print(f"At width 256, {name}, that rate gives {history.train_loss[-1]:.3f}.")
