"""Work for a rank, with all that another needs to continue it."""

from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, extend_hashes
from fastdeploy_dp.ipc.messages import FinishReason, Generate, Output, Sampling, Ticket, ToRank

SUSPECT_AFTER_CRASHES = 2
# A request that kills ranks does so at the same token each time, since ranks compute alike.
# One that gets this much further was a bystander.
CLEARED_AFTER_TOKENS = 8


class Owner(Protocol):
    def on_output(self, job: "Job", output: Output) -> FinishReason | None:
        """Returns a reason if the job is to end here."""

    def on_failure(self, error: ApiError) -> None: ...


@dataclass(frozen=True)
class Lease:
    """A prefill rank's loan of a job's KV. Aborting `key` there ends it."""

    rank: int
    key: int
    ticket: Ticket


@dataclass(slots=True, eq=False, kw_only=True)
class BaseJob:
    """What a dispatcher needs of any job. Not an ABC, whose `isinstance` is too slow for each token."""

    model_version: str
    arrived: float
    last_token_at: float = 0.0
    is_steady: bool = False  # whether its attempt's next token needs only to be counted and passed on
    waiting_since: float = 0.0
    rank: int | None = None  # that has it, or had it last
    wanted_rank: int | None = None  # to use for as long as it is ready
    key: int | None = None  # of the attempt under way
    backlog: int = 0  # tokens that the attempt has to compute before its first output
    lease: Lease | None = None
    ended: bool = False
    _crashes: int = 0
    _produced_at_crash: int = 0

    @property
    def produced(self) -> int:
        """Output tokens so far."""
        raise NotImplementedError

    @property
    def length(self) -> int:
        """Prompt and output tokens."""
        raise NotImplementedError

    def block_names(self) -> list[bytes]:
        raise NotImplementedError

    def attempt(self, key: int, *, hand_off: bool) -> ToRank:
        raise NotImplementedError

    def fail(self, error: ApiError) -> None:
        raise NotImplementedError

    @property
    def crashes(self) -> int:
        """Ranks that have crashed under it since it last got anywhere."""
        return 0 if self.produced >= self._produced_at_crash + CLEARED_AFTER_TOKENS else self._crashes

    @property
    def is_suspect(self) -> bool:
        return self.crashes >= SUSPECT_AFTER_CRASHES

    def note_crash(self) -> None:
        self._crashes, self._produced_at_crash = self.crashes + 1, self.produced


@dataclass(slots=True, eq=False)
class Job(BaseJob):
    """One sequence of the built-in engine."""

    owner: Owner
    index: int
    prompt: list[int]
    sampling: Sampling
    cache_salt: str
    output: list[int] = field(default_factory=list)
    _names: list[bytes] = field(default_factory=list)

    @property
    def produced(self) -> int:
        return len(self.output)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def block_names(self) -> list[bytes]:
        if len(self._names) < self.length // BLOCK_SIZE:
            extend_hashes(self._names, self.prompt + self.output, self.cache_salt)
        return self._names

    def attempt(self, key: int, *, hand_off: bool) -> Generate:
        sampling = (
            msgspec.structs.replace(self.sampling, prompt_logprobs=False) if self.output else self.sampling
        )
        ticket = self.lease.ticket if self.lease else None
        return Generate(key, self.prompt, sampling, self.output, self.cache_salt, hand_off, ticket)

    def fail(self, error: ApiError) -> None:
        self.owner.on_failure(error)
