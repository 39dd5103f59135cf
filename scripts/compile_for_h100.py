"""Compile the programs of training, kernels and Lanczos for H100s, and check training's memory.

    pip install --no-deps jax-cuda12-plugin==V jax-cuda12-pjrt==V nvidia-cuda-nvcc-cu12
    python scripts/compile_for_h100.py [SEED]

V is JAX's version. It needs no GPU and runs nothing, so it says nothing of speed or of results.
"""

import math
import os
import sys
from functools import partial
from pathlib import Path

os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ntklab
from ntklab.autodiff import blocks, jax_tools, kernel, products
from ntklab.autodiff.factors import contracted
from ntklab.autodiff.function import trained_part
from ntklab.autodiff.jax_tools import enable_x64
from ntklab.config.descriptions.losses import SQUARED
from ntklab.execution import memory
from ntklab.execution.devices import Hardware
from ntklab.networks.as_function import function_of
from ntklab.networks.network import sharding_of
from ntklab.training import loop, measure
from ntklab.training.autodiff import Autodiff, Linearized, Start
from ntklab.training.clock import CAPACITY, Segment
from ntklab.training.objective import Costs, Objective
from ntklab.training.setup import Setup, numerics
from ntklab.training.tuned import Tuned

# An H100 SXM, from NVIDIA's specifications, in the fields of XLA's GpuDeviceInfoProto.
MEMORY = 84_978_434_048
CARD = f"""gpu_device_info {{
    cuda_compute_capability {{major: 9}} device_memory_size: {MEMORY}
    memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
    core_count: 132 fpus_per_core: 128
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
    shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}} platform_name: "CUDA" dnn_version_info {{major: 9}}"""
JAX_SHARE = 0.75  # of a card's memory, unless XLA_CLIENT_MEM_FRACTION says otherwise


def cases(seed):
    """Yield (config, width, cards): three that the docs quote, and ten at random."""
    yield ntklab.SweepConfig(), 32_768, 1
    yield ntklab.SweepConfig(), 131_072, 4
    yield ntklab.SweepConfig.from_toml(Path(__file__).with_name("gpu_sweep.toml")), 32_768, 1
    rng = np.random.default_rng(seed)
    for index in range(10):
        depth, cards = 1 + index % 4, (1, 3, 4)[index % 3]
        optimizer = [{}, {"momentum": 0.9}, {"optimizer": "adam"}][rng.integers(3)]
        train, test, dim = (int(rng.choice(each)) for each in ([16, 128, 500], [128, 512], [8, 64]))
        training = optimizer | {"batch_size": (None, 1, 8)[rng.integers(3)]}
        width = int(rng.integers(16, 40)) * 768
        if depth == 1:  # its weights fill a card only if the inputs are large
            width, dim = 16 * width, 3072
        data = {"train": train, "test": test, "dim": dim}
        config = ntklab.SweepConfig(model={"depth": depth}, data=data, training=training)
        yield config, width + (index in (1, 2, 5)), cards  # then the cards do not divide it


def on_each_card(*trees):
    """The bytes of these arrays that one card holds."""
    leaves = jax.tree.leaves(trees)
    return sum(a.dtype.itemsize * math.prod(a.sharding.shard_shape(a.shape)) for a in leaves)


def mesh_of(cards):
    size = f"1x1x{cards}"
    cluster = topologies.get_topology_desc("h100", "cuda", target_config=CARD, topology=size)
    return Mesh(np.array(cluster.devices), ("width",))


