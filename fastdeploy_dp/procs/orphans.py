"""Ends what is left when a keeper itself has been killed."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from fastdeploy_dp.procs.keeper import adopt_orphans, notes_path, own_children, remove_noted

# In the environment of all that a deployment starts; its value is the run folder.
RUN_MARK = "FASTDEPLOY_DP_RUN"


class OrphanReaper:
    """Takes in the trees of dead keepers, and tells them from processes that are not ours."""

    def __init__(self) -> None:
        self.keepers: set[int] = set()
        # A script that starts jobs and then execs the launcher hands it children that are not its own.
        self._foreign_sessions = {os.getsid(0)}
        for inherited in psutil.Process().children(recursive=True):
            with suppress(ProcessLookupError):
                self._foreign_sessions.add(os.getsid(inherited.pid))
        adopt_orphans()

    async def end_all(self) -> None:
        while orphans := [pid for pid in own_children() if self._is_orphan(pid)]:
            for pid in orphans:
                with suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
            await asyncio.sleep(0.01)

    def _is_orphan(self, pid: int) -> bool:
        return pid not in self.keepers and os.getsid(pid) not in self._foreign_sessions


def settle_notes(run_folder: Path, keeper: int | str = "*") -> None:
    """Removes the files that a killed keeper would have."""
    for notes in run_folder.glob(Path(notes_path(run_folder, keeper)).name):
        with suppress(OSError):
            remove_noted(notes.read_text())
            notes.unlink()


def end_marked(run_folder: Path) -> int:
    """Kills the survivors of a deployment whose launcher and keepers all died. Returns how many."""
    ended = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.uids().real == os.getuid() and process.pid != os.getpid()
            if ours and process.environ().get(RUN_MARK) == str(run_folder):
                process.kill()  # psutil checks the start time, so a reused pid is spared
                ended += 1
    settle_notes(run_folder)
    return ended
