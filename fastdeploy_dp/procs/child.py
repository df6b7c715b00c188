"""Starts and controls one child process through a keeper (see keeper.py)."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from fastdeploy_dp.procs import keeper
from fastdeploy_dp.procs.interpreter import python_command
from fastdeploy_dp.procs.lines import LineReader
from fastdeploy_dp.procs.orphans import RUN_MARK, OrphanReaper, settle_notes

KILL_TIMEOUT = 10.0  # a process that is stuck in a GPU driver can survive SIGKILL


class Child:
    """Runs `python -m module CHANNEL_FD`, where CHANNEL_FD is a socket connected to us.

    `orders` is the child's launch spec. It is passed on standard input, so that no secret is in argv.

    `on_message` gets each line that the child writes to the socket. `on_output` gets each line of its
    standard output and error; if it is None, they go to our standard error. `on_change` is called when `pid`,
    `ending` or `gone` changes.
    """

    def __init__(
        self,
        module: str,
        orders: bytes,
        *,
        env: Mapping[str, str],
        run_folder: Path,
        reaper: OrphanReaper,
        on_message: Callable[[bytes], None],
        on_output: Callable[[bytes], None] | None,
        on_change: Callable[[], None],
        pass_fds: tuple[int, ...] = (),
    ) -> None:
        self.pid: int | None = None
        self.ending: str | None = None  # how it died, such as "exited with code 1"
        self.killed = False  # whether it died of SIGKILL, so not by its own fault
        self.gone = False  # whether it and all its descendants have exited
        self._reaper = reaper
        self._run_folder = run_folder
        self._on_change = on_change
        self._unsent = b""  # the rest of the line that is being written to the channel
        self._newest = b""  # the line to write after that

        command, env = python_command(module, {**env, RUN_MARK: str(run_folder)})
        self._lifeline, keeper_lifeline = socket.socketpair()
        self._channel, child_channel = socket.socketpair()
        self._output, child_output = os.pipe()
        with (
            keeper_lifeline,
            child_channel,
            open(child_output, "wb"),
            open(os.memfd_create("orders"), "r+b") as stdin,
        ):
            stdin.write(orders)
            stdin.seek(0)
            keeper_command = [sys.executable, "-I", "-S", keeper.__file__]
            keeper_command += [str(keeper_lifeline.fileno()), str(run_folder)]
            self._keeper = subprocess.Popen(
                [*keeper_command, *command, str(child_channel.fileno())],
                stdin=stdin,
                stdout=child_output if on_output else 2,
                stderr=subprocess.STDOUT,
                env=env,
                pass_fds=(keeper_lifeline.fileno(), child_channel.fileno(), *pass_fds),
                start_new_session=True,  # Ctrl-C goes only to the launcher, which stops its children in order
            )
        reaper.keepers.add(self._keeper.pid)

        self._readers = [LineReader(self._channel.fileno(), on_message)]
        if on_output:
            self._readers.append(LineReader(self._output, on_output, limit=1 << 16))
        keeper_ended = asyncio.Event()
        LineReader(self._lifeline.fileno(), self._on_report, keeper_ended.set)
        self._cleanup = asyncio.ensure_future(self._clean_up(keeper_ended))

    @property
    def live_pid(self) -> int | None:
        return None if self.ending else self.pid

    @property
    def notes_name(self) -> str:
        """The name of its keeper's notes file in the run folder."""
        return Path(keeper.notes_path(self._run_folder, self._keeper.pid)).name

    def _on_report(self, line: bytes) -> None:
        word, number = line.split()
        if word == b"pid":
            self.pid = int(number)
            self._on_change()
        else:
            self._died(int(number))

    def _died(self, code: int) -> None:
        self.killed = code == -signal.SIGKILL
        self.ending = describe_exit(code)
        self._on_change()

    async def _clean_up(self, keeper_ended: asyncio.Event) -> None:
        await keeper_ended.wait()
        code = self._keeper.wait()
        self._reaper.keepers.discard(self._keeper.pid)
        if self.ending is None:
            self._died(-signal.SIGKILL)  # the keeper died, so the kernel killed the child
        if code:
            await self._reaper.end_all()
            settle_notes(self._run_folder, self._keeper.pid)
        for reader in self._readers:
            reader.finish()
        asyncio.get_running_loop().remove_writer(self._channel.fileno())
        self._lifeline.close()
        self._channel.close()
        os.close(self._output)
        self.gone = True
        self._on_change()

    def send_signal(self, number: int) -> None:
        with suppress(OSError):
            self._lifeline.send(bytes([number]))

    def send_newest(self, line: bytes) -> None:
        """Sends a line without blocking. It replaces an earlier line that has not started to be sent."""
        if self.ending is None:
            self._newest = line
            asyncio.get_running_loop().add_writer(self._channel.fileno(), self._write)

    def _write(self) -> None:
        if not self._unsent:
            self._unsent, self._newest = self._newest, b""
        try:
            self._unsent = self._unsent[self._channel.send(self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = self._newest = b""
        if not self._unsent and not self._newest:
            asyncio.get_running_loop().remove_writer(self._channel.fileno())

    async def stop(self, grace: float) -> bool:
        """Sends SIGTERM, then SIGKILL after `grace` seconds. Returns whether the whole tree has exited."""
        self._keeper.send_signal(signal.SIGCONT)
        for number, timeout in ((signal.SIGTERM, grace), (signal.SIGKILL, KILL_TIMEOUT)):
            self.send_signal(number)
            await asyncio.wait([self._cleanup], timeout=timeout)
        return self.gone


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
