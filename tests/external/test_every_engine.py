"""What holds for each kind of external engine, against the doubles."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from harness.deployment import wait_for
from tests.external.engines import (
    CHAT,
    GPUS,
    KNOWN_KEY,
    attach_to,
    engine_pid,
    held_stream,
    keep_sending_until,
    lose_engine,
    ranks_of_a_conversation,
    seen,
)


@pytest.fixture(scope="module")
def deployments(launch_shared, vllm, fastdeploy):
    common = "--dp", 2, "--stall-timeout", 5
    template = f"{vllm[3]} serve {{name}} --port {{port}} --enable-lora"
    command = "--engine", "command", "--engine-command", template, "--served-model-name", "toy"
    relaying = "--no-translate-apis", "--api-server-count", 2
    options = {"env": GPUS | KNOWN_KEY, "wait": False}
    return {
        "vllm": launch_shared(*vllm, *common, *relaying, "--", "--enable-lora", **options),
        "fastdeploy": launch_shared(*fastdeploy, *common, **options),
        "command": launch_shared(*command, *common, faults={"owner": "somebody"}, **options),
    }


@pytest.fixture(params=["vllm", "fastdeploy", "command"])
def kind(request):
    return request.param


@pytest.fixture
def pair(deployments, kind):
    deployments[kind].wait_ready().wait_healed()
    return deployments[kind]


def test_a_body_reaches_the_engine_byte_for_byte(pair):
    image = '{"type":"image_url", "image_url":{"url":"data:image/png;base64,AAAA"}}'
    more = '"tools":[{"type":"function"}], "response_format":{"type":"json_object"},"seed":  1'
    raw = f'{{"messages":[{{"role":"user","content":[{image}]}}], "x":{{"a":1.50}},{more},"max_tokens":2}}'
    assert pair.request("POST", CHAT, data=raw, headers={"x-request-id": "mine"}).ok
    assert (seen(pair, "body")[-1]["raw"], seen(pair, "body")[-1]["id"]) == (raw, "mine")


def test_pooling_and_tokenizing_are_forwarded(pair, kind):
    for path in (
        () if kind == "fastdeploy" else ("/v1/embeddings", "/rerank", "/v1/score", "/classify", "/pooling")
    ):
        answer = pair.post(path, {"model": "toy", "input": "a"}).json()
        assert (answer["route"], answer["data"][0]["embedding"]) == (path, [0.1, 0.25])
    expected = {"detail": "Not Found"} if kind == "fastdeploy" else {"tokens": [97]}
    assert pair.post("/tokenize", {"prompt": "a"}).json() == expected


def test_a_conversation_stays_with_the_rank_that_has_its_prefix(pair):
    assert [len(ranks_of_a_conversation(pair, topic)) for topic in ("botany", "chess", "drama")] == [1, 1, 1]


@pytest.mark.parametrize("kind", ["fastdeploy", "command"])  # test_attach_and_command.py has vLLM
@pytest.mark.slow
def test_the_same_servers_can_be_attached(pair, launch):
    assert attach_to(launch, pair).stream(max_tokens=9).whole() == pair.stream(max_tokens=9).whole()


@pytest.mark.slow
def test_a_frozen_engine_with_green_health_is_replaced_and_a_busy_one_is_not(pair):
    unbroken = pair.stream(max_tokens=40).whole()
    frozen = held_stream(pair, 10, max_tokens=40)
    busy = held_stream(pair, 10, max_tokens=40)
    before = pair.ranks()
    pair.set_fault(f"freeze.{before[frozen.rank]['engine_pid']}")
    after = pair.wait_healed(sum(rank["restarts"] for rank in before) + 1)
    pair.clear_fault("hold")
    assert busy.whole() == frozen.whole() == unbroken
    assert "no progress" in after[frozen.rank]["last_error"]
    assert after[busy.rank]["engine_pid"] == before[busy.rank]["engine_pid"]


@pytest.mark.parametrize("kind", ["fastdeploy", "command"])
def test_a_seeded_stream_is_replayed(pair):
    replays = pair.metric("moves_total", strategy="replay", outcome="succeeded")
    unbroken, stream = (
        pair.stream(max_tokens=40, seed=1).whole(),
        held_stream(pair, 10, max_tokens=40, seed=1),
    )
    healed = lose_engine(pair, stream.rank)
    assert stream.whole() == unbroken and stream.response.headers["x-dp-failover"] == "replay"
    assert pair.metric("moves_total", strategy="replay", outcome="succeeded") == replays + 1
    healed()


@pytest.mark.parametrize("kind", ["fastdeploy"])
def test_a_stream_whose_ids_have_a_gap_is_not_continued_from_them(pair):
    pair.set_fault("withhold")
    unbroken = pair.stream(max_tokens=40, temperature=0).whole()
    stream = held_stream(pair, 10, max_tokens=40, temperature=0)
    healed = lose_engine(pair, stream.rank)
    assert stream.whole() == unbroken and stream.response.headers["x-dp-failover"] == "replay"
    assert not any(event["usage"] for event in stream.events[:-1])
    pair.clear_fault("withhold")
    healed()


def test_tokens_are_counted_without_include_usage(pair):
    before = [pair.metric(f"{name}_tokens_total") for name in ("prompt", "generation", "key")]
    stream = pair.stream(max_tokens=30, stream_options=None, return_token_ids=False).read()
    assert stream.done and not any(event.get("usage") for event in stream.events)
    after = [pair.metric(f"{name}_tokens_total") for name in ("prompt", "generation", "key")]
    assert after == [before[0] + len("Once"), before[1] + 30, before[2] + len("Once") + 30]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vllm"])
def test_a_freeze_is_found_although_clients_give_up_and_tokenizing_still_works(pair):
    restarts, stream = pair.total("restarts"), held_stream(pair, 10, max_tokens=40)
    pair.set_fault(f"freeze.{pair.ranks()[stream.rank]['engine_pid']}")
    stream.read(lambda stream: stream.comments).response.close()
    pair.clear_fault("hold")
    wait_for(lambda: pair.post("/tokenize", {"prompt": "a"}).ok and pair.total("restarts") > restarts, 30)


@pytest.mark.parametrize("kind", ["vllm"])
def test_a_relayed_stored_response_is_found_on_whichever_rank_has_it(pair):
    for _ in range(2):
        stored = pair.post("/v1/responses", {"input": "a"})
        path, rank = f"/v1/responses/{stored.json()['id']}", stored.headers["x-dp-rank"]
        follow_up = {"input": "b", "previous_response_id": stored.json()["id"]}
        for answer in (
            pair.get(path),
            pair.post(f"{path}/cancel", {}),
            pair.post("/v1/responses", follow_up),
        ):
            assert (answer.status_code, answer.headers["x-dp-rank"]) == (200, rank)
    assert pair.get("/v1/responses/resp_unknown").status_code == 404


@pytest.mark.slow
def test_a_frozen_engine_that_keeps_accepting_requests_is_replaced(pair, kind):
    """vLLM opens each response and queues those for the background. The others count each prompt's tokens."""

    def send():
        if kind != "vllm":
            return pair.stream(prompt=uuid.uuid4().hex, max_tokens=1).whole()
        body = {"input": uuid.uuid4().hex, "max_output_tokens": 1}
        queued = [pair.post("/v1/responses", body | {"background": True}).ok for _ in range(2)]
        return (
            all(queued) and "response.completed" in pair.post("/v1/responses", body | {"stream": True}).text
        )

    restarts, pids = pair.total("restarts"), [engine_pid(pair, rank) for rank in (0, 1)]
    for pid in pids:  # with a working rank, the traffic would go there
        pair.set_fault(f"freeze.{pid}")
    try:
        assert all(keep_sending_until(lambda: pair.total("restarts") >= restarts + 2, send))
    finally:
        for pid in pids:
            pair.clear_fault(f"freeze.{pid}")
    assert all("no progress" in rank["last_error"] for rank in pair.ranks())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["vllm"])
