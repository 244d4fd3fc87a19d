"""The KV cache: its pages, the prefix cache, and each running sequence's slot."""
