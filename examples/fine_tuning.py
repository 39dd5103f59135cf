"""Fine-tune a Hugging Face model in a plain PyTorch loop, in three ways. Which of them is lazy?

    pip install ".[torch]" transformers peft
    python examples/fine_tuning.py

The model is all-MiniLM-L6-v2 (90 MB, Apache 2.0), by the Sentence Transformers project. It learns
to tell praise from blame, and is tested on adjectives that it was not trained on.
"""

import itertools

import numpy as np
import peft
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ntklab

NAME = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, WATCHED = 40, 16, 32
THINGS = "film meal hotel lecture concert book journey service garden match"
FRAMES = "The {} was {}.", "We found the {} {}.", "That {} seemed rather {}."
TRAINING_WORDS = (  # of blame, and of praise
    "awful dull dreadful poor bad horrible boring terrible miserable unpleasant",
    "wonderful great lovely superb delightful excellent pleasant brilliant charming enjoyable",
)
TEST_WORDS = (
    "disappointing rotten useless nasty annoying painful stupid pathetic ugly disgusting",
    "splendid fantastic beautiful impressive magnificent perfect exciting inspiring elegant fine",
)


def opinions(count, words):
    """A tokenizer's batch of so many sentences, and their labels: 0 for blame, 1 for praise."""
    labelled = [(word, label) for label, text in enumerate(words) for word in text.split()]
    every = list(itertools.product(FRAMES, THINGS.split(), labelled))
    chosen = [every[i] for i in np.random.default_rng(0).choice(len(every), count, replace=False)]
    sentences = [frame.format(thing, word) for frame, thing, (word, _) in chosen]
    batch = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt")
    return dict(batch), torch.tensor([label for _, _, (_, label) in chosen])


def rows_of(batch, rows):
    return {name: tensor[rows] for name, tensor in batch.items()}


def pretrained():
    """The encoder with a new head, which is the same each time."""
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)


class Scaled(torch.nn.Module):
    """α (f - f₀). The larger α is, the less the weights have to move (Chizat et al. 2019)."""

    def __init__(self, model, alpha):
        super().__init__()
        self.model, self.alpha = model, alpha

    def forward(self, initial_logits, **batch):
        return self.alpha * (self.model(**batch).logits - initial_logits)


def logits(model, batch):
    result = model(**batch)
    return getattr(result, "logits", result)


def fine_tune(name, model, rate, x, y, x_test, y_test):
    """Train with AdamW beside a watch, and print the test accuracy and the verdict."""
    watched = rows_of(x, slice(WATCHED)), y[:WATCHED]
    watch = ntklab.Watch.from_torch(model, *watched, "cross_entropy", name=f"MiniLM, {name}")
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    for step in range(1, STEPS + 1):
        rows = torch.randperm(len(y))[:BATCH]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(model, rows_of(x, rows)), y[rows]).backward()
        optimizer.step()
        if step % 8 == 0:
            row = watch(model, step)
    accuracy = (logits(model.eval(), x_test).argmax(dim=1) == y_test).float().mean()
    verdict = ntklab.verify(watch.save(f"runs/fine_tuning/{name}")).verdict
    drift, missed = row["kernel_drift"], row["linearization_error"]
    print(
        f"{name}: loss {row['train_loss']:.2f}, test accuracy {accuracy:.0%}, kernel drift "
        f"{drift:.2f}, linearization error {missed:.2f}: {verdict}"
    )


def kernel_alone(x, y, x_test, y_test):
    """Print what regression scores with the initial tangent kernel of the logits' difference."""
    f, params = ntklab.from_torch(pretrained(), x)
    both = {name: torch.cat([x[name], x_test[name]]) for name in x}
    kernel = ntklab.empirical_ntk(lambda w, x: f(w, x) @ np.array([-1, 1]), params, both)
    train, test = np.split(kernel[:, : len(y)], [len(y)])
    fit = ntklab.kernel_regression(train, 2 * y - 1, test)
    print(f"kernel alone: test accuracy {np.mean((fit.prediction > 0) == y_test.numpy()):.0%}")


def main():
    (x, y), (x_test, y_test) = opinions(64, TRAINING_WORDS), opinions(128, TEST_WORDS)
    fine_tune("full", pretrained().train(), 5e-5, x, y, x_test, y_test)

    adapted = peft.get_peft_model(pretrained(), peft.LoraConfig(task_type="SEQ_CLS", lora_alpha=16))
    fine_tune("LoRA", adapted.train(), 1e-3, x, y, x_test, y_test)

    # It stays in evaluation mode, since α would magnify the noise of dropout too.
    model = pretrained()
    with torch.no_grad():
        with_f0 = [batch | {"initial_logits": logits(model, batch)} for batch in (x, x_test)]
    fine_tune("scaled", Scaled(model, 1000), 3e-7, with_f0[0], y, with_f0[1], y_test)

    kernel_alone(x, y, x_test, y_test)


if __name__ == "__main__":
    main()
