"""What a model has produced, in a form that belongs to no API. A Writer turns it into JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from starlette.responses import Response

from fastdeploy_dp.gateway.api_error import ApiError, json_response
from fastdeploy_dp.ipc.messages import FinishReason
from fastdeploy_dp.ipc.weights import Weights

TOKEN_ID = "token_id:"  # begins a token's name in logprobs, with `return_tokens_as_token_ids`
TextWriter = Callable[[str], bytes]


class TokenScore(msgspec.Struct, gc=False):
    token: str
    offset: int  # of its text within the choice's text
    logprob: float | None  # None for the first token of a prompt
    # Encoded as the token arrives. All at once at the end of a long answer, that would stall other clients.
    details: msgspec.Raw | None
    rank: int = 0  # 0 if unknown


@dataclass(slots=True)
class ToolCallDelta:
    """A tool call, or a piece of one. Only the first piece has the name."""

    index: int
    name: str | None
    arguments: str = ""


@dataclass(slots=True)
class ChoiceDelta:
    """A piece of one choice: a chunk of a stream, or the whole of an answer."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    scored: list[TokenScore] = field(default_factory=list)
    prompt: list[int] | None = None  # in the first piece
    finish: FinishReason | None = None
    calls: list[ToolCallDelta] = field(default_factory=list)
    has_called: bool = False  # whether the choice so far ends in a complete tool call
    reasoning: str = ""  # it comes before the text
    reasoning_tokens: int = 0
    weights: Weights = Weights()  # noqa: RUF009 - it is frozen

    def extend(self, later: "ChoiceDelta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.reasoning_tokens += later.reasoning_tokens
        self.token_ids += later.token_ids
        self.scored += later.scored
        self.prompt = self.prompt or later.prompt
        self.finish, self.has_called = later.finish, later.has_called
        for call in later.calls:
            if call.name:
                self.calls.append(call)
            else:
                self.calls[-1].arguments += call.arguments


@dataclass(slots=True)
class Outcome:
    finish_reason: str | None = None  # as in chat
    stop_string: str | None = None  # that ended the answer, if the engine says so
    weights: str | None = None  # the name of those that began the answer
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Writer(ABC):
    """Writes one answer in one API's format. The methods that return bytes make the events of a stream."""

    def begin(self, prompt_tokens: int) -> bytes:
        """`prompt_tokens` is 0 if the count is not known yet."""
        return b""

    def keep_alive(self) -> bytes:
        """For a stream that has had no other event for a while."""
        return b": waiting\n\n"

    @abstractmethod
    async def end(self, outcome: Outcome) -> bytes: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> bytes:
        """They end a stream instead of `end`."""

    @abstractmethod
    async def whole_response(self, outcome: Outcome, headers: dict[str, str]) -> Response:
        """Instead of `end`, for an answer that is not streamed."""


class OutputWriter(Writer):
    """Writes the model's output itself, instead of passing on what an engine has written."""

    @abstractmethod
    def add(self, delta: ChoiceDelta, so_far: Outcome) -> bytes: ...

    @abstractmethod
    def text_writer(self, index: int) -> TextWriter | None:
        """A quicker `add` for a choice's further deltas, if they have only text. None if it has none."""

    @abstractmethod
    def body(self) -> object:
        """The whole answer, after `end`."""

    async def whole_response(self, outcome: Outcome, headers: dict[str, str]) -> Response:
        await self.end(outcome)
        return json_response(self.body(), headers=headers)
