"""The platforms in front of an external engine, which is vLLM's double here."""

import json
import os
import subprocess
import sys

import pytest

from harness.deployment import ROOT
from tests.external.doubles import fastdeploy_python, vllm_program
from tests.external.engines import seen
from tests.platforms.guards import guarded
from tests.platforms.job_queue import JobQueue

ADAPTER = "X-Amzn-SageMaker-Adapter-Identifier"

pytestmark = pytest.mark.slow  # in a network namespace


@pytest.fixture(scope="module", autouse=True)
def surroundings():
    with guarded():
        yield


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    return vllm_program(tmp_path_factory.mktemp("vllm"))


@pytest.fixture
def sagemaker(launch, vllm, tiny_model):
    def start(**env):
        env = {"SAGEMAKER_MODEL_PATH": str(tiny_model), "SM_VLLM_SERVED_MODEL_NAME": "toy", **env}
        flags = "--engine", "vllm", "--engine-bin", vllm, "--host", "127.0.0.1"
        return launch(*flags, subcommand=["sagemaker"], env=env)

    return start


def cli(*arguments, **env):
    command = [sys.executable, "-m", "fastdeploy_dp.cli", *arguments]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True)


def first_command(*arguments, **env):
    needed = {"MODEL_NAME": "a/b", "VLLM_API_KEY": "key"}
    result = cli("container", *arguments, "--dp", "1", "--dry-run", "--json", **needed | env)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["ranks"][0].get("command")


def test_the_image_uses_its_vllm_with_a_containers_variables_as_flags(vllm):
    path = os.path.dirname(vllm)
    command = first_command(
        PATH=path,
        MODEL_NAME="org/name",
        TENSOR_PARALLEL_SIZE="2",
        QUANTIZATION="awq",
        MAX_NUM_SEQS="8\r",
        DTYPE="",
        GPU_MEMORY_UTILIZATION="0.9",
        LOGITS_PROCESSORS="a:B, c:D",
        TRUST_REMOTE_CODE="True",
        ENABLE_PREFIX_CACHING="0",
        VLLM_API_KEY="sesame",
        EXTRA_VLLM_ARGS="""--limit-mm-per-prompt '{"image": 2}' --chat-template "/my files/$x" """,
    )
    words = "\t".join(command) + "\t"
    for part in (
        "vllm serve org/name",
        "--tensor-parallel-size 2",
        "--quantization awq",
        "--max-num-seqs 8",
        "--gpu-memory-utilization 0.9",
        "--logits-processors a:B c:D",
        "--trust-remote-code",
        "--no-enable-prefix-caching",
    ):
        assert part.replace(" ", "\t") + "\t" in words
    assert command[-4:] == ["--limit-mm-per-prompt", '{"image": 2}', "--chat-template", "/my files/$x"]
    assert "--dtype" not in command and "sesame" not in words
    assert first_command("--engine", "paddle", PATH=path) is None


def test_the_image_uses_its_fastdeploy_or_else_the_built_in_engine(tmp_path):
    path = f"{tmp_path}:{os.defpath}"
    assert first_command(PATH=path) is None
    (tmp_path / "python3").symlink_to(fastdeploy_python(tmp_path))
    assert "fastdeploy.entrypoints.openai.api_server" in first_command(PATH=path)


def test_extra_arguments_with_an_open_quote_are_refused():
    result = cli("serve", "--from-env", "--dry-run", EXTRA_VLLM_ARGS="--hf-token 'secret")
    assert result.returncode == 2
    assert (
        "EXTRA_VLLM_ARGS" in result.stderr and "quotation" in result.stderr and "secret" not in result.stderr
    )


def test_sagemaker_picks_the_pooling_task_and_keeps_the_script_from_the_engine(sagemaker):
    env = {"SAGEMAKER_SAFE_PORT_RANGE": "9000-9002", "CUSTOM_PRE_PROCESS": "model.py:f", "FD_DP_DP": "1"}
    endpoint = sagemaker(SM_VLLM_RUNNER="pooling", **env)
    for body, route in (
        ({"input": "a", "dimensions": None}, "/v1/embeddings"),
        ({"query": "a", "documents": ["b"]}, "/v1/rerank"),
        ({"text_1": "a", "text_2": "b"}, "/v1/score"),
    ):
        assert endpoint.post("/invocations", body).json()["route"] == route
        assert seen(endpoint, "body")[-1]["body"].items() >= body.items()
    refusal = endpoint.post("/invocations", {"prompt": "a"})
    assert refusal.status_code == 400 and "accepts embedding (input or messages), classify" in refusal.text

    (start,) = seen(endpoint, "argv")
    assert 9000 <= int(start["argv"][start["argv"].index("--port") + 1]) <= 9002
    assert (start["env"]["CUSTOM_SCRIPT_FILENAME"], start["env"]["CUSTOM_PRE_PROCESS"]) == (os.devnull, "")


