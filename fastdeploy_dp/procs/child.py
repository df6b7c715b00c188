"""Starts and controls one child process through a keeper (see keeper.py)."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_dp.procs import keeper
from fastdeploy_dp.procs.interpreter import ROOT, python_command
from fastdeploy_dp.procs.lines import LineReader
from fastdeploy_dp.procs.orphans import RUN_MARK, OrphanReaper, settle_notes

KILL_TIMEOUT = 10.0  # a process that is stuck in a GPU driver can survive SIGKILL


@dataclass
class ChildState:
    """All that is needed to go on controlling a child, also from a program that we have executed."""

    keeper: int  # its pid
    lifeline: int  # this and the next two are descriptors
    channel: int
    output: int
    pid: int | None = None
    ending: str | None = None
    unsent: bytes = b""  # the rest of the line that is being written to the channel
    unread: tuple[bytes, ...] = (b"", b"", b"")  # the beginnings of lines from the three descriptors


def spawn(
    module: str,
    stdin: bytes,
    env: Mapping[str, str],
    run_folder: Path,
    pass_fds: tuple[int, ...] = (),
    root: Path = ROOT,
    *,
    captures_output: bool = True,
) -> ChildState:
    """Runs `python -m module CHANNEL_FD`, where CHANNEL_FD is a socket connected to us. Raises OSError.

    A launch spec goes in `stdin`, so that no secret is in argv. Output that is not captured goes to our
    standard error.
    """
    command, env = python_command(module, {**env, RUN_MARK: str(run_folder)}, root)
    with ExitStack() as ours, ExitStack() as theirs:
        lifeline, channel, output = pairs = [
            tuple(end.detach() for end in socket.socketpair()),
            tuple(end.detach() for end in socket.socketpair()),
            os.pipe(),
        ]
        for our_end, their_end in pairs:
            ours.callback(os.close, our_end)
            theirs.callback(os.close, their_end)
        file = theirs.enter_context(open(os.memfd_create("orders"), "r+b"))
        file.write(stdin)
        file.seek(0)
        keeper_command = [sys.executable, "-I", "-S", keeper.__file__, str(lifeline[1]), str(run_folder)]
        process = subprocess.Popen(
            [*keeper_command, *command, str(channel[1])],
            stdin=file,
            stdout=output[1] if captures_output else 2,
            stderr=subprocess.STDOUT,
            env=env,
            pass_fds=(lifeline[1], channel[1], *pass_fds),
            start_new_session=True,  # Ctrl-C goes only to the launcher, which stops its children in order
        )
        process.returncode = 0  # Child waits for it by pid, so Popen must not
        ours.pop_all()
    return ChildState(process.pid, lifeline[0], channel[0], output[0])


class Child:
    """Controls a child that `spawn` has started.

    `on_message` gets each line that the child writes to its channel, and `on_output` each line of its
    standard output and error. `on_change` is called when `pid`, `ending` or `gone` changes.
    """

    def __init__(
        self,
        state: ChildState,
        *,
        run_folder: Path,
        reaper: OrphanReaper,
        on_message: Callable[[bytes], None],
        on_output: Callable[[bytes], None],
        on_change: Callable[[], None],
    ) -> None:
        self.pid = state.pid
        self.ending = state.ending  # how it died, such as "exited with code 1"
        self.killed = False  # whether it died of SIGKILL, so not by its own fault
        self.gone = False  # whether it and all its descendants have exited
        self._keeper = state.keeper
        self._lifeline, self._channel, self._output = state.lifeline, state.channel, state.output
        self._reaper = reaper
        self._run_folder = run_folder
        self._on_change = on_change
        self._unsent = state.unsent
        self._newest = b""  # the line to write after `_unsent`
        reaper.keepers.add(self._keeper)
        keeper_ended = asyncio.Event()
        self._readers = [
            LineReader(self._lifeline, self._on_report, keeper_ended.set, rest=state.unread[0]),
            LineReader(self._channel, on_message, rest=state.unread[1]),
            LineReader(self._output, on_output, limit=1 << 16, rest=state.unread[2]),
        ]
        self._cleanup = asyncio.ensure_future(self._clean_up(keeper_ended))

    @property
    def state(self) -> ChildState:
        descriptors, unread = (self._lifeline, self._channel, self._output), (r.rest for r in self._readers)
        return ChildState(self._keeper, *descriptors, self.pid, self.ending, self._unsent, tuple(unread))

    @property
    def live_pid(self) -> int | None:
        return None if self.ending else self.pid

    @property
    def notes_name(self) -> str:
        """The name of its keeper's notes file in the run folder."""
        return Path(keeper.notes_path(self._run_folder, self._keeper)).name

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
        _, code = os.waitpid(self._keeper, 0)
        self._reaper.keepers.discard(self._keeper)
        if self.ending is None:
            self._died(-signal.SIGKILL)  # the keeper died, so the kernel killed the child
        if code:
            await self._reaper.end_all()
            settle_notes(self._run_folder, self._keeper)
        for reader in self._readers:
            reader.finish()
        asyncio.get_running_loop().remove_writer(self._channel)
        for descriptor in (self._lifeline, self._channel, self._output):
            os.close(descriptor)
        self.gone = True
        self._on_change()

    def send_signal(self, number: int) -> None:
        if not self.gone:
            with suppress(OSError):
                os.write(self._lifeline, bytes([number]))

    def send_newest(self, line: bytes) -> None:
        """Sends a line without blocking. It replaces an earlier line that has not started to be sent."""
        if self.ending is None:
            self._newest = line
            asyncio.get_running_loop().add_writer(self._channel, self._write)

    def _write(self) -> None:
        if not self._unsent:
            self._unsent, self._newest = self._newest, b""
        try:
            self._unsent = self._unsent[os.write(self._channel, self._unsent) :]
        except BlockingIOError:
            return
        except OSError:
            self._unsent = self._newest = b""
        if not self._unsent and not self._newest:
            asyncio.get_running_loop().remove_writer(self._channel)

    async def stop(self, grace: float) -> bool:
        """Sends SIGTERM, then SIGKILL after `grace` seconds. Returns whether the whole tree has exited."""
        if self._keeper in self._reaper.keepers:  # so it has not been reaped, and the pid is still its own
            os.kill(self._keeper, signal.SIGCONT)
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
