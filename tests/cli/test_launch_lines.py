"""The lines and files that users wrote for vLLM and FastDeploy, in a dry run."""

import shlex
import sys

import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.config.builtin_options import BuiltinOptions, builtin_options
from fastdeploy_dp.external.settings import translate_config
from harness.deployment import ROOT
from tests.cli.conftest import flags
from tests.external.doubles import fastdeploy_python, vllm_program

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}
FOUR = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}


@pytest.fixture
def line(plan, tmp_path):
    def run(words, file=None, **variables):
        if file is not None:
            (tmp_path / "theirs.yaml").write_text(file)
            words += f" --config {tmp_path}/theirs.yaml"
        return plan(*shlex.split(words), **(variables or EIGHT))

    return run


@pytest.mark.parametrize(
    "words",
    [
        "a/b --engine vllm -tp 2 --enforce-eager",
        "--engine vllm a/b --tensor-parallel 2 --enforce-eager",
        "--engine=vllm --enforce-eager a/b -tp=2",
        "--enforce-eager --tensor_parallel_size 2 --engine vllm --dry-run a/b",
    ],
)
def test_a_vllm_line_is_one_rank_wherever_the_model_stands(line, words):
    (rank,) = line(words).ranks
    assert rank["command"][:3] == ["vllm", "serve", "a/b"] and rank["command"][-1] == "--enforce-eager"
    assert rank["devices"] == ["0", "1"]


def test_the_engines_own_flags_arrive_as_they_were_written(line):
    theirs = [
        "--hf_overrides.rope_theta",
        "-1.5",
        "-O3",
        "-cc.a_b=1",
        '--x={"a": 1}',
        "--lora-modules",
        "a",
        "b",
    ]
    (rank,) = line(f"a/b --engine vllm {shlex.join(theirs)} --port 9000 -- --last").ranks
    assert rank["command"][-len(theirs) - 1 :] == [*theirs, "--last"]


@pytest.mark.parametrize(
    ("given", "passed"),
    [("32k", "32000"), ("32K", "32768"), ("25.6k", "25600"), ("auto", "-1"), ("-1", "-1")],
)
def test_lengths_are_read_as_vllm_reads_them(line, given, passed):
    for outcome in (
        line(f"a/b --engine vllm --max-model-len {given}"),
        line("--engine vllm", f"max-model-len: {given}"),
    ):
        assert flags(outcome.ranks[0])["--max-model-len"] == passed


def test_a_vllm_file_keeps_its_meaning(line):
    file = "served-model-name:\n  - house\n  - house-old\ndevice: cuda\n"
    file += "disable-log-stats: false\nlora-modules: []\n"
    file += (
        "tensor-parallel-size: 2\npipeline-parallel-size: 2\nenable-prefix-caching: false\nload-format: auto"
    )
    (rank,) = line("--engine vllm", file, **FOUR).ranks
    assert len(rank["devices"]) == 4 and flags(rank)["--pipeline-parallel-size"] == "2"
    assert flags(rank)["--served-model-name"] == "house" and "--no-enable-prefix-caching" in flags(rank)
    assert not [word for word in rank["command"] if "log-stats" in word or "lora" in word]


@pytest.mark.parametrize("engine", ["vllm", "fastdeploy"])
def test_an_unambiguous_abbreviation_means_the_engines_whole_flag(line, engine):
    words = f"--engine {engine} --model a/b --dp 1 --tensor 4 --max-num-seq 48 --hos 127.0.0.2"
    (rank,) = line(f"{words} --gpu-memory-utilizatio 0.5", "tensor_parallel_size: 2").ranks
    expected = {"--tensor-parallel-size": "4", "--max-num-seqs": "48", "--gpu-memory-utilizatio": "0.5"}
    assert expected.items() <= flags(rank).items() and not {"--hos", "--max-num-seq"} & flags(rank).keys()
    assert "did you mean --max-num-seqs?" in line(f"{words} --max-num 4").err
    assert "--max-num-seq needs a value" in line(f"{words} --max-num-seq").err


