"""The official SDKs on harness/agent_model, served by the built-in engine and by a real external one."""

import json
import re

import anthropic
import openai
import psutil
import pydantic
import pytest
import requests

from harness.deployment import free_port, wait_for
from harness.tiny_models import AGENT_MODEL
from tests.external.engines import attach_to
from tests.external.real.agent import PARAMETERS, SCHEMA, TEXT, THOUGHT
from tests.external.real.engine_choice import NAME, START
from tests.external.real.gated import cue, start_gated
from tests.gateway.clients import error_of, sdk
from tests.translation import strict
from tests.translation.agent_loop import check_agent_loop

TELL = "Tell me about Paris."
FUNCTION = {"type": "function", "name": "get_weather", "parameters": PARAMETERS, "strict": True}
TOOL = {"name": "get_weather", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}
RAINY = "It is rainy in Lima today, so dress for that and enjoy your walk."

either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def built_in(launch_shared):
    """Like the other, it has two ranks, each with an API server of its own."""
    flags = ["--dp", 2, "--ports", f"{free_port()},{free_port()}", "--served-model-name", "agent"]
    return launch_shared(*flags, "--max-model-len", 512, "--kv-cache-tokens", 4096, model=AGENT_MODEL)


@pytest.fixture(scope="module")
def external(launch_shared, tmp_path_factory):
    return start_gated(launch_shared, tmp_path_factory.mktemp("gate"))


@pytest.fixture(params=["built_in", "external"])
def served(request):
    deployment = request.getfixturevalue(request.param)
    deployment.wait_healed(timeout=START)
    deployment.engine = NAME if request.param == "external" else "built-in"
    return deployment


def respond(served, stream, **fields):
    with sdk(served) as client:
        raw = client.responses.with_raw_response.create(model="agent", temperature=0, stream=stream, **fields)
        data = raw.http_response.read()
    return strict.streamed_response(data) if stream else strict.checked_response(json.loads(data))


def send(served, stream, messages, **fields):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    fields = {"model": "agent", "max_tokens": 200, "extra_body": {"temperature": 0}, **fields}
    with strict.anthropic_sdk(served) as client:
        data = client.messages.with_raw_response.create(messages=messages, stream=stream, **fields).read()
    return strict.streamed_message(data) if stream else strict.checked_message(json.loads(data))


def chat(served, question, **fields):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0}
    return served.post("/v1/chat/completions", body | fields).json()


def counted(served):
    names = ["prompt_tokens_total", "generation_tokens_total", "e2e_request_latency_seconds_count"]
    return [served.metric(name) for name in names]


@either_way
def test_both_apis_give_the_answer_and_the_counts_of_chat(served, stream):
    expected = chat(served, TELL)
    answer, usage = expected["choices"][0]["message"], expected["usage"]
    reasoning = answer.get("reasoning") or answer["reasoning_content"]
    counts = [usage["prompt_tokens"], usage["completion_tokens"]]
    assert re.fullmatch(THOUGHT, reasoning.strip()) and re.fullmatch(TEXT, answer["content"].strip())
    before, first_tokens = counted(served), served.metric("time_to_first_token_seconds_count")

    response = respond(served, stream, input=TELL, metadata={"a": "b"})
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text, response.output_text) == (reasoning, answer["content"])
    assert [response.usage.input_tokens, response.usage.output_tokens] == counts
    assert (response.status, response.model, response.metadata) == ("completed", "agent", {"a": "b"})

    message = send(served, stream, TELL)
    assert (message.content[0].thinking, message.content[1].text) == (reasoning, answer["content"])
    used = message.usage
    assert [used.input_tokens + used.cache_read_input_tokens, used.output_tokens] == counts
    assert message.stop_reason == "end_turn"

    assert [now - then for now, then in zip(counted(served), before, strict=True)] == [
        2 * n for n in (*counts, 1)
    ]
    assert not stream or served.metric("time_to_first_token_seconds_count") == first_tokens + 2


@either_way
@pytest.mark.parametrize("history", ["items", "references", "previous_response_id"])
def test_a_responses_tool_loop(served, stream, history):
    question = {"role": "user", "content": [{"type": "input_text", "text": "Weather in Lima?"}]}
    first = respond(served, stream, input=[question], tools=[FUNCTION])
    _, call = first.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Lima", "unit": "celsius"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    follow_up = {
        "items": {"input": [question, *first.output, result]},
        "references": {"input": [question, *({"id": item.id} for item in first.output), result]},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
    }[history]
    second = respond(served, stream, tools=[FUNCTION], **follow_up)
    assert second.output_text.strip() == RAINY
    assert second.usage.input_tokens > first.usage.total_tokens  # so the reasoning is in the prompt too


