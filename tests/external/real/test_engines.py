"""The real servers on the default model: llama-server always, the others by `make test-vllm` and so on."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import openai
import psutil
import pytest

from fastdeploy_dp import Config
from fastdeploy_dp.checkpoint.download import fetch_model
from harness.deployment import Stream, wait_for
from harness.gguf_file import write_gguf
from tests.external.engines import CHAT, KNOWN_KEY, attach_to, engine_url, ranks_of_a_conversation, wait_idle
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, START, VLLM_ARGUMENTS, VLLM_ENV

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
# A pattern that the model follows with a wide margin, so that rounding cannot change the greedy answer.
# Each of the two signs takes it several tokens.
COUNTING = "".join(f"{number} 猫🙂\n" for number in range(1, 5))
VARYING = ("id", "created", "timings", "usage", "arrival_time")
TEXT = re.compile(r'"(?:text|delta)": ?"([^"]*)"')


@dataclass
class Engine:
    name: str
    flags: list
    model: object = Config().model
    arguments: list = field(default_factory=list)
    env: dict = field(default_factory=dict)
    uncached: dict = field(default_factory=dict)  # makes two runs of one request compute alike


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    name, flags = NAME, ["--engine", NAME, "--engine-bin", engine_choice.program()]
    if name == "vllm":
        return Engine(name, [*flags, "--stall-timeout", 30], arguments=VLLM_ARGUMENTS, env=VLLM_ENV)
    if name == "fastdeploy":
        model = os.environ.get("TEST_MODEL", "baidu/ERNIE-4.5-0.3B-Paddle")
        return Engine(name, [*flags, "--device", "auto", "--stall-timeout", 30], model)
    file = write_gguf(fetch_model(Config().model, "main"), tmp_path_factory.mktemp("gguf") / "m.gguf", "q8_0")
    arguments = ["--embeddings", "--pooling", "mean", "--no-warmup"]
    flags += ["--stall-timeout", 4]
    return Engine(name, flags, file, arguments, uncached={"cache_prompt": False})


@pytest.fixture(scope="module")
def shared(launch_shared, engine):
    flags = "--dp", 2, "--served-model-name", "real", "--max-model-len", 512, *engine.flags
    env = engine.env | KNOWN_KEY
    return engine_choice.start(launch_shared, *flags, "--", *engine.arguments, model=engine.model, env=env)


@pytest.fixture
def pair(shared):
    shared.wait_healed(timeout=START)
    return shared


def direct(deployment, path, body):
    headers = {"authorization": f"Bearer {KNOWN_KEY['FD_DP_ENGINE_API_KEY']}"}
    return deployment.post(path, body, url=engine_url(deployment, 0), headers=headers, stream=True)


def steady(event):
    return {name: value for name, value in event.items() if name not in VARYING}


@pytest.mark.parametrize(
    ("path", "body"), [(CHAT, QUESTION), ("/v1/completions", {"prompt": "One, two,", "temperature": 0})]
)
def test_answers_equal_those_of_a_direct_call(pair, engine, path, body):
    body = {**body, **engine.uncached, "model": "real", "max_tokens": 6}
    ours, theirs = pair.post(path, body).json(), direct(pair, path, body).json()
    assert steady(ours) == steady(theirs) and ours["usage"] == theirs["usage"]

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    ours, theirs = Stream(pair.post(path, body, stream=True)), Stream(direct(pair, path, body))
    assert ours.whole() == theirs.whole() and ours.text
    assert list(map(steady, ours.events)) == list(map(steady, theirs.events))


def test_the_engines_own_features_and_refusals_come_through(pair, engine):
    restarts = pair.total("restarts")
    client = openai.OpenAI(base_url=pair.url + "/v1", api_key="unused", max_retries=0)
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    shape = {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": schema | {"additionalProperties": False}},
    }
    if engine.name != "fastdeploy":  # which needs a flag for that, and has no /tokenize
        answer = client.chat.completions.create(
            model="real", **QUESTION, max_tokens=24, response_format=shape
        )
        assert "".join(answer.choices[0].message.content.split()).startswith('{"city":"Paris"')
        body = {"prompt": "猫 sat", "content": "猫 sat"}
        assert pair.post("/tokenize", body).json() == direct(pair, "/tokenize", body).json()
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="real", prompt="word " * 600, max_tokens=1, stream=True)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError):  # the model takes only text
        client.chat.completions.create(model="real", messages=[{"role": "user", "content": [image]}])
    assert pair.total("restarts") == restarts


def test_responses_are_translated_so_a_schema_and_a_follow_up_work(pair, engine):
    if engine.name == "fastdeploy":
        pytest.skip("it needs a flag for schemas")
    client = openai.OpenAI(base_url=pair.url + "/v1", api_key="unused", max_retries=0)
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    shape = {"type": "json_schema", "name": "a", "schema": schema | {"additionalProperties": False}}
    usual = {"model": "real", "temperature": 0, "max_output_tokens": 24}
    first = client.responses.create(
        **usual, input=QUESTION["messages"], text={"format": shape | {"strict": True}}
    )
    assert json.loads(first.output_text) == {"city": "Paris"}
    second = client.responses.create(**usual, input="Why?", previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.input_tokens


def test_attached_servers_relay_chats_responses_and_messages_unchanged(pair, engine, launch):
    question, relaying = QUESTION["messages"], attach_to(launch, pair, "--no-translate-apis")
    usual = {"model": "real", "temperature": 0, **engine.uncached}
    bodies = {
        "/v1/responses": {**usual, "input": question[0]["content"], "max_output_tokens": 6},
        "/v1/messages": {**usual, "messages": question, "max_tokens": 6},
    }

    def said(answer):
        assert answer.ok, answer.text
        lines = answer.text.splitlines()
        return [line for line in lines if line.startswith("event:")], TEXT.findall(answer.text)

    body = {**QUESTION, **engine.uncached, "max_tokens": 4, "return_token_ids": False}
    assert relaying.stream(CHAT, **body).whole() == pair.stream(CHAT, **body).whole()
    for path, body in () if engine.name == "fastdeploy" else bodies.items():  # it has neither route
        for stream in (False, True):
            events, texts = ours = said(relaying.post(path, body | {"stream": stream}))
            assert ours == said(direct(pair, path, body | {"stream": stream}))
            assert "capital" in "".join(texts) and bool(events) == stream


def test_embeddings_equal_those_of_a_direct_call(pair, engine, launch):
    if engine.name == "fastdeploy":
        pytest.skip("no embedding model is known to run on it")
    if engine.name == "vllm":
        flags = "--dp", 1, "--served-model-name", "real", *engine.flags, "--", *engine.arguments
        model = "sentence-transformers/all-MiniLM-L6-v2"
        pair = engine_choice.start(launch, *flags, model=model, env=engine.env | KNOWN_KEY)
    body = {"model": "real", "input": "A cat sat."}
    ours = pair.post("/v1/embeddings", body).json()["data"][0]["embedding"]
    theirs = direct(pair, "/v1/embeddings", body).json()["data"][0]["embedding"]
    assert len(ours) > 100 and ours == pytest.approx(theirs, abs=1e-3)


def test_tools_and_unknown_fields_have_the_effect_of_a_direct_call(pair, engine):
    tool = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}
    body = {
        **QUESTION,
        **engine.uncached,
        "max_tokens": 4,
        "tools": [tool],
        "tool_choice": "none",
        "novel": 1,
    }
    ours = pair.post(CHAT, body).json()
    assert ours["choices"] and steady(ours) == steady(direct(pair, CHAT, body).json())


def test_a_conversation_stays_with_one_rank(pair):
    assert len(ranks_of_a_conversation(pair, "astronomy")) == 1


def test_a_long_prompt_is_not_taken_for_a_stall(pair):
    restarts = pair.total("restarts")
    assert pair.complete(prompt="word " * 400, max_tokens=1).ok and pair.total("restarts") == restarts


def test_a_client_that_leaves_frees_the_engine(pair):
    aborted = pair.metric("request_success_total", finished_reason="abort")
    pair.stream(max_tokens=400).read(lambda stream: stream.text).response.close()
    wait_idle(pair)
    assert pair.metric("request_success_total", finished_reason="abort") == aborted + 1


def freeze(pid):
    """Where the engine has processes of its own, only those, so that its health stays green."""
    server = psutil.Process(pid)
    for process in server.children(recursive=True) or [server]:
        process.suspend()


@pytest.mark.parametrize("harm", [lambda pid: os.kill(pid, signal.SIGKILL), freeze], ids=["kill", "freeze"])
def test_a_kill_or_a_freeze_mid_stream_loses_nothing(pair, engine, harm):
    usual = {"temperature": 0, "max_tokens": 40, "return_token_ids": False}
    stop = {} if engine.name == "fastdeploy" else {"stop": ["unsaid"]}
    bodies = [
        {**usual, "prompt": COUNTING},
        {**usual, **stop, "path": CHAT, "messages": [{"role": "user", "content": "Count from 1 to 30."}]},
    ]
    moved, restarts = pair.metric("requests_moved_total"), pair.total("restarts")
    pids = [rank["engine_pid"] for rank in pair.ranks()]

    def begin(body):
        return pair.stream(**body).read(lambda stream: len(stream.text) >= 4)

    with ThreadPoolExecutor() as pool:
        unbroken = list(pool.map(lambda body: pair.stream(**body).whole(), bodies))
        streams = list(pool.map(begin, bodies))
    for rank in {stream.rank for stream in streams}:
        harm(pids[rank])
    assert [stream.whole() for stream in streams] == unbroken
    assert "猫🙂" in streams[0].text and "\ufffd" not in streams[0].text[:-1]
    assert pair.metric("requests_moved_total") >= moved + 2
    pair.wait_healed(restarts + 1, START)


def test_nothing_is_left_after_sigkill_of_the_launcher(pair):
    folder, mapped = pair.run_folder(), set()
    for process in pair.processes():
        with suppress(psutil.Error):
            mapped |= {Path(m.path) for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
    assert mapped
    pair.process.kill()
    wait_for(lambda: not pair.processes() and not any(map(Path.exists, [folder, *mapped])), 5)


@pytest.mark.skipif(NAME != "llama", reason="only llama-server fails all its requests when its cache is full")
@pytest.mark.parametrize("stream", [False, True])
def test_prompts_that_fit_alone_but_not_together_wait_for_each_other(small_context, stream):
    def ask(number):
        body = {"prompt": f"{number} " + "the cat sat on a mat " * 30, "max_tokens": 24}
        return (
            small_context.stream(**body).whole()[3]
            if stream
            else small_context.complete(**body).json()["usage"]["completion_tokens"]
        )

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4 * stream, 4 * stream + 4))) == [24] * 4
    assert [(rank["health"], rank["restarts"]) for rank in small_context.ranks()] == [("ok", 0)]


@pytest.fixture(scope="module")
def small_context(launch_shared, engine):
    """Its four slots share 512 tokens, as they share the model's whole context by default."""
    flags = "--dp", 1, "--engine", NAME, "--engine-bin", engine_choice.program()
    return engine_choice.start(launch_shared, *flags, "--", "--ctx-size", 512, model=engine.model)