def test_vllms_ranks_divide_the_memory_of_a_shared_gpu_and_start_in_turn(cli, line, started):
    def shares(words, file=None):
        ranks = line(f"--engine vllm --share-devices {words}", file, CUDA_VISIBLE_DEVICES="0,1").ranks
        return [flags(rank).get("--gpu-memory-utilization") for rank in ranks]

    assert shares("--dp 3") == ["0.45", None, "0.45"]
    assert shares("--dp 4", "gpu_memory_utilization: 0.2") == ["0.2"] * 4
    assert shares("--device-ids 0", "models: [{model: a}, {model: b, dp: 2}]") == ["0.3"] * 3
    for more in ([], ["--start-concurrency", 2]):
        cli("serve", "--engine", "vllm", "--share-devices", *more, **FOUR)
    assert [cfg.start_concurrency for cfg in started] == [1, 2]


def test_a_short_flag_means_what_the_chosen_engine_means_by_it(line):
    assert line("a/b --engine vllm -dp 2 -n 2 -r 1").ranks[0]["rank"] == 1
    (rank,) = line("--engine llama -hf a/b --dp 1 -n 2 -np 3 -ngl 99").ranks
    assert {"--model": "a/b", "--parallel": "3", "-n": "2", "-ngl": "99"}.items() <= flags(rank).items()


@pytest.mark.parametrize(
    ("config", "words", "groups", "dp"),
    [
        ('{"num_experts": 8}', "MODEL", 1, "2"),
        ('{"num_experts": 8}', "MODEL --no-share-experts", 2, None),
        ('{"num_experts": 8}', "--model MODEL", 2, None),
        ('{"num_experts": 8}', "--model MODEL --", 1, "2"),
        ('{"num_experts": 0}', "MODEL", 2, None),
    ],
)
def test_dp_shares_a_models_experts_as_in_vllm(line, tmp_path, config, words, groups, dp):
    (tmp_path / "config.json").write_text(config)
    ranks = line(f"--engine vllm {words.replace('MODEL', str(tmp_path))} -dp 2").ranks
    assert len({rank["group"] for rank in ranks}) == groups
    assert flags(ranks[0]).get("--data-parallel-size") == dp and "--enable-expert-parallel" not in flags(
        ranks[0]
    )


@pytest.mark.parametrize(
    ("words", "file", "said"),
    [
        ("a/b --engine vllm", None, "we listen only on 127.0.0.1"),
        ("a/b --engine vllm", None, "--cors-origins"),
        ("a/b --engine vllm -dp 2", None, "this plan is for a dense model"),
        ("a/b --engine vllm --enable-ssl-refresh", None, "--enable-ssl-refresh has no effect"),
        ("a/b --engine vllm --middleware a.b", None, "--middleware goes to the engine, where"),
        ("--engine fastdeploy --model a/b --port 8180", None, "we listen only on 127.0.0.1"),
        ("--engine fastdeploy --dp 8 --engine-worker-queue-port 6077", None, "we choose free ones"),
        (
            """--engine vllm --cors-origins a -- --allowed-origins '["*"]'""",
            None,
            "our --cors-origins is set",
        ),
        ("--engine vllm", "tensor-parallel-size: 2", "--dp auto runs 4 copies"),
        ("--engine fastdeploy --share-devices", None, "limit each rank's with --num-gpu-blocks-override"),
        ("--engine fastdeploy", "router: 127.0.0.1:9000", "router has no effect"),
        ("--engine fastdeploy", "ips: 203.0.113.1,203.0.113.2", "ips has no effect"),
        ("--engine fastdeploy", "pipeline_parallel_size: 2", "has no pipeline stages"),
        ("--dp 1", "pipeline_parallel_size: 2", "ignores these keys"),
        (
            "--engine command --engine-command 'x {port}' --max-model-len 4096",
            None,
            "does not reach the server",
        ),
        ("a/b --engine vllm -tp 8 -pp 2 --distributed-executor-backend ray", None, "on your Ray cluster"),
    ],
)
def test_the_start_says_where_we_differ(line, words, file, said):
    outcome = line(words, file)
    assert outcome.code == 0 and said in outcome.err


def test_a_line_that_leaves_nothing_open_gets_no_notice(line):
    assert (
        line("""a/b --engine vllm --host 0.0.0.0 --allowed-origins '["*"]'""", FD_DP_API_KEY="k", **EIGHT).err
        == ""
    )


def test_a_template_can_pass_settings_on(line):
    outcome = line(
        "--engine command --engine-command 'x {port} {max_model_len} {tp} {pp}' --max-model-len 4k -pp 2"
    )
    assert outcome.ranks[0]["command"][2:] == ["4000", "1", "2"] and "does not reach" not in outcome.err


