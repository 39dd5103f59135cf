"""A residual network whose best rate stays the same at any depth, and one whose rate does not.

ntklab sweep --config examples/depth.toml --out runs/depth
"""

import jax
import jax.numpy as jnp


def build(width, outputs, depth=2, divided=True):
    """`depth` residual blocks. If `divided`, each branch is multiplied by 1 / depth."""

    def init(key, x):
        shapes = {"first": (x.shape[1], width), "inner": (depth, width, width)}
        shapes |= {"readout": (width, outputs)}
        pairs = zip(jax.random.split(key, len(shapes)), shapes.items(), strict=True)
        drawn = {name: jax.random.normal(k, shape) / shape[-2] ** 0.5 for k, (name, shape) in pairs}
        return drawn | {
            "outer": jnp.zeros((depth, width, width))
        }  # each block starts as the identity

    def block(h, weights):
        inner, outer = weights
        branch = jax.nn.relu(jax.nn.standardize(h) @ inner) @ outer
        return h + (branch / depth if divided else branch), None

    def apply(params, x):
        h, _ = jax.lax.scan(block, x @ params["first"], (params["inner"], params["outer"]))
        return h @ params["readout"]

    return init, apply
