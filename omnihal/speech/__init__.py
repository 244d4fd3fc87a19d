"""What stands between a caller and the engine for speech: parts of a text, references and saved voices."""
