"""A request's state inside the engine."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fastdeploy_dp.engine.constraint import Constraint
from fastdeploy_dp.ipc.messages import Logprobs, Sampling, Ticket


@dataclass(eq=False)
class Sequence:
    key: int
    tokens: list[int]  # the prompt, then the output
    prompt_length: int
    sampling: Sampling
    salt: str = ""
    stop_ids: frozenset[int] = frozenset()
    # Entry n scores token n + 1. None if they were not asked for, or have been sent.
    prompt_logprobs: list[Logprobs] | None = None
    answered: bool = False
    hand_off: bool = False
    ticket: Ticket | None = None

    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    computed: int = 0  # leading tokens whose keys and values are in `blocks`
    filling: bool = False  # while blocks are on their way from the host tier or another rank
    cached_tokens: int | None = None  # the prefix hit at its first admission
    constraint: Constraint | None = None  # while it runs, if it has a grammar
    logits: NDArray[np.float32] | None = None  # kept until the constraint's mask is ready

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def first_needed(self) -> int:
        """The first position whose logits are still wanted, which no cached block can supply."""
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
