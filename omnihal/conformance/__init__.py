"""The conformance kit's runner, reports and whole-model rows. Only its child processes import torch."""
