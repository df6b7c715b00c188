"""Writes an answer of OpenAI's Responses API."""

import re
import secrets
import time
from collections.abc import Awaitable, Callable

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols.blocks import AnswerWriter, OutputBlock
from fastdeploy_dp.gateway.protocols.output import Outcome
from fastdeploy_dp.gateway.protocols.typed_events import responses_error, typed_event
from fastdeploy_dp.gateway.translation.chat_request import Json
from fastdeploy_dp.gateway.translation.responses_request import CustomTool, ResponseSettings

# Our ids differ in form from an engine's own. An item's id includes its response's.
_RESPONSE = re.compile(r"resp_dp[0-9a-f]{32}")
_ITEM = re.compile(r"[a-z]+_(dp[0-9a-f]{32})([0-9]{1,9})")
# For each kind of block: the prefix of its item's id, and how the types of its text's events begin.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_TYPES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_INCOMPLETE_REASONS = {
    "length": "max_output_tokens",
    "abort": "max_output_tokens",
    "content_filter": "content_filter",
}
_encode = msgspec.json.encode

SaveResponse = Callable[[Json], Awaitable[bool]]  # returns whether it has stored the response


def new_response_id(conversation: int = 0) -> str:
    """It ends with the conversation's number, which the next turn takes from there."""
    return f"resp_dp{secrets.token_hex(14)}{conversation:04x}"


def is_our_response(response_id: object) -> bool:
    return isinstance(response_id, str) and _RESPONSE.fullmatch(response_id) is not None


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


def place_of_item(item: str) -> tuple[str, int] | None:
    """The id of its response, and its index in that response's output. None if the item is not ours."""
    return (f"resp_{found[1]}", int(found[2])) if (found := _ITEM.fullmatch(item)) else None


class ResponsesWriter(AnswerWriter):
    def __init__(
        self, model: str, settings: ResponseSettings, save: SaveResponse | None, conversation: int = 0
    ) -> None:
        super().__init__()
        self._save = save
        self._tools = settings.offered_tools()
        self._output: list[Json] = []  # the items that are done
        self._response: Json = {
            "id": new_response_id(conversation),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **{name: getattr(settings, name) for name in ResponseSettings.__struct_fields__},
            "store": save is not None,
        }
        self._sequence_number = -1  # of the latest event
        self._delta_head = b""  # empty during a custom tool's call, whose text is known only at its end

    def begin(self, prompt_tokens: int) -> bytes:
        return self._event("response.created", response=self._response) + self.keep_alive()

    def keep_alive(self) -> bytes:
        """Codex's idle timer ignores comments."""
        return self._event("response.in_progress", response=self._response)

    def extend(self, text: str) -> bytes:
        self._pieces.append(text)
        if not self._delta_head:
            return b""
        self._sequence_number = number = self._sequence_number + 1
        return b'%b,"delta":%b,"sequence_number":%d}\n\n' % (self._delta_head, _encode(text), number)

    def body(self) -> Json:
        return self._response

    def error_events(self, error: ApiError) -> bytes:
        """The SDK raises an exception for the first. Some other clients read only the second."""
        self._sequence_number += 1
        first = typed_event(responses_error(error, self._sequence_number))
        cause = {"code": _failure_code(error), "message": str(error)}
        failed = {"status": "failed", "error": cause, "store": False}
        return first + self._event("response.failed", response=self._response | failed)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence_number += 1
        return typed_event({"type": kind, **fields, "sequence_number": self._sequence_number})

    def _block_start(self, block: OutputBlock, index: int) -> bytes:
        delta = {"type": f"{_EVENT_TYPES[block.kind]}.delta", **self._text_event_fields(block, index)}
        self._delta_head = b"" if self._is_custom(block) else typed_event(delta).removesuffix(b"}\n\n")
        item = self._item(block, index, "in_progress", content=[])
        events = self._event("response.output_item.added", output_index=index, item=item)
        if block.kind != "call":
            events += self._event(
                "response.content_part.added", **self._place(block, index), part=_part(block)
            )
        return events

    def _block_end(self, block: OutputBlock, index: int, *, is_whole: bool) -> bytes:
        done, fields = f"{_EVENT_TYPES[block.kind]}.done", self._text_event_fields(block, index)
        content: list[Json] = []
        if self._is_custom(block):
            text = _custom_input(block)
            events = self._event("response.custom_tool_call_input.delta", **fields, delta=text)
            events += self._event("response.custom_tool_call_input.done", **fields, input=text)
        elif block.kind == "call":
            events = self._event(done, **fields, arguments=block.text)
        else:
            content = [part := _part(block)]
            events = self._event(done, **fields, text=part["text"])
            events += self._event("response.content_part.done", **self._place(block, index), part=part)
        self._output.append(self._item(block, index, "completed" if is_whole else "incomplete", content))
        return events + self._event("response.output_item.done", output_index=index, item=self._output[-1])

    async def _closing_events(self, outcome: Outcome) -> bytes:
        response = self._response
        if reason := _INCOMPLETE_REASONS.get(outcome.finish_reason or ""):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        response["usage"] = {
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.output_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.output_tokens,
        }
        if self._save:  # before the client hears of the end, since it may follow up at once
            response["store"] = await self._save(response)
        return self._event(f"response.{response['status']}", response=response)

    def _item_id(self, block: OutputBlock, index: int) -> str:
        return item_id(_ID_PREFIXES[block.kind], self._response["id"], index)

    def _place(self, block: OutputBlock, index: int) -> Json:
        place = {"item_id": self._item_id(block, index), "output_index": index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_event_fields(self, block: OutputBlock, index: int) -> Json:
        return self._place(block, index) | ({"logprobs": []} if block.kind == "text" else {})

    def _item(self, block: OutputBlock, index: int, status: str, content: list[Json]) -> Json:
        item = {"id": self._item_id(block, index), "status": status}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        call = item | {"call_id": block.call_id, "name": block.name}
        if (offered := self._tools.get(block.name)) and offered.namespace:
            call |= {"name": offered.tool.name, "namespace": offered.namespace.name}
        if self._is_custom(block):
            del call["status"]  # the API has none for this type
            return {"type": "custom_tool_call", **call, "input": _custom_input(block)}
        return {"type": "function_call", **call, "arguments": block.text}

    def _is_custom(self, block: OutputBlock) -> bool:
        offered = self._tools.get(block.name) if block.kind == "call" else None
        return offered is not None and isinstance(offered.tool, CustomTool)


def _failure_code(error: ApiError) -> str:
    """By this Codex decides whether to compact its history, to send the request again, or to give up."""
    if error.code == "context_length_exceeded":
        return error.code
    if error.status == 429:
        return "rate_limit_exceeded"
    return "server_error" if error.status >= 500 or error.status == 408 else "invalid_prompt"


def _custom_input(block: OutputBlock) -> str:
    """An engine that does not enforce schemas may have put the text in place of the arguments."""
    text = block.arguments().get("input")
    return text if isinstance(text, str) else block.text


def _part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
