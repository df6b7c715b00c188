"""What docs/compatibility.md promises. Removing a name from here needs an upgrade step in CHANGELOG.md."""

import os
import socket
import subprocess
import sys

import pytest

import fastdeploy_dp
from fastdeploy_dp.cli.main import COMMANDS, main
from harness.deployment import ROOT

EXPORTS = """BatchClient BatchError Config ConfigError ExpertService IPCSignal RequestError ServerPool
StartupError __version__ start_data_parallel_service"""
COMMAND_NAMES = """serve status logs restart scale role reload upgrade disable enable stop call drill bench
batch runpod sagemaker container completion"""
ROUTES = """/health /live /metrics /status /tokenize /detokenize /tokenizer_info /v1/models /v1/models/{name}
/v1/chat/completions /v1/completions /v1/responses /v1/messages"""
STATUS_FIELDS = "api_servers events model ranks stage tasks totals"
RANK_FIELDS = """rank group role state health devices node_id pid engine_pid cache_manager_pid model_version
restarts crashes last_error running waiting kv_blocks_total kv_blocks_used host_blocks_used kv_sources
requests_total prompt_tokens_total prefill_tokens_total cached_tokens_total generation_tokens_total
received_tokens restored_tokens"""
METRICS = """e2e_request_latency_seconds_count inter_token_latency_seconds_count
time_to_first_token_seconds_count generation_tokens_total prompt_tokens_total prefix_cache_hits_total
prefix_cache_queries_total kv_cache_usage_perc num_requests_running num_requests_waiting sequences_open
rank_ready rank_crashes_total rank_restarts_total requests_total request_success_total requests_moved_total
requests_handed_over_total requests_rejected_total"""


def missing(names, offered):
    return [name for name in names.split() if name not in offered]


@pytest.fixture(scope="module")
def deployment(launch_shared):
    env = {"PYTHONPATH": str(ROOT / "examples"), "FD_DP_API_EXTENSION": "add_routes:add_routes"}
    flags = ["--dp", 2, "--served-model-name", "tiny", "--max-model-len", 64]
    started = launch_shared(*flags, env={**env, "FD_DP_API_KEY": "secret"})
    started.headers = {"authorization": "Bearer secret"}
    return started


def test_exports_and_commands():
    assert [name for name in EXPORTS.split() if not hasattr(fastdeploy_dp, name)] == []
    assert missing(COMMAND_NAMES, COMMANDS) == []


def test_routes_status_fields_and_metrics(deployment):
    deployment.complete(max_tokens=2).raise_for_status()
    assert missing(ROUTES, deployment.get("/openapi.json").json()["paths"]) == []
    assert missing(STATUS_FIELDS, deployment.get("/status").json()) == []
    assert missing(RANK_FIELDS, deployment.ranks()[0]) == []
    assert all(deployment.metric(name) >= 0 for name in METRICS.split())


def test_the_example_of_added_routes(deployment):
    assert deployment.post("/about", {"model": "tiny"}, headers={}).json() == {
        "names": ["tiny"],
        "tasks": ["generate"],
        "max_model_len": 64,
        "ranks": {"0": "ready", "1": "ready"},
        "connected": [0, 1],
        "stage": "serving",
    }
    assert [deployment.post("/about", body).status_code for body in ({}, {"model": "other"})] == [400, 404]
    wanted = {**deployment.headers, "x-rank": "1"}
    answers = [deployment.post("/v1/completions", {"prompt": "a"}, headers=wanted) for _ in range(4)]
    assert {answer.headers["x-dp-rank"] for answer in answers} == {"1"}


def test_the_example_of_an_expert_service_prints_what_the_api_answers(deployment, tiny_model, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": str(tmp_path)}
    command = [sys.executable, ROOT / "examples/generate_tokens.py", tiny_model, "5", "6", "7"]
    printed = [int(word) for word in subprocess.check_output(command, env=env).split()]
    answer = deployment.stream(prompt=[5, 6, 7], max_tokens=16, temperature=0, ignore_eos=False).read()
    assert printed and printed == answer.token_ids


def test_exit_codes_tell_bad_settings_from_a_failure(launch):
    assert main(["serve", "--dry-run", "--device", "cpu"]) == 0
    assert main(["serve", "--dp", "many"]) == main(["no-such-command"]) == 2
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert main(["status", "--url", f"127.0.0.1:{port}"]) == 1
        assert launch("--dp", 1, "--port", port, wait=False).wait_exit() == 1
