"""`call`, the engines' own metrics, and their stored responses under named keys."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from tests.external.engines import held_stream, seen
from tests.operating import bearer, is_refused, output_of, pids

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(launch_shared, vllm, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text("alice key-a\nbob key-b\n")
    flags = (
        "--dp",
        2,
        "--stall-timeout",
        3,
        "--api-key-file",
        keys,
        "--api-server-count",
        2,
        "--no-translate-apis",
    )
    deployment = launch_shared(*vllm, *flags, env={"VLLM_SERVER_DEV_MODE": "1"})
    deployment.headers = bearer("key-a")
    return deployment


def paused(deployment):
    return [rank["paused"] for rank in deployment.ranks()]


def test_a_call_prints_each_answer_and_is_not_open_to_clients(pair, tmp_path):
    (tmp_path / "body").write_text('{"prompt": "Hi"}', encoding="utf-8-sig")
    lines = output_of(pair, "call", "--all", "post", "/tokenize", f"@{tmp_path}/body").splitlines()
    assert [line.partition(" {")[0] for line in lines] == [
        "rank 0: 200",
        "rank 1: 200",
    ] and "tokens" in lines[0]
    missing = pair.command("call", 1, "POST", "/pause")
    assert missing.returncode == 1 and missing.stdout.startswith("rank 1: 404")
    wait_for(lambda: paused(pair) == [False, False])
    assert "there is no rank 2" in is_refused(pair, "call", 2, "GET", "/health")
    assert pair.post("/sleep", {}).status_code == 404


def test_a_sleeping_engine_hands_over_its_streams_gets_no_more_and_is_not_replaced(pair):
    engines, unbroken = pids(pair.ranks(), "engine_pid"), pair.stream(max_tokens=20, temperature=0).whole()
    stream = held_stream(pair, 5, max_tokens=20, temperature=0)
    output_of(pair, "call", stream.rank, "POST", "/sleep?level=1")
    pair.clear_fault("hold")
    assert stream.whole() == unbroken and seen(pair, "left")

    pair.set_fault(f"health.{engines[stream.rank]}", 503)
    until, posts = pair.get("/status").json()["totals"]["clock"] + 4, len(seen(pair, "body"))
    ranks = []
    wait_for(
        lambda: (
            ranks.append(pair.stream().read().rank) or pair.get("/status").json()["totals"]["clock"] > until
        )
    )
    assert set(ranks) == {1 - stream.rank} and len(seen(pair, "body")) == posts + len(ranks)
    pair.clear_fault(f"health.{engines[stream.rank]}")

    output_of(pair, "call", 1 - stream.rank, "POST", "/sleep")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pair.complete)
        output_of(pair, "call", "--all", "POST", "/wake_up?tags=weights")
        assert paused(pair) == [True, True] and not waiting.done()
        output_of(pair, "call", 1, "POST", "/wake_up?tags=kv_cache")
        assert waiting.result().headers["x-dp-rank"] == "1"
    output_of(pair, "call", 0, "POST", "/wake_up")
    assert pids(pair.wait_healed(), "engine_pid") == engines


def test_the_engines_metrics_come_through_our_port_by_rank(pair):
    pair.set_fault(f"no_metrics.{pair.ranks()[1]['engine_pid']}", 1)
    page = pair.get("/metrics/engines").text
    assert 'vllm:generation_tokens_total{engine="0",model_name="toy",rank="0"}' in page
    assert 'fastdeploy_dp:engine_metrics_up{model_name="toy",rank="1"} 0.0' in page
    assert pair.get("/metrics/engines", headers={}).status_code == 401


def test_a_response_that_the_engine_stores_is_only_for_keys_of_its_name(pair):
    made = pair.post("/v1/responses", {"input": "Hi"}).json()["id"]
    for key, status in (("key-b", 404), ("key-a", 200)):
        for _ in range(3):
            assert pair.get(f"/v1/responses/{made}", headers=bearer(key)).status_code == status
        follow_up = {"input": "Hi", "previous_response_id": made}
        assert pair.post("/v1/responses", follow_up, headers=bearer(key)).status_code == status
