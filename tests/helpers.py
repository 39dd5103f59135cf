"""Small things that tests of several packages need."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import xarray as xr
from beartype import BeartypeConf, beartype

TESTS = Path(__file__).parent
NTKLAB = [sys.executable, "-m", "ntklab"]
typechecked = beartype(conf=BeartypeConf(is_pep484_tower=True))


def reference(name):
    return json.loads((TESTS / "reference" / f"{name}.json").read_text())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def jacobian(function, params):
    """Of a function with values (P, C), as an array (P, C, parameters)."""
    leaves = jax.tree.leaves(jax.jit(jax.jacrev(function))(params))
    return np.concatenate([np.reshape(leaf, (*leaf.shape[:2], -1)) for leaf in leaves], axis=2)


def assert_same_results(one, other):
    xr.testing.assert_allclose(one, other, rtol=1e-6, atol=1e-9)
