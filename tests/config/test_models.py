import re

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.config.plan import Host, make_plan
from fastdeploy_dp.config.settings import model_configs
from fastdeploy_dp.config.sources import load_config

HOST = Host("host", tuple("0123"), 4, 1 << 40, tuple("01234567"))


def load(tmp_path, text):
    (tmp_path / "models.yaml").write_text(text)
    return load_config({}, {}, str(tmp_path / "models.yaml"))


def test_an_entry_inherits_the_settings_outside_the_list_but_not_a_name(tmp_path):
    cfg = load(
        tmp_path,
        """
        engine: vllm
        dtype: half
        served_model_name: stray
        models:
          - {model: org/a, Served-Model-Name: [a, "1.10"], data_parallel_size: "2", seed: 1}
          - {model: org/b, engine: llama}
        """,
    )
    a, b = model_configs(msgspec.json.decode(msgspec.json.encode(cfg), type=Config))
    assert (a.names, a.engine, a.dp, a.engine_options) == (
        ("a", "1.10"),
        "vllm",
        2,
        {"dtype": "half", "seed": 1},
    )
    assert (b.names, b.engine, b.dp) == (("org/b",), "llama", 1)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2)), min_size=2, max_size=4))
def test_models_get_devices_ranks_and_groups_of_their_own_or_are_refused(sizes):
    cfg = Config(
        engine="vllm", models=[{"model": str(n), "dp": dp, "tp": tp} for n, (dp, tp) in enumerate(sizes)]
    )
    if sum(dp * tp for dp, tp in sizes) > 8:
        with pytest.raises(ConfigError, match="the other models leave"):
            make_plan(cfg, HOST)
        return
    ranks = make_plan(cfg, HOST).ranks
    assert [(r.rank, r.local_rank, r.group) for r in ranks] == [(n, n, n) for n in range(len(ranks))]
    assert [(r.model, len(r.devices)) for r in ranks] == [
        (n, tp) for n, (dp, tp) in enumerate(sizes) for _ in range(dp)
    ]
    devices = [device for rank in ranks for device in rank.devices]
    assert len(set(devices)) == len(devices)


def test_a_model_that_names_its_devices_gets_them():
    cfg = Config(engine="vllm", models=[{"model": "a", "dp": 2}, {"model": "b", "device_ids": "0"}])
    assert [rank.devices for rank in make_plan(cfg, HOST).ranks] == [("1",), ("2",), ("0",)]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("models: [a, b]", "expected a list whose entries each have `model`"),
        ("models: [{dp: 2}]", "entry 1 has no `model`"),
        ("models: [{model: a}, {model: b, port: 1}]", "entry 2: port is not a setting of one model"),
        ("models:\n- model: a\n  dp: many", "line 3: dp: expected a whole number"),
        ("models: [{model: a, dp: AUTO}]", "dp cannot be auto"),
        ("models: [{model: a}, {model: b, served_model_name: [b, a]}]", "2 entries are named a"),
        ("head: 127.0.0.1:1\nmodels: [{model: a}, {model: b}]", "cannot be combined with --head"),
    ],
)
def test_a_bad_list_is_refused_with_the_place(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=re.escape(problem)):
        make_plan(load(tmp_path, text), HOST)


def test_a_node_that_serves_the_api_waits_for_its_head_without_a_deadline():
    assert load_config({"serve_api": True}, {}).head_timeout == 0
    assert load_config({"serve_api": True}, {"FD_DP_HEAD_TIMEOUT": "600"}).head_timeout == 600
