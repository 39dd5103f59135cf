"""A bad model is refused before any training, and the refusal names the cause."""

import traceback
from dataclasses import make_dataclass

import jax
import jax.numpy as jnp
import pytest
from helpers import normal

from ntklab import Model, Refusal, Task, Training, stax
from ntklab._util import references
from ntklab.training.setup import Setup

TASK = Task(normal(6, 3), normal(6, 2), normal(4, 3), normal(4, 2))
SOURCE = """
import jax.numpy as jnp

def build(width, outputs):
    init = lambda key, x: [jnp.ones((x.shape[1], width)), jnp.ones((width, outputs))]
    return init, lambda w, x: {}
"""


def check(source, other_width=None, **options):
    Setup.of(Model(source, options), TASK, Training(), 4).check(other_width)


def pair(apply, fill=jnp.ones):
    return lambda width, outputs: (lambda key, x: fill((3, outputs)), apply)


def linen(width, outputs):
    import flax.linen as nn

    return nn.Sequential([nn.Dense(width), nn.BatchNorm(True), nn.Dense(outputs)])


def equinox(width, outputs, layer):
    import equinox as eqx

    def init(key, x):
        middle = eqx.nn.Dropout() if layer == "dropout" else eqx.nn.BatchNorm(2, "p", mode="batch")
        return eqx.nn.Linear(3, outputs, key=key), middle

    return init, lambda model, x: jax.vmap(lambda x: model[1](model[0](x)), axis_name="p")(x)


def layers(width, outputs):
    return stax.serial(stax.Dense(width), stax.Dropout(0.5), stax.Dense(outputs))


def centred(w, x):
    return (x - x.mean(axis=0)) @ w


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.py:build", {}, "there is no file"),
        ("ntklab.absent:build", {}, "there is no module"),
        ("ntklab._util.checks:build", {}, "nothing named build; it defines Refusal"),
        (pair(lambda w, x: x @ w), {"depth": 3}, r"cannot be called with \(width, outputs, depth"),
        (lambda width, depth=3: None, {}, "its argument depth would get the number of outputs"),
        (make_dataclass("Net", ["hidden", "dropout"]), {}, "its argument dropout would get"),
        (make_dataclass("Net", ["hidden", "layers"]), {}, "its argument layers would get"),
        (make_dataclass("Net", ["hidden", "num_classes"]), {}, "must return a pair of functions"),
        (lambda width, outputs: None, {}, "must return a pair of functions"),
        (pair(lambda w, x: (x @ w)[:, 0]), {}, r"here \(3, 2\), but it gives shape \(3,\)"),
        (pair(lambda w, x: (x @ w, x)), {}, "but it gives tuple"),
        (pair(lambda w, x: x @ w / 0), {}, "not finite"),
        (pair(lambda w, x: x[:, :2], lambda shape: ()), {}, "nothing to train"),
        (pair(centred), {}, "batch statistics"),
        (pair(centred, jnp.zeros), {}, "batch statistics"),
        (equinox, {"layer": "batch"}, "batch statistics"),
        (pair(lambda w, x, key: x @ w), {}, "dropout"),
        (equinox, {"layer": "dropout"}, "dropout"),
        (layers, {}, "dropout"),
        ("convnet", {}, "needs images"),
    ],
)
def test_a_bad_model_is_refused_by_its_cause(source, options, message):
    with pytest.raises(Refusal, match=message):
        check(source, **options)


def test_a_width_that_changes_nothing_is_refused_only_if_widths_vary():
    build = pair(lambda w, x: x @ w)
    check(build)
    with pytest.raises(Refusal, match="the width changes nothing"):
        check(build, other_width=8)


def test_running_averages_are_constants():
    network = Setup.of(Model(linen), TASK, Training(), 4).network
    assert network.layout.count() - network.layout.count(trained_only=True) == 8
    assert not network.has_modes


def test_an_error_in_the_users_file_keeps_its_traceback_until_the_file_is_mended(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(SOURCE.format("x @ w[0] @ w[int('one')]"))
    with pytest.raises(ValueError, match="invalid literal") as caught:
        check(f"{path}:build")
    assert not isinstance(caught.value, Refusal)
    assert references.USERS_CODE in caught.value.__notes__
    assert (str(path), 6) in [(f.filename, f.lineno) for f in traceback.extract_tb(caught.tb)]
    path.write_text(SOURCE.format("x @ w[0] @ w[1]"))
    check(f"{path}:build", other_width=8)
