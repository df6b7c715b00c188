"""Checks answers and events against the official SDKs' types, and streams against their APIs' grammars."""

import json
import re

import anthropic
import openai
import pydantic
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

_TYPES = {kind: pydantic.TypeAdapter(kind) for kind in (Message, Response)}
_EVENTS = {
    Message: pydantic.TypeAdapter(RawMessageStreamEvent),
    Response: pydantic.TypeAdapter(ResponseStreamEvent),
}
_TEXT_ITEM = r"content_part.added (output_text|reasoning_text).delta (\2.delta )*\2.done content_part.done "
_CALL_ITEM = r"((function_call_arguments|custom_tool_call_input).delta )*\w+_(arguments|input).done "
RESPONSE_EVENTS = re.compile(
    rf"created in_progress (?:output_item.added ({_TEXT_ITEM}|{_CALL_ITEM})output_item.done )*"
    "(completed|incomplete)"
)
MESSAGE_EVENTS = re.compile(
    "message_start (content_block_start (content_block_delta )*content_block_stop )*"
    "message_delta message_stop"
)


def anthropic_sdk(deployment, key="none", url=None):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=url or deployment.url, api_key=key, max_retries=0, http_client=transport
    )


def unknown_fields(value):
    if isinstance(value, list):
        return {name for item in value for name in unknown_fields(item)}
    if isinstance(value, openai.BaseModel | anthropic.BaseModel):
        return set(value.model_extra) | unknown_fields(
            [getattr(value, name) for name in type(value).model_fields]
        )
    return set()


def _validate(adapter, content, allowed=()):
    """No value is coerced. The API's own answers have `store` too, although the SDK's type lacks it."""
    parsed = adapter.validate_json(json.dumps(content), strict=True)
    assert unknown_fields(parsed) <= {"store", *allowed}, content
    return parsed


def parse_events(data):
    events = []
    for block in data.removesuffix(b"\n\n").split(b"\n\n"):
        if not block.startswith(b":"):
            name, payload = re.fullmatch(rb"event: (\S+)\ndata: ([^\n]*)", block).groups()
            events.append(json.loads(payload))
            assert events[-1]["type"] == name.decode()
    return events


def checked_response(body):
    return _validate(_TYPES[Response], body)


def checked_message(body):
    return _validate(_TYPES[Message], body)


def checked_messages_error(body):
    return _validate(pydantic.TypeAdapter(ErrorResponse), body, ("param", "code")).error


def check_response_events(events):
    """Also for a stream that fails."""
    for event in events:
        _validate(_EVENTS[Response], event, ["error"] * (event["type"] == "error"))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def streamed_response(data):
    """The final response, after checking that the events add up to it."""
    check_response_events(events := parse_events(data))
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert RESPONSE_EVENTS.fullmatch(" ".join(kinds[:2] + [k for k in kinds[2:] if k != "in_progress"]))
    final = events[-1]["response"]
    assert events[0]["response"]["id"] == final["id"] and events[0]["response"]["output"] == []
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final[
        "output"
    ]
    for index, item in enumerate(final["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        whole = item.get("arguments", item.get("input")) if "call_id" in item else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == whole
    return checked_response(final)


def streamed_message(data):
    """The message that the events add up to."""
    events = [event for event in parse_events(data) if event != {"type": "ping"}]
    for event in events:
        _validate(_EVENTS[Message], event)
    assert MESSAGE_EVENTS.fullmatch(" ".join(event["type"] for event in events))
    blocks = []
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            blocks.append(dict(event["content_block"]))
        assert event["index"] == len(blocks) - 1
        for name, piece in event.get("delta", {}).items():
            if name != "type":
                blocks[-1][name] = blocks[-1].get(name, "") + piece
    for block in blocks:
        if arguments := block.pop("partial_json", None):
            block["input"] = json.loads(arguments)
    ending = events[-2]
    return checked_message(
        events[0]["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}
    )
