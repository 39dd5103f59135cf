"""What a run trained, in words for its titles and its report.

A run is a result as an xarray dataset, with its config in the attributes. Only a watch, which
records the user's own training loop, has no config class. A grid varies some keys of the config,
each along a dimension of the dataset.
"""

import json
import re
from pathlib import PurePath

import xarray as xr

from ntklab._util import references
from ntklab._util.notes import setting_words
from ntklab.analysis.datasets import config_of, grid_dims
from ntklab.config.descriptions.custom import RESCALING_KEYS
from ntklab.config.kinds import is_fine_tuning, kind_of


def what_was_trained(run: xr.Dataset) -> str:
    """Describe a run's model, data and training, without the keys that its grid varies.

    For example: An MLP of depth 2 (relu, ntk) on the sphere (d = 8), by gradient descent.
    """
    if kind_of(run).config is None:
        name = json.loads(run.attrs["config"])["f"]
        subject = "A network" if name == "lambda" else f"A network ({name})"
        return f"{subject}, in its own training loop"
    config, varied = config_of(run), grid_dims(run)
    model, data, training = config.model, config.data, config.training
    name, record = model.title, model.record()
    if is_fine_tuning(run):
        name = re.sub(r"^(The|A) ", r"\1 pretrained ", name)
    if {*record, *record.get("options", ()), *RESCALING_KEYS} & set(varied):
        name = "Networks" if "source" in varied else model.traits.noun
    source = {
        "sphere": f"the sphere (d = {data.dim})",
        "arrays": "the given data",
        "task": "the given data",
    }.get(data.source, PurePath(data.source).name)
    method = references.name_of(training.optimizer).rpartition(":")[2]
    if training.is_sgd:
        method = "SGD" if training.batch_size else "gradient descent"
    details = {
        "batch_size": training.batch_size and f"batch {training.batch_size}",
        "momentum": training.momentum and f"momentum {training.momentum:g}",
        "output_scale": training.output_scale != 1 and f"α = {training.output_scale:g}",
        "learning_rate": training.learning_rate and f"η = {training.learning_rate:.3g}",
        "relative_rate": training.relative_rate and f"η = {training.relative_rate:.3g} / λ_max",
        "weight_decay": training.decay and f"decay {training.decay:g}",
        "schedule": training.is_scheduled and "a schedule",
        "trainable": training.trainable and f"training only {', '.join(training.trainable)}",
        "loss": training.loss != "squared" and training.loss_function.label,
        "noise_var": data.noise_var and f"label noise {data.noise_var:g}",
        "flip": data.flip and f"{data.flip:.0%} of labels flipped",
        "resample": data.resample and "a training set for each seed",
    }
    if hasattr(config, "ridge"):  # the theory of regression depends on these, so 0 is shown too
        details["noise_var"] = not data.flip and f"label noise {data.noise_var:g}"
        details["ridge"] = f"ridge {config.ridge:g}"
        source += f" (d = {int(run.input_dim)})" if "input_dim" in run else ""
    shown = [text for key, text in details.items() if text and key not in varied]
    where = "" if {"source", "dim"} & set(varied) else f" on {source}"
    how = "" if {"optimizer", "batch_size"} & set(varied) else f", by {method}"
    across = f"; a grid over {', '.join(varied)}" if varied else ""
    return f"{name}{where}{how}" + (f" ({', '.join(shown)})" if shown else "") + across


def title_of(run: xr.Dataset) -> str:
    """The title of a run's plots: the name that the user gave it, or else what was trained."""
    is_named = run.attrs.get("title") or " --name" in run.attrs.get("command", "")
    if not is_named:
        return what_was_trained(run)
    selected = [str(name) for name in run.coords if not run[name].dims]
    fixed = {name: run[name].item() for name in selected if name not in ("width", "seed", "step")}
    return run.attrs["name"] + (f" ({setting_words(fixed)})" if fixed else "")
