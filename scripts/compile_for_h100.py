"""Compile the training and probe programs for H100s, from shapes alone, and check their memory.

    pip install --no-deps jax-cuda12-plugin==V jax-cuda12-pjrt==V nvidia-cuda-nvcc-cu12
    python scripts/compile_for_h100.py

V is JAX's version. It needs no GPU and runs nothing, so it says nothing of speed or of results.
"""

import os
import re
import sys

from ntklab.data.task import TaskSizes
from ntklab.training.plan import Plan
from ntklab.training.tuned import Tuned

os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import ntklab
from ntklab.families.mlp import Layer
from ntklab.families.network import sharding_of
from ntklab.studies import memory
from ntklab.training import loop, measure
from ntklab.training.autodiff import Autodiff, Start
from ntklab.training.clock import Segment
from ntklab.training.setup import Setup, numerics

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


def programs(config, width, cards):
    """A sweep's loop and its probe, with the arguments that `Descent` gives them."""
    cluster = topologies.get_topology_desc(
        "h100", "cuda", target_config=CARD, topology=f"1x1x{cards}"
    )
    mesh, task = Mesh(np.array(cluster.devices), ("width",)), ntklab.load_task(config.data)
    setup = Setup.of(config.model, task, config.training, width, devices=cards)

    def whole(*shape, dtype="float32"):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec()))

    network, points = setup.network, whole(*setup.points.shape)
    arrays = [
        jax.ShapeDtypeStruct((1, *leaf.shape), "float32", sharding=sharding_of(leaf.shape, mesh))
        for leaf in network.layout.leaves
    ]
    start = tuple(map(Layer, arrays[::2], arrays[1::2]))
    parts = Start(start, whole(1, len(setup.points), 1)), network, points, whole()
    engine = Tuned(*parts, setup.held_steps) if setup.engine == "tuned" else Autodiff(*parts)
    rates = loop.Hyperparameters(*[whole(1)] * 4)
    state = loop.State(
        start,
        jax.eval_shape(
            lambda *a: loop.initial_optimizer_state(setup.update_rule, *a), engine, rates, start
        ),
    )
    segment = Segment(whole(dtype="int32"), None, None)
    with numerics(config.training):
        return {
            "training": loop.advance.at["most"]
            .lower(setup.update_rule, engine, whole(*task.y.shape), rates, state, segment)
            .compile(),
            "probes": measure.measure.at["most"]
            .lower(network, start, start, points, setup.compared_count, len(setup.points))
            .compile(),
        }


def check(width, cards):
    config, peaks, faults = ntklab.SweepConfig(devices_per_cell=cards), [], []
    for name, program in programs(config, width, cards).items():
        used = program.memory_analysis()
        outputs = used.output_size_in_bytes - used.alias_size_in_bytes
        peaks.append(used.argument_size_in_bytes + used.temp_size_in_bytes + outputs)
        print(f"Width {width:,} on {cards} H100: {name} take {peaks[-1] / 1e9:.1f} GB on each")
        if cards > 1 and re.search(rf"\[(1,)?{width},{width}\]", program.as_text()):
            faults.append(f"{name} hold a whole square matrix on one card")
    plan = Plan(config.model, config.training, width, TaskSizes(16, 128, 8), devices=cards)
    estimate = memory.sweep_peak(plan, is_sphere=True).device
    print(f"  The estimate is {estimate / 1e9:.1f} GB")
    faults += ["it does not fit"] * (max(peaks) > MEMORY)
    faults += ["the estimate is low, or over 15% high"] * (not 1 <= estimate / max(peaks) <= 1.15)
    return faults


if __name__ == "__main__":
    sys.exit("; ".join(check(32_768, 1) + check(131_072, 4)) or None)
