"""A request's state inside the engine."""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.constraint import Constraint
from fastdeploy_dp.ipc.messages import Logprobs, Sampling, Ticket


@dataclass(eq=False)
class Sequence:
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
    ticket: Ticket | None = None  # on a decode rank: where to fetch the prompt's blocks

    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    computed: int = 0  # the number of leading tokens whose keys and values are in `blocks`
    awaiting_blocks: bool = False  # true while blocks are being copied from the host tier or another rank
    cached_tokens: int | None = None  # prompt tokens found in the cache when it was first admitted
    arrived: float = field(default_factory=time.monotonic)
    queued_ms: int = 0  # from its arrival until it was first admitted
    constraint: Constraint | None = None  # set while it runs, if it has a grammar
    logits: NDArray[np.float32] | None = None  # kept until the constraint's mask is ready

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

    def __len__(self) -> int:
        return self.stop - self.start
