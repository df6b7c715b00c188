"""The operator's socket. It is in the private run folder, so only the deployment's user can reach it."""

import asyncio
import os
import traceback
from contextlib import suppress

import msgspec

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.errors import OperationError, UserError
from fastdeploy_dp.ipc import control
from fastdeploy_dp.ipc.run_folder import folder_path
from fastdeploy_dp.launcher.errands import Say
from fastdeploy_dp.launcher.fleet import Fleet
from fastdeploy_dp.launcher.node import Node, cancel
from fastdeploy_dp.launcher.operations import Operations

COMMAND_TIMEOUT = 10.0


class ControlServer:
    def __init__(self, node: Node, fleet: Fleet, cfg: Config, bound_host: str) -> None:
        self.operations: Operations | None = None  # set once the deployment serves
        self._node = node
        self._fleet = fleet
        self._cfg = cfg
        self._bound_host = bound_host
        self._running: asyncio.Task[None] | None = None

    async def open(self) -> asyncio.Server:
        path = folder_path(self._node.suffix) / control.CONTROL_SOCKET
        return await asyncio.start_unix_server(self._on_connection, path)

    async def end_operations(self) -> None:
        self.operations = None
        await cancel(self._running)

    async def _on_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def answer(reply: control.Reply) -> None:
            # An operation goes on if its operator hangs up: half a rolling restart helps nobody.
            if not writer.is_closing():
                writer.write(control.to_line(reply))

        def say(text: str) -> None:
            answer(control.Progress(text))

        with suppress(asyncio.TimeoutError, ConnectionError, asyncio.CancelledError):
            try:
                command = control.decode_command(await asyncio.wait_for(reader.readline(), COMMAND_TIMEOUT))
                answer(await self._execute(command, say))
            except UserError as error:
                answer(control.Failed(str(error), error.exit_code))
            except (msgspec.DecodeError, ValueError) as error:
                answer(control.Failed(f"the launcher cannot read that command: {error}", 2))
            finally:
                writer.close()

    async def _execute(self, command: control.Describe | control.Command, say: Say) -> control.Reply:
        if isinstance(command, control.Describe):
            return self._describe()
        return control.Done(await self.run(command, say))

    async def run(self, command: control.Command, say: Say) -> str:
        """For an operator, or for the head. Returns what was done, or raises a UserError."""

        def log_and_say(text: str) -> None:
            self._node.log.write(text)
            say(text)

        try:
            outcome = await self._run_in_turn(command, log_and_say)
        except UserError:
            raise
        except Exception as error:  # unanswered, a head would wait for this command for ever
            for line in traceback.format_exc().splitlines():
                self._node.log.write(line)
            raise OperationError(f"the command failed: {error!r}; see the launcher's log") from None
        self._node.log.write(outcome)
        return outcome

    async def _run_in_turn(self, command: control.Command, say: Say) -> str:
        if self.operations is None:
            raise OperationError(f"the deployment is {self._fleet.stage}; try again once it serves")
        if isinstance(command, control.InjectFault):
            return await self.operations.run(command, say)
        if self._running:
            raise OperationError("another restart or scale is under way; try again when it has ended")
        self._running = asyncio.current_task()
        try:
            return await self.operations.run(command, say)
        finally:
            self._running = None

    def _describe(self) -> control.Description:
        return control.Description(
            pid=os.getpid(),
            host=self._bound_host,
            ports=list(dict.fromkeys(server.port for server in self._fleet.api_servers)),
            rank_ports=[listener.getsockname()[1] for listener in self._node.rank_listeners],
            log_dir=str(self._node.log_dir),
            stall_timeout=self._cfg.stall_timeout,
            startup_timeout=self._cfg.startup_timeout,
            membership=self._fleet.membership(),
            loads={rank.plan.rank: rank.beat.load for rank in self._fleet.ranks},
        )