def test_sagemaker_serves_a_model_that_only_pools(sagemaker):
    endpoint = sagemaker(SM_VLLM_RUNNER="pooling", TEST_REWARD_MODEL="1", FD_DP_DP="1")
    assert endpoint.get("/status").json()["tasks"] == ["pool"]
    for body in ({"input": "a", "model": "other"}, {"messages": [{"role": "user", "content": "a"}]}):
        assert endpoint.post("/invocations", body).json()["route"] == "/pooling"
    assert "accepts pooling (input or messages)" in endpoint.post("/invocations", {"prompt": "a"}).text


def test_sagemaker_loads_adapters_on_every_rank_and_the_header_picks_one(sagemaker, tmp_path):
    env = {"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true", "FD_DP_DP": "2", "FD_DP_API_KEY": "sesame"}
    endpoint = sagemaker(SM_VLLM_ENABLE_LORA="", **env)
    body = {"prompt": "Once", "model": "toy", "max_tokens": 4}

    alias = {"X-Amzn-SageMaker-Adapter-Alias": "Poet"}
    loaded = endpoint.post("/adapters", {"name": "poet", "src": str(tmp_path)}, headers=alias)
    assert (loaded.status_code, loaded.text) == (200, "Adapter Poet registered")
    assert endpoint.request("POST", "/adapters", params={"name": "other", "src": str(tmp_path)}).ok
    assert endpoint.post("/adapters", {"name": "lost", "src": "/no/such/adapter"}).status_code == 404
    for bad in (b'{"name": "poet"}', b"[]", b"\xff"):
        assert endpoint.request("POST", "/adapters", data=bad).status_code == 400

    ranks = []
    for _ in range(2):
        opened = endpoint.post("/invocations", {"requestType": "NEW_SESSION"})
        session = opened.headers["X-Amzn-SageMaker-New-Session-Id"].partition(";")[0]
        headers = {ADAPTER: "poet", "X-Amzn-SageMaker-Session-Id": session}
        replies = [endpoint.post("/invocations", body, headers=headers) for _ in range(3)]
        assert {reply.json()["model"] for reply in replies} == {"poet"}
        ranks += {reply.headers["x-dp-rank"] for reply in replies}
    assert sorted(ranks) == ["0", "1"]
    assert len(endpoint.stream("/invocations", **body).whole()[0]) == 4
    for named, answering in [("toy", "toy"), ("poet", "poet"), ("gpt-4o", "toy")]:
        assert endpoint.post("/invocations", body | {"model": named}).json()["model"] == answering

    assert endpoint.request("DELETE", "/adapters/poet").text == "Adapter poet unregistered"
    assert endpoint.request("DELETE", "/adapters/poet").status_code == 404
    assert endpoint.post("/invocations", body, headers={ADAPTER: "poet"}).status_code == 404


def test_runpod_answers_through_a_server_that_already_runs_and_leaves_it(vllm, tmp_path):
    command = [vllm, "serve", "toy", "--port", "8000"]
    env = {**os.environ, "VLLM_API_KEY": "sesame", "TEST_FAULTS": str(tmp_path)}
    job = {"input": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12, "stream": True}}
    with JobQueue() as queue, subprocess.Popen(command, env=env) as server:
        try:
            flags = "--from-env", "--attach", "127.0.0.1:8000", "--test_input", json.dumps(job)
            result = cli("runpod", *flags, VLLM_API_KEY="sesame", **queue.env)
            assert result.returncode == 0, result.stderr
            assert server.poll() is None
        finally:
            server.kill()
    chunks = [json.loads(line) for line in result.stdout.splitlines()]
    assert {chunk["model"] for chunk in chunks} == {"toy"}
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
