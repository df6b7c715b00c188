"""Finds the launcher that an operator's command is meant for, among this user's launchers on this machine."""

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
    entries = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
    own = {_ip(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)}
    return address.is_loopback or address.is_unspecified or address in own


@dataclass(frozen=True)
class ResolvedUrl:
    """The IP addresses and the port that a --url stands for."""

    addresses: frozenset[IPv4Address | IPv6Address]
    port: int

    def reaches(self, host: str, ports: list[int]) -> bool:
        """Whether the URL leads to a server that is bound to `host` and listens on `ports`."""
        if self.port not in ports:
            return False
        bound = _ip(host)
        if not bound.is_unspecified:
            return bound in self.addresses
        # A server bound to :: may accept IPv4 connections too, but one bound to 0.0.0.0 accepts no IPv6.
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
        raise OperationError(
            f"--url: cannot resolve {parts.hostname}: {error.strerror}; check the host name"
        ) from None
    return ResolvedUrl(frozenset(_ip(entry[4][0]) for entry in found), port)


async def _describe_all() -> tuple[dict[LauncherClient, control.Description], list[BaseException]]:
    """Returns the launchers that answer, and the errors of those that run but give no readable answer."""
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
    """Finds the worker node that runs `member`, a rank as the head describes it.

    Returns that node's launcher, its description, and the rank's local number there. Returns None if the
    worker node is not on this machine.
    """
    running, _ = await _describe_all()
    matches = [
        (launcher, description, own.rank)
        for launcher, description in running.items()
        for own in description.membership.members
        if own.rank in description.loads
        and (own.node_id, own.devices, own.pid) == (member.node_id, member.devices, member.pid)
    ]
    # Ranks that are down have no pid and may share cores, so several can match. Then the number decides.
    matches = [match for match in matches if len(matches) == 1 or match[2] == member.rank]
    return matches[0] if matches else None


async def find_launcher(url: str | None = None) -> LauncherClient:
    """Finds this user's deployment at `url`, or without `url` the only one that is running.

    Raises OperationError or ConfigError.
    """
    target = resolve_url(url) if url else None
    running, errors = await _describe_all()
    matches = [launcher for launcher, d in running.items() if not target or target.reaches(d.host, d.ports)]
    # Without a URL, the operator may mean a launcher that did not answer, so do not pick another.
    if len(matches) == 1 and (target or not errors):
        return matches[0]

    listing = ", ".join(f"{' '.join(urls_of(d)) or 'a worker node'} (pid {d.pid})" for d in running.values())
    if matches:
        unknown = f", and {len(errors)} that gave no readable answer" if errors else ""
        raise OperationError(f"several deployments are running: {listing}{unknown}; choose one with --url")
    if errors:
        raise errors[0]
    if running:
        raise OperationError(f"no deployment of this user listens at that --url; running: {listing}")
    raise OperationError(
        "no deployment is running; this command must run on the launcher's machine, as the launcher's user"
    )


def _is_ours(folder: Path) -> bool:
    """Checks the owner, because any user can create a folder that is named like ours."""
    try:
        return folder.lstat().st_uid == os.getuid()
    except FileNotFoundError:
        return False
