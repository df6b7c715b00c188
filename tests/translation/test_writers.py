"""An engine's chat events become each API's events, however the engine divides its output."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.protocols.output import Outcome
from fastdeploy_dp.gateway.proxy.source import ChatReader
from fastdeploy_dp.gateway.translation.messages_writer import MessagesWriter
from fastdeploy_dp.gateway.translation.responses_request import (
    ResponseSettings,
    chat_messages,
    read_responses_request,
    responses_to_chat,
)
from fastdeploy_dp.gateway.translation.responses_writer import ResponsesWriter
from fastdeploy_dp.ipc.openai_wire import read_error
from tests.translation import strict

USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 4}}
texts = st.text('a %"\\\n猫\u2028', max_size=8)


def writers():
    return ResponsesWriter("m", ResponseSettings(), None), MessagesWriter("m", 5)


def chunk(finish=None, **delta):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": delta, "finish_reason": finish}]}).encode()


def call_chunk(index, **function):
    return chunk(tool_calls=[{"index": index, "id": f"c{index}", "function": function}])


def translate(writer, data):
    reader = ChatReader(writer, outcome := Outcome())
    ending = b': comment\n\ndata: {"choices":[],"usage":%b}\n\ndata: [DONE]\n\n' % json.dumps(USAGE).encode()
    return writer.begin(0) + reader.read_events(data + ending) + asyncio.run(writer.end(outcome))


@given(texts, texts, st.lists(texts, max_size=2), st.integers(1, 9))
def test_the_events_add_up_to_the_answer_that_is_not_streamed(reasoning, content, values, size):
    def pieces(text):
        return [text[start : start + size] for start in range(0, len(text), size)]

    calls = [{"name": "f", "arguments": json.dumps({"value": value})} for value in values]
    events = [chunk(role="assistant", content=""), *(chunk(reasoning=piece) for piece in pieces(reasoning))]
    events += [chunk(content=piece) for piece in pieces(content)]
    for index, call in enumerate(calls):
        events += [
            call_chunk(index, name="f"),
            *(call_chunk(index, arguments=p) for p in pieces(call["arguments"])),
        ]
    data = b"".join([*events, chunk("stop")])
    responses, messages = writers()
    response, message = (
        strict.streamed_response(translate(responses, data)),
        strict.streamed_message(translate(messages, data)),
    )

    shown = "" if calls and content.isspace() else content
    kinds = ["reasoning"] * bool(reasoning) + ["message"] * bool(shown) + ["function_call"] * len(calls)
    assert [item.type for item in response.output] == kinds and response.output_text == shown
    assert (response.usage.total_tokens, response.usage.input_tokens_details.cached_tokens) == (14, 4)
    assert [block.input["value"] for block in message.content if block.type == "tool_use"] == values
    assert (message.stop_reason, message.usage.input_tokens) == ("tool_use" if calls else "end_turn", 5)

    whole_calls = [{"id": f"c{index}", "function": call} for index, call in enumerate(calls)]
    whole = {"content": content, "reasoning_content": reasoning, "tool_calls": whole_calls}
    reader = ChatReader(writer := writers()[1], outcome := Outcome())
    reader.read(
        json.dumps({"choices": [{"message": whole, "finish_reason": "stop"}], "usage": USAGE}).encode()
    )
    asyncio.run(writer.end(outcome))
    assert json.dumps(writer.body()).replace(writer.body()["id"], message.id) == json.dumps(messages.body())
    assert strict.checked_message(messages.body()) == message


def test_calls_of_namespaced_and_custom_tools_go_out_and_come_back():
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'},
    }
    tools = [{"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "look"}]}, patch]
    calls = [{"name": "sky__look", "arguments": "{}"}, {"name": "patch", "arguments": '{"input": "a\\n猫"}'}]
    writer = ResponsesWriter("m", read_responses_request({"tools": tools}), None)
    data = call_chunk(0, **calls[0]) + call_chunk(1, **calls[1]) + chunk("stop")
    look, edit = strict.streamed_response(translate(writer, data)).output
    assert (look.type, look.namespace, look.name) == ("function_call", "sky", "look")
    assert (edit.type, edit.name, edit.input) == ("custom_tool_call", "patch", "a\n猫")

    result = {"type": "custom_tool_call_output", "call_id": edit.call_id, "output": "done"}
    request = read_responses_request({"tools": tools, "input": [*writer.body()["output"], result]})
    chat = responses_to_chat(request, {}, chat_messages(request.input))
    answer, told = chat["messages"]
    assert [call["function"] for call in answer["tool_calls"]] == calls and told["content"] == "done"
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["sky__look", "patch"]
    assert 'start: "a"' in chat["tools"][1]["function"]["description"]


def test_a_call_that_is_cut_short_is_marked_and_has_no_input():
    responses, messages = writers()
    data = call_chunk(0, name="f", arguments='{"a": "b') + chunk("length")
    (item,) = strict.streamed_response(translate(responses, data)).output
    assert (item.status, item.arguments) == ("incomplete", '{"a": "b')
    translate(messages, data)
    assert (messages.body()["content"][0]["input"], messages.body()["stop_reason"]) == ({}, "max_tokens")


def test_a_failure_ends_each_stream_with_its_own_error_events():
    error = ApiError(502, "the rank was lost", code="stream_interrupted")
    responses, messages = (
        strict.parse_events(writer.begin(3) + writer.add_text("a") + writer.error_events(error))
        for writer in writers()
    )
    strict.check_response_events(responses)
    assert responses[-2]["code"] == responses[-2]["error"]["code"] == "stream_interrupted"
    assert responses[-1]["response"]["status"] == "failed"
    assert strict.checked_messages_error(messages[-1]).type == "api_error"


@pytest.mark.parametrize(
    "data",
    [
        chunk(content=["parts"]),
        b"data: {\n\n",
        call_chunk(0, name="f") + call_chunk(1, name="f") + call_chunk(0, arguments="{}"),
    ],
)
def test_events_that_cannot_be_translated_are_an_error(data):
    with pytest.raises(ApiError, match="the engine") as failure:
        translate(writers()[0], data)
    assert failure.value.status == 502


@pytest.mark.parametrize(
    "body", [b"no", b'{"error": "no"}', b'{"detail": "no"}', b'{"error": {"message": "no", "code": 400}}']
)
def test_each_engines_error_gives_its_message(body):
    assert read_error(body) == ("no", None, None)
