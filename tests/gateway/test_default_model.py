"""The default model on eight ranks, as a new user meets it."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from fastdeploy_dp.config.settings import Config
from harness.deployment import wait_for

pytestmark = pytest.mark.slow

MODEL = Config().model
QUESTION = {
    "model": MODEL,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "max_tokens": 24,
}


@pytest.fixture(scope="module")
def served(launch_shared):
    return launch_shared("--dp", 8, model=MODEL)


def test_all_eight_ranks_take_requests_and_agree(served, client):
    def ask(_):
        return client.chat.completions.with_raw_response.create(**QUESTION, temperature=0)

    served.set_fault("hold")  # so that no rank is idle again before the last request has come
    with ThreadPoolExecutor(8) as pool:
        pending = pool.map(ask, range(8))
        wait_for(lambda: served.metric("sequences_open") == 8)
        served.clear_fault("hold")
        responses = list(pending)
    assert {response.headers["x-dp-rank"] for response in responses} == set("01234567")
    (text,) = {response.parse().choices[0].message.content for response in responses}
    assert "Paris" in text


def test_the_sdk_gets_the_same_answer_streamed_and_not(client):
    (whole,) = client.chat.completions.create(**QUESTION, temperature=0).choices
    chunks = list(client.chat.completions.create(**QUESTION, temperature=0, stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason == "stop"


def test_the_sdk_assembles_choices_that_stream_from_several_ranks(client):
    request = {**QUESTION, "n": 3, "seed": 1, "max_tokens": 8, "logprobs": True}
    with client.chat.completions.stream(**request) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices
    whole = client.chat.completions.create(**request).choices
    assert [(c.message.role, c.message.content) for c in streamed] == [
        ("assistant", c.message.content) for c in whole
    ]


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Africa", "Asia", "Europe"]


def test_the_sdk_parses_an_answer_and_a_call(client):
    request = {**QUESTION, "temperature": 0, "max_tokens": 60}
    (choice,) = client.chat.completions.parse(**request, response_format=Capital).choices
    assert choice.message.parsed.city == "Paris"
    tools = [openai.pydantic_function_tool(Capital)]
    (choice,) = client.chat.completions.parse(**request, tools=tools, tool_choice="required").choices
    assert isinstance(choice.message.tool_calls[0].function.parsed_arguments, Capital)


def test_text_of_any_script_survives_tokenizing(client):
    prompt = " Grüße, 世界 🦜\n\tend"
    answer = client.completions.create(model=MODEL, prompt=prompt, echo=True, max_tokens=0)
    assert answer.choices[0].text == prompt


def test_the_printed_curl_line_works(served):
    line = re.search(r"^curl .*", served.output, re.MULTILINE)[0]
    answer = json.loads(subprocess.run(["sh", "-c", line], capture_output=True, check=True).stdout)
    assert answer["model"] == MODEL
    assert answer["choices"][0]["message"]["content"]
