"""A name of the user's is kept as it is, or refused before anything is stored."""

import subprocess
from dataclasses import replace

import jax
import pandas as pd
import pytest
from helpers import NTKLAB

import ntklab
from ntklab import Model, SweepConfig, Training

TINY = SweepConfig(widths=(8,), seeds=2, training=Training(3, 2, checkpoints=1))


def build(width, outputs, **options):
    def init(key, x):
        return {"_w": jax.random.normal(key, (8, width)), "v": jax.numpy.ones((width, outputs))}

    return init, lambda w, x: jax.numpy.tanh(x @ w["_w"]) @ w["v"] / width


@pytest.mark.parametrize("names", [["test_error_std"], ["act", "act_std"], ["_norm"], ["depth"]])
def test_a_probe_cannot_hide_another_variable_or_vanish(compute, tmp_path, names):
    training = replace(TINY.training, probes=(lambda now: dict.fromkeys(names, 1.0),))
    with pytest.raises(ntklab.Refusal, match=f"cannot make a variable named '{names[-1]}'"):
        compute(replace(TINY, training=training, grid={"model.depth": [1]}), tmp_path)
    assert not list(tmp_path.glob("cells/*"))


def test_a_parameter_that_begins_with_an_underscore_is_in_the_legend(compute):
    figure = ntklab.plots.weight_movement(compute(replace(TINY, model=Model(build), widths=(8, 9))))
    legends = filter(None, [*figure.legends, *(axes.get_legend() for axes in figure.axes)])
    assert {"_w", "v"} <= {text.get_text().strip() for each in legends for text in each.get_texts()}


def test_an_axis_with_a_slash_is_refused_before_training(compute, tmp_path):
    with pytest.raises(ntklab.Refusal, match="a/b"):
        compute(replace(TINY, model=Model(build), grid={"model.options.a/b": [1, 2]}), tmp_path)
    assert not list(tmp_path.iterdir())


def test_an_axis_that_looks_like_a_formula_is_text_in_the_csv(compute, tmp_path):
    compute(replace(TINY, model=Model(build), grid={"model.options.=1+1": [1]}), tmp_path)
    assert pd.read_csv(tmp_path / "summary.csv").columns[0] == "'=1+1"


@pytest.mark.parametrize("flags", [["--dry-run"], ["--training.batch-size", "8"]])
def test_ten_million_examples_are_refused_before_they_are_drawn(tmp_path, flags):
    capped = ["bash", "-c", 'ulimit -v 10000000; exec "$@"', "-", *NTKLAB]
    command = [*capped, "sweep", "--data.train", "10000000", *flags, "--out", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "data.train" in done.stderr and "MemoryError" not in done.stderr
