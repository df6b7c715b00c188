"""Network addresses, in IPv4 or IPv6."""

import socket

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_facing(host: str, port: int) -> str:
    """This machine's address on the way there. Raises OSError."""
    with socket.socket(family_of(host), socket.SOCK_DGRAM) as route:
        route.connect((host, port))  # sends nothing
        return str(route.getsockname()[0])


def base_url(host: str, port: int, *, tls: bool = False) -> str:
    """The URL at which a client on this machine reaches a listener that is bound to `host`."""
    return f"{'https' if tls else 'http'}://{join_address(_LOOPBACK.get(host, host), port)}"
