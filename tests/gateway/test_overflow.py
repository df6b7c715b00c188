import json

import pytest

from fastdeploy_dp.external.http import HttpResponse
from fastdeploy_dp.gateway.proxy.source import EngineRefusal
from fastdeploy_dp.ipc.openai_wire import refuses_output_limit


def refusal(message):
    body = json.dumps({"error": {"message": message}}).encode()
    return EngineRefusal(HttpResponse(400, "application/json", body), "", 0)


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, your prompt contains "
        "at least 5000 input tokens, which exceeds this limit even without any output tokens.",
        "This model's maximum context length is 4096 tokens. However, your request has 5000 input tokens.",
        "Input length (5000) exceeds model's maximum context length (4096).",
        "The decoder prompt (length 5000) is longer than the maximum model length of 4096.",
        "request (5000 tokens) exceeds the available context size (4096 tokens), try increasing it",
        "input (5000 tokens) is larger than the max context size (4096 tokens). skipping",
        "Input text is too long, input_ids_len (5000) + min_tokens(1) >= max_model_len(4096)",
        "Length of input token(5000) exceeds the limit max_model_len(4096).",
        "The input (5000 tokens) is longer than the model's context length (4096 tokens).",
    ],
)
def test_each_engines_words_become_those_that_agents_know(message):
    error = refusal(message)
    assert (error.status, error.code) == (400, "context_length_exceeded")
    assert str(error).startswith("prompt is too long: 5000 tokens > 4096 maximum")
    assert "maximum context length is 4096 tokens" in str(error)


def test_numbers_are_optional():
    assert str(refusal("Input text is too long")) == "prompt is too long; send less"


@pytest.mark.parametrize(
    "message",
    [
        "Context size has been exceeded.",  # llama-server's slots have filled the cache that they share
        "1 validation error: " + "x" * 200 + " 'content': 'What is the maximum context length?'",
    ],
)
def test_other_errors_are_left_alone(message):
    error = refusal(message)
    assert error.code is None and not refuses_output_limit(error.answer.body)


@pytest.mark.parametrize(
    "message",
    [
        "max_tokens=32000 cannot be greater than max_model_len=4096. Please request fewer output tokens.",
        "'max_tokens' is too large: 4000. This model's maximum context length is 4096 tokens",
        "This model's maximum context length is 4096 tokens. However, you requested 5000 tokens "
        "(1000 in the messages, 4000 in the completion).",
    ],
)
def test_an_output_limit_that_is_too_high_is_not_a_prompt_that_is_too_long(message):
    error = refusal(message)
    assert error.code is None and refuses_output_limit(error.answer.body)
