"""The process in which GrammarChecker compiles grammars. A bad grammar may kill it.

llguidance has no limit on time, and a long chain of `$ref` overflows its stack. Standard input is a
socket. Each line on it is a grammar as a JSON string, and is answered with the error, or an empty string.
"""

import json
import resource
import signal
import socket
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

CPU_SECONDS = 1.0
MEMORY_BYTES = 256 << 20
STACK_BYTES = 1 << 20  # less than any of a rank's threads has


def _answer(requests: socket.socket) -> None:
    tokenizer = LLTokenizer("byte")
    for line in requests.makefile("rb"):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # whose signal ends the process
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits)
        matcher.compute_bitmask()
        problem = matcher.get_error()[:1000].replace("NoExtensionBias", "no text fits it")
        requests.sendall(json.dumps(problem).encode() + b"\n")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer, args=[socket.socket(fileno=0)]).start()
