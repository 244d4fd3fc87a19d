"""Shows that the tests of known faults bite: each fix is taken out of a copy, and its test must fail."""
