"""The operator's socket. It is in the private run folder, so only the deployment's user can reach it."""

import asyncio
import itertools
from collections.abc import Callable
from pathlib import Path

import msgspec

from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.protocol import PROTOCOL_VERSION

COMMAND_TIMEOUT = 10.0


class ControlServer:
    """A command goes on if its operator hangs up: half a rolling restart would help nobody."""

    def __init__(
        self, describe: Callable[[], control.Description], submit: Callable[[str, control.Command], None]
    ) -> None:
        self._describe = describe
        self._submit = submit
        self._ids = map(str, itertools.count(1))
        self._operators: dict[str, asyncio.StreamWriter] = {}  # by command id

    async def open(self, run_folder: Path) -> asyncio.Server:
        return await asyncio.start_unix_server(self._on_connection, run_folder / control.CONTROL_SOCKET)

    def answer(self, command_id: str, reply: control.Reply) -> None:
        if writer := self._operators.get(command_id):
            if not writer.is_closing():
                writer.write(control.to_line(reply))
            if not isinstance(reply, control.Progress):
                self._operators.pop(command_id).close()

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        command_id = next(self._ids)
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
            if isinstance(command, control.Describe):
                self.answer(command_id, self._describe())
            else:
                self._submit(command_id, command)
