"""The description of any other network: a user's own, or a built-in one made of stax layers."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

from ntklab import checks, references
from ntklab.checks import Refusal
from ntklab.model.mlp import MLP, WIDTHS
from ntklab.model.parameterizations import AS_WRITTEN, Parameterization

# Each is a function in families/stax_models.py, with its default widths. A convolution has nine
# times the weights of a dense layer, and uses each of them many times.
BUILT_IN = {"convnet": (8, 16, 32, 64), "resnet": (32, 64, 128, 256, 512)}
SHAPE_KEYS = tuple(key for key in MLP().record() if key != "source")


@dataclass(frozen=True)
class Model:
    """Any JAX model, as a function of its width. It goes wherever an `MLP` does.

    `build(width, outputs, **options)` returns one of:

    - a pair of functions: `init(key, x)` gives the parameters for a batch x, and
      `apply(params, x)` gives the outputs, of shape (examples, outputs). The arrays of floats
      among the parameters are trained, and plain Python numbers are constants;
    - a Flax linen module;
    - a network of `ntklab.stax` layers, which brings its infinite-width kernel with it.

    Images come as (examples, height, width, channels), and other data as (examples, features).

    Attributes:
        source: The function `build`, its name as "file.py:build" or "package.module:build", or
            "convnet" or "resnet".
        options: Further keywords for `build`. The built-in models take those of `MLP`.

    >>> import ntklab
    >>> def build(width, outputs):
    ...     stax = ntklab.stax
    ...     return stax.serial(stax.Dense(width), stax.Erf(), stax.Dense(outputs))
    >>> task = ntklab.load_task(ntklab.Data())
    >>> trained = ntklab.train(ntklab.Model(build), task, width=64)
    >>> trained.predict(task.x_test).shape
    (128, 1)
    """

    source: str | Callable[..., Any] | references.Code
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    takes_images: ClassVar[bool] = True

    def __post_init__(self) -> None:
        source = partial(references.check, built_in=(MLP.source, *BUILT_IN))
        checks.check_fields(self, "model.", source=source, options=checks.table)
        if self.source == MLP.source:
            raise Refusal("the built-in MLP is ntklab.MLP(), and not a ntklab.Model")
        if not references.is_code(self.source):
            shape = _shape(self.options).record()
            object.__setattr__(self, "options", {key: shape[key] for key in SHAPE_KEYS})

    @property
    def shape(self) -> MLP | None:
        """The depth, activation and scales of a built-in model; None for a user's."""
        return None if references.is_code(self.source) else MLP(**self.options)

    @property
    def scaling(self) -> Parameterization:
        """Its row in the table of parameterizations."""
        return self.shape.scaling if self.shape else AS_WRITTEN

    @property
    def default_widths(self) -> tuple[int, ...]:
        """The widths of a sweep that names none."""
        return BUILT_IN[str(self.source)] if self.shape else WIDTHS

    @property
    def title(self) -> str:
        """What it is, for the title of a plot."""
        if self.shape:
            return f"A {self.source} {self.shape.shape_words}"
        name = references.name_of(self.source).removeprefix(f"{references.FROM_PYTHON}:")
        options = ", ".join(f"{key} = {value}" for key, value in self.options.items())
        return f"The model {name.rpartition('/')[2]}" + (f" ({options})" if options else "")

    def loaded(self, loader: references.Loader) -> "Model":
        """The same model, with the user's code loaded."""
        return replace(self, source=loader.load(self.source))

    def record(self) -> dict[str, Any]:
        """Its table in a config file."""
        keys = self.options if self.shape else {"options": self.options}
        return {"source": references.name_of(self.source), **keys}


AnyModel = MLP | Model


def _shape(keys: dict[str, Any]) -> MLP:
    for key in keys.keys() - set(SHAPE_KEYS):
        close = difflib.get_close_matches(key, SHAPE_KEYS, 1) or [checks.listed(SHAPE_KEYS)]
        raise Refusal(f"a built-in model has no option {key}; it takes {close[0]}")
    return MLP(**keys)


def with_keys(model: AnyModel, keys: dict[str, Any]) -> AnyModel:
    """`model`, with these keys of a config's [model] table changed."""
    source = keys.get("source", model.source)
    shape = {key: value for key, value in keys.items() if key in SHAPE_KEYS}
    options = checks.table("model.options", keys.get("options", {}))
    if references.is_code(references.check("model.source", source, (MLP.source, *BUILT_IN))):
        for key in shape:
            raise Refusal(
                f"model.{key} belongs to the built-in models; to pass it to "
                f"{references.name_of(source)}, set model.options.{key}"
            )
        return Model(source, model.record().get("options", {}) | options)
    kept = {key: value for key, value in model.record().items() if key in SHAPE_KEYS}
    merged = kept | options | shape
    return _shape(merged) if source == MLP.source else Model(source, merged)
