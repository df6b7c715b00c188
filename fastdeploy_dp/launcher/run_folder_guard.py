"""Makes the run folder again if something deletes it, as systemd's RemoveIPC does when a user logs out.

A deleted socket or file lives on while a descriptor refers to it, and /proc/PID/fd/N still leads to it. So
the parent holds a descriptor for each entry, and replaces a deleted entry with a link to that descriptor.
No other process has to bind or map anything again, or even notice. Subfolders are not brought back.
"""

import asyncio
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase

from fastdeploy_dp.ipc.run_folder import REPAIR_INTERVAL, HeldFolder


class RunFolderGuard:
    """Entries that are no longer needed must go through `remove`, or they come back."""

    def __init__(self, folder: HeldFolder, log: Callable[[str], None]) -> None:
        self.path = folder.path
        self._folder = folder
        self._log = log
        self._descriptors: dict[str, int] = {}  # by the entry's name
        self._problem = ""

    async def run(self) -> None:
        while True:
            self.repair()
            await asyncio.sleep(REPAIR_INTERVAL)

    def repair(self) -> None:
        """Brings back what has been deleted, and takes hold of what is new."""
        try:
            if self._folder.renew():
                self._log(f"warning: the run folder {self.path} was deleted; made it again")
            self._repair_entries()
            self._problem = ""
        except (FileNotFoundError, FileExistsError):
            pass  # someone is changing the folder right now, and the next call sees the result
        except OSError as error:
            if str(error) != self._problem:
                self._problem = str(error)
                self._log(f"warning: cannot keep up the run folder, so restarts may fail: {error}")

    def _repair_entries(self) -> None:
        path = self.path
        with os.scandir(path) as entries:
            present = {entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)}
        for name in self._descriptors.keys() - present:
            descriptor = self._descriptors[name]
            is_link = stat.S_ISLNK(os.fstat(descriptor).st_mode)
            target = os.readlink("", dir_fd=descriptor) if is_link else f"/proc/{os.getpid()}/fd/{descriptor}"
            (path / name).symlink_to(target)
        for name in present - self._descriptors.keys():
            self._descriptors[name] = os.open(path / name, os.O_PATH | os.O_NOFOLLOW)

    def remove(self, pattern: str) -> None:
        for path in self.path.glob(pattern):
            with suppress(FileNotFoundError):
                path.unlink()
        for name in [name for name in self._descriptors if fnmatchcase(name, pattern)]:
            os.close(self._descriptors.pop(name))

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
