"""A request: the record that any request leaves, and what a model's handler gets once it is admitted."""

import asyncio
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from zlib import crc32

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from fastdeploy_dp.gateway.api_error import ApiError, bad_field
from fastdeploy_dp.gateway.body import INLINE_BODY_BYTES
from fastdeploy_dp.gateway.dispatch.job import Attempt, Binding, Job
from fastdeploy_dp.gateway.protocols.output import OutputWriter
from fastdeploy_dp.procs.logs import FIELDS_MARK

T = TypeVar("T")
_Priority = Annotated[int, msgspec.Meta(ge=-(1 << 31), lt=1 << 31)]

MAX_ERROR_CHARACTERS = 1000
CONVERSATIONS = 1 << 16  # the numbers that a conversation can have


class TokenCounts(NamedTuple):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None


_TEXT_FIELDS = ("outcome", "key", "model", "rank", *TokenCounts._fields, "queue_s", "first_token_s", "error")


@dataclass(slots=True)
class RequestRecord:
    """What is known about a request when it ends. Its log line and its spans are made from this."""

    request_id: str
    method: str
    path: str
    began: float
    key: str | None = None  # the name of its API key
    model: str | None = None
    weights: str | None = None  # names the weights that began the answer
    status: int = 0
    is_whole: bool = False  # whether the end of the response was sent
    error: ApiError | None = None
    tokens: TokenCounts = field(default_factory=TokenCounts)
    attempts: Sequence[Attempt] = ()
    queued: float | None = None
    first_token_at: float | None = None

    def note_jobs(self, jobs: Sequence[Job], tokens: TokenCounts, error: ApiError | None) -> None:
        self.tokens, self.error = tokens, error
        self.attempts = sorted((each for job in jobs for each in job.attempts), key=lambda each: each.began)
        self.queued = max(job.queued for job in jobs)
        self.first_token_at = min(filter(None, (job.first_token_at for job in jobs)), default=None)

    @property
    def outcome(self) -> Literal["complete", "refused", "failed", "cut", "abandoned"]:
        if self.error and self.error.status == 499:
            return "abandoned"
        if not 0 < self.status < 400:
            return "refused" if 0 < self.status < 500 else "failed"
        return "complete" if self.is_whole and not self.error else "cut"

    def fields(self, now: float) -> dict[str, Any]:
        """None stands for what is unknown, or does not apply."""
        return {
            "request_id": self.request_id,
            "method": self.method,
            "path": self.path,
            "status": self.status,
            "outcome": self.outcome,
            "key": self.key,
            "model": self.model,
            "ranks": list(dict.fromkeys(attempt.rank for attempt in self.attempts)),
            **self.tokens._asdict(),
            "queue_s": None if self.queued is None else round(self.queued, 3),
            "first_token_s": self.first_token_at and round(self.first_token_at - self.began, 3),
            "error": self.error and str(self.error)[:MAX_ERROR_CHARACTERS],
            "total_s": round(now - self.began, 3),
        }

    def log_line(self, log_format: str, now: float) -> str:
        fields = self.fields(now)
        if log_format == "json":
            return FIELDS_MARK + json.dumps(fields)
        start = "{method} {path} {status} id={request_id}".format_map(fields)
        shown = fields | {
            "rank": ",".join(map(str, fields["ranks"])) or None,
            "error": self.error and repr(fields["error"]),
        }
        return " ".join(
            [
                start,
                *(f"{n}={shown[n]}" for n in _TEXT_FIELDS if shown[n] is not None),
                f"{fields['total_s']:.3f}s",
            ]
        )


@dataclass(frozen=True)
class ModelRoute:
    path: str
    method: str = "POST"
    body: Literal["json", "other"] = "json"
    documented: bool = True  # in /openapi.json


@dataclass(slots=True)
class ModelRequest:
    route: ModelRoute
    http: Request
    send: Send
    body: bytes
    arrived: float
    resources: ExitStack  # closed when the request ends, however it ends
    fields: dict[str, Any]  # of a JSON body
    required_name: str | None = None  # its model's name, if only some ranks serve that
    binding: Binding = field(default_factory=Binding)
    writer: OutputWriter | None = None  # set if this request was translated from another API
    claim_response: Callable[[str], Awaitable[None]] | None = None  # gets the id if the engine stores it

    @property
    def record(self) -> RequestRecord:
        record: RequestRecord = self.http.scope["state"]["record"]
        return record

    @property
    def model_name(self) -> str:
        """Empty if the request names no model."""
        return str(self.fields.get("model", ""))

    @property
    def conversation(self) -> int:
        """A number that all turns of a conversation share. It is random for a request that is not one."""
        if found := re.fullmatch(r"resp_\w*([0-9a-f]{4})", str(self.fields.get("previous_response_id"))):
            return int(found[1], 16)
        opening = self.http.headers.get("x-session-id") or _first_question(self.fields)
        if not opening:
            return secrets.randbelow(CONVERSATIONS)
        return crc32(f"{self.record.key} {opening}".encode(errors="replace")) % CONVERSATIONS

    def job_fields(self) -> dict[str, Any]:
        """What the dispatcher must know of each of its jobs. Raises ApiError."""
        try:
            priority = msgspec.convert(self.fields.get("priority") or 0, _Priority, strict=False)
        except msgspec.ValidationError:
            raise bad_field(
                "priority", "expected a whole number of 32 bits; a lower one goes first"
            ) from None
        tier = self.fields.get("service_tier")
        return {
            "binding": self.binding,
            "key_name": self.record.key,
            "arrived": self.arrived,
            "wanted_rank": self.http.scope["state"].get("wanted_rank"),
            "is_flex": tier == "flex",
            "priority": priority - (1 << 32) * (tier == "priority"),
        }

    async def respond(self, response: Response) -> None:
        await response(self.http.scope, self.http.receive, self.send)

    async def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs work whose cost grows with the body. For a large body, a thread keeps other streams going."""
        if len(self.body) <= INLINE_BODY_BYTES:
            return work(*arguments)
        return await asyncio.to_thread(work, *arguments)


def _first_question(fields: dict[str, Any]) -> str:
    """Only its text, since clients move marks such as `cache_control` from turn to turn."""
    turns = fields.get("messages") or fields.get("input")
    if not isinstance(turns, list):
        return str(turns or "")
    users = (turn for turn in turns if isinstance(turn, dict) and turn.get("role") == "user")
    content = next(users, {}).get("content") or ""
    if not isinstance(content, list):
        return str(content)
    return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
