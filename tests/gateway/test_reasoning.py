"""Reasoning and continued messages, from a small model that was trained to reason and to call tools."""

import asyncio
import json
import re
import shutil

import pytest

from fastdeploy_dp.client.drill_streams import make_chat_requests, record_references
from fastdeploy_dp.client.streams import StreamClient, StreamRecord
from harness.deployment import PATIENCE, ROOT, wait_for
from tests.external.real.agent import KINDS, TEXT, THOUGHT, TOOLS, ask, check_valid, tell
from tests.gateway.clients import error_of

CHAT = "/v1/chat/completions"
# As DeepSeek-R1's template does, and Qwen 3's when it is told not to think.
PROMPT_ENDINGS = "{{- '<think>\\n' if opened }}{{- '<think>\\n\\n</think>\\n\\n' if closed }}"
OPENED = {"chat_template_kwargs": {"opened": True}}


@pytest.fixture(scope="module")
def served(launch_shared, tmp_path_factory):
    model = shutil.copytree(ROOT / "harness/agent_model", tmp_path_factory.mktemp("agent") / "model")
    template = model / "chat_template.jinja"
    template.write_text(template.read_text() + PROMPT_ENDINGS)
    (model / "generation_config.json").write_text('{"top_k": 1}')
    return launch_shared("--dp", 2, "--served-model-name", "tiny", model=model)


def whole(served, body):
    response = served.post(CHAT, body)
    assert response.status_code == 200, response.text
    answer = response.json()
    return [joined([c["message"]], c["finish_reason"]) for c in answer["choices"]], answer["usage"]


def start_stream(served, body, **options):
    return served.stream(CHAT, **{"ignore_eos": False, "return_token_ids": False, **body, **options})


def streamed(stream):
    stream.whole()
    indexes = sorted({choice["index"] for choice in stream.choices})
    choices = [[choice for choice in stream.choices if choice["index"] == index] for index in indexes]
    answers = [joined([c["delta"] for c in chunks], chunks[-1]["finish_reason"]) for chunks in choices]
    return answers, stream.events[-1]["usage"]


def joined(deltas, finish):
    calls = []
    for delta in deltas:
        assert delta.get("reasoning") == delta.get("reasoning_content")
        for function in (call["function"] for call in delta.get("tool_calls", ())):
            calls += [[function["name"], ""]] if "name" in function else []
            calls[-1][1] += function["arguments"]
    texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("reasoning", "content")}
    return {**texts, "calls": calls, "finish": finish}


def reasoning_tokens(usage):
    return usage["completion_tokens_details"]["reasoning_tokens"]


@pytest.mark.parametrize("prompt", [{}, OPENED], ids=["opened by the model", "opened by the template"])
@pytest.mark.parametrize(
    "kind", ["reasoning", "logprobs", "stop", "choices", "two calls", "required call", "schema"]
)
def test_reasoning_is_split_from_what_follows_streamed_and_not(served, kind, prompt):
    body = {"seed": 3, **KINDS[kind], **prompt}
    answers, usage = whole(served, body)
    check_valid(kind, answers)
    chunks, streamed_usage = streamed(start_stream(served, body))
    assert chunks == answers
    opening = "" if prompt else "<think>\n"
    blocks = [f"{opening}{answer['reasoning']}\n</think>" for answer in answers]
    counted = sum(served.post("/tokenize", {"prompt": block}).json()["count"] for block in blocks)
    assert reasoning_tokens(usage) == reasoning_tokens(streamed_usage) == counted


def test_a_request_can_keep_its_reasoning_in_the_content(served):
    answer = served.post(CHAT, tell(separate_reasoning=False)).json()
    assert answer["choices"][0]["message"].keys() == {"role", "content"}
    assert re.fullmatch(
        rf"<think>\n{THOUGHT}\n</think>\n\n{TEXT}", answer["choices"][0]["message"]["content"]
    )
    assert "completion_tokens_details" not in answer["usage"]


def test_a_schema_never_begins_inside_a_think_block(served):
    answers, _ = whole(served, {**KINDS["schema"], **OPENED, "separate_reasoning": False})
    check_valid("schema", answers)


def test_a_request_can_leave_its_reasoning_out(served):
    (expected,), usage = whole(served, tell())
    body = tell(include_reasoning=False, separate_reasoning=False)
    for (answer,), used in whole(served, body), streamed(start_stream(served, body)):
        assert (answer, reasoning_tokens(used)) == (expected | {"reasoning": ""}, reasoning_tokens(usage))


@pytest.mark.parametrize(("prompt", "tags"), [({}, 2), (OPENED, 1)])
@pytest.mark.parametrize(("kind", "budget"), [("reasoning", 0), ("reasoning", 5), ("schema", 5)])
def test_a_budget_ends_the_reasoning(served, prompt, tags, kind, budget):
    (answer,), usage = whole(served, {**KINDS[kind], **prompt, "thinking_token_budget": budget})
    assert reasoning_tokens(usage) == budget + tags and answer["content"]


