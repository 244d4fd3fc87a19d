"""A strict accelerator, simulated on the CPU. These are the names that a stand-in or a test may import."""

from omnihal.platforms.sim.collectives import add_collective_backend
from omnihal.platforms.sim.installation import install
from omnihal.platforms.sim.rules import Rules
from omnihal.platforms.sim.violation import Rule, Violation
from omnihal.platforms.sim.waits import forbid_waits
from omnihal.platforms.simulation import Simulation

__all__ = ["Rule", "Rules", "Simulation", "Violation", "add_collective_backend", "forbid_waits", "install"]
