import pytest

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.changes import restarts_ranks
from fastdeploy_dp.ipc.cluster import Changes
from fastdeploy_dp.launcher.changes import apply_changes, combine, describe_engine_flags, read_engine_flags

CFG = Config(engine="vllm", engine_args="--temp 0 --top_k=5 --no-mmap", engine_options={"dtype": "half"})


def merge_engine_args(cfg, given, removed):
    flags = read_engine_flags(cfg, given, removed)
    new = apply_changes(cfg, Changes({}, flags))
    return {name: getattr(new, name) for name in ("engine_args", "engine_options")}, list(
        describe_engine_flags(cfg, flags)
    )


def test_each_node_keeps_its_own_flags_through_several_rolling_restarts():
    changes = combine(Changes({}, read_engine_flags(CFG, ["--top-k", "20"], [])), Changes({}, {"temp": ()}))
    worker = Config(engine="vllm", engine_args="--temp 0 --own-flag")
    assert apply_changes(worker, changes).engine_args == ("--own-flag", "--top-k", "20")


def test_flags_that_are_not_named_stay_and_the_difference_is_shown():
    settings, shown = merge_engine_args(CFG, ["--top-k", "20", "--mmap", "--hf-token", "hunter2"], [])
    assert settings == {
        "engine_args": ("--temp", "0", "--top-k", "20", "--mmap", "--hf-token", "hunter2"),
        "engine_options": CFG.engine_options,
    }
    assert shown == [
        "engine flag: --top_k=5 -> --top-k 20",
        "engine flag: --no-mmap -> --mmap",
        "engine flag: unset -> --hf-token '***'",
    ]


def test_a_flag_of_the_line_or_of_the_file_can_be_removed():
    settings, shown = merge_engine_args(CFG, [], ["--temp", "dtype"])
    assert settings["engine_args"] == ("--top_k=5", "--no-mmap") and "dtype" not in settings["engine_options"]
    assert shown == ["engine flag: --temp 0 -> unset", "engine flag: --dtype half -> unset"]


@pytest.mark.parametrize(
    ("cfg", "given", "removed", "reason"),
    [
        (CFG, [], ["--tmp"], "no flag --tmp; it has --dtype"),
        (CFG, ["20"], [], "must begin with a flag"),
        (Config(engine="paddle"), ["--temp", "0"], [], "no flags of its own"),
    ],
)
def test_what_cannot_be_merged_is_refused(cfg, given, removed, reason):
    with pytest.raises(ConfigError, match=reason):
        merge_engine_args(cfg, given, removed)


@pytest.mark.parametrize(
    ("engine", "change", "restarts"),
    [
        ("paddle", {"engine_options": {"enable_prefix_caching": False}}, True),
        ("paddle", {"engine_options": {"for_another_engine": 1}}, False),
        ("vllm", {"engine_options": {"dtype": "half"}}, True),
        ("vllm", {"otlp_traces_endpoint": "http://127.0.0.1:4318"}, False),
    ],
)
def test_only_options_that_ranks_act_on_restart_them(engine, change, restarts):
    assert (
        restarts_ranks("engine_options", Config(engine=engine), Config(engine=engine, **change)) == restarts
    )
