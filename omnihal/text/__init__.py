"""Text calls: they check a request, send it to the engine, and turn its outputs into text."""
