"""Larger real models, which take 9 GB to download and as much again when packed. Name this file to run it."""

import json

import pytest
from openai import OpenAI

from harness.engine import start_engine
from tests.engine import test_reference
from tests.engine.expected import EXPECTED, REAL_MOE_MODEL

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
PLACE = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city right now", "parameters": PLACE}
pytestmark = pytest.mark.timeout(1800)


def test_smollm3_equals_transformers(model_folder, cache_dir):
    engine = start_engine(model_folder(SMOLLM3), threads=2, dtype="float32", cache_dir=cache_dir)
    test_reference.test_greedy_output_alone((engine, EXPECTED[SMOLLM3]))


@pytest.mark.parametrize("name", [SMOLLM3, REAL_MOE_MODEL])
def test_it_calls_a_tool_and_answers_from_the_result(launch, model_folder, name):
    deployment = launch("--dp", 1, "--tp", 2, "--served-model-name", "m", model=model_folder(name))
    client = OpenAI(base_url=f"{deployment.url}/v1", api_key="none", timeout=900)
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

    def ask(**fields):
        tools = [{"type": "function", "function": WEATHER}]
        request = {"model": "m", "messages": messages, "tools": tools, "temperature": 0, "max_tokens": 600}
        return client.chat.completions.create(**request, **fields).choices[0].message

    first = ask()
    (call,) = first.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    assert "17" in ask(reasoning_effort="none").content


def test_smollm3_reasons(launch, model_folder):
    deployment = launch("--dp", 1, "--tp", 2, "--served-model-name", "m", model=model_folder(SMOLLM3))
    client = OpenAI(base_url=f"{deployment.url}/v1", api_key="none", timeout=900)
    messages = [{"role": "user", "content": "What is 12 times 12?"}]
    messages.insert(0, {"role": "system", "content": "Think in one or two sentences, then answer. /think"})
    request = {"temperature": 0, "max_tokens": 700}
    answer = client.chat.completions.create(model="m", messages=messages, **request).choices[0].message
    assert "12" in answer.reasoning and "144" in answer.content and "think>" not in answer.content
