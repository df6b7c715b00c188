"""Relates the URL that an operator types to the address that a deployment listens on."""

import asyncio
import os
import socket
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from fastdeploy_dp.client.admin.control import LauncherClient, LauncherGone, urls_of
from fastdeploy_dp.errors import ConfigError, OperationError
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.run_folder import own_folders


def _ip(text: object) -> IPv4Address | IPv6Address:
    return ip_address(str(text).partition("%")[0])


def _is_local(address: IPv4Address | IPv6Address) -> bool:
    entries = (entry for card in psutil.net_if_addrs().values() for entry in card)
    own = {_ip(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)}
    return address.is_loopback or address.is_unspecified or address in own


@dataclass(frozen=True)
class ResolvedUrl:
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


def resolve_url(url: str) -> ResolvedUrl:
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
    return ResolvedUrl(frozenset(_ip(entry[4][0]) for entry in found), port)


async def _ask_all() -> tuple[dict[LauncherClient, control.Description], list[BaseException]]:
    """This user's launchers that answer, and the errors of those that are there but do not."""
    launchers = [
        LauncherClient(folder / control.CONTROL_SOCKET) for folder in own_folders() if _is_ours(folder)
    ]
    answers = await asyncio.gather(*(launcher.describe() for launcher in launchers), return_exceptions=True)
    running = {
        launcher: answer
        for launcher, answer in zip(launchers, answers, strict=True)
        if isinstance(answer, control.Description)
    }
    return running, [a for a in answers if isinstance(a, BaseException) and not isinstance(a, LauncherGone)]


async def find_owner(member: control.Member) -> tuple[LauncherClient, control.Description, int] | None:
    """The launcher of a rank that has joined a head, if it is on this machine, and its number there."""
    running, _ = await _ask_all()
    alike = [
        (launcher, description, own.rank)
        for launcher, description in running.items()
        for own in description.membership.members
        if own.rank in description.loads
        and (own.node_id, own.devices, own.pid) == (member.node_id, member.devices, member.pid)
    ]
    # Ranks that are down have no pid, and may share their cores.
    alike = [match for match in alike if len(alike) == 1 or match[2] == member.rank]
    return alike[0] if alike else None


async def find_launcher(url: str | None = None) -> LauncherClient:
    """This user's deployment at `url`, or else the only one. Raises OperationError or ConfigError."""
    target = resolve_url(url) if url else None
    running, silent = await _ask_all()
    matches = [launcher for launcher, d in running.items() if not target or target.reaches(d.host, d.ports)]
    # A launcher that gave no answer may be the one that is meant, so no other is picked by default.
    if len(matches) == 1 and (target or not silent):
        return matches[0]

    listing = ", ".join(
        f"{' '.join(urls_of(d)) or 'one without an API'} (pid {d.pid})" for d in running.values()
    )
    if matches:
        unknown = f", and {len(silent)} that gave no readable answer" if silent else ""
        raise OperationError(f"several deployments are running: {listing}{unknown}; choose one with --url")
    if silent:
        raise silent[0]
    if running:
        raise OperationError(f"no deployment of this user listens at that --url; running: {listing}")
    raise OperationError(
        "no deployment is running; this command must run on the launcher's machine, as the launcher's user"
    )


def _is_ours(folder: Path) -> bool:
    """Anyone can make a folder with our name in it."""
    try:
        return folder.lstat().st_uid == os.getuid()
    except FileNotFoundError:
        return False
