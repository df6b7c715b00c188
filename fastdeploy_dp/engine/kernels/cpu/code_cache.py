"""Machine code on disk, so that a kernel is compiled once and not by every rank at every start."""

import time
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from fastdeploy_dp.engine.cache_files import locked, mark_used, remove_unused, write_atomically

_DIGEST_BYTES = 16
# Compiling takes well under a second. Whoever holds the lock for this long has been stopped.
_PATIENCE_SECONDS = 10


def cached(folder: Path, recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives. `recipe` is all that this depends on. Works without a usable folder too."""
    path = folder / f"{_digest(recipe.encode()).hex()}.kernel"
    if content := _read(path):
        return content
    deadline = time.monotonic() + _PATIENCE_SECONDS
    with suppress(OSError), locked(folder, lambda: time.monotonic() < deadline) as held:
        if held and not (content := _read(path)):
            content = built = build()
            remove_unused(folder.glob("*.kernel"))
            write_atomically(path, lambda file: file.write(_seal(path, built) + built))
    return content or build()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    seal, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if seal != _seal(path, content):
        return None
    mark_used(path)
    return content


def _seal(path: Path, content: bytes) -> bytes:
    """Covers the name too: another kernel's code would run just as badly as damaged code."""
    return _digest(path.name.encode() + content)


def _digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=_DIGEST_BYTES).digest()
