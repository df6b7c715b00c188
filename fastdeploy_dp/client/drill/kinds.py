"""The kinds of stream that a drill sends. An external engine resumes each kind in another way."""

import json
from dataclasses import dataclass
from typing import Literal

from fastdeploy_dp.checkpoint.answer_formats import TAGS
from fastdeploy_dp.client.stream_record import StreamRecord

Kind = Literal["text", "reasoning", "tools", "schema"]
# A model may reason for long before it calls a tool or writes JSON.
CHAT_TOKENS_FACTOR = 8

_PROMPTS = (
    "The lighthouse keeper wrote:",
    "To bake bread, first",
    "Rivers bend because",
    "Grüße aus 東京! Today",
)
_QUESTIONS: dict[Kind, str] = {
    "reasoning": "Tell me about Paris.",
    "tools": "Weather in Lima and Rome?",
    "schema": "Describe Oslo as JSON.",
}


def _object_schema(**properties: object) -> dict[str, object]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_TEXT = {"type": "string"}
_WEATHER = _object_schema(city=_TEXT, unit={"type": "string", "enum": ["celsius", "fahrenheit"]})
_CITY = _object_schema(city=_TEXT, summary=_TEXT, stars={"type": "integer"})
_FIELDS: dict[Kind, dict[str, object]] = {
    "reasoning": {},
    "tools": {"tools": [{"type": "function", "function": {"name": "get_weather", "parameters": _WEATHER}}]},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": _CITY}}},
}


@dataclass(frozen=True)
class DrillRequest:
    """A request whose response is reproducible: greedy if `seed` is None, else sampled with that seed."""

    prompt: str
    max_tokens: int
    seed: int | None = None
    kind: Kind = "text"

    @property
    def path(self) -> str:
        return "/v1/completions" if self.kind == "text" else "/v1/chat/completions"

    @property
    def body(self) -> dict[str, object]:
        sampling = {"temperature": 0} if self.seed is None else {"temperature": 1, "seed": self.seed}
        body: dict[str, object] = {"max_tokens": self.max_tokens, **sampling}
        if self.kind == "text":
            return body | {"prompt": self.prompt, "ignore_eos": True, "return_token_ids": True}
        return body | {"messages": [{"role": "user", "content": self.prompt}], **_FIELDS[self.kind]}

    def defect(self, record: StreamRecord) -> str | None:
        """Why a complete stream is not a valid answer of this kind. None if it is."""
        match self.kind:
            case "text" if record.token_ids and record.token_ids_differ_from_usage:
                return "usage does not count the tokens that arrived"
            # Reasoning that the server leaves in the text must survive a move too.
            case "reasoning" if not record.reasoning and not any(tag in record.text for tag in TAGS):
                return "the answer had no reasoning"
            case "tools" if not record.calls:
                return "the answer had no tool call"
            case "tools" if not all(_is_json(call.arguments) for call in record.calls.values()):
                return "a tool call's arguments were not complete JSON"
            case "schema" if not _is_json(record.text):
                return "the answer was not complete JSON"
        return None


def make_requests(max_tokens: int) -> list[DrillRequest]:
    """Greedy and seeded requests for text. Their lengths differ, so that they do not all end at once."""
    kinds = [(prompt, seed) for number, prompt in enumerate(_PROMPTS, 1) for seed in (None, number)]
    return [
        DrillRequest(prompt, max_tokens - number * max_tokens // (2 * len(kinds)), seed)
        for number, (prompt, seed) in enumerate(kinds)
    ]


def make_chat_requests(max_tokens: int) -> list[DrillRequest]:
    """One of each other kind. Not every model can answer them."""
    return [DrillRequest(question, max_tokens, None, kind) for kind, question in _QUESTIONS.items()]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
