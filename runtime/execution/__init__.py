"""How device work is launched: graphs, staging buffers and step inputs."""
