"""The real client against a loopback hub. It reads its variables at import, so it has its own process."""

import json
import os
import subprocess
import sys
import threading
from collections import namedtuple
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fastdeploy_dp import Config, ConfigError
from fastdeploy_dp.checkpoint.download import HubAccess, fetch_model, local_folder
from fastdeploy_dp.external.settings import translate_config
from harness.deployment import ROOT, free_port, wait_for
from harness.tiny_models import write_tiny_model
from tests.external.doubles import vllm_program
from tests.external.engines import GPUS, seen

MODEL = "acme/tiny"
COMMIT = "c0ffee" + "0" * 34
COMMITS = {"main": COMMIT, "v1": "1" * 40}
FETCH = """
import json, sys
from huggingface_hub import constants
from fastdeploy_dp.checkpoint.download import HubAccess, fetch_for_engine, fetch_model
from fastdeploy_dp.errors import UserError
for line in sys.stdin:
    engine, model, revision, options, constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = json.loads(line)
    try:
        if engine == "paddle":
            result = 0, str(fetch_model(model, revision))
        else:
            result = 0, str(fetch_for_engine(engine, model, revision, HubAccess.of(None, options)))
    except UserError as error:
        result = error.exit_code, str(error)
    print(json.dumps(result), flush=True)
"""
Fetched = namedtuple("Fetched", "code text")  # the text is the path, or the error


class Hub(ThreadingHTTPServer):
    def reset(self, files):
        self.files = files
        self.sent = []
        self.logins = set()
        self.claimed_sizes = {}
        self.refusal = None
        self.may_send_weights = threading.Event()
        self.may_send_weights.set()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.split("/", 5)[-1] if "/resolve/" in path else path.rpartition("/")[2]
        commit = COMMITS["v1" if {"v1", COMMITS["v1"]} & set(path.split("/")) else "main"]
        hub.logins |= {self.headers["authorization"]} if MODEL in path else set()
        if hub.refusal:
            self.reply(*hub.refusal)
        elif f"/{MODEL}/" not in path:
            self.reply(404, {"X-Error-Code": "RepoNotFound"})
        elif path.startswith("/api/") and name not in COMMITS:
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            info = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": file} for file in hub.files]}
            self.reply(200, {}, json.dumps(info).encode())
        elif name not in hub.files or hub.files[name] is None:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        else:
            body = hub.files[name]
            if self.command == "GET":
                hub.sent.append(name)
                if name.endswith(".safetensors"):
                    hub.may_send_weights.wait()
            size = hub.claimed_sizes.get(name, len(body))
            self.reply(
                200, {"X-Repo-Commit": commit, "ETag": sha1(body).hexdigest(), "X-Linked-Size": size}, body
            )

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with Hub(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path):
    folder = write_tiny_model(tmp_path / "source", "qwen3")
    files = {file.name: file.read_bytes() for file in sorted(folder.iterdir())}
    server.reset(files | {"pytorch_model.bin": b"x", "onnx/model.safetensors": b"x"})
    return server


@pytest.fixture(scope="module")
def fetcher(server, tmp_path_factory):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HF_", "HUGGING")) and not name.lower().endswith("_proxy")
    }
    env |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path_factory.mktemp("home")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FETCH], env=env, cwd=ROOT, **pipes) as process:
        yield process


@pytest.fixture
def fetch(hub, fetcher, tmp_path):
    def fetch(model=MODEL, revision="main", engine="paddle", offline=False, **options):
        request = [engine, model, revision, options, str(tmp_path / "cache"), offline]
        print(json.dumps(request), file=fetcher.stdin, flush=True)
        return Fetched(*json.loads(fetcher.stdout.readline()))

    return fetch


def test_a_start_reports_its_download_in_the_log_and_in_the_status(hub, launch, tmp_path):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    hub.may_send_weights.clear()
    port = free_port()
    deployment = launch("--dp", 1, "--port", port, model=MODEL, env=env | {"HF_HUB_OFFLINE": "0"}, wait=False)
    deployment.url = f"http://127.0.0.1:{port}"
    line = f"downloading {MODEL} (0.00 of 0.00 GB)"
    try:
        wait_for(lambda: line in deployment.output)
        wait_for(lambda: deployment.get("/status").json()["models"][0]["progress"] == line)
    finally:
        hub.may_send_weights.set()
    assert deployment.wait_ready().get("/status").json()["models"][0]["progress"] is None


