"""The engines that are compared, each with the settings that may be its best."""

import os
import re
import signal
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import psutil

from benchmarks.programs import NoMeasurement, Server
from benchmarks.rig import REAL_MODEL, deployed
from fastdeploy_dp.checkpoint.download import fetch_model
from harness.gguf_file import write_gguf

CORES = sorted(os.sched_getaffinity(0))
MODEL_NAME = "bench"
CONTEXT = 2304  # holds the longest row


@dataclass(frozen=True)
class Contender:
    name: str
    serving: Callable  # a context manager, which gives the URLs to ask in turn


def replica_counts(streams):
    """Those that share the cores out evenly, and leave none without a stream."""
    return [count for count in range(1, streams + 1) if len(CORES) % count == 0]


class Contenders:
    """A server starts when it is first needed, and stays for later rounds."""

    model = REAL_MODEL

    def __init__(self, resources, scratch, llama_server, vllm):
        self.llama_server, self.vllm = llama_server, vllm
        self.cache = scratch / "cache"
        self._enter, self._scratch = resources.enter_context, scratch
        self._started = {}

    @cached_property
    def _folder(self):
        return fetch_model(self.model, "main")

    def gguf(self, kind):
        path = self._scratch / f"{kind}.gguf"
        return path if path.exists() else write_gguf(self._folder, path, kind)

    def _deployment(self, *flags):
        if flags not in self._started:
            usual = ["--served-model-name", MODEL_NAME, "--cache-dir", self.cache]
            self._started[flags] = self._enter(deployed(*usual, *flags, model=self.model))
        return self._started[flags]

    def ours(self, *flags):
        return Contender(" ".join(map(str, flags)), lambda: nullcontext([self._deployment(*flags).url]))

    def our_layouts(self, streams, *flags):
        return [self.ours("--dp", dp, "--tp", len(CORES) // dp, *flags) for dp in replica_counts(streams)]

    def llamas(self, work, kind):
        """One server on all cores, or many on a share."""
        counts = sorted({1, replica_counts(work.streams)[-1]}) if self.llama_server else []
        # Its flash attention was the faster for prompts and short contexts, but the slower at long ones.
        flashes = ("on", "off") if work.from_cache else ("on",)
        return [
            self._llama(work.streams, kind, count, f"-fa {flash}") for count in counts for flash in flashes
        ]

    def _llama(self, streams, kind, count, settings):
        threads, slots = len(CORES) // count, -(-streams // count)
        flags = f"-t {threads} -np {slots} {settings}"

        def start():
            command = [self.llama_server, "-m", self.gguf(kind), "--host", "127.0.0.1", *flags.split()]
            # Without --cache-ram 0 it would copy each slot's old contents aside, which no row ever asks for.
            command += ["-c", slots * CONTEXT, "--cache-ram", 0]
            return [self._enter(Server(command, cores=CORES[n * threads :][:threads])) for n in range(count)]

        return self._peer(f"{f'{count} x ' if count > 1 else ''}llama-server {kind.upper()} {flags}", start)

    def llama_through_us_and_direct(self, streams):
        """The direct server gets the very command that our rank has."""
        if not self.llama_server:
            raise NoMeasurement("llama-server is missing")
        flags = ["--engine", "llama", "--engine-bin", self.llama_server, "--model", self.gguf("f16")]
        flags += ["--dp", 1, "--tp", len(CORES), "--max-num-seqs", streams, "--max-model-len", CONTEXT]

        def start_direct():
            command = psutil.Process(self._deployment(*flags).ranks()[0]["engine_pid"]).cmdline()
            return [self._enter(Server([*command, "--host", "127.0.0.1"]))]

        return replace(self.ours(*flags), name="--engine llama"), self._peer("llama-server", start_direct)

    def vllms(self):
        return [self._peer("vLLM", lambda: [self._enter(self.start_vllm())])] if self.vllm else []

    def start_vllm(self):
        command = [self.vllm, "serve", self._folder, "--host", "127.0.0.1", "--served-model-name", MODEL_NAME]
        # Without instructions for bfloat16 it is faster to widen the weights, which loses nothing.
        dtype = "bfloat16" if re.search(r"bf16\b", Path("/proc/cpuinfo").read_text()) else "float32"
        command += ["--enforce-eager", "--dtype", dtype, "--max-model-len", CONTEXT]
        env = {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
        }
        return Server([*command, "--enable-prompt-tokens-details"], env)

    def _peer(self, name, start):
        @contextmanager
        def serving():
            if name not in self._started:
                self._started[name] = [server.wait_ready() for server in start()]
            # It is frozen between its turns, in case it spins while idle.
            with ExitStack() as turn:
                for server in self._started[name]:
                    server.signal(signal.SIGCONT)
                    turn.callback(server.signal, signal.SIGSTOP)
                yield [server.url for server in self._started[name]]

        return Contender(name, serving)
