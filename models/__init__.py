"""One folder a model family: its configuration, weight names, prompts and arithmetic."""
