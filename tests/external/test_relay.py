"""What goes through to an external engine, and what happens to it when a rank is lost."""

import codecs
import os
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.deployment import Stream, wait_for
from tests.external.engines import (
    CHAT,
    HELLO,
    attempts_of,
    engine_pid,
    engine_url,
    held_stream,
    lose_engine,
    seen,
    wait_idle,
)

BOB = {"authorization": "Bearer other-key"}
FAULTS = ("hold", "fail", "abort", "reasoning", "poison")
UNMOVABLE = {"response_format": {"type": "json_object"}}  # without a seed, and the double has no plugin


@pytest.fixture(scope="module")
def shared(launch_shared, vllm, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("alice front-key\nbob other-key\n")
    env = {"HTTP_PROXY": "http://127.0.0.1:9", "VLLM_PORT": "1234"}
    flags = (
        "--dp",
        2,
        "--api-server-count",
        2,
        "--api-key-file",
        keys,
        "--no-add-seeds",
        "--",
        "--enable-lora",
    )
    deployment = launch_shared(*vllm, *flags, env=env)
    deployment.headers = {"authorization": "Bearer front-key"}
    return deployment


@pytest.fixture
def pair(shared):
    shared.wait_healed()
    yield shared
    for fault in FAULTS:
        shared.clear_fault(fault)


def test_the_engine_is_on_loopback_with_a_key_that_only_its_rank_knows(pair):
    start = seen(pair, "argv")[0]
    key = start["env"]["VLLM_API_KEY"]
    assert start["argv"][start["argv"].index("--host") + 1] == "127.0.0.1"
    assert "VLLM_PORT" not in start["env"] and "front-key" not in str(start)
    assert len(key) >= 32 and key not in str(start["argv"]) + pair.output + pair.get("/status").text


def test_ids_that_we_ask_for_are_not_shown_to_a_client_that_did_not(pair):
    tracked = pair.stream(CHAT, messages=HELLO, max_tokens=20, return_token_ids=False).read()
    assert seen(pair, "body")[-1]["body"]["return_token_ids"]
    body = {"messages": HELLO, "max_tokens": 20, "stream": True, "stream_options": {"include_usage": True}}
    key = {
        "authorization": "Bearer "
        + next(s for s in seen(pair, "argv") if s["pid"] == engine_pid(pair, 0))["env"]["VLLM_API_KEY"]
    }
    direct = Stream(pair.post(CHAT, body, url=engine_url(pair, 0), headers=key, stream=True)).read()
    assert [event | {"id": 0} for event in tracked.events] == [event | {"id": 0} for event in direct.events]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HELLO, "max_tokens": 1, "stream": True}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "model": "toy"}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("/v1/embeddings", {"input": "a"}),
    ],
)
def test_each_key_name_has_a_cache_salt_that_no_other_can_send(pair, path, body):
    def salt(headers, **fields):
        assert pair.post(path, body | fields, headers=headers).ok
        return seen(pair, "body")[-1]["body"]["cache_salt"]

    alices = salt(pair.headers)
    assert salt(pair.headers) == alices
    assert len({alices, salt(BOB), salt(BOB, cache_salt=alices), salt(BOB, cache_salt="alice")}) == 4


def test_only_the_key_name_that_loaded_an_adapter_can_change_it(pair, tmp_path):
    load, unload = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    body = {"lora_name": "poet", "lora_path": str(tmp_path)}
    assert pair.post(load, body).ok
    wait_for(lambda: len(seen(pair, "body", load)) == 2)
    assert pair.post(load, body | {"load_inplace": True}, headers=BOB).status_code == 403
    assert pair.post(unload, body, headers=BOB).status_code == 403
    assert pair.complete(model="poet").ok and pair.post(unload, body).ok
    wait_for(lambda: len(seen(pair, "body", unload)) == 2)  # the other rank follows in the background


def test_only_listed_routes_and_served_models_reach_the_engine(pair):
    before = len(seen(pair, "body"))
    for path in ("/sleep", "/reset_prefix_cache", "/invocations", "/v1/completions/../../sleep"):
        assert pair.post(path, {}).status_code == 404
    assert pair.complete(model="other").json()["error"]["code"] == "model_not_found"
    assert pair.complete(model=["toy"]).status_code == 400
    assert pair.request("POST", CHAT, data="{").status_code == 400
    assert pair.request("POST", CHAT, data=codecs.BOM_UTF8 * 2 + b"{}").status_code == 400
    assert len(seen(pair, "body")) == before


