"""Finds a launcher among this user's on this machine, and sends commands to its control socket."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from operator import attrgetter
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import psutil

from fastdeploy_dp.errors import ConfigError, OperationError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.ipc.messages import EngineAnswer
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION, protocol_of
from fastdeploy_dp.ipc.run_folder import own_folders
from fastdeploy_dp.procs.logs import printable_lines

ANSWER_TIMEOUT = 10.0
TAKEOVER_PATIENCE = 120.0  # in an upgrade, nobody answers until a controller has taken over
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError)

ProgressCallback = Callable[[str], None]
T = TypeVar("T")


class LauncherGone(OperationError):
    """Nothing listens on the control socket."""


class ConnectionClosed(LauncherGone):
    """The launcher has exited, or its controller has been replaced, in the middle of a command."""


@dataclass(frozen=True)
class LauncherClient:
    """A client of one launcher's control socket. It opens a new connection for each command.

    Methods raise OperationError, or ConfigError if the launcher reports a bad setting.
    """

    socket: Path

    async def describe(self, timeout: float | None = None) -> control.Description:
        timeout = timeout or ANSWER_TIMEOUT
        try:
            reply = await asyncio.wait_for(self._exchange(control.Describe(), None), timeout)
        except asyncio.TimeoutError:
            raise OperationError(
                f"the launcher at {self.socket} gave no answer in {timeout:g} s; see whether it is suspended"
            ) from None
        if not isinstance(reply, control.Description) or reply.protocol != PROTOCOL_VERSION:
            raise self._version_mismatch(control.to_line(reply))
        return reply

    async def run(self, command: control.Command, on_progress: ProgressCallback | None = None) -> str:
        """Runs a command, and returns the launcher's summary of what it did."""
        while True:
            try:
                return printable_lines((await self._await_reply(command, control.Done, on_progress)).text)
            except ConnectionClosed:
                if not isinstance(command, control.Upgrade):
                    raise
                command = control.Upgrade(only_wait=True)  # ask the version that has taken over

    async def call(self, command: control.CallEngines) -> dict[int, EngineAnswer]:
        return (await self._await_reply(command, control.EngineAnswers, None)).by_rank

    async def _await_reply(
        self,
        command: control.Command,
        kind: type[T],
        on_progress: ProgressCallback | None,
    ) -> T:
        """There is no overall timeout, since a model may have to load. We check that the launcher answers."""
        exchange = asyncio.create_task(self._exchange(command, on_progress))
        patience = TAKEOVER_PATIENCE if isinstance(command, control.Upgrade) else ANSWER_TIMEOUT
        try:
            while not (await asyncio.wait([exchange], timeout=ANSWER_TIMEOUT))[0]:
                await self.describe(patience)
        finally:
            exchange.cancel()
        if not isinstance(reply := exchange.result(), kind):
            raise self._version_mismatch(control.to_line(reply))
        return reply

    async def _exchange(
        self,
        command: control.Describe | control.Command,
        on_progress: ProgressCallback | None,
    ) -> control.Reply:
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket, limit=control.MAX_LINE_BYTES)
        except OSError:
            raise LauncherGone("the deployment has stopped; see its launcher's log") from None
        try:
            writer.write(control.to_line(command))
            while isinstance(reply := await self._read(reader), control.Progress):
                if on_progress:
                    on_progress(printable_lines(reply.text))
        finally:
            writer.close()
        if isinstance(reply, control.Failed):
            # The message may quote an engine's output, so escape its control characters.
            raise error_from(reply.exit_code, printable_lines(reply.message), OperationError)
        return reply

    async def _read(self, reader: asyncio.StreamReader) -> control.Reply:
        try:
            line = await reader.readuntil()
        except (OSError, asyncio.IncompleteReadError):
            raise ConnectionClosed(
                "the launcher stopped before the command was done, or its controller was replaced and the "
                "change goes on; see `status`"
            ) from None
        except asyncio.LimitOverrunError:
            raise self._version_mismatch(b"") from None
        try:
            return control.decode_reply(line)
        except _DECODE_ERRORS:
            raise self._version_mismatch(line) from None

    def _version_mismatch(self, reply: bytes) -> OperationError:
        """The error for a reply that cannot be decoded, or that does not fit the command."""
        protocols = ""
        with suppress(*_DECODE_ERRORS):
            if (theirs := protocol_of(reply)) != PROTOCOL_VERSION:
                protocols = f" (the launcher speaks protocol {theirs}, and this program {PROTOCOL_VERSION})"
        return OperationError(
            f"cannot read the reply of the launcher at {self.socket}, because the versions of fastdeploy-dp "
            f"differ{protocols}; use the version that started it, or end the launcher with SIGTERM and start "
            "it with this version"
        )


def urls_of(description: control.Description) -> list[str]:
    """The URLs of the deployment's API. Empty for a worker node without --serve-api."""
    return [base_url(description.host, port, tls=bool(description.fingerprint)) for port in description.ports]


def urls_for_requests(description: control.Description) -> list[str]:
    """Raises OperationError if there are none."""
    if not description.ports:
        raise OperationError("this worker node serves no API; run the command on the head's machine")
    return urls_of(description)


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
    launchers = []
    for folder in own_folders():
        with suppress(FileNotFoundError):
            if folder.lstat().st_uid == os.getuid():  # any user can create a folder that is named like ours
                launchers.append(LauncherClient(folder / control.CONTROL_SOCKET))
    answers = await asyncio.gather(*(launcher.describe() for launcher in launchers), return_exceptions=True)
    running = {
        launcher: answer
        for launcher, answer in zip(launchers, answers, strict=True)
        if isinstance(answer, control.Description)
    }
    return running, [a for a in answers if isinstance(a, BaseException) and not isinstance(a, LauncherGone)]


# Another deployment on this machine may have a rank of the same number and node.
_identity = attrgetter("rank", "node_id", "devices", "pid")


async def find_owner(member: control.Member) -> tuple[LauncherClient, control.Description] | None:
    """The worker node that runs `member`, a rank as the head describes it. None if it is not local."""
    running, _ = await _describe_all()
    for launcher, description in running.items():
        own = (each for each in description.membership.members if each.rank in description.loads)
        if _identity(member) in map(_identity, own):
            return launcher, description
    return None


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