def test_a_budget_that_is_not_reached_changes_nothing(served):
    answers, usage = whole(served, tell())
    assert whole(served, tell(thinking_token_budget=reasoning_tokens(usage) + 2))[0] == answers


def test_the_budget_of_a_messages_request_applies(served):
    thinking = {"type": "enabled", "budget_tokens": 5}
    message = served.post("/v1/messages", tell(thinking=thinking, max_tokens=200)).json()
    (expected,), _ = whole(served, tell(thinking_token_budget=5))
    assert message["content"][0]["thinking"] == expected["reasoning"]


def test_an_answer_that_ends_while_reasoning_has_no_content(client):
    answer = client.chat.completions.create(model="tiny", **tell(max_tokens=6))
    message = answer.choices[0].message
    assert message.reasoning.startswith("The user") and message.content == ""
    assert answer.usage.completion_tokens_details.reasoning_tokens == 6


def test_a_schema_applies_at_once_if_the_template_has_closed_the_reasoning(served):
    body = {**KINDS["schema"], "chat_template_kwargs": {"closed": True}, "max_tokens": 5}
    (answer,), usage = whole(served, body)
    assert answer["content"].startswith('{"') and (answer["reasoning"], reasoning_tokens(usage)) == ("", 0)


@pytest.mark.parametrize(("kind", "offset"), [("required call", -5), ("schema", 5)])
def test_an_answer_survives_a_crash_during_or_after_its_reasoning(served, kind, offset):
    unbroken, usage = whole(served, KINDS[kind])
    tokens = reasoning_tokens(usage) + offset
    moved, restarts = served.metric("requests_moved_total"), served.total("restarts")
    served.set_fault("hold", tokens)
    stream = start_stream(served, KINDS[kind], return_token_ids=True).read_tokens(tokens)
    served.kill_rank(wait_for(lambda: [rank for rank in served.ranks() if rank["running"]])[0]["rank"])
    served.clear_fault("hold")
    answers, moved_usage = streamed(stream)
    assert (answers, reasoning_tokens(moved_usage)) == (unbroken, reasoning_tokens(usage))
    assert served.metric("requests_moved_total") == moved + 1
    served.wait_healed(restarts + 1)


def test_a_batch_row_has_its_reasoning_apart(served, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": tell()}))
    assert served.command("batch", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl").returncode == 0
    message = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"][0]["message"]
    assert re.fullmatch(THOUGHT, message["reasoning"]) and re.fullmatch(TEXT, message["content"])


def test_a_drill_leaves_out_no_kind_of_stream_that_the_model_has(served):
    async def skipped_kinds():
        async with StreamClient([served.url], "tiny", api_key=None, token_timeout=PATIENCE) as client:
            return (await record_references(client, make_chat_requests(200), concurrency=3))[1]

    assert asyncio.run(skipped_kinds()) == {}
    unsplit = StreamRecord()
    unsplit.text = "Hm.</think>Paris"
    assert make_chat_requests(200)[0].defect(unsplit) is None


def test_the_sdk_can_send_back_a_message_with_its_reasoning(served, client):
    request = ask("Weather in Lima?", model="tiny", tools=TOOLS)
    with client.chat.completions.stream(**request) as stream:
        first = stream.get_final_completion().choices[0].message
    assert json.loads(first.tool_calls[0].function.arguments)["city"] == "Lima"
    request["messages"] += [
        first,
        {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "rainy"},
    ]
    answer = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
    assert answer.choices[0].message.content.startswith("It is rainy in Lima")
    prompt = served.post("/detokenize", {"tokens": answer.prompt_token_ids}).json()["prompt"]
    assert f"<think>\n{first.reasoning}\n</think>" in prompt


def continuing(**message):
    body = tell(continue_final_message=True)
    return {**body, "messages": [*body["messages"], {"role": "assistant", **message}]}


def test_a_final_message_is_continued_in_its_content_or_its_reasoning(served):
    (unbroken,), _ = whole(served, tell())
    body = continuing(content="Paris is a", reasoning=unbroken["reasoning"])
    for (rest,), _ in whole(served, body), streamed(start_stream(served, body)):
        assert (rest["reasoning"], "Paris is a" + rest["content"]) == ("", unbroken["content"])
    (rest,), _ = whole(served, continuing(content="<think>\nThe user"))
    assert ("The user" + rest["reasoning"], rest["content"]) == (unbroken["reasoning"], unbroken["content"])


def test_a_message_cannot_be_both_continued_and_answered(served):
    body = {**continuing(content="Paris"), "add_generation_prompt": True}
    assert error_of(served.post(CHAT, body))["param"] == "continue_final_message"


def test_the_models_sampling_defaults_apply_unless_the_request_has_its_own(served):
    def different_answers(**sampling):
        answers, _ = whole(served, tell(temperature=5, n=4, seed=1, max_tokens=8, **sampling))
        return len(set(map(json.dumps, answers)))

    assert (different_answers(), different_answers(top_k=0)) == (1, 4)
