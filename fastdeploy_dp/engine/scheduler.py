"""Chooses each step's tokens and gives them KV blocks. It never touches a tensor."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.cache.block_pool import BlockPool
from fastdeploy_dp.cache.tiers import CacheTiers
from fastdeploy_dp.engine.constraint import Constraint
from fastdeploy_dp.engine.speculation import CHEAP_ROWS, Guesser
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, blocks_for, extend_hashes, with_partial_block
from fastdeploy_dp.ipc.messages import Logprobs, Sampling, Ticket


@dataclass(eq=False)
class Sequence:
    """A request's state inside the engine."""

    key: int
    tokens: list[int]  # the prompt, followed by the output so far
    prompt_length: int
    sampling: Sampling
    salt: str = ""
    stop_ids: frozenset[int] = frozenset()
    # Entry n scores prompt token n + 1. None if the request did not ask for them, or they have been sent.
    prompt_logprobs: list[Logprobs] | None = None
    has_sent_output: bool = False
    hand_off: bool = False  # on a prefill rank: stop after one token, and lease the blocks to a decode rank
    ticket: Ticket | None = None  # where to fetch its blocks

    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    computed: int = 0  # the number of leading tokens whose keys and values are in `blocks`
    awaiting_blocks: bool = False  # true while blocks are being copied from the host tier or another rank
    cached_tokens: int | None = None  # prompt tokens found in the cache when it was first admitted
    arrived: float = field(default_factory=time.monotonic)
    queued_ms: int = 0  # from its arrival until it was first admitted
    constraint: Constraint | None = None  # set while it runs, if it has a grammar
    logits: NDArray[np.float32] | None = None  # kept until the constraint's mask is ready
    guesser: Guesser = field(default_factory=Guesser)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        """The number of tokens still to compute: 1 while decoding, and more during prefill."""
        return len(self.tokens) - self.computed

    @property
    def first_uncacheable(self) -> int:
        """The first position whose logits are needed. Cached blocks hold no logits, so it must be run."""
        if self.prompt_logprobs is not None:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1


@dataclass(frozen=True)
class Chunk:
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    stop: int
    guesses: tuple[int, ...] = ()  # for the positions from `stop` on

    def __len__(self) -> int:
        return self.stop - self.start


