"""Relates the URL that an operator types to the address that a deployment listens on."""

import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

import psutil

from fastdeploy_dp.errors import ConfigError, OperationError


def _ip(text: object) -> IPv4Address | IPv6Address:
    return ip_address(str(text).partition("%")[0])


def _is_local(address: IPv4Address | IPv6Address) -> bool:
    entries = (entry for card in psutil.net_if_addrs().values() for entry in card)
    own = {_ip(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)}
    return address.is_loopback or address.is_unspecified or address in own


@dataclass(frozen=True)
class Target:
    addresses: frozenset[IPv4Address | IPv6Address]
    port: int

    def reaches(self, host: str, ports: list[int]) -> bool:
        """Whether this is a way to a listener that is bound to `host`."""
        if self.port not in ports:
            return False
        bound = _ip(host)
        if not bound.is_unspecified:
            return bound in self.addresses
        # An IPv6 wildcard may take IPv4 connections too, but not the other way round.
        return any(address.version <= bound.version and _is_local(address) for address in self.addresses)


def resolve(url: str) -> Target:
    """The scheme and the path may be left out. Raises ConfigError or OperationError."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError
        port = parts.port or (443 if parts.scheme == "https" else 80)
        found = socket.getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM)
    except ValueError:
        raise ConfigError("--url: expected an address like http://127.0.0.1:8000") from None
    except OSError as error:
        raise OperationError(f"--url: cannot resolve {parts.hostname}: {error.strerror}; check it") from None
    return Target(frozenset(_ip(entry[4][0]) for entry in found), port)
