"""Is a small ResNet with BatchNorm lazy on digits? It needs Flax: pip install flax

python examples/resnet.py
"""

import flax.linen as nn

import ntklab


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        h = x
        for _ in range(2):
            h = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(h))
            h = nn.Conv(x.shape[-1], (3, 3), use_bias=False)(h)
        return x + h


class ResNet(nn.Module):
    width: int
    outputs: int
    blocks: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(self.width, (3, 3), strides=2, use_bias=False)(x)
        for _ in range(self.blocks):
            x = Block()(x, train)
        x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(self.outputs)(x.reshape(len(x), -1))


def build(width, outputs, blocks=1):
    return ResNet(width, outputs, blocks)


config = ntklab.SweepConfig(
    name="A ResNet with BatchNorm on digits",
    model=ntklab.Model(f"{__file__}:build"),
    widths=(8, 16, 32, 64),
    seeds=4,
    data=ntklab.Data("digits", train=128),
    training=ntklab.Training(
        steps=200, batch_size=32, loss="cross_entropy", center=False, checkpoints=4
    ),
)

if __name__ == "__main__":
    run = ntklab.sweep(config, "runs/resnet")
    print(ntklab.summarize(run)[["width", "test_accuracy", "kernel_drift"]].round(3))
    verdict = ntklab.verify(run)
    print(f"Verdict: {verdict.verdict}.", *verdict.reasons)
    print("Report:", ntklab.write_report("runs/resnet"))
