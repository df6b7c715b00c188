"""Chooses each step's tokens and gives them KV blocks. Touches no tensor."""

from collections import OrderedDict
from collections.abc import Iterator

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.cache.tiers import CacheTiers
from fastdeploy_dp.engine.sequence import Chunk, Sequence
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for, extend_hashes


class Scheduler:
    """First come, first served, with flex sequences after all others. Each must fit in the pool on its own.

    Only the last in that order is ever preempted, so the first always gets to its end.
    """

    def __init__(self, pool: BlockPool, *, max_seqs: int, max_batched_tokens: int) -> None:
        self.pool = pool
        self.tiers: CacheTiers | None = None
        self.restored_tokens = self.received_tokens = 0
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.waiting_flex: OrderedDict[int, Sequence] = OrderedDict()
        self._max_seqs = max_seqs
        self._max_batched_tokens = max_batched_tokens

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.waiting_flex)

    def _line(self, sequence: Sequence) -> OrderedDict[int, Sequence]:
        return self.waiting_flex if sequence.sampling.flex else self.waiting

    def add(self, sequence: Sequence) -> None:
        self._line(sequence)[sequence.key] = sequence

    def remove(self, key: int) -> None:
        self.waiting.pop(key, None)
        self.waiting_flex.pop(key, None)
        if sequence := self.running.pop(key, None):
            self._take_blocks(sequence)

    def _take_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.filling = [], 0, False
        if sequence.constraint:
            sequence.constraint.mask.cancel()
            sequence.constraint = sequence.logits = None

    def schedule(self) -> list[Chunk]:
        """Not empty while there is any sequence, unless all wait for the tiers or for their grammars."""
        for sequence in list(self.running.values()):
            self._grow(sequence)
        queue = self._in_turn()
        chunks: list[Chunk] = []
        budget = self._max_batched_tokens
        while budget and (chosen := next(queue, None)):
            if chosen.filling or not chosen.pending:
                continue
            count = min(chosen.pending, budget)
            chunks.append(Chunk(chosen, chosen.computed, chosen.computed + count))
            budget -= count
        return chunks

    def _in_turn(self) -> Iterator[Sequence]:
        """Lazy: a sequence is admitted only if the step has tokens left for it."""
        for flex, line in ((False, self.waiting), (True, self.waiting_flex)):
            # Decodes go first, so that a long prompt slows the open streams but never halts them.
            yield from sorted(self._running(flex=flex), key=lambda sequence: sequence.pending > 1)
            while line and not (flex and self.waiting) and self._admit(first := next(iter(line.values()))):
                yield first

    def _running(self, *, flex: bool) -> list[Sequence]:
        return [sequence for sequence in self.running.values() if sequence.sampling.flex == flex]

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
                self._preempt((self._running(flex=True) or self._running(flex=False))[-1])

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence.key)
        self.add(sequence)
        self._line(sequence).move_to_end(sequence.key, last=False)

    def _admit(self, sequence: Sequence) -> bool:
        yielding = [] if sequence.sampling.flex else self._running(flex=True)
        if len(self.running) - len(yielding) >= self._max_seqs:
            return False
        extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        reusable = sequence.hashes[: sequence.first_needed // BLOCK_SIZE]
        cached = self.pool.claim_prefix(reusable)
        uncached = reusable[len(cached) :]
        # The whole prompt gets its blocks now, so that two long prompts cannot starve each other halfway.
        needed = blocks_for(len(sequence.tokens)) - len(cached)
        if self._fits(needed, without=yielding):  # or they would lose their place for nothing
            while yielding and not self._fits(needed, without=[]):
                self._preempt(yielding.pop())
        if not self._fits(needed, without=[]) or (self.tiers and not self.tiers.make_room(needed, uncached)):
            self.pool.release(cached)
            return False
        sequence.blocks = cached + self.pool.allocate(needed)
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        self.running[sequence.key] = self._line(sequence).pop(sequence.key)
        if self.tiers:
            self._fetch(self.tiers, sequence, uncached)
        return True

    def _fits(self, blocks: int, *, without: list[Sequence]) -> bool:
        others = len(self.running) - len(without)
        free = self.pool.free + sum(len(sequence.blocks) for sequence in without)
        # With no block to spare for each running sequence, the newcomer would soon be preempted.
        return others < self._max_seqs and blocks + others <= free

    def _fetch(self, tiers: CacheTiers, sequence: Sequence, uncached: list[bytes]) -> None:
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
