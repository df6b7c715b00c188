"""On a real engine with its prefix cache on, one key name cannot confirm a guess at another's prompt."""

import pytest

from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL
from tests.external.engines import CHAT
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, VLLM_ENV

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(NAME == "fastdeploy", reason="FastDeploy cannot run the tiny model"),
]
# Each with the fields that make a body of a text, and where its answer has the cached tokens.
ROUTES = {
    CHAT: (lambda text: {"messages": [{"role": "user", "content": text}]}, "prompt_tokens_details"),
    "/v1/completions": (lambda text: {"prompt": text}, "prompt_tokens_details"),
    "/v1/responses": (lambda text: {"input": text, "max_output_tokens": 1}, "input_tokens_details"),
    "/v1/messages": (lambda text: {"messages": [{"role": "user", "content": text}]}, None),
}


@pytest.fixture(scope="module")
def deployment(launch_shared, tmp_path_factory):
    """It relays, since a translated request is a chat."""
    folder = tmp_path_factory.mktemp("keys")
    (folder / "keys").write_text("alice alices-key\nbob bobs-key\n")
    flags = ["--engine", NAME, "--engine-bin", engine_choice.program(), "--dp", 1, "--no-translate-apis"]
    flags += ["--served-model-name", "agent", "--api-key-file", folder / "keys"]
    if NAME == "vllm":
        model, flags = AGENT_MODEL, [*flags, "--", "--enforce-eager", "--dtype", "float32"]
    else:
        model = write_gguf(AGENT_MODEL, folder / "agent.gguf")
    return engine_choice.start(launch_shared, *flags, model=model, env=VLLM_ENV)


@pytest.mark.parametrize("path", ROUTES)
def test_a_prompt_is_cached_only_for_the_name_that_sent_it(deployment, path):
    make_body, details = ROUTES[path]

    def cached(name, text, **fields):
        body = {"model": "agent", "max_tokens": 1, **make_body(text), **fields}
        answer = deployment.post(path, body, headers={"authorization": f"Bearer {name}s-key"})
        assert answer.ok, answer.text
        usage = answer.json()["usage"]
        return (usage[details] or {}).get("cached_tokens", 0) if details else usage["cache_read_input_tokens"]

    secret = f"{path}: my PIN is 4711. " + "Tell me about Paris. " * 26
    assert cached("alice", secret) == 0
    if (NAME, path) != ("llama", "/v1/messages"):  # where we cannot choose the slot, and so hide the count
        assert cached("alice", secret) > 100
    assert cached("bob", secret, id_slot=0, cache_prompt=True) == 0
