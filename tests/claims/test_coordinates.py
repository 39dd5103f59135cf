"""Rescaled models across widths: the coordinate check, the verdict, and deliberate mistakes."""

import re
import runpy

import numpy as np
import pytest
from families import plain_models as models
from helpers import TESTS, notes_on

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


@pytest.mark.parametrize(
    ("case", "words"),
    [
        pytest.param(
            (models.Transformer, {"heads": 2}, models.token_task()),
            "heads of the attention after SelfAttention_0/.* grow",
            marks=pytest.mark.slow,
        ),
        ((models.Dense, {"mistake": "tanh"}, None), r"readout a_readout/kernel: .*\(tanh\)"),
    ],
)
def test_a_mistake_that_the_program_shows_is_named_at_once_and_by_the_check(compute, case, words):
    with pytest.warns(ntklab.NTKLabWarning, match=words) as caught:
        run = swept(compute, case, "mup", ADAM, seeds=1, widths=(16, 64))
    doubt = next(str(each.message) for each in caught if re.search(words, str(each.message)))
    assert doubt in " ".join(ntklab.verify(run).reasons)


@pytest.mark.slow
def test_a_model_that_divides_by_the_root_of_its_width_is_named(compute):
    run = swept(compute, (models.Dense, {"mistake": "twice"}, None), "mup", ADAM)
    reasons = " ".join(ntklab.verify(run).reasons)
    assert (
        "check fails" in reasons and "fades" in reasons and "already divides by √width" in reasons
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        (models.Transformer, {"heads": 2, "scores": "size"}, models.token_task()),
        (models.Dense, {"mistake": "gate"}, None),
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
