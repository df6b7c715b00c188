"""What the built-in engine does for a deployment that was given no flag for it."""

import numpy as np
import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.gateway.builtin.prompts import PromptBuilder
from fastdeploy_dp.gateway.protocols.requests import CompletionRequest
from harness.tiny_models import edit_tensors, write_tiny_model
from tests.gateway.clients import HELLO, error_of

ALICE, BOB = ({"authorization": f"Bearer {name}-0123456789abcdef"} for name in ("alice", "bob"))
SECRET = "Nobody else may know that my PIN is 4711, or anything else that I have to say here. " * 2


def with_nan(folder, tensor, row=..., seed=0):
    model = write_tiny_model(folder, seed=seed, tie_word_embeddings=False)
    return edit_tensors(model, lambda tensors: tensors[tensor][row].fill(np.nan))


@pytest.fixture(scope="module")
def served(launch_shared, tmp_path_factory):
    """Token 1 makes its model produce NaN."""
    folder = tmp_path_factory.mktemp("defaults")
    (folder / "keys").write_text("alice alice-0123456789abcdef\nbob bob-0123456789abcdef\n")
    model = with_nan(folder / "first", "model.embed_tokens.weight", 1)
    deployment = launch_shared("--dp", 2, "--api-key-file", folder / "keys", model=model)
    deployment.headers, deployment.model = ALICE, str(model)
    return deployment


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_key_names_share_no_cached_prefix(served, path):
    def cached(key, **fields):
        turns = [{"role": "user", "content": path + SECRET}]
        body = {"messages": turns, "max_tokens": 1}
        if path == "/v1/responses":
            body = {"input": turns, "max_output_tokens": 1}
        usage = served.post(path, body | fields, headers=key).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert cached(ALICE) == 0 < cached(ALICE)
    assert [cached(BOB, cache_salt=salt) for salt in ("", "alice", '["alice", ""]')] == [0, 0, 0]


def test_logits_that_are_not_finite_fail_the_request(served):
    assert error_of(served.complete(prompt=[5, 1], logprobs=1), 500)["code"] == "non_finite_logits"
    assert error_of(served.complete(prompt=[5], logit_bias={1: 100}), 500)["code"] == "non_finite_logits"
    assert served.complete(prompt=[5], max_tokens=1).ok


def test_a_rolling_change_refuses_weights_with_nan(served, tmp_path):
    before = served.complete(max_tokens=1, temperature=0, logprobs=0).json()["choices"]
    broken = with_nan(tmp_path, "model.layers.1.mlp.down_proj.weight")
    result = served.command("restart", "--rolling", "--model", broken)
    assert result.returncode == 1 and "logits that are not finite" in result.stderr + result.stdout
    assert served.complete(max_tokens=1, temperature=0, logprobs=0).json()["choices"] == before


def test_an_answer_names_the_model_that_gave_it(served, tmp_path):
    def answering_names():
        bodies = {
            "/v1/completions": {"prompt": "a", "max_tokens": 1},
            "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
            "/v1/responses": {"input": "a", "max_output_tokens": 1},
            "/v1/messages": {"messages": HELLO, "max_tokens": 1},
        }
        return {served.post(p, body | {"model": served.model}).json()["model"] for p, body in bodies.items()}

    assert answering_names() == {served.model}
    second = with_nan(tmp_path, "model.embed_tokens.weight", 1, seed=1)
    assert served.command("restart", "--rolling", "--model", second).returncode == 0
    assert answering_names() == {str(second)}


def test_options_in_a_config_file_apply(launch, tmp_path):
    (tmp_path / "template.jinja").write_text("Q: {{ messages[0].content }}")
    (config := tmp_path / "config.yaml").write_text(
        f"chat_template: {tmp_path}/template.jinja\nenable_prefix_caching: false\n"
    )
    served = launch("--dp", 1, "--config", config)
    assert bytes(served.post("/tokenize", {"messages": HELLO}).json()["tokens"]) == b"Q: Hello"
    for _ in range(2):
        assert served.complete(prompt=SECRET).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_the_seed_option_repeats_a_run_but_not_a_request(tiny_model):
    def seeds(server=0, **options):
        prompts = PromptBuilder(tiny_model, Config(engine_options=options), server)
        request = prompts.read_request({"prompt": "a"}, CompletionRequest)
        return {prompts.prepare(request).sequences[0].sampling.seed for _ in range(3)}

    assert seeds(seed=1) == seeds(seed=1)
    assert len(seeds(seed=1) | seeds(seed=2) | seeds(1, seed=1) | seeds() | seeds()) == 15
