"""What models are built from: the stage protocols, linear layers and the sampler."""