def peaks(setup):
    """Each program's peak on one card, with the weights and states that wait beside it.

    The programs get the arguments that `Descent` gives them.
    """
    mesh, network, rule = mesh_of(setup.devices), setup.network, setup.update_rule

    def whole(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    def spread(array):
        return array.update(sharding=sharding_of(array.shape[1:], mesh))

    start = jax.tree.map(lambda a: spread(a.update(shape=(1, *a.shape))), network.shapes)
    points, y = whole(*setup.points.shape), whole(*setup.task.y.shape)
    parts = Start(start, whole(1, setup.point_count, y.shape[1])), network, points, whole()
    engine = Tuned(*parts, setup.held_steps) if setup.engine == "tuned" else Autodiff(*parts)
    learners = {"training": engine}
    if setup.linear_twin == "weight":
        learners["linear twin"] = Linearized(*parts)
    rates, change = loop.Hyperparameters(*[whole(1)] * 4), trained_part(network.layout, start)
    optimizer = jax.eval_shape(partial(loop.initial_optimizer_state, rule), engine, rates, change)
    state = loop.State(change, jax.tree.map(spread, optimizer))
    batches = whole(1, CAPACITY, setup.batch, dtype="int32")
    segment = Segment(whole(dtype="int32"), batches if setup.batch < y.shape[0] else None, None)

    measured = network, start, change, points, *setup.measured_rows()
    probes = measure.measure.jitted("most", network).lower(*measured).compile()
    hidden = zip(probes.out_info.hidden, probes.output_shardings.hidden, strict=True)
    first_hidden = on_each_card([whole(*a.shape).update(sharding=where) for a, where in hidden])

    def peak(program, its_state):
        used = program.memory_analysis()
        own = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
        waiting = len(learners) * on_each_card(state) - on_each_card(its_state) + first_hidden
        return own - used.alias_size_in_bytes + waiting

    found = {}
    for name, learner in learners.items():
        lowered = loop.advance.jitted("most", learner).lower(
            rule, learner, y, rates, state, segment
        )
        found[name] = peak(lowered.compile(), state)
    return found | {"probes": peak(probes, change)}


def is_right(config, width, cards):
    """Whether the estimate is up to 15% above the compiler's figure, and accepts only what fits."""
    task, training = ntklab.load_task(config.data), config.training
    setup = Setup.of(config.model, task, training, width, devices=cards)
    with numerics(training):
        found = peaks(setup)
    hardware = Hardware("H100", JAX_SHARE * MEMORY, "gpu", 1, devices=cards)
    estimate, compiled = memory.sweep_peak(setup, is_sphere=True), max(found.values())
    ratio, fits = estimate.on(hardware) / compiled, estimate.fits(hardware)
    is_good = 1 <= ratio <= 1.15 and (compiled <= hardware.memory or not fits)
    print(
        f"Depth {config.model.depth}, width {width:,} on {cards}, {training.optimizer}, momentum "
        f"{training.momentum}, batch {setup.batch} of {setup.examples}, {len(task.x_test)} tests:\n"
        f"  {', '.join(f'{name} {size / 1e9:.2f}' for name, size in found.items())} GB; the "
        f"estimate is {estimate.on(hardware) / 1e9:.2f} GB, or {ratio:.3f} times that"
        f"{'' if fits else '; too large'}{'' if is_good else '; WRONG'}",
        flush=True,
    )
    return is_good


def compile_kernels():
    """The programs of a kernel and of the sharpness, for a table and a layer on long sequences."""

    def f(w, tokens):
        return (jax.numpy.tanh(w[0][tokens] @ w[1]) @ w[2]).mean(axis=1)

    def on_card(tree):
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=card), tree)

    card, rows = NamedSharding(mesh_of(1), PartitionSpec()), 128
    weights = [np.ones(shape, "f") for shape in [(30_000, 384), (384, 1536), (1536, 2)]]
    tokens, y = np.zeros((rows, 64), "i"), np.zeros((rows, 2), "f")
    function, _ = function_of("f", f, weights, tokens[:2], None, False)
    weights, tokens, y = on_card((weights, tokens, y))
    of_block = kernel._factors_of_block.jitted("most", function)
    programs = {"factors": of_block.lower(function, weights, None, tokens, full=False)}
    factors = on_card(programs["factors"].out_info)
    programs["blocks"] = blocks._cut.lower(tokens, 32)
    for dtype in None, np.float64:
        options = ("outputs", 2), ("full", False), ("dtype", dtype)
        with enable_x64(True):
            contraction = jax_tools._compiled(contracted, 2, options).lower(factors, factors)
        programs[f"contraction in {np.dtype(dtype or 'f')}"] = contraction
    lanczos, costs = (
        products._by_lanczos.jitted("most", function),
        Costs(y, y, 1.0, Objective(SQUARED)),
    )
    programs["Lanczos"] = lanczos.lower(function, weights, None, None, tokens, costs, count=rows)
    for name, program in programs.items():
        scratch = program.compile().memory_analysis().temp_size_in_bytes
        print(f"Compiled: {name}, with {scratch / 1e9:.2f} GB of scratch", flush=True)


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):
        compile_kernels()
    results = [is_right(*case) for case in cases(int(sys.argv[1]) if sys.argv[1:] else 0)]
    sys.exit(None if all(results) else "An estimate is low, or over 15% high.")
