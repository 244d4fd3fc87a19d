"""The conformance kit's rows that need only torch and a platform. `omnihal check` runs them."""

from omnihal.platforms.conformance.aten import aten_rows
from omnihal.platforms.conformance.behaviour import BEHAVIOUR_ROWS
from omnihal.platforms.conformance.chain import chain_rows
from omnihal.platforms.conformance.graphs import GRAPH_ROWS
from omnihal.platforms.conformance.kernels import kernel_rows
from omnihal.platforms.conformance.members import MEMBER_ROWS
from omnihal.platforms.conformance.ordering import ORDERING_ROWS
from omnihal.platforms.conformance.row import Failed, Row, Unsupported
from omnihal.platforms.interface import Platform

__all__ = ["Failed", "Row", "Unsupported", "platform_rows"]


def platform_rows(platform: Platform) -> list[Row]:
    """From the simplest to the most involved. Listing them does no device work."""
    return [
        *MEMBER_ROWS,
        *ORDERING_ROWS,
        *GRAPH_ROWS,
        *BEHAVIOUR_ROWS,
        *aten_rows(),
        *kernel_rows(platform),
        *chain_rows(platform),
    ]
