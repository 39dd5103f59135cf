"""On settings drawn at random, each number is that of trained networks, or there is none.

`pytest -s -m slow tests/prediction/test_drawn_settings.py` prints each setting, and the counts.
"""

import os
from collections import Counter

import numpy as np
import pytest
from prediction.models import residual, small_tanh, trained, zero_head

import ntklab
from ntklab import MLP, Data, Model, SweepConfig, Training
from ntklab.data.sources import population_of
from ntklab.training.plan import Plan

pytestmark = pytest.mark.filterwarnings("ignore::ntklab.NTKLabWarning")
SERIES = int(os.environ.get("SERIES", 2))  # the method was developed on series 0 and 1
KINDS = [
    *("ntk", "mup", "standard", "catapult", "ntk", "mup", "user", "small error"),
    *("ntk", "mup", "standard", "fine-tuning", "rescaled", "adam"),
]


def drawn(number):
    """A config of the kind that has its turn."""
    rng, kind = np.random.default_rng([SERIES, number]), KINDS[number % len(KINDS)]

    def one_of(*values):
        return values[rng.integers(len(values))]

    has_classes = rng.random() < 0.3 and kind not in ("catapult", "small error")
    train, width = one_of(24, 48, 96), one_of(64, 256, 1024, 1024, 2048)
    data = Data(dim=one_of(6, 12), train=train, test=512, noise_var=one_of(0, 0, 0.1))
    data = Data("digits", train=train, test=512) if has_classes else data
    training = {"steps": one_of(60, 120, 200), "checkpoints": 5, "batch_size": one_of(None, 16)}
    training["loss"] = one_of("squared", "cross_entropy") if has_classes else "squared"
    by_sgd = {"momentum": one_of(0, 0, 0.9, 0.99)}
    by_adam = {"optimizer": "adam", "learning_rate": one_of(0.003, 0.01)}
    depth, activation = int(rng.integers(1, 7)), one_of("relu", "erf", "gelu")
    model = MLP(depth, activation, w_std=one_of(0.5, 2**0.5, 2**0.5, 2.0))
    width = min(width, 1024) if depth > 2 else width

    if kind in ("ntk", "standard", "mup", "adam"):
        name = one_of("ntk", "standard", "mup") if kind == "adam" else kind
        model = MLP(depth, activation, model.w_std, parameterization=name)
        is_adam = kind == "adam" or (kind == "mup" and rng.random() < 0.5)
        training |= by_adam if is_adam else by_sgd
        training |= {"output_scale": one_of(1, 1, 0.2)} if kind == "ntk" else {}
        training |= {"learning_rate": 0.001} if is_adam and name == "standard" else {}
    elif kind == "catapult":
        model = MLP(min(depth, 3))
        training |= {"batch_size": None, "relative_rate": one_of(2.3, 3.0)}
    elif kind == "small error":
        model, data = MLP(1), Data(dim=6, train=one_of(96, 160), test=512)
        training |= {"batch_size": None, "steps": 1000, "momentum": one_of(0, 0.5)}
    elif kind == "user":
        model, width = Model(small_tanh, {"spread": one_of(0.005, 0.05, 0.3)}), min(width, 1024)
        training |= by_sgd
    elif kind == "rescaled":
        options, width = {"dropout": one_of(0.0, 0.1)}, max(width, 1024)
        model = Model(residual, options, rescale=one_of("mup", "ntk"), base_width=32)
        training |= one_of({"learning_rate": 0.002}, by_adam | {"optimizer": "adamw"})
    else:
        sizes = population_of(data, 0).sweep_sizes()
        model, width = zero_head(64 if has_classes else sizes.dim, sizes.outputs, seed=number), 1
        training |= by_sgd
    settings = {"model": model, "data": data, "training": Training(**training)}
    return kind, SweepConfig(widths=(width,), base_seed=number, **settings)


def judged(number):
    """Predict a setting, and train it. Return counts, which say how its numbers fared."""
    kind, config = drawn(number)
    (width,), training, is_fine_tuning = config.widths, config.training, kind == "fine-tuning"
    plan = Plan(config.model, training, width, population_of(config.data, 0).sweep_sizes())
    work = training.steps * plan.network.layout.step_flops(plan.batch)
    seeds = 8 if is_fine_tuning else int(np.clip(1.5e12 // work, 10, 100))
    mean, error = (a.squeeze()[1:] for a in trained(config, seeds, resample=not is_fine_tuning))
    try:
        own = ntklab.predict(config).sel(width=width, step=mean.step).squeeze()
    except ntklab.Refusal as refusal:
        print(f"\n{number} {kind}: {refusal}")
        return Counter(settings=1)
    gap, has_number = abs(own.test_error - mean), own.test_error.notnull()
    is_close = gap <= 0.15 * mean + 2 * error
    is_covered = gap <= 2 * np.hypot(own.test_error_se, error) + 1e-6 * mean
    print(
        f"\n{number} {kind}, width {width}, {own.route[-1].item()}: {own.test_error[-1]:.3g} ± "
        f"{own.test_error_se[-1]:.2g}; networks {mean[-1]:.3g} ± {error[-1]:.2g}; "
        f"gaps {(own.test_error / mean - 1).values.round(2)}"
    )
    counts = Counter(settings=1, answered=int(has_number[-1]), numbers=int(has_number.sum()))
    counts.update(close=int(is_close.sum()), covered=int(is_covered.sum()))
    return counts + Counter([own.route[-1].item()])


@pytest.mark.slow
def test_each_number_is_the_networks_and_most_settings_get_one():
    counts = sum(map(judged, range(42)), Counter())
    print(dict(counts))
    assert counts["close"] == counts["numbers"]
    assert counts["answered"] >= 0.75 * counts["settings"]
    assert counts["covered"] >= 0.9 * counts["numbers"]
