"""The losses. `config.training.LOSSES` names them, and `Training.loss_function` gives one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ntklab._util import references
from ntklab.config.descriptions.activations import special_functions


class Loss(NamedTuple):
    """A loss ℓ(f, y). Training minimizes the cost `share` · Σ ℓ over the batch.

    What is reported, as `train_loss` and `test_error`, is the mean of ℓ.

    Attributes:
        label: Its name on the axis of a plot.
        per_example: ℓ for each example, from outputs f and labels y of shape (examples, outputs).
            A built-in one takes NumPy's arrays and JAX's alike, and keeps any axes of positions.
        share: The factor on the sum, such as the ½ of squared error.
        curvature: A bound on the cost's second derivative in f. It sets the default learning rate.
            It is None for a user's loss, whose curvature is measured on the labels.
        needs_classes: Whether f are logits, and y must be probabilities of classes.
        is_squared_error: Whether ℓ is Σ (f - y)², the only loss that the closed-form theory covers.
    """

    label: str
    per_example: Callable[[Any, Any], Any]
    share: float
    curvature: float | None
    needs_classes: bool = False
    is_squared_error: bool = False

    @property
    def is_users(self) -> bool:
        """Whether it is the user's own function."""
        return isinstance(self.per_example, _UsersFunction)


@dataclass(frozen=True)
class _UsersFunction:
    """Calls a user's loss, which `code` wraps as a `references.Code`.

    Two instances with equal `code` are equal, and so share compiled programs.
    """

    code: Any

    def __call__(self, f: Any, y: Any) -> Any:
        with references.users_code():
            return self.code.value(f, y)


def users_loss(code: Any) -> Loss:
    """The loss whose ℓ is a user's function. It can be computed only if `code` is loaded."""
    return Loss(references.name_of(code).rpartition(":")[2], _UsersFunction(code), 1.0, None)


def _squared_error(f: Any, y: Any) -> Any:
    return ((f - y) ** 2).sum(axis=-1)


def _cross_entropy(f: Any, y: Any) -> Any:
    """-Σ_c y_c log softmax(f)_c

    The library's log_softmax lets no gradient pass through max(f). That gradient would be 0 / 0
    where XLA computes f twice, and rounds it in two ways.
    """
    return -(y * special_functions(f).log_softmax(f, axis=-1)).sum(axis=-1)


SQUARED = Loss("squared error", _squared_error, 0.5, 1.0, is_squared_error=True)
CROSS_ENTROPY = Loss("cross-entropy", _cross_entropy, 1.0, 0.5, needs_classes=True)
