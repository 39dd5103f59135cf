"""Muon: which arrays it takes, as which matrices, and how its steps go with the width."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from networks import architectures as models
from networks import plain_models

import ntklab
from ntklab.networks.scaling.muon import _axes_of


@pytest.mark.parametrize(
    ("shape", "growing", "terms", "axes"),
    [
        ((64, 128), (0, 1), 64, ((0,), (1,))),
        ((128, 64), (0, 1), 64, ((1,), (0,))),  # Equinox's
        ((64, 8, 8), (0, 1), 64, ((0,), (1, 2))),  # a query
        ((8, 8, 64), (0, 2), 64, ((0, 1), (2,))),  # attention's output
        ((2, 32, 64), (1, 2), 64, ((0, 1), (2,))),  # the same, for heads that grow
        ((3, 3, 64, 64), (2, 3), 576, ((0, 1, 2), (3,))),  # a convolution
        ((64, 32, 3, 3), (0, 1), 288, ((1, 2, 3), (0,))),
        ((4, 64, 64), (1, 2), 64, ((1,), (2,))),  # a stack of blocks or of experts
        ((4, 128, 512), (1, 2), 512, ((2,), (1,))),  # a stack of Equinox's
        ((6, 8, 8, 64), (1, 3), 64, ((1, 2), (3,))),
    ],
)
def test_an_array_is_the_matrix_that_its_product_uses(shape, growing, terms, axes):
    size = math.prod(shape[axis] for side in axes for axis in side)
    assert _axes_of(shape, growing, terms, size) == axes


@pytest.mark.slow
@pytest.mark.parametrize(("to", "factor"), [("mup", 1), ("ntk", 0.5)])
def test_hidden_matrices_get_orthogonal_updates_and_the_others_adams(to, factor):
    x = plain_models.token_task().x
    init, _, wrap = ntklab.rescale(plain_models.Transformer, x, 64, 16, to, outputs=11)
    with jax.numpy_rank_promotion("allow"):
        params, rng = init(jax.random.key(0))["params"], np.random.default_rng(0)
    gradients = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32), params)
    optimizer = wrap("muon", 0.1)
    with pytest.raises(ntklab.Refusal, match="consistent_rms changes how"):
        wrap("muon", 0.1, consistent_rms=0.2)
    with jax.numpy_rank_promotion("allow"):
        updates = optimizer.update(gradients, optimizer.init(params), params)[0]
    for name in "query", "out":
        matrix = updates["SelfAttention_0"][name]["kernel"].reshape(64, 64)
        singular = np.linalg.svd(matrix, compute_uv=False) / (0.1 * factor)
        assert 0.6 < singular[56] < singular[0] < 1.25
    for entrywise in updates["Embed_0"]["embedding"], updates["Dense_2"]["kernel"]:
        np.testing.assert_allclose(abs(entrywise), abs(entrywise).mean(), 1e-3)


@pytest.mark.parametrize(
    ("model", "hidden", "norms"),
    [
        (ntklab.MLP(parameterization="mup"), lambda p: p[1][0] / len(p[1][0]) ** 0.5, (1, 1)),
        pytest.param(
            ntklab.Model(models.ending), lambda p: p["hidden"], (1, 1), marks=pytest.mark.slow
        ),
        pytest.param(
            ntklab.Model(models.ending, {}, "ntk", 32),
            lambda p: p["hidden"],
            (1, 0.5),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_trains_first_step_has_the_spectral_norm_of_the_rule(model, hidden, norms):
    task = ntklab.load_task(ntklab.Data(dim=5, train=8, test=4))
    task = ntklab.Task(task.x, np.c_[task.y, -task.y], task.x_test, np.c_[task.y_test, task.y_test])
    training = ntklab.Training(1, None, 0.02, optimizer="muon", compare=False)
    for width, norm in zip((32, 128), norms, strict=True):
        trained = ntklab.train(model, task, width, training)
        change = hidden(trained.params) - hidden(trained.start)
        assert 0.65 < np.linalg.norm(change, 2) / (0.02 * norm) < 1.25


def test_a_model_without_a_width_is_refused_by_name():
    task, training = ntklab.load_task(ntklab.Data(dim=3)), ntklab.Training(optimizer="muon")
    apply, weights = lambda w, x: jnp.tanh(x @ w), jnp.ones((3, 1))
    with pytest.raises(ntklab.Refusal, match=r"pretrained.*another optimizer than muon"):
        ntklab.train(ntklab.Pretrained(apply, weights), task, training=training)
    fixed = ntklab.Model(lambda *_: (lambda key, x: jax.random.normal(key, (3, 1)), apply))
    with pytest.raises(ntklab.Refusal, match=r"the width changes nothing.*muon"):
        ntklab.train(fixed, task, 8, training)
