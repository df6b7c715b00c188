"""The hashes of the blocks that a rank has cached, which API servers need for cache-aware routing."""

from collections import Counter


class CachedHashes:
    """Counts a hash's copies in the pool and the host tier, and collects the changes to report."""

    def __init__(self) -> None:
        self._copies: Counter[bytes] = Counter()
        self._unreported: dict[bytes, bool] = {}  # True if the hash was stored, False if it was dropped

    def add(self, block_hash: bytes) -> None:
        self._copies[block_hash] += 1
        if self._copies[block_hash] == 1:
            self._record_change(block_hash, stored=True)

    def remove(self, block_hash: bytes) -> None:
        self._copies[block_hash] -= 1
        if not self._copies[block_hash]:
            del self._copies[block_hash]
            self._record_change(block_hash, stored=False)

    def _record_change(self, block_hash: bytes, *, stored: bool) -> None:
        # A change that undoes an unreported one cancels it. That also bounds the size of `_unreported`.
        if self._unreported.pop(block_hash, None) is None:
            self._unreported[block_hash] = stored

    def reported(self) -> list[bytes]:
        """The cached hashes as of the last `take_changes`.

        An API server that has just connected starts from this list, and applies the next changes to it.
        """
        unchanged = [block_hash for block_hash in self._copies if block_hash not in self._unreported]
        return unchanged + [block_hash for block_hash, stored in self._unreported.items() if not stored]

    def take_changes(self) -> tuple[list[bytes], list[bytes]]:
        """The hashes that were stored, and those that were dropped, since the last call."""
        changes, self._unreported = self._unreported, {}
        return [h for h in changes if changes[h]], [h for h in changes if not changes[h]]
