"""Tokenizing, CORS and the OpenAPI document."""

import re

import jsonschema
import pytest

from harness.deployment import ROOT, Stream
from harness.tiny_models import CHAT_TEMPLATE, EOS
from tests.gateway.clients import HELLO, error_of

ORIGIN = "https://app.example"
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}


@pytest.fixture(scope="module")
def served(launch_shared):
    flags = "--api-key", "key", "--cors-origins", "https://App.example/", "--root-path", "/llm"
    deployment = launch_shared("--dp", 1, *flags)
    deployment.headers = {"authorization": "Bearer key"}
    return deployment


@pytest.fixture(scope="module")
def document(served):
    return served.get("/openapi.json", headers={}).json()


@pytest.mark.parametrize("text", ["", " Grüße 🦜<|im_end|>", "longer than the context " * 400], ids=len)
def test_text_survives_the_way_to_tokens_and_back(served, text):
    answer = served.post("/tokenize", {"prompt": text}).json()
    assert (answer["count"], answer["max_model_len"]) == (len(answer["tokens"]), 8192)
    assert served.post("/detokenize", {"tokens": answer["tokens"]}).json() == {"prompt": text}


def test_a_conversation_has_the_tokens_that_the_model_would_get(served):
    body = {"messages": HELLO, **TOOLS, "max_tokens": 1, "return_token_ids": True, "return_token_strs": True}
    answer = served.post("/tokenize", body).json()
    assert answer["tokens"] == served.post("/v1/chat/completions", body).json()["prompt_token_ids"]
    assert answer["token_strs"][answer["tokens"].index(EOS)] == "<|im_end|>"
    assert served.get("/tokenizer_info").json() == {"eos_token": "<|im_end|>", "chat_template": CHAT_TEMPLATE}


def test_bad_input_to_the_tokenizer_names_its_field(served):
    for path, body, field in [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": [1]}, "prompt"),
        ("/tokenize", {"prompt": "a" * 3_000_000}, "prompt"),
        ("/tokenize", {"messages": []}, "messages"),
        ("/detokenize", {"tokens": [259]}, "tokens"),
        ("/detokenize", {"tokens": ["a"]}, "tokens[0]"),
    ]:
        assert error_of(served.post(path, body))["param"] == field
    assert error_of(served.post("/tokenize", {"model": "other", "prompt": "a"}), 404)["param"] == "model"


def test_routes_work_without_their_version(served):
    for path, body in [
        ("/chat/completions", {"messages": HELLO, "max_tokens": 1}),
        ("/completions", {"prompt": "a", "max_tokens": 1}),
        ("/messages", {"messages": HELLO, "max_tokens": 1}),
        ("/messages/count_tokens", {"messages": HELLO}),
        ("/responses", {"input": "a", "max_output_tokens": 1}),
    ]:
        answer = served.post(path, body).json()
        assert answer.keys() == served.post(f"/v1{path}", body).json().keys() and not answer.get("error")
        assert served.post(path, body, headers={}).status_code == 401
    assert served.get(f"/responses/{answer['id']}").json()["id"] == answer["id"]
    card = served.get("/models").json()["data"][0]
    assert served.get(f"/models/{card['id']}").json() == card


def add_routes(app, gateway):
    app.post("/messages")(lambda: "the extension's")


@pytest.mark.slow
def test_an_extension_keeps_its_route_at_a_path_without_a_version(launch):
    extension = "tests.gateway.test_other_routes:add_routes"
    deployment = launch("--dp", 1, env={"PYTHONPATH": str(ROOT), "FD_DP_API_EXTENSION": extension})
    assert deployment.post("/messages", {}).json() == "the extension's"
    assert deployment.post("/messages/count_tokens", {"messages": HELLO}).json()["input_tokens"]


def test_only_pages_from_a_named_origin_may_call(served):
    def preflight(origin):
        asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return served.request("OPTIONS", "/v1/completions", headers={"origin": origin, **asked})

    assert preflight(ORIGIN).headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    body = {"prompt": "a", "stream": True}
    for key, status in ((served.headers, 200), ({}, 401)):
        response = served.post("/v1/completions", body, headers={"origin": ORIGIN, **key})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, ORIGIN)
        assert "x-dp-rank" in response.headers["access-control-expose-headers"]


def check(document, content, media, instance):
    """Stricter than the document: a field that it does not list fails too."""
    open_ended = ("ResponseObject", "ResponseEvent")
    schemas = document["components"]["schemas"].items()
    closed = {name: {**s, "additionalProperties": name in open_ended} for name, s in schemas}
    jsonschema.Draft202012Validator({**content[media]["schema"], "components": {"schemas": closed}}).validate(
        instance
    )


MESSAGES_TOOL = {"name": "f", "input_schema": {"type": "object"}}
RICH = {"max_tokens": 40, "return_token_ids": True}
EXAMPLES = [
    ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 1, **RICH, **TOOLS}),
    ("/v1/completions", {"prompt": [[1, 2]], "echo": True, "logprobs": 1, "logit_bias": {"1": 2}, **RICH}),
    ("/v1/messages", {"messages": HELLO, "max_tokens": 40}),
    (
        "/v1/messages",
        {"messages": HELLO, "max_tokens": 40, "tools": [MESSAGES_TOOL], "tool_choice": {"type": "any"}},
    ),
    ("/v1/responses", {"input": "Hi", "max_output_tokens": 40}),
    ("/tokenize", {"prompt": "a", "return_token_strs": True}),
    ("/detokenize", {"tokens": [1]}),
]


