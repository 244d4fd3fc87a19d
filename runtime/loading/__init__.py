"""From files to tensors: checkpoints, the hub, weights, shards and adapters."""
