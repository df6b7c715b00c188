"""Jobs, and the links to the ranks that run them.

A job is one sequence or forwarded request, with all that another rank needs in order to continue it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.room import Room
from fastdeploy_dp.gateway.dispatch.shares import Share
from fastdeploy_dp.ipc.control import Announcement, Member
from fastdeploy_dp.ipc.counters import Column, CounterRow, Health, MoveOutcome, move_column
from fastdeploy_dp.ipc.messages import FromRank, Load, ToRank
from fastdeploy_dp.ipc.proxy import Protection, StrategyName
from fastdeploy_dp.ipc.weights import Weights


@dataclass(slots=True)
class Move:
    """A job's latest move. It is counted when the job ends or moves again, when its outcome is known."""

    strategy: StrategyName
    tokens_before: int

    def count(self, counters: CounterRow, output_tokens: int, ending: Column | None) -> None:
        outcome: MoveOutcome = "failed"
        if output_tokens > self.tokens_before or ending in (Column.ENDED_STOP, Column.ENDED_LENGTH):
            outcome = "succeeded"
        elif ending == Column.ENDED_ABORT:
            outcome = "cancelled"
        counters.add(move_column(self.strategy, outcome))


@dataclass(slots=True, eq=False)
class CrashHistory:
    """The crashes that a job has been present at since it last got further. See quarantine.py."""

    since: float
    # Low for the newest and the oldest jobs on the first rank. Those are the likeliest to have just begun.
    place_in_line: float
    count: int = 0
    weight: float = 0.0
    tokens: int = 0  # of the job's output, at the latest crash
    failed_trials: int = 0
    was_released: bool = False


@dataclass(slots=True)
class Attempt:
    """For the request's log line and its spans."""

    rank: int
    began: float
    ended: float = 0.0
    failure: str | None = None


@dataclass(slots=True, eq=False)
class Hold:
    """KV tokens that stay reserved on a rank for a conversation's next turn."""

    link: "RankLink"
    tokens: int
    share: Share
    shared_tokens: int
    until: float


@dataclass(slots=True, eq=False)
class Binding:
    """Keeps all jobs of one answer on the same weights. Once it has output, only `keep` can undo that."""

    required: str = ""  # the id of the weights that its client has asked for
    prefers_new: bool | None = None  # during a rolling restart: the side that it should stay on
    failed_trial: str | None = None  # the release on trial, if a rank with that has failed it
    weights: Weights | None = None
    first: Weights | None = None  # those that began it, once it has output or its client has been told
    jobs: "list[Job]" = field(default_factory=list)  # the open ones

    @property
    def needed(self) -> str:
        """The id of the only weights that it can use, or empty."""
        return self.weights.id if self.weights else self.required

    def commit(self) -> None:
        self.first = self.first or self.weights


@dataclass(slots=True, eq=False, kw_only=True)
class Job:
    """Each run of a job on a rank is an attempt. Not an ABC, whose `isinstance` is too slow per token."""

    version: str  # of its model
    arrived: float
    binding: Binding = field(default_factory=Binding)
    key_name: str | None = None  # of its request's API key
    wanted_rank: int | None = None  # use this rank for as long as it is ready
    required_name: str | None = None  # a model name that only some ranks serve, such as an adapter's
    is_flex: bool = False
    is_streamed: bool = True  # whether we see each token, as we always do with the built-in engine
    priority: float = 0  # among the jobs of its share; the lowest goes first
    body_bytes: int = 0  # count against the body budget while it waits
    share: Share = field(init=False)
    # While it waits: the ranks that have most of its prompt cached, with a bit for each, and how much of it.
    cached_on: int = 0
    cached_tokens: int = 0
    # See conversations.py.
    hold: Hold | None = None  # that its conversation's previous turn has left
    marker: bytes = b""  # the hash of a block by which its next turn is known
    shared_tokens: int = 0  # at the start of its prompt, which other conversations have too
    # The attempt under way.
    link: "RankLink | None" = None
    key: int = -1  # names the attempt, so that late output of an earlier one matches nothing
    uncached_tokens: int = 0  # that the rank must compute before its first output
    started_at: float = 0.0
    tokens_at_start: int = 0
    jobs_ahead: float = 0  # that its rank had then, from all API servers
    kv_tokens: int = 0  # reserved on its rank
    # Its history.
    rank: int | None = None  # the number of the rank that has it, or had it last
    failed_on: "tuple[RankLink, ...]" = ()  # since its latest output; avoided if there are others
    move: Move | None = None
    attempts: list[Attempt] = field(default_factory=list)
    charged_prompt: int = 0  # tokens that its share has been charged
    charged_output: int = 0
    fruitless_pauses: int = 0
    queued: float = 0.0  # seconds of waiting for a rank, and in the built-in engine's queue
    first_token_at: float | None = None
    last_token_at: float = 0.0
    waiting_since: float = 0.0
    crashes: CrashHistory | None = None
    trial_link: "RankLink | None" = None  # the rank on which it is being tried as a suspect
    ended: bool = False

    @property
    def output_tokens(self) -> int:
        raise NotImplementedError

    @property
    def length(self) -> int:
        """Prompt and output tokens."""
        raise NotImplementedError

    @property
    def protection(self) -> Protection | None:
        """None while it is not known."""
        return "continue"

    @property
    def principal(self) -> "Job":
        """The job that a client waits for: this one, unless it only helps another."""
        return self

    @property
    def needs_room(self) -> bool:
        """False if it does not run the model, or if it got its turn before it went to a prefill rank."""
        return True

    @property
    def generates(self) -> bool:
        """Whether its answer depends on the weights, so that a pause holds it."""
        return True

    @property
    def can_use_any_rank(self) -> bool:
        return self.wanted_rank is None and self.required_name is None and self.binding.prefers_new is None

    def is_queued(self, now: float) -> bool:
        """Whether little or no work is lost if the attempt is given up."""
        return self.output_tokens == self.tokens_at_start

    def block_hashes(self) -> list[bytes]:
        """Identify the prefixes that a rank may have cached."""
        raise NotImplementedError

    def report_failure(self, error: ApiError) -> None:
        raise NotImplementedError


class RankChannel(Protocol):
    def is_connected(self) -> bool: ...

    def send(self, message: ToRank) -> None: ...

    def close(self) -> None: ...


# Opens a channel to a rank's address, and calls the function with each message from there.
Connect = Callable[[str, Callable[[FromRank], None]], RankChannel]


@dataclass(slots=True, eq=False)
class RankLink:
    """An API server's link to one incarnation of one rank."""

    member: Member  # from the latest membership
    announcement: Announcement
    counters: CounterRow
    channel: RankChannel = field(init=False)
    room: Room = field(init=False)
    jobs: dict[int, Job] = field(default_factory=dict)  # by the key of their attempt
    load: Load = field(default_factory=Load)
    has_greeted: bool = False
    weights: str = ""  # their id, as the rank itself has said. The membership may be older or newer
    last_step_at: float = 0.0  # when its latest tokens arrived
    last_connected: float = 0.0
    health: Health = "ok"
    health_reason: str = ""  # follows "it", as in "it fails a probe"

    @property
    def version(self) -> str:
        """Of its model."""
        return self.announcement.model_version

    @property
    def rank(self) -> int:
        return self.member.rank

    @property
    def role(self) -> str:
        return self.member.role
