"""The [model] section of a config: which family `model.source` names, and that family's keys.

A family is a subclass of `Architecture`, which describes a network apart from its width. A source
is a built-in name in FAMILIES, or the user's code: a function, or its name as "file.py:build".
"""

from typing import Any

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab.config.descriptions.architecture import Architecture
from ntklab.config.descriptions.custom import ONLY_YOURS, RESCALING_KEYS, Model
from ntklab.config.descriptions.mlp import MLP

# To add a family, add a row with its `Architecture`. A user's own code is always a `Model`.
FAMILIES: dict[str, type[Architecture]] = {
    "mlp": MLP,
    "convnet": Model,
    "resnet": Model,
}
MODEL_KEYS = ("source", *MLP.key_names(), "options", *RESCALING_KEYS)


def model_with_keys(model: Architecture, keys: dict[str, Any]) -> Architecture:
    """`model`, with these keys of the [model] section changed.

    If the source changes, the keys that the two built-in models have in common carry over.
    """
    source = references.check("model.source", keys.get("source", model.source), FAMILIES)
    options = checks.table("model.options", keys.get("options", {}))
    named = {name: value for name, value in keys.items() if name in MLP.key_names()}
    before = model.record()
    if references.is_code(source):
        if "parameterization" in named:
            raise Refusal(
                "model.parameterization belongs to the built-in models; for your own, set "
                "model.rescale to mup or ntk"
            )
        for name in named:
            raise Refusal(
                f"model.{name} belongs to the built-in models; to pass it to "
                f"{references.name_of(source)}, set model.options.{name}"
            )
        rescaling = {
            name: value for name, value in (before | keys).items() if name in RESCALING_KEYS
        }
        return Model(source, before.get("options", {}) | options, **rescaling)
    if keys.get("rescale") or "base_width" in keys:
        raise Refusal(ONLY_YOURS)
    family = FAMILIES[source]
    if source == model.source:
        before |= before.get("options", {})
    kept = {name: value for name, value in before.items() if name in family.key_names()}
    return family.from_keys(source, kept | options | named)
