"""Kills the processes that are left over when a keeper itself has been killed."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from fastdeploy_dp.procs.keeper import adopt_orphans, notes_path, own_children, remove_noted

# This variable is set in every process that a deployment starts. Its value is the run folder's path.
RUN_MARK = "FASTDEPLOY_DP_RUN"


class OrphanReaper:
    """Makes this process a subreaper, so that it inherits and can kill the descendants of a dead keeper."""

    def __init__(self) -> None:
        self.keepers: set[int] = set()
        # If a script starts background jobs and then execs the launcher, those jobs become our children.
        # Remember their sessions, so that we never kill them.
        self._foreign_sessions = _present_sessions()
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


def _present_sessions() -> set[int]:
    sessions = {os.getsid(0)}
    for inherited in psutil.Process().children(recursive=True):
        with suppress(ProcessLookupError):
            sessions.add(os.getsid(inherited.pid))
    return sessions


def settle_notes(run_folder: Path, keeper: int | str = "*") -> None:
    """Removes the files in the notes of a killed keeper, or by default of all keepers."""
    for notes in run_folder.glob(Path(notes_path(run_folder, keeper)).name):
        with suppress(OSError):
            remove_noted(notes.read_text())
            notes.unlink()


def end_marked(run_folder: Path) -> int:
    """Kills the processes of a deployment whose launcher and keepers have all died. Returns how many."""
    ended = 0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            ours = process.uids().real == os.getuid() and process.pid != os.getpid()
            if ours and process.environ().get(RUN_MARK) == str(run_folder):
                process.kill()  # psutil checks the start time, so a reused pid is spared
                ended += 1
    settle_notes(run_folder)
    return ended
