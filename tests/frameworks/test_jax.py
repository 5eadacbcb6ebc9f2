"""JAX's devices are fixed as it starts, so these tests start processes."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

RANK = """
import json, sys, jax, numpy as np, feedline as fl
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from feedline.integrations.jax import to_device

address, rank = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ["processes", "local"])

def held(ds, axis):
    batches = ds.apply(to_device(NamedSharding(mesh, P(axis))))
    return [[len(batch), [shard.data.tolist() for shard in batch.addressable_shards]] for batch in batches]

numbers, both = fl.Dataset.range(6), ("processes", "local")
found = [held(numbers.batch(2), both), held(numbers.take(4).shard(2, rank).batch(2), both)]
print(json.dumps([*found, held(numbers.take(2).batch(2), "local")]))
"""


def started(devices, *arguments, **settings):
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | settings
    return subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, env=env)


def output_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output


def test_four_devices_and_keras_on_this_backend(tmp_path):
    files = [Path(__file__).with_name(name) for name in ("jax_cases.py", "test_keras.py")]
    output_of(started(4, "-m", "pytest", "--basetemp", tmp_path / "cases", *files, KERAS_BACKEND="jax"))


def test_two_processes_make_global_batches_and_are_sharded_once():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    ranks = [started(2, "-c", RANK, address, str(rank), JAX_PLATFORMS="cpu") for rank in range(2)]
    try:
        unsharded, sharded, replicated = zip(*[json.loads(output_of(rank)) for rank in ranks], strict=True)
    finally:
        for rank in ranks:
            rank.kill()
    assert unsharded == ([[4, [[0], [1]]]], [[4, [[2], [3]]]])
    assert sharded == ([[4, [[0], [2]]]], [[4, [[1], [3]]]])
    assert replicated == ([[2, [[0], [1]]]],) * 2