@either_way
def test_a_messages_tool_loop(served, stream):
    both = send(served, stream, "Weather in Lima and Rome?", tools=[TOOL])
    assert [block.input["city"] for block in both.content[1:]] == ["Lima", "Rome"]
    assert len({block.id for block in both.content[1:]}) == 2

    messages = [{"role": "user", "content": "Weather in Lima?"}]
    first = send(served, stream, messages, tools=[TOOL], tool_choice={"type": "tool", "name": "get_weather"})
    assert first.stop_reason == "tool_use" and [block.type for block in first.content] == [
        "thinking",
        "tool_use",
    ]
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": "rainy"}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert send(served, stream, messages, tools=[TOOL]).content[1].text.strip() == RAINY


def test_the_sdks_own_helpers_assemble_and_parse_the_streams(served):
    class City(pydantic.BaseModel):
        city: str
        summary: str
        stars: int

    question, usual = "Describe Oslo as JSON.", {"model": "agent", "extra_body": {"temperature": 0}}
    with sdk(served) as client, client.responses.stream(input=question, text_format=City, **usual) as stream:
        assert stream.get_final_response().output_parsed.city == "Oslo"
    usual |= {"max_tokens": 200, "messages": [{"role": "user", "content": question}]}
    form = {"format": {"type": "json_schema", "schema": SCHEMA}}
    with (
        strict.anthropic_sdk(served) as client,
        client.messages.stream(output_config=form, **usual) as stream,
    ):
        message = stream.get_final_message()
    assert City.model_validate_json(message.content[1].text).city == "Oslo" and message.usage.input_tokens


@either_way
def test_limits_and_stop_sequences_end_an_answer(served, stream):
    response = respond(served, stream, input=TELL, max_output_tokens=40)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]
    assert send(served, stream, TELL, max_tokens=40).stop_reason == "max_tokens"
    for beyond_the_context in (505, 16000):
        assert send(served, stream, TELL, max_tokens=beyond_the_context).stop_reason == "end_turn"

    stopped = send(served, stream, TELL, stop_sequences=["never said", " and leave"])
    assert re.fullmatch(TEXT, stopped.content[1].text.strip() + " and leave with a smile 🙂 at last.")
    if served.engine != "llama":  # its chat answers do not tell a stop string from the model's own end
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " and leave")


@either_way
def test_a_final_message_of_the_assistant_is_continued(served, stream):
    thinking = send(served, False, TELL).content[0]
    begun = {"role": "assistant", "content": [thinking, {"type": "text", "text": "Paris is a calm"}]}
    message = send(served, stream, [{"role": "user", "content": TELL}, begun])
    assert re.fullmatch(TEXT, "Paris is a calm" + "".join(block.text for block in message.content))


def test_count_tokens_gives_the_size_of_the_prompt(served):
    prompt = {"system": [{"type": "text", "text": "Be brief."}], "tools": [TOOL]}
    used = send(served, False, TELL, max_tokens=1, **prompt).usage
    with strict.anthropic_sdk(served) as client:
        count = client.messages.count_tokens(
            model="agent", messages=[{"role": "user", "content": TELL}], **prompt
        )
    assert count.input_tokens == used.input_tokens + used.cache_read_input_tokens


@either_way
def test_errors_have_each_apis_shape(served, stream):
    with pytest.raises(openai.BadRequestError, match="context"):
        respond(served, stream, input="word " * 600)
    with pytest.raises(anthropic.BadRequestError, match="context") as too_long:
        send(served, stream, "word " * 600)
    with pytest.raises(anthropic.NotFoundError, match="is not served here") as unknown:
        send(served, stream, TELL, model="another")
    assert strict.checked_messages_error(too_long.value.body).type == "invalid_request_error"
    assert strict.checked_messages_error(unknown.value.body).type == "not_found_error"
    assert unknown.value.request_id


def test_a_stored_response_outlives_its_rank_and_its_api_server_until_it_is_deleted(served):
    first = respond(served, True, input="Weather in Lima?", tools=[FUNCTION])
    unstored = respond(served, False, input=TELL, max_output_tokens=1, store=False)
    restarts, server = (
        served.total("restarts"),
        psutil.Process(served.get("/status").json()["api_servers"][0]["pid"]),
    )
    served.kill_rank(0)
    server.kill()
    wait_for(lambda: not server.is_running())
    served.wait_healed(restarts + 1, START)

    path, result = f"/v1/responses/{first.id}", {"type": "function_call_output", "output": "rainy"}
    follow_up = {"input": [result | {"call_id": first.output[1].call_id}], "previous_response_id": first.id}
    follow_up |= {"tools": [FUNCTION], "temperature": 0}
    for rank, url in enumerate(served.urls):
        assert strict.checked_response(served.get(path, url=url).json()) == first
        answer = served.post("/v1/responses", follow_up, url=url)
        assert answer.headers["x-dp-rank"] == str(rank)
        assert strict.checked_response(answer.json()).output_text.strip() == RAINY
    with sdk(served) as client:
        assert client.responses.retrieve(first.id).output == first.output
        client.responses.delete(first.id)
        for call in (client.responses.retrieve, client.responses.delete, client.responses.cancel):
            for gone in (first, unstored):
                with pytest.raises(openai.NotFoundError, match="kept for 24 hours"):
                    call(gone.id)
    assert error_of(served.post("/v1/responses", follow_up), 404)["code"] == "previous_response_not_found"


