"""Prefill and decode ranks, a frozen core, LoRA, an expert-parallel group and pooling, on real vLLM."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests

from fastdeploy_dp.checkpoint.tensor_file import write_tensors
from harness.deployment import Stream
from harness.tiny_models import AGENT_MODEL
from tests.external.engines import KNOWN_KEY, engine_pid, engine_url, keep_sending_until
from tests.external.real import engine_choice
from tests.external.real.agent import check_valid, tell
from tests.external.real.engine_choice import NAME, START, VLLM_ARGUMENTS, VLLM_ENV
from tests.external.real.gated import VLLM_PARSERS, answer_of, cue, gate_program, kill_when_held, open_stream

pytestmark = [pytest.mark.timeout(1800), pytest.mark.skipif(NAME != "vllm", reason="run `make test-vllm`")]
SUPPORT = Path(__file__).with_name("vllm_on_cpu")


def start(launch, tmp_path, flags, arguments=(), model=AGENT_MODEL, env=()):
    flags = ["--engine", "vllm", "--engine-bin", gate_program(tmp_path), *flags]
    flags += ["--served-model-name", "agent", "--max-model-len", 512, "--", *VLLM_ARGUMENTS, *arguments]
    return engine_choice.start(launch, *flags, model=model, env=VLLM_ENV | dict(env))


def fetched_prompt_tokens(deployment, rank):
    with requests.Session() as session:
        session.trust_env = False
        lines = session.get(engine_url(deployment, rank) + "/metrics", timeout=60).text.splitlines()
    hits = (line for line in lines if line.startswith("vllm:external_prefix_cache_hits_total"))
    return sum(float(line.split()[-1]) for line in hits)


def test_a_decode_rank_fetches_the_prompt_over_nixl_and_its_stream_survives_it(launch, tmp_path):
    flags = "--prefill", 1, "--decode", 1, "--min-prefill-tokens", 1
    deployment = start(launch, tmp_path, flags, VLLM_PARSERS)
    body = tell()  # made longer, since we count a prompt's tokens in blocks of 64 bytes
    body["messages"].insert(0, {"role": "system", "content": "You are a helpful agent."})
    unbroken = answer_of(open_stream(deployment, body))
    check_valid("reasoning", unbroken[0])
    assert deployment.metric("requests_handed_over_total") == 1 and fetched_prompt_tokens(deployment, 1) > 0

    stream = open_stream(deployment, body, request_id := cue("hold", 12))
    kill_when_held(deployment, request_id, stream.rank)
    assert answer_of(stream) == unbroken
    deployment.wait_healed(1, START)
    assert answer_of(open_stream(deployment, body)) == unbroken and fetched_prompt_tokens(deployment, 1) > 0


def test_a_frozen_core_is_replaced_while_relayed_responses_keep_arriving(launch):
    flags = "--engine", "vllm", "--engine-bin", engine_choice.program(), "--dp", 1, "--stall-timeout", 15
    flags += "--served-model-name", "agent", "--max-model-len", 512, "--no-translate-apis"
    flags += "--", *VLLM_ARGUMENTS
    deployment = engine_choice.start(launch, *flags, model=AGENT_MODEL, env=VLLM_ENV | KNOWN_KEY)
    body = {"model": "agent", "input": "Hello", "max_output_tokens": 4, "stream": True}

    def send():
        return deployment.post("/v1/responses", body, timeout=START).text

    assert "response.completed" in send()
    for process in psutil.Process(engine_pid(deployment, 0)).children(recursive=True):
        process.suspend()
    # Its HTTP process still passes the health check, and opens each response.
    headers = {"authorization": f"Bearer {KNOWN_KEY['FD_DP_ENGINE_API_KEY']}"}
    url = engine_url(deployment, 0)
    assert deployment.get("/health", url=url).ok
    direct = Stream(deployment.post("/v1/responses", body, url=url, headers=headers, stream=True))
    assert direct.read(lambda stream: stream.events).events[0]["type"] == "response.created"
    direct.response.close()

    answers = keep_sending_until(lambda: deployment.ranks()[0]["last_error"], send, interval=1)
    assert "no progress" in deployment.wait_healed(1, START)[0]["last_error"]
    assert len(answers) > 5
    assert all(
        text.count("event: response.created") == 1 and "response.completed" in text for text in answers
    )


def write_adapter(folder):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    rng, name = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    layout = {
        name.format("A"): (np.dtype("float32"), (8, 64)),
        name.format("B"): (np.dtype("float32"), (64, 8)),
    }
    with (folder / "adapter_model.safetensors").open("wb") as file:
        write_tensors(file, layout, [rng.standard_normal(shape, dtype) for dtype, shape in layout.values()])
    return folder


def test_an_adapter_is_loaded_everywhere_survives_a_kill_and_is_unloaded(launch, tmp_path):
    """On a CPU, vLLM gives the adapter's output to a request batched with one, so these run one at a time."""
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    deployment = start(launch, tmp_path, ["--dp", 2], ["--enable-lora"], env=env)
    adapter = {"lora_name": "poet", "lora_path": str(write_adapter(tmp_path / "poet"))}
    assert deployment.post("/v1/load_lora_adapter", adapter).ok
    body = {"prompt": "Paris is a", "temperature": 0, "max_tokens": 24, "ignore_eos": True, "model": "poet"}
    unbroken = answer_of(open_stream(deployment, body))
    assert unbroken != answer_of(open_stream(deployment, body | {"model": "agent"}))

    stream = open_stream(deployment, body, request_id := cue("hold", -3))
    kill_when_held(deployment, request_id, stream.rank)
    assert answer_of(stream) == unbroken
    deployment.wait_healed(1, START)
    answers = {(stream := open_stream(deployment, body)).rank: answer_of(stream) for _ in range(6)}
    assert answers == {0: unbroken, 1: unbroken}

    assert deployment.post("/v1/unload_lora_adapter", {"lora_name": "poet"}).ok
    assert deployment.complete(model="poet").status_code == 404


