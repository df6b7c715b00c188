"""Starts and controls one child process through a keeper (see keeper.py)."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from fastdeploy_dp.procs import keeper
from fastdeploy_dp.procs.interpreter import ROOT, python_command
from fastdeploy_dp.procs.lines import LineReader
from fastdeploy_dp.procs.orphans import RUN_MARK, OrphanReaper, settle_notes

KILL_TIMEOUT = 10.0  # a process that is stuck in a GPU driver can survive SIGKILL


class Child:
    """Runs `python -m module CHANNEL_FD` from the package in `root`. Raises OSError.

    CHANNEL_FD is a socket connected to us, and `on_message` gets each line that the child writes to it.
    `on_output` gets each line of its standard output and error; without it, those go to our standard error.
    `on_change` is called when `pid`, `ending` or `gone` changes. Secrets go in `stdin`, and not in argv.
    """

    def __init__(
        self,
        module: str,
        stdin: bytes,
        env: Mapping[str, str],
        pass_fds: tuple[int, ...],
        *,
        root: Path,
        run_folder: Path,
        reaper: OrphanReaper,
        on_message: Callable[[bytes], None],
        on_output: Callable[[bytes], None] | None,
        on_change: Callable[[], None],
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
            file = theirs.enter_context(open(os.memfd_create("launch-spec"), "r+b"))
            file.write(stdin)
            file.seek(0)
            script = root / Path(keeper.__file__).resolve().relative_to(ROOT)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", script, str(lifeline[1]), run_folder, *command, str(channel[1])],
                stdin=file,
                stdout=output[1] if on_output else 2,
                stderr=subprocess.STDOUT,
                env=env,
                pass_fds=(lifeline[1], channel[1], *pass_fds),
                start_new_session=True,  # Ctrl-C goes only to the launcher, which stops its children in order
            )
            process.returncode = 0  # we wait for it by pid, so Popen must not
            ours.pop_all()
        self._keeper = process.pid
        self._lifeline, self._channel, self._output = lifeline[0], channel[0], output[0]
        reaper.keepers.add(self._keeper)
        keeper_ended = asyncio.Event()
        self._readers = [
            LineReader(self._lifeline, self._on_report, keeper_ended.set),
            LineReader(self._channel, on_message),
            LineReader(self._output, on_output or on_message, limit=1 << 16),
        ]
        self._cleanup = asyncio.ensure_future(self._clean_up(keeper_ended))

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
            await self.wait(timeout)
        return self.gone

    async def wait(self, timeout: float) -> None:
        """Until the whole tree has exited."""
        await asyncio.wait([self._cleanup], timeout=timeout)


def describe_exit(code: int) -> str:
    return f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
