"""The loop that runs a model's stages on one device, and the choice between them."""
