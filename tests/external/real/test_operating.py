"""An operator's commands on a real engine, which serves harness/agent_model."""

from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.deployment import wait_for
from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, VLLM_ARGUMENTS, VLLM_ENV
from tests.operating import ConfigFile, change_everything_under_load, keep_alive_load, output_of, pids

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(NAME == "fastdeploy", reason="FastDeploy cannot run the tiny model"),
]


@pytest.fixture
def start(launch, tmp_path):
    def start(*flags, env=None, **options):
        flags = [*flags, "--engine", NAME, "--engine-bin", engine_choice.program(), "--max-model-len", 128]
        model = AGENT_MODEL if NAME == "vllm" else write_gguf(AGENT_MODEL, tmp_path / "agent.gguf")
        flags += ["--served-model-name", "agent", *["--", *VLLM_ARGUMENTS] * (NAME == "vllm")]
        return engine_choice.start(launch, *flags, model=model, env=VLLM_ENV | (env or {}), **options)

    return start


def test_a_new_key_a_new_setting_an_upgrade_and_a_disabled_rank_fail_no_request(start, tmp_path):
    change_everything_under_load(start, tmp_path)


@pytest.mark.skipif(NAME != "vllm", reason="run `make test-vllm`")
def test_a_paused_engine_gets_no_request_and_is_not_replaced(start):
    deployment = start("--dp", 2, "--stall-timeout", 20, env={"VLLM_SERVER_DEV_MODE": "1"})
    engines = pids(deployment.ranks(), "engine_pid")
    with keep_alive_load(deployment, max_tokens=24, temperature=0):
        assert output_of(deployment, "call", 0, "POST", "/pause").startswith("rank 0: 200")
        assert '"is_paused":true' in output_of(deployment, "call", 0, "GET", "/is_paused")
        until = deployment.get("/status").json()["totals"]["clock"] + 25
        wait_for(lambda: deployment.get("/status").json()["totals"]["clock"] > until)
        assert [rank["paused"] for rank in deployment.ranks()] == [True, False]
        served = deployment.ranks()[0]["requests_total"]
        output_of(deployment, "call", 0, "POST", "/resume")
        wait_for(lambda: deployment.ranks()[0]["requests_total"] > served)
    assert pids(deployment.ranks(), "engine_pid") == engines
    families = text_string_to_metric_families(deployment.get("/metrics/engines").text)
    tokens = next(family for family in families if family.name == "vllm:generation_tokens")
    assert {sample.labels["rank"] for sample in tokens.samples if sample.value} == {"0", "1"}


@pytest.mark.skipif(NAME != "llama", reason="this is for llama-server")
def test_a_chat_model_on_the_built_in_engine_beside_an_embedding_model(launch, tmp_path):
    chat = {"model": AGENT_MODEL, "served_model_name": "chat"}
    embedder = {"model": write_gguf(AGENT_MODEL, tmp_path / "agent.gguf"), "served_model_name": "embed"}
    embedder |= {"engine": "llama", "engine_bin": engine_choice.program()}
    config = ConfigFile(tmp_path, models=[chat])
    deployment = launch("--config", config.path, model=None)
    assert deployment.post("/v1/embeddings", {"model": "chat", "input": "Hi"}).status_code == 400
    config.edit(models=[chat, embedder | {"engine_args": "--embeddings --pooling mean"}])
    output_of(deployment, "reload")

    for body in ({"model": "embed"}, {}):
        assert deployment.post("/v1/embeddings", {"input": "Hi", **body}).json()["data"][0]["embedding"]
    assert deployment.complete(model="chat").headers["x-dp-rank"] == "0"
    assert "--engine" in deployment.post("/v1/embeddings", {"model": "chat", "input": "Hi"}).text
    assert "does not offer" in deployment.post("/pooling", {"model": "chat", "input": "Hi"}).text
    assert '"ok"' in output_of(deployment, "call", "--all", "GET", "/health")
    page = deployment.get("/metrics/engines").text
    assert 'llamacpp:n_decode_total{model_name="embed",rank="1"}' in page and 'rank="0"' not in page


@pytest.mark.skipif(NAME != "llama", reason="this is for llama-server")
def test_a_planned_move_takes_the_slot_along(launch, tmp_path):
    flags = "--dp", 2, "--engine", NAME, "--engine-bin", engine_choice.program(), "--max-model-len", 1024
    deployment = launch(*flags, model=write_gguf(AGENT_MODEL, tmp_path / "agent.gguf"))
    body = {"prompt": list(range(40, 120)) * 5, "max_tokens": 600, "logit_bias": {"65": 100}}
    engines = [psutil.Process(rank["engine_pid"]) for rank in deployment.ranks()]
    for engine in engines:
        engine.suspend()
    with ThreadPoolExecutor() as pool:
        opening = pool.submit(deployment.stream, **body)
        source = wait_for(lambda: [rank["rank"] for rank in deployment.ranks() if rank["requests_total"]])[0]
        engines[1 - source].resume()
        disabling = pool.submit(output_of, deployment, "disable", source)
        # The engine gets so little time that the stream cannot end in place.
        while not deployment.metric("requests_moved_total") and not futures.wait([disabling], 0.2).done:
            engines[source].resume()
            futures.wait([disabling], 0.004)
            engines[source].suspend()
        engines[source].resume()
    stream = opening.result()
    assert stream.read().done and len(stream.text) == 600 and disabling.result()
    assert deployment.metric("requests_moved_total") == 1
    assert stream.events[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 400
    assert not [path for path in deployment.run_folder().glob("engine-*/*") if path.is_symlink()]