@pytest.fixture
def started(monkeypatch):
    """The settings of each deployment that would have started."""
    configs = []
    monkeypatch.setattr("fastdeploy_dp.launcher.start.serve", lambda cfg, *_: configs.append(cfg))
    return configs


@pytest.mark.parametrize("model", [["a/b"], ["--model", "a/b"]])
@pytest.mark.parametrize(
    ("engine", "variable", "keys"),
    [
        ("vllm", "VLLM_API_KEY", ("a,b",)),
        ("fastdeploy", "FD_API_KEY", ("a", "b")),
        ("llama", "LLAMA_API_KEY", ("a", "b")),
    ],
)
def test_the_engines_key_variable_protects_the_endpoint(cli, started, model, engine, variable, keys):
    line = ["serve", *model, "--engine", engine, "--host", "0.0.0.0"]
    cli(*line, **{variable: "a,b"}, **EIGHT)
    cli(*line, **{variable: "a,b"}, FD_DP_API_KEY="ours", **EIGHT)
    assert [(cfg.api_key, *cfg.more_api_keys) for cfg in started] == [keys, ("ours",)]


@pytest.mark.parametrize("variables", [{}, {"LLAMA_API_KEY": "k"}, {"FD_API_KEY": "k"}])
def test_all_interfaces_need_a_key_of_the_chosen_engine_or_consent(line, variables):
    outcome = line("--model a/b --engine vllm --host 0.0.0.0", **variables)
    assert outcome.code == 2 and "set FD_DP_API_KEY" in outcome.err
    assert line("--model a/b --engine vllm --host 0.0.0.0 --no-auth", **variables).ranks


def test_a_second_key_flag_means_what_the_engine_means_by_it(cli, started):
    cli("serve", "a/b", "--engine", "fastdeploy", "--api-key", "a", "--api-key", "b", **EIGHT)
    cli("serve", "--engine", "vllm", "--api-key", "old", "--api-key", "new", **EIGHT)
    assert [(cfg.api_key, *cfg.more_api_keys) for cfg in started] == [("a", "b"), ("new",)]


@pytest.mark.parametrize("engine", ["paddle", "vllm"])
def test_a_key_under_a_wrong_name_is_refused(line, engine):
    for outcome, meant in [
        (line(f"--engine {engine}", FD_DP_APIKEY="hunter2"), "FD_DP_API_KEY"),
        (line(f"--engine {engine}", FD_DP_API_TOKEN="hunter2"), "FD_DP_API_KEY"),
        (line(f"--engine {engine}", "api_token: hunter2"), "api_key"),
    ]:
        assert outcome.code == 2 and f"did you mean {meant}?" in outcome.err and "hunter2" not in outcome.err


def test_the_built_in_engine_takes_the_options_that_it_applies(cli, started, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages }}", encoding="utf-8-sig")
    (file := tmp_path / "f.yaml").write_text(
        f"chat_template: {template}\nseed: '7'\nenable_prefix_caching: no"
    )
    assert cli("serve", "--config", file).err == ""
    assert cli("serve", "--chat-template", template, "--seed", 7, "--no-enable-prefix-caching").err == ""
    template.unlink()
    assert [builtin_options(cfg) for cfg in started] == [
        BuiltinOptions("{{ messages }}", 7, False, "auto")
    ] * 2


