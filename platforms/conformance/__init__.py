"""The conformance kit's checks that need only torch and a platform. `omnihal check` runs them."""

from omnihal.platforms.conformance.aten import aten_checks
from omnihal.platforms.conformance.behaviour import BEHAVIOUR_CHECKS
from omnihal.platforms.conformance.chain import chain_checks
from omnihal.platforms.conformance.check import Failed, Row, Unsupported
from omnihal.platforms.conformance.graphs import GRAPH_CHECKS
from omnihal.platforms.conformance.kernels import kernel_checks
from omnihal.platforms.conformance.members import MEMBER_CHECKS
from omnihal.platforms.conformance.ordering import ORDERING_CHECKS
from omnihal.platforms.interface import Platform

__all__ = ["Failed", "Row", "Unsupported", "platform_rows"]


def platform_rows(platform: Platform) -> list[Row]:
    """From the simplest to the most involved. Listing them does no device work."""
    return [
        *MEMBER_CHECKS,
        *ORDERING_CHECKS,
        *GRAPH_CHECKS,
        *BEHAVIOUR_CHECKS,
        *aten_checks(),
        *kernel_checks(platform),
        *chain_checks(platform),
    ]
