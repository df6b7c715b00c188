"""SageMaker's pure parts: its variables, its model folder, and the kinds of body."""

import pytest

from fastdeploy_dp.config.sources import load_config
from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.platforms.sagemaker.kinds import route_for
from fastdeploy_dp.platforms.sagemaker.settings import check, presets


def configure(run_script=False, **environ):
    cfg = load_config({}, environ, from_env=True, presets=presets(environ, {}, run_script=run_script))
    check(cfg, environ, run_script=run_script)
    return cfg


def test_the_defaults_are_the_platforms():
    cfg = configure()
    assert (cfg.model, cfg.host, cfg.port) == ("/opt/ml/model", "0.0.0.0", 8080)


def test_the_platforms_port_beats_a_plain_variable_but_not_ours():
    assert configure(SAGEMAKER_BIND_TO_PORT="9000", PORT="1").port == 9000
    assert configure(SAGEMAKER_BIND_TO_PORT="9000", FD_DP_PORT="1").port == 1


def test_vllm_variables_become_our_settings_or_the_engines_flags():
    cfg = configure(
        SM_VLLM_TENSOR_PARALLEL_SIZE="2",
        SM_VLLM_ENABLE_EXPERT_PARALLEL="",
        SM_VLLM_MAX_MODEL_LEN=" 4096\r",
        SM_VLLM_ENABLE_LORA="",
        SM_VLLM_ENFORCE_EAGER="True",
        SM_VLLM_LIMIT_MM_PER_PROMPT='{"image": 2}',
    )
    assert (cfg.tp, cfg.enable_expert_parallel, cfg.max_model_len) == (2, True, 4096)
    assert cfg.engine_options == {
        "enable_lora": True,
        "enforce_eager": True,
        "limit_mm_per_prompt": '{"image": 2}',
    }


@pytest.mark.parametrize(
    ("files", "model"),
    [
        (["config.json", "draft/config.json"], ""),
        (["export/config.json"], "export"),
        (["small.gguf"], "small.gguf"),
        (["model.py"], None),
    ],
)
def test_the_model_is_found_in_the_folder_or_else_named(tmp_path, files, model):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    cfg = configure(SAGEMAKER_MODEL_PATH=str(tmp_path), HF_MODEL_ID="org/name")
    assert cfg.model == ("org/name" if model is None else str(tmp_path / model))


@pytest.mark.parametrize(
    "name",
    [
        "SAGEMAKER_BIND_TO_PORT",
        "SAGEMAKER_SAFE_PORT_RANGE",
        "SAGEMAKER_SESSIONS_EXPIRATION",
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS",
        "SM_VLLM_MAX_NUM_SEQS",
    ],
)
def test_a_bad_variable_is_named_before_anything_starts(name):
    with pytest.raises(ConfigError, match=f"^{name}: expected"):
        configure(**{name: "many"})


def test_a_place_for_sessions_that_is_no_folder_is_refused():
    with pytest.raises(ConfigError, match=r"^SAGEMAKER_SESSIONS_PATH: "):
        configure(SAGEMAKER_ENABLE_STATEFUL_SESSIONS="true", SAGEMAKER_SESSIONS_PATH=f"{__file__}/sessions")


def test_opting_in_to_a_script_that_is_not_there_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"there is no .*/model\.py"):
        configure(run_script=True, SAGEMAKER_MODEL_PATH=str(tmp_path))


@pytest.mark.parametrize(
    ("fields", "tasks", "route"),
    [
        ("messages prompt", "generate embed", "/v1/chat/completions"),
        ("messages", "embed", "/v1/embeddings"),
        ("input", "generate embed", "/v1/embeddings"),
        ("input", "classify score", "/classify"),
        ("query documents", "rerank score", "/v1/rerank"),
        ("queries documents", "rerank score", "/v1/score"),
        ("text_1 text_2", "embed score", "/v1/score"),
    ],
)
def test_the_kind_follows_the_fields_and_the_model(fields, tasks, route):
    assert route_for(set(fields.split()), set(tasks.split())) == route


def test_half_a_kind_names_the_missing_field():
    with pytest.raises(ApiError, match=r"^documents: is missing .* accepts rerank \(query and documents\)$"):
        route_for({"query"}, {"rerank"})