def test_an_engine_that_compiles_a_kernel_is_not_taken_for_frozen(pair, tmp_path):
    (compiler := tmp_path / "cc1plus").symlink_to(shutil.which("sh"))
    before = pair.ranks()
    warmed = {e["pid"] for e in seen(pair, "body") if e["body"].get("logprobs") == 0}
    assert warmed >= {rank["engine_pid"] for rank in before}  # a real one has then compiled this kernel
    pair.set_fault("compiler", compiler)
    with ThreadPoolExecutor() as pool:
        try:
            answer = pool.submit(pair.complete, logprobs=1, max_tokens=1)
            (pid,) = wait_for(lambda: [e["pid"] for e in seen(pair, "body") if e["body"].get("logprobs")])
            # The other engine freezes later, so its replacement shows that the timeout has passed.
            (other,) = (rank for rank in before if rank["engine_pid"] != pid)
            pair.set_fault(f"freeze.{other['engine_pid']}")
            wait_for(lambda: pair.total("running") == 1)
            clock = pool.submit(pair.complete, max_tokens=1)
            wait_for(lambda: pair.ranks()[other["rank"]]["restarts"] > other["restarts"])
        finally:
            pair.clear_fault("compiler")
        assert answer.result().ok and clock.result().ok
    assert engine_pid(pair, 1 - other["rank"]) == pid


