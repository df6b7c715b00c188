"""Notes the files that a foreign program keeps in shared memory, so that they go when it is killed."""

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
    """A file counts as the program's if it is newer than this object, and the program maps or binds it."""

    def __init__(self, scratch: Path) -> None:
        """Makes the folder `scratch`, which counts too."""
        self._known = self._listed = _listing()
        self._notes = ""
        run_folder = os.environ.get(RUN_MARK)
        kept = Path(notes_path(run_folder, os.getppid())) if run_folder else None
        self._keepers_copy = kept if kept and kept.exists() else None
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        self._add(str(scratch))

    def has_news(self) -> bool:
        return _listing() != self._listed

    def note(self, processes: Iterable[psutil.Process]) -> None:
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
            if self._keepers_copy:
                with self._keepers_copy.open("a") as notes:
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
        # Not psutil's memory_maps, which has the kernel count the pages of each mapping.
        mapped = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
        bound = [str(connection.laddr) for connection in process.net_connections("unix")]
    except (OSError, psutil.Error):
        return []
    return [line.split(maxsplit=5)[-1] for line in mapped] + bound
