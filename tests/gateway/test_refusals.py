import json

import msgspec
import openai
import pytest

from fastdeploy_dp.gateway.protocols.requests import ChatRequest, CompletionRequest
from tests.gateway.clients import HELLO, connect, error_of, read_response

TOOL = {"type": "function", "function": {"name": "f"}}
BAD_COMPLETIONS = [
    ("prompt", {"prompt": None}),
    ("prompt", {"prompt": ""}),
    ("prompt", {"prompt": []}),
    ("prompt", {"prompt": [1, "a"]}),
    ("prompt", {"prompt": [True]}),
    ("prompt", {"prompt": [[259]]}),
    ("prompt", {"prompt": [-1]}),
    ("prompt", {"prompt": ["a"] * 2049}),
    ("prompt", {"prompt": ["a" * 8000] * 9, "n": 128}),
    ("echo", {"prompt": "a" * 1000, "n": 128, "echo": True, "logprobs": 20}),
    ("tools", {"tools": [TOOL]}),
    ("thinking_token_budget", {"thinking_token_budget": 5}),
    ("n", {"n": 0}),
    ("n", {"n": 129}),
    ("n", {"prompt": ["a"] * 2048, "n": 3}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": 1.5}),
    ("max_tokens", {"max_tokens": 10**30}),
    ("min_tokens", {"min_tokens": 17}),
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "nan"}),
    ("temperature", {"temperature": "inf"}),
    ("top_p", {"top_p": 1.1}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("logprobs", {"logprobs": 21}),
    ("logit_bias", {"logit_bias": {"a": 1}}),
    ("logit_bias", {"logit_bias": {"259": 1}}),
    ("logit_bias", {"logit_bias": {"1": "nan"}}),
    ("logit_bias", {"logit_bias": dict.fromkeys(range(1025), 1)}),
    ("stop", {"stop": ["a"] * 257}),
    ("stop", {"stop": "a" * 1025}),
    ("stop[1]", {"stop": ["a", 1]}),
    ("stop_token_ids", {"stop_token_ids": [259]}),
    ("stop_token_ids[0]", {"stop_token_ids": [10**30]}),
    ("stream_options.include_usage", {"stream_options": {"include_usage": []}}),
]
BAD_CHATS = [
    ("messages", {"messages": None}),
    ("messages", {"messages": []}),
    ("messages[0].role", {"messages": [{"role": "king", "content": "a"}]}),
    ("messages[0]", {"messages": [{"content": "a"}]}),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0].content", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("echo", {"echo": True}),
    ("response_format.type", {"response_format": {"type": "yaml"}}),
    ("response_format.json_schema.schema", {"response_format": {"type": "json_schema"}}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}),
    ("tool_choice", {"tools": [TOOL]}),  # this model's template has no tools
    ("tools", {"tools": [TOOL, TOOL], "tool_choice": "required"}),
    ("tools", {"tools": [TOOL] * 1025}),
    ("tools[0].function.name", {"tools": [{"type": "function", "function": {"name": '"'}}]}),
]
NOT_OFFERED = {
    "functions": [{"name": "f"}],
    "guided_regex": "a+",
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "enable_thinking": False,
    "suffix": "end",
    "best_of": 2,
}
ODD_VALUES = [
    True,
    -1,
    0,
    0.5,
    1e308,
    2**64,
    -(10**400),
    "",
    "x",
    "-inf",
    "null",
    [],
    [None],
    [[]],
    [2**64],
    [{}],
]
ODD_VALUES += [{}, {"": None}, {"1": 1e308}, {str(2**64): 1}, {"messages": 1, "self": 2}, " - at `$`"]


def chat(served, **body):
    return served.post("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1, **body})


@pytest.mark.parametrize(("field", "body"), BAD_COMPLETIONS)
def test_a_bad_completion_request_names_its_field(served, field, body):
    error = error_of(served.complete(**body))
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert error["message"].startswith(f"{field}: ")


@pytest.mark.parametrize(("field", "body"), BAD_CHATS)
def test_a_bad_chat_request_names_its_field_before_any_stream(served, field, body):
    assert error_of(chat(served, stream=True, **body))["param"] == field


@pytest.mark.parametrize("field", NOT_OFFERED)
def test_what_would_change_the_answer_is_refused_not_ignored(served, field):
    error = error_of(chat(served, **{field: NOT_OFFERED[field]}))
    assert (error["param"], error["code"]) == (field, "unsupported_parameter")


def test_a_refusal_names_the_engine_that_offers_the_thing(served, client):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(openai.BadRequestError, match="--engine vllm"):
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": [picture]}])
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings; serve with --engine vllm"):
        client.embeddings.create(model="tiny", input="a")
    assert "--engine llama" in error_of(chat(served, mirostat=2))["message"]


def test_what_does_not_fit_the_context_is_refused(served):
    for field, response in [
        ("prompt", served.complete(prompt="a" * 8192)),
        ("prompt", served.complete(prompt=[1] * 8193)),
        ("prompt", served.complete(prompt="a" * 10_000_000)),
        ("max_tokens", served.complete(max_tokens=8189)),
        ("messages", chat(served, messages=HELLO * 1000)),
    ]:
        error = error_of(response)
        assert (error["param"], error["code"]) == (field, "context_length_exceeded")
        assert error["message"].startswith("max_tokens: " if field == "max_tokens" else "prompt is too long")


def test_a_chat_that_asks_for_more_than_is_left_gets_what_is_left(served):
    messages = [{"role": "user", "content": "a" * 8160}]
    answer = chat(served, messages=messages, max_completion_tokens=32000, ignore_eos=True).json()
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (8192, "length")


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match="use 'tiny'") as raised:
        client.chat.completions.create(model="gpt", messages=HELLO)
    assert (raised.value.param, raised.value.code) == ("model", "model_not_found")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("some/other")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        pytest.param(b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", id="long number"),
        pytest.param(b'{"prompt": ' + b"[" * 100_000, id="deep"),
        json.dumps({"prompt": "a"}).encode("utf-16"),
    ],
)
def test_a_body_that_cannot_be_read_is_refused(served, body):
    assert "the body" in error_of(served.request("POST", "/v1/completions", data=body))["message"]


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
def test_no_value_of_any_field_is_a_server_error(served, kind):
    for field in msgspec.structs.fields(kind):
        for value in ODD_VALUES:
            body = {"max_tokens": 1, field.name: value}
            if field.name == "max_tokens":
                body["max_completion_tokens"] = 1
            response = chat(served, **body) if kind is ChatRequest else served.complete(**body)
            if response.status_code != 200:
                error = error_of(response, 404 if field.name == "model" and isinstance(value, str) else 400)
                assert error["param"].startswith(field.name), (body, error)


def test_unknown_routes_and_methods_get_errors_of_the_same_shape(served):
    assert "/v1/nothing" in error_of(served.get("/v1/nothing"), 404)["message"]
    wrong_method = served.get("/v1/completions")
    error_of(wrong_method, 405)
    assert wrong_method.headers["allow"] == "POST"
    with connect(served, b"GET /%ff HTTP/1.1\r\nHost: localhost\r\n\r\n") as connection:
        assert read_response(connection)[0] == 404
