"""What a release offered, every later one offers. See docs/compatibility.md."""

import socket
from pathlib import Path

import pytest
import yaml

from fastdeploy_dp import Config
from fastdeploy_dp.cli.main import main
from fastdeploy_dp.config.sources import load_config
from harness.deployment import ROOT
from tests.releases import surface

RELEASED = [line for file in Path(__file__).parent.glob("*.txt") for line in file.read_text().splitlines()]
# A value other than the default for each released setting, as a user would write it.
SETTINGS = {
    **dict.fromkeys(["model", "revision", "served_model_name", "advertise_host", "host"], "text"),
    **dict.fromkeys(["cluster_secret_file", "engine_bin", "quantization", "cache_dir", "log_dir"], "text"),
    **dict.fromkeys(["engine_command", "engine_args", "engine_api_key", "api_key", "api_extension"], "text"),
    **dict.fromkeys(["dp", "tp", "group_size", "nnodes", "node_rank", "prefill", "decode"], "2"),
    **dict.fromkeys(["min_prefill_tokens", "max_model_len", "max_num_seqs", "max_num_batched_tokens"], "32"),
    **dict.fromkeys(["kv_cache_tokens", "host_cache_tokens", "api_server_count", "max_concurrency"], "32"),
    **dict.fromkeys(["max_body_bytes", "min_ready_ranks", "start_concurrency", "crash_budget"], "32"),
    **dict.fromkeys(["retry_interval", "startup_timeout", "stall_timeout", "drain_timeout"], "1.5"),
    **dict.fromkeys(["failover_timeout", "head_timeout"], "1.5"),
    **dict.fromkeys(["share_devices", "enable_expert_parallel", "relay_only", "multi_api_server"], "true"),
    **dict.fromkeys(["device_ids", "own_ranks", "rdma_comm_ports", "pd_comm_port", "ports"], "71,72"),
    **dict.fromkeys(["engine_worker_queue_port", "cache_queue_port", "rank_ports", "cors_origins"], "71,72"),
    **dict.fromkeys(["probe_port", "port"], "7000"),
    "device": "cpu",
    "splitwise_role": "decode",
    "scheduler_name": "splitwise",
    "cache_transfer_protocol": "ipc,tcp",
    "head": "127.0.0.1:7000",
    "cluster_secret": "a secret of some length",
    "engine": "vllm",
    "engine_ports": "21000-22000",
    "attach": "http://127.0.0.1:1",
    "kernels": "plain",
    "routing": "round-robin",
}
CONTAINER_VARIABLES = """MODEL_ID MODEL_NAME SERVED_MODEL_NAME HOST PORT VLLM_PORT TENSOR_PARALLEL_SIZE
MAX_MODEL_LEN MAX_NUM_SEQS QUANTIZATION VLLM_API_KEY STARTUP_TIMEOUT_S EXTRA_VLLM_ARGS DTYPE
GPU_MEMORY_UTILIZATION MM_PROCESSOR_CACHE_GB TOOL_CALL_PARSER LOGITS_PROCESSORS"""
CONTAINER_SWITCHES = "ENABLE_PREFIX_CACHING TRUST_REMOTE_CODE ENABLE_AUTO_TOOL_CHOICE"


def assert_still_offered(prefixes, offered):
    released = {line for line in RELEASED if line.startswith(prefixes)}
    assert released and sorted(released - set(offered)) == []


def test_exports_keep_their_arguments_and_settings_their_defaults():
    assert_still_offered(("export ", "argument ", "setting "), surface.python_lines())


def test_no_export_gains_a_required_argument():
    callables = {line.split()[1] for line in RELEASED if line.startswith("argument ")}
    required = [line for line in surface.python_lines() if line.endswith(" required")]
    assert [line for line in required if line.split()[1] in callables and line not in RELEASED] == []


def test_messages_keep_their_tags_and_fields():
    assert_still_offered("message ", surface.message_lines())


def test_commands_keep_their_flags():
    assert_still_offered("flag ", surface.flag_lines())


@pytest.mark.parametrize("engine", ["built-in", "external"])
def test_routes_status_fields_and_metrics_stay(launch, tmp_path, engine):
    deployment = launch(*surface.engine_flags(engine, tmp_path))
    assert_still_offered(f"{engine} ", surface.served_lines(engine, deployment))


def test_each_setting_is_still_a_variable_and_a_yaml_key(tmp_path):
    expected = Config(**SETTINGS)
    assert [name for name in SETTINGS if getattr(expected, name) == getattr(Config(), name)] == []
    assert load_config({}, {f"FD_DP_{name.upper()}": value for name, value in SETTINGS.items()}) == expected

    sections = {"engine_env": {"A": "1"}, "engine_options": {"dtype": "half"}}
    written = {**SETTINGS, **sections, "quantization": "int8"}
    (tmp_path / "all.yaml").write_text(yaml.safe_dump(written))
    assert load_config({}, {}, str(tmp_path / "all.yaml")) == Config(**written)


def test_other_programs_variables_still_count():
    environs = [{name: "2"} for name in CONTAINER_VARIABLES.split()]
    environs += [{name: "1"} for name in [*CONTAINER_SWITCHES.split(), "FD_ENABLE_MULTI_API_SERVER"]]
    environs += [{"FD_DP_DATA_PARALLEL_SIZE": "2"}, {"FD_DP_TENSOR_PARALLEL_SIZE": "2"}]
    assert [environ for environ in environs if load_config({}, environ, from_env=True) == Config()] == []


def test_an_extension_written_for_the_first_release_runs(launch):
    env = {"PYTHONPATH": str(ROOT), "FD_DP_API_EXTENSION": "tests.releases.extension:add_routes"}
    flags = ["--dp", 2, "--served-model-name", "tiny", "--max-model-len", 64]
    deployment = launch(*flags, env={**env, "FD_DP_API_KEY": "secret"})
    assert deployment.post("/about", {"model": "tiny"}).json() == {
        "names": ["tiny"],
        "first_name": "tiny",
        "tasks": ["generate"],
        "max_model_len": 64,
        "ranks": {"0": "ready", "1": "ready"},
        "connected": [0, 1],
        "last_stage": "serving",
    }
    assert [deployment.post("/about", body).status_code for body in ({}, {"model": "other"})] == [400, 404]
    deployment.headers = {"authorization": "Bearer secret", "x-rank": "1"}
    assert {deployment.complete().headers["x-dp-rank"] for _ in range(4)} == {"1"}


def test_exit_codes_tell_bad_settings_from_a_failure(launch):
    assert main(["serve", "--dry-run", "--device", "cpu"]) == 0
    assert main(["serve", "--dp", "many"]) == main(["no-such-command"]) == 2
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert main(["status", "--url", f"127.0.0.1:{port}"]) == 1
        assert launch("--dp", 1, "--port", port, wait=False).wait_exit() == 1
    deployment = launch("--dp", 1)
    assert deployment.command("restart", 0).returncode == 1
    deployment.process.terminate()
    assert deployment.wait_exit() == 0
