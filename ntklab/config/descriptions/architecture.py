"""The description of a network apart from its width, and what its family can do.

A family is a subclass of `Architecture`. The rest of ntklab never asks which family a model belongs
to. It reads the model's `traits` and `scaling`, and `networks.registry` builds its network.
"""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

from ntklab._util import checks, references
from ntklab._util.checks import Refusal
from ntklab.config.descriptions.parameterizations import AS_WRITTEN, Parameterization

WIDTHS = (32, 64, 128, 256, 512, 1024)
Made = TypeVar("Made")


class Traits(NamedTuple):
    """What the networks of a description can do. The defaults claim nothing.

    Attributes:
        noun: What a plot's title calls it, such as "An MLP".
        details: What follows that in the title, such as " of depth 2".
        default_widths: The widths of a sweep that names none.
        takes_images: Whether it gets images as (height, width, channels), and not flattened.
        uses_image_shape: Whether it may treat those three axes differently from each other.
        needs_images: Whether flat examples are refused.
        takes_any_input: Whether it can be given tokens and trees, and may have outputs at several
            positions.
        expects_unit_inputs: Whether it is scaled for inputs whose root mean square is about 1.
        is_cheap_to_size: Whether its parameters can be counted at any width and input dimension
            without tracing it.
        is_smooth: Whether it is known to have no kink, such as ReLU's.
        has_known_limit: Whether `scaling` says how its analytic (infinite-width) kernel depends on
            the width.
        has_spectrum: Whether `sphere_spectrum` can give its kernel's eigenvalues on the sphere.
        has_finite_width_spectrum: Whether `sphere_spectrum` takes it with `finite_width`.
        layer_exponents: For a chain of dense layers: in lazy training, each layer's relative
            change goes as the width to this power. The readout is last.
    """

    noun: str
    details: str = ""
    default_widths: tuple[int, ...] = WIDTHS
    takes_images: bool = False
    uses_image_shape: bool = False
    needs_images: bool = False
    takes_any_input: bool = False
    expects_unit_inputs: bool = False
    is_cheap_to_size: bool = False
    is_smooth: bool = False
    has_known_limit: bool = False
    has_spectrum: bool = False
    has_finite_width_spectrum: bool = False
    layer_exponents: tuple[float, ...] = ()


@dataclass(frozen=True)
class Architecture(ABC):
    """Base class for descriptions of networks.

    A subclass is a frozen dataclass, whose fields are its keys in a config. Its attribute `source`
    is its name in `model.source`.
    """

    source: ClassVar[Any]

    @property
    @abstractmethod
    def traits(self) -> Traits:
        """What its networks can do."""

    @property
    def scaling(self) -> Parameterization:
        """How ntklab scales it with the width. By default ntklab adds no scaling."""
        return AS_WRITTEN

    @property
    def title(self) -> str:
        """What it is, for the title of a plot."""
        return self.traits.noun + self.traits.details

    @classmethod
    def key_names(cls) -> tuple[str, ...]:
        """The keys that a config can give to a built-in model of this family."""
        return tuple(key.name for key in fields(cls))

    @classmethod
    def from_keys(cls, source: str, keys: dict[str, Any]) -> "Architecture":
        """The built-in model named `source`, with these values of its keys."""
        for name in set(keys) - set(cls.key_names()):
            hint = checks.did_you_mean(name, cls.key_names())
            raise Refusal(f"this built-in model has no option {name}; {hint}")
        return cls(**keys)

    def functions(self, width: int, outputs: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """`init(key, x)` and `apply(params, x)` at this width. Import JAX only in here."""
        raise NotImplementedError(f"{type(self).__name__} gives no functions")

    def loaded(self, loader: references.Loader) -> "Architecture":
        """This description with the user's code loaded. A built-in model has none to load."""
        return self

    def kept(self, make: Callable[[Any, Any], Made], spec: Hashable) -> Made:
        """`make(self, spec)`, cached. A user's model drops the cache along with its loaded code."""
        return _of_built_in(make, self, spec)  # type: ignore[no-any-return]

    def record(self) -> dict[str, Any]:
        """The [model] section of a config file that describes it."""
        return {"source": self.source, "options": asdict(self)}


@lru_cache(maxsize=256)
def _of_built_in(make: Callable[[Any, Any], Any], model: Architecture, spec: Hashable) -> Any:
    return make(model, spec)


def check_model(name: str, value: Any) -> Architecture:
    """Return `value`, if it describes a network."""
    checks.not_torch(name, value)
    if not isinstance(value, Architecture):
        raise Refusal(f"{name} must be a ntklab.MLP or a ntklab.Model, not {reprlib.repr(value)}")
    return value


def kernel_width(model: Architecture, width: int | None, kind: str) -> int:
    """The width at which to build a model's "ntk" or "nngp" kernel: 1 if any width would do."""
    checks.choice("kind", kind, ("ntk", "nngp"))
    if width is not None:
        return checks.whole("width", width)
    if not model.traits.has_known_limit:
        raise Refusal("the kernel of your own model may depend on its width; pass width=")
    if kind == "ntk" and not model.scaling.unit_weights:
        raise Refusal("the NTK of the standard parameterization grows with width; pass width=")
    return 1