def start_vllm(launch, hub, tmp_path, *words):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    flags = "--engine", "vllm", "--engine-bin", vllm_program(tmp_path), "--device", "auto"
    deployment = launch(MODEL, *flags, *words, model=None, env=env | GPUS | {"HF_HUB_OFFLINE": "0"})
    return deployment, [start["argv"] for start in seen(deployment, "argv")]


@pytest.mark.slow
def test_the_revision_folder_and_token_among_the_engines_arguments_decide_the_download(hub, launch, tmp_path):
    words = "--", "--revision", "v1", "--download-dir", tmp_path / "theirs", "--hf-token", "hunter2"
    deployment, (argv,) = start_vllm(launch, hub, tmp_path, *words)
    folder = Path(argv[argv.index("serve") + 1])
    assert folder.name == COMMITS["v1"] and folder.is_relative_to(tmp_path / "theirs")
    assert list(folder.glob("*.safetensors")) and not list((tmp_path / "home").rglob("*.safetensors"))
    assert hub.logins == {"Bearer hunter2"} and "hunter2" not in " ".join(argv) + deployment.output


def test_vllm_downloads_a_model_itself_if_it_needs_files_of_another_revision(hub, launch, tmp_path):
    _, (argv,) = start_vllm(launch, hub, tmp_path, "--revision", "v1", "--tokenizer-revision", "v2")
    assert argv[argv.index("serve") + 1] == MODEL and argv[argv.index("--revision") + 1] == "v1"
    assert not hub.sent


@pytest.mark.slow
def test_the_hubs_config_decides_whether_the_ranks_share_experts(hub, launch, tmp_path):
    hub.files["config.json"] = b'{"text_config": {"num_local_experts": 8}}'
    deployment, commands = start_vllm(launch, hub, tmp_path, "-dp", 2)
    assert sorted(argv[argv.index("--data-parallel-rank") + 1] for argv in commands) == ["0", "1"]
    assert "--enable-expert-parallel" not in commands[0] and "--no-share-experts" in deployment.output


def test_a_model_is_downloaded_once_and_then_needs_no_hub(hub, fetch, tmp_path):
    first = fetch()
    folder = Path(first.text)
    assert folder.name == COMMIT
    wanted = {file.name: file.read_bytes() for file in (tmp_path / "source").iterdir()}
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == wanted

    assert fetch().text == first.text
    assert fetch(offline=True).text == first.text
    hub.refusal = (400, {})
    assert fetch().text == first.text
    assert sorted(hub.sent) == sorted(wanted)


def test_offline_mode_downloads_nothing(hub, fetch):
    run = fetch(offline=True)
    assert (run.code, hub.sent) == (1, [])
    assert "not in the local cache, and HF_HUB_OFFLINE is set" in run.text


def test_an_unfinished_download_is_not_taken_for_a_model(hub, fetch):
    hub.files["model-00002-of-00002.safetensors"] = None
    assert "the download failed" in fetch().text
    assert "not in the local cache" in fetch(offline=True).text


def test_too_little_disk_is_found_before_the_weights(hub, fetch):
    hub.claimed_sizes["model-00001-of-00002.safetensors"] = 10**18
    run = fetch()
    assert (run.code, hub.sent) == (1, ["config.json"])
    assert "point HF_HOME at a larger disk" in run.text


def test_another_architecture_is_refused_before_the_weights(hub, fetch):
    hub.files["config.json"] = b'{"architectures": ["GPT2LMHeadModel"]}'
    run = fetch()
    assert (run.code, hub.sent) == (2, ["config.json"])
    assert "GPT2LMHeadModel" in run.text and "--engine" in run.text


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_missing_file_is_named_before_the_weights(hub, fetch, name):
    del hub.files[name]
    run = fetch()
    assert run.code == 2 and name in run.text
    assert set(hub.sent) <= {"config.json"}


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("acme/absent", "main", "neither a folder nor on the hub"),
        ("not a name", "main", "neither a folder nor on the hub"),
        (MODEL, "v9", "has no revision v9"),
    ],
)
def test_an_unknown_name_is_a_bad_setting(fetch, model, revision, message):
    run = fetch(model, revision)
    assert run.code == 2 and message in run.text


