"""One of two JAX processes, with two devices each."""

import json
import sys
from itertools import islice
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import maskloom as ml
from tests.training.processes import listening_addresses


def refusal(function):
    try:
        function()
    except ml.Error as error:
        return str(error)


def main(folder, rank, address, corpus):
    def make(batch_size, devices, **options):
        sharding = NamedSharding(Mesh(devices, ("data", "model")), PartitionSpec("data", None))
        return ml.Loader(corpus, 32, batch_size, rows=ml.Pairs(), framework="jax", device=sharding, **options)

    def shards(array):
        return [(shard.index[0].start or 0, shard.data.tolist()) for shard in array.addressable_shards]

    jax.config.update("jax_num_cpu_devices", 2)
    # JAX's gloo would listen on the host's own address, and making arrays needs no collectives.
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    column, results = np.array(jax.devices())[:, None], {}
    meshes = {"data": column, "reversed": column[::-1], "interleaved": column[[0, 2, 1, 3]]}
    for name, devices in {**meshes, "model": column.reshape(2, 2).T}.items():
        loader = make(8 if name == "model" else 4, devices)
        batches = list(islice(loader, 2))
        results[name] = {
            "rank": loader.rank,
            "shapes": {key: array.shape for key, array in batches[0].items()},
            "shards": [{key: shards(array) for key, array in batch.items()} for batch in batches],
        }
    local = make(4, np.array(jax.local_devices())[:, None])
    results["local"] = local.rank, local.world_size, len(local.batch_at(0)["input_ids"].devices())
    results["indivisible"] = refusal(lambda: make(3, column).batch_at(0))
    results["other rank"] = refusal(lambda: make(4, column, rank=0, world_size=1))
    results["listening"] = listening_addresses()
    (folder / f"results{rank}.json").write_text(json.dumps(results))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), f"127.0.0.1:{sys.argv[3]}", ml.open(sys.argv[4]))
