"""Finds a running deployment, and sends commands to its launcher's private socket."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fastdeploy_dp.client.address import resolve
from fastdeploy_dp.errors import OperationError, error_from
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.addresses import base_url
from fastdeploy_dp.ipc.run_folder import own_folders
from fastdeploy_dp.procs.logs import printable_lines

ANSWER_TIMEOUT = 10.0

Say = Callable[[str], None]


class LauncherGone(OperationError):
    """Nobody listens at the socket, or the listener left in the middle of a command."""


@dataclass(frozen=True)
class Launcher:
    """Each method raises OperationError, or ConfigError where the launcher blames the settings."""

    socket: Path

    async def describe(self) -> control.Description:
        try:
            reply = await asyncio.wait_for(self._exchange(control.Describe(), None), ANSWER_TIMEOUT)
        except asyncio.TimeoutError:
            raise OperationError(
                f"the launcher at {self.socket} gave no answer in {ANSWER_TIMEOUT:g} s; "
                "see whether it is suspended"
            ) from None
        if not isinstance(reply, control.Description):
            raise self._unreadable()
        return reply

    async def run(self, command: control.Command, say: Say | None = None) -> str:
        """Returns what was done. It may take as long as models take to load, while the launcher answers."""
        exchange = asyncio.create_task(self._exchange(command, say))
        try:
            while not (await asyncio.wait([exchange], timeout=ANSWER_TIMEOUT))[0]:
                await self.describe()
        finally:
            exchange.cancel()
        reply = exchange.result()
        if not isinstance(reply, control.Done):
            raise self._unreadable()
        return printable_lines(reply.text)

    async def _exchange(self, command: control.Describe | control.Command, say: Say | None) -> control.Reply:
        try:
            reader, writer = await asyncio.open_unix_connection(self.socket, limit=control.MAX_LINE_BYTES)
        except OSError:
            raise LauncherGone("the deployment has stopped; see its launcher's log") from None
        try:
            writer.write(control.to_line(command))
            while isinstance(reply := await self._read(reader), control.Progress):
                if say:
                    say(printable_lines(reply.text))
        finally:
            writer.close()
        if isinstance(reply, control.Failed):
            # It may quote an engine.
            raise error_from(reply.exit_code, printable_lines(reply.message), OperationError)
        return reply

    async def _read(self, reader: asyncio.StreamReader) -> control.Reply:
        try:
            return control.decode_reply(await reader.readuntil())
        except (OSError, asyncio.IncompleteReadError):
            raise LauncherGone("the launcher stopped before the command was done; see its log") from None
        except (msgspec.DecodeError, asyncio.LimitOverrunError):
            raise self._unreadable() from None

    def _unreadable(self) -> OperationError:
        return OperationError(
            f"cannot read the answer of the launcher at {self.socket}; use the version that started it"
        )


def urls_of(description: control.Description) -> list[str]:
    return [base_url(description.host, port) for port in description.ports]


async def _ask_all() -> tuple[dict[Launcher, control.Description], list[BaseException]]:
    """This user's launchers that answer, and the errors of those that are there but do not."""
    launchers = [Launcher(folder / control.CONTROL_SOCKET) for folder in own_folders() if _is_ours(folder)]
    answers = await asyncio.gather(*(launcher.describe() for launcher in launchers), return_exceptions=True)
    running = {
        launcher: answer
        for launcher, answer in zip(launchers, answers, strict=True)
        if isinstance(answer, control.Description)
    }
    return running, [a for a in answers if isinstance(a, BaseException) and not isinstance(a, LauncherGone)]


async def find_owner(member: control.Member) -> tuple[Launcher, control.Description, int] | None:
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


async def find_launcher(url: str | None = None) -> Launcher:
    """This user's deployment at `url`, or else the only one. Raises OperationError or ConfigError."""
    target = resolve(url) if url else None
    running, silent = await _ask_all()
    matches = [launcher for launcher, d in running.items() if not target or target.reaches(d.host, d.ports)]
    # A launcher that gave no answer may be the one that is meant, so no other is picked by default.
    if len(matches) == 1 and (target or not silent):
        return matches[0]

    listing = ", ".join(
        f"{' '.join(urls_of(d)) or 'one without an API'} (pid {d.pid})" for d in running.values()
    )
    if matches:
        unknown = f", and {len(silent)} that gave no answer" if silent else ""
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
