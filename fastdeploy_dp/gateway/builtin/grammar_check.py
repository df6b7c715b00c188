"""The process in which GrammarChecker compiles grammars. A bad grammar may kill it.

llguidance has no limit on time, and a long chain of `$ref` overflows its stack. Standard input is a
socket. Each line on it is a grammar as a JSON string, and is answered with a line that holds a CheckResult.
"""

import json
import re
import resource
import signal
import socket
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum, auto
from functools import cache, partial
from typing import Any

import msgspec

Schema = dict[str, Any]
Place = tuple[str | int, ...]  # the keys and indexes that lead to a keyword: ("properties", "to", "pattern")

# The keywords whose values hold further schemas: by name, or as one schema or a list.
_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_NESTED_SCHEMAS = {
    "items",
    "prefixItems",
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "oneOf",
}
CPU_SECONDS = 1.0  # to compile a grammar's schemas, and again to compile the whole
SEARCH_SECONDS = 1.0  # of CPU, after which no further search for a refused keyword begins
MEMORY_BYTES = 256 << 20
STACK_BYTES = 1 << 20  # less than any of a rank's threads has

_SCHEMA_LINE = re.compile(r"\w+: %json ")
_NOISE = re.compile(r"^at \d+\(\d+\): |failed to compile JSON schema: |regex parse error:(?s:.*?)\nerror: ")


