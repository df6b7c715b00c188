"""Tracks the files that an external engine creates in /dev/shm, so that they are removed if it is killed."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from fastdeploy_dp.procs.keeper import notes_path, remove_noted
from fastdeploy_dp.procs.orphans import RUN_MARK

SHARED_MEMORY = "/dev/shm"


class SharedFiles:
    """A file belongs to the engine if it appeared after this object, and the engine maps or binds it.

    The list also goes to our keeper's notes file, so the files are removed even if this process is killed.
    """

    def __init__(self, scratch: Path) -> None:
        """Also creates the folder `scratch`, which is removed along with the engine's files."""
        self._known = self._listed = _listing()
        self._notes = ""
        run_folder = os.environ.get(RUN_MARK)
        keeper_notes = Path(notes_path(run_folder, os.getppid())) if run_folder else None
        self._keeper_notes = keeper_notes if keeper_notes and keeper_notes.exists() else None
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        self._add(str(scratch))

    def has_news(self) -> bool:
        """Whether files have appeared in /dev/shm, or gone from it, since the last `note`."""
        return _listing() != self._listed

    def note(self, processes: Iterable[psutil.Process]) -> None:
        """Records the new files that any of `processes` uses."""
        self._listed = _listing()
        if new := self._listed - self._known:
            used = new.intersection(path for process in processes for path in _paths_used_by(process))
            self._known = self._known | used
            for path in used:
                self._add(path)

    def _add(self, path: str) -> None:
        with suppress(OSError):
            line = f"{os.lstat(path).st_ino} {path}\n"
            self._notes += line
            if self._keeper_notes:
                with self._keeper_notes.open("a") as notes:
                    notes.write(line)

    def remove(self) -> None:
        remove_noted(self._notes)


def _listing() -> set[str]:
    try:
        return {f"{SHARED_MEMORY}/{name}" for name in os.listdir(SHARED_MEMORY) if name.isprintable()}
    except OSError:
        return set()


def _paths_used_by(process: psutil.Process) -> list[str]:
    try:
        # psutil's memory_maps is slow, because it makes the kernel count the pages of each mapping.
        mapped = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
        bound = [str(connection.laddr) for connection in process.net_connections("unix")]
    except (OSError, psutil.Error):
        return []
    return [line.split(maxsplit=5)[-1] for line in mapped] + bound
