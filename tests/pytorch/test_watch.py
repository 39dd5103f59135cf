"""A watch on PyTorch loops, and on the Trainer of transformers."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch_models import bert, by_autograd, descend, gpt2, kernel_of

import ntklab

X = torch.tensor(np.random.default_rng(0).standard_normal((6, 3), "f"))
Y = torch.tensor([0, 1, 1, 0, 1, 0])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 2))


def drift(first, now):
    before, after = (kernel_of(by_autograd(module, X)[2]) for module in (first, now))
    return np.linalg.norm(after - before) / np.linalg.norm(before)


def test_a_watched_loop_ends_with_the_same_weights_and_is_judged(tmp_path):
    def trained(is_watched):
        module = network()
        watch = is_watched and ntklab.Watch.from_torch(module, X, Y, "cross_entropy")
        for step in 1, 2:
            descend(module, X, 2, 0.3)
            if watch:
                with torch.no_grad():
                    row = watch(module, torch.tensor(step))
                assert module.training
                loss = functional.cross_entropy(copy.deepcopy(module).eval()(X), Y)
                assert row["train_loss"] == pytest.approx(loss.item(), 1e-5)
        return module, watch

    (alone, _), (watched, watch) = trained(False), trained(True)
    assert all(map(torch.equal, alone.parameters(), watched.parameters()))
    assert ntklab.verify(watch.history).verdict == "not lazy"
    assert list(watch.history.layer.values) == ["0.bias", "0.weight", "3.bias", "3.weight"]
    with pytest.raises(ntklab.Refusal, match=r"watch\(module, step\)"):
        watch(watched.state_dict(), 3)


def test_a_layer_counts_once_it_is_unfrozen_and_not_if_it_only_moves():
    module = network()
    module[0].requires_grad_(False)
    first, watch = copy.deepcopy(module), ntklab.Watch.from_torch(module, X)
    module[0].weight.data *= 1.5  # as an average of other weights would
    descend(module, X, 2, 0.1)
    assert watch(module, 1)["kernel_drift"] == pytest.approx(drift(first, module), 1e-4)
    descend(module.requires_grad_(), X, 2, 0.1)
    expected = drift(first.requires_grad_(), module)
    assert watch(module, 2)["kernel_drift"] == pytest.approx(expected, 1e-4)


def test_a_loop_in_bfloat16_is_measured_without_its_rounding():
    module = network().bfloat16()
    first, watch = copy.deepcopy(module).float(), ntklab.Watch.from_torch(module, X)
    descend(module, X.bfloat16(), 2, 0.05)
    assert watch(module, 2)["kernel_drift"] == pytest.approx(drift(first, module.float()), 1e-4)


def test_a_cast_to_half_precision_after_the_watch_was_made_is_refused():
    watch = ntklab.Watch.from_torch(module := network(), X)
    with pytest.raises(ntklab.Refusal, match="are in half precision, and were not"):
        watch(module.bfloat16(), 1)


def test_classes_may_be_on_the_second_axis():
    torch.manual_seed(0)
    module, x, y = nn.Conv1d(2, 3, 1), torch.randn(6, 2, 5), torch.randint(3, (6, 5))
    row = ntklab.Watch.from_torch(module, x, y, "cross_entropy")(module, 0)
    assert row["train_loss"] == pytest.approx(functional.cross_entropy(module(x), y).item(), 1e-5)
    with pytest.raises(ntklab.Refusal, match="second axis or on their last"):
        ntklab.Watch.from_torch(module, x[..., :3], y[:, :3], "cross_entropy")


def test_labels_of_minus_100_are_ignored():
    torch.manual_seed(0)
    module, x = gpt2()
    y = torch.where(x["input_ids"] < 2, -100, x["input_ids"])
    row = ntklab.Watch.from_torch(module, x, y, "cross_entropy")(module, 0)
    loss = functional.cross_entropy(module.eval()(**x).logits.flatten(0, 1), y.ravel())
    assert row["train_loss"] == pytest.approx(loss.item(), 1e-5)


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), functional.cross_entropy])
def test_a_loss_of_pytorch_is_refused_with_the_name_to_use(loss):
    with pytest.raises(ntklab.Refusal, match='"cross_entropy"'):
        ntklab.Watch.from_torch(network(), X, Y, loss)


class Tracker(hf.TrainerCallback):
    """It stands where TensorBoard's callback does: before the user's own."""

    def __init__(self):
        self.logs = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.append(dict(logs))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_trainers_logs_and_its_trackers_get_the_rows(tmp_path):
    torch.manual_seed(0)
    (module, x), y, tracker = bert(), Y[:5], Tracker()
    watch = ntklab.Watch.from_torch(module, x, y, "cross_entropy")
    rows = [{name: x[name][i] for name in x} | {"labels": y[i]} for i in range(5)]
    options = {"max_steps": 5, "logging_steps": 2, "learning_rate": 1e-3, "bf16": True}
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", **options)
    callbacks = [tracker, ntklab.trainer_callback(watch, tmp_path / "watch")]
    trainer = hf.Trainer(module, arguments, train_dataset=rows, callbacks=callbacks)
    trainer.train()
    run, logged = ntklab.open_run(tmp_path / "watch"), trainer.state.log_history[:-1]
    assert [entry["step"] for entry in logged] == run.step.values.tolist() == [2, 4, 5]
    for entries in logged, tracker.logs[:-1]:
        assert [each["kernel_drift"] for each in entries] == run.kernel_drift.values.tolist()
        assert all({"loss", "watched_loss"} <= set(each) for each in entries)
    assert "kernel_drift" not in trainer.state.log_history[-1] and run.kernel_drift.min() > 0
    f, params = ntklab.from_torch(module, x)  # the Trainer has left it in mixed precision
    loss = functional.cross_entropy(torch.tensor(np.array(f(params, x))), y)
    assert logged[-1]["watched_loss"] == pytest.approx(loss.item(), 1e-5)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_step_of_an_early_stop_is_measured(tmp_path):
    class Classifier(nn.Linear):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            loss = {} if labels is None else {"loss": functional.cross_entropy(logits, labels)}
            return loss | {"logits": logits}

    watch = ntklab.Watch.from_torch(module := Classifier(3, 2), {"x": X})
    rows = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
    options = {"eval_strategy": "epoch", "metric_for_best_model": "loss", "save_strategy": "no"}
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, num_train_epochs=9, **options)
    callbacks = [hf.EarlyStoppingCallback(2, 1.0), ntklab.trainer_callback(watch)]
    trainer = hf.Trainer(module, arguments, None, rows, rows, callbacks=callbacks)
    trainer.train()
    logged = [each["step"] for each in trainer.state.log_history if "kernel_drift" in each]
    assert (
        logged == watch.history.step.values.tolist() and logged[-1] == trainer.state.global_step < 9
    )
