"""What stands between a caller and the engine for images."""
