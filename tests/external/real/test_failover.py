"""Agents' streams on a real engine, broken at chosen points. The model is harness/agent_model."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.external.answers import assemble
from tests.external.engines import attach_to
from tests.external.real.agent import KINDS, check_valid
from tests.external.real.engine_choice import NAME, START
from tests.external.real.gated import (
    answer_of,
    cue,
    engine_behind_gate,
    kill_when_held,
    open_stream,
    start_gated,
    wait_until_held,
)

CUTS = int(os.environ.get("CUTS", 5))  # in the middle of each stream; CUTS=1000 tries every event

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(NAME == "fastdeploy", reason="FastDeploy cannot run the tiny model"),
]


@pytest.fixture(scope="module")
def shared(launch_shared, tmp_path_factory):
    """Requests to `url` go to rank 0."""
    return start_gated(launch_shared, tmp_path_factory.mktemp("gate"))


@pytest.fixture
def pair(shared):
    shared.wait_healed(timeout=START)
    return shared


def is_reproducible(body):
    """Without our plugin, a seed is replayed. With several choices, llama-server may then round otherwise."""
    return body["temperature"] == 0 or ("seed" in body and (NAME == "vllm" or "n" not in body))


def test_the_start_proves_the_strategies_that_cost_only_a_prefill(pair):
    cheapest = "token_ids" if NAME == "vllm" else "prefill"
    for rank in pair.ranks():
        assert [rank["resume_strategies"][kind][0] for kind in ("text", "reasoning")] == [cheapest] * 2


def check(kind, stream, unbroken):
    answer, counts = answer_of(stream)
    check_valid(kind, answer)
    assert counts[0] == unbroken[1][0]
    if kind == "stop" and 0 < counts[1] - unbroken[1][1] <= len("never said"):
        counts = unbroken[1]  # the engine may generate a few tokens past a stop string that spans the move
    if is_reproducible(KINDS[kind]):
        assert (answer, counts) == unbroken, f"{answer} {counts} is not {unbroken}"


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_that_breaks_after_any_event_is_completed(pair, kind):
    first = open_stream(pair, KINDS[kind])
    unbroken, events = answer_of(first), len(first.events)
    check_valid(kind, unbroken[0])
    assert first.response.headers["x-dp-failover"] == "continue"
    tokens = max(events, unbroken[1][1])
    middle = range(3, tokens - 1)
    once = [1, 2, *random.Random(kind).sample(middle, min(CUTS, len(middle))), *range(tokens - 1, tokens + 3)]
    cuts = [*((count,) for count in once), (3, 3), (tokens // 3, tokens // 2), (tokens // 2, -1)]
    moved = pair.metric("requests_moved_total")

    def run(counts):
        try:
            check(kind, open_stream(pair, KINDS[kind], cue("drop", *counts)), unbroken)
        except AssertionError as error:
            return f"{counts}: {error}"

    with ThreadPoolExecutor(4) as pool:
        failures = list(filter(None, pool.map(run, cuts)))
    assert not failures, f"{len(failures)} of {len(cuts)} failed, first {failures[0]}"
    assert pair.metric("requests_moved_total") >= moved + len(cuts)


@pytest.mark.parametrize("harm", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
def test_every_kind_survives_a_kill_or_a_freeze_early_in_the_middle_and_late(pair, harm):
    unbroken = {kind: answer_of(open_stream(pair, body)) for kind, body in KINDS.items()}
    cases = [(kind, cue("hold", count)) for kind in KINDS for count in (4, unbroken[kind][1][1] // 2, -5)]
    restarts, moves = pair.total("restarts"), pair.metric("moves_total", outcome="succeeded")
    with ThreadPoolExecutor(len(cases)) as pool:
        opening = [pool.submit(open_stream, pair, KINDS[kind], request_id) for kind, request_id in cases]
        wait_until_held(pair, [request_id for _, request_id in cases])
        streams = [stream.result() for stream in opening]
    assert {stream.rank for stream in streams} == {0}
    getattr(engine_behind_gate(pair, 0), harm)()
    for (kind, request_id), stream in zip(cases, streams, strict=True):
        print(kind, request_id)  # for the report of a failure
        check(kind, stream, unbroken[kind])
    assert pair.metric("moves_total", outcome="succeeded") == moves + len(cases)
    pair.wait_healed(restarts + 1, START)


def test_the_sdk_assembles_the_same_calls_across_a_kill(pair):
    client = openai.OpenAI(base_url=pair.url + "/v1", api_key="unused", max_retries=0)
    body = {name: KINDS["two calls"][name] for name in ("messages", "tools")}

    def calls(request_id, meanwhile=lambda: None):
        headers = {"x-request-id": request_id}
        with client.chat.completions.stream(
            model="agent", temperature=0, **body, extra_headers=headers
        ) as stream:
            meanwhile()
            choice = stream.get_final_completion().choices[0]
        assert choice.finish_reason == "tool_calls"
        return [(call.function.name, call.function.parsed_arguments) for call in choice.message.tool_calls]

    unbroken, restarts, request_id = calls("plain"), pair.total("restarts"), cue("hold", -8)
    assert len(unbroken) == 2 and calls(request_id, lambda: kill_when_held(pair, request_id, 0)) == unbroken
    pair.wait_healed(restarts + 1, START)


@pytest.mark.parametrize("kind", ["reasoning", "two calls", "completion"])
def test_what_we_ask_the_engine_for_is_counted_and_not_shown(pair, kind):
    body = KINDS[kind] | {"temperature": 0}
    answer, counts = answer_of(open_stream(pair, body))
    for request_id in ("plain", cue("drop", 9)):
        before = [pair.metric(f"{name}_tokens_total") for name in ("prompt", "generation")]
        stream = open_stream(pair, body | {"stream_options": None}, request_id).read()
        assert assemble(stream.events) == answer
        assert all(event["choices"] and not event.get("prompt_token_ids") for event in stream.events)
        assert not stream.token_ids
        after = [pair.metric(f"{name}_tokens_total") for name in ("prompt", "generation")]
        assert (after[0] - before[0], after[1] - before[1]) == counts


def test_a_call_that_was_not_held_back_is_resumed_in_another_way(pair, launch):
    """Attached, so vLLM's plugin is not used either."""
    attached, body = attach_to(launch, pair, "--tool-call-hold", 0), KINDS["one call"]
    stream = open_stream(attached, body, cue("drop", -8))
    assert answer_of(stream) == answer_of(open_stream(attached, body))
    assert attached.metric("moves_total", strategy="replay", outcome="succeeded") == 1
    stream = open_stream(attached, body | {"temperature": 1, "min_p": 0.05}, cue("drop", -8)).read()
    assert stream.error["code"] == "stream_interrupted" and not stream.done


def test_the_drill_reports_each_kind(pair, cli, monkeypatch):  # noqa: F811
    if NAME == "llama":  # it answers 500 to the tiny model's free text, which is not always valid UTF-8
        monkeypatch.setattr("fastdeploy_dp.client.drill.make_requests", lambda max_tokens: [])
    result = cli("drill", "--url", pair.url, "--yes", "--json", "--max-tokens", 32, "--no-overlap")
    assert result.code == 0, result
    kinds = {each["kind"]: each for each in json.loads(result.out)["kinds"]}
    assert kinds.keys() >= {"reasoning", "tools", "schema"}
    assert all(each["failover"] == ["continue"] and each["seen"]["requests"] for each in kinds.values())