@pytest.mark.parametrize(("path", "body"), EXAMPLES)
def test_real_requests_and_answers_fit_the_document(served, document, path, body):
    operation = document["paths"][path]["post"]
    answers = operation["responses"]["200"]["content"]
    check(document, operation["requestBody"]["content"], "application/json", body)
    check(document, answers, "application/json", served.post(path, body).json())
    check(
        document,
        operation["responses"]["default"]["content"],
        "application/json",
        served.post(path, {}).json(),
    )
    if "text/event-stream" in answers:
        usage = {"stream_options": {"include_usage": True}} if "completions" in path else {}
        events = Stream(served.post(path, body | {"stream": True} | usage, stream=True)).read().events
        assert events
        for event in events:
            check(document, answers, "text/event-stream", event)


def body_of(document, path):
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]


def fields_of(document, path):
    name = body_of(document, path)["schema"]["$ref"].rpartition("/")[2]
    return document["components"]["schemas"][name]["properties"]


def test_each_documented_example_is_served(served, document):
    paths = [path for path, item in document["paths"].items() if "post" in item and "{" not in path]
    assert paths[0] == "/v1/chat/completions" and len(paths) >= 7
    for path in paths:
        body = body_of(document, path)
        check(document, {"body": body}, "body", body["example"])
        assert served.post(path, body["example"]).status_code == 200, path


@pytest.mark.parametrize(
    ("path", "first"), [("/v1/chat/completions", "messages"), ("/v1/completions", "prompt")]
)
def test_each_field_is_described_and_the_needed_one_comes_first(document, path, first):
    fields = fields_of(document, path)
    assert next(iter(fields)) == first
    assert [name for name, schema in fields.items() if "description" not in schema] == []


def values_at_the_bounds(fields):
    """Each numeric bound, and the values next to it."""
    for name, schema in fields.items():
        for form in schema.get("anyOf", [schema]):
            step = 1 if form.get("type") == "integer" else 0.01
            for bound in (form[key] for key in ("minimum", "exclusiveMinimum", "maximum") if key in form):
                yield from ({name: value} for value in (bound - step, bound, bound + step))


BORDERLINE = {
    "/v1/chat/completions": [
        {"top_logprobs": 20, "logprobs": True},
        {"top_logprobs": 21, "logprobs": True},
        {"tool_choice": "required"},
        TOOLS,
        {"continue_final_message": True, "add_generation_prompt": True},
        {"messages": [{"role": "user"}]},
        {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "text": ""}]}]},
        {"response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
        {"stop_token_ids": [-1]},
        {"logit_bias": {"a": 1}},
        {"echo": True},
        {"best_of": 2},
    ],
    "/v1/completions": [
        {"max_tokens": 0, "echo": True},
        *({"prompt": prompt} for prompt in ("", [], [[]], [-1], [0], ["a", [1]], [1.5])),
    ],
    "/v1/responses": [{"input": []}],
    "/v1/messages": [],
}


@pytest.mark.parametrize("path", BORDERLINE)
def test_the_document_allows_a_value_only_if_the_server_does(served, document, path):
    body = body_of(document, path)
    short = {name: 1 if name.startswith("max_") else value for name, value in body["example"].items()}
    disagreements = []
    for change in [*values_at_the_bounds(fields_of(document, path)), *BORDERLINE[path]]:
        if any(name.endswith("_tokens") and value > 2**30 for name, value in change.items()):
            continue  # the model's context is the limit, as their descriptions say
        try:
            check(document, {"body": body}, "body", short | change)
            expected = 200
        except jsonschema.ValidationError:
            expected = 400
        if (response := served.post(path, short | change)).status_code != expected:
            disagreements.append((change, response.text[:200]))
    assert disagreements == []


def test_the_document_is_right_about_each_route_that_takes_no_input(served, document):
    routes = {
        path: item["get"] for path, item in document["paths"].items() if "get" in item and "{" not in path
    }
    assert routes.keys() >= {"/v1/models", "/health", "/status", "/metrics", "/tokenizer_info"}
    for path, operation in routes.items():
        assert served.get(path, headers={}).status_code == (401 if "security" in operation else 200)
        response = served.get(path)
        media = response.headers["content-type"].partition(";")[0]
        answer = response.json() if "json" in media else response.text
        check(document, operation["responses"]["200"]["content"], media, answer)


def test_behind_a_proxy_the_pages_work_and_show_its_address(served, document):
    assert served.get("/llm", headers={}).text == served.get("/", headers={}).text
    proxy = {"x-forwarded-proto": "https", "x-forwarded-host": "a.example"}
    for path in ("/docs", "/llm/docs"):
        page = served.get(f"{path}/", headers=proxy)
        assert page.url == served.url + path and "curl https://a.example/llm/v1/messages" in page.text
    assert document["servers"] == [{"url": "/llm"}]


def test_the_page_shows_every_route_and_needs_nothing_else(served, document):
    page = served.get("/docs", headers={}).text
    assert all(f" {path}</h3>" in page for path in document["paths"])
    anchors = {f"#{name}" for name in re.findall(r'id="(.*?)"', page)}
    assert set(re.findall(r'(?:href|src)="(.*?)"', page)) == {"data:,", "./", "openapi.json", *anchors}
