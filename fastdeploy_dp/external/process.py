"""An engine's server as a child of its rank."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from fastdeploy_dp.config.plan import RankPlan
from fastdeploy_dp.errors import StartupError
from fastdeploy_dp.external.slot import Launch
from fastdeploy_dp.procs.child import describe_exit
from fastdeploy_dp.procs.interpreter import without_own_path
from fastdeploy_dp.procs.leftovers import SharedFiles

GRACE = 1.2  # within the launcher's own for the rank


class EngineProcess:
    """Under a launcher, the rank's keeper ends whatever is left of its tree; `stop` is for the rest."""

    def __init__(self, launch: Launch, plan: RankPlan, scratch: Path) -> None:
        """Raises StartupError."""
        self._files = SharedFiles(scratch)
        self._tree: set[psutil.Process] = set()
        for path, text in launch.files.items():
            path.write_text(text)
        env = {
            name: value for name, value in without_own_path(os.environ).items() if name not in launch.unset
        }
        # Only the engine is held to the cores: the rank's own work should go wherever there is room.
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, map(int, plan.devices) if plan.pinned else own_cores)
        try:
            self._process = subprocess.Popen(launch.command, env=env | launch.env, stdin=subprocess.DEVNULL)
        except OSError as error:
            raise StartupError(f"cannot run {launch.command[0]}: {error.strerror}; check it") from None
        finally:
            os.sched_setaffinity(0, own_cores)
        self.pid = self._process.pid

    @property
    def ending(self) -> str | None:
        """Any end is a failure: engines exit with 0 when they cannot start."""
        return None if (code := self._process.poll()) is None else describe_exit(code)

    def cpu_seconds(self) -> float:
        try:
            return sum(psutil.Process(self.pid).cpu_times()[:2])
        except psutil.Error:
            return 0.0

    def take_stock(self, *, thorough: bool) -> None:
        """Notes its descendants and their shared memory, which cannot be found once it is dead."""
        if (self._files.has_news() or thorough) and not self.ending:
            with suppress(psutil.Error):
                own = psutil.Process(self.pid)
                self._tree = {p for p in self._tree if p.is_running()} | {own, *own.children(recursive=True)}
                self._files.note(self._tree)

    async def stop(self) -> None:
        self.take_stock(thorough=True)
        self._process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + GRACE
        while not self.ending and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for process in self._tree:
            with suppress(psutil.Error):
                process.kill()  # psutil checks the start time, so a reused pid is spared
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE)
        self._files.remove()
