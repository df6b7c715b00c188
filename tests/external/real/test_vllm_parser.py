"""vLLM's own parser must read the same settings from a user's line and from our command for it."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from fastdeploy_dp.cli.parser import Parser
from fastdeploy_dp.cli.serve import read_serve_line
from fastdeploy_dp.config.keys import canonical, misspelt
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.config.settings import SETTINGS, flag
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.engines.vllm_options import OPTIONS, PLAIN_SWITCHES
from fastdeploy_dp.external.launch import preview_commands
from fastdeploy_dp.external.options import Flag
from tests.external.real import engine_choice

pytestmark = pytest.mark.skipif(engine_choice.NAME != "vllm", reason="run `make test-vllm`")

NODE = Host("node", ("0",), 1, 1 << 40, tuple("01234567"))
# MOE stands for a folder with the config of a mixture-of-experts model.
LINES = [
    "a/b",
    "a/b -tp 2 --gpu-memory-utilization 0.95 --max-model-len 32k --trust-remote-code",
    "a/b --tensor_parallel_size=4 --max_model_len=128K --max-num-batched-tokens 8k --max_num_seqs 16",
    "a/b --tensor-parallel 2 --gpu-memory-util 0.8 --max-model-len auto",
    "a/b --max-model-len -1 -q fp8 --kv-cache-dtype fp8 --no-enable-prefix-caching --seed 7",
    "--model a/b -dp 1 -tp 2 -pp 2 --enforce-eager -O3 --async-scheduling",
    "a/b --served-model-name house house-old --api-key one two --host 0.0.0.0 --port 9000",
    "a/b --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3",
    """a/b --limit-mm-per-prompt '{"image": 2, "video": 0}' --mm-processor-kwargs='{"max_pixels": 1000}'""",
    "a/b --limit-mm-per-prompt.image 4 -cc.cudagraph_mode=FULL --hf-overrides.rope_parameters.factor 4.0",
    "a/b --compilation_config.cudagraph_capture_sizes+ 1,2 --speculative-config.num_speculative_tokens 3",
    "a/b --enable-lora --lora-modules poet=/adapters/poet sql=/adapters/sql --max-lora-rank 64",
    "a/b --revision v1 --download-dir /models --tokenizer-revision v2 --load-format safetensors",
    "a/b --runner pooling --convert embed --disable-log-stats --uvicorn-log-level warning",
    """a/b --allowed-origins '["https://a.example"]' --allow-credentials --root-path /llm""",
    "a/b --ssl-keyfile key.pem --ssl-certfile cert.pem --ssl-ca-certs ca.pem --ssl-cert-reqs 2",
    "a/b -dp 4 -tp 2 -asc 2 --otlp-traces-endpoint http://127.0.0.1:4317 --collect-detailed-traces all",
    "MOE -dp 4 -tp 2 --max-model-len 25.6k",
    "MOE -dp 8 -ep --all2all-backend deepep_low_latency --enable-eplb --eplb-config.window_size 100",
    "MOE -tp 8 --enable-expert-parallel -dcp 2",
    "a/b -tp 8 -pp 2 --nnodes 2 --node-rank 0 --master-addr 10.0.0.1",
    "a/b -tp 16 -n 2 -r 1 --master-addr 10.0.0.1 --master-port 29600 --headless",
    "MOE -dp 16 -dpl 8 -ep -dpa 10.0.0.1 -dpp 13345",
    "MOE -dp 16 -dpl 8 -dpr 8 -dpa 10.0.0.1 -dpp 13345 --headless",
    "a/b -tp 2 -pp 2 --distributed-executor-backend ray",
    """a/b --kv-transfer-config '{"kv_connector": "Mine", "kv_role": "kv_both", "engine_id": "a"}'""",
    """--trust-remote-code a/b --generation-config vllm --chat-template "{{ '- a' }}" --dtype half""",
]
# Each with the words that follow `a/b --config FILE`.
FILES = [
    ("served-model-name:\n  - house\n  - house-old\nport: 9000\nuvicorn-log-level: info", ""),
    ("disable-log-stats: false\nlora-modules: []\nenforce-eager: true\ntrust-remote-code: false", ""),
    ("max-model-len: auto\nquantization: awq\nmax_num_batched_tokens: 16k", ""),
    ("tensor-parallel-size: 2\npipeline-parallel-size: 2\ndtype: bfloat16", ""),
    (
        "tensor-parallel-size: 2\npipeline-parallel-size: 4\nseed: 1\nmax-model-len: 4k",
        "-tp 4 -pp 2 --seed 2",
    ),
    (
        """ssl-keyfile: k\nssl-certfile: c\nallowed-origins: '["*"]'\nroot-path: /llm\napi-key: [a, b]""",
        "",
    ),
    (
        "speculative-config:\n  method: ngram\n  num_speculative_tokens: 3\nignore-patterns: [a, b]",
        "",
    ),
    (
        "compilation-config.cudagraph_mode: FULL\nrevision: v1\ndownload-dir: /m\ndisable-log-stats: true",
        "",
    ),
]
WITH_ROLES = """a/b --prefill 1 --decode 1 --kv-transfer-config '{"engine_id": "7"}'
--kv-transfer-config.kv_buffer_device cpu"""
CASES = [*((None, line) for line in LINES), *FILES]
# We apply these to our own endpoint. Each is given with our setting for it.
ENDPOINT = {
    **{name: name for name in ("host", "port", "root_path", "api_server_count")},
    **{name: name for name in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs")},
    "allowed_origins": "cors_origins",
    "allow_credentials": "cors_credentials",
}
OF_THE_PLAN = {
    *("config", "api_key", "served_model_name", "enable_prompt_tokens_details", "headless"),
    *("data_parallel_size", "data_parallel_size_local", "data_parallel_start_rank", "data_parallel_rank"),
    *("data_parallel_address", "data_parallel_rpc_port", "device_ids"),
}


def plan_line(words):
    line = read_serve_line(Parser("serve", "a test"), [*words, "--engine", "vllm", "--dry-run"])
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(NODE.accelerators)):
        cfg = line.load().cfg
    plan = make_plan(cfg, NODE)
    commands = [each.command[1:] for each in preview_commands(cfg, plan)]
    for command in commands:
        for index, word in enumerate(command):
            if word.endswith("-port") and command[index + 1 : index + 2] == ["auto"]:
                command[index + 1] = "20000"  # a real start fills these in
    return cfg, plan, commands


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lines")
    (folder / "config.json").write_text('{"num_experts": 16}')
    originals = []
    for number, (text, line) in enumerate(CASES):
        words = shlex.split(line.replace("MOE", str(folder)))
        if text:
            (file := folder / f"{number}.yaml").write_text(text)
            words = ["a/b", "--config", str(file), *words]
        originals.append(words)
    ours = [plan_line(words) for words in originals]
    lines = [["serve", "a/b"], *(["serve", *words] for words in originals), *(each[2][-1] for each in ours)]
    lines.append(plan_line(shlex.split(WITH_ROLES))[2][-1])
    python = Path(engine_choice.program()).with_name("python")
    command = [python, Path(__file__).with_name("vllm_on_cpu") / "parse_lines.py", folder / "parsed.json"]
    env = os.environ | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, input=json.dumps(lines), text=True, env=env, check=True)
    answer = json.loads((folder / "parsed.json").read_text())
    defaults, *parsed = answer["parsed"]
    return defaults, list(zip(ours, parsed, parsed[len(CASES) :], strict=False)), answer["flags"], parsed[-1]


@pytest.mark.parametrize("number", range(len(CASES)))
def test_a_line_keeps_its_meaning(vllm, number):
    defaults, cases, *_ = vllm
    (cfg, plan, _), original, ours = cases[number]
    assert original and ours, "vLLM refuses the line"
    compared = original.keys() - OF_THE_PLAN - ENDPOINT.keys()
    assert {name: ours[name] for name in compared} == {name: original[name] for name in compared}

    for name, setting in ENDPOINT.items():
        if original[name] != defaults[name]:
            assert json.dumps(getattr(cfg, setting)) == json.dumps(original[name])
            assert name in ("host", "port") or ours[name] == defaults[name]
    assert list(cfg.names) == (original["served_model_name"] or [original["model"]])
    assert [key for key in (cfg.api_key, *cfg.more_api_keys) if key] == (original["api_key"] or [])

    dp, last = original["data_parallel_size"], plan.ranks[-1]
    assert len(plan.ranks) * cfg.nnodes == dp * last.nodes
    assert (
        len(last.devices) * last.nodes
        == original["tensor_parallel_size"] * original["pipeline_parallel_size"]
    )
    assert plan.ranks[0].rank == (original["data_parallel_start_rank"] or original["node_rank"])
    assert ours["data_parallel_size"] == (dp if "MOE" in CASES[number][1] else 1)
    assert ours["headless"] == (original["node_rank"] > 0)
    for name in ("data_parallel_address", "data_parallel_rpc_port"):
        assert original[name] in (None, ours[name])


def test_a_member_of_a_group_gets_its_gpus_by_position(vllm):
    *_, last_member = vllm[1][LINES.index("MOE -dp 4 -tp 2 --max-model-len 25.6k")]
    assert last_member["device_ids"] == [6, 7]


def test_the_users_members_of_the_transfer_config_join_ours(vllm):
    config = vllm[3]["kv_transfer_config"]
    expected = "NixlConnector", "kv_consumer", "recompute", "engine_id='7'", "kv_buffer_device='cpu'"
    assert all(each in str(config) for each in expected), config


def test_none_of_vllms_flags_is_taken_for_a_misspelling(vllm):
    refused = []
    for spelling in (spelling for each in vllm[2] for spelling in each["spellings"]):
        try:
            plan_line(["a/b", spelling])
        except ConfigError as error:
            refused += [spelling] * ("unknown flag" in str(error))
    keys = [canonical(each["name"]) for each in vllm[2]]
    assert refused + [key for key in keys if key not in (*SETTINGS, "config") and misspelt(key)] == []


def test_our_table_agrees_with_vllms_flags(vllm):
    flags = {each["name"]: each for each in vllm[2]}
    assert {*OPTIONS.rules, *OPTIONS.also_ours} <= flags.keys()
    assert [name for name in flags if OPTIONS.name_of(Flag((flag(name),))) != name] == []
    short = {
        spelling: name for name, each in flags.items() for spelling in each["spellings"] if spelling[1] != "-"
    }
    assert OPTIONS.short_flags.items() <= short.items()
    assert {
        s for s, name in short.items() if name in OPTIONS.rules or canonical(name) in SETTINGS
    } <= OPTIONS.short_flags.keys()
    plain = {
        name
        for name, each in flags.items()
        if each["is_switch"] and "--no-" not in "".join(each["spellings"])
    }
    assert plain <= {*PLAIN_SWITCHES, *OPTIONS.rules}
