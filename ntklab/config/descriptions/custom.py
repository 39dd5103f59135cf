"""Descriptions of networks other than the MLP: a user's own, or the built-in convnet and resnet.

A description (`Architecture`) says what a network is apart from its width. A user's function is
given as itself or by a name such as "file.py:build". Once loaded it is a `references.Code`, whose
dict `made` caches what has been built from it.
"""

from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from ntklab._util import checks, references
from ntklab._util.checks import Refusal, key
from ntklab.config.descriptions.architecture import Architecture, Made, Traits
from ntklab.config.descriptions.mlp import MLP
from ntklab.config.descriptions.parameterizations import (
    AS_WRITTEN,
    RESCALED_OUTPUT,
    Parameterization,
    rescaled,
)

# Each is a function in networks/adapters/stax_models.py, with its default widths. A convolution has
# nine times the weights of a dense layer, and uses each of them many times.
BUILT_IN = {"convnet": (8, 16, 32, 64), "resnet": (32, 64, 128, 256, 512)}
RESCALING_KEYS = ("rescale", "base_width")
ONLY_YOURS = "model.rescale is for your own model; a built-in one takes model.parameterization"


@dataclass(frozen=True)
class Stateful:
    """A network with a state, such as running statistics, or with a training mode, as for dropout.

    A `Model`'s `build` may return it. The state is never trained, decayed or differentiated.
    `Trained.params` and `Trained.start` are then pairs (params, state).

    Attributes:
        init: `init(key, x)` gives (params, state) for a batch x. The state may be any tree.
        apply: `apply(params, state, x, key, training)` gives (outputs, new state). If `training` is
            False, it must treat each example by itself, and use no key. `training` is a plain bool.

    >>> import jax, ntklab
    >>> def build(width, outputs):
    ...     def init(key, x):
    ...         w, v = jax.random.split(key)
    ...         shapes = (x.shape[1], width), (width, outputs)
    ...         return list(map(jax.random.normal, (w, v), shapes)), {}
    ...     def apply(params, state, x, key, training):
    ...         h = jax.nn.relu(x @ params[0]) / width**0.5
    ...         if training:
    ...             h = h * jax.random.bernoulli(key, 0.9, h.shape) / 0.9
    ...         return h @ params[1], state
    ...     return ntklab.Stateful(init, apply)
    """

    init: Callable[..., tuple[Any, Any]]
    apply: Callable[..., tuple[Any, Any]]

    def __post_init__(self) -> None:
        if not (callable(self.init) and callable(self.apply)):
            raise Refusal("ntklab.Stateful takes two functions, init and apply")


