"""Our example files, and files in FastDeploy's own form, through the dry run."""

import re
from pathlib import Path

import pytest

CONFIGS = Path(__file__).parents[2] / "configs"
EXPECTED = {
    "single_cpu": {"device": ["cpu"]},
    "dp8": {"device": ["cpu"] * 8, "group": list(range(8))},
    "gpu_node": {"device": ["gpu"] * 8, "devices": [[str(i)] for i in range(8)]},
    "shared_port": {"rank": [0, 1, 2, 3]},
    "server_per_rank": {"rank": [0, 1, 2, 3]},
    "prefill_decode": {
        "role": ["prefill", "decode", "decode"],
    },
    "prefill_only": {"role": ["prefill"] * 2, "pd_comm_port": [2400, 2401]},
    "decode_only": {"rdma_comm_ports": [[7200], [7201]], "pd_comm_port": [2500, 2600]},
    "sglang": {"devices": [["0", "1"], ["2", "3"]]},
    "vllm_prefill_decode": {"role": ["prefill", "decode", "decode"], "devices": [["0", "1"], ["2"], ["3"]]},
    "two_models": {"rank": [0, 1, 2], "device": ["cpu"] * 3},
    "multi_node": {"rank": list(range(8))},
    "expert_parallel": {"group": [0] * 4, "engine_worker_queue_port": [6118, 6119, 6110, 6111]},
}


def column(ranks, name):
    return [rank[name] for rank in ranks]


@pytest.mark.parametrize("file", sorted(CONFIGS.glob("*.yaml")), ids=lambda file: file.stem)
def test_each_example_plans_what_it_says(plan, file):
    outcome = plan(
        "--config", file, **dict.fromkeys(re.findall(r"(FD_DP_API_KEY)=", file.read_text()), "key")
    )
    assert {name: column(outcome.ranks, name) for name in EXPECTED[file.stem]} == EXPECTED[file.stem]
    assert "ignores" not in outcome.err
    assert f"--config configs/{file.name}" in file.read_text()


def test_a_plan_with_a_head_lists_the_ports_that_other_hosts_must_reach(cli):
    out = cli("serve", "--dry-run", "--config", CONFIGS / "prefill_only.yaml").out
    listed = out.partition("Other hosts must reach")[2]
    assert all(ports in listed for ports in ("7000", "6110,6111", "2400,2401", "7100,7101"))


def test_asking_the_built_in_engine_for_rdma_is_answered(plan):
    assert "does not speak RDMA" in plan("--cache-transfer-protocol", "ipc,rdma").err


def test_the_second_node_gets_the_second_half(plan):
    ranks = plan("--config", CONFIGS / "multi_node.yaml", "--node-rank", 1).ranks
    assert column(ranks, "rank") == list(range(8, 16))
    assert column(ranks, "devices") == [[str(i)] for i in range(8)]
    assert column(ranks, "engine_worker_queue_port") == list(range(6100, 6108))


@pytest.mark.parametrize(
    ("name", "line"),
    [("shared_port", "port 8000, 4 servers"), ("server_per_rank", "per rank on ports 8100,8101,8102,8103")],
)
def test_the_api_server_examples(cli, name, line):
    assert line in cli("serve", "--dry-run", "--config", CONFIGS / f"{name}.yaml").out


MIXED = """
data_parallel_size: 2
tensor_parallel_size: 2
engine_worker_queue_port: "6100,6101"
"""
PREFILL = """
data_parallel_size: 4
splitwise_role: prefill
scheduler_name: splitwise
engine_worker_queue_port: "6118,6119,6110,6111"
rdma_comm_ports: "7100,7101,7102,7103"
pd_comm_port: "2400"
"""
DECODE = """
data_parallel_size: 2
tensor_parallel_size: 2
splitwise_role: decode
router: "127.0.0.1:9000"
engine_worker_queue_port: "6120,6121"
rdma_comm_ports: "7200,7201,7202,7203"
pd_comm_port: "2500,2600"
"""


@pytest.mark.parametrize("engine", ["paddle", "fastdeploy"])
@pytest.mark.parametrize(
    ("text", "visible", "expected"),
    [
        (MIXED, "4,5,6,7", [(["4", "5"], 6100, None, None), (["6", "7"], 6101, None, None)]),
        (
            PREFILL,
            "0,1,2,3",
            [([str(r)], queue, [7100 + r], 2400 + r) for r, queue in enumerate([6118, 6119, 6110, 6111])],
        ),
        (DECODE, "0,1,2,3", [(["0", "1"], 6120, [7200, 7201], 2500), (["2", "3"], 6121, [7202, 7203], 2600)]),
    ],
    ids=["mixed", "prefill", "decode"],
)
def test_fastdeploy_files_load_as_they_are(plan, tmp_path, monkeypatch, engine, text, visible, expected):
    monkeypatch.setattr("fastdeploy_dp.host.paddle_has_gpu", lambda: False)
    (file := tmp_path / "config.yaml").write_text(text)
    ranks = plan("--config", file, "--engine", engine, CUDA_VISIBLE_DEVICES=visible).ranks
    names = ("devices", "engine_worker_queue_port", "rdma_comm_ports", "pd_comm_port")
    first = 1 if engine == "paddle" else 0  # the built-in engine takes cores in place of the GPUs
    assert [tuple(rank[name] for name in names[first:]) for rank in ranks] == [
        row[first:] for row in expected
    ]
    assert all(rank["node_id"].endswith(f"_{rank['rank']}") == (text is PREFILL) for rank in ranks)
