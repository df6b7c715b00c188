"""Chooses each step's tokens and gives them KV blocks. Touches no tensor."""

from collections import OrderedDict

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.engine.sequence import Chunk, Sequence
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for, extend_hashes


class Scheduler:
    """First come, first served. Every sequence must fit in the pool on its own.

    Only the youngest running sequence is ever preempted, so the oldest always gets to its end.
    """

    def __init__(self, pool: BlockPool, *, max_seqs: int, max_batched_tokens: int) -> None:
        self.pool = pool
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._max_seqs = max_seqs
        self._max_batched_tokens = max_batched_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.key] = sequence

    def remove(self, key: int) -> None:
        self.waiting.pop(key, None)
        if sequence := self.running.pop(key, None):
            self.pool.release(sequence.blocks)

    def schedule(self) -> list[Chunk]:
        """Not empty while there is any sequence."""
        for sequence in list(self.running.values()):
            self._grow(sequence)
        # Decodes go first, so that a long prompt slows the open streams but never halts them.
        queue = iter(sorted(self.running.values(), key=lambda sequence: sequence.pending > 1))
        chunks: list[Chunk] = []
        budget = self._max_batched_tokens
        while budget and (chosen := next(queue, None) or self._admit()):
            count = min(chosen.pending, budget)
            chunks.append(Chunk(chosen, chosen.computed, chosen.computed + count))
            budget -= count
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Records that a chunk has been computed, and offers the blocks that it filled for reuse."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        for index in range(chunk.start // BLOCK_SIZE, chunk.stop // BLOCK_SIZE):
            extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
            self.pool.publish(sequence.blocks[index], sequence.hashes[index])

    def _grow(self, sequence: Sequence) -> None:
        while sequence.key in self.running and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
            if self.pool.free:
                sequence.blocks += self.pool.allocate(1)
            else:
                self._preempt_youngest()

    def _preempt_youngest(self) -> None:
        key, sequence = self.running.popitem()
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
        self.waiting[key] = sequence
        self.waiting.move_to_end(key, last=False)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_seqs:
            return None
        sequence = next(iter(self.waiting.values()))
        extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        cached = self.pool.claim_prefix(sequence.hashes[: sequence.first_needed // BLOCK_SIZE])
        # The whole prompt gets its blocks now, so that two long prompts cannot starve each other halfway.
        needed = blocks_for(len(sequence.tokens)) - len(cached)
        # With no block to spare for each running sequence, the newcomer would soon be preempted.
        if needed + len(self.running) > self.pool.free:
            self.pool.release(cached)
            return None
        sequence.blocks = cached + self.pool.allocate(needed)
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.running[sequence.key] = self.waiting.pop(sequence.key)
        return sequence
