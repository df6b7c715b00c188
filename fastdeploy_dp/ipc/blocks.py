"""Names for KV blocks that mean the same in every process."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_SIZE = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], salt: str) -> None:
    """Appends the hash of each full block of `tokens` that `hashes` lacks.

    A hash covers the salt and all tokens up to the block's end, as the block's contents do.
    """
    for start in range(len(hashes) * BLOCK_SIZE, len(tokens) - BLOCK_SIZE + 1, BLOCK_SIZE):
        hashes.append(_next_hash(hashes, tokens[start : start + BLOCK_SIZE], salt))


def with_partial_block(hashes: list[bytes], tokens: Sequence[int], salt: str) -> list[bytes]:
    """The hashes of all blocks of `tokens`. `hashes` must have those of the full ones, and may have more."""
    full = hashes[: len(tokens) // BLOCK_SIZE]
    rest = tokens[len(full) * BLOCK_SIZE :]
    return [*full, _next_hash(full, rest, salt)] if rest else full


def _next_hash(hashes: list[bytes], tokens: Sequence[int], salt: str) -> bytes:
    parent = hashes[-1] if hashes else blake2b(salt.encode(), digest_size=16, person=b"salt").digest()
    return blake2b(parent + array("I", tokens).tobytes(), digest_size=16).digest()
