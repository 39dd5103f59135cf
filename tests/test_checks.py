import numpy as np
import pytest
from helpers import TESTS, normal

import ntklab
from ntklab import MLP, CurveConfig, Data, Slurm, SweepConfig, Training

X = normal(12, 2)
MASKED = np.ma.masked_greater(X, 1)
LEVELS = ntklab.Spectrum.from_eigenvalues([1.0], [1])
MISTAKES = [
    (lambda out: ntklab.analytic_ntk(MLP(), MASKED), "masked"),
    (lambda out: ntklab.sweep(SweepConfig(), out, data=(MASKED, X[:, 0])), "x in .* masked"),
    (lambda out: ntklab.sweep(SweepConfig(), out, data=(X, MASKED)), "y in .* masked"),
    (lambda out: ntklab.sweep(SweepConfig(data=Data("arrays")), out), "from Python"),
    (lambda out: ntklab.sweep(CurveConfig(), out), "must be a ntklab.SweepConfig"),
    (lambda out: ntklab.load_task("digits"), "must be a ntklab.Data"),
    (lambda out: ntklab.train(MLP(), (X, X), 8), "must be a ntklab.Task"),
    (lambda out: ntklab.learning_curve(MLP(), [1], [10]), "must be a ntklab.Spectrum"),
    (lambda out: ntklab.learning_curve(LEVELS, {2: 1}, [10]), "real numbers"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES)
def test_a_mistake_in_python_is_named(call, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        call(tmp_path)


def test_slurm_keys_without_slurm_are_pointed_out(compute):
    config = SweepConfig(widths=(8,), seeds=1, training=Training(steps=2), slurm=Slurm(gpus=1))
    with pytest.warns(ntklab.NTKLabWarning, match="executor slurm"):
        compute(config)


def test_a_run_is_summarized_from_its_folder():
    assert ntklab.summarize(TESTS / "reference" / "run-v1").width.tolist() == [8, 16]
