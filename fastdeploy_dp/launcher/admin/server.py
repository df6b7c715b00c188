"""The operator's socket. It is in the private run folder, so only the deployment's user can reach it."""

import asyncio
import secrets
import socket
from collections.abc import Callable
from pathlib import Path

import msgspec

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION

COMMAND_TIMEOUT = 10.0

Submit = Callable[[str, control.Command | control.Describe | control.CallEngines], None]


def listen_for_commands(run_folder: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(run_folder / control.CONTROL_SOCKET))
    listener.listen()
    return listener


class ControlServer:
    """A command goes on if its operator hangs up: half a rolling restart would help nobody."""

    def __init__(self, submit: Submit) -> None:
        self._submit = submit
        self._operators: dict[str, asyncio.StreamWriter] = {}  # by command id

    async def open(self, listener: socket.socket) -> asyncio.Server:
        return await asyncio.start_unix_server(
            self._on_connection, sock=listener, limit=control.MAX_LINE_BYTES
        )

    def has_operators_besides(self, command_id: str) -> bool:
        return bool(self._operators.keys() - {command_id})

    def descriptor_of(self, command_id: str) -> int | None:
        """None if that operator has hung up."""
        writer = self._operators.get(command_id)
        return int(writer.get_extra_info("socket").fileno()) if writer and not writer.is_closing() else None

    async def adopt(self, command_id: str, descriptor: int) -> None:
        """Takes over an operator's connection from the launcher before an upgrade."""
        _, self._operators[command_id] = await asyncio.open_unix_connection(
            sock=socket.socket(fileno=descriptor)
        )

    def answer(self, command_id: str, reply: control.Reply) -> None:
        if writer := self._operators.get(command_id):
            if not writer.is_closing():
                writer.write(control.to_line(reply))
            if not isinstance(reply, control.Progress):
                self._operators.pop(command_id).close()

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        command_id = secrets.token_hex(4)  # not a count, which an upgrade would begin again
        self._operators[command_id] = writer
        try:
            command = control.decode_command(await asyncio.wait_for(reader.readline(), COMMAND_TIMEOUT))
        except (asyncio.TimeoutError, ConnectionError, asyncio.CancelledError):
            self._operators.pop(command_id).close()
        except (msgspec.DecodeError, ValueError) as error:
            problem = (
                f"the launcher, which speaks protocol {PROTOCOL_VERSION}, cannot read that command "
                f"({error}); use the version of fastdeploy-dp that started it"
            )
            self.answer(command_id, control.Failed(problem, 2))
        else:
            self._submit(command_id, command)
