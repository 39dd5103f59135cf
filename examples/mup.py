"""Tune a transformer's rate at a small width, and use it at a large one. It needs Flax.

python examples/mup.py
"""

from dataclasses import replace

import flax.linen as nn
import numpy as np

import ntklab

SYMBOLS, LENGTH = 20, 8


def language_task(train=1024, test=256):
    """Predict the next token of a random language, in which each depends on the two before it."""
    rng = np.random.default_rng(0)
    after_one, after_two = 2 * rng.standard_normal((2, SYMBOLS, SYMBOLS))
    tokens = rng.integers(0, SYMBOLS, (2 * (train + test), LENGTH + 1))
    for place in range(2, LENGTH + 1):
        logits = after_one[tokens[:, place - 1]] + after_two[tokens[:, place - 2]]
        tokens[:, place] = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    _, firsts = np.unique(tokens[:, :-1], axis=0, return_index=True)
    tokens = tokens[np.sort(firsts)[: train + test]]  # so that no test sequence is trained on
    x, y = tokens[:, :-1], tokens[:, 1:].copy()
    y[:, 0] = -1  # the second token is random, so it is ignored
    return ntklab.Task(x[:train], y[:train], x[train:], y[train:], as_is=True)


class Transformer(nn.Module):
    """Plain Flax. Its heads keep their size, and it ends in logits."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, tokens):
        places = np.arange(tokens.shape[1])[None]
        x = nn.Embed(SYMBOLS, self.width)(tokens) + nn.Embed(LENGTH, self.width)(places)
        attention = nn.MultiHeadDotProductAttention(num_heads=self.width // 8)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.outputs)(nn.LayerNorm()(x))


RATES = [2.0**-power for power in range(11, 4, -1)]
model = ntklab.Model(Transformer, rescale="mup", base_width=32)
training = ntklab.Training(
    steps=60, batch_size=16, optimizer="adam", loss="cross_entropy", center=False, checkpoints=1
)
tuning = ntklab.SweepConfig(
    model=model, training=training, widths=(32,), seeds=3, grid={"training.learning_rate": RATES}
)

if __name__ == "__main__":
    task = language_task()
    run = ntklab.sweep(tuning, "runs/mup", data=task)
    losses = run.test_error.isel(width=0, step=-1).median("seed")
    rate = losses.idxmin().item()
    print(f"At width 32 the best rate is {rate:.2g}, with a test loss of {losses.min():.2f}.")
    for name, each in ("under muP", model), ("as written", ntklab.Model(Transformer)):
        history = ntklab.train(each, task, 256, replace(training, learning_rate=rate)).history
        print(f"At width 256, {name}, that rate gives {history.test_error[-1]:.2f}.")
