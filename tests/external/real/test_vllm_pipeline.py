"""Pipeline stages on real vLLM, on one node and over two launchers."""

import os
import signal

import psutil
import pytest

from harness.deployment import free_port, wait_for
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, START, VLLM_ENV

pytestmark = [pytest.mark.timeout(1800), pytest.mark.skipif(NAME != "vllm", reason="run `make test-vllm`")]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BODY = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture
def expected(launch):
    """What the built-in engine answers with the whole model in one process."""
    deployment = launch("--dp", 1, model=MODEL)
    text = deployment.complete(**BODY).json()["choices"][0]["text"]
    deployment.process.terminate()
    return text


def line(*flags):
    # With --enforce-eager, vLLM's CPU build skips the warm-up run in which a later stage makes its buffers.
    flags += "--max-model-len", 256, "--max-num-batched-tokens", 256, "--max-num-seqs", 4
    flags += "--dtype", "float32", "-cc.mode=1", "-cc.backend=eager"
    return MODEL, "--engine", "vllm", "--engine-bin", engine_choice.program(), "-pp", 2, *flags


def answer(deployment):
    return deployment.complete(**BODY).json()["choices"][0]["text"]


def test_two_stages_on_one_node(launch, expected):
    deployment = engine_choice.start(launch, *line(), model=None, env=VLLM_ENV)
    assert [len(rank["devices"]) for rank in deployment.ranks()] == [2]
    assert answer(deployment) == expected


def test_a_stage_on_each_of_two_nodes_restarts_as_one(launch, expected):
    flags = line("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port())
    flags += "--head", f"127.0.0.1:{free_port()}"
    cores = sorted(os.sched_getaffinity(0))
    options = {"model": None, "env": VLLM_ENV}
    worker = launch(*flags, "--node-rank", 1, "--headless", "--device-ids", cores[-1], wait=False, **options)
    worker.expected_exceptions.append("")  # vLLM may raise anything when it is killed
    head = engine_choice.start(launch, *flags, "--device-ids", cores[0], **options)
    assert answer(head) == expected

    engine = next(each for each in psutil.Process(head.ranks()[1]["pid"]).children())
    os.kill(engine.pid, signal.SIGKILL)
    wait_for(lambda: head.ranks()[0]["state"] != "ready")
    waiting = head.post("/v1/completions", BODY, timeout=START)
    assert waiting.json()["choices"][0]["text"] == expected
    assert [rank["restarts"] for rank in head.wait_healed(2, START)] == [1, 1]
