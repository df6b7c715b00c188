"""Compiles each new grammar in a separate process first, so that a bad one cannot hang or crash a rank."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from hashlib import blake2b

import msgspec

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.grammar.builder import refusal, strict_tools_grammar
from fastdeploy_dp.gateway.builtin.grammar.check_process import Verdict
from fastdeploy_dp.gateway.http.request import ModelRequest
from fastdeploy_dp.procs.interpreter import python_command

KEPT_VERDICTS = 4096
KEPT_CHARACTERS = 16 << 20  # of replacement grammars
TIMEOUT = 30.0
_LIMITS = {
    -signal.SIGPROF: Verdict("it takes too long to compile"),
    -signal.SIGSEGV: Verdict("it nests too deeply"),
    -signal.SIGABRT: Verdict("it takes too much memory"),
}


class _CheckProcess:
    """The process ends by itself when this one does, since that closes its input."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT)
        command, env = python_command("fastdeploy_dp.gateway.builtin.grammar.check_process", os.environ)
        with theirs:
            self._process = subprocess.Popen(
                command, env=env, stdin=theirs.fileno(), stderr=subprocess.DEVNULL
            )

    def ask(self, grammar: str) -> Verdict | None:
        """None if the process has ended or hangs."""
        with suppress(OSError, msgspec.DecodeError), self._socket.makefile("rb") as answers:
            self._socket.sendall(json.dumps(grammar).encode() + b"\n")
            return msgspec.json.decode(answers.readline(), type=Verdict)
        return None

    def close(self) -> int:
        self._socket.close()
        self._process.kill()  # one that is dying already keeps its own exit status
        return self._process.wait()


class GrammarChecker:
    def __init__(self) -> None:
        self._verdicts: dict[bytes, Verdict] = {}
        self._kept_characters = 0
        self._thread = ThreadPoolExecutor(1, "grammar-check")  # its queue is bounded by --max-concurrency
        self._process_handle: _CheckProcess | None = None

    async def check(self, grammar: str) -> str:
        """The grammar, less the keywords of lenient schemas that cannot be enforced. Raises ApiError."""
        name = blake2b(grammar.encode(), digest_size=16).digest()
        verdict = self._verdicts.get(name)
        if verdict is None:
            with suppress(asyncio.TimeoutError, OSError):
                result = asyncio.wrap_future(self._thread.submit(self._judge, name, grammar))
                verdict = await asyncio.wait_for(result, TIMEOUT)
        if verdict is None:
            raise ApiError(503, "the schema could not be checked just now; retry shortly")
        if verdict.problem:
            raise refusal(grammar, verdict)
        return verdict.replacement or grammar

    def _judge(self, name: bytes, grammar: str) -> Verdict | None:
        if name in self._verdicts:
            return self._verdicts[name]
        for _ in range(2):  # the process may have been killed while it was idle
            self._process_handle = self._process_handle or _CheckProcess()
            if (verdict := self._process_handle.ask(grammar)) is None:
                verdict, self._process_handle = _LIMITS.get(self._process_handle.close()), None
            if verdict is not None:
                self._keep(name, verdict)
                return verdict
        return None

    def _keep(self, name: bytes, verdict: Verdict) -> None:
        self._verdicts[name] = verdict
        self._kept_characters += len(verdict.replacement)
        while len(self._verdicts) > KEPT_VERDICTS or self._kept_characters > KEPT_CHARACTERS:
            oldest = self._verdicts.pop(next(iter(self._verdicts)))
            self._kept_characters -= len(oldest.replacement)


@cache
def shared_checker() -> GrammarChecker:
    """One for the whole API server. A grammar's result does not depend on the model."""
    return GrammarChecker()


async def check_strict_tools(request: ModelRequest) -> None:
    """An external engine's chat would skip a keyword that no grammar can enforce. Raises ApiError."""
    if grammar := await request.compute(strict_tools_grammar, request.fields):
        await shared_checker().check(grammar)
