"""The MLP in neural-tangents' layers and JAX's own activations, to check ntklab's against."""

import jax
import jax.numpy as jnp

from ntklab import stax


def stax_network(net, width):
    """Its (init, apply, kernel) functions, without muP's factor on the output."""
    phi = {
        "relu": stax.Relu,
        "erf": stax.Erf,
        "gelu": stax.Gelu,
        "tanh": lambda: stax.Elementwise(jnp.tanh),
        "silu": lambda: stax.Elementwise(jax.nn.silu),
        "leaky_relu": lambda: stax.LeakyRelu(0.01),
        "abs": stax.Abs,
        "sin": stax.Sin,
        "identity": stax.Identity,
    }[net.activation]()
    style = "standard" if net.parameterization == "standard" else "ntk"
    scales = net.w_std, net.b_std if net.bias else None, style
    hidden = [stax.Dense(width, *scales), phi] * net.depth
    return stax.serial(*hidden, stax.Dense(net.outputs, *scales))
