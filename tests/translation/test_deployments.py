"""What is translated and what is relayed, and the store's place in a deployment. The engines are doubles."""

from contextlib import closing

import anthropic
import pytest
from aiohttp import web

from harness.deployment import wait_for
from tests.batch.scripted_server import ScriptedServer
from tests.external.doubles import fastdeploy_python, vllm_program
from tests.external.engines import CHAT, GPUS, HELLO, lose_engine, seen
from tests.gateway.clients import error_of
from tests.translation import strict

MESSAGE = {"model": "toy", "messages": HELLO, "max_tokens": 20}


@pytest.fixture(scope="module")
def fastdeploy(launch_shared, tmp_path_factory):
    """It has neither route, and needs a prefill and a decode rank for each request."""
    python = fastdeploy_python(tmp_path_factory.mktemp("fastdeploy"))
    flags = [
        "--engine",
        "fastdeploy",
        "--engine-bin",
        python,
        "--served-model-name",
        "toy",
        "--device",
        "auto",
    ]
    flags += ["--prefill", 1, "--decode", 2, "--api-key", "key", "--response-store-bytes", 40_000]
    flags += ["--no-add-seeds"]
    deployment = launch_shared(*flags, env=GPUS)
    deployment.headers = {"x-api-key": "key"}
    return deployment


@pytest.fixture
def vllm(tmp_path):
    return "--engine", "vllm", "--engine-bin", vllm_program(tmp_path), "--served-model-name", "toy"


def test_an_engine_without_the_routes_gets_chat_through_its_prefill_rank(fastdeploy):
    expected = fastdeploy.post(CHAT, MESSAGE).json()
    text, handed_over = expected["choices"][0]["message"]["content"], len(seen(fastdeploy, "body", CHAT))
    with strict.anthropic_sdk(fastdeploy, "key") as client:
        assert client.messages.create(**MESSAGE).content[0].text == text
        count = client.messages.count_tokens(model="toy", messages=HELLO)
    assert count.input_tokens == expected["usage"]["prompt_tokens"]
    streamed = fastdeploy.post("/v1/responses", {"input": "Hello", "max_output_tokens": 20, "stream": True})
    assert strict.streamed_response(streamed.content).output_text == text
    requests = seen(fastdeploy, "body", CHAT)[handed_over:]
    assert len(requests) == 6 and all("disaggregate_info" in request["body"] for request in requests)
    refusal = error_of(fastdeploy.post("/v1/responses", {"input": "a", "background": True}))
    assert refusal["param"] == "background"


@pytest.mark.slow
def test_thinking_is_served_by_an_engine_that_refuses_template_variables(launch):
    async def as_vllm_with_a_mistral_tokenizer(request):
        if "chat_template_kwargs" in await request.json():
            error = {"message": "chat_template is not supported for Mistral tokenizers."}
            return web.json_response({"error": error}, status=400)
        return None

    with closing(ScriptedServer()) as server:
        server.script["hi"] = [as_vllm_with_a_mistral_tokenizer] * 3
        deployment = launch("--attach", server.url, "--served-model-name", "echo", model=None)
        body = {
            "messages": [{"role": "user", "content": "hi"}],
            "model": "echo",
            "max_tokens": 9,
            "thinking": {"type": "adaptive"},
        }
        assert deployment.post("/v1/messages", body).json()["content"][0]["text"] == "HI"
        assert deployment.post("/v1/messages", body | {"chat_template_kwargs": {"a": 1}}).status_code == 400


def test_a_wrong_key_is_refused_in_anthropics_shape(fastdeploy):
    with (
        strict.anthropic_sdk(fastdeploy, "wrong") as client,
        pytest.raises(anthropic.AuthenticationError) as refusal,
    ):
        client.messages.create(**MESSAGE)
    assert strict.checked_messages_error(refusal.value.body).type == "authentication_error"
    assert fastdeploy.get("/v1/models").ok
    assert fastdeploy.get("/v1/models", headers={"x-api-key": "Bearer key"}).status_code == 401


def test_old_responses_make_room_and_one_that_is_too_large_says_that_it_is_not_stored(fastdeploy):
    def respond(padding):
        body = {"input": "a", "max_output_tokens": 1, "metadata": {"padding": "x" * padding}}
        return fastdeploy.post("/v1/responses", body).json()

    answers = [respond(padding) for padding in (10_000, 10_000, 10_000, 10_000, 50_000)]
    assert [answer["store"] for answer in answers] == [True] * 4 + [False]
    found = [fastdeploy.get(f"/v1/responses/{answer['id']}") for answer in answers]
    assert found[3].json() == answers[3] and not found[4].ok
    assert "--response-store-bytes" in error_of(found[0], 404)["message"]


def test_a_translated_stream_that_cannot_move_ends_with_its_apis_error(fastdeploy):
    fastdeploy.set_fault("hold", 4)
    unmovable = MESSAGE | {"extra_body": {"presence_penalty": 1}}
    with strict.anthropic_sdk(fastdeploy, "key") as client, client.messages.stream(**unmovable) as stream:
        assert next(stream.text_stream) and stream.response.headers["x-dp-failover"] == "none"
        lose_engine(fastdeploy, int(stream.response.headers["x-dp-rank"]))
        with pytest.raises(anthropic.APIStatusError) as failure:
            stream.until_done()
    fastdeploy.clear_fault("hold")
    fastdeploy.wait_healed(restarts=1)
    assert strict.checked_messages_error(failure.value.body).code == "stream_interrupted"


def test_a_follow_up_goes_straight_to_the_engine_that_has_its_response(launch, vllm):
    pair = launch(
        *vllm, "--dp", 2, "--routing", "round-robin", "--response-store-bytes", 0, "--no-translate-apis"
    )
    latest = pair.post("/v1/responses", {"input": "a"}).json()["id"]
    for _ in range(3):
        latest = pair.post("/v1/responses", {"input": "b", "previous_response_id": latest}).json()["id"]
    assert len(seen(pair, "body", "/v1/responses")) == 4
    assert "turned off" in error_of(pair.get(f"/v1/responses/resp_dp{'0' * 32}"), 404)["message"]


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_without_a_fixed_port_the_store_goes_with_its_deployment(launch, vllm, tmp_path, ending):
    (root := tmp_path / "disk").mkdir()
    (abandoned := root / f"fastdeploy-dp-store-{root.stat().st_uid}-dead").mkdir(0o700)
    served = launch(*vllm, "--dp", 1, env={"TMPDIR": str(root)})
    assert served.post("/v1/responses", {"input": "a", "max_output_tokens": 1}).json()["store"]
    (file,) = root.glob("*/responses")
    assert file.parent.stat().st_mode & 0o777 == 0o700 and not abandoned.exists()
    getattr(served.process, ending)()
    wait_for(lambda: not file.parent.exists())
