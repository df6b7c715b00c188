import json

import pytest

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.launcher.release import sampling_notice
from harness.deployment import wait_for
from harness.tiny_models import write_tiny_model

AUTO = Config(generation_config="auto")


def write(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_the_notice_is_printed_once_and_the_defaults_stay(launch, tmp_path):
    model = write(write_tiny_model(tmp_path), temperature=0.6, top_k=1, top_p=1.0, min_p=None)
    deployment = launch("--dp", 2, "--api-server-count", 2, "--reasoning-parser", "qwen3", model=model)
    assert deployment.output.count("recommends temperature 0.6, top_k 1; pass --generation-config auto") == 1
    wait_for(lambda: "--reasoning-parser has no effect" in deployment.output)  # this model has no tags
    assert len({choice["text"] for choice in deployment.complete(n=4, seed=1).json()["choices"]}) > 1


def test_there_is_no_notice_without_a_difference_or_once_the_user_has_chosen(tmp_path):
    assert sampling_notice(Config(), tmp_path) is None
    assert sampling_notice(Config(), write(tmp_path, temperature=1, do_sample=True)) is None
    write(tmp_path, temperature=0.6)
    chosen = [AUTO, Config(generation_config="vllm"), Config(engine="vllm")]
    assert [sampling_notice(cfg, tmp_path) for cfg in chosen] == [None] * 3


def test_a_bad_value_stops_the_start_only_if_it_would_be_used(tmp_path):
    assert sampling_notice(Config(), write(tmp_path, top_p=95)) is None
    with pytest.raises(ConfigError, match=r"generation_config.json has a bad value: .*top_p"):
        sampling_notice(AUTO, tmp_path)
