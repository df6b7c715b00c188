"""Keeps the raw events of a stream, for the rank that may have to resume it."""

import zlib

BLOCK_CHUNKS = 64
# Events repeat most of their bytes, so this holds about a million tokens.
MAX_COMPRESSED_BYTES = 16 << 20


class SentEvents:
    __slots__ = ("_blocks", "_compressed_bytes", "_latest")

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._compressed_bytes = 0
        self._latest: list[bytes] = []

    def add(self, events: bytes) -> bool:
        """False if it has become too large to keep."""
        self._latest.append(events)
        return len(self._latest) < BLOCK_CHUNKS or self._compress() <= MAX_COMPRESSED_BYTES

    def blocks(self) -> list[bytes]:
        self._compress()
        return list(self._blocks)

    def _compress(self) -> int:
        self._blocks.append(zlib.compress(b"".join(self._latest), 1))
        self._latest.clear()
        self._compressed_bytes += len(self._blocks[-1])
        return self._compressed_bytes