@pytest.mark.parametrize(
    ("words", "file", "said"),
    [
        ("", "override_generation_config: {temperature: 0}", "the built-in engine cannot apply it"),
        ("-- --temp 0", None, "--temp cannot be used here"),
        ("", "generation_config: ./mine", "give auto or off"),
        ("", "chat_template: ./absent.jinja", "cannot read ./absent.jinja"),
        ("", "seed: many", "seed: expected a whole number"),
        ("--engine-bin /opt/mine", None, "name it with --engine"),
    ],
)
def test_the_built_in_engine_refuses_what_would_change_its_answers(line, words, file, said):
    outcome = line(words, file)
    assert outcome.code == 2 and said in outcome.err


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("a/b --engine vllm --max-nun-seqs 4", "did you mean --max-num-seqs?"),
        ("a/b --engine vllm --dry", "did you mean --dry-run?"),
        ("a/b --engine vllm --gpu-memory-utilisation 0.9", "did you mean --gpu-memory-utilization?"),
        ("--engine vllm --dtype half a/b", "no model is named"),
        ("--engine vllm --served-model-name x a/b", "no model is named"),
        ("--api-key k a/b", "no model is named"),
        ("a/b --engine vllm --engine-api-key k", "set FD_DP_ENGINE_API_KEY"),
        ("a/b --engine vllm --model c/d", "remove one of them"),
        ("a/b --engine vllm --uds /tmp/a", "--uds cannot be used here"),
        ("a/b --engine vllm -dp 2 --data-parallel-rank 1", "one launcher on each node"),
        ("a/b --engine vllm --headless", "add --node-rank"),
        ("a/b --engine vllm -dp 4 -dpl 3", "the same number of ranks"),
        ("a/b --engine vllm -pcp 2", "use --tp or --pp"),
        ("a/b --engine vllm -tp 16", "span more nodes with --nnodes"),
        ("a/b --engine vllm -tp 8 -pp 2", "a rank needs 16 devices"),
        ("a/b --engine vllm -tp 16 -n 2", "give --head or --master-addr"),
        ("a/b --engine vllm -tp 16 -n 3", "do not divide over 3 nodes"),
        ("--model a/b --engine vllm -tp 16 -n 4 -r 3 --head h:1", "--master-addr with the address of node 2"),
        ("--model a/b --engine vllm -tp 16 -n 4 -ep", "pass --group-size 2"),
        ("a/b --engine vllm -tp 16 -n 2 --head h:1 --splitwise-role decode", "must be mixed"),
        ("a/b --engine vllm -tp 16 -n 2 --head h:1 --distributed-executor-backend ray", "drop it"),
        ("a/b -pp 2", "has no pipeline stages"),
        ("a/b --engine fastdeploy -pp 2", "has no pipeline stages"),
        ("a/b --engine fastdeploy --max-model-len auto", "give a number of tokens"),
        ("a/b --engine fastdeploy -tp 8 --ips 127.0.0.1,127.0.0.2", "fills each node with 8"),
        ("a/b --engine fastdeploy --num-servers 3 --ports 8001,8002", "make them agree"),
        ("a/b --engine fastdeploy --num-servers 2 --metrics-ports 9001", "give one per rank"),
        ("a/b --engine fastdeploy --num-servers 2 --metrics-ports 9001,9001", "reaches port 9001"),
        ("--engine command --engine-command 'x {port} {max_num_seqs}'", "give --max-num-seqs a value"),
    ],
)
def test_what_cannot_work_is_refused_with_the_remedy(line, words, said):
    outcome = line(words)
    assert outcome.code == 2 and said in outcome.err and not outcome.out


def test_all_problems_are_reported_at_once(line):
    words = "a/b --engine vllm -tp two --max-nun-seqs 4 --grpc --port"
    outcome = line(words, "dpp: 2\nseed: 1\nmax-model-len: long", FD_DP_ROUTING="best")
    heading, *problems = outcome.err.splitlines()
    causes = "--tp", "--max-nun-seqs;", "--grpc", "--port", "line 1", "line 3", "FD_DP_ROUTING"
    assert heading == f"error: {len(causes)} problems:"
    assert [sum(cause in problem for problem in problems) for cause in causes] == [1] * len(causes)


def test_a_file_of_nothing_but_problems_is_given_up(line):
    outcome = line("", "\n".join(["dp: 1"] * 5000))
    assert outcome.err.startswith("error: at least 20 problems:") and outcome.err.count("\n") == 21


def test_vllms_data_parallel_lines_for_two_nodes(line):
    shared = "a/b --engine vllm -dp 4 -tp 4 -ep -dpl 2 -dpa 10.0.0.1 -dpp 13345"
    first, second = line(shared).ranks, line(f"{shared} --headless --data-parallel-start-rank 2").ranks
    assert [flags(rank)["--data-parallel-rank"] for rank in (*first, *second)] == ["0", "1", "2", "3"]
    assert "--headless" not in flags(second[0]) and flags(second[0])["-dpp"] == "13345"


def test_nodes_that_the_user_starts_are_left_to_vllm(line):
    (rank,) = line("--engine vllm --tp 8 -- -pp 2 --nnodes 2 --master-addr 10.0.0.1").ranks
    assert {"--pipeline-parallel-size": "2", "--nnodes": "2"}.items() <= flags(rank).items()


