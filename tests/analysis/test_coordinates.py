"""Rescaled models across widths: the coordinate check, the verdict, and deliberate mistakes."""

import json
import re
import runpy
from dataclasses import replace

import numpy as np
import pytest
from helpers import TESTS, notes_on
from networks import architectures
from networks import plain_models as models

import ntklab

pytestmark = pytest.mark.filterwarnings("ignore:adam is not linear")
WIDTHS = 32, 128, 512
DIGITS = {"source": "digits", "train": 16, "test": 8}
CASES = {
    "convnet": (models.ConvNet, {}, None),
    "resnet": (models.ResNet, {}, None),
    "untied": (models.Transformer, {}, models.token_task()),
    "tied": (models.Transformer, {"tied": True}, models.token_task()),
}
ADAM = {"optimizer": "adam", "learning_rate": 1e-3, "steps": 3, "checkpoints": 1}


def swept(compute, case, to, training, seeds=4, widths=WIDTHS):
    build, options, task = CASES[case] if isinstance(case, str) else case
    keys = {"widths": widths, "seeds": seeds, "data": {} if task else DIGITS}
    training = {"loss": "cross_entropy", "checkpoints": 1} | training
    model = ntklab.Model(build, options, to, widths[0])
    return compute(ntklab.SweepConfig(model=model, training=training, **keys), data=task)


def exponents(run, name="preactivation_change"):
    logs = np.log(run[name].isel(step=-1)).mean("seed")
    return np.polyfit(np.log(run.width), logs.values, 1)[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_under_mup_every_layer_is_flat_and_as_written_some_layer_grows(compute, case):
    for training in ADAM, {"learning_rate": 1e-3, "steps": 3}:
        run = swept(compute, case, "mup", training)
        print(case, training, abs(exponents(run)).max())
        assert abs(exponents(run)).max() < 0.2 and "check passes" in " ".join(notes_on(run))
    written = exponents(swept(compute, case, None, ADAM | {"learning_rate": 1e-4}, seeds=2))
    print(case, "as written", written.max())
    assert written.max() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_ntk_scaling_is_lazy_and_mup_is_not(compute, case):
    widths = (16, 64, 256) if case.endswith("tied") else WIDTHS  # a transformer's kernel is costly
    runs = {
        to: swept(compute, case, to, {"steps": 100}, seeds=8, widths=widths)
        for to in ("ntk", "mup")
    }
    print(case, exponents(runs["ntk"], "kernel_drift"), ntklab.verify(runs["ntk"]).reasons)
    assert exponents(runs["ntk"], "kernel_drift") < -0.35
    assert [ntklab.verify(run).verdict for run in runs.values()] == ["lazy", "not lazy"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        (
            (models.Transformer, {"heads": 2}, models.token_task()),
            "after SelfAttention_0/key/kernel.*heads of this attention grow",
        ),
        (
            (models.Dense, {"mistake": "twice"}, None),
            "hidden/kernel fades.*already divides by √width",
        ),
    ],
)
def test_a_sweep_refuses_a_mistake_before_it_trains(compute, case, words):
    with pytest.raises(ntklab.Refusal, match=words):
        swept(compute, case, "mup", ADAM, seeds=1, widths=(16, 64))


@pytest.mark.slow
def test_a_latent_code_passes_under_mup_and_is_never_called_lazy_under_ntk_scaling(compute):
    def run(to, training):
        model, keys = ntklab.Model(architectures.latent, {}, to, 32), {"data": {"dim": 5}}
        return compute(ntklab.SweepConfig(model=model, training=training, widths=WIDTHS, **keys))

    under_mup = run("mup", ADAM)
    assert exponents(under_mup).min() < -0.25 and "check passes" in " ".join(notes_on(under_mup))
    with pytest.warns(ntklab.NTKLabWarning, match="at encode.*lazy at no width"):
        under_ntk = run("ntk", {"steps": 100})
    by_layer = dict(zip(under_ntk.layer.values, exponents(under_ntk), strict=True))
    assert by_layer["hidden"] < -0.35 and by_layer["encode"] > -0.15
    assert ntklab.verify(under_ntk).verdict != "lazy"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (models.Transformer, {"heads": 2, "scores": "size"}, models.token_task()),
        (models.Dense, {"mistake": "gate"}, None),
        (models.Dense, {"mistake": "tanh"}, None),
        (models.Transformer, {"dropout": 0.1}, models.token_task()),
    ],
)
def test_what_is_no_mistake_passes_without_a_warning(compute, case):
    run = swept(compute, case, "mup", ADAM, widths=(32, 64, 256))
    assert "check passes" in " ".join(ntklab.verify(run).reasons)


