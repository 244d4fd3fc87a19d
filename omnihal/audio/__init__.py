"""Audio in and out. Unless a docstring says otherwise, audio is float32 mono, from -1 to 1."""
