"""What a report, a note or a title says is true of the run that it is about."""

import numpy as np
import pytest
from helpers import notes_on
from markupsafe import Markup

import ntklab
from ntklab import MLP, CurveConfig, SweepConfig
from ntklab.plots.words import title_of
from ntklab.report import page
from ntklab.report.by_kind import tables_of


@pytest.fixture
def text_of(monkeypatch):
    monkeypatch.setattr(page, "_embedded", lambda *_: "")
    return lambda run: Markup(page.render(run)).striptags()


def build(width, outputs):
    def init(key, x):
        return {"w": np.full((x.shape[1], width), 0.1), "v": np.full((width, outputs), 0.1)}

    return init, lambda params, x: x @ params["w"] @ params["v"] / width


def test_a_run_from_python_gives_no_command_and_one_account_of_its_data(compute, text_of):
    task = ntklab.load_task(ntklab.Data(dim=4))
    training = {"steps": 2, "checkpoints": 1, "learning_rate": 1 / 60}
    config = SweepConfig(model=ntklab.Model(build), widths=(4,), seeds=1, training=training)
    run = compute(config, data=task)
    text = text_of(run)
    assert "Its data and its model.source came from Python" in text and "ntklab sweep -" not in text
    assert "drawn at random" in text and "your own two sets" not in text
    assert title_of(run) == "A network on the given data, by gradient descent (η = 0.0167)"
    assert "Seeds that diverged" not in text


def test_a_grid_says_at_which_setting_its_networks_diverge(compute):
    grid = {"training.relative_rate": [0.5, 50]}
    run = compute(SweepConfig(widths=(8,), seeds=1, training={"steps": 20}, grid=grid))
    diverging = [note for note in notes_on(run) if "diverge" in note]
    of_networks, *of_theory = diverging
    assert of_networks.startswith("At relative_rate = 50: All 1 of the networks diverged")
    assert of_theory[-1].startswith("On the theory's line at relative_rate = 50, width 8")
    assert all(note.startswith("On the theory's line at relative_rate") for note in of_theory)
    counts = tables_of(run.sel(relative_rate=50))[-1]
    assert counts.rows == [["networks", "1"], ["linear twins", "1"], ["limit twins", "1"]]


def test_a_curve_that_diverges_names_the_key_that_was_set(compute):
    training = {"relative_rate": 50, "steps": 50}
    run = compute(CurveConfig(samples=(10,), trials=1, widths=(8,), training=training))
    (note,) = [note for note in notes_on(run) if "diverged" in note]
    assert note.endswith("Lower training.relative_rate.")


def test_a_watch_defines_its_loss_by_the_watched_examples(text_of):
    x = np.eye(3, dtype="float32")
    watch = ntklab.Watch(lambda w, x: x @ w, np.ones((3, 1), "float32"), x, np.zeros((3, 1)))
    watch(np.full((3, 1), 0.9, "float32"), 1)
    assert "watched examples" in watch.history.train_loss.description
    assert "mean loss on the watched examples" in text_of(watch.history)


@pytest.mark.parametrize("keywords", [{"kind": "nngp"}, {"width": 8}])
def test_the_spectrum_of_a_function_refuses_what_it_cannot_use(keywords):
    ntklab.sphere_spectrum(MLP(), 5, 3, **keywords)
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} applies only to an MLP"):
        ntklab.sphere_spectrum(np.exp, 5, 3, **keywords)