@pytest.mark.slow
def test_a_grid_over_the_ways_to_rescale(tmp_path, cli):
    source = f"{models.__file__}:Dense"
    words = "--widths 16 64 256 --seeds 4 --training.steps 50 --model.base-width 16 --workers 2"
    grid = "--grid", "model.rescale=none,ntk,mup"
    code, _, errors = cli(
        "sweep", "--model.source", source, *words.split(), *grid, "--out", tmp_path
    )
    assert code == 0, errors
    verdicts = {part.at["rescale"]: part.verdict for part in ntklab.verify(tmp_path).slices}
    assert (verdicts["ntk"], verdicts["mup"]) == ("lazy", "not lazy")
    first = ntklab.open_run(tmp_path).test_error.isel(width=0)
    assert (first == first[0]).all()


@pytest.mark.slow
def test_the_best_rate_transfers_under_mup_and_not_as_written(compute):
    example = runpy.run_path(str(TESTS.parent / "examples" / "mup.py"))
    config = example["tuning"].with_values(
        {"widths": (32, 64, 128, 256), "grid": {"model.rescale": ["mup", "none"]}}
    )
    run = compute(config, data=example["language_task"]())
    losses = run.test_error.isel(step=-1).fillna(np.inf).median("seed")
    best = losses.argmin("learning_rate")
    print(
        losses.to_series().unstack("learning_rate").round(2).to_string(), best.to_series().unstack()
    )
    assert set(best.sel(rescale="mup").values) <= set(range(1, len(example["RATES"]) - 1))
    moves = best.max("width") - best.min("width")
    assert moves.sel(rescale="mup") <= 1 < moves.sel(rescale="none")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "optimizer"),
    [({"one_key_head": True}, "adam"), ({"experts": 2}, "adam"), (None, "muon")],
    ids=["one key and value head", "experts", "muon"],
)
def test_the_best_rate_moves_by_at_most_two_over_eight_in_width(compute, options, optimizer):
    example = runpy.run_path(str(TESTS.parent / "examples" / "mup.py"))
    model = ntklab.Model(architectures.Llama, options, "mup", 32) if options else example["model"]
    rates = [2.0**-power for power in (range(10, 3, -1) if options else range(8, 1, -1))]
    config = ntklab.SweepConfig(
        model=model,
        training=replace(example["training"], optimizer=optimizer, compare=False),
        widths=(32, 96, 256),
        seeds=3,
        grid={"training.learning_rate": rates},
    )
    losses = compute(config, data=example["language_task"]()).test_error.isel(step=-1)
    losses = losses.fillna(np.inf).median("seed")
    best = losses.argmin("learning_rate").values
    print(losses.to_pandas().round(3).to_string(), np.take(rates, best))
    assert np.ptp(best) <= 1 and 0 < best.min() <= best.max() < len(rates) - 1


def test_the_check_and_the_best_rate_are_judged_along_the_depth(compute):
    """docs/mup.md shows the whole of this example, whose outcome the slow tests compare."""
    build = runpy.run_path(str(TESTS.parent / "examples" / "depth.py"))["build"]
    grid = {"model.options.depth": [2, 16], "training.learning_rate": [1e-4, 2e-4]}
    training = ntklab.Training(2, optimizer="adam", checkpoints=1, compare=False)
    model = ntklab.Model(build, {"divided": False})
    run = compute(ntklab.SweepConfig(model=model, training=training, widths=(16,), grid=grid))
    verdict = ntklab.verify(run)
    assert (verdict.rates[-1].along, verdict.rates[-1].sizes) == ("depth", (2, 16))
    (said,) = (reason for reason in verdict.reasons if "coordinate check" in reason)
    assert re.search(r"along depth fails: the change of .* grows as depth\^", said)


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    ("build", "widths", "is_cleared"),
    [
        (architectures.latent, (64,), False),
        pytest.param(architectures.capped, (32, 128), True, marks=pytest.mark.slow),
    ],
)
def test_a_run_of_the_earlier_rule_opens_with_a_warning_unless_it_passes_its_check(
    tmp_path, build, widths, is_cleared
):
    model, training = ntklab.Model(build, {}, "mup", 32), ADAM | {"compare": False}
    config = ntklab.SweepConfig(model=model, training=training, widths=widths, data={"dim": 5})
    ntklab.sweep(config, tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["scaling_rule"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    if is_cleared:
        assert ntklab.open_run(tmp_path).attrs["scaling_rule"] == 1
        assert ntklab.sweep(config, tmp_path).attrs["scaling_rule"] == 2
        return
    with pytest.warns(ntklab.NTKLabWarning, match="by its shapes alone"):
        run = ntklab.open_run(tmp_path)
    assert "by its shapes alone" in " ".join(notes_on(run))
    with pytest.raises(ntklab.Refusal, match="would be scaled otherwise"):
        ntklab.sweep(config, tmp_path)
