"""Finds the peers' programs, and runs a server that is not ours."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass

import psutil

from harness.deployment import ROOT, free_port

STARTUP_TIMEOUT = 900
_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class NoMeasurement(Exception):
    pass


@dataclass(frozen=True)
class Program:
    name: str
    variable: str
    how_to_get: str

    def add_flag(self, parser):
        parser.add_argument(
            f"--{self.name}",
            default=os.environ.get(self.variable),
            metavar="PATH",
            help=f"default: ${self.variable}, or the one on PATH",
        )

    def find(self, args):
        """None, after saying how to get it, if it is missing."""
        given = getattr(args, self.name.replace("-", "_")) or self.name
        if path := shutil.which(os.path.expanduser(given)):
            return os.path.abspath(path)
        print(f"{given} was not found. {self.how_to_get} Name it with --{self.name} or {self.variable}.")
        return None


LLAMA_SERVER = Program(
    "llama-server",
    "LLAMA_SERVER",
    "Build it on this machine, since packaged builds can be several times slower: in llama.cpp's source, "
    "run `cmake -B build && cmake --build build --target llama-server`.",
)
VLLM = Program(
    "vllm", "VLLM_BIN", "Install vLLM's CPU build in an environment of its own, as its documentation says."
)
VLLM_ROUTER = Program(
    "vllm-router", "VLLM_ROUTER", "Run `pip install vllm-router` in an environment of its own."
)


class Server:
    """Starts at once, with `--port` added to the command. Leaving the `with` block kills all it started."""

    def __init__(self, command, env=None, cores=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        # A peer's own variables would change its settings behind the command's back, and a proxy its route.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("LLAMA_", "VLLM_")) and not name.lower().endswith("_proxy")
        }
        self.process = psutil.Popen(
            [*map(str, command), "--port", str(port)],
            env={**inherited, **(env or {})},
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            start_new_session=True,
            preexec_fn=cores and (lambda: os.sched_setaffinity(0, cores)),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.process.wait()
        self._output.close()

    def wait_ready(self):
        deadline = time.monotonic() + STARTUP_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), _without_proxy.open(f"{self.url}/health", timeout=10):
                return self
            time.sleep(0.1)
        self._output.seek(0)
        last_words = self._output.read()[-3000:].decode(errors="replace")
        raise NoMeasurement(f"{self.process.args[0]} did not get ready. Its last output:\n{last_words}")

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def signal(self, number):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