class Scheduler:
    """Serves sequences in order of arrival. API servers decide that order, and send only what has room.

    When blocks run out, the last sequence in that order is preempted. Every sequence must fit in the pool
    by itself, so the first one always finishes.
    """

    def __init__(self, pool: BlockPool, *, max_seqs: int, max_batched_tokens: int) -> None:
        self.pool = pool
        self.tiers: CacheTiers | None = None
        self.restored_tokens = self.received_tokens = 0
        self.seconds_per_block: float | None = None  # of its latest prefill
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._max_seqs = max_seqs
        self._max_batched_tokens = max_batched_tokens

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.key] = sequence

    def remove(self, key: int) -> None:
        self.waiting.pop(key, None)
        if sequence := self.running.pop(key, None):
            self._free_blocks(sequence)

    def _free_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed, sequence.awaiting_blocks = [], 0, False
        if sequence.constraint:
            sequence.constraint.mask.cancel()
            sequence.constraint = sequence.logits = None

    def clear_cache(self) -> None:
        """The running sequences are computed again too."""
        for sequence in reversed(list(self.running.values())):
            self._preempt(sequence)
        self.pool.clear()
        if self.tiers:
            self.tiers.host.clear()
            self.tiers.store.clear()

    def schedule(self) -> list[Chunk]:
        """The next step's work. Empty only if every sequence waits for blocks or for a grammar mask."""
        for sequence in list(self.running.values()):
            self._grow(sequence)
        queue = self._in_order()
        chunks: list[Chunk] = []
        budget = self._max_batched_tokens
        while budget and (chosen := next(queue, None)):
            if chosen.awaiting_blocks or not chosen.pending:
                continue
            count = min(chosen.pending, budget)
            chunks.append(Chunk(chosen, chosen.computed, chosen.computed + count))
            budget -= count
        return chunks

    def with_guesses(self, chunks: list[Chunk], most: int, max_length: int) -> list[Chunk]:
        """Fills the cheap rows that the step has left. A guess takes no block that a sequence may need."""
        rows, guessing = min(CHEAP_ROWS, self._max_batched_tokens), []
        rows = (max(rows, most + 1) if len(chunks) == 1 else rows) - sum(map(len, chunks))
        for chunk in chunks:
            sequence = chunk.sequence
            room = min(sequence.sampling.max_tokens - sequence.generated, max_length - chunk.stop) - 1
            is_decoding = sequence.has_sent_output and chunk.stop == len(sequence.tokens)
            if is_decoding and (count := min(most, rows, room)) > 0:
                guesses = sequence.guesser.guess(sequence.tokens, count)
                needed = blocks_for(chunk.stop + len(guesses)) - len(sequence.blocks)
                if 0 < needed <= self.pool.free - len(self.running):
                    sequence.blocks += self.pool.allocate(needed)
                chunk = replace(
                    chunk, guesses=tuple(guesses[: len(sequence.blocks) * BLOCK_SIZE - chunk.stop])
                )
                rows -= len(chunk.guesses)
            guessing.append(chunk)
        return guessing

    def _in_order(self) -> Iterator[Sequence]:
        """Admits waiting sequences as it is iterated, so only while the step has tokens left for them."""
        # Decodes go first, so that a long prompt slows the open streams but never stalls them.
        yield from sorted(self.running.values(), key=lambda sequence: sequence.pending > 1)
        while self.waiting and self._admit(first := next(iter(self.waiting.values()))):
            yield first

    def complete(self, chunk: Chunk) -> None:
        """Records that a chunk has been computed, and adds the blocks that it filled to the prefix cache."""
        sequence = chunk.sequence
        sequence.computed = chunk.stop
        for index in range(chunk.start // BLOCK_SIZE, chunk.stop // BLOCK_SIZE):
            extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
            self.pool.publish(sequence.blocks[index], sequence.hashes[index])

    def lease(self, tiers: CacheTiers, sequence: Sequence) -> None:
        """Keeps all that has been computed of it for a decode rank, the last partial block too."""
        hashes = with_partial_block(sequence.hashes, sequence.tokens[: sequence.computed], sequence.salt)
        self.pool.publish(sequence.blocks[len(hashes) - 1], hashes[-1])
        tiers.start_lease(sequence.key, hashes)

    def _grow(self, sequence: Sequence) -> None:
        """Allocates a block for the sequence's newest token. That may preempt the sequence itself."""
        while sequence.key in self.running and len(sequence.blocks) < blocks_for(len(sequence.tokens)):
            if self.pool.free:
                sequence.blocks += self.pool.allocate(1)
            else:
                self._preempt(next(reversed(self.running.values())))

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence.key)
        self.add(sequence)
        self.waiting.move_to_end(sequence.key, last=False)

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a waiting sequence if there is room."""
        if len(self.running) >= self._max_seqs:
            return False
        extend_hashes(sequence.hashes, sequence.tokens, sequence.salt)
        reusable = sequence.hashes[: sequence.first_uncacheable // BLOCK_SIZE]
        cached = self.pool.claim_prefix(reusable)
        uncached = reusable[len(cached) :]
        # The whole prompt gets its blocks now, so that two long prompts cannot starve each other halfway.
        needed = blocks_for(len(sequence.tokens)) - len(cached)
        # Keep one spare block per running sequence, or the new one would soon be preempted again.
        fits = needed + len(self.running) <= self.pool.free
        if not fits or (self.tiers and not self.tiers.make_room(needed, uncached)):
            self.pool.release(cached)
            return False
        sequence.blocks = cached + self.pool.allocate(needed)
        sequence.computed = len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
            sequence.queued_ms = int(1000 * (time.monotonic() - sequence.arrived))
        self.running[sequence.key] = self.waiting.pop(sequence.key)
        if self.tiers:
            self._fetch_blocks(self.tiers, sequence, uncached)
        return True

    def _fetch_blocks(self, tiers: CacheTiers, sequence: Sequence, uncached: list[bytes]) -> None:
        """Starts to fetch the uncached blocks from the ticket's rank, or else from elsewhere on the node."""
        blocks, start = sequence.blocks, sequence.computed
        ticket, sequence.ticket = sequence.ticket, None
        first, limit = start // BLOCK_SIZE, self.seconds_per_block
        if ticket and ticket.is_hand_over:
            uncached = with_partial_block(sequence.hashes, sequence.tokens[:-1], sequence.salt)[first:]
            limit = None

        def on_filled(count: int) -> None:
            if sequence.blocks is not blocks:  # aborted or preempted meanwhile
                return
            sequence.awaiting_blocks = False
            self.complete(Chunk(sequence, start, min(start + count * BLOCK_SIZE, len(sequence.tokens) - 1)))
            if ticket:
                self.received_tokens += sequence.computed - start
            else:
                self.restored_tokens += sequence.computed - start
                if not sequence.generated:
                    sequence.cached_tokens = sequence.computed

        peer = ticket.peer if ticket else None
        sequence.awaiting_blocks = tiers.fetch(uncached, blocks[first:], on_filled, peer, limit)
