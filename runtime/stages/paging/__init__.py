"""KV beyond the device: the host tier's copies, and prompts that go from one engine to another."""
