"""What is known about one request when it ends. Its log line and its spans are made from this."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.dispatch.job import Attempt, Job
from fastdeploy_dp.procs.logs import FIELDS_MARK

MAX_ERROR_CHARACTERS = 1000

Outcome = Literal["complete", "refused", "failed", "cut", "abandoned"]


class TokenCounts(NamedTuple):
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None


@dataclass(slots=True)
class RequestRecord:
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
    def outcome(self) -> Outcome:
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


_TEXT_FIELDS = ("outcome", "key", "model", "rank", *TokenCounts._fields, "queue_s", "first_token_s", "error")
