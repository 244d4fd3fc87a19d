"""What is timed unless the user says otherwise. The published figures and the peers' use the same."""

TEXT_TOKENS = 128
SPEECH_TOKENS = 30
STEPS = 60
REPEATS = 3
FIRST_OUTPUTS = 3
"""A first output is quick, so it is timed this many times for each repeat."""
