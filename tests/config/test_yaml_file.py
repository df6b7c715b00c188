import pytest

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.sources import load_config

PLAIN = "dp: 2\nports: 8100,8101\nshare_devices: true\nserved_model_name: café\n"


@pytest.fixture
def load(tmp_path):
    def load(content):
        file = tmp_path / "config.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config({}, {}, str(file))

    return load


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        ("\ufeff" + PLAIN).encode("utf-16-be"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "  # why\n\n"),
        f"---\n{PLAIN}...\n",
        PLAIN.replace("dp", "Data-Parallel-Size").replace("true", "YES"),
        PLAIN.replace("dp", "--dp"),
        PLAIN.replace("2", '"2"'),
        PLAIN.replace("2", "2.0"),
        PLAIN.replace("8100,8101", "['8100', 8101]"),
        PLAIN.replace("8100,8101", "\n  - 8100\n  - 8101"),
        PLAIN + "api_key:\nlog_dir: null\n",
        '{"dp": 2, "ports": [8100, 8101], "share_devices": true, "served_model_name": "caf\\u00e9"}',
    ],
)
def test_a_file_means_the_same_however_it_was_saved(load, content):
    assert load(content) == Config(dp=2, ports=(8100, 8101), share_devices=True, served_model_name="café")


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content) == Config()


def test_text_is_not_taken_for_a_number(load):
    cfg = load("api_key: 0123\nrevision: 1.10\nserved_model_name: no\nport: 010")
    assert (cfg.api_key, cfg.revision, cfg.served_model_name, cfg.port) == ("0123", "1.10", "no", 10)


def test_engine_keys_keep_their_types(load):
    cfg = load("gpu-memory-utilization: 0.9\nmoe_config: {a: [1, true]}\nengine_options: {modle: x}")
    assert cfg.engine_options == {"gpu_memory_utilization": 0.9, "moe_config": {"a": [1, True]}, "modle": "x"}


def test_a_no_break_space_separates_arguments_unless_it_is_quoted(load):
    assert load("engine_args: --a\u00a0b '#\u00a0c' #d").engine_args == ("--a", "b", "#\u00a0c")


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(9))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tp: 1\ndata_paralel_size: 2", "line 2: unknown key .* did you mean data_parallel_size"),
        ("gpu_memory_utilisation: 0.9", "did you mean gpu_memory_utilization"),
        ("dp: 1\ndata_parallel_size: 2", "line 2: dp is also set on line 1"),
        ("tp: 1\ndp: many", "line 2: dp: expected a whole number"),
        ("prefill: {dp: 1, tp: x}", "line 1: prefill: tp: expected a whole number"),
        ("dp: [1, 2]", "expected a whole number"),
        ("- dp: 2", "key: value"),
        ("dp=2", "key: value"),
        ("prefill:\n\tdp: 2", "line 2: not valid YAML"),
        ("dp: 1\n---\ndp: 2", "single document"),
        ("dp:\u00a02\ntp: 1", "no-break spaces"),
        ("<<: {dp: 2}", "plain name"),
        ("[a, b]: 2", "plain name"),
        ("since: 2025-13-45", "put it in quotes"),
        ("hook: !!python/name:os.getcwd", "not valid YAML"),
        (b"model: caf\xe9\n", "save it as UTF-8"),
        pytest.param("#" * (257 << 10), "over 256 KiB", id="huge"),
        pytest.param("a: " + "[" * 17 + "]" * 17, "nests over", id="deep"),
        pytest.param("a:\n" + "- " * 2000 + "x", "nests over", id="deeper than the stack"),
        pytest.param("a: &a [*a]", "nests over", id="cycle"),
        pytest.param(ALIAS_BOMB, "holds over", id="aliases"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


@pytest.mark.parametrize(
    "line",
    [
        'api_key: "hunter2',
        "api_key: hunter 2",
        "api_kye: hunter2",
        "api_key: *hunter2",
        "api_key:hunter2",
        "prefill: {tp: x, env: {HF_TOKEN: hunter2}}",
    ],
)
def test_an_error_does_not_quote_the_key(load, line):
    with pytest.raises(ConfigError) as refusal:
        load(f"dp: 1\n{line}\n")
    assert "hunter" not in str(refusal.value)


def test_a_folder_is_not_a_file(tmp_path):
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config({}, {}, str(tmp_path))
