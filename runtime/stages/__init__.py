"""The kinds of work that an engine schedules: autoregressive, codec, diffusion and encoder."""