@pytest.mark.parametrize("path", ["/v1/audio/transcriptions", "/v1/audio/translations"])
def test_an_upload_reaches_the_engine_byte_for_byte(pair, path):
    answer = pair.request("POST", path, data={"model": "toy"}, files={"file": bytes(range(256)) * 4096})
    assert answer.text == answer.request.headers["content-type"]  # the double's echo, with the boundary
    assert seen(pair, "raw", path)[-1]["raw"].encode("latin-1") == answer.request.body
    assert "multipart/form-data" in pair.post(path, {}).json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_fault_comes_back_unchanged_and_is_not_retried(pair, stream):
    answer = pair.complete(max_tokens=99999, stream=stream, user=f"too long {stream}")
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "Error")
    assert len(attempts_of(pair, f"too long {stream}")) == 1
    wait_for(lambda: "the engine refused it" in pair.output)
    assert "maximum context length" not in pair.output  # such a message may quote the prompt


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_gets_the_error_that_agents_know(pair, stream):
    messages = [{"role": "user", "content": "#" * 5000}]
    answer = pair.post(CHAT, {"messages": messages, "max_tokens": 1000, "stream": stream})
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert re.match(r"prompt is too long: \d+ tokens > 4096 maximum", answer.json()["error"]["message"])


@pytest.mark.parametrize(("limit", "attempts"), [(1000, 2), (32000, 1)])
def test_a_chat_that_asks_for_more_than_is_left_gets_what_is_left(pair, limit, attempts):
    body = {
        "messages": [{"role": "user", "content": "#" * 4070}],
        "max_tokens": limit,
        "user": f"for {limit}",
    }
    assert pair.post(CHAT, body).json()["usage"]["total_tokens"] == 4096
    assert len(attempts_of(pair, body["user"])) == attempts


def test_messages_are_fitted_to_the_engines_template_and_half_an_emoji_is_replaced(launch, vllm):
    deployment = launch(*vllm, "--dp", 1, faults={"one_system": ""})
    messages = [{"role": "user", "content": "a"}, *HELLO, {"role": "system", "content": "b\ud83d"}]
    assert deployment.post(CHAT, {"messages": messages, "max_tokens": 1}).ok
    joined = {"role": "user", "content": HELLO[0]["content"] + "\n\nb\ufffd"}
    assert seen(deployment, "body", CHAT)[-1]["body"]["messages"] == [messages[0], joined]
    assert deployment.complete(prompt="\ude00", max_tokens=1).ok
    assert seen(deployment, "body", "/v1/completions")[-1]["body"]["prompt"] == "\ufffd"


def test_a_ranks_fault_is_tried_on_another_and_in_the_end_passed_on(pair):
    pair.set_fault(failing := f"fail.{engine_pid(pair, 0)}")
    assert {pair.complete().headers["x-dp-rank"] for _ in range(4)} == {"1"}
    pair.clear_fault(failing)
    pair.set_fault("fail")
    answer = pair.complete(user="doomed")
    assert answer.status_code == 500 and "EngineCore" in answer.text
    assert sorted(attempts_of(pair, "doomed")) == sorted(engine_pid(pair, rank) for rank in (0, 1))


def test_streams_of_a_dead_engine_continue_with_no_token_lost_or_repeated(pair):
    text = pair.complete(max_tokens=60).json()["choices"][0]["text"]
    assert "猫" in text and "🙂" in text
    cases = [
        ("/v1/completions", {"max_tokens": 60}),
        ("/v1/completions", {}),  # the engine's default of 16 tokens counts from the beginning
        ("/v1/completions", {"max_tokens": 60, "stop": ["never said"], "min_tokens": 30}),
        (CHAT, {"messages": HELLO, "max_completion_tokens": 40}),
    ]
    unbroken = [pair.stream(path, **body).whole() for path, body in cases for _ in range(2)]
    streams = [held_stream(pair, 14, path, **body) for path, body in cases for _ in range(2)]
    assert {stream.rank for stream in streams} == {0, 1}
    moved = pair.metric("requests_moved_total")
    healed = lose_engine(pair, 0)
    assert [stream.whole() for stream in streams] == unbroken
    assert all(len({event["id"] for event in stream.events}) == 1 for stream in streams)
    assert pair.metric("requests_moved_total") == moved + sum(stream.rank == 0 for stream in streams)
    assert "vLLM was killed by SIGKILL" in healed()[0]["last_error"]


def test_a_stream_that_the_engine_aborts_continues(pair):
    unbroken = pair.stream(max_tokens=30).whole()
    pair.set_fault("abort", 20)
    assert pair.stream(max_tokens=30).whole() == unbroken


