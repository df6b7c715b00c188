import io
import json
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from fastdeploy_dp import __version__
from fastdeploy_dp.config.settings import ALIASES, SETTINGS, flag, help_texts
from fastdeploy_dp.known_engines import KNOWN_ENGINES

ROOT = Path(__file__).parents[2]
SECRET = "sk-hunter2"


def test_the_plan_has_the_documented_fields(plan):
    outcome = plan("--dp", 2, "--tp", 2, "--engine", "vllm")
    expected = {
        "rank": 1,
        "local_rank": 1,
        "role": "mixed",
        "devices": ["2", "3"],
        "rdma_comm_ports": None,
        "pd_comm_port": None,
        "engine_worker_queue_port": None,
    }
    assert expected.items() <= outcome.ranks[1].items()
    assert outcome.ranks[1]["node_id"]
    assert outcome.err.startswith("warning: no accelerator is visible here; the plan assumes enough")


def test_the_table_has_a_line_per_rank(cli):
    outcome = cli("serve", "--dry-run", "--prefill=1", "--decode=2", "--device=gpu", "--pd-comm-port=2400")
    assert [line.split()[:7] for line in outcome.out.splitlines()[-3:]] == [
        ["0", "0", "prefill", "gpu", "0", "auto", "2400"],
        ["1", "1", "decode", "gpu", "1", "auto", "2401"],
        ["2", "2", "decode", "gpu", "2", "auto", "2402"],
    ]


@pytest.mark.parametrize("spelling", ["--dp=3", "--data-parallel-size=3", "--data_parallel_size=3"])
def test_a_flag_has_several_spellings(plan, spelling):
    assert len(plan(spelling).ranks) == 3


def test_underscores_in_a_value_are_kept(cli):
    assert "my_org/my_model" in cli("serve", "--dry_run", "--model=my_org/my_model").out


@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        ([], 1),
        (["--enable-expert-parallel"], 1),
        (["--no-enable-expert-parallel"], 2),
        (["--enable-expert-parallel=false"], 2),
        (["--enable_expert_parallel", "0"], 2),
    ],
)
def test_a_switch_can_overrule_its_variable(plan, flags, groups):
    ranks = plan("--dp", 2, *flags, FD_DP_ENABLE_EXPERT_PARALLEL="1").ranks
    assert len({rank["group"] for rank in ranks}) == groups


def test_variables_choose_the_file_and_the_dry_run(cli, tmp_path):
    (file := tmp_path / "config.yaml").write_text("dp: 3")
    outcome = cli("serve", FD_DP_CONFIG=str(file), FD_DP_DRY_RUN="true", FD_DP_JSON="1")
    assert (len(outcome.ranks), outcome.err) == (3, "")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["serve", "--modle", "x"], "did you mean --model?"),
        (["serve", "--dry"], "did you mean --dry-run?"),
        (["serve", "--DP=2"], "did you mean --dp?"),
        (["serve", "--frobnicate"], "unknown flag --frobnicate"),
        (["serve", "--gpu-memory-utilization", "0.9"], "add --engine vllm"),
        (["serve", "--dp"], "expected one argument"),
        (["serve", "--dp", "-1"], "--dp: expected a whole number"),
        (["serve", "--dry-run=maybe"], "--dry-run: expected true or false"),
        (["serve", "--json"], "add --dry-run"),
        (["serve", "--config", "absent.yaml"], "cannot read absent.yaml"),
        (["serve", "--device", "gpu"], "no GPU is visible"),
        (["serv"], "did you mean serve?"),
        (["--dp", "2"], "as in `fastdeploy-dp serve FLAGS`"),
        (["./model"], "run `fastdeploy-dp serve ./model`"),
        (["status", "--port", "8000"], "run `fastdeploy-dp status --url 127.0.0.1:PORT`"),
        (["frobnicate"], "must be a command"),
    ],
)
def test_bad_usage_is_one_message_and_exit_code_2(cli, argv, message):
    outcome = cli(*argv)
    assert (outcome.code, outcome.out) == (2, "")
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
    assert message in outcome.err


@pytest.mark.parametrize(
    "argv",
    [
        ["serve", "--api-kye", SECRET],
        ["serve", f"--api-kye={SECRET}"],
        ["serve", f"--api-key{SECRET}"],
        ["serve", f"--api-key {SECRET}"],
        ["serve", "--api-key", f"{SECRET} more"],
        ["serve", "a/b", SECRET],
        ["serve", "--engine", "vllm", f"--api-key{SECRET}"],
        ["--api-key", SECRET, "serve"],
    ],
)
def test_an_error_never_repeats_a_secret(cli, argv):
    outcome = cli(*argv)
    assert outcome.code == 2
    assert "hunter" not in outcome.out + outcome.err


def test_a_key_given_as_a_flag_gets_a_warning(plan):
    outcome = plan("--api-key", SECRET)
    assert "FD_DP_API_KEY" in outcome.err
    assert SECRET not in outcome.out + outcome.err
    assert plan(FD_DP_API_KEY=SECRET).err == ""
    assert "in the process list" in plan("a/b", "--engine", "vllm", "--api-k", SECRET).err


