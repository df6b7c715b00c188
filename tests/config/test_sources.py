import pickle
import re
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
import yaml

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.settings import SETTINGS, RoleConfig, flag
from fastdeploy_dp.config.sources import load_config, unused_settings


def test_flags_beat_variables_which_beat_the_file(tmp_path):
    (file := tmp_path / "config.yaml").write_text("dp: 2\ntp: 2\nport: 9002")
    environ = {"FD_DP_DATA_PARALLEL_SIZE": "3", "FD_DP_TP": "3"}
    cfg = load_config({"dp": "4"}, environ, str(file))
    assert (cfg.dp, cfg.tp, cfg.port, cfg.host) == (4, 3, 9002, "127.0.0.1")


def test_empty_and_plain_variables_are_not_read():
    assert load_config({}, {"FD_DP_DP": " ", "PORT": "1", "MODEL_NAME": "other"}) == Config()


def test_fastdeploys_variable_turns_on_a_server_per_rank():
    environ = {"FD_ENABLE_MULTI_API_SERVER": "1"}
    assert load_config({}, environ).multi_api_server
    assert not load_config({}, environ | {"FD_DP_MULTI_API_SERVER": "0"}).multi_api_server


def test_a_role_flag_keeps_the_rest_of_the_files_section(tmp_path):
    (file := tmp_path / "config.yaml").write_text("prefill: {tensor-parallel-size: 2}\ndecode: 3")
    cfg = load_config({"prefill": "4"}, {}, str(file))
    assert (cfg.prefill, cfg.decode) == (RoleConfig(4, 2), RoleConfig(3))


def test_a_bad_variable_is_named():
    with pytest.raises(ConfigError, match=r"FD_DP_PORT: expected a whole number .* got 'tcp:80'"):
        load_config({}, {"FD_DP_PORT": "tcp:80"})


def test_a_misspelt_variable_gets_a_suggestion():
    environ = {"FD_DP_MODLE": "x", "FD_DP_DRYRUN": "1", "FD_DP_CONFIG": "a.yaml", "FD_DP_URL": "x"}
    assert unused_settings(Config(), environ) == [
        "FD_DP_DRYRUN is not a setting; did you mean FD_DP_DRY_RUN?",
        "FD_DP_MODLE is not a setting; did you mean FD_DP_MODEL?",
    ]


@pytest.mark.parametrize("ports", ["1,2", " 1, 2, ", "[1, 2]", [1, "2"], (1, 2.0)])
def test_a_list_has_several_forms(ports):
    assert Config(ports=ports).ports == (1, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dp", 0),
        ("dp", "2.5"),
        ("dp", True),
        ("dp", 1025),
        ("port", 65536),
        ("ports", "1,,2"),
        ("ports", "0"),
        ("model", ""),
        ("model", "a\nb"),
        ("model", ["a", "b"]),
        ("engine", "torch"),
        ("share_devices", "maybe"),
        ("stall_timeout", "0"),
        ("stall_timeout", "nan"),
        ("stall_timeout", "inf"),
        ("prefill", {"dp": 1, "pp": 2}),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(name, value):
    with pytest.raises(ConfigError, match=f"^{flag(name)}: expected"):
        Config(**{name: value})


def test_the_key_is_never_shown():
    assert "hunter" not in repr(Config(api_key="hunter2", engine_options={"password": "hunter2"}))
    with pytest.raises(ConfigError) as refusal:
        Config(api_key="hunter 2")
    assert "hunter" not in str(refusal.value)


def test_none_means_the_default():
    assert Config(**dict.fromkeys(SETTINGS)) == Config()


def test_a_config_is_frozen_and_survives_copying():
    cfg = Config(prefill=2, decode={"dp": 1, "tp": 2}, ports="1,2,3", engine_options={"seed": 1})
    assert replace(cfg) == cfg == pickle.loads(pickle.dumps(cfg))
    with pytest.raises(FrozenInstanceError):
        cfg.dp = 2


def test_the_manual_has_a_row_for_every_setting():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    section = manual.partition("\n## Settings\n")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == sorted(SETTINGS)


def test_a_stored_file_with_every_released_key_opens_and_each_key_is_a_variable_too():
    file = Path(__file__).with_name("stored.yaml")
    written, cfg = yaml.safe_load(file.read_text()), load_config({}, {}, str(file))
    assert cfg == Config(**written)
    assert [name for name in written if getattr(cfg, name) == getattr(Config(), name)] == []
    plain = {name: value for name, value in written.items() if not isinstance(value, (dict, list))}
    variables = {f"FD_DP_{name.upper()}": str(value) for name, value in plain.items()}
    assert load_config({}, variables) == Config(**plain)
