"""The commands that a dry run shows for external engines, and what is refused before anything starts."""

import shlex
import sys

import pytest

from tests.cli.conftest import flags

FOUR = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
GROUP = "--dp", 2, "--tp", 2, "--enable-expert-parallel"


def test_vllm_replicas_get_their_devices_and_only_the_settings_that_were_given(plan):
    rank = plan("--engine", "vllm", "--model", "a/b", "--tp", 2, VLLM_PORT="1", **FOUR).ranks[1]
    assert rank["command"][:3] == ["vllm", "serve", "a/b"]
    assert (flags(rank)["--tensor-parallel-size"], rank["env"]["CUDA_VISIBLE_DEVICES"]) == ("2", "6,7")
    assert not {"--data-parallel-size", "--max-model-len", "--max-num-seqs"} & flags(rank).keys()
    assert (rank["env"]["VLLM_API_KEY"], rank["unset"]) == ("***", ["VLLM_PORT"])


def test_a_vllm_group_runs_in_external_load_balancing_mode(plan):
    ranks = plan("--engine", "vllm", *GROUP, "--nnodes", 2, "--node-rank", 1, "--head", "h:7000").ranks
    expected = {"--data-parallel-size": "2", "--data-parallel-rank": "1", "--data-parallel-address": "h"}
    assert expected.items() <= flags(ranks[0]).items()


def test_vllm_adds_its_place_in_the_group_to_the_side_channel_port(plan):
    ranks = plan(
        "--engine", "vllm", *GROUP, "--splitwise-role", "decode", "--pd-comm-port", "2500,2600"
    ).ranks
    assert [rank["env"]["VLLM_NIXL_SIDE_CHANNEL_PORT"] for rank in ranks] == ["2500", "2599"]
    assert flags(ranks[0])["--kv-transfer-config.kv_role"] == "kv_consumer"
    assert ranks[0]["env"]["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] == "on"


def test_the_members_of_a_vllm_group_see_the_same_gpus_and_are_told_which_are_theirs(plan):
    ranks = plan("--engine", "vllm", *GROUP, **FOUR).ranks
    assert [(rank["env"]["CUDA_VISIBLE_DEVICES"], flags(rank)["--device-ids"]) for rank in ranks] == [
        ("4,5,6,7", "0,1"),
        ("4,5,6,7", "2,3"),
    ]


@pytest.mark.parametrize(
    ("arguments", "address"),
    [
        ("--tp 4", "127.0.0.1"),
        ("--tp 4 --pp 2 --distributed-executor-backend ray", None),
        ("--tp 4 -- --nnodes 2", None),
        ("--tp 4 --advertise-host 127.0.0.2 -- --nnodes 2", "127.0.0.2"),
    ],
)
def test_vllm_advertises_loopback_only_if_it_stays_on_this_node(plan, arguments, address):
    (rank,) = plan("a/b", "--engine", "vllm", "--dp", 1, *arguments.split(), **FOUR).ranks
    assert rank["env"].get("VLLM_HOST_IP") == address


def test_on_a_cpu_cores_are_threads_and_not_tensor_parallelism(plan):
    (rank,) = plan("--engine", "vllm", "--device", "cpu", "--dp", 1).ranks
    assert rank["env"]["VLLM_CPU_OMP_THREADS_BIND"] == rank["devices"][0]
    (rank,) = plan("--engine", "llama", "--dp", 1, "--max-model-len", 100, LLAMA_ARG_PORT="1").ranks
    assert {"--threads": "1", "--parallel": "4", "--ctx-size": "400"}.items() <= flags(rank).items()
    assert rank["unset"] == ["LLAMA_ARG_PORT"]


def test_a_fastdeploy_group_gets_whole_lists(plan):
    ports = "--engine-worker-queue-port", "6100,6101", "--cache-queue-port", "6200,6201"
    ports += "--pd-comm-port", "6300", "--rdma-comm-ports", "7100,7101,7102,7103"
    common = "--engine", "fastdeploy", "--splitwise-role", "prefill", *ports
    names = "--data-parallel-size", "--local-data-parallel-id", "--pd-comm-port", "--rdma-comm-ports"
    member, replica = plan(*common, *GROUP, **FOUR).ranks[1], plan(*common, "--tp", 2, **FOUR).ranks[1]
    assert [flags(member)[name] for name in names] == ["2", "1", "6300,6301", "7100,7101,7102,7103"]
    assert [flags(replica)[name] for name in names] == ["1", "0", "6301", "7102,7103"]
    variables = "CUDA_VISIBLE_DEVICES", "FD_ENABLE_MULTI_API_SERVER"
    assert [[rank["env"][name] for name in variables] for rank in (member, replica)] == [
        ["4,5,6,7", "1"],
        ["6,7", "0"],
    ]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("metrics_port: 9001\ncontroller_port: 9002", "port 9002, which metrics_port uses too"),
        (
            "metrics_port: 9001\nengine_worker_queue_port: 9002,9003",
            "which engine_worker_queue_port uses too",
        ),
        ("metrics_port: 7999", "port 8000, which port uses too"),
    ],
)
def test_fastdeploys_ranks_cannot_share_an_extra_port(plan, tmp_path, options, said):
    (file := tmp_path / "theirs.yaml").write_text(options)
    outcome = plan("--engine", "fastdeploy", "--dp", 2, "--config", file)
    assert outcome.code == 2 and said in outcome.err


