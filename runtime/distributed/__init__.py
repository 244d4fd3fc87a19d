"""Several ranks of one model: their groups, the lockstep between them, and the watchdog."""
