"""Runs `launch.py` as a user would, and looks at it from outside."""

import itertools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parents[1]
PATIENCE = 120
# Our own settings, and the switch under which every process would compile the package anew.
_NOT_INHERITED = "FD_", "PYTHONDONTWRITEBYTECODE"

# A shell ignores Ctrl-C for what it runs in the background. Children would inherit that, but not a handler.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, lambda *_: None)


def wait_for(condition, timeout=PATIENCE):
    """Returns the condition's first true value. A long wait asks less often, to save CPU time."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still not true after {timeout} s"
        time.sleep(min(0.02 + waited / 10, 0.25))
    return value


def _own_ports():
    """Below those that the kernel and our launchers hand out, and apart from other test workers'."""
    ports = range(10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]), 20_000, 16)
    return itertools.cycle(random.SystemRandom().sample(ports, len(ports)))


_PORTS = _own_ports()


def free_port():
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def processes_with(variable, value):
    """Those that run with this in their environment."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(variable) == value and is_running(process):
                found.append(process)
    return found


class Deployment:
    def __init__(self, folder, model, *flags, env=None, faults=None, prefix=(), subcommand=None, root=ROOT):
        self.folder = Path(folder)
        self.log_dir = self.folder / "logs"
        self.url = None
        self.headers = {}
        self.verify = True  # or the path of a certificate authority
        # How the exceptions begin that a test causes on purpose. This one is from the fault `bad_setting`.
        self.expected_exceptions = ["RuntimeError: this setting does not suit me"]
        self._run_folder = None
        self._faults = self.folder / "faults"
        self._faults.mkdir(parents=True)
        for name, text in (faults or {}).items():
            self.set_fault(name, text)
        self.mark = uuid.uuid4().hex
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)},
            "PYTHONPATH": str(ROOT / "harness/faults"),
            "TEST_FAULTS": str(self._faults),
            "FD_DP_CACHE_DIR": str(self.folder.parent / "weights"),
            **(env or {}),
        }
        defaults = [
            *["--model", model] * bool(model),
            "--port",
            "0",
            "--device",
            "cpu",
            "--log-dir",
            self.log_dir,
        ]
        program = [root / "launch.py"]
        if subcommand:  # a platform's, whose own defaults are under test
            program, defaults = ["-m", "fastdeploy_dp.cli", *subcommand], ["--log-dir", self.log_dir]
            self.env["PYTHONPATH"] += f":{ROOT}"
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *program, *map(str, [*defaults, *flags])],
                env={**self.env, "TEST_DEPLOYMENT": self.mark},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def output(self):
        return (self.folder / "output").read_text(errors="replace")

    def unexpected_exceptions(self):
        """For each traceback in the output that was not expected, the line that names its exception."""
        rests = self.output.split("Traceback (most recent call last):")[1:]
        # The line's text follows "[rank 0] ", or in a JSON log "message": " or an escaped newline.
        pattern = r"""(?:\n|\\n|\]|": ") *([\w.]+(?:Error|Exception|Interrupt|Exit)\b[^"\n]*)"""
        found = (re.search(pattern, rest) for rest in rests)
        lines = (match[1] if match else "a traceback that is cut off" for match in found)
        return [line for line in lines if not line.startswith(tuple(self.expected_exceptions))]

    def wait_ready(self, timeout=PATIENCE):
        def banner():
            assert self.process.poll() is None, self.output
            return re.search(r"^Serving .* at (.*)\n", self.output, re.MULTILINE)

        self.urls = wait_for(banner, timeout)[1].split()
        self.url = self.urls[0]
        return self

    def wait_exit(self):
        return self.process.wait(PATIENCE)

    def set_fault(self, name, text=""):
        """See faults/sitecustomize.py."""
        draft = self._faults / ".draft"
        draft.write_text(str(text))
        draft.replace(self._faults / name)

    def clear_fault(self, name):
        (self._faults / name).unlink(missing_ok=True)

    def request(self, method, path, url=None, **options):
        with requests.Session() as session:
            session.trust_env = False
            options = {"timeout": PATIENCE, "headers": self.headers, "verify": self.verify, **options}
            return session.request(method, (url or self.url) + path, **options)

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body, **options):
        return self.request("POST", path, json=body, **options)

    def complete(self, url=None, **body):
        return self.post("/v1/completions", {"prompt": "Once", "ignore_eos": True, **body}, url=url)

    def stream(self, path="/v1/completions", url=None, **body):
        usual = {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
        prompt = {} if "messages" in body else {"prompt": "Once"}
        return Stream(self.post(path, {**usual, **prompt, "ignore_eos": True, **body}, url=url, stream=True))

    def admin(self, method, path, body=None, **options):
        url = re.search(r"the admin port is (\S+)", self.output)[1]
        return self.request(method, path, url=url, json=body, **options)

    def generate(self, token_ids, **sampling):
        """The first choice of vLLM's route for trainers, which is not streamed."""
        body = {"token_ids": token_ids, "sampling_params": {"ignore_eos": True, "logprobs": 0, **sampling}}
        response = self.post("/inference/v1/generate", body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]

    def ranks(self):
        return self.get("/status").json()["ranks"]

    def total(self, field):
        return sum(rank[field] for rank in self.ranks())

    def wait_healed(self, restarts=0, timeout=PATIENCE):
        def healed():
            ranks = self.ranks()
            whole = all((rank["state"], rank["health"]) == ("ready", "ok") for rank in ranks)
            return whole and sum(rank["restarts"] for rank in ranks) >= restarts and ranks

        return wait_for(healed, timeout)

    def metric(self, name, url=None, **labels):
        """The sum of the matching samples."""
        # Only its own lines, since parsing the whole page is slow and tests poll this.
        lines = re.findall(rf"^fastdeploy_dp:{name}[{{ ].*\n", self.get("/metrics", url=url).text, re.M)
        samples = [s for family in text_string_to_metric_families("".join(lines)) for s in family.samples]
        assert samples, f"no metric {name}"
        return sum(s.value for s in samples if labels.items() <= s.labels.items())

    def command(self, *arguments):
        command = [sys.executable, "-m", "fastdeploy_dp.cli", *map(str, arguments), "--url", self.url]
        return subprocess.run(
            command, env=self.env, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def kill_rank(self, rank, number=signal.SIGKILL):
        os.kill(self.ranks()[rank]["pid"], number)

    def processes(self):
        """All that the launcher ever started and that still runs, whoever is its parent now."""
        return processes_with("TEST_DEPLOYMENT", self.mark)

    def run_folder(self):
        def marked():
            for process in self.processes():
                with suppress(psutil.Error, KeyError):
                    return Path(process.environ()["FASTDEPLOY_DP_RUN"])
            return None

        self._run_folder = self._run_folder or wait_for(marked)
        return self._run_folder

    def close(self):
        self.process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()


class Stream:
    """One streamed answer, read on demand."""

    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.response = response
        self.rank = int(response.headers.get("x-dp-rank", -1))
        self.events = []
        self.comments = 0
        self.done = self.cut = False
        self._lines = response.iter_lines(chunk_size=None)

    def read(self, until=lambda stream: False):
        try:
            while not until(self) and (line := next(self._lines, None)) is not None:
                if line == b"data: [DONE]":
                    self.done = True
                elif line.startswith(b"data: "):
                    self.events.append(json.loads(line[6:]))
                elif line.startswith(b":"):
                    self.comments += 1
        except requests.exceptions.ChunkedEncodingError:
            self.cut = True
        return self

    def read_tokens(self, count):
        return self.read(lambda stream: len(stream.token_ids) >= count)

    @property
    def choices(self):
        return [choice for event in self.events for choice in event.get("choices", ())]

    @property
    def token_ids(self):
        return [token for choice in self.choices for token in choice.get("token_ids") or ()]

    @property
    def text(self):
        return "".join(c["text"] if "text" in c else c["delta"].get("content") or "" for c in self.choices)

    @property
    def error(self):
        return next((event["error"] for event in self.events if "error" in event), None)

    def whole(self):
        """Reads to the end, which must be a normal one. Returns what an unbroken run must equal."""
        self.read()
        assert self.done and not self.cut and not self.error, self.events[-1:]
        usage = self.events[-1]["usage"]
        return self.token_ids, self.text, usage["prompt_tokens"], usage["completion_tokens"]
