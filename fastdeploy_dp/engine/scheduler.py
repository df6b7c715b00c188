"""Chooses each step's tokens and gives them KV blocks. Touches no tensor."""

from collections import OrderedDict

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.cache.tiers import Tiers
from fastdeploy_dp.engine.sequence import Chunk, Sequence
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for, extend_hashes


class Scheduler:
    """First come, first served. Every sequence must fit in the pool on its own.

    Only the youngest running sequence is ever preempted, so the oldest always gets to its end.
    """

    def __init__(self, pool: BlockPool, *, max_seqs: int, max_batched_tokens: int) -> None:
        self.pool = pool
        self.tiers: Tiers | None = None
        self.restored_tokens = self.received_tokens = 0
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._max_seqs = max_seqs
        self._max_batched_tokens = max_batched_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.key] = sequence

    def remove(self, key: int) -> None:
        self.waiting.pop(key, None)
        if sequence := self.running.pop(key, None):
            self._take_blocks(sequence)

    def _take_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.filling = [], 0, False

    def schedule(self) -> list[Chunk]:
        """Not empty while there is any sequence, unless all wait for the tiers."""
        for sequence in list(self.running.values()):
            self._grow(sequence)
        # Decodes go first, so that a long prompt slows the open streams but never halts them.
        queue = iter(sorted(self.running.values(), key=lambda sequence: sequence.pending > 1))
        chunks: list[Chunk] = []
        budget = self._max_batched_tokens
        while budget and (chosen := next(queue, None) or self._admit()):
            if chosen.filling:
                continue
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
        self._take_blocks(sequence)
        self.waiting[key] = sequence
        self.waiting.move_to_end(key, last=False)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._max_seqs:
            return None
        sequence = next(iter(self.waiting.values()))
        extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        reusable = sequence.hashes[: sequence.first_needed // BLOCK_SIZE]
        cached = self.pool.claim_prefix(reusable)
        uncached = reusable[len(cached) :]
        # The whole prompt gets its blocks now, so that two long prompts cannot starve each other halfway.
        needed = blocks_for(len(sequence.tokens)) - len(cached)
        # With no block to spare for each running sequence, the newcomer would soon be preempted.
        if needed + len(self.running) > self.pool.free or (
            self.tiers and not self.tiers.make_room(needed, uncached)
        ):
            self.pool.release(cached)
            return None
        sequence.blocks = cached + self.pool.allocate(needed)
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.running[sequence.key] = self.waiting.pop(sequence.key)
        if self.tiers:
            self._fetch(self.tiers, sequence, uncached)
        return sequence

    def _fetch(self, tiers: Tiers, sequence: Sequence, uncached: list[bytes]) -> None:
        """Has what the pool lacks brought in from a prefill rank or the host tier, if either has it."""
        blocks, start = sequence.blocks, sequence.computed
        ticket, sequence.ticket = sequence.ticket, None

        def filled(count: int) -> None:
            if sequence.blocks is not blocks:  # aborted or preempted meanwhile
                return
            sequence.filling = False
            self.complete(Chunk(sequence, start, min(start + count * BLOCK_SIZE, len(sequence.tokens) - 1)))
            if ticket:
                self.received_tokens += sequence.computed - start
            else:
                self.restored_tokens += sequence.computed - start
                if not sequence.generated:
                    sequence.cached_tokens = sequence.computed

        first = start // BLOCK_SIZE
        if ticket and sequence.pending > 1:
            tiers.pull(ticket, first, blocks[first : blocks_for(len(sequence.tokens) - 1)], filled)
            sequence.filling = True
        else:
            sequence.filling = tiers.restore(uncached, blocks[first:], filled)
