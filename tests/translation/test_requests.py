"""What chat request each request of the two APIs becomes."""

import pytest

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.translation.chat_request import NotCovered
from fastdeploy_dp.gateway.translation.messages_request import messages_to_chat
from fastdeploy_dp.gateway.translation.responses_request import (
    chat_messages,
    read_responses_request,
    responses_to_chat,
)

OBJECT = {"type": "object"}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
HELLO = [{"role": "user", "content": "Hello"}]


def call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": '{"at": "猫"}'}}


CONVERSATION = [
    {"role": "system", "content": "Be brief.\n\nBe kind."},
    {"role": "user", "content": [{"type": "text", "text": "What is this?"}, PICTURE]},
    {
        "role": "assistant",
        "content": "I will look.",
        "reasoning_content": "Hm.",
        "tool_calls": [call("a"), call("b")],
    },
    {"role": "tool", "tool_call_id": "a", "content": "A photo:"},
    {"role": "tool", "tool_call_id": "b", "content": "A cat."},
    {"role": "user", "content": [PICTURE, {"type": "text", "text": "And?\nWell?"}]},
]


def from_responses(**fields):
    request = read_responses_request(fields := {"input": HELLO, **fields})
    return responses_to_chat(request, fields, chat_messages(request.input))


def from_messages(**fields):
    return messages_to_chat({"messages": HELLO, "max_tokens": 9, **fields})


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def test_responses_items_become_a_conversation():
    image = {"type": "input_image", "image_url": PICTURE["image_url"]["url"], "detail": "auto"}
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [text("What is this?", "input_text"), image]},
        {"type": "reasoning", "id": "rs_1", "summary": [text("Hm.", "summary_text")], "content": None},
        {
            "role": "assistant",
            "id": "msg_1",
            "content": [text("I will look.", "output_text", annotations=[])],
        },
        *({"type": "function_call", "call_id": name, **call(name)["function"]} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": [text("A photo:", "input_text"), image]},
        {"type": "function_call_output", "call_id": "b", "output": "A cat."},
        {"role": "user", "content": [text("And?", "input_text"), text("Well?", "input_text")]},
    ]
    assert from_responses(input=items, instructions="Be brief.")["messages"] == CONVERSATION


def test_messages_blocks_become_the_same_conversation():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "x"},
        text("I will look."),
        *({"type": "tool_use", "id": name, "name": "look", "input": {"at": "猫"}} for name in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("A photo:"), image]},
        {"type": "tool_result", "tool_use_id": "b", "content": "A cat."},
        text("And?", cache_control={"type": "ephemeral"}),
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Well?"}},
    ]
    turns = [("user", [text("What is this?"), image]), ("assistant", answer), ("user", results)]
    system = [text("x-anthropic-billing-header: cch=123"), text("Be brief."), text("Be kind.")]
    chat = from_messages(
        messages=[{"role": role, "content": blocks} for role, blocks in turns], system=system
    )
    assert chat["messages"] == CONVERSATION and "continue_final_message" not in chat


