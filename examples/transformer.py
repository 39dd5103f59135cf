"""Is a small causal transformer lazy, as it learns to copy? It needs Flax: pip install flax

python examples/transformer.py
"""

import flax.linen as nn
import numpy as np

import ntklab

SYMBOLS, LENGTH = 7, 4  # so many symbols are to be copied; the token SYMBOLS separates the copies


def copying_task(train=256, test=128):
    """Sequences such as 3 1 4 1 | 3 1 4 1, whose labels are the next tokens of the second copy."""
    numbers = np.random.default_rng(0).choice(SYMBOLS**LENGTH, train + test, replace=False)
    words = np.stack(np.unravel_index(numbers, (SYMBOLS,) * LENGTH), axis=1)
    tokens = np.concatenate([words, np.full((len(words), 1), SYMBOLS), words], axis=1)
    x, y = tokens[:, :-1], tokens[:, 1:].copy()
    y[:, :LENGTH] = -1  # the first copy cannot be predicted, so it is ignored
    return ntklab.Task(x[:train], y[:train], x[train:], y[train:], as_is=True)


class Transformer(nn.Module):
    width: int
    outputs: int
    blocks: int

    @nn.compact
    def __call__(self, tokens):
        places = np.arange(tokens.shape[1])[None]
        x = nn.Embed(SYMBOLS + 1, self.width)(tokens) + nn.Embed(2 * LENGTH, self.width)(places)
        for _ in range(self.blocks):
            attention = nn.MultiHeadDotProductAttention(num_heads=2)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.outputs)(nn.LayerNorm()(x))


def build(width, outputs, blocks=1):
    return Transformer(width, outputs, blocks)


config = ntklab.SweepConfig(
    name="A causal transformer that learns to copy",
    model=ntklab.Model(f"{__file__}:build"),
    widths=(16, 32, 64, 128),
    seeds=4,
    training=ntklab.Training(
        steps=300,
        batch_size=32,
        optimizer="adam",
        loss="cross_entropy",
        center=False,
        checkpoints=4,
    ),
)

if __name__ == "__main__":
    run = ntklab.sweep(config, "runs/transformer", data=copying_task())
    print(ntklab.summarize(run)[["width", "test_accuracy", "kernel_drift"]].round(3))
    verdict = ntklab.verify(run)
    print(f"Verdict: {verdict.verdict}.", *verdict.reasons)
    print("Report:", ntklab.write_report("runs/transformer"))
