"""Sends commands to a launcher over its control socket."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from fastdeploy_dp.errors import OperationError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.ipc.messages import EngineAnswer
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION, protocol_of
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
        command: control.Command | control.CallEngines,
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
        command: control.Describe | control.Command | control.CallEngines,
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
