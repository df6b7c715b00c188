"""The queue in front of real vLLM, whose room we are not told."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.deployment import wait_for
from harness.tiny_models import AGENT_MODEL
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, START, VLLM_ARGUMENTS, VLLM_ENV

pytestmark = [pytest.mark.timeout(1800), pytest.mark.skipif(NAME != "vllm", reason="run `make test-vllm`")]
REQUEST = {"max_tokens": 100, "temperature": 0}


def start(launch, *flags, engine_args):
    flags += ("--dp", 1, "--engine", "vllm", "--engine-bin", engine_choice.program(), "--max-model-len", 128)
    return engine_choice.start(
        launch, *flags, "--", *VLLM_ARGUMENTS, *engine_args, model=AGENT_MODEL, env=VLLM_ENV
    )


def test_an_engine_loads_on_demand_and_its_503_only_makes_requests_wait(launch):
    flags = "--min-dp", 0, "--idle-timeout", 5, "--failover-timeout", START
    deployment = start(launch, *flags, engine_args=["--max-num-queued-reqs", 2])
    assert deployment.ranks()[0]["state"] == "idle" and deployment.get("/health").ok
    expected = deployment.post(
        "/v1/completions", {"prompt": "Once", "ignore_eos": True, **REQUEST}, timeout=START
    )
    with ThreadPoolExecutor(12) as pool:
        streams = [pool.submit(lambda: deployment.stream(**REQUEST).whole()[1]) for _ in range(6)]
        whole = [
            pool.submit(lambda: deployment.complete(**REQUEST).json()["choices"][0]["text"]) for _ in range(6)
        ]
        assert {each.result() for each in streams + whole} == {expected.json()["choices"][0]["text"]}
    assert "503 Service Unavailable" in (deployment.log_dir / "rank-0.log").read_text()
    (rank,) = deployment.ranks()
    assert (rank["health"], rank["restarts"]) == ("ok", 0)
    wait_for(lambda: deployment.ranks()[0]["state"] == "idle")
    assert not any(
        "vllm" in process.cmdline()[1:2] or "VLLM" in process.name() for process in deployment.processes()
    )


def test_a_flood_that_overfills_the_kv_cache_waits_in_our_queue_where_another_key_passes_it(launch, tmp_path):
    (keys := tmp_path / "keys").write_text("a key-of-a-0123456789\nb key-of-b-0123456789\n")
    small_cache = ["--block-size", 32, "--num-gpu-blocks-override", 9]
    deployment = start(launch, "--api-key-file", keys, engine_args=small_cache)
    deployment.headers = {"authorization": "Bearer key-of-a-0123456789"}
    expected = deployment.stream(**REQUEST).whole()

    def waiting():
        return deployment.get("/status").json()["queued"]["a"]["waiting"]

    with ThreadPoolExecutor(80) as pool:
        flood = [pool.submit(lambda: deployment.stream(**REQUEST).whole()) for _ in range(80)]
        wait_for(lambda: waiting() > 30)
        other = {"authorization": "Bearer key-of-b-0123456789"}
        assert deployment.post("/v1/completions", {"prompt": "Hi", "max_tokens": 2}, headers=other).ok
        assert waiting() > 10
        assert [each.result() for each in flood] == [expected] * 80
