"""The usual sizes, for omnihal and the peers alike."""

TEXT_TOKENS = 128
SPEECH_TOKENS = 30
STEPS = 60
REPEATS = 3
FIRST_REPEATS = 9
