"""How the files under --cache-dir are written, shared between ranks, and in the end removed."""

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
    """Whether this process got the folder's lock, which ends with its holder. Raises OSError."""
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
    """For the holder of the folder's lock. Raises OSError."""
    path.unlink(missing_ok=True)  # ranks that still map the old file keep their pages
    try:
        # A file without a name leaves nothing behind, even after SIGKILL.
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o644)
    except OSError:
        # Not on every file system. The next writer overwrites what an interrupted one left.
        partial = path.with_stem("partial")
        with partial.open("wb") as file:
            write(file)
        partial.replace(path)
        return
    with open(descriptor, "wb") as file:
        write(file)
        file.flush()
        # Python calls linkat, which alone can follow this link, only when it is given a descriptor.
        os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)


def remove_unused(paths: Iterable[Path]) -> None:
    """Those that no start has used for a month. Another deployment may be removing them too."""
    for path in paths:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > UNUSED_SECONDS:
                path.unlink()
