"""A program that holds a Ray cluster until its input ends. Each line of input redeploys from Python."""

import json
import sys

import ray
from ray import serve

context = ray.init(
    address="local",
    num_cpus=1,
    num_gpus=0,
    resources={"omnihal": 2},
    object_store_memory=100 * 2**20,
    include_dashboard=False,
    log_to_driver=False,
    _temp_dir=sys.argv[1],
)
print("answer:", context.address_info["gcs_address"], flush=True)
for line in sys.stdin:
    from omnihal.server.cluster import build

    serve.delete("default")
    serve.run(build(json.loads(line)))
    print("answer: running", flush=True)
