"""Locks, writes and expires the files under --cache-dir, which all ranks share."""

import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

UNUSED_SECONDS = 30 * 24 * 3600


@contextmanager
def locked(folder: Path, keep_waiting: Callable[[], bool]) -> Iterator[bool]:
    """Waits for the folder's lock while `keep_waiting()` is true, and yields whether it got the lock.

    The lock is released if its holder dies. Raises OSError.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        held = False
        while not held:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                held = True
            except BlockingIOError:
                if not keep_waiting():
                    break
                time.sleep(0.02)
        yield held


def write_atomically(path: Path, write: Callable[[BinaryIO], object]) -> None:
    """`path` appears only once it is complete. The caller must hold the folder's lock. Raises OSError."""
    path.unlink(missing_ok=True)  # ranks that still map the old file keep their pages
    try:
        # A file without a name leaves nothing behind, even after SIGKILL.
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o644)
    except OSError:
        # Some file systems lack O_TMPFILE. There, the next writer overwrites an interrupted writer's file.
        partial = path.with_stem("partial")
        with partial.open("wb") as file:
            write(file)
        partial.replace(path)
        return
    with open(descriptor, "wb") as file:
        write(file)
        file.flush()
        # Only linkat follows the /proc link, and Python uses linkat only if `src_dir_fd` is given.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a read-only cache is still usable
        os.utime(path)


def remove_unused(paths: Iterable[Path]) -> None:
    """Removes the files that no start has used for 30 days. Another deployment may be doing the same."""
    for path in paths:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > UNUSED_SECONDS:
                path.unlink()
