import jax
import numpy as np
import pytest
from helpers import normal
from jax import lax

from ntklab.autodiff.convolutions import with_fast_convolutions


@pytest.mark.parametrize(
    ("order", "image", "window", "options"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 5, 6, 3), (3, 2, 3, 4), {}),
        (("NCHW", "OIWH", "WCNH"), (2, 4, 7, 6), (6, 2, 3, 2), {"feature_group_count": 2}),
        (("CNH", "HOI", "HNC"), (3, 2, 9), (2, 4, 3), {"rhs_dilation": (2,)}),
    ],
)
def test_a_loop_of_gradients_is_unchanged_and_its_convolutions_are_in_order(
    x64, order, image, window, options
):
    def cost(both):
        strides = (2, 1)[: len(image) - 2]
        y = lax.conv_general_dilated(*both, strides, "SAME", dimension_numbers=order, **options)
        return jax.numpy.sin(y).sum()

    def loop(both):
        return lax.fori_loop(0, 2, lambda _, both: jax.jit(jax.grad(cost))(both), both)

    both = normal(*image), normal(*window, seed=1)
    fast = jax.jit(lambda both: with_fast_convolutions(lambda: loop(both)))
    for one, other in zip(fast(both), jax.jit(loop)(both), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-9)
    if jax.default_backend() == "cpu":
        space = "0, 1" if len(image) == 4 else "0"
        text, standard = (
            fast.lower(both).as_text(),
            f"[b, {space}, f]x[{space}, i, o]->[b, {space}, f]",
        )
        assert text.count(standard) == text.count("stablehlo.convolution") == 3
