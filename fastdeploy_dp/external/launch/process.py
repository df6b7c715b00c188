"""Runs an engine's server as a child process of its rank."""

import asyncio
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import PortTaken, StartupError
from fastdeploy_dp.external.launch.command_line import EngineCommand
from fastdeploy_dp.external.launch.diagnosis import Diagnosis
from fastdeploy_dp.external.launch.output import EngineOutput
from fastdeploy_dp.procs.child import describe_exit
from fastdeploy_dp.procs.interpreter import without_own_path
from fastdeploy_dp.procs.leftovers import SharedFiles

STOP_GRACE = 1.2  # seconds from SIGTERM to SIGKILL; less than the launcher gives the rank itself
# The programs that do the work of gcc, clang and nvcc, which engines run to build a kernel at its first use.
_COMPILERS = re.compile(r"cc1|cc1plus|lto1|clang(\+\+)?(-\d+)?|cicc|ptxas")


class EngineProcess:
    """`stop` ends the engine and its descendants. If the rank is killed first, the rank's keeper does."""

    def __init__(self, command: EngineCommand, plan: RankPlan, scratch: Path, *, log_output: bool) -> None:
        """Starts the engine. Raises StartupError.

        With `log_output`, its output goes through our logging. Otherwise it inherits our output streams.
        """
        self._shared_files = SharedFiles(scratch)
        self._tree: set[psutil.Process] = set()
        self._port = plan.engine_port
        self._diagnosis = Diagnosis()
        self._compilers: dict[int, float] = {}  # their CPU seconds, by pid
        self._is_stopped = False
        for path, text in command.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        env = {
            name: value for name, value in without_own_path(os.environ).items() if name not in command.unset
        }
        # The engine inherits our CPU affinity, so pin this thread while it starts the engine. Then undo that,
        # so that the rank's own work can run on any free core.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, map(int, plan.devices) if plan.pinned else own_cores)
        try:
            self._process = subprocess.Popen(
                command.command,
                env=env | command.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if log_output else None,
                stderr=subprocess.STDOUT if log_output else None,
            )
        except OSError as error:
            raise StartupError(
                f"cannot run {command.command[0]}: {error.strerror}; check --engine-bin"
            ) from None
        finally:
            os.sched_setaffinity(0, own_cores)
        self.pid = self._process.pid
        self._output = EngineOutput(self._process.stdout, self._diagnosis) if self._process.stdout else None

    @property
    def exit_description(self) -> str | None:
        """How it ended, or None while it runs. Even code 0 is a failure: some failed starts end with it."""
        return None if (code := self._process.poll()) is None else describe_exit(code)

    @property
    def was_killed(self) -> bool:
        return self._process.poll() == -signal.SIGKILL

    def cpu_seconds(self) -> float:
        try:
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        except psutil.Error:
            return 0.0

    def is_compiling(self) -> bool:
        """Whether a compiler among its descendants has worked since the previous call."""
        earlier, self._compilers = self._compilers, {}
        with suppress(psutil.Error):
            for process in psutil.Process(self.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if _COMPILERS.fullmatch(process.name()):
                        self._compilers[process.pid] = sum(process.cpu_times()[:2])
        return bool(self._compilers.items() - earlier.items())

    def track_resources(self, *, force: bool) -> None:
        """Records its descendants and their files in /dev/shm, which cannot be found once it has died.

        The search is slow, so without `force` it is made only if the contents of /dev/shm have changed.
        """
        if (self._shared_files.has_news() or force) and not self.exit_description:
            with suppress(psutil.Error):
                own = psutil.Process(self.pid)
                self._tree = {p for p in self._tree if p.is_running()} | {own, *own.children(recursive=True)}
                self._shared_files.note(self._tree)

    async def explain(self, error: StartupError, *, while_starting: bool) -> StartupError:
        """Stops the engine, and returns the error with the cause that its output shows."""
        is_port_taken = while_starting and self._stranger_has_port()
        if while_starting:  # no request waits, so let it finish saying why
            await self._wait_for_exit()
        await self.stop()
        message = str(error)
        if exceptions := self._diagnosis.exceptions():
            if not while_starting:  # their text may quote a prompt, and every key can read this in /status
                exceptions = list(dict.fromkeys(text.partition(":")[0] for text in exceptions))
            message += f"; the engine raised {' | then '.join(exceptions)}"
        if is_port_taken or (while_starting and self._diagnosis.saw_taken_port):
            return PortTaken(f"{message}; another program seems to have taken one of its ports")
        return StartupError(message)

    def _stranger_has_port(self) -> bool:
        self.track_resources(force=True)
        own = {process.pid for process in self._tree}
        with suppress(psutil.Error):
            listeners = (each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN)
            return any(
                each.laddr and each.laddr.port == self._port and each.pid not in own for each in listeners
            )
        return False

    async def _wait_for_exit(self) -> None:
        deadline = time.monotonic() + STOP_GRACE
        while not self.exit_description and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    async def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self.track_resources(force=True)
        self._process.send_signal(signal.SIGTERM)
        await self._wait_for_exit()
        for process in self._tree:
            with suppress(psutil.Error):
                process.kill()  # psutil checks the start time, so this cannot hit a reused pid
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_GRACE)
        self._shared_files.remove()
        if self._output:
            await self._output.close()
