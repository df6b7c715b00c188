"""Checking a call against a schema that a client chose. test_resuming.py has the streams."""

import asyncio
import json

import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.external.attempt import Attempt, EngineRequest
from fastdeploy_dp.external.engines import ENGINE_ADAPTERS
from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.external.streams.transcript import SentEvents
from fastdeploy_dp.ipc.openai_wire import CHAT
from tests.external.scripted import ScriptedEngine

DRAFT = {"$schema": "http://json-schema.org/draft-07/schema#"}
DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}


@pytest.mark.parametrize(
    ("schema", "arguments", "problem"),
    [
        ({"properties": {"a": {"pattern": "b+c"}}}, '{"a": "abbcd"}', None),
        ({"required": ["a"]}, "{}", "breaks `required`"),
        ({}, '{"a": ', "is not JSON"),
        (
            DRAFT | {"properties": {"a": {"pattern": "^(a+)+$"}}},
            json.dumps({"a": "a" * 99 + "b"}),
            "`pattern`",
        ),
        (DRAFT | {"$ref": "#/$defs/d0", "$defs": DOUBLING}, "{}", "cannot be checked"),
    ],
)
def test_a_whole_answer_is_passed_on_only_if_its_strict_calls_fit(schema, arguments, problem):
    call = {"function": {"name": "look", "arguments": arguments}}
    answer = {"choices": [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]}
    body = {"messages": [], "tools": [{"function": {"name": "look", "strict": True, "parameters": schema}}]}
    request = EngineRequest.post(CHAT, body)
    engine = ScriptedEngine(ENGINE_ADAPTERS["vllm"], None)
    response = HttpResponse(200, "application/json", json.dumps(answer).encode())
    engine.request = lambda *given: asyncio.sleep(0, response)
    result = asyncio.run(Attempt(request, engine, Config(), SentEvents(), None).run())
    assert problem in result.reason if problem else result.whole == response
