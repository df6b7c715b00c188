"""The queue in real API servers. tests/simulation/test_queue.py has its rules."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from tests.operating import ConfigFile, output_of

KEYS = {name: {"authorization": f"Bearer key-of-{name}-0123456789"} for name in ("agents", "evals")}
REQUEST = {"max_tokens": 200, "seed": 1}


@pytest.fixture(scope="module")
def shared(launch_shared, tmp_path_factory):
    """With one place."""
    folder = tmp_path_factory.mktemp("queue")
    (folder / "keys").write_text("".join(f"{name} key-of-{name}-0123456789\n" for name in KEYS))
    config = ConfigFile(
        folder, api_key_file=folder / "keys", key_weights={"agents": 3, "Evals": 2}, max_concurrency=8
    )
    deployment = launch_shared(
        "--config", config.path, "--dp", 1, "--max-num-seqs", 1, "--api-server-count", 2
    )
    deployment.headers, deployment.config = KEYS["evals"], config
    deployment.expected = deployment.stream(**REQUEST).whole()
    return deployment


@pytest.fixture
def served(shared):
    shared.set_fault("slow", 0.05)
    yield shared
    shared.clear_fault("slow")
    wait_for(lambda: shared.metric("sequences_open") == 0)


def queued(served, name):
    return served.get("/status").json()["queued"][name]


def test_a_weight_for_a_name_that_no_key_has_is_pointed_out(served):
    assert "no key is named 'Evals'" in served.output and "named 'agents'" not in served.output


def test_a_flood_neither_locks_out_nor_holds_up_another_key_and_its_paused_stream_is_whole(served):
    """It comes first: after several answers have ended, the rank gets a further request to have in hand."""
    paused = served.metric("requests_paused_total")
    endless = served.stream(max_tokens=8000).read_tokens(1)
    with ThreadPoolExecutor(5) as pool, endless.response:
        flood = [pool.submit(lambda: served.stream(**REQUEST).whole()) for _ in range(5)]
        wait_for(lambda: queued(served, "evals")["waiting"] == 5)
        assert served.metric("num_requests_waiting", rank="none") == 5
        assert "5 sequences wait" in output_of(served, "status")
        assert served.complete().status_code == 429
        short = served.post("/v1/completions", {"prompt": "Hi", "max_tokens": 2}, headers=KEYS["agents"])
        assert short.status_code == 200 and served.metric("requests_paused_total") == paused + 1
        endless.read_tokens(len(endless.token_ids) + 20).response.close()
        served.clear_fault("slow")
        assert [answer.result() for answer in flood] == [served.expected] * 5
    tokens = short.json()["usage"]["total_tokens"]
    assert (queued(served, "agents")["weight"], queued(served, "agents")["tokens_total"]) == (3, tokens)
    assert served.metric("key_tokens_total", key_name="agents") == tokens


def test_a_flex_request_makes_way_and_then_gives_the_same_answer(served):
    flex = served.stream(**REQUEST, service_tier="flex").read_tokens(2)
    assert served.complete(max_tokens=2).status_code == 200
    served.clear_fault("slow")
    assert flex.whole() == served.expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_waits_too_long_gets_429(served, stream):
    served.config.edit(queue_timeout=0.5)
    output_of(served, "reload")
    endless = served.stream(max_tokens=8000).read_tokens(1)
    refused = served.complete(stream=stream)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "--queue-timeout" in refused.json()["error"]["message"]
    endless.response.close()
    served.config.edit(queue_timeout=600)
    output_of(served, "reload")
