"""Tokens, sequences and trees as inputs, and labels at every position."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import jacobian, normal
from networks import real_models

import ntklab
from ntklab import MLP, Data, Model, Refusal, Task, Training
from ntklab.networks import function_network as function
from ntklab.training.clock import Clock
from ntklab.training.setup import Setup

slow = pytest.mark.slow
TASK = real_models.token_task()
TRAINING = Training(4, 3, 0.05, checkpoints=1, dtype="float64", center=False, loss="cross_entropy")
TOKENS = np.random.default_rng(0).integers(0, 20, (30, 4))


def bag(width, outputs, cast=False, more=0, per_position=True):
    """An embedding and a readout."""

    def init(key, x):
        shapes = (20, width), (width, outputs + more)
        return list(map(jax.random.normal, jax.random.split(key), shapes))

    def apply(w, x):
        logits = jnp.tanh(w[0][x.astype(int) if cast else x]) @ w[1]
        return logits if per_position else logits.mean(axis=1)

    return init, apply


def task_of(x, y, **more):
    return Task(x[:20], y[:20], x[20:], y[20:], **more)


def checked(task, training=TRAINING, model=bag, **options):
    setup = Setup.of(Model(model, options), task, training, 4)
    setup.check()
    return setup


def summed_cross_entropy(logits, y):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(y, 0))
    return jnp.sum(jnp.where(y >= 0, losses, 0), axis=1)


@pytest.mark.parametrize("loss", ["cross_entropy", pytest.param(summed_cross_entropy, marks=slow)])
def test_a_transformer_on_a_tree_with_ignored_positions_equals_a_written_out_loop(x64, loss):
    training, module = replace(TRAINING, loss=loss), real_models.transformer(4, 5)
    trained = ntklab.train(Model(real_models.transformer), TASK, 4, training)
    count = (lambda y: np.sum(y >= 0)) if loss == "cross_entropy" else len

    @jax.jit
    @jax.value_and_grad
    def cost(params, x, y):
        return summed_cross_entropy(module.apply(params, x), y).sum()

    params, (segment,), losses = trained.start, Clock(training, 6, [(0, 4, 0)]).segments(), []
    for rows in segment.batches[0, :4]:
        total, gradient = cost(params, jax.tree.map(lambda a, r=rows: a[r], TASK.x), TASK.y[rows])
        params = jax.tree.map(lambda w, g: np.asarray(w) - 0.05 * np.asarray(g), params, gradient)
        losses.append(total / count(TASK.y[rows]))
    logits, counts = np.array(jax.jit(module.apply)(params, TASK.x_test)), TASK.y_test >= 0
    end, first = trained.history.isel(step=-1), jax.jit(module.apply)(trained.start, TASK.x_test)
    pairs = [
        *zip(jax.tree.leaves(trained.params), jax.tree.leaves(params), strict=True),
        (trained.predict(TASK.x_test), logits),
        (end.step_loss, losses),
        (
            end.output_change,
            np.linalg.norm(np.subtract(logits, first)[counts]) / len(counts) ** 0.5,
        ),
        (end.test_error, summed_cross_entropy(logits, TASK.y_test).sum() / count(TASK.y_test)),
        (end.test_accuracy, np.mean((logits.argmax(-1) == TASK.y_test)[counts])),
    ]
    for ours, theirs in pairs:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)


@slow
@pytest.mark.parametrize("classes", [(), tuple("abc")])
def test_sequences_arrive_unchanged_and_squared_error_is_a_mean_over_positions(x64, classes):
    x, y = normal(30, 4, 2), TOKENS % 4 - 1 if classes else normal(30, 4, 3, seed=1)
    model = Model(
        lambda width, outputs: (lambda key, x: jnp.zeros((2, outputs)), lambda w, x: x @ w)
    )
    training = replace(TRAINING, loss="squared", steps=200, batch_size=None, learning_rate=None)
    trained = ntklab.train(model, task_of(x, y, as_is=True, classes=classes), 1, training)
    counts = y[:20] >= 0 if classes else np.ones((20, 4), bool)
    rows, targets = x[:20][counts], (np.eye(3)[y] if classes else y)[:20][counts]
    best, residuals, *_ = np.linalg.lstsq(rows, targets)
    np.testing.assert_allclose(trained.params, best, atol=1e-9)
    assert trained.history.train_loss[-1] == pytest.approx(residuals.sum() / len(rows))
    assert trained.history.linear_gap.max() < 1e-12


@slow
def test_the_default_step_is_stable_for_one_long_sequence_at_a_time():
    tokens = np.repeat(TOKENS[:, :1] % 3, 24, axis=1)  # all positions pull the same way
    task, training = task_of(tokens, np.eye(3)[tokens], as_is=True), Training(60, 1, checkpoints=1)
    history = ntklab.train(Model(bag), task, 16, training).history
    assert not history.diverged and history.train_loss[-1] < 0.1 * history.train_loss[0]


@slow
@pytest.mark.parametrize("rate", [0, 0.1])
def test_random_directions_estimate_the_kernel_of_many_outputs(monkeypatch, rate):
    def first_kernel():
        def kernel(snapshot):
            return snapshot.kernel

        model, training = (
            Model(real_models.transformer, {"rate": rate}),
            replace(TRAINING, probes=[kernel]),
        )
        history = ntklab.train(model, TASK, 4, training).history
        return history.kernel[0].values, history.attrs["left_out"]

    exact, notes = first_kernel()
    monkeypatch.setattr(function, "MOST_EXACT_OUTPUTS", 0)
    monkeypatch.setattr(function, "DIRECTIONS", 400)
    estimate, further_notes = first_kernel()
    assert 1e-4 < np.linalg.norm(estimate - exact) / np.linalg.norm(exact) < 0.1
    assert "400 random directions" in further_notes and "directions" not in notes


@pytest.mark.parametrize("form", [lambda a, b: {"tokens": a, "gain": b}, lambda a, b: (a, [b])])
def test_the_kernel_takes_trees(x64, form):
    params, x = [normal(20, 3), normal(3, 2)], form(TOKENS[:3], normal(3))

    def f(w, x):
        tokens, gain = (x["tokens"], x["gain"]) if isinstance(x, dict) else (x[0], x[1][0])
        return jnp.tanh(w[0][tokens] * gain[:, None, None]) @ w[1]

    whole = jacobian(lambda w: f(w, x).reshape(3, 8), params)
    kernel = ntklab.empirical_ntk(f, params, x, jax.tree.map(lambda a: a[:2], x))
    np.testing.assert_allclose(kernel, np.einsum("pcw,qcw->pq", whole, whole[:2]) / 8, atol=1e-12)
    with pytest.raises(Refusal, match="a row for each example"):
        ntklab.empirical_ntk(f, params, form(TOKENS[:3], normal(2)))


def test_an_npz_file_keeps_its_tokens_and_its_parts(tmp_path):
    x, y = (
        {"x.tokens": TOKENS.astype(np.uint8), "x.mask": TOKENS > 3},
        np.where(TOKENS > 3, TOKENS, -1),
    )
    np.savez(tmp_path / "a.npz", **x, y=y)
    task = ntklab.load_task(Data(tmp_path / "a.npz", as_is=True, train=2, test=1))
    assert task.x["tokens"].dtype == np.uint8 and task.x["mask"].dtype == bool
    assert set(map(tuple, task.x["tokens"])) < set(map(tuple, TOKENS))
    np.testing.assert_array_equal(
        task.y, np.where(task.x["mask"], task.x["tokens"].astype(int), -1)
    )
    assert (
        task.form.label_range == (-1, 19)
        and "{'mask': bool[4], 'tokens': int[4]}" in task.description
    )
    with pytest.raises(Refusal, match=r"set data.as_is"):
        ntklab.load_task(Data(tmp_path / "a.npz"))


def test_copies_of_test_rows_are_left_out_of_a_file_that_is_used_as_it_is(tmp_path):
    arrays = {"x_train/a": TOKENS, "y_train": TOKENS, "x_test/a": TOKENS[:5], "y_test": TOKENS[:5]}
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.warns(ntklab.NTKLabWarning, match="5 training rows"):
        task = ntklab.load_task(Data(tmp_path / "a.npz", as_is=True))
    np.testing.assert_array_equal(task.x["a"], TOKENS[5:])


def test_tokens_without_as_is_are_refused_by_that_name(tmp_path):
    training, y = Training(), normal(30, 2)
    with pytest.raises(Refusal, match=r"needs? whole numbers.* as_is"):
        checked(task_of(TOKENS, y), training, per_position=False)
    checked(task_of(TOKENS, y), training, cast=True, per_position=False)  # they are still whole
    np.savez(tmp_path / "a.npz", x=TOKENS, y=y)
    with pytest.raises(Refusal, match=r"casts its inputs to whole numbers.* as_is"):
        checked(ntklab.load_task(Data(tmp_path / "a.npz")), training, cast=True, per_position=False)


def test_a_model_may_have_more_outputs_than_the_labels_name_but_not_fewer():
    task = task_of(TOKENS, TOKENS, as_is=True)
    assert Setup.of(Model(bag, {"more": 3}), task, TRAINING, 4).y.shape == (20, 4 * 23)
    with pytest.raises(Refusal, match="a label 19, which lies beyond the 19 outputs"):
        checked(task, more=-1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Task({"a": TOKENS}, TOKENS, {"a": TOKENS}, TOKENS), "pass as_is=True"),
        (lambda: Task((TOKENS, TOKENS), TOKENS, TOKENS, TOKENS), "pass as_is=True"),
        (lambda: task_of(TOKENS, normal(30, 4, 2)), "pass as_is=True"),
        (lambda: Task([[1, 2], [3]], [0, 1], TOKENS, TOKENS, as_is=True), "pad them"),
        (lambda: Task(TOKENS, TOKENS, TOKENS[:, :3], TOKENS, as_is=True), r"int\[4\] for training"),
        (lambda: Task((TOKENS, TOKENS[1:]), TOKENS, TOKENS, TOKENS, as_is=True), "a row for each"),
        (lambda: task_of(TOKENS * 2**40, TOKENS, as_is=True), "beyond 32 bits"),
        (lambda: checked(task_of(TOKENS, TOKENS - 100 * (TOKENS < 3), as_is=True)), "with -1"),
        (lambda: checked(task_of(TOKENS, TOKENS / 1, as_is=True)), "class numbers of a whole type"),
        (lambda: checked(task_of(TOKENS, TOKENS, as_is=True), Training()), "to cross_entropy"),
        (lambda: checked(task_of(TOKENS, TOKENS > 9, classes=tuple("abcd"))), "several ones"),
        (lambda: ntklab.train(MLP(), task_of(TOKENS, TOKENS, as_is=True), 4), "leave out as_is"),
        (lambda: Data("a.npz", as_is=True, scaling="shared"), "remove data.scaling"),
        (lambda: ntklab.load_task(Data("digits", as_is=True)), "does not apply"),
    ],
)
def test_what_cannot_be_used_is_refused_by_its_cause(make, message):
    with pytest.raises(Refusal, match=message):
        make()


@pytest.mark.parametrize(("labels", "outputs"), [((0, 1, 2, -1), 3), ((0, 1, -1), 2), ((1, -1), 1)])
def test_a_users_loss_gets_class_numbers_unless_the_labels_are_signs(labels, outputs):
    task, training = (
        task_of(TOKENS, np.resize(labels, 30), as_is=True),
        Training(loss=summed_cross_entropy),
    )
    assert Setup.of(Model(bag, {"per_position": False}), task, training, 4).outputs == outputs
