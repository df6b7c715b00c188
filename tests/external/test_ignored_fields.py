"""Fields that an engine would ignore are put in its own terms, or refused."""

import asyncio
import json

import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.external.attempt import Attempt, EngineRequest
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.engines.base import UnsupportedField
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.ipc.openai_wire import CHAT
from tests.external.scripted import ScriptedEngine, receive

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
NAMED = {"type": "function", "function": {"name": "g"}}


def adapted(engine, body):
    return ENGINE_ADAPTERS[engine].api.adapt_request(body, is_chat=True)


@pytest.mark.parametrize("engine", ENGINE_ADAPTERS)
@pytest.mark.parametrize(
    "body",
    [
        {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": True},
        {"tool_choice": "none", "parallel_tool_calls": False, "logit_bias": {}, "reasoning_effort": None},
        {"continue_final_message": False, "add_generation_prompt": True, "thinking_token_budget": -1},
    ],
)
def test_values_that_ask_for_nothing_pass_untouched(engine, body):
    assert adapted(engine, body) is body


@pytest.mark.parametrize(
    ("engine", "body", "changes"),
    [
        (
            "fastdeploy",
            {"tools": TOOLS, "tool_choice": "none", "parallel_tool_calls": False},
            {"tools": None},
        ),
        ("fastdeploy", {"thinking_budget_tokens": 9}, {"reasoning_max_tokens": 9}),
        ("fastdeploy", {"ignore_eos": True, "max_tokens": 9}, {"min_tokens": 9}),
        (
            "fastdeploy",
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"reasoning_effort": "none", "enable_thinking": False}},
        ),
        (
            "fastdeploy",
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            {"chat_template_kwargs": {"reasoning_effort": "low", "enable_thinking": False}},
        ),
        (
            "llama",
            {"tools": TOOLS, "tool_choice": NAMED},
            {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False},
        ),
    ],
)
def test_a_field_is_put_in_the_engines_own_terms(engine, body, changes):
    assert adapted(engine, body) == body | changes


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    [
        ("fastdeploy", "tool_choice", "required"),
        ("fastdeploy", "tool_choice", NAMED),
        ("fastdeploy", "continue_final_message", True),
        ("fastdeploy", "logit_bias", {"7": 100}),
        ("llama", "tool_choice", {"type": "function", "function": {"name": "absent"}}),
    ],
)
def test_a_field_without_such_terms_is_refused_by_name(engine, name, value):
    with pytest.raises(UnsupportedField, match=f"^{name}: "):
        adapted(engine, {"tools": TOOLS, name: value})


@pytest.mark.parametrize("kind", ["fastdeploy", "command"])
@pytest.mark.parametrize(("parallel", "names"), [(False, ["f"]), (True, ["f", "g"])])
def test_only_the_first_call_is_passed_on_if_the_client_wants_one(kind, parallel, names):
    calls = [{"index": n, "id": name, "function": {"name": name}} for n, name in enumerate("fg")]
    pieces = [
        piece
        for call in calls
        for piece in [call, *({"index": call["index"], "function": {"arguments": text}} for text in "{ }")]
    ]
    choices = [
        *({"delta": {"tool_calls": [each]}} for each in pieces),
        {"delta": {}, "finish_reason": "stop"},
    ]
    engine = ScriptedEngine(ENGINE_ADAPTERS[kind], lambda *_: [{"choices": [c]} for c in choices])
    body = {"messages": [], "tools": TOOLS, "parallel_tool_calls": parallel}
    deltas = [event["choices"][0]["delta"] for event in receive(engine, body).events]
    assert [call for delta in deltas for call in delta.get("tool_calls") or ()] == pieces[: 4 * len(names)]

    answer = json.dumps({"choices": [{"message": {"tool_calls": calls}, "finish_reason": "tool_calls"}]})
    engine.request = lambda *_: asyncio.sleep(0, HttpResponse(200, "application/json", answer.encode()))
    ending = asyncio.run(Attempt(EngineRequest.post(CHAT, body), engine, Config(), SentEvents(), None).run())
    (choice,) = json.loads(ending.whole.body)["choices"]
    assert [call["id"] for call in choice["message"]["tool_calls"]] == names
