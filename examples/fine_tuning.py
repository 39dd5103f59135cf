"""Fine-tune a pretrained sentence encoder in a plain optax loop, and watch whether that is lazy.

pip install huggingface_hub safetensors
python examples/fine_tuning.py
"""

from functools import partial

import jax
import numpy as np
import optax
from minilm import forward, opinions, pretrained_params

import ntklab

STEPS, BATCH = 64, 16
task, params = opinions(), pretrained_params()
optimizer = optax.sgd(1e-3)
state = optimizer.init(params)


@partial(jax.jit, donate_argnums=(0, 1))
def train_step(params, state, x, y):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(forward(params, x), y).mean()

    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


name = "MiniLM learns praise from blame (SGD, rate 0.001, batch 16)"
watch = ntklab.Watch(forward, params, task.x[:32], task.y[:32], "cross_entropy", name=name)
rng = np.random.default_rng(0)
for step in range(1, STEPS + 1):
    rows = rng.choice(len(task.y), BATCH, replace=False)
    params, state = train_step(params, state, task.x[rows], task.y[rows])
    if step % 8 == 0:
        row = watch(params, step)
        shown = "train_loss", "kernel_drift", "linearization_error"
        print(f"step {step:2}:", ", ".join(f"{name} {row[name]:.3f}" for name in shown))

accuracy = np.mean(jax.jit(forward)(params, task.x_test).argmax(axis=1) == task.y_test)
print(f"Test accuracy: {accuracy:.0%}")
verdict = ntklab.verify(folder := watch.save("runs/fine_tuning"))
print(f"Verdict: {verdict.verdict}.", *verdict.reasons)
print("Report:", ntklab.write_report(folder))
