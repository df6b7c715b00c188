"""Keeps from the ranks any grammar that does not compile, quickly and within bounds, in a trial process."""

import asyncio
import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import blake2b

from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.tokens.grammar import refusal
from fastdeploy_dp.procs.interpreter import python_command

KEPT_VERDICTS = 4096
TIMEOUT = 30.0
_LIMITS = {
    -signal.SIGPROF: "it takes too long to compile",
    -signal.SIGSEGV: "it nests too deeply",
    -signal.SIGABRT: "it takes too much memory",
}


class _Trial:
    """The process ends by itself when this one does, since that closes its input."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(TIMEOUT)
        command, env = python_command("fastdeploy_dp.gateway.tokens.grammar_trial", os.environ)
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


class GrammarCheck:
    def __init__(self) -> None:
        self._verdicts: dict[bytes, str] = {}
        self._thread = ThreadPoolExecutor(1, "grammar-check")  # its queue is bounded by --max-concurrency
        self._trial: _Trial | None = None

    async def check(self, grammar: str | None) -> None:
        """Raises ApiError."""
        if grammar is None:
            return
        name = blake2b(grammar.encode(), digest_size=16).digest()
        problem = self._verdicts.get(name)
        if problem is None:
            with suppress(asyncio.TimeoutError, OSError):
                verdict = asyncio.wrap_future(self._thread.submit(self._judge, name, grammar))
                problem = await asyncio.wait_for(verdict, TIMEOUT)
        if problem is None:
            raise ApiError(503, "the schema could not be checked just now; retry shortly")
        if problem:
            raise refusal(grammar, problem)

    def _judge(self, name: bytes, grammar: str) -> str | None:
        problem = self._verdicts.get(name)
        for _ in range(2):  # the process may have been killed while it was idle
            if problem is None:
                self._trial = self._trial or _Trial()
                if (problem := self._trial.ask(grammar)) is None:
                    problem, self._trial = _LIMITS.get(self._trial.close()), None
        if problem is not None:
            self._verdicts[name] = problem
            if len(self._verdicts) > KEPT_VERDICTS:
                del self._verdicts[next(iter(self._verdicts))]
        return problem
