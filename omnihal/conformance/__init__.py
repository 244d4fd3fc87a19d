"""The conformance kit's runner, reports and whole-model checks. Only child processes open the device."""
