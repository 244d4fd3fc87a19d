"""Draft decoding: guesses at a sequence's next outputs, and the one step that checks them all."""