def test_both_apis_options_become_the_same_fields():
    both = {"model": "m", "stream": True, "temperature": 0.5, "top_k": 3, "metadata": {"user_id": "u"}}
    expected = {
        **{name: both[name] for name in ("model", "stream", "temperature", "top_k")},
        "messages": HELLO,
        "max_tokens": 9,
        "stop": ["."],
        "stream_options": {"include_usage": True},
        "reasoning_effort": "low",
        "chat_template_kwargs": {"enable_thinking": True},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": OBJECT}},
        "tools": [{"type": "function", "function": {"name": "g", "parameters": OBJECT}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    assert expected == from_responses(
        **both,
        max_output_tokens=9,
        stop=["."],
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        text={"format": {"type": "json_schema", "schema": OBJECT}, "verbosity": "low"},
        tools=[{"type": "function", "name": name, "parameters": OBJECT, "strict": None} for name in "fg"],
        tool_choice={"type": "function", "name": "g"},
    )
    assert expected | {"thinking_budget_tokens": 1024} == from_messages(
        **both,
        stop_sequences=["."],
        thinking={"type": "enabled", "budget_tokens": 1024},
        context_management={"edits": [{"type": "clear_thinking_20251015"}]},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": OBJECT}},
        tools=[{"name": name, "input_schema": OBJECT} for name in "fg"],
        tool_choice={"type": "tool", "name": "g"},
    )
    for chat in (from_messages(thinking={"type": "disabled"}), from_responses(reasoning={"effort": "none"})):
        assert chat["chat_template_kwargs"] == {"enable_thinking": False}


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize("translate", [from_responses, from_messages])
def test_an_extension_that_would_change_the_answer_reaches_the_engine(translate):
    extensions = {"regex": "a+", "bad_words": ["a"], "include_reasoning": False, "stop_token_ids": [1]}
    assert extensions.items() <= translate(**extensions).items()


@pytest.mark.parametrize(("content", "rest"), [(None, ""), ("No disk.", "\nNo disk."), ([text("a")], "\na")])
def test_a_failed_call_does_not_read_as_success(content, rest):
    result = {"type": "tool_result", "tool_use_id": "a", "content": content, "is_error": True}
    assert (
        from_messages(messages=user(result))["messages"][0]["content"]
        == f"Error: the tool call failed.{rest}"
    )


def test_a_documents_title_and_context_reach_the_prompt():
    document = {"type": "document", "source": {"type": "text", "data": "c"}, "title": "a", "context": "b"}
    assert from_messages(messages=user(document))["messages"][0]["content"] == "Title: a\nContext: b\nc"


def test_a_late_system_message_joins_the_users_turn():
    turns = [*HELLO, {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Well?"}]
    for chat in from_messages(messages=turns), from_responses(input=turns):
        assert chat["messages"] == [{"role": "user", "content": "Hello\n\nBe brief.\n\nWell?"}]


def test_a_deferred_tool_is_shown_once_a_search_has_found_it():
    tools = [{"name": name, "input_schema": OBJECT, "defer_loading": name != "f"} for name in "hfg"]
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "h"}],
    }
    chat = from_messages(messages=user(found), tools=tools)
    assert [tool["function"]["name"] for tool in chat["tools"]] == ["f", "h"]
    assert chat["messages"][0]["content"] == "The tool h is now available."


def test_a_hosted_tool_is_not_offered_to_the_model():
    tools = [{"type": "web_search"}, {"type": "function", "name": "f"}]
    assert [tool["function"]["name"] for tool in from_responses(tools=tools)["tools"]] == ["f"]
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
    chat = from_messages(tools=[search])
    assert "tools" not in chat and "cannot run these tools: web_search." in chat["messages"][0]["content"]
    with pytest.raises(ApiError, match="tool_choice"):
        from_messages(tools=[search], tool_choice={"type": "tool", "name": "web_search"})


@pytest.mark.parametrize(
    ("translate", "fields", "named"),
    [
        (from_responses, {"background": True}, "background"),
        (from_responses, {"conversation": "conv_1"}, "conversation"),
        (from_responses, {"tools": [{"type": "local_shell"}]}, "tools[0].type: 'local_shell'"),
        (from_responses, {"tool_choice": {"type": "web_search"}}, "tool_choice.type: 'web_search'"),
        (from_responses, {"tool_choice": {"type": "mcp"}}, "tool_choice.type: 'mcp'"),
        (from_responses, {"input": [{"type": "computer_call"}]}, "input[0].type: 'computer_call'"),
        (from_responses, {"input": user({"type": "input_file"})}, "input[0].content[0].type: 'input_file'"),
        (from_responses, {"input": user({"type": "input_image", "file_id": "f"})}, "input: an input_image"),
        (from_messages, {"mcp_servers": [{}]}, "mcp_servers"),
        (from_messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type: 'bash_2025"),
        (from_messages, {"messages": user({"type": "document", "source": {"type": "url"}})}, "messages[0]"),
    ],
)
def test_what_chat_cannot_express_is_named(translate, fields, named):
    with pytest.raises(NotCovered) as refusal:
        translate(**fields)
    assert str(refusal.value).startswith(named)


@pytest.mark.parametrize(
    ("translate", "fields", "param"),
    [
        (from_responses, {"input": []}, "input"),
        (from_responses, {"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
        (from_responses, {"input": [3]}, "input[0]"),
        (from_responses, {"max_output_tokens": 0}, "max_output_tokens"),
        (from_responses, {"tool_choice": "required"}, "tool_choice"),
        (from_responses, {"chat_template_kwargs": []}, "chat_template_kwargs"),
        (from_responses, {"metadata": {"a": "b" * 70_000}}, "metadata"),
        (from_responses, {"response_format": {"type": "json_object"}}, "response_format"),
        (from_responses, {"max_tokens": 5}, "max_tokens"),
        (from_messages, {"max_tokens": None}, "max_tokens"),
        (from_messages, {"messages": []}, "messages"),
        (from_messages, {"messages": user({"type": "thinking", "thinking": ""})}, "messages[0].content"),
        (from_messages, {"tools": [{"name": "f"}]}, "tools[0]"),
        (from_messages, {"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice"),
    ],
)
def test_a_bad_request_names_its_field(translate, fields, param):
    with pytest.raises(ApiError) as refusal:
        translate(**fields)
    assert (type(refusal.value), refusal.value.status, refusal.value.param) == (ApiError, 400, param)
