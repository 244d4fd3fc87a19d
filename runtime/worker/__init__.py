"""Where an engine runs, in a thread or in child processes, and the client that talks to it."""
