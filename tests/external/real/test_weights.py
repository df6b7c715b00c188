"""New weights on a real engine: vLLM loads them in place, and llama-server restarts."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.deployment import wait_for
from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL, edit_tensors
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, START, VLLM_ENV
from tests.operating import output_of, pids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * START)]
CHAT = {"messages": [{"role": "user", "content": "Tell me about Oslo."}], "temperature": 0, "max_tokens": 40}
SAMPLING = {"temperature": 0, "max_tokens": 24, "logit_bias": {"32": 100}, "logprobs": 1}


def model(folder, scale):
    def sharpen(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * scale

    edited = edit_tensors(shutil.copytree(AGENT_MODEL, folder), sharpen)
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return write_gguf(edited, folder / "model.gguf") if NAME == "llama" else edited


@pytest.fixture(scope="module")
def deployment(launch_shared, tmp_path_factory):
    flags = ["--engine", NAME, "--engine-bin", engine_choice.program(), "--dp", 2, "--admin-port", 0]
    flags += ["--max-model-len", 512, *["--", "--enforce-eager", "--dtype", "float32"] * (NAME == "vllm")]
    first = model(tmp_path_factory.mktemp("weights") / "first", 1)
    return engine_choice.start(
        launch_shared, *flags, model=first, env=VLLM_ENV | {"FD_DP_ENGINE_API_KEY": "known"}
    )


def form(value):
    """Its fields and its texts, without what differs from one answer to the next."""
    if isinstance(value, dict):
        return {
            name: form(each) for name, each in value.items() if name not in ("id", "timings", "cached_tokens")
        }
    return (
        [form(each) for each in value]
        if isinstance(value, list)
        else value
        if isinstance(value, str)
        else type(value)
    )


@pytest.mark.parametrize("extra", [{}, {"logprobs": True, "top_logprobs": 2}, {"n": 2, "temperature": 0.01}])
def test_a_collected_answer_is_the_engines_own(deployment, extra):
    words = psutil.Process(deployment.ranks()[0]["engine_pid"]).cmdline()
    engine, key = f"http://127.0.0.1:{words[words.index('--port') + 1]}", {"authorization": "Bearer known"}
    completion = {"prompt": "Oslo is", "temperature": 0, "max_tokens": 20, "logit_bias": {"32": 100}} | extra
    completion |= {"logprobs": 2} if completion.pop("top_logprobs", None) else {}
    for path, body in (("/v1/chat/completions", CHAT | extra), ("/v1/completions", completion)):
        first_tokens = deployment.metric("time_to_first_token_seconds_count")
        ours = deployment.post(path, body).json()
        was_streamed = deployment.metric("time_to_first_token_seconds_count") > first_tokens
        assert was_streamed == (NAME == "vllm" or "logprobs" not in body)
        own = deployment.post(path, body, url=engine, headers=key).json()
        assert form(ours) == form(own), json.dumps([ours, own])


def test_rollouts_go_on_through_an_update_and_a_replacement_has_it(deployment, tmp_path):
    def rollout():
        choice = deployment.generate([5, 6, 7] * 20, **SAMPLING)
        assert choice["token_ids"] == [32] * 24
        return choice["weight_versions"][-1]["version"], choice["logprobs"]["content"][-1]["logprob"]

    def keep_asking():
        answers = {rollout()}
        while not updating.done():
            answers.add(rollout())
        return answers

    before, launched = deployment.ranks(), rollout()
    with ThreadPoolExecutor() as pool:
        path = model(tmp_path / "next", 0.5)
        updating = pool.submit(output_of, deployment, "update-weights", path, "--version", "next")
        answers = keep_asking()
    assert "has the weights next" in updating.result()
    trained = rollout()
    assert trained[0] == "next" and abs(trained[1] - launched[1]) > 0.15
    for version, logprob in answers:  # cached tokens round otherwise
        assert logprob == pytest.approx(dict([launched, trained])[version], abs=0.05)
    assert (pids(deployment.ranks(), "engine_pid") == pids(before, "engine_pid")) == (NAME == "vllm")
    assert deployment.post("/v1/chat/completions", CHAT).json()["system_fingerprint"] == "next"

    shutil.rmtree(tmp_path / "next")
    restarts = deployment.total("restarts")
    output_of(deployment, "disable", 1)
    psutil.Process(deployment.ranks()[0]["engine_pid"]).kill()
    wait_for(
        lambda: deployment.total("restarts") > restarts and deployment.ranks()[0]["state"] == "ready", START
    )
    assert rollout() == ("next", pytest.approx(trained[1], abs=0.05))
