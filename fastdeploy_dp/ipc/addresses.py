"""Network addresses, in IPv4 or IPv6."""

import socket


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_facing(host: str, port: int) -> str:
    """This machine's address on the way there. Raises OSError."""
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as route:
        route.connect((host, port))  # sends nothing
        return str(route.getsockname()[0])