@dataclass(frozen=True)
class Model(Architecture):
    """Any JAX or PyTorch model, as a function of its width. It goes wherever an `MLP` does.

    `build(width, outputs, **options)` returns one of:

    - a pair of functions: `init(key, x)` gives the parameters for a batch x, and
      `apply(params, x)` gives the outputs, of shape (examples, outputs). The arrays of floats
      among the parameters are trained, and plain Python numbers are constants;
    - a Flax linen module, which may have BatchNorm and Dropout;
    - a Flax NNX module, if `build` has a keyword `rngs`, which then gets `nnx.Rngs`;
    - a PyTorch module without a training mode. `build` is called under each network's own seed;
    - a `Stateful`, for any other model that has running statistics or draws random numbers;
    - a `Pretrained`, which starts from given weights;
    - a network of `ntklab.stax` layers, which brings its infinite-width kernel with it.

    Images come as (examples, height, width, channels), with the channels first for PyTorch, or flat
    if the model takes only that. Other data come as (examples, features). In a task with `as_is`,
    the inputs come unchanged, and the outputs may have axes of positions.

    Attributes:
        source: The function `build`, its name as "file.py:build" or "package.module:build", or
            "convnet" or "resnet".
        options: Further keywords for `build`. The built-in models take those of `MLP`.
        rescale: Your own model: scale it with the width as mup or ntk does. Omitted: it is as you
            wrote it.
        base_width: With rescale: the width at which the model is as you wrote it.

    >>> import ntklab
    >>> def build(width, outputs):
    ...     stax = ntklab.stax
    ...     return stax.serial(stax.Dense(width), stax.Erf(), stax.Dense(outputs))
    >>> task = ntklab.load_task(ntklab.Data())
    >>> trained = ntklab.train(ntklab.Model(build), task, width=64)
    >>> trained.predict(task.x_test).shape
    (128, 1)
    """

    source: str | Callable[..., Any] | references.Code  # type: ignore[misc]
    options: dict[str, Any] = key(dict, checks.table)
    rescale: str | None = key(None, checks.choice, options=tuple(RESCALED_OUTPUT))
    base_width: int = key(64, checks.whole)

    def __post_init__(self) -> None:
        if self.source == MLP.source:
            raise Refusal("the built-in MLP is ntklab.MLP(), and not a ntklab.Model")
        references.check("model.source", self.source, BUILT_IN)
        checks.check_keys(self, "model.")
        if not references.is_code(self.source):  # write out the defaults
            if self.rescale:
                raise Refusal(ONLY_YOURS)
            keys = MLP.from_keys(MLP.source, self.options).record()
            object.__setattr__(self, "options", {name: keys[name] for name in MLP.key_names()})

    @property
    def like_mlp(self) -> MLP | None:
        """An MLP with a built-in model's depth, activation and scales; None for a user's model."""
        return None if references.is_code(self.source) else MLP(**self.options)

    @property
    def traits(self) -> Traits:
        if mlp := self.like_mlp:
            return Traits(
                noun=f"A {self.source}",
                details=mlp.traits.details,
                default_widths=BUILT_IN[str(self.source)],
                takes_images=True,
                uses_image_shape=self.source == "convnet",
                needs_images=self.source == "convnet",
                expects_unit_inputs=True,
                is_smooth=mlp.traits.is_smooth,
                has_known_limit=True,
            )
        place, _, name = references.short_name(self.source).rpartition(":")
        if name in ("build", "lambda"):  # these say nothing, and a file's name may
            name = "" if place == references.FROM_PYTHON else place.removesuffix(".py")
        options = ", ".join(f"{name} = {value}" for name, value in self.options.items())
        details = f" ({options})" if options else ""
        if self.rescale:
            how = "muP" if self.rescale == "mup" else "NTK scaling"
            details += f" ({how}, base width {self.base_width})"
        return Traits(
            f"The model “{name}”" if name else "A network",
            details,
            takes_images=True,
            uses_image_shape=True,
            takes_any_input=True,
        )

    @property
    def scaling(self) -> Parameterization:
        if self.rescale:
            return rescaled(self.rescale, self.base_width)
        return self.like_mlp.scaling if self.like_mlp else AS_WRITTEN

    @classmethod
    def key_names(cls) -> tuple[str, ...]:
        return MLP.key_names()

    @classmethod
    def from_keys(cls, source: str, keys: dict[str, Any]) -> "Model":
        return cls(source, keys)

    def loaded(self, loader: references.Loader) -> "Model":
        return Model(loader.load(self.source), self.options, self.rescale, self.base_width)

    def kept(self, make: Callable[[Any, Any], Made], spec: Hashable) -> Made:
        if not isinstance(self.source, references.Code):
            return super().kept(make, spec)
        made, key = self.source.made, (make, repr(self.record()), spec)
        return made[key] if key in made else made.setdefault(key, make(self, spec))  # type: ignore[no-any-return]

    def record(self) -> dict[str, Any]:
        keys = self.options if self.like_mlp else {"options": self.options}
        if self.rescale or self.base_width != Model.base_width:
            keys = keys | {"rescale": self.rescale, "base_width": self.base_width}
        return {"source": references.name_of(self.source), **keys}


@dataclass(frozen=True, eq=False)
class _Builder:
    """The `build` of a `Pretrained`. As in a `functools.partial`, `func` gives it its name."""

    func: Callable[..., Any]
    params: Any

    def __call__(self, width: int, outputs: int) -> "_Builder":
        return self


class Pretrained(Model):
    """A function with weights to start from. It goes wherever a `Model` does, and has no width.

    A `Model`'s `build` may return one too. Training keeps its initial function, whatever
    `training.center` says, and `verify` judges it by how large its changes are.

    Args:
        f: `f(params, x)` gives the outputs for a batch x, in evaluation mode.
        params: The weights w₀, as any tree that f takes. A copy is kept. Their arrays of floats are
            trained, or those that `training.trainable` names.

    >>> import jax.numpy as jnp, ntklab
    >>> task = ntklab.load_task(ntklab.Data(dim=3))
    >>> model = Pretrained(lambda w, x: jnp.tanh(x @ w), jnp.ones((3, 1)) / 3)
    >>> trained = ntklab.train(model, task, training=ntklab.Training(steps=20))
    >>> bool(trained.history.linearization_error[-1] > 0)
    True
    """

    def __init__(self, f: Callable[[Any, Any], Any], params: Any) -> None:
        checks.not_torch("f", f)
        if not callable(f):
            raise Refusal(
                f"ntklab.Pretrained takes a function f(params, x), not {type(f).__name__}; for an "
                "MLP, pass functools.partial(ntklab.apply, net)"
            )
        super().__init__(_Builder(f, deepcopy(params)))

    def __repr__(self) -> str:
        return f"Pretrained({references.short_name(self.source).rpartition(':')[2]}, ...)"

    @property
    def traits(self) -> Traits:
        return super().traits._replace(default_widths=(1,))


def given_weights(built: Any) -> tuple[Callable[..., Any], Any] | None:
    """(f, params), if what a `build` returned stands for a `Pretrained`; otherwise None."""
    builder = built.source if isinstance(built, Pretrained) else built
    return (builder.func, builder.params) if isinstance(builder, _Builder) else None