def test_an_expert_parallel_group_matches_transformers_and_restarts_as_one(launch, tmp_path):
    prompt, python = [5, 80, 300, 41], Path(engine_choice.program()).with_name("python")
    command = [python, SUPPORT / "write_moe.py", AGENT_MODEL, tmp_path / "moe", json.dumps(prompt), "12"]
    expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    (record := tmp_path / "plugin/cpu_experts-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_experts\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_experts = cpu_experts:register\n")
    shutil.copy(SUPPORT / "cpu_experts.py", record.parent)
    flags = "--dp", 2, "--enable-expert-parallel"
    deployment = start(
        launch, tmp_path, flags, model=tmp_path / "moe", env={"PYTHONPATH": str(record.parent)}
    )

    body = {
        "prompt": prompt,
        "temperature": 0,
        "max_tokens": 12,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    assert [open_stream(deployment, body).read().token_ids for _ in range(2)] == [expected] * 2
    stream = open_stream(deployment, body, request_id := cue("hold", -3))
    kill_when_held(deployment, request_id, 1 - stream.rank)
    assert stream.read().token_ids == expected and stream.done
    assert [rank["restarts"] for rank in deployment.wait_healed(2, START)] == [1, 1]


def test_a_reward_model_that_only_pools_is_served(launch, tmp_path):
    as_reward_model = json.dumps({"architectures": ["Qwen2ForRewardModel"], "num_labels": 1})
    arguments = ["--runner", "pooling", "--load-format", "dummy", "--hf-overrides", as_reward_model]
    deployment = start(launch, tmp_path, ["--dp", 1], arguments)
    assert deployment.get("/status").json()["tasks"] == ["pool"]
    answer = deployment.post("/pooling", {"input": "Hello there"}).json()
    assert len(answer["data"][0]["data"]) == answer["usage"]["prompt_tokens"]
