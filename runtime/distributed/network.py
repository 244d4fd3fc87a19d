"""Which of this machine's addresses a rank listens on."""

import ipaddress
import socket

import psutil

from omnihal.platforms.errors import DeviceUnavailable

LOOPBACK = "127.0.0.1"


def address_towards(host: str) -> str:
    """This machine's address on the route to that one. Connecting a datagram socket sends nothing."""
    try:
        family, *_, where = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(where)
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        raise DeviceUnavailable(
            f"this machine has no route to the ranks' address {host!r}: {error}"
        ) from None


def interface_of(address: str) -> str:
    """The name by which the collective libraries are told where to listen."""
    address = LOOPBACK if ipaddress.ip_address(address).is_loopback else address
    return next(
        name for name, own in psutil.net_if_addrs().items() if address in [each.address for each in own]
    )
