"""`coordinate_check` and its command, on models that follow muP and on some that do not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from networks import architectures as models
from networks.architectures import TOKENS, VECTORS

import ntklab

WIDTHS = 32, 256


def check_of(build, x=VECTORS, **more):
    return ntklab.coordinate_check(build, x, 32, **({"outputs": 3, "widths": WIDTHS} | more))


def test_as_written_the_first_hidden_layer_breaks_and_rescaled_none_does():
    written, rescaled = (check_of(models.two_readouts, to=to) for to in (None, "mup"))
    assert (written.holds, written.first_broken) == (False, "hidden")
    assert "the change of hidden grows" in written.statement and "Rescaling" in written.statement
    expected = {"first": 0, "hidden": 1, "policy": 1, "value": 1}
    assert written.exponents == pytest.approx(expected, abs=0.3)
    assert rescaled.holds and rescaled.exponents == pytest.approx(
        dict.fromkeys(expected, 0), abs=0.2
    )
    sizes = {"first": 0, "hidden": 0, "policy": -0.5}
    assert {name: rescaled.size_exponents[name] for name in sizes} == pytest.approx(sizes, abs=0.2)
    labels = [text.get_text() for text in ntklab.plots.coordinate_check(written).legends[0].texts]
    assert "hidden (breaks first)" in labels


def by_hand(width, outputs):
    init, apply = models.ending(width, outputs, end=lambda f, x: f)

    def with_small_readout(key, x):
        params = init(key, x)
        return params | {"readout": params["readout"] * (32 / width) ** 0.5, "bias": jnp.zeros(3)}

    return with_small_readout, apply


@pytest.mark.parametrize(("power", "words"), [(1, "follows muP"), (2, "hidden fades")])
def test_ones_own_mup_is_checked_with_ones_own_rates(power, words):
    def optimizer(width):
        rates = {"first": 1, "bias": 1, "hidden": (32 / width) ** power, "readout": 32 / width}
        each = {name: optax.adam(1e-3 * rate) for name, rate in rates.items()}
        return optax.partition(each, {name: name for name in rates})

    check = check_of(by_hand, to=None, optimizer=optimizer)
    assert check.holds == (power == 1) and words in check.statement


@pytest.mark.slow
def test_a_layers_numbers_are_those_of_three_steps_by_hand():
    def build(width):
        def init(key, x):
            return {"first": jnp.ones((5, width)), "readout": jnp.ones((width, 1))}

        return init, lambda p, x: x @ p["first"] @ p["readout"]

    x = np.array([[1.0] * 5, [0.0] * 5])  # Adam moves each weight by its rate, all the same way
    check = ntklab.coordinate_check(build, x, 32, None, widths=WIDTHS, learning_rate=1e-4)
    np.testing.assert_allclose(check.sizes[:, :, 0] * 2**0.5, [[5, 5], [160, 1280]], 1e-5)
    np.testing.assert_allclose(check.changes[..., 0] * 2**0.5 / 3e-4, [[5, 5], [320, 2560]], 2e-3)


@pytest.mark.slow
def test_under_ntk_scaling_hidden_layers_fall_and_a_latent_code_is_reported():
    check = check_of(models.two_readouts, to="ntk", optimizer="sgd")
    assert check.holds and check.exponents["hidden"] == pytest.approx(-0.5, abs=0.15)
    check = check_of(models.latent, to="ntk", optimizer="sgd")
    assert check.holds and "encode moves by order 1" in check.statement
    assert check.exponents["encode"] == pytest.approx(0, abs=0.15)
    check = check_of(models.latent, optimizer="sgd")
    assert (check.holds, check.first_broken) == (False, "encode") and "saddle" in check.statement


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_long_sequences_do_not_hide_growing_heads_or_fail_a_right_model(optimizer):
    tokens = np.random.default_rng(0).integers(0, 20, (2, 256))
    for head in 8, None:
        check = check_of(
            lambda width, outputs, head=head: models.attention(width, outputs, head=head),
            tokens,
            optimizer=optimizer,
        )
        assert check.holds == bool(head), check.statement


@pytest.mark.slow
def test_tied_embeddings_under_ntk_scaling_stay():
    build = models.CASES["tied Llama"].build
    with jax.numpy_rank_promotion("allow"):
        assert check_of(build, TOKENS, to="ntk", outputs=20).holds


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"widths": (32, 64)}, "span a factor of 4"),
        ({"optimizer": "adan"}, "optimizer"),
        ({"optimizer": optax.lamb(0.1)}, "cannot be rescaled"),
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.1}, "only with a name"),
        ({"to": "mu"}, "to"),
    ],
)
def test_bad_arguments_are_refused(more, words):
    with pytest.raises(ntklab.Refusal, match=words):
        check_of(models.latent, **more)


@pytest.mark.parametrize(
    ("rescale", "code"),
    [((), 1), pytest.param(("--model.rescale", "mup"), 0, marks=pytest.mark.slow)],
)
def test_the_command(cli, tmp_path, rescale, code):
    source = tmp_path / "mine.py"
    source.write_text(
        "import jax\n"
        "def build(width, outputs):\n"
        "    def init(key, x):\n"
        "        shapes = {'=in': (x.shape[1], width), 'out': (width, outputs)}\n"
        "        return {n: jax.random.normal(key, s) / s[0] ** 0.5 for n, s in shapes.items()}\n"
        "    return init, lambda p, x: jax.nn.relu(x @ p['=in']) @ p['out']\n"
    )
    flags = *rescale, "--widths", 32, 256, "--out", tmp_path / "check"
    found, printed, errors = cli("coordinates", "--model.source", f"{source}:build", *flags)
    assert found == code and ("breaks muP" if code else "follows muP") in printed, errors
    table = pd.read_csv(tmp_path / "check" / "coordinate_check.csv")
    assert table.layer.tolist() == ["'=in", "out"] and (table.change_exponent[1] > 0.7) == code
    assert (tmp_path / "check" / "coordinate_check.png").exists()
    assert "--model.source" in cli("coordinates", "--out", tmp_path / "other")[2]