@pytest.mark.parametrize("cut", [4, 30, -4])
def test_a_messages_stream_of_an_external_engine_continues_on_another_rank(external, cut):
    external.wait_healed(timeout=START)
    moves, headers = external.metric("moves_total", outcome="succeeded"), {"x-request-id": cue("drop", cut)}
    message = send(external, True, TELL, extra_headers=headers)
    assert re.fullmatch(THOUGHT, message.content[0].thinking.strip())
    assert re.fullmatch(TEXT, message.content[1].text.strip())
    assert external.metric("moves_total", outcome="succeeded") == moves + 1


def test_an_agent_on_the_built_in_engine_completes_its_loop_while_a_rank_is_killed_in_each_turn(built_in):
    built_in.wait_healed()
    restarts = built_in.total("restarts")
    call = respond(built_in, False, input="Weather in Lima?", tools=[FUNCTION]).usage
    holds = [call.output_tokens - 6, call.output_tokens_details.reasoning_tokens + 6]

    def prepare_turn(turn):
        built_in.wait_healed(restarts + turn)
        built_in.set_fault("hold", holds[turn])
        return f"turn-{turn}"

    def kill(request_id, rank):
        built_in.kill_rank(rank)
        built_in.clear_fault("hold")

    deltas = ["response.function_call_arguments.delta", "response.output_text.delta"]
    check_agent_loop(built_in, prepare_turn, deltas, kill)


def test_what_chat_cannot_express_is_refused_by_name(served):
    body = {"input": TELL, "max_output_tokens": 2, "include": ["message.output_text.logprobs"]}
    error = error_of(served.post("/v1/responses", body))
    assert (error["param"], error["code"]) == ("include", "unsupported_parameter")
    foreign = served.post("/v1/responses", {"input": TELL, "previous_response_id": "resp_1"})
    assert error_of(foreign, 404)["code"] == "previous_response_not_found"


@pytest.mark.parametrize("rule", [{"type": "array", "uniqueItems": True}, {"pattern": "^(?!a)"}])
def test_a_strict_tool_that_cannot_be_enforced_is_refused(served, rule):
    schema = {"type": "object", "properties": {"x": rule}}
    tool, turns = {"name": "f", "strict": True}, [{"role": "user", "content": TELL}]
    function = tool | {"parameters": schema}
    for path, body in {
        "/v1/chat/completions": {"messages": turns, "tools": [{"type": "function", "function": function}]},
        "/v1/responses": {"input": turns, "tools": [{"type": "function", **function}]},
        "/v1/messages": {"messages": turns, "max_tokens": 9, "tools": [tool | {"input_schema": schema}]},
    }.items():
        error = served.post(path, body).json()["error"]
        assert error["code"] == "invalid_schema" and "`properties.x." in error["message"]


def test_an_error_names_the_field_that_the_client_sent(built_in):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,"}]}
    error = error_of(built_in.post("/v1/responses", {"input": [image]}))
    assert error["param"] == "input" and "takes only text" in error["message"]


def test_a_relayed_stream_that_breaks_ends_with_its_apis_error_event(external, launch):
    external.wait_healed(timeout=START)
    relaying = attach_to(launch, external, "--no-translate-apis")

    def broken(path, body):
        headers, data = {"x-request-id": cue("drop", 12)}, b""
        answer = relaying.post(path, body | {"model": "agent", "stream": True}, headers=headers, stream=True)
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            for piece in answer.iter_content(None):
                data += piece
        return strict.parse_events(data)

    *sent, error = broken("/v1/responses", {"input": TELL})
    assert (error["type"], error["code"]) == ("error", "stream_interrupted")
    assert error["sequence_number"] == sent[-1].get("sequence_number", -1) + 1
    error = broken("/v1/messages", {"messages": [{"role": "user", "content": TELL}], "max_tokens": 99})[-1]
    assert strict.checked_messages_error(error).type == "api_error"
