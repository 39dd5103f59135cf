"""The MLP's infinite-width kernels, through neural-tangents' layers one by one.

`Limit` is the interface of such kernels. An activation's row in ACTIVATIONS has a `layer` if
neural-tangents knows its kernel; otherwise the kernel is a Hermite series. The row has a `kink`,
the slopes below and above zero, if the activation is two straight lines, as ReLU is.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ntklab.autodiff.jax_tools import jit_argument, static
from ntklab.config.descriptions.activations import ACTIVATIONS
from ntklab.config.descriptions.mlp import MLP
from ntklab.kernels import _neural_tangents, hermite
from ntklab.kernels.analytic import Limit


@jit_argument
@dataclass(frozen=True)
class MLPLimit(Limit):
    """An MLP's kernels, without any scale factor on its output. The NTK is the trained layers'."""

    w_std: float
    b_std: float
    activation: str = static()
    style: str = static()
    """neural-tangents' name for the parameterization."""
    bias: bool = static()
    width: int = static()
    trained: tuple[bool, ...] = static()
    """Whether each layer is trained."""
    terms: int = static(default=hermite.MOST_TERMS)
    """The length of the Hermite series, if the activation needs one."""
    refinement: int = static(default=1)
    """By what factor `suited_to` takes more terms than a kernel's entries need."""
    shrinkage: tuple[float, float] | None = None
    """(left, right) from `shrunk`: the factors on the trained weights at x1 and at x2."""

    @classmethod
    def of(cls, net: MLP, width: int, trained: tuple[bool, ...] | None = None) -> "MLPLimit":
        """The kernels of `net`. Only in the standard parameterization does the width matter.

        The others have `unit_weights`: their weights start as N(0, 1), and are scaled when used.
        """
        width = 1 if net.scaling.unit_weights else width
        trained = trained or (True,) * (net.depth + 1)
        b_std, style = net.b_std * net.bias, net.scaling.stax_name
        return cls(
            net.w_std, b_std, net.activation, style, bias=net.bias, width=width, trained=trained
        )

    def between(
        self, x1: Float[Array, "P1 dim"], x2: Float[Array, "P2 dim"], kind: str = "ntk"
    ) -> Float[Array, "P1 P2"]:
        stax = _neural_tangents.load("stax")
        # A stax layer is (init_fn, apply_fn, kernel_fn). A kernel_fn takes a record `k` through the
        # layer. k has the kernels `nngp` and `ntk`, and each batch's variances `cov1` and `cov2`.
        dense = stax.Dense(self.width, self.w_std, self.b_std if self.bias else None, self.style)[2]
        phi = hermite.activation_layer(self.activation, self.terms)[2]

        def through_dense(k: Any, trained: Any) -> Any:
            """A frozen layer does not shrink, and only passes on the NTK of the layers below."""
            left, right = (jnp.where(trained, each, 1) for each in self.shrinkage or (1, 1))
            ntk_below = left * right * k.ntk
            k = dense(k.replace(ntk=ntk_below))
            return k.replace(
                nngp=left * right * k.nngp,
                cov1=left**2 * k.cov1,
                cov2=right**2 * k.cov2,
                ntk=jnp.where(trained, k.ntk, self.w_std**2 * ntk_below),
            )

        def through_layer(k: Any, trained: Any) -> tuple[Any, None]:
            return through_dense(phi(k), trained), None

        with jax.numpy_rank_promotion("allow"):
            k = through_dense(stax.Identity()[2](x1, x2, diagonal_spatial=True), self.trained[0])
            # A deep network is slow to compile unless it loops. Four layers in one pass are fused.
            k, _ = lax.scan(through_layer, k, np.array(self.trained[1:], bool), unroll=4)
        return getattr(k, kind)

    def shrunk(self, left: float, right: float) -> "MLPLimit":
        """The kernel ∇f(x; left·w₀) · ∇f(x'; right·w₀), for weights that decay has shrunk."""
        return replace(self, shrinkage=(left, right))

    def suited_to(self, *batches: Float[np.ndarray, "_P dim"]) -> "MLPLimit":
        """A copy with as many Hermite terms as the largest variance in any layer needs."""
        row = ACTIVATIONS[self.activation]
        if row.layer:
            return self
        mean_square = max(np.einsum("pd,pd->p", x, x).max() / x.shape[1] for x in batches)
        # Take the longest input through the layers, with a grid z over a standard normal.
        z, variances = np.linspace(-8, 8, 641), []
        for _ in self.trained[1:]:
            variances.append(self.w_std**2 * mean_square + self.b_std**2)
            values = row.function(variances[-1] ** 0.5 * z)
            mean_square = np.average(values**2, weights=np.exp(-z * z / 2))
        terms = hermite.terms_for(self.activation, max(variances))
        return replace(self, terms=self.refinement * terms)

    def with_exact_diagonal(self, kernel: Any, x1: Any, x2: Any, kind: str) -> Any:
        """Write the exact K(x, x) wherever the two inputs are the same point.

        There the recursion of a kinked activation takes the square root of a rounding error, and
        keeps only half its digits. That is enough to hide that repeated inputs make the matrix
        singular, and to spoil the derivative.
        """
        if not ACTIVATIONS[self.activation].kink or self.shrinkage:
            return kernel
        dim = x1.shape[1]
        if not isinstance(kernel, np.ndarray):  # a JAX array, which may be traced
            same = (x1[:, None] == x2[None]).all(axis=-1)
            return jnp.where(same, self._diagonal(x1 @ x2.T / dim, dim, kind), kernel)
        diagonal = self._diagonal(np.einsum("pd,pd->p", x1, x1) / dim, dim, kind)
        columns_of: dict[bytes, list[int]] = {}
        for j, point in enumerate(x2):
            columns_of.setdefault((point + 0.0).tobytes(), []).append(j)  # -0.0 becomes 0.0
        # Only a row whose largest entry is also that of a row of x2 can have an equal there.
        for i in np.flatnonzero(np.isin(x1.max(axis=1), x2.max(axis=1))):
            if columns := columns_of.get((x1[i] + 0.0).tobytes()):
                kernel[i, columns] = diagonal[i]
        return kernel

    def _diagonal(self, square: Any, dim: int, kind: str) -> Any:
        """K(x, x) for a kinked activation φ, from `square` = x · x / dim.

        With g the mean square of φ's two slopes, E[φ(z)²] = g E[z²] and E[φ'(z)²] = g.
        """
        g, ntk = np.mean(np.square(ACTIVATIONS[self.activation].kink or 1)).item(), 0 * square
        for layer, trained in enumerate(self.trained):
            nngp = self.w_std**2 * square + self.b_std**2
            fan_in = self.width if layer else dim
            own = nngp if self.style == "ntk" else fan_in * square + self.bias
            square, ntk = g * nngp, trained * own + self.w_std**2 * g * ntk
        return ntk if kind == "ntk" else nngp
