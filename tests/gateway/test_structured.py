"""Response formats and tool calls from a random model, which gets nothing right but by its grammar."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest

from harness.deployment import wait_for
from harness.tiny_models import EOS
from tests.gateway.clients import HELLO, error_of
from tests.gateway.tool_models import MARKER_TOKEN, template_with, write_tool_model

CHAT = "/v1/chat/completions"
ASK = {"model": "tiny", "messages": HELLO, "seed": 1, "max_tokens": 1000}


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=4, max_length=12)
    kind: Literal["cat", "dög"]
    ages: list[pydantic.conint(ge=1, le=30)] = pydantic.Field(min_length=1, max_length=3)


TOOLS = [dict(openai.pydantic_function_tool(Pet, name=name)) for name in ("feed", "walk")]


def format_of(schema, **options):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, **options}}


def chain_of_references(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"type": "null"}}}


def optional_fields(count):
    return {"type": "object", "properties": {f"f{n}": {"type": "null"} for n in range(count)}}


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def served(launch_shared, tmp_path_factory):
    model = write_tool_model(tmp_path_factory.mktemp("tools"))
    return launch_shared("--prefill", 1, "--decode", 2, "--served-model-name", "tiny", model=model)


def test_the_sdk_parses_each_choice_streamed_and_not(client):
    request = {**ASK, "n": 8, "response_format": Pet}
    whole = [choice.message.parsed for choice in client.chat.completions.parse(**request).choices]
    with client.chat.completions.stream(**request) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == whole
    assert len({pet.name for pet in whole}) == 8


def test_a_json_object_is_one_on_both_routes(served):
    body = {**ASK, "response_format": {"type": "json_object"}, "logit_bias": {ord('"'): 6, ord("}"): 4}}
    assert isinstance(json.loads(content(served.post(CHAT, body))), dict)
    assert isinstance(json.loads(served.complete(**body).json()["choices"][0]["text"]), dict)


@pytest.mark.parametrize("wish", [{"ignore_eos": True}, {"min_tokens": 50}, {"logit_bias": {EOS: -100}}])
def test_an_answer_goes_on_as_asked_but_only_while_its_schema_lets_it(served, wish):
    body = {**ASK, "response_format": format_of({"enum": [1, 123]}), "logit_bias": {EOS: 100}}
    assert content(served.post(CHAT, body)) == "1"
    (choice,) = served.post(CHAT, {**body, **wish}).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("123", "stop")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"feed", "walk"}),
        ({"type": "function", "function": {"name": "walk"}}, {"walk"}),
        ("auto", {"feed", "walk"}),
    ],
)
def test_the_sdk_gets_the_same_calls_streamed_and_not(client, choice, names):
    def calls(completion):
        assert {(c.finish_reason, c.message.content or None) for c in completion.choices} == {
            ("tool_calls", None)
        }
        found = [call for c in completion.choices for call in c.message.tool_calls]
        assert len({re.fullmatch(r"call_\w{24}", call.id)[0] for call in found}) == len(found)
        return [(call.function.name, call.function.parsed_arguments) for call in found]

    bias = {MARKER_TOKEN: 100}
    request = {**ASK, "n": 4, "tools": TOOLS, "tool_choice": choice, "logit_bias": bias, "temperature": 5}
    whole = calls(client.chat.completions.parse(**request))
    with client.chat.completions.stream(**request) as stream:
        assert calls(stream.get_final_completion()) == whole
    assert {name for name, _ in whole} == names
    assert len(whole) > 4 if len(names) > 1 else len(whole) == 4


def test_a_marker_that_is_a_special_token_begins_calls_and_is_otherwise_skipped(launch, tmp_path):
    template = template_with(
        "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    )
    deployment = launch("--dp", 1, model=write_tool_model(tmp_path, template, "[TOOL_CALLS]", special=True))
    body = {**ASK, "model": None, "logit_bias": {MARKER_TOKEN: 100}, "parallel_tool_calls": False}
    (choice,) = deployment.post(CHAT, {**body, "tools": TOOLS}).json()["choices"]
    assert choice["finish_reason"] == "tool_calls" and not choice["message"]["content"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] in ("feed", "walk")
    assert content(deployment.post(CHAT, {**body, "max_tokens": 3})) == ""


def test_the_model_may_answer_in_words_after_a_call(client):
    first = client.chat.completions.create(**ASK, tools=TOOLS, tool_choice="required").choices[0].message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "done"}
    request = {**ASK, "messages": [*HELLO, first, result], "max_tokens": 5, "logit_bias": {ord("k"): 100}}
    (choice,) = client.chat.completions.create(**request, tools=TOOLS).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (
        "kkkkk",
        None,
        "length",
    )


@pytest.mark.parametrize(
    ("body", "tokens"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, 58),
        ({"response_format": format_of(Pet.model_json_schema())}, 12),
    ],
    ids=["call", "json"],
)
def test_an_answer_survives_a_hand_over_and_a_crash_inside_a_string(served, body, tokens):
    def chunks(stream):
        stream.whole()
        return re.sub(r"call_\w{24}", "", json.dumps(stream.choices))

    messages = [{"role": "user", "content": "long enough for the prefill rank " * 9}]
    body = {**ASK, **body, "messages": messages, "ignore_eos": False}
    handed, moved = (served.metric(f"requests_{kind}_total") for kind in ("handed_over", "moved"))
    unbroken = chunks(served.stream(CHAT, **body))
    assert served.metric("requests_handed_over_total") == handed + 1
    restarts = served.total("restarts")
    served.set_fault("hold", tokens)
    stream = served.stream(CHAT, **body).read_tokens(tokens)
    served.kill_rank(wait_for(lambda: [rank for rank in served.ranks()[1:] if rank["running"]])[0]["rank"])
    served.clear_fault("hold")
    assert chunks(stream) == unbroken
    assert served.metric("requests_moved_total") == moved + 1
    served.wait_healed(restarts + 1)


BAD_SCHEMAS = {
    "Invalid type": {"type": "strin"},
    "Unsatisfiable": {"type": "integer", "minimum": 2, "maximum": 1},
    "strict: false": {"type": "array", "uniqueItems": True},
    "no text fits": {"$ref": "#"},
    "nests too deeply": chain_of_references(4000),
    "too long to compile": {"anyOf": [{"pattern": r"(?i:\p{Any})" * 30 + str(n)} for n in range(400)]},
    "send fewer or smaller": {"enum": list(range(100_000))},
}


@pytest.mark.parametrize("cause", BAD_SCHEMAS)
def test_a_bad_schema_is_refused_before_it_reaches_a_rank(served, cause):
    requests = served.total("requests_total")
    error = error_of(served.post(CHAT, {**ASK, "response_format": format_of(BAD_SCHEMAS[cause])}))
    assert (error["param"], error["code"]) == ("response_format", "invalid_schema")
    assert cause in error["message"]
    assert served.total("requests_total") == requests
    assert content(served.post(CHAT, {**ASK, "response_format": format_of({"const": cause})})) == f'"{cause}"'


@pytest.mark.parametrize("keyword", [{"uniqueItems": True}, {"minItems": None}], ids=["unknown", "malformed"])
def test_a_keyword_that_cannot_be_enforced_passes_unless_the_schema_is_strict(served, keyword):
    schema = {"type": "object", "properties": {"tags": {"type": "array", **keyword, "maxItems": 0}}}
    place = f"`properties.tags.{next(iter(keyword))}`"

    def ask(**options):
        tool = {"type": "function", "function": {"name": "tag", "parameters": schema, **options}}
        return served.post(CHAT, {**ASK, "tools": [TOOLS[0], tool], "tool_choice": tool})

    assert ask().json()["choices"][0]["finish_reason"] == "tool_calls"
    error = error_of(ask(strict=True))
    assert error["param"] == "tools[1].function.parameters" and place in error["message"]

    schema |= {"required": ["tags"], "additionalProperties": False}
    assert place in error_of(served.post(CHAT, {**ASK, "response_format": format_of(schema)}))["message"]
    lenient = format_of(schema, strict=False)
    assert content(served.post(CHAT, {**ASK, "response_format": lenient})) == '{"tags": []}'


def test_a_schema_that_proves_too_complex_midway_ends_only_its_own_request(served):
    schema = {"type": "array", "prefixItems": [{"const": "first"}, optional_fields(800)], "minItems": 2}
    restarts = served.total("restarts")
    bystander = served.stream(max_tokens=300)
    assert (
        error_of(served.post(CHAT, {**ASK, "response_format": format_of(schema)}))["code"] == "invalid_schema"
    )
    assert len(bystander.whole()[0]) == 300
    wait_for(lambda: not served.total("kv_blocks_used"))
    assert served.total("restarts") == restarts
