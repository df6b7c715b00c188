import json

import pytest

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.gateway.builtin.prompts import PromptBuilder
from fastdeploy_dp.gateway.protocols.requests import ChatRequest
from harness.tiny_models import write_tiny_model
from tests.gateway.clients import HELLO


@pytest.fixture
def sampling(tmp_path):
    def sampling(recommended, settings=None, **fields):
        (write_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(recommended))
        prompts = PromptBuilder(tmp_path, Config(**settings or {}))
        request = prompts.read_request({"messages": HELLO, **fields}, ChatRequest)
        return prompts.prepare(request).sequences[0].sampling

    return sampling


def test_the_models_defaults_apply_unless_the_request_has_its_own(sampling):
    recommended = {"temperature": 0.6, "top_k": 1, "min_p": None, "max_new_tokens": 70}
    usual, own = sampling(recommended), sampling(recommended, top_k=0, max_tokens=90)
    assert (usual.temperature, usual.top_k, usual.max_tokens) == (0.6, 1, 70)
    assert (own.temperature, own.top_k, own.max_tokens) == (0.6, 0, 90)
    assert sampling({"max_new_tokens": 10**6}).max_tokens < 8192


def test_a_model_that_does_not_sample_is_greedy_by_default(sampling):
    recommended = {"do_sample": False, "temperature": 0.6}
    assert (sampling(recommended).temperature, sampling(recommended, temperature=2).temperature) == (0, 2)


def test_a_bad_value_is_refused_only_if_it_would_be_used(sampling):
    assert sampling({"top_p": 95}, {"generation_config": "off"}).top_p == 1
    with pytest.raises(ConfigError, match=r"generation_config.json has a bad value: .*top_p"):
        sampling({"top_p": 95})