@pytest.mark.parametrize("kind", ["fastdeploy"])
def test_health_is_checked_while_the_counters_rise(pair):
    restarts, stream = pair.total("restarts"), held_stream(pair, 10, max_tokens=40)
    pair.set_fault(f"health.{engine_pid(pair, stream.rank)}", 500)
    assert "/health with 500" in pair.wait_healed(restarts + 1)[stream.rank]["last_error"]
    pair.clear_fault("hold")
    assert stream.whole()


@pytest.mark.parametrize("kind", ["fastdeploy"])
@pytest.mark.slow
def test_the_404_of_a_long_step_is_judged_by_progress(pair):
    stream = held_stream(pair, 10, max_tokens=40)
    busy, idle = (engine_pid(pair, rank) for rank in (stream.rank, 1 - stream.rank))
    restarts = pair.total("restarts")
    for pid in (busy, idle):
        pair.set_fault(f"health.{pid}", 404)
    wait_for(lambda: pair.total("restarts") > restarts)  # the idle one, which shows no work
    pair.clear_fault(f"health.{busy}")
    pair.clear_fault("hold")
    assert stream.whole() and engine_pid(pair, stream.rank) == busy
    assert "no progress" in pair.ranks()[1 - stream.rank]["last_error"]


@pytest.mark.parametrize("kind", ["vllm"])
@pytest.mark.slow
def test_a_slow_adapter_holds_up_only_its_own_requests(pair, tmp_path):
    def loads(name):
        return [e for e in seen(pair, "body", "/v1/load_lora_adapter") if e["body"]["lora_name"] == name]

    for name in ("large", "small"):
        assert pair.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(tmp_path)}).ok
    wait_for(lambda: len(loads("large")) == 2)
    pair.set_fault("slow_large")
    restarts = pair.total("restarts")
    for rank in (0, 1):
        lose_engine(pair, rank)
    pair.wait_healed(restarts + 2)
    with ThreadPoolExecutor() as pool:
        try:
            waiting = pool.submit(pair.complete, model="large")
            wait_for(lambda: len(loads("large")) == 4)
            assert pair.post("/v1/completions", {"model": "small", "prompt": "a"}, timeout=30).ok
            assert not waiting.done()
        finally:
            pair.clear_fault("slow_large")
        assert waiting.result().json()["model"] == "large"
    assert len(loads("large")) == 4
    for name in ("large", "small"):
        assert pair.post("/v1/unload_lora_adapter", {"lora_name": name}).ok


@pytest.mark.parametrize("kind", ["vllm", "command"])
@pytest.mark.slow
def test_an_adapter_is_loaded_on_every_rank_and_again_after_a_restart(pair, tmp_path):
    def load(path):
        return pair.post("/v1/load_lora_adapter", {"lora_name": "poet", "lora_path": str(path)})

    def ranks_answering():
        answers = [pair.complete(model="poet") for _ in range(8)]
        assert {answer.json()["model"] for answer in answers} == {"poet"}
        return {answer.headers["x-dp-rank"] for answer in answers}

    assert "No adapter found" in load(tmp_path / "absent").text
    assert pair.complete(model="poet").status_code == 404
    assert load(tmp_path).text == "Success" and load(tmp_path).status_code == 400
    assert ranks_answering() == {"0", "1"}
    lose_engine(pair, 0)()
    assert ranks_answering() == {"0", "1"}
    assert [card["id"] for card in pair.get("/v1/models").json()["data"]] == ["toy", "poet"]

    assert pair.post("/v1/unload_lora_adapter", {"lora_name": "poet"}).ok
    pids = {rank["engine_pid"] for rank in pair.ranks()}
    unloads = partial(seen, pair, "body", "/v1/unload_lora_adapter")
    wait_for(lambda: {entry["pid"] for entry in unloads() if entry["body"]["lora_name"] == "poet"} == pids)
    assert pair.complete(model="poet").status_code == 404
