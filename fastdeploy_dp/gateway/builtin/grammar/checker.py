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

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.grammar.builder import refusal
from fastdeploy_dp.procs.interpreter import python_command

KEPT_RESULTS = 4096
TIMEOUT = 30.0
_LIMITS = {
    -signal.SIGPROF: "it takes too long to compile",
    -signal.SIGSEGV: "it nests too deeply",
    -signal.SIGABRT: "it takes too much memory",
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

    def ask(self, grammar: str) -> str | None:
        """None if the process has ended or hangs."""
        with suppress(OSError, ValueError), self._socket.makefile("rb") as answers:
            self._socket.sendall(json.dumps(grammar).encode() + b"\n")
            return str(json.loads(answers.readline()))
        return None

    def close(self) -> int:
        self._socket.close()
        self._process.kill()  # one that is dying already keeps its own exit status
        return self._process.wait()


class GrammarChecker:
    def __init__(self) -> None:
        self._problems: dict[bytes, str] = {}
        self._thread = ThreadPoolExecutor(1, "grammar-check")  # its queue is bounded by --max-concurrency
        self._process_handle: _CheckProcess | None = None

    async def check(self, grammar: str | None) -> None:
        """Raises ApiError."""
        if grammar is None:
            return
        name = blake2b(grammar.encode(), digest_size=16).digest()
        problem = self._problems.get(name)
        if problem is None:
            with suppress(asyncio.TimeoutError, OSError):
                result = asyncio.wrap_future(self._thread.submit(self._find_problem, name, grammar))
                problem = await asyncio.wait_for(result, TIMEOUT)
        if problem is None:
            raise ApiError(503, "the schema could not be checked just now; retry shortly")
        if problem:
            raise refusal(grammar, problem)

    def _find_problem(self, name: bytes, grammar: str) -> str | None:
        problem = self._problems.get(name)
        for _ in range(2):  # the process may have been killed while it was idle
            if problem is None:
                self._process_handle = self._process_handle or _CheckProcess()
                if (problem := self._process_handle.ask(grammar)) is None:
                    problem, self._process_handle = _LIMITS.get(self._process_handle.close()), None
        if problem is not None:
            self._problems[name] = problem
            if len(self._problems) > KEPT_RESULTS:
                del self._problems[next(iter(self._problems))]
        return problem


@cache
def shared_checker() -> GrammarChecker:
    """One for the whole API server. A grammar's result does not depend on the model."""
    return GrammarChecker()
