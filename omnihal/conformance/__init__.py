"""The conformance kit's runner, reports and whole-model rows. Only child processes open the device."""
