"""`BatchClient`: sends many requests concurrently, and returns their texts in the same order."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, Literal, overload

from fastdeploy_dp.client.api import RequestOutcome, failed
from fastdeploy_dp.client.batch.request import as_json, normalize_fields, read_request
from fastdeploy_dp.client.batch.sender import DEFAULT_TIMEOUT, BatchSender, RetryPolicy, SenderSettings
from fastdeploy_dp.client.concurrency import for_each, run_blocking
from fastdeploy_dp.config import values
from fastdeploy_dp.errors import ConfigError, OperationError

# A request fails if one of these is not JSON. Any other such field is taken for the caller's own data.
_ESSENTIAL_FIELDS = {
    *("prompt", "messages", "image", "body", "extra_body", "model", "max_tokens", "max_completion_tokens"),
    *("temperature", "top_p", "seed", "stop", "response_format", "tools", "tool_choice"),
}

log = logging.getLogger("fastdeploy_dp.batch")


class Answer(str):
    """An answer's text. It is a string, and also tells how the answer ended."""

    finish_reason: str | None = None
    reasoning: str | None = None  # of a model that reasons before it answers

    @property
    def is_cut_off(self) -> bool:
        """Whether it reached `max_tokens` or the end of the context."""
        return self.finish_reason == "length"


class RequestError(OperationError):
    """The failure of one request.

    `code` is one of the error codes in docs/batch.md. `status` is the HTTP status, or None if there was no
    response.
    """

    def __init__(self, message: str, code: str = "", status: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class BatchError(OperationError):
    """Some requests of a batch failed.

    `texts` has one item per request: its text, or None if it failed. `errors` maps the index of each failed
    request to its RequestError.
    """

    def __init__(self, results: Sequence[Answer | RequestError]) -> None:
        # Passing `results` on lets the error be pickled, for example out of a worker process.
        super().__init__(results)
        self.texts = [each if isinstance(each, str) else None for each in results]
        self.errors = {index: each for index, each in enumerate(results) if not isinstance(each, str)}

    def __str__(self) -> str:
        index, error = next(iter(self.errors.items()))
        return (
            f"{len(self.errors)} of {len(self.texts)} requests failed; the other answers are in this "
            f"error's `texts`. Request {index}: {error}"
        )


class BatchClient:
    """A client for an OpenAI-compatible server, or for several servers of the same model.

    `max_tokens`, `temperature`, `extra_body` and `timeout` are defaults, which each request can override.
    Raises ConfigError for a bad argument.
    """

    def __init__(
        self,
        base_url: str | Sequence[str],
        model: str,
        *,
        api_key: str | None = None,
        concurrency: int = 128,
        retries: int = 5,
        backoff: float = RetryPolicy.backoff,
        max_backoff: float = RetryPolicy.max_backoff,
        timeout: float = DEFAULT_TIMEOUT,
        max_tokens: int | None = None,
        temperature: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        if not base_url:
            raise ConfigError("base_url: expected at least one URL")
        self._settings = SenderSettings(
            values.checked("base_url", values.list_of(values.server_url), base_url),
            values.checked("api_key", values.token, api_key) if api_key else None,
            values.checked("timeout", values.seconds, timeout),
            RetryPolicy(
                values.checked("retries", values.integer(0), retries),
                values.checked("backoff", values.seconds_or_off, backoff),
                values.checked("max_backoff", values.seconds_or_off, max_backoff),
            ),
        )
        self._concurrency = values.checked("concurrency", values.integer(1), concurrency)
        self._left_out: set[str] = set()
        self._defaults = normalize_fields(
            {"model": model, "max_tokens": max_tokens, "temperature": temperature}
        )
        self._defaults |= values.checked("extra_body", values.mapping, extra_body or {})

    @overload
    def infer(
        self, requests: Iterable[object], *, return_exceptions: Literal[False] = ...
    ) -> list[Answer]: ...
    @overload
    def infer(
        self, requests: Iterable[object], *, return_exceptions: bool
    ) -> list[Answer | RequestError]: ...
    def infer(self, requests: Iterable[object], *, return_exceptions: bool = False) -> list[Any]:
        """Sends all requests, and returns their texts in the same order.

        A request is a prompt string, a mapping of fields, or an object with those fields as attributes.

        If any request fails, raises BatchError after all the others have finished. With `return_exceptions`,
        returns a RequestError in place of each failed text instead.
        """
        # Read the iterable in the caller's thread: a database cursor, for example, may work only there.
        return run_blocking(self.ainfer(_as_list(requests), return_exceptions=return_exceptions))

    async def ainfer(self, requests: Iterable[object], *, return_exceptions: bool = False) -> list[Any]:
        """Like `infer`, but runs on the caller's event loop."""
        requests = _as_list(requests)
        results: list[Any] = [None] * len(requests)
        async with BatchSender(self._settings) as sender:

            async def answer(index: int) -> None:
                results[index] = _text(await self._send(sender, requests[index]))

            await for_each(range(len(requests)), answer, min(self._concurrency, len(requests)))
        if cut_off := sum(isinstance(each, Answer) and each.is_cut_off for each in results):
            log.warning(
                "%d of %d answers were cut off at max_tokens; see `is_cut_off`", cut_off, len(results)
            )
        if return_exceptions or all(isinstance(each, str) for each in results):
            return results
        raise BatchError(results)

    async def _send(self, sender: BatchSender, given: object) -> RequestOutcome:
        try:
            request = read_request(self._sendable(normalize_fields(_fields(given))))
        except ValueError as error:
            return failed("bad_request", str(error))
        return await sender.send(request, self._defaults)

    def _sendable(self, given: dict[str, Any]) -> dict[str, Any]:
        """Leaves out what a caller keeps beside a request, such as the page that its image is from."""
        for name in given.keys() - _ESSENTIAL_FIELDS:
            try:
                as_json(given[name])
            except ValueError:
                del given[name]
                if name not in self._left_out:
                    self._left_out.add(name)
                    log.warning("the field %r of a request is not JSON, so it is not sent", name)
        return given


def _as_list(requests: Iterable[object]) -> list[object]:
    if isinstance(requests, (str, bytes, Mapping)):
        raise ConfigError("requests: expected a list of requests; put a single one in a list")
    # Iterating over a data frame yields its column names, which would be sent as prompts.
    if hasattr(requests, "columns"):
        raise ConfigError('requests: expected a list; for a data frame, pass frame.to_dict("records")')
    return list(requests)


def _fields(request: object) -> Mapping[Any, Any]:
    if isinstance(request, str):
        return {"prompt": request}
    if isinstance(request, Mapping):
        return request
    if is_dataclass(request):
        return {each.name: getattr(request, each.name) for each in fields(request)}
    if hasattr(request, "_asdict"):
        return dict(request._asdict())
    if hasattr(request, "__dict__"):
        return vars(request)
    raise ValueError(f"expected a mapping with prompt or messages, got {type(request).__name__}")


def _text(outcome: RequestOutcome) -> Answer | RequestError:
    if outcome.error:
        return RequestError(outcome.error.message, outcome.error.code, outcome.status)
    if not outcome.choices:
        return RequestError("the response has no choices to take a text from", "bad_response", outcome.status)
    choice = outcome.choices[0]
    if not isinstance(message := choice.get("message"), dict):
        message = {"content": choice.get("text")}
    answer = Answer(message.get("content") or "")
    answer.finish_reason = choice.get("finish_reason")
    answer.reasoning = message.get("reasoning") or message.get("reasoning_content")
    return answer