def test_what_cannot_continue_is_retried_if_nothing_was_sent_and_otherwise_ends_in_an_error(pair):
    expected = pair.complete(seed=1).json()["choices"]
    begun = [held_stream(pair, 8, **UNMOVABLE) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        whole = [pool.submit(pair.complete, seed=1) for _ in range(2)]
        wait_for(lambda: [rank["running"] for rank in pair.ranks()] == [2, 2])
        healed = lose_engine(pair, begun[0].rank)
        assert [answer.result().json()["choices"] for answer in whole] == [expected] * 2
    assert begun[0].read().error["code"] == "stream_interrupted" and begun[0].cut and not begun[0].done
    assert begun[1].whole() and begun[1].response.headers["x-dp-failover"] == "none"
    assert pair.metric("moves_total", strategy="none", outcome="failed") == 1
    healed()


def test_a_stream_with_reasoning_is_not_continued_as_plain_text(pair):
    pair.set_fault("reasoning")
    pair.set_fault("abort", 10)
    stream = pair.stream(CHAT, messages=HELLO, max_tokens=30).read()
    assert any(choice["delta"].get("reasoning") for choice in stream.choices)
    # The double did not reason for the check at its start, so nothing is proven for this stream.
    assert stream.error["code"] == "stream_interrupted" and not stream.done and not stream.text


def test_status_shows_the_strategies_that_the_start_has_proven(pair):
    """The double is like an older vLLM, which cannot continue a chat from token ids."""
    assert [rank["resume_strategies"] for rank in pair.ranks()] == [{"text": ["completion", "replay"]}] * 2


def test_a_client_that_leaves_is_dropped_at_the_engine(pair):
    stream = held_stream(pair, 8, user="leaver")
    stream.response.close()
    wait_for(lambda: any(entry["left"].get("user") == "leaver" for entry in seen(pair, "left")))
    wait_idle(pair)


@pytest.mark.slow
def test_an_api_server_reads_a_stream_itself_and_its_rank_forgets_the_stream_with_it(pair):
    stream, servers = held_stream(pair, 8), pair.get("/status").json()["api_servers"]
    port = int(engine_url(pair, stream.rank).rpartition(":")[2])
    processes = [psutil.Process(server["pid"]) for server in servers]
    readers = [p for p in processes if any(c.raddr and c.raddr.port == port for c in p.net_connections())]
    wait_for(lambda: pair.ranks()[stream.rank]["running"] == 1)
    assert readers
    for reader in readers:
        reader.kill()
    assert stream.read().cut
    wait_idle(pair)


@pytest.mark.slow
def test_a_restart_waits_for_a_stream_that_cannot_move(pair):
    stream = held_stream(pair, 8, **UNMOVABLE)
    pid = engine_pid(pair, stream.rank)
    with ThreadPoolExecutor() as pool:
        restart = pool.submit(pair.command, "restart", stream.rank)
        wait_for(lambda: pair.ranks()[stream.rank]["state"] == "draining")
        stream.read(lambda stream: stream.comments >= 2)  # longer than movable requests are given
        pair.clear_fault("hold")
        assert stream.whole() and restart.result().returncode == 0
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_restart_moves_a_stream_that_can_be_continued(pair):
    unbroken, stream = pair.stream(max_tokens=30).whole(), held_stream(pair, 8, max_tokens=30)
    assert stream.response.headers["x-dp-failover"] == "continue"
    moves = pair.metric("moves_total", strategy="token_ids", outcome="succeeded")
    assert pair.command("restart", stream.rank).returncode == 0
    pair.clear_fault("hold")
    assert stream.whole() == unbroken
    assert pair.metric("moves_total", strategy="token_ids", outcome="succeeded") == moves + 1


def test_vllms_own_headers_and_short_paths_reach_it(pair):
    headers = {"X-Session-ID": "s", "X-Vllm-Priority": "3"}
    assert pair.post(
        "/chat/completions", {"messages": HELLO, "max_tokens": 1}, headers=pair.headers | headers
    ).ok
    assert (
        seen(pair, "body", CHAT)[-1]["headers"].items()
        >= {"x-session-id": "s", "x-vllm-priority": "3"}.items()
    )


def test_a_task_that_the_engine_lacks_is_not_retried(pair):
    assert pair.post("/generative_scoring", {}).status_code == 501
    assert len(seen(pair, "body", "/generative_scoring")) == 1


def test_a_request_that_kills_engines_is_given_up(pair):
    pair.set_fault("poison")
    assert pair.complete(prompt="poison").json()["error"]["code"] == "request_crashes_ranks"
    status = pair.get("/status").text
    assert "raised ValueError" in status and "poison" not in status
    assert pair.complete().ok


def test_the_document_lists_the_usual_fields_and_its_examples_are_served(pair):
    document = pair.get("/openapi.json").json()
    for path, first in (("/v1/chat/completions", "messages"), ("/v1/completions", "prompt")):
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        fields = document["components"]["schemas"][body["schema"]["$ref"].rpartition("/")[2]]["properties"]
        assert next(iter(fields)) == first and all("description" in field for field in fields.values())
        assert pair.post(path, body["example"]).status_code == 200
    assert f"curl {pair.url}/v1/chat/completions" in pair.get("/docs").text
