"""SkyRL's own client against the admin port. `make test-skyrl` installs it and runs this."""

import json
import os
import subprocess

import pytest

from benchmarks.weights import checkpoint
from harness.deployment import ROOT
from tests.external.real.engine_choice import START, VLLM_ENV

CLIENT = """
import asyncio, json, sys
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient

async def main(url):
    async with RemoteInferenceClient(url, [url], data_parallel_size=1, model_name="tiny") as client:
        sampling = {"max_tokens": 1500, "min_tokens": 1, "temperature": 1.0, "top_p": 1.0, "top_k": -1}
        sampling |= {"logprobs": 0, "stop": None, "include_stop_str_in_output": True, "ignore_eos": True}
        batch = {"prompt_token_ids": [[1, 2, 3], [4, 5]], "sampling_params": sampling}
        batch |= {"session_ids": ["a", "b"], "cache_salt": "0"}
        await client.pause_generation()
        generating = asyncio.create_task(client.generate(batch))
        was_held = not (await asyncio.wait([generating], timeout=1))[0]
        await client.resume_generation()
        await client.pause_generation()
        reset = await client.reset_prefix_cache(reset_running_requests=True)
        await client.resume_generation()
        output = await generating
        lengths = [len(each) for name in ("response_ids", "response_logprobs") for each in output[name]]
        size = await client.get_world_size()
        print(json.dumps([was_held, reset[url]["body"], lengths, output["stop_reasons"], size]))

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.timeout(START)
@pytest.mark.parametrize("engine", ["paddle", "vllm"])
def test_it_generates_pauses_resets_the_cache_and_resumes(launch, tmp_path, engine):
    flags = ["--dp", 2, "--admin-port", 0, "--served-model-name", "tiny", "--engine", engine]
    if engine == "vllm":
        program = os.environ.get("TEST_VLLM") or pytest.skip("give vLLM's program as ENGINE_BIN")
        flags += ["--engine-bin", os.path.abspath(program), "--", "--enforce-eager", "--dtype", "float32"]
    deployment = launch(*flags, model=checkpoint(tmp_path, 0), env=VLLM_ENV, wait=False).wait_ready(START)
    url = deployment.admin("GET", "/health").url.removesuffix("/health")
    run = subprocess.run([ROOT / "build/skyrl/bin/python", "-c", CLIENT, url], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout.splitlines()[-1]) == [
        True,
        {"success": True},
        [1500] * 4,
        ["length"] * 2,
        [2, 2],
    ]