class CheckResult(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the check of a grammar finds."""

    problem: str = ""  # why the grammar is refused; empty if it is not
    rule: str = ""  # the rule whose schema has the problem, if one has
    place: str = ""  # of the keyword in that schema, as in properties.to.pattern
    replacement: str = ""  # the grammar to use instead, if keywords had to be left out


class _Stage(IntEnum):
    """The order in which keywords are added. Of two that conflict, the later one is blamed."""

    ROOT_TYPE = auto()  # so that a function's arguments stay an object
    STRUCTURE = auto()
    REFERENCE = auto()  # a definition is compiled only once something refers to it
    TYPE = auto()
    REQUIRED = auto()  # an impossible property is an error only once it is required
    OTHER = auto()
    EXACT_ONE_OF = auto()  # it compiles only if its complete branches exclude each other


_EARLY_KEYWORDS = {"$ref": _Stage.REFERENCE, "type": _Stage.TYPE, "required": _Stage.REQUIRED}


class KeywordSearch:
    """Finds the keywords of a JSON schema that a compiler refuses, and takes them out.

    llguidance does not say where in a schema an error is. So we list the schema's keywords in an order in
    which each only adds to those before it, and bisect for the first that makes the schema fail to compile.
    """

    def __init__(self, schema: Schema, compiles: Callable[[Schema], bool], *, lenient: bool) -> None:
        """`lenient` says whether the compiler reads oneOf as anyOf."""
        self._schema = schema
        self._compiles = compiles
        stages = dict(_stages(schema, (), lenient))
        self._places = sorted(stages, key=stages.__getitem__)
        self._removed: set[Place] = set()

    def first_refused(self) -> Place:
        """For a schema that does not compile."""
        return self._places[self._first_refused(0)]

    def without_refused(self, has_time: Callable[[], bool]) -> Schema:
        """For a schema that does not compile. Once time is up, all that is still untested goes too."""
        accepted = 0
        while has_time():
            accepted = self._first_refused(accepted)
            self._removed.update(self._with_repeats(self._places[accepted]))
            if self._compiles(whole := self._first(len(self._places))):
                return whole
        tested = self._first(max(accepted, 1))  # with the root's type at least
        return tested if self._compiles(tested) else {}

    def _first_refused(self, start: int) -> int:
        indexes = range(len(self._places) - 1)  # if all of these pass, it is the last one
        return bisect_left(indexes, True, start, key=lambda index: not self._compiles(self._first(index + 1)))

    def _first(self, count: int) -> Schema:
        """The schema with only its first `count` keywords."""
        schema: Schema = _without(self._schema, (), {*self._removed, *self._places[count:]})
        return schema

    def _with_repeats(self, place: Place) -> list[Place]:
        """Generated schemas repeat a keyword, such as the bounds of every 64-bit integer."""
        keyword, value = place[-1], self._value(place)
        if not isinstance(keyword, str) or self._compiles({keyword: value}):
            return [place]
        return [other for other in self._places if other[-1] == keyword and self._value(other) == value]

    def _value(self, place: Place) -> Any:
        value: Any = self._schema
        for step in place:
            value = value[step]
        return value


def _subschemas(keyword: str, value: object) -> dict[Place, object]:
    """The schemas in a keyword's value, by their place within it."""
    if keyword in _NAMED_SCHEMAS and isinstance(value, dict):
        return {(name,): schema for name, schema in value.items()}
    if keyword in _NESTED_SCHEMAS and isinstance(value, list):
        return {(index,): schema for index, schema in enumerate(value)}
    return {(): value} if keyword in _NESTED_SCHEMAS and isinstance(value, dict) else {}


def _stages(schema: object, place: Place, lenient: bool) -> Iterator[tuple[Place, _Stage]]:
    """Each keyword's place, with the stage at which the search adds it."""
    if not isinstance(schema, dict):
        yield place, _Stage.OTHER  # such as a property whose schema is null
        return
    for keyword, value in schema.items():
        here, subschemas = (*place, keyword), _subschemas(keyword, value)
        if here == ("type",):
            yield here, _Stage.ROOT_TYPE
        elif keyword == "oneOf" and not lenient:
            yield here, _Stage.EXACT_ONE_OF
        elif subschemas or (keyword in _NAMED_SCHEMAS and value == {}):
            yield here, _Stage.STRUCTURE
            for step, subschema in subschemas.items():
                yield from _stages(subschema, here + step, lenient)
        else:
            yield here, _EARLY_KEYWORDS.get(keyword, _Stage.OTHER)


def _without(schema: object, place: Place, removed: Collection[Place]) -> Any:
    if not isinstance(schema, dict):
        return {} if place in removed else schema
    kept = {}
    for keyword, value in schema.items():
        here = (*place, keyword)
        # On its own, additionalProperties would also apply to the names that the patterns matched.
        if here in removed or (
            keyword == "additionalProperties" and (*place, "patternProperties") in removed
        ):
            continue
        parts = {
            step: _without(part, here + step, removed) for step, part in _subschemas(keyword, value).items()
        }
        if not parts or () in parts:
            kept[keyword] = parts.get((), value)
        elif isinstance(value, list):
            kept[keyword] = list(parts.values())
        else:
            kept[keyword] = dict(zip(value, parts.values(), strict=True))
    return kept


def check_grammar(grammar: str, limit_cpu: Callable[[float], object]) -> CheckResult:
    """Checks each schema and then the whole. `limit_cpu` is told the seconds that each part may take.

    The grammar's first line has its options, and each schema is a line of the form `RULE: %json SCHEMA`.
    """
    lines = grammar.split("\n")
    rules = {
        number: _SchemaRule(lines[0], line) for number, line in enumerate(lines) if _SCHEMA_LINE.match(line)
    }
    seconds = CPU_SECONDS * min(1 + len(rules) / 100, 10)  # an agent with MCP servers has hundreds of tools
    limit_cpu(seconds)
    problems = {number: problem for number, rule in rules.items() if (problem := rule.problem(rule.schema))}
    limit_cpu(SEARCH_SECONDS + 2 * CPU_SECONDS)
    deadline = time.process_time() + SEARCH_SECONDS
    for number, problem in problems.items():
        rule = rules[number]
        search = KeywordSearch(rule.schema, rule.compiles, lenient=rule.is_lenient)
        if not rule.is_lenient:
            return CheckResult(problem, rule.name, ".".join(map(str, search.first_refused()))[-300:])
        enforceable = search.without_refused(lambda: time.process_time() < deadline)
        lines[number] = f"{rule.name}: {rule.expression(enforceable)}"
    limit_cpu(seconds)
    checked = "\n".join(lines)
    return CheckResult(_problem(checked), replacement="" if checked == grammar else checked)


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


@cache
def _compiler() -> Callable[[str], Any]:
    """llguidance is not imported at the top, since an API server imports this module for CheckResult."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    return partial(LLMatcher, LLTokenizer("byte"), log_level=0, limits=LLParserLimits(verbose_errors=False))


def _problem(grammar: str) -> str:
    matcher = _compiler()(grammar)
    matcher.compute_bitmask()
    error = _NOISE.sub("", matcher.get_error()).replace("NoExtensionBias", "no text fits it")
    return error.strip().partition("\n")[0][:300]


def _answer(requests: socket.socket) -> None:
    for line in requests.makefile("rb"):
        # The timer's signal ends the process.
        result = check_grammar(
            json.loads(line), lambda seconds: signal.setitimer(signal.ITIMER_PROF, seconds)
        )
        requests.sendall(msgspec.json.encode(result) + b"\n")


if __name__ == "__main__":
    _compiler()  # before any limit applies
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer, args=[socket.socket(fileno=0)]).start()
