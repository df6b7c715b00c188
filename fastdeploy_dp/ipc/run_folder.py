"""A deployment's private folder, which holds its sockets and shared memory.

Every process that needs the folder holds a shared lock on it. The kernel drops locks with their
process, so a folder whose lock is free belongs to nobody.
"""

import asyncio
import fcntl
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from fastdeploy_dp.errors import StartupError

REPAIR_INTERVAL = 0.25  # a launcher makes its folder again this soon after someone has deleted it


def _root() -> Path:
    # Never TMPDIR: the path of a Unix socket may have 107 bytes at most.
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp")


def folder_path(suffix: object) -> Path:
    if not re.fullmatch(r"[\w.-]{1,40}", str(suffix), re.ASCII):
        raise ValueError(
            f"the suffix {suffix!r} must be 1 to 40 letters, digits, dots, dashes or underscores"
        )
    return _root() / f"fastdeploy-dp-{os.getuid()}-{suffix}"


def own_folders() -> list[Path]:
    return sorted(_root().glob(f"fastdeploy-dp-{os.getuid()}-*"))


def _open(path: Path) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"{path} is not private to this user")
    return descriptor


def _lock_alone(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


class HeldFolder:
    """A hold on a private folder, which is made if it does not exist. Raises OSError."""

    def __init__(self, path: Path, locked: int | None = None, *, is_temporary: bool = True) -> None:
        self.path = path
        self.is_temporary = is_temporary
        self._descriptor: int | None = self._hold() if locked is None else locked

    def _hold(self) -> int:
        while (descriptor := self._try_to_hold()) is None:
            pass
        return descriptor

    def _try_to_hold(self) -> int | None:
        """None if another start swept the new folder away before it was locked."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        try:
            descriptor = _open(self.path)
        except FileNotFoundError:
            return None
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)
        return None

    def renew(self) -> bool:
        """Makes and holds the folder again if it has been deleted. Returns whether it had been."""
        if self._descriptor is None or _is_at(self._descriptor, self.path):
            return False
        deleted, self._descriptor = self._descriptor, self._hold()
        os.close(deleted)
        return True

    def release(self) -> None:
        """Lets go. The last holder removes a temporary folder, but not one that has taken its place."""
        if self._descriptor is not None:
            if self.is_temporary and _is_at(self._descriptor, self.path) and _lock_alone(self._descriptor):
                shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._descriptor)
            self._descriptor = None


class RunFolder(HeldFolder):
    def __init__(self, suffix: object) -> None:
        try:
            super().__init__(folder_path(suffix))
        except OSError as error:
            raise StartupError(f"cannot use the run folder: {error}; remove it or free space") from None


def sweep_abandoned(folders: Iterable[Path] | None = None) -> Iterator[Path]:
    """Yields each folder that nobody holds, then removes it. By default, it looks at all run folders."""
    for path in own_folders() if folders is None else folders:
        try:
            descriptor = _open(path)
        except OSError:
            continue
        try:
            if _lock_alone(descriptor):
                yield path
                shutil.rmtree(path, ignore_errors=True)
        finally:
            os.close(descriptor)


class RunFolderGuard:
    """Makes the run folder again if something deletes it, as systemd's RemoveIPC does when a user logs out.

    A deleted socket or file lives on while a descriptor refers to it, and /proc/PID/fd/N still leads to it.
    So this holds a descriptor for each entry, and replaces a deleted entry with a link to that descriptor.
    No other process has to bind or map anything again, or even notice. Subfolders are not brought back.
    Entries that are no longer needed must go through `remove`, or they come back.
    """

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