def test_fastdeploys_api_server_line_and_file_are_one_rank(line):
    words = "--engine fastdeploy --model a/b --port 8180 --engine-worker-queue-port 8181 --metrics-port 8182"
    (rank,) = line(
        f"{words} --no-auth -tp 2 --quantization wint4 --enable-mm --lm_head-fp32 --workers 2"
    ).ranks
    assert flags(rank)["--metrics-port"] == "8182" and rank["command"][-4:-2] == [
        "--enable-mm",
        "--lm_head-fp32",
    ]
    assert (
        len(line("--engine fastdeploy", "engine_worker_queue_port: 6100\ntensor_parallel_size: 2").ranks) == 1
    )


def test_fastdeploys_multi_api_server_line(cli, line):
    words = (
        "--engine fastdeploy --num-servers 2 --ports 1811,1822 --metrics-ports 3101,3201 --args --model a/b"
    )
    words += (
        " --data-parallel-size 2 --enable-expert-parallel --engine-worker-queue-port 25611,25621 --no-auth"
    )
    names = "--local-data-parallel-id", "--metrics-port", "--engine-worker-queue-port"
    assert [[flags(rank)[name] for name in names] for rank in line(words).ranks] == [
        ["0", "3101", "25611,25621"],
        ["1", "3201", "25611,25621"],
    ]
    assert "ports 1811,1822" in cli("serve", "--dry-run", *words.split()).out
    assert (
        "ports 8000,8002"
        in cli("serve", "--dry-run", "--engine", "fastdeploy", "--args", "--model", "a/b").out
    )


def test_fastdeploys_nodes_find_their_place_and_their_group_in_ips(line):
    (rank,) = line(
        "--engine fastdeploy --model a/b -tp 16 --ips 203.0.113.1,203.0.113.2,203.0.113.3,127.0.0.1"
    ).ranks
    assert (rank["rank"], rank["group"], len(rank["devices"])) == (3, 1, 8)
    expected = {"--ips": "203.0.113.3,127.0.0.1", "--tensor-parallel-size": "16", "--data-parallel-size": "1"}
    assert expected.items() <= flags(rank).items()


def test_each_model_of_a_list_has_its_own_engines_options(line):
    file = "engine: vllm\nmodels:\n- model: a/b\n  engine_args: -pp 2 --revision v1\n- model: c/d"
    first, second = line("--enforce-eager", file).ranks
    assert (len(first["devices"]), flags(first)["--revision"]) == (2, "v1")
    assert "--revision" not in flags(second) and "--enforce-eager" in flags(second)


