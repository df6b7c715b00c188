"""Caches machine code on disk, so that a kernel is compiled once and not by every rank at every start."""

import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from fastdeploy_dp.engine.cache_files import locked, mark_used, remove_unused, write_atomically

_DIGEST_BYTES = 16
# In seconds. Compiling takes well under one, so a rank that holds the lock for this long is frozen.
_LOCK_TIMEOUT = 10


def cached(folder: Path, key: str, build: Callable[[], bytes]) -> bytes:
    """Returns the entry for `key`, or calls `build` and stores its result.

    `key` must cover everything that the result depends on. If the folder is unusable, nothing is stored.
    """
    path = folder / f"{_digest(key.encode()).hex()}.kernel"
    if content := _read(path):
        return content
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with suppress(OSError), locked(folder, lambda: time.monotonic() < deadline) as held:
        if held and not (content := _read(path)):
            content = built = build()
            remove_unused(folder.glob("*.kernel"))
            write_atomically(path, lambda file: file.write(_checksum(path, built) + built))
    return content or build()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if checksum != _checksum(path, content):
        return None
    mark_used(path)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    """Includes the file's name, so that another kernel's code under this name is rejected too."""
    return _digest(path.name.encode() + content)


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=_DIGEST_BYTES).digest()
