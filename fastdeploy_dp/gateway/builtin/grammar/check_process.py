"""The process in which GrammarChecker compiles grammars. A bad grammar may kill it.

llguidance has no limit on time, and a long chain of `$ref` overflows its stack. Standard input is a
socket. Each line on it is a grammar as a JSON string, and is answered with a line that holds a Verdict.
"""

import json
import re
import resource
import signal
import socket
import threading
import time
from collections.abc import Callable

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from fastdeploy_dp.gateway.builtin.grammar.keywords import KeywordSearch, Schema, Verdict

CPU_SECONDS = 1.0  # to compile a grammar's schemas, and again to compile the whole
SEARCH_SECONDS = 1.0  # of CPU, after which no further search for a refused keyword begins
MEMORY_BYTES = 256 << 20
STACK_BYTES = 1 << 20  # less than any of a rank's threads has

_TOKENIZER = LLTokenizer("byte")
_SCHEMA_LINE = re.compile(r"\w+: %json ")
_NOISE = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: |regex parse error:(?s:.*?)\nerror: ")


def judge(grammar: str, limit_cpu: Callable[[float], object]) -> Verdict:
    """Checks each schema and then the whole. `limit_cpu` is told the seconds that each part may take.

    The grammar's first line has its options, and each schema is a line of the form `RULE: %json SCHEMA`.
    """
    lines = grammar.split("\n")
    rules = {
        number: _SchemaRule(lines[0], line) for number, line in enumerate(lines) if _SCHEMA_LINE.match(line)
    }
    limit_cpu(CPU_SECONDS)
    problems = {number: problem for number, rule in rules.items() if (problem := rule.problem(rule.schema))}
    limit_cpu(SEARCH_SECONDS + 2 * CPU_SECONDS)
    deadline = time.process_time() + SEARCH_SECONDS
    for number, problem in problems.items():
        rule = rules[number]
        search = KeywordSearch(rule.schema, rule.compiles, lenient=rule.is_lenient)
        if not rule.is_lenient:
            return Verdict(problem, rule.name, ".".join(map(str, search.first_refused()))[-300:])
        enforceable = search.without_refused(lambda: time.process_time() < deadline)
        lines[number] = f"{rule.name}: {rule.expression(enforceable)}"
    limit_cpu(CPU_SECONDS)
    checked = "\n".join(lines)
    return Verdict(_problem(checked), replacement="" if checked == grammar else checked)


class _SchemaRule:
    def __init__(self, options: str, line: str) -> None:
        self._options = options
        self.name, _, text = line.partition(": %json ")
        self.schema: Schema = json.loads(text)
        self._guidance = self.schema.pop("x-guidance")
        self.is_lenient: bool = self._guidance["lenient"]

    def expression(self, schema: Schema) -> str:
        return "%json " + msgspec.json.encode({**schema, "x-guidance": self._guidance}).decode()

    def problem(self, schema: Schema) -> str:
        return _problem(f"{self._options}\nstart: {self.expression(schema)}")

    def compiles(self, schema: Schema) -> bool:
        return not self.problem(schema)


def _problem(grammar: str) -> str:
    matcher = LLMatcher(_TOKENIZER, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    error = _NOISE.sub("", matcher.get_error()).replace("NoExtensionBias", "no text fits it")
    return error.strip().partition("\n")[0][:300]


def _answer(requests: socket.socket) -> None:
    for line in requests.makefile("rb"):
        # The timer's signal ends the process.
        verdict = judge(json.loads(line), lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds))
        requests.sendall(msgspec.json.encode(verdict) + b"\n")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer, args=[socket.socket(fileno=0)]).start()
