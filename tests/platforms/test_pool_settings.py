import os

import pytest

from fastdeploy_dp import ConfigError, ServerPool
from fastdeploy_dp.platforms.pool_settings import read_pool_settings
from tests.external.doubles import vllm_program


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicas": 0}, "replicas: expected a whole number from 1 to 1024, or auto, got 0"),
        ({"tp_size": "two"}, "tp_size: expected a whole number"),
        ({"cpu_per_replica": -1}, "cpu_per_replica: expected a number of cores"),
        ({"placement_strategy": "tight"}, "placement_strategy: expected one of strict_pack"),
        ({"placement_timeout": 0}, "placement_timeout: expected a number of seconds"),
        ({"base_port": 70000}, "base_port: expected a whole number from 0 to 65535"),
        ({"replica": 2}, "did you mean replicas"),
        ({"gpu_memory_utilization": 0.9}, "engine_args"),
        ({"host": "0.0.0.0"}, "give it an api_key"),
        ({"dp": 2}, "use replicas"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "1"}}, "device_ids"),
        ({"env": "hunter2"}, "env: expected NAME=VALUE pairs$"),
        ({"allowed_local_media_path": "/data"}, "for the engines vllm and llama"),
        ({"ray_address": "auto", "device_ids": [0]}, "device_ids does not go with ray_address"),
    ],
)
def test_a_bad_argument_is_refused_by_its_name_before_anything_starts(settings, message):
    with pytest.raises(ConfigError, match=message):
        ServerPool(**settings)


def test_the_placeholder_key_is_no_key(caplog, monkeypatch):
    monkeypatch.delenv("FD_DP_API_KEY", raising=False)
    assert ServerPool(api_key="EMPTY").api_key is None
    assert "taken to mean no key" in caplog.text
    monkeypatch.setenv("FD_DP_API_KEY", "sesame")
    assert ServerPool(api_key="EMPTY").api_key == "sesame"


def test_on_ray_the_clusters_gpus_choose_the_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(vllm_program(tmp_path)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    on_ray = {"ray_address": "auto"}
    assert read_pool_settings(on_ray).cfg.engine == "vllm"
    assert read_pool_settings(on_ray, ray_has_gpus=False).cfg.engine == "paddle"
    assert read_pool_settings({}).cfg.engine == "paddle"


def test_replicas_ports_must_exist_and_be_their_own():
    settings = read_pool_settings({"base_port": 65534, "port": 65535})
    assert settings.rank_ports(1) == (65534,)
    with pytest.raises(ConfigError, match="also a replica's"):
        settings.rank_ports(2)
    with pytest.raises(ConfigError, match="reach port 65536"):
        settings.rank_ports(3)


def test_paths_reach_rays_workers_whole_and_the_models_name_stays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("weights")
    paths = {"model": "weights", "engine_bin": "env/vllm", "log_dir": "logs", "allowed_local_media_path": "."}
    cfg = read_pool_settings(
        {**paths, "engine": "vllm", "engine_args": "--seed 1", "ray_address": "auto"}
    ).cfg
    assert (cfg.model, cfg.served_model_name) == (f"{tmp_path}/weights", "weights")
    assert (cfg.engine_bin, cfg.log_dir) == (f"{tmp_path}/env/vllm", f"{tmp_path}/logs")
    assert cfg.engine_args == ("--seed", "1", "--allowed-local-media-path", str(tmp_path))