@pytest.mark.parametrize("engine", ["vllm", "fastdeploy", "command"])
def test_a_programs_engine_arguments_name_the_revision(engine):
    given = Config(engine=engine, engine_command="x {port} {model}", engine_args="--revision v1 --seed 1")
    cfg, _ = translate_config(given)
    assert cfg.revision == "v1" and cfg.engine_args[-2:] == ("--seed", "1")
    assert translate_config(cfg)[0] == cfg


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The variables of a machine whose only programs are those that a test puts into tmp_path."""
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    return {"PATH": str(tmp_path)}


def test_an_installed_vllm_gets_the_gpus_and_its_own_flags_by_default(line, tmp_path, installed):
    vllm_program(tmp_path)
    outcome = line("--model a/b --enforce-eager", **installed, **FOUR)
    assert "--engine auto chose vllm" in outcome.err
    assert [(rank["device"], rank["command"][-1]) for rank in outcome.ranks] == [
        ("gpu", "--enforce-eager")
    ] * 4
    for words, gpus in [("--dp 1", {}), ("--device cpu", FOUR), ("--quantization int8", FOUR)]:
        assert "command" not in line(words, **installed, **gpus).ranks[0]
    assert "url" in line("--attach 127.0.0.1:1", **installed, **FOUR).ranks[0]


@pytest.mark.parametrize(("install", "engine"), [(vllm_program, "vllm"), (fastdeploy_python, "fastdeploy")])
def test_an_engines_program_implies_the_engine(line, tmp_path, install, engine):
    outcome = line(f"--dp 1 --engine-bin {install(tmp_path)}", CUDA_VISIBLE_DEVICES="")
    assert f"--engine auto chose {engine}" in outcome.err and "command" in outcome.ranks[0]


@pytest.mark.parametrize(
    ("words", "program"),
    [
        ("./m.GGUF -ngl 99", "llama-server"),
        ("--model a/b-GGUF:Q8_0", "llama-server"),
        ("--engine-command 'mine {port}'", "mine"),
    ],
)
def test_a_gguf_model_or_a_template_implies_the_engine(line, words, program):
    assert line(words).ranks[0]["command"][0] == program


def test_gpus_that_nothing_can_use_stay_out_of_the_plan_and_get_a_remedy(cli, installed):
    variables = {**installed, **FOUR}
    outcome = cli("serve", "--model", "a/b", "--dry-run", "--json", "--api-key", "k", "hunter2", **variables)
    assert {rank["device"] for rank in outcome.ranks} == {"cpu"} and "running on the CPU" in outcome.err
    advice = outcome.err.partition("to use the GPUs, run: ")[2].splitlines()[0]
    install, _, command = advice.rpartition(" && ")
    assert install == "pip install vllm" and "hunter2" not in advice
    assert [rank["command"][0] for rank in cli(*shlex.split(command)[1:], **variables).ranks] == ["vllm"] * 4


def test_help_opens_with_examples_that_work(cli, plan, tmp_path, monkeypatch):
    text = cli("serve", "--help").out
    examples = [
        shlex.split(each)[2:] for each in text.splitlines() if each.startswith("  fastdeploy-dp serve")
    ]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.yaml").write_text("tensor_parallel_size: 2")
    assert len(examples) == 4 and text.index("examples:") < text.index("--config FILE")
    assert all(plan(*words, **EIGHT).ranks for words in examples)


def test_the_manuals_lines_give_a_plan(plan):
    text = (ROOT / "docs/switching.md").read_text()
    lines = [shlex.split(each)[2:] for each in text.splitlines() if each.startswith("fastdeploy-dp serve")]
    assert [len(plan(*words, FD_DP_API_KEY="k", **EIGHT).ranks) for words in lines] == [
        4,
        8,
        1,
        8,
        8,
        1,
        2,
        1,
        2,
    ]


def test_a_containers_extra_arguments_can_ask_for_an_expert_parallel_group(line):
    extra = "--data-parallel-size 8 --enable-expert-parallel"
    ranks = line("--engine vllm --from-env", MODEL_NAME="a/b", EXTRA_VLLM_ARGS=extra, **EIGHT).ranks
    assert [rank["group_size"] for rank in ranks] == [8] * 8


def test_a_file_among_the_engines_arguments_counts_too(line, tmp_path):
    (file := tmp_path / "f.yaml").write_text("revision: v1\ntensor-parallel: 4\nmax-num-seqs: 5\nseed: 1")
    (rank,) = line(f"--engine vllm --dp 1 --max-num-seqs 6 -- --config {file}").ranks
    expected = {"--revision": "v1", "--tensor-parallel-size": "4", "--max-num-seqs": "6", "--seed": "1"}
    assert expected.items() <= flags(rank).items() and "--config" not in flags(rank)


def test_a_flag_overrides_the_files_quantization(line):
    (rank,) = line("a/b --engine vllm -q fp8", "quantization: awq\nno-async-scheduling: false").ranks
    assert "fp8" in rank["command"] and not {"awq", "--no-no-async-scheduling"} & set(rank["command"])


@pytest.mark.parametrize(
    ("words", "file"),
    [
        ("--engine vllm --engine-args '--dtype=half --enforce-eager'", None),
        ("--engine vllm --served-model-name x -- --served-model-name x y", None),
        ("--engine vllm", "ssl_ciphers: ''\nload_format: auto"),
        ("--engine fastdeploy", "ips: ''"),
    ],
)
def test_lines_and_files_without_a_positional_model_give_a_rank_for_each_gpu(line, words, file):
    assert len(line(words, file).ranks) == 8


@pytest.mark.parametrize(
    "ports", ["cache_queue_port: 5566", "splitwise_role: prefill\nrdma_comm_ports: 1,2,3,4"]
)
def test_any_list_with_one_servers_ports_gives_one_rank(line, ports):
    assert len(line("--engine fastdeploy", f"tensor_parallel_size: 4\n{ports}").ranks) == 1
