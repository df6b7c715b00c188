"""What a model has produced, in a form that belongs to no protocol. Encoders turn it into JSON."""

from dataclasses import dataclass, field

import msgspec

from fastdeploy_dp.ipc.messages import FinishReason


class TokenScore(msgspec.Struct, gc=False):
    token: str
    offset: int  # of its text within the choice's text
    logprob: float | None  # None for the first token of a prompt
    # Encoded as the token arrives. All at once at the end of a long answer, that would stall other clients.
    details: msgspec.Raw | None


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