@pytest.mark.parametrize(("first", "expected"), [(9001, ["9001", "9002"]), (8000, [None, None])])
def test_fastdeploys_metrics_port_counts_up_unless_it_is_the_apis(plan, tmp_path, first, expected):
    (file := tmp_path / "theirs.yaml").write_text(f"metrics_port: {first}")
    ranks = plan("--engine", "fastdeploy", "--dp", 2, "--config", file, "--no-auth").ranks
    assert [flags(rank).get("--metrics-port") for rank in ranks] == expected


def test_container_variables_become_vllms_flags(plan):
    variables = {
        "MODEL_NAME": "a/b",
        "GPU_MEMORY_UTILIZATION": "0.8",
        "ENABLE_PREFIX_CACHING": "False",
        "TRUST_REMOTE_CODE": "1",
        "EXTRA_VLLM_ARGS": """--limit-mm-per-prompt '{"image": 2}' --tensor_parallel_size=1""",
    }
    given = flags(plan("--engine", "vllm", "--from-env", **variables).ranks[0])
    assert (given["--gpu-memory-utilization"], given["--limit-mm-per-prompt"]) == ("0.8", '{"image": 2}')
    assert {"--no-enable-prefix-caching", "--trust-remote-code"} <= given.keys()


def test_the_table_shows_commands_that_a_shell_would_read_back_and_no_secret(cli, plan):
    arguments = "--engine", "vllm", "--dp", 1, "--", "--chat-template", "a 'b' $c", "--hf-token", "hunter2"
    arguments += "--header", "Authorization: Bearer hunter2", "-c", "run --api-key hunter2 A_KEY=hunter2"
    outcome = cli("serve", "--dry-run", *arguments)
    words = shlex.split(outcome.out.partition("rank 0: ")[2].splitlines()[0])
    assert words[words.index("vllm") :] == plan(*arguments).ranks[0]["command"]
    assert "a 'b' $c" in words and "hunter2" not in outcome.out


def test_attached_servers_are_the_ranks(plan):
    ranks = plan("--attach", "127.0.0.1:1,http://127.0.0.1:2/v1/").ranks
    assert [(rank["url"], rank["devices"]) for rank in ranks] == [
        (f"http://127.0.0.1:{n}", []) for n in (1, 2)
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--engine vllm --port 2 -- --port 1", "--port contradicts the plan"),
        ("--engine vllm --tp 4 -- -tp=2", "use our --tp"),
        ("--engine vllm --api-key j -- --api_key k", "use our --api-key"),
        ("--engine vllm --dp 4 --nnodes 2 --enable-expert-parallel", "give --head"),
        ("--engine vllm --prefill 1 --decode 1 -- --kv-transfer-config '{a'", "not a JSON object"),
        ("--engine llama --model a/b -- -m other.gguf", "use our --model"),
        ("--engine llama --prefill 1 --decode 1", "mixed"),
        ("--engine llama --quantization int8", "quantized GGUF"),
        ("--engine fastdeploy --dp 2 --engine-worker-queue-port 6000,6256", "multiple of 256"),
        ("--engine fastdeploy --device-ids GPU-abc", "by number"),
        ("--engine fastdeploy --cache-transfer-protocol tcp", "ipc or rdma"),
        ("--engine fastdeploy --dp 4 --nnodes 2 --enable-expert-parallel", "`ips`"),
        ("--engine command", "{port}"),
        ("--engine command --engine-command 'x {port} {prot}'", "{prot} stands for nothing"),
        ("--attach 127.0.0.1:1 --dp 2", "drop --dp"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(plan, arguments, said):
    outcome = plan(*shlex.split(arguments))
    assert outcome.code == 2 and said in outcome.err and not outcome.out


@pytest.mark.parametrize(
    ("engine", "said"),
    [("vllm", "pip install vllm"), ("llama", "conda-forge"), ("fastdeploy", "fastdeploy-gpu")],
)
def test_a_missing_program_gets_an_install_hint(cli, engine, said):
    outcome = cli("serve", "--engine", engine, "--engine-bin", "/absent/program", "--device", "cpu")
    assert outcome.code == 2 and "/absent/program" in outcome.err and said in outcome.err


def test_the_unrelated_fastdeploy_of_pypi_is_named(cli, tmp_path):
    arguments = "serve", "--engine", "fastdeploy", "--engine-bin", sys.executable, "--device", "cpu"
    assert "is not a Python that has FastDeploy" in cli(*arguments).err
    (tmp_path / "fastdeploy").mkdir()
    (tmp_path / "fastdeploy/__init__.py").write_text("raise SystemExit('must not be imported')")
    assert "an unrelated project" in cli(*arguments, PYTHONPATH=str(tmp_path)).err