def test_engine_keys_are_passed_on_with_secrets_masked(cli, plan, tmp_path):
    (file := tmp_path / "config.yaml").write_text(
        f"scheduler_password: {SECRET}\nregistry: redis://me:{SECRET}@127.0.0.1\n"
        "since: 2025-01-02\nceiling: .inf\n"
        f"speculative_config: {{num_speculative_tokens: 2, hf_token: {SECRET}}}\n"
    )
    assert plan("--config", file, "--engine", "fastdeploy").ranks[0]["engine_options"] == {
        "scheduler_password": "***",
        "registry": "redis://***@127.0.0.1",
        "since": "2025-01-02",
        "ceiling": "inf",
        "speculative_config": {"num_speculative_tokens": 2, "hf_token": "***"},
    }
    table = cli("serve", "--dry-run", "--config", file, "--engine", "fastdeploy").out
    assert "scheduler_password" in table and SECRET not in table

    built_in = plan("--config", file)
    assert "engine_options" not in built_in.ranks[0]
    assert built_in.err.count("\n") == 1 and "registry, scheduler_password" in built_in.err


@pytest.mark.parametrize("source", ["file", "flags", "variables"])
def test_reasoning_and_sampling_settings_reach_an_external_engine(plan, tmp_path, source):
    (file := tmp_path / "config.yaml").write_text("reasoning-parser: qwen3\ngeneration_config: ./mine\n")
    flags = {
        "file": ["--config", file],
        "flags": ["--reasoning-parser", "qwen3", "--generation-config", "./mine"],
    }.get(source, [])
    variables = {} if flags else {"FD_DP_REASONING_PARSER": "qwen3", "FD_DP_GENERATION_CONFIG": "./mine"}
    rank = plan("--engine", "vllm", *flags, **variables).ranks[0]
    assert rank["engine_options"] == {"reasoning_parser": "qwen3", "generation_config": "./mine"}
    assert "--reasoning-parser qwen3 --generation-config ./mine" in " ".join(rank["command"])


def test_the_models_sampling_defaults_can_be_turned_off_on_vllm_too(plan):
    assert "--generation-config" not in plan("--engine", "vllm").ranks[0]["command"]
    assert "--generation-config vllm" in " ".join(
        plan("--engine", "vllm", "--generation-config", "off").ranks[0]["command"]
    )


def test_help_lists_every_setting(cli):
    words = cli("serve", "--help-all").out.split()
    assert all(name in help_texts()["engine"] for name in KNOWN_ENGINES)
    assert {name for name in (*SETTINGS, *ALIASES) if flag(name) not in words} == {
        "own_ranks",
        "cluster_secret",
        "admin_key",
        "engine_env",
        "engine_api_key",
        "engine_options",
        "rank_ports",
        "api_extension",
        "model_aliases",
        "models",
        "more_api_keys",
        "fit_model_len",
    }


def test_the_short_help_fits_two_screens(cli):
    text = cli("serve", "--help", COLUMNS="80").out
    assert text.count("\n") <= 80 and {"--dp", "--engine", "--port", "--help-all"} <= set(text.split())


def test_help_shows_a_default_as_one_would_type_it(cli):
    assert "(default: GET,HEAD,POST,DELETE)" in cli("serve", "--help-all", COLUMNS="200").out


def test_a_name_that_the_locale_cannot_encode_is_printed_with_escapes(cli):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stdout:
        assert cli("serve", "--dry-run", "--model", "café").code == 0
    assert rb"caf\xe9 on the" in stdout.buffer.getvalue()


def test_a_server_from_a_template_gets_no_flag_that_only_known_engines_have(plan):
    (rank,) = plan(
        "--engine-command", "x {port}", "--dp", 1, "--otlp-traces-endpoint", "127.0.0.1:4318"
    ).ranks
    assert rank["command"] == ["x", "auto"]


@pytest.mark.parametrize("argv", [["--version"], ["serve", "--version"]])
def test_version(cli, argv):
    outcome = cli(*argv)
    assert outcome.code == 0 and outcome.out == f"fastdeploy-dp {__version__}\n"


def test_help_is_a_command_too(cli):
    assert cli("help") == cli("--help") == cli() and "commands:" in cli("help").out
    assert cli("help", "scale") == cli("scale", "--help")


@pytest.mark.parametrize(
    ("typed", "offered"), [("sca", "scale"), ("serve --max-num-s", "--max-num-seqs"), ("stop --n", "--now")]
)
def test_bash_completes_commands_and_flags(cli, tmp_path, typed, offered):
    script = cli("completion", "bash").out
    press_tab = f"""
        COMP_WORDS=(fastdeploy-dp {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p fastdeploy-dp | sed 's/.*-F //'); echo "${{COMPREPLY[@]}}"
    """
    (tmp_path / "script").write_text(script + press_tab)
    assert subprocess.check_output(["bash", tmp_path / "script"], text=True).split() == [offered]


def test_ctrl_c_ends_without_a_traceback(cli, monkeypatch):
    def interrupted(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fastdeploy_dp.cli.serve.survey", interrupted)
    outcome = cli("serve", "--dry-run")
    assert (outcome.code, outcome.err) == (130, "")


@pytest.mark.usefixtures("cli")
@pytest.mark.parametrize("entry", [[ROOT / "launch.py"], ["-m", "fastdeploy_dp.cli", "serve"]])
def test_a_dry_run_needs_no_model_and_imports_no_engine(entry):
    flags = ["--dry-run", "--json", "--dp", "8", "--model", "/no/such/model"]
    run = subprocess.run(
        [sys.executable, "-X", "importtime", *entry, *flags],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert len(json.loads(run.stdout)["ranks"]) == 8
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"paddle", "llvmlite", "huggingface_hub", "fastapi", "aiohttp"}