def test_a_gated_model_asks_for_a_token(hub, fetch):
    hub.refusal = (403, {"X-Error-Code": "GatedRepo"})
    assert "set HF_TOKEN" in fetch().text


def test_a_folder_is_used_where_it_is(tmp_path, monkeypatch):
    (tmp_path / "acme" / "tiny").mkdir(parents=True)
    assert local_folder(MODEL) is None
    monkeypatch.chdir(tmp_path)
    assert fetch_model(MODEL, "main") == tmp_path.resolve() / MODEL


@pytest.mark.parametrize(("model", "message"), [("./absent", "no such folder"), (__file__, "is a file")])
def test_a_bad_path_is_not_looked_up_on_the_hub(model, message):
    with pytest.raises(ConfigError, match=message):
        local_folder(model)


def test_an_external_engine_gets_one_form_of_the_weights_and_all_other_files(hub, fetch):
    hub.files |= {"modeling.py": b"x", "model.gguf": b"x"}
    folder = fetch(engine="vllm").text
    assert sorted(hub.sent) == sorted(
        hub.files.keys() - {"pytorch_model.bin", "onnx/model.safetensors", "model.gguf"}
    )
    assert fetch(engine="vllm", offline=True).text == folder and COMMIT in folder


def test_llama_server_gets_one_gguf_with_its_shards_and_projector(hub, fetch):
    shards = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
    hub.files = {name: name.encode() for name in ["m-F16.gguf", *shards, "mmproj-m-F16.gguf"]}
    assert "m-F16.gguf, m-Q8_0-00001-of-00002.gguf; name one" in fetch(engine="llama").text
    assert fetch(f"{MODEL}:q8_0", engine="llama").text.endswith(f"{COMMIT}/{shards[0]}")
    assert sorted(hub.sent) == [*shards, "mmproj-m-F16.gguf"]


def test_an_engine_with_sources_of_its_own_is_left_to_find_what_the_hub_lacks(fetch):
    assert fetch("acme/elsewhere", engine="fastdeploy").text == "."
    assert fetch("acme/elsewhere", engine="vllm").code == 2


@pytest.mark.parametrize(
    ("engine", "options", "wanted"),
    [
        ("vllm", {}, "consolidated.safetensors"),
        ("vllm", {"load_format": "hf"}, "model.safetensors"),
        ("fastdeploy", {}, "model.safetensors"),
    ],
)
def test_of_mistrals_two_sets_of_weights_an_engine_gets_the_one_that_it_loads(
    hub, fetch, engine, options, wanted
):
    hub.files = {
        name: name.encode() for name in ["params.json", "consolidated.safetensors", "model.safetensors"]
    }
    assert fetch(engine=engine, **options).code == 0
    assert hub.sent == ["params.json", wanted]


def test_a_load_format_among_vllms_arguments_reaches_the_download():
    cfg, _ = translate_config(Config(engine="vllm", model="/", engine_args=("--load-format", "hf")))
    assert HubAccess.of(None, cfg.engine_options).load_format == "hf"


def test_an_engines_unfinished_download_of_a_new_commit_leaves_the_old_one_in_use(hub, fetch, monkeypatch):
    old = fetch(engine="vllm")
    monkeypatch.setitem(COMMITS, "main", "2" * 40)
    hub.files["new.safetensors"] = None
    assert fetch(engine="vllm") == fetch(engine="vllm", offline=True) == old


def test_the_template_for_tools_is_fetched_from_its_folder(hub, fetch):
    hub.files["additional_chat_templates/tool_use.jinja"] = b"x"
    assert Path(fetch().text, "additional_chat_templates/tool_use.jinja").read_bytes() == b"x"
