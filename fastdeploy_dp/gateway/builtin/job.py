"""One sequence of the built-in engine."""

from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.job import Job, RankLink
from fastdeploy_dp.ipc.blocks import BLOCK_SIZE, extend_hashes
from fastdeploy_dp.ipc.messages import FinishReason, Generate, Output, Sampling, Ticket


class SequenceListener(Protocol):
    def on_output(self, job: "SequenceJob", output: Output) -> FinishReason | None:
        """Returns a reason if the job is to end here."""

    def on_failure(self, error: ApiError) -> None: ...


@dataclass(frozen=True)
class KvLease:
    """A prefill rank keeps a job's KV for a decode rank to fetch. Aborting `key` there frees it."""

    link: RankLink
    key: int
    ticket: Ticket


@dataclass(slots=True, eq=False)
class SequenceJob(Job):
    listener: SequenceListener
    index: int  # of its choice in the answer
    prompt: list[int]
    sampling: Sampling
    cache_salt: str
    output: list[int] = field(default_factory=list)
    lease: KvLease | None = None
    is_decoding: bool = False  # the attempt is past its first token, so the next needs no special handling
    _hashes: list[bytes] = field(default_factory=list)

    @property
    def output_tokens(self) -> int:
        return len(self.output)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    def block_hashes(self) -> list[bytes]:
        if len(self._hashes) < self.length // BLOCK_SIZE:
            extend_hashes(self._hashes, self.prompt + self.output, self.cache_salt)
        return self._hashes

    def report_failure(self, error: ApiError) -> None:
        self.listener.on_failure(error)

    def request(self, *, hand_off: bool) -> Generate:
        """The message for the attempt that has just been assigned."""
        sampling = (
            msgspec.structs.replace(self.sampling, prompt_logprobs=False) if self.output else self.sampling
        )
        ticket = self.lease.ticket if self.lease else None
        return Generate(self.key, self.prompt, sampling, self.output, self.cache_salt, hand_off, ticket)
